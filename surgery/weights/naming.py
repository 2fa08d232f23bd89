"""Pairing two sets of tensor names that differ by wrappers' prefixes and by separators."""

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
_MOST_PREFIXES = 12


@dataclass(frozen=True)
class Rules:
    """A name in `exact` takes its new one. Any other loses its prefixes, then goes through each expression."""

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
    """Without what DataParallel, torch.compile and their like put in."""
    return _WRAPPERS.sub("", name)


def squashed(name: str) -> str:
    """The same for every way to write the separators."""
    return re.sub(r"[./_]+", "_", unwrapped(name).removesuffix(":0")).strip("_")


def covers(pattern: str, name: str) -> bool:
    return any(matches(each, pattern) for each in (name, unwrapped(name), path_of(name)))


def in_numeric_order(name: str) -> list[list[tuple[int, str]]]:
    """A sorting key that puts block 2 before block 10."""
    return [
        [
            (len(run.lstrip("0")), run.lstrip("0")) if run.isdigit() else (2**31, run)
            for run in re.findall(r"\d+|\D+", part)
        ]
        for part in path_of(name).split("/")
    ]


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, str]  # the right name for each left name that has one
    prefixes: tuple[str, str] = ("", "")  # what each side has in front of them


def pair_up(left: Collection[str], right: Collection[str]) -> Pairing:
    """Under the one pair of prefixes that matches the most. Refuses if two are as good and disagree."""
    sides = [
        {prefix: _by_rest(names, prefix) for prefix in _prefixes(names)}
        for names in ([name for name in left if not is_made_up(name)], [name for name in right if not is_made_up(name)])
    ]
    same = {name: name for name in left if name in right}
    found = []
    for (ours, mine), (theirs, yours) in itertools.product(*(side.items() for side in sides)):
        shared = [rest for rest in mine if rest in yours]
        # conv.weight is not fc.weight behind another wrapper.
        if ours and theirs and not any(_has_a_module(unwrapped(mine[rest]).removeprefix(ours)) for rest in shared):
            continue
        pairs = {mine[rest]: yours[rest] for rest in shared}
        taken = set(pairs.values())
        found.append(Pairing({name: name for name in same if name not in taken} | pairs, (ours, theirs)))
    best, *others = sorted(found, key=lambda each: (-len(each.pairs), sum(map(len, each.prefixes))))
    rivals = [each for each in others if len(each.pairs) == len(best.pairs) and each.pairs != best.pairs]
    if rivals and any(best.prefixes):
        name = next(name for name in best.pairs if best.pairs[name] != rivals[0].pairs.get(name))
        choice = f"'{name}' fits '{best.pairs[name]}'"
        side = int(best.prefixes[1] != rivals[0].prefixes[1])
        raise SurgeryError(
            f"The names match equally well behind '{best.prefixes[side]}' and behind '{rivals[0].prefixes[side]}' "
            f"({choice}, for one). Choose the checkpoint's weights with 'key' (--key), or ignore the others."
        )
    return best


def _has_a_module(name: str) -> bool:
    return re.search(r"[./]|(?<!running)_", name) is not None


def _prefixes(names: Iterable[str]) -> list[str]:
    counts = Counter[str]()
    for name in map(unwrapped, names):
        separators = re.finditer(r"[./]" if re.search("[./]", name) else "_", name)
        counts.update(name[: each.end()] for each in separators)
    return ["", *(prefix for prefix, _ in counts.most_common(_MOST_PREFIXES))]


def _by_rest(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Each name by what follows the prefix, unless another has the same."""
    owners = defaultdict(list)
    for name in names:
        if (plain := unwrapped(name)).startswith(prefix):
            owners[squashed(plain.removeprefix(prefix))].append(name)
    return {rest: found[0] for rest, found in owners.items() if len(found) == 1}
