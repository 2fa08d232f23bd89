"""The weights that nothing may change: choosing them, checking their bytes, and saying what that cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from surgery.errors import VerificationError, count, listing, nearest
from surgery.graph.constants import digest, dims
from surgery.graph.nodes import is_used
from surgery.graph.provenance import PROVENANCE, is_frozen, provenance_or_own
from surgery.graph.weights import stood_for, store, stored, weights
from surgery.weights.aliases import parted
from surgery.weights.naming import covers


@dataclass(frozen=True)
class Freezing:
    """What `frozen` did in a run."""

    weights: dict[str, str]  # the SHA-256 of each one's bytes, by its name in the result
    cost: dict[str, dict[str, str]]  # by pass, then by node or weight: what was declined for their sake
    gpu_nodes: tuple[str, ...] = ()  # those of these nodes that are predicted off the DLA
    mac_share: float = 0.0  # their share of the multiply-adds

    def describe(self) -> str:
        kept = f"Frozen: {count(len(self.weights), 'weight')}, checked byte for byte."
        if not self.cost:
            return f"{kept} That cost nothing."
        declined = ", ".join(f"{len(nodes)} in {name}" for name, nodes in self.cost.items())
        off = (
            f" Predicted on the GPU: {listing(self.gpu_nodes, 3)} ({self.mac_share:.1%} of the multiply-adds)."
            if self.gpu_nodes
            else ""
        )
        return f"{kept} The cost, in declined changes: {declined}.{off}"


@dataclass
class _Held:
    name: str
    tensor: ir.TensorProtocol
    fingerprint: tuple[ir.DataType, tuple[int, ...], str]
    used: bool
    sources: frozenset[str]


@dataclass
class Freezer:
    patterns: Sequence[str] = ()
    _matched: set[str] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)
    _held: dict[int, _Held] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def covers(self, names: Iterable[str]) -> bool:
        """Whether a pattern matches one of these names, or its path."""
        names = set(names if self.patterns else ())
        self._seen |= names
        found = {pattern for pattern in self.patterns if any(covers(pattern, name) for name in names)}
        self._matched |= found
        return bool(found)

    def choose(self, model: ir.Model, later_names: Mapping[str, Sequence[str]]) -> None:
        """Freeze the weights that match under any name that they have had, or that later passes will give them."""
        with parted(model):
            for value in list(weights(model.graph)):
                provenance, name = provenance_or_own(value), value.name or ""
                earlier = (*provenance.sources, *filter(None, [provenance.exported_as]), *provenance.aliases)
                if self.covers((name, *earlier, *later_names.get(name, ()))):
                    self.freeze(value)

    def freeze(self, value: ir.Value) -> ir.Value:
        if is_frozen(value):
            return value
        value = store(value, stored(value)) if stood_for(value) else value
        key, tensor, sources = next(self._numbers), stored(value), frozenset(provenance_or_own(value).sources)
        PROVENANCE.set(value, replace(provenance_or_own(value), frozen=key))
        self._held[key] = _Held(value.name or "", tensor, _fingerprint(tensor), is_used(value), sources)
        return value

    def check(self, model: ir.Model, by: str, *, may_drop: bool = False, thorough: bool = False) -> None:
        """After a pass. A tensor that is still the same object is read again only if the check is `thorough`.

        A pass that `may_drop` removes what no output needs.
        """
        if not self._held:
            return
        present = {provenance_or_own(value).frozen: value for value in weights(model.graph)}
        for key, held in list(self._held.items()):
            value = present.get(key)
            if value is None and (may_drop or not held.used) and not _lives_on(held, model):
                del self._held[key]
            elif value is None or (held.used and not may_drop and not is_used(value)):
                raise _broken(f"{by} took the frozen weight '{held.name}' out of the model")
            elif (thorough or stored(value) is not held.tensor) and _fingerprint(stored(value)) != held.fingerprint:
                raise _broken(f"{by} changed the frozen weight '{held.name}'")
            else:
                held.name, held.tensor, held.used = value.name or "", stored(value), is_used(value)

    def hashes(self) -> dict[str, str]:
        return {held.name: held.fingerprint[2] for held in self._held.values()}

    def warnings(self) -> list[str]:
        return [
            f"The frozen pattern '{pattern}' matches no weight, so it protects nothing. "
            + nearest(pattern.replace("*", ""), self._seen)
            for pattern in self.patterns
            if pattern not in self._matched
        ]


def _lives_on(held: _Held, model: ir.Model) -> bool:
    """Whether a pass has made another weight of it."""
    provenances = map(provenance_or_own, weights(model.graph))
    return any(each.exported_as is None and held.sources and held.sources <= set(each.sources) for each in provenances)


def _fingerprint(tensor: ir.TensorProtocol) -> tuple[ir.DataType, tuple[int, ...], str]:
    return tensor.dtype, dims(tensor), digest(tensor)


def _broken(what: str) -> VerificationError:
    return VerificationError(f"{what}. Nothing was written. Correct that pass, or narrow the patterns in 'frozen'.")
