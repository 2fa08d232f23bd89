"""The report: one HTML page that needs no other file, no network and no script."""

from __future__ import annotations

import importlib.resources
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from surgery.commands.check.examining import examine
from surgery.commands.golden import against_the_reference
from surgery.commands.hints import BOUNDS
from surgery.commands.milliseconds import (
    NEEDS_SHAPES,
    heading,
    is_slower_than_the_export,
    ms,
    remarks,
    table,
    titled,
)
from surgery.commands.report.causes import causes_of
from surgery.commands.report.chart import chart_of
from surgery.commands.report.network import draw
from surgery.commands.report.pictures import pair_of
from surgery.commands.report.timeline import timeline_of
from surgery.commands.report.tradeoffs import plot_of
from surgery.commands.summary import describe_placement, pass_lines, printable, result_lines
from surgery.deploy.companions import stem_of
from surgery.deploy.needs import BuildNeeds
from surgery.deploy.planning import BuildUnit, limits_of
from surgery.deploy.trtexec import trtexec_flags
from surgery.dla.comparison import Latency
from surgery.errors import SurgeryError
from surgery.graph.shapes import infer_shapes
from surgery.pipeline.result import Result
from surgery.quant.cache import CACHE_SUFFIX
from surgery.quant.outcome import Simulation
from surgery.report import Observer
from surgery.version import __version__

_RESULT = "This result"
_SLOWEST = 5


def render_report(
    result: Result, units: Sequence[BuildUnit], needs: BuildNeeds, observer: Observer, *, source: Path, output: Path,
    bgr: bool,
) -> bytes:  # fmt: skip
    assert result.trace is not None
    target, placement, stem = needs.target, result.placement, stem_of(output)
    before, after = result.trace.original.model(), result.model.clone()
    infer_shapes(before)
    latency = result.latency
    of_the_export = latency and Latency(latency.raw or latency.result, latency.gpu_only)
    was = examine(before, target, observer, latency=of_the_export)
    now = examine(after, target, observer, fixes=bool(placement.on("gpu")), latency=latency, objective=needs.objective)
    earlier, remaining = causes_of(was, "was"), causes_of(now, "now")
    maps = {
        "Before": (describe_placement(was.placement), draw(before.graph, was.placement, earlier)),
        "After": (describe_placement(placement), draw(after.graph, now.placement, remaining)),
    }
    verification = result.verification
    text = _template().render(
        source=source.name,
        stem=stem,
        target=target,
        version=__version__,
        verdict=_verdict(result, has_dla=target.dla is not None),
        lines=[*result_lines(result, target, verbose=False), *(verification.left_out if verification else ())],
        uses_cpu=bool(result.cpu_nodes),
        maps=maps,
        earlier=earlier,
        remaining=remaining,
        passes=[(report, list(pass_lines(report, verbose=False))) for report in result.reports],
        commands=[_command(unit, stem, output.name) for unit in units],
        script=shlex.quote(f"./{stem}.build.sh"),
        limits=limits_of(units),
        check=result.check_command,
        **_times(latency),
        **_accuracy(result.int8.simulation if result.int8 else None, bgr),
        **_layers(result, needs, observer),
    )
    return text.encode(errors="backslashreplace")


def _template() -> jinja2.Template:
    def visible(value: Any) -> Any:
        """Escapes control characters. A macro's result is markup whose values have already been escaped."""
        return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=visible, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["ms"] = ms
    return environment.from_string(importlib.resources.files(__name__).joinpath("report.html").read_text("utf-8"))


def _verdict(result: Result, *, has_dla: bool) -> dict[str, str]:
    verification, unknown = result.verification, result.placement.on("unknown")
    if verification is None or verification.verdict == "not verified":
        proof, sound = "Not verified", False
    else:
        proof, sound = verification.verdict.capitalize(), verification.verified
        proof += " on noise" * (verification.data == "noise")
    if result.int8 is not None:
        simulated = result.int8.simulation is not None
        proof, sound = f"{proof}; INT8 {'simulated' if simulated else 'not simulated'}", sound and simulated
    latency, time = result.latency, "The latency is not estimated."
    if latency is not None:
        gpu = f", with {ms(latency.result.gpu_ms)} of GPU time" if has_dla else ""
        gpu += f" and {ms(latency.result.cpu_ms)} of CPU time" if latency.result.cpu_ms else ""
        time = f"Estimated at {ms(latency.result.latency_ms)}{gpu}."
    grade = "open" if not sound else "good" if latency and not unknown and _is_good(latency) else "fair"
    return {"text": f"{time} {proof}.", "grade": grade}


def _is_good(latency: Latency) -> bool:
    """Whether the estimate is whole, and favours neither the raw export nor the GPU alone."""
    is_poor = latency.dla_is_a_poor_choice or latency.cpu_dominates
    return not (latency.result.uncounted or is_poor or is_slower_than_the_export(latency))


def _times(latency: Latency | None) -> dict[str, Any]:
    if latency is None:
        return {"latency": None, "remarks": [NEEDS_SHAPES], "timeline": None}
    header, *figures = table(latency, _RESULT)
    return {
        "latency": latency,
        "heading": heading(latency),
        "header": header,
        "figures": figures,
        "own": _RESULT,
        "remarks": list(remarks(latency)),
        "timeline": timeline_of(titled(latency, _RESULT)),
        "slowest": sorted(latency.result.layers, key=lambda layer: -layer.ms)[:_SLOWEST],
        "bounds": BOUNDS,
    }


def _accuracy(simulation: Simulation | None, bgr: bool) -> dict[str, Any]:
    scored = simulation.outputs.task if simulation and simulation.outputs.measures else None
    pairs = [pair_of(scored.task, example, bgr=bgr) for example in scored.worst] if scored else []
    return {"simulation": simulation, "plot": simulation and plot_of(simulation), "pairs": pairs}


def _layers(result: Result, needs: BuildNeeds, observer: Observer) -> dict[str, Any]:
    assert result.trace is not None
    found, why = None, "Verification was off, so the model was not run."
    if result.verification is not None:
        observer.working("Measuring each layer's error")
        try:
            found = against_the_reference(result, needs.target, layers=True)
            why = "No intermediate tensor of the result corresponds to one in the original."
        except SurgeryError as problem:
            why = f"The error could not be measured. {problem}"
    layers = found.layers if found else []
    return {
        "found": found,
        "no_layers": why,
        "chart": chart_of(layers) if layers else None,
        "worst": sorted(layers, key=lambda row: -row.error)[:10],
        "simulated": result.int8 is not None,
    }


def _command(unit: BuildUnit, stem: str, output: str) -> str:
    model = f"{stem}{unit.tag}.onnx" if unit.tag else output
    files = [f"--onnx=./{model}", f"--saveEngine=./{stem}{unit.tag}{unit.plan.suffix}"]
    return shlex.join(["trtexec", *files, *trtexec_flags(unit.plan, stem + CACHE_SUFFIX)])
