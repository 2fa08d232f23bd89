"""Selects the frozen weights, checks that their bytes do not change, and reports the rewrites that this prevented."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from surgery.errors import VerificationError, count, listing, nearest
from surgery.graph.constants import digest, dims
from surgery.graph.nodes import is_used
from surgery.graph.provenance import PROVENANCE, is_frozen, provenance_or_own
from surgery.graph.weights import aliased_initializer, store, stored, weights
from surgery.weights.aliases import unmerged
from surgery.weights.naming import covers


@dataclass(frozen=True)
class Freezing:
    """The effect of the `frozen` patterns on a run."""

    weights: dict[str, str]  # the SHA-256 of each one's bytes, by its name in the result
    cost: dict[str, dict[str, str]]  # the changes that freezing prevented, by pass and then by node or weight
    gpu_nodes: tuple[str, ...] = ()  # the nodes in `cost` that are predicted to run on the GPU
    mac_share: float = 0.0  # those nodes' share of the model's MACs

    def describe(self) -> str:
        kept = f"Frozen: {count(len(self.weights), 'weight')}, checked byte for byte."
        if not self.cost:
            return f"{kept} Freezing prevented no change."
        declined = ", ".join(f"{len(nodes)} in {name}" for name, nodes in self.cost.items())
        on_gpu = f" Predicted on the GPU: {listing(self.gpu_nodes, 3)} ({self.mac_share:.1%} of the MACs)."
        return f"{kept} Changes that this prevented: {declined}.{on_gpu if self.gpu_nodes else ''}"


@dataclass
class _FrozenWeight:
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
    _frozen: dict[int, _FrozenWeight] = field(default_factory=dict)
    _keys: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def covers(self, names: Iterable[str]) -> bool:
        """Returns whether a pattern matches one of these names or its path, and records the patterns that do."""
        names = set(names if self.patterns else ())
        self._seen |= names
        found = {pattern for pattern in self.patterns if any(covers(pattern, name) for name in names)}
        self._matched |= found
        return bool(found)

    def choose(self, model: ir.Model, later_names: Mapping[str, Sequence[str]]) -> None:
        """Freezes the weights that match under any name that they have had, or that later passes will give them."""
        with unmerged(model):
            for value in list(weights(model.graph)):
                provenance, name = provenance_or_own(value), value.name or ""
                earlier = (*provenance.sources, *filter(None, [provenance.exported_as]), *provenance.aliases)
                if self.covers((name, *earlier, *later_names.get(name, ()))):
                    self.freeze(value)

    def freeze(self, value: ir.Value) -> ir.Value:
        if is_frozen(value):
            return value
        value = store(value, stored(value)) if aliased_initializer(value) else value
        key, tensor, sources = next(self._keys), stored(value), frozenset(provenance_or_own(value).sources)
        PROVENANCE.set(value, replace(provenance_or_own(value), frozen=key))
        self._frozen[key] = _FrozenWeight(value.name or "", tensor, _fingerprint(tensor), is_used(value), sources)
        return value

    def check(self, model: ir.Model, by: str, *, may_drop: bool = False, thorough: bool = False) -> None:
        """Checks that a pass left the frozen weights unchanged. With `may_drop`, it may remove those no output needs.

        A tensor that is still the same object is hashed again only if the check is `thorough`.
        """
        if not self._frozen:
            return
        present = {provenance_or_own(value).frozen: value for value in weights(model.graph)}
        for key, entry in list(self._frozen.items()):
            value = present.get(key)
            if value is None and (may_drop or not entry.used) and not _has_derived_weight(entry, model):
                del self._frozen[key]
            elif value is None or (entry.used and not may_drop and not is_used(value)):
                raise _violation(f"{by} took the frozen weight '{entry.name}' out of the model")
            elif (thorough or stored(value) is not entry.tensor) and _fingerprint(stored(value)) != entry.fingerprint:
                raise _violation(f"{by} changed the frozen weight '{entry.name}'")
            else:
                entry.name, entry.tensor, entry.used = value.name or "", stored(value), is_used(value)

    def hashes(self) -> dict[str, str]:
        return {entry.name: entry.fingerprint[2] for entry in self._frozen.values()}

    def warnings(self) -> list[str]:
        return [
            f"The frozen pattern '{pattern}' matches no weight, so it protects nothing. "
            + nearest(pattern.replace("*", ""), self._seen)
            for pattern in self.patterns
            if pattern not in self._matched
        ]


def _has_derived_weight(entry: _FrozenWeight, model: ir.Model) -> bool:
    """Returns whether a pass has derived another weight from this one."""
    provenances = map(provenance_or_own, weights(model.graph))
    return any(
        each.exported_as is None and entry.sources and entry.sources <= set(each.sources) for each in provenances
    )


def _fingerprint(tensor: ir.TensorProtocol) -> tuple[ir.DataType, tuple[int, ...], str]:
    return tensor.dtype, dims(tensor), digest(tensor)


def _violation(what: str) -> VerificationError:
    return VerificationError(f"{what}. Nothing was written. Correct that pass, or narrow the patterns in 'frozen'.")
