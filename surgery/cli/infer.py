"""The infer command."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, only_json, say, show_files
from surgery.errors import VerificationError, count, shown

if TYPE_CHECKING:
    from surgery.commands.infer.running import Inferred

_MOST_LISTED = 10


@click.command()
@click.argument("model")
@flags.data
@flags.preprocess
@click.option("--draw", metavar="DIR", help="Draw the boxes, masks, keypoints or classes on each picture, into DIR.")
@flags.task
@click.option("--save-outputs", metavar="FILE.json", help="Write the outputs in Polygraphy's format.")
@click.option(
    "--golden/--no-golden", default=None, help="Check against the golden outputs. By default, if the model has them."
)
@click.option("--runs", type=click.IntRange(min=0), default=10, metavar="N", help="The timed runs. The default is 10.")
@click.option(
    "--backend",
    type=click.Choice(["auto", "hardware", "onnxruntime"], case_sensitive=False),
    default="auto",
    help="Run the engines, or simulate them. The default is the hardware on a Jetson.",
)
@click.option(
    "--dla-core",
    "dla_cores",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="N",
    help="A DLA core. Repeat it to share the frames between two. The default is the conversion's.",
)
@click.option(
    "--engine",
    "engines",
    multiple=True,
    metavar="FILE",
    help="An engine or loadable that is not beside the model. Repeat it for each part, in running order.",
)
@click.option("--rounding/--no-rounding", default=True, help="In ONNX Runtime: simulate each layer's FP16 or INT8.")
@flags.as_json
def infer(model: str, preprocess: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Run a converted model on pictures or arrays: time it, check it, and draw what it finds.

    On a Jetson it runs the engines and loadables, and elsewhere it simulates them in ONNX Runtime. Pictures are
    preprocessed as the conversion declared. The exit status is 1 if the golden check fails.
    """
    from surgery.commands.infer import running
    from surgery.pipeline.settings import parse_preprocessing

    with only_json(as_json), Terminal() as terminal:
        found = running.infer(model, preprocess=parse_preprocessing(preprocess), observer=terminal, **options)
    if as_json:
        say(json.dumps(found.summary(), indent=1))
    else:
        say("\n".join(_lines(found)))
        files = found.predictions.files
        show_files(files if len(files) <= _MOST_LISTED else files[-1:])
        if len(files) > _MOST_LISTED:
            say(f"Wrote {len(files) - 1} more files, such as {shown(files[0])}")
    return VerificationError.exit_status if found.golden and found.golden.failures else 0


def _lines(found: Inferred) -> Iterator[str]:
    yield found.description
    predictions, golden, timing = found.predictions, found.golden, found.timing
    if predictions.samples:
        task = predictions.task
        read = "Its task is not recognized." if task is None else f"The task is {task.name}: {task.assumed}."
        yield f"Ran {count(predictions.samples, 'sample')}. {read}"
    captions = [f"  {name}: {overlay.caption}" for name, overlay in predictions.overlays if overlay.caption]
    yield from captions[:_MOST_LISTED]
    if len(captions) > _MOST_LISTED:
        yield f"  and {len(captions) - _MOST_LISTED} more, which --json lists"
    if golden is not None:
        on = f"on {count(golden.samples, 'sample')} (tolerance {golden.tolerance:g})"
        if golden.failures:
            yield f"The outputs differ from the golden outputs {on}: {'; '.join(golden.failures)}."
        else:
            yield f"The outputs agree with the golden outputs {on}."
    if timing is not None:
        times = (
            f"{timing.median_ms:.3g} ms a frame, the median of {count(timing.runs, 'run')} ({timing.least_ms:.3g} to "
            f"{timing.most_ms:.3g}); {timing.frames_per_second:.3g} frames a second when they overlap."
        )
        if found.backend == "hardware":
            yield f"Measured on this machine, with the packing and the copies: {times}"
        else:
            yield f"In ONNX Runtime, which says nothing of the board's speed: {times}"
        if found.estimate is not None:
            yield f"The estimate for {found.estimate.module} is {found.estimate.latency_ms:.3g} ms."
