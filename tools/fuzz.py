"""Run the tests' random graphs and damaged files for longer, and list each kind of fault with its seeds.

A seed that takes far longer than the others counts as a fault too.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from surgery.errors import brief, listing

_TOO_SLOW = 10  # seconds


def faults_of(case: Callable[[int], None], seeds: Iterable[int]) -> dict[str, list[tuple[int, str]]]:
    """Returns the failing seeds with their messages, grouped by where the error was raised."""
    found = defaultdict(list)
    for seed in seeds:
        started = time.perf_counter()
        try:
            case(seed)
        except Exception as problem:
            frames = traceback.extract_tb(problem.__traceback__)
            *_, last = (frame for frame in frames if "site-packages" not in frame.filename)
            place = f"{type(problem).__name__} at {Path(last.filename).name}:{last.lineno}"
            found[place].append((seed, brief(problem)))
        if (seconds := time.perf_counter() - started) > _TOO_SLOW:
            found["Slow"].append((seed, f"{seconds:.0f} s"))
    return found


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    kinds = importlib.import_module("tests.fuzz").KINDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(kinds)}; by default, all")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3000)
    given = parser.parse_args()
    if unknown := set(given.kinds) - set(kinds):
        parser.error(f"there is no kind {listing(unknown)}. Choose from: {', '.join(kinds)}")
    failed = False
    for kind in given.kinds or kinds:
        found = faults_of(kinds[kind], range(given.first, given.first + given.seeds))
        print(f"{kind}: {sum(map(len, found.values()))} faults in {given.seeds} seeds", flush=True)
        for place, faults in found.items():
            print(f"  {place}, for seeds {listing((seed for seed, _ in faults), 12)}: {faults[0][1]!a}", flush=True)
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
