"""Pairs two sets of tensor names that differ in their wrapper prefixes and separators."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from surgery.errors import SurgeryError
from surgery.graph.names import matches
from surgery.graph.weights import is_made_up, path_of

_WRAPPERS = re.compile(r"(^|(?<=[./]))(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)[./]")
_MAX_PREFIXES = 12


@dataclass(frozen=True)
class Rules:
    """Renaming rules. A name in `exact` is mapped directly. Any other loses its `prefixes`, then `regex` is applied."""

    prefixes: Sequence[str] = ()
    exact: Mapping[str, str] = field(default_factory=dict)
    regex: Mapping[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def apply(self, name: str) -> str:
        if name in self.exact:
            self.used.add(name)
            return self.exact[name]
        while prefix := next((each for each in self.prefixes if name.startswith(each)), None):
            self.used.add(prefix)
            name = name.removeprefix(prefix)
        for pattern, replacement in self.regex.items():
            name, matched = re.subn(pattern, replacement, name)
            if matched:
                self.used.add(pattern)
        return name

    def unused(self) -> list[str]:
        return [each for each in (*self.prefixes, *self.exact, *self.regex) if each not in self.used]


def unwrapped(name: str) -> str:
    """Returns the name without the parts that DataParallel, torch.compile and similar wrappers insert."""
    return _WRAPPERS.sub("", name)


def normalized(name: str) -> str:
    """Returns the name without wrappers and with uniform separators, for comparing names."""
    return re.sub(r"[./_]+", "_", unwrapped(name).removesuffix(":0")).strip("_")


def covers(pattern: str, name: str) -> bool:
    return any(matches(each, pattern) for each in (name, unwrapped(name), path_of(name)))


def in_numeric_order(name: str) -> list[list[tuple[int, str]]]:
    """Returns a sort key that puts block 2 before block 10."""
    return [
        [
            (len(run.lstrip("0")), run.lstrip("0")) if run.isdigit() else (2**31, run)
            for run in re.findall(r"\d+|\D+", part)
        ]
        for part in path_of(name).split("/")
    ]


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, str]  # maps a name in `left` to its partner in `right`
    prefixes: tuple[str, str] = ("", "")  # the prefixes that were ignored in `left` and in `right`


def pair_up(left: Collection[str], right: Collection[str], prefixes: tuple[str, str] | None = None) -> Pairing:
    """Pairs names after removing `prefixes`, by default those that pair the most. A tie that disagrees is an error."""
    by_prefix = []
    for index, names in enumerate([name for name in each if not is_made_up(name)] for each in (left, right)):
        candidates = _prefixes(names) if prefixes is None else [prefixes[index]]
        by_prefix.append({each: _by_suffix(names, each) for each in candidates})
    same, found = [name for name in left if name in right], []
    for (ours, mine), (theirs, yours) in itertools.product(*(each.items() for each in by_prefix)):
        pairs = {mine[rest]: yours[rest] for rest in mine if rest in yours}
        if ours and theirs and prefixes is None:
            # Both prefixes must be real wrappers: head.0.weight is not aux.0.weight, and conv.weight is not fc.weight.
            wraps = 2 * len(mine) > len(by_prefix[0][""])
            if not (wraps and any(_has_a_module(unwrapped(name).removeprefix(ours)) for name in pairs)):
                continue
        taken = set(pairs.values())
        found.append(Pairing({name: name for name in same if name not in taken} | pairs, (ours, theirs)))
    best, *others = sorted(found, key=lambda each: (-len(each.pairs), sum(map(len, each.prefixes))))
    rival = next((each for each in others if len(each.pairs) == len(best.pairs) and each.pairs != best.pairs), None)
    if rival is not None and any(best.prefixes):
        side = int(best.prefixes[1] != rival.prefixes[1])
        raise SurgeryError(
            f"The names match equally well under the prefixes '{best.prefixes[side]}' and '{rival.prefixes[side]}'. "
            "Choose the checkpoint's weights with 'key' (--key), or ignore the others."
        )
    return best


def _has_a_module(name: str) -> bool:
    return re.search(r"[./]|(?<!running)_", name) is not None


def _prefixes(names: Iterable[str]) -> list[str]:
    counts = Counter[str]()
    for name in map(unwrapped, names):
        separators = re.finditer(r"[./]" if re.search("[./]", name) else "_", name)
        counts.update(name[: each.end()] for each in separators)
    return ["", *(prefix for prefix, _ in counts.most_common(_MAX_PREFIXES))]


def _by_suffix(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Indexes the names by what follows the prefix. Names that would share a key are left out."""
    owners = defaultdict(list)
    for name in names:
        if (plain := unwrapped(name)).startswith(prefix):
            owners[normalized(plain.removeprefix(prefix))].append(name)
    return {rest: found[0] for rest, found in owners.items() if len(found) == 1}
