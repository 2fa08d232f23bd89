"""Presents the new checkpoint and the base checkpoint as one set of tensors, without those that the user ignores."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from surgery.errors import nearest
from surgery.graph.constants import Array
from surgery.storage.checkpoint import Checkpoint
from surgery.weights.naming import Pairing, covers, pair_up
from surgery.weights.problems import EXPORT, RULES, Problems, show_shapes


class Checkpoints:
    """Tensors are identified by their names in `reference`, which is the base if given and else the new checkpoint."""

    def __init__(self, new: Checkpoint, base: Checkpoint | None, ignore: Sequence[str], problems: Problems) -> None:
        self.new, self.base, self.reference = new, base, base or new
        self._patterns, self._matched, self._problems = ignore, set[str](), problems
        self.wanted, self.wanted_new = (
            [name for name in each.tensors if not self.ignores(name)] for each in (self.reference, new)
        )
        self.ignored = set(self.reference.tensors).difference(self.wanted)
        self.in_new = {name: name for name in self.wanted}
        if base is not None:
            pairing = pair_up(self.wanted, self.wanted_new)
            self.note_prefixes(pairing, base.path.name, new.path.name)
            self.in_new, left_out = pairing.pairs, set(new.tensors).difference(self.wanted_new)
            self.ignored.update(pair_up(set(self.wanted).difference(self.in_new), left_out, pairing.prefixes).pairs)
        self.read = functools.lru_cache(maxsize=8)(self._read)

    def _read(self, name: str) -> Array:
        """Returns a tensor's new values. An ignored tensor keeps its values from the base."""
        return self.new.read(self.in_new[name]) if name in self.in_new else self.reference.read(name)

    def ignores(self, *names: str | None) -> bool:
        found = {each for each in self._patterns if any(name and covers(each, name) for name in names)}
        self._matched |= found
        return bool(found)

    def note_prefixes(self, pairing: Pairing, *owners: str) -> None:
        if prefixes := [f"'{each}' in {owner}" for each, owner in zip(pairing.prefixes, owners, strict=True) if each]:
            self._problems.notes.append(f"Names were compared without the prefix {' and '.join(prefixes)}.")

    def note_unmatched_patterns(self, weights: Iterable[str]) -> None:
        every = {*self.reference.tensors, *weights}
        self._problems.notes += [
            f"The pattern '{pattern}' ignores nothing. {nearest(pattern.replace('*', ''), every)}"
            for pattern in self._patterns
            if pattern not in self._matched
        ]

    def are_unchanged(self, names: Iterable[str]) -> bool:
        base = self.base
        return base is not None and all(
            name in self.ignored or (name in self.in_new and np.array_equal(base.read(name), self.read(name)))
            for name in names
        )

    def are_loadable(self, names: Iterable[str]) -> bool:
        """Returns whether the new checkpoint has these tensors in the base's shapes, and records a problem if not."""
        loadable = True
        for name in (name for name in names if name not in self.ignored):
            shape = self.reference.shape(name)
            if name not in self.in_new:
                self._problems.add("In the base and not in the new checkpoint", name, show_shapes(shape), RULES)
            elif (new := self.new.shape(self.in_new[name])) != shape:
                self._problems.add("These tensors have changed shape", name, show_shapes(shape, new), RULES, EXPORT)
            else:
                continue
            loadable = False
        return loadable
