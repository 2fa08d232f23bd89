"""Reads and writes Polygraphy's input and output files, and makes the commands that check an engine against them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.comparator import RunResults
from polygraphy.json import to_json

from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.runtime.quiet import logged
from surgery.verify.metric import FINEST, Difference
from surgery.verify.sets import Overlap, as_sets

Results = Sequence[Mapping[str, Any]]  # by sample
_MARGIN = 2  # a factor on the error that was seen here, because a board rounds in another order
_OTHER_QUANTITY = 32  # a slice this many times smaller than its output holds another kind of quantity
_WIDEST = 0.25  # the largest tolerance. It must fail a slice of all zeros, whose error is 0.5


def encode_inputs(samples: Iterable[Mapping[str, Array]]) -> bytes:
    text: str = to_json([dict(feeds) for feeds in samples])
    return text.encode()


def encode_outputs(runs: Mapping[str, Results]) -> bytes:
    """Encodes results, given by runner name, as a Polygraphy outputs file."""
    saved = RunResults()
    for name, results in runs.items():
        saved.add([dict(each) for each in results], runtime=0.0, runner_name=name)
    text: str = to_json(saved)
    return text.encode()


def read_outputs(path: Path) -> dict[str, Results]:
    """Returns the results by runner name, from a file or a folder that --save-outputs wrote."""
    fix = "Write it with 'polygraphy run --save-outputs'. A file of inputs goes after --data."
    if not path.exists():
        raise SurgeryError(f"{path} does not exist. Check the path.")
    with logged(f"Cannot read {path} as Polygraphy's outputs", fix):
        saved = RunResults.concat(RunResults.load_streaming(str(path)))
        runs: dict[str, Results] = {name: [dict(each.items()) for each in run] for name, run in saved if run}
    if not runs:
        raise SurgeryError(f"{path} holds no results. {fix}")
    return runs


def absolute_tolerances(expected: Results, seen: Results, relative: float) -> dict[str, float]:
    """Returns, by output, the absolute tolerance with which `seen` passes Polygraphy's test with a margin."""
    bounds: dict[str, float] = {}
    for wants, gots in zip(expected, seen, strict=True):
        for name, want in wants.items():
            finite = np.isfinite(want) & np.isfinite(gots[name])
            size, gap = np.abs(want[finite].astype(float)), np.abs(want[finite].astype(float) - gots[name][finite])
            floor = relative * FINEST * min(size.max(initial=0), 1)
            bounds[name] = max(bounds.get(name, 0), floor, (_MARGIN * gap - relative * size).max(initial=0))
    return {name: float(f"{bound * 1.05:.2g}") for name, bound in bounds.items()}  # rounded, and never down


def hides_small_values(expected: Results, name: str, relative: float, absolute: float) -> bool:
    """Whether an absolute tolerance that suits an output's large values is too wide for a slice of small ones."""
    arrays = [wants[name] for wants in expected if wants[name].dtype.kind == "f"]
    whole = max((np.abs(each[np.isfinite(each)]).max(initial=0) for each in arrays), default=0)
    in_a_slice, overall = _worst(arrays, (each + absolute for each in arrays)), absolute / (float(whole) or 1)
    return in_a_slice > min(max(relative, _MARGIN * overall), _OTHER_QUANTITY * overall)


def slice_error(expected: Results, seen: Results, name: str) -> float:
    """Returns an output's error as `surgery compare` measures it, with each slice on its own scale."""
    return _worst((wants[name] for wants in expected), (gots[name] for gots in seen))


def set_error(expected: Results, seen: Results, name: str) -> float:
    """Returns about the least tolerance with which an output that follows a choice passes as a set."""
    for tolerance in (_WIDEST / 8, _WIDEST / 4, _WIDEST / 2, _WIDEST):
        total, pairs = Overlap(), zip(expected, seen, strict=True)
        overlaps = [as_sets(wants[name], gots[name], tolerance) for wants, gots in pairs]
        for overlap in filter(None, overlaps):
            total.add(overlap)
        if all(overlaps) and total.holds(0):
            return tolerance
    return min(slice_error(expected, seen, name), 1)


def slice_tolerance(error: float, relative: float) -> float:
    """Returns a tolerance that passes `error` with a margin, but is capped so that a plainly wrong slice fails."""
    return max(relative, min(float(f"{_MARGIN * error * 1.05:.2g}"), _WIDEST))


def _worst(wants: Iterable[Array], gots: Iterable[Array]) -> float:
    difference = Difference()
    for want, got in zip(wants, gots, strict=True):
        difference.add(want.astype(np.float32) if want.dtype == np.float16 else want, got)
    return difference.worst()[0]


def compare_commands(engine: str, inputs: str, outputs: str, results: str, tolerance: float) -> tuple[str, str]:
    """Returns a command that runs the engine and saves its `results`, and one that compares those on any machine."""
    run = [*_run(engine, inputs), "--save-outputs", f"./{results}"]
    judge = ["surgery", "compare", f"./{outputs}", f"./{results}", "--tolerance", f"{tolerance:g}"]
    return shlex.join(run), shlex.join(judge)


def bounds_in(command: str) -> tuple[float, dict[str, float] | None]:
    """Returns the tolerance in a stored check command. If Polygraphy judges alone, also the absolute one by output.

    The key "" then stands for the outputs that are not named.
    """
    words = shlex.split(command)
    if words[-2] == "--tolerance":
        return float(words[-1]), None
    at = len(words) - 1 - words[::-1].index("--rtol")
    named = (word.rpartition(":") for word in words[at + 3 : -1])
    return float(words[at + 1]), {name: float(bound) for name, _, bound in named}


def _run(engine: str, inputs: str) -> list[str]:
    return ["polygraphy", "run", f"./{engine}", "--model-type", "engine", "--trt", "--load-inputs", f"./{inputs}"]


def check_command(engine: str, inputs: str, outputs: str, relative: float, absolute: Mapping[str, float]) -> str:
    """Returns the Polygraphy command that checks the engine. It must be run in the folder of the three files."""
    # Polygraphy would take a name that starts with '-' for a flag, so such an output gets the default.
    default = max((bound for name, bound in absolute.items() if name.startswith("-")), default=None)
    named = [f"{name}:{bound:g}" for name, bound in absolute.items() if not name.startswith("-")]
    bounds = ["--rtol", f"{relative:g}", "--atol", *([] if default is None else [f"{default:g}"]), *named]
    return shlex.join([*_run(engine, inputs), "--load-outputs", f"./{outputs}", *bounds, "--infinities-compare-equal"])
