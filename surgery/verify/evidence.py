"""Tells the outputs that the samples exercised from those that prove nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, fed_values
from surgery.verify.metric import arrays_in


@dataclass
class _Seen:
    values: int = 0
    not_finite: int = 0
    answers: set[bytes] = field(default_factory=set)  # digests, gathered until two differ
    numbers: set[Any] = field(default_factory=set)  # likewise


class Evidence:
    """Watches the original's outputs. One that is empty, constant or mostly not finite would hide any fault."""

    def __init__(self, graph: ir.Graph) -> None:
        fed = fed_values(graph)
        # An output that depends on no input's data is meant to be constant, and one sample shows all of it.
        self._seen = {value.name or "": _Seen() for value in graph.outputs if value in fed}

    def add(self, answer: Mapping[str, Any]) -> None:
        for name, seen in self._seen.items():
            arrays = list(arrays_in(answer.get(name)))
            if len(seen.answers) < 2 and name in answer:
                seen.answers.add(_digest(arrays))
            for array in (array for array in arrays if array.size):
                seen.values += array.size
                seen.not_finite += int(array.size - np.isfinite(array).sum()) if array.dtype.kind == "f" else 0
                if len(seen.numbers) < 2:
                    first = array.flat[0]
                    seen.numbers |= {first, array.flat[int((array != first).argmax())]}

    def unproven(self, samples: Iterable[Mapping[str, Array]]) -> dict[str, str]:
        """Returns each output that proves nothing, with the reason, such as "is empty"."""
        computed = {name: seen for name, seen in self._seen.items() if seen.answers}
        repeats = any(len(seen.answers) == 1 for seen in computed.values()) and _differ(samples)
        found = {}
        for name, seen in computed.items():
            if not seen.values:
                found[name] = "is empty"
            elif seen.not_finite * 2 > seen.values:
                found[name] = "is mostly infinity or NaN"
            elif (len(seen.answers) == 1 and repeats) or (len(seen.numbers) == 1 < seen.values):
                found[name] = "is constant"
        return found


def _digest(arrays: Iterable[Array]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else np.ascontiguousarray(array).data)
    return digest.digest()


def _differ(samples: Iterable[Mapping[str, Array]]) -> bool:
    rest = iter(samples)
    first = dict(next(rest, {}))
    return any(not np.array_equal(feeds[name], array) for feeds in rest for name, array in first.items())
