"""The compare command."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, say, show_files
from surgery.dla.targets import DEFAULT_TARGET
from surgery.errors import VerificationError, count

if TYPE_CHECKING:
    from surgery.commands.compare import Compared
    from surgery.verify.comparator import Row

_MAX_LAYERS = 10


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--target", metavar="T", help="The target to simulate a calibration cache for. Default: the manifest's.")
@flags.board
@flags.shape
@flags.data
@click.option("--load-inputs", metavar="PATH", help="Polygraphy's name for --data.")
@flags.preprocess
@click.option("--layers", is_flag=True, help="Also compare intermediate tensors, even if B has renamed them.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    metavar="E",
    help="The largest error allowed, relative to an output's scale.",
)
@click.option("--min-snr", type=float, metavar="DB", help="Use a minimum signal-to-noise ratio instead, for INT8.")
@click.option("--save-inputs", metavar="FILE", help="Write the samples, for 'polygraphy run --load-inputs'.")
@click.option("--save-outputs", metavar="FILE", help="Write the outputs of A and B, for Polygraphy's --load-outputs.")
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="With --layers: list every tensor, not only the worst.")
def compare(
    first: str, second: str, shape: tuple[str, ...], data: str | None, load_inputs: str | None,
    preprocess: tuple[str, ...], as_json: bool, verbose: bool, module: str | None, dla_clock: float | None,
    **options: Any,
) -> int:  # fmt: skip
    """Compare two models, or a model and an engine, through Polygraphy.

    A is the reference. Each is an ONNX model, an engine that this machine can run, or a file or folder that
    Polygraphy's --save-outputs wrote. The exit status is 1 if an output differs.
    """
    from surgery.dla.targets.loading import load_target, on_module
    from surgery.pipeline.settings import Work, parse_shapes

    if data is not None and load_inputs is not None:
        raise click.UsageError("--data and --load-inputs are the same. Give one.")
    samples = Work.parse({"data": flags.samples_from(data or load_inputs, preprocess)}, "the flags").data
    shapes = parse_shapes(shape)
    if module or dla_clock:  # they change no result, but a script may give every command the same flags
        on_module(load_target(options["target"] or DEFAULT_TARGET), module, dla_clock)
    from surgery.commands.compare import compare_files

    with Terminal() as terminal:
        found = compare_files(first, second, data=samples, shapes=shapes, observer=terminal, **options)
    if as_json:
        say(json.dumps(found.summary(), indent=1))
    else:
        say("\n".join(_lines(found, verbose)))
        show_files(found.files)
    return VerificationError.exit_status if found.failures else 0


def _lines(compared: Compared, verbose: bool) -> Iterator[str]:
    found, bound = compared.found, compared.bound
    yield from (f"Notice: {sentence}" for sentence in found.notices)
    if layers := found.layers:
        worst = set(sorted(layers, key=lambda row: -row.error)[: None if verbose else _MAX_LAYERS])
        renamed = sum(row.paired_by != "name" for row in layers)
        paired = f"{len(layers)} of {count(found.tensors, 'tensor')} matched" if found.tensors else "Tensors"
        shown = "" if len(worst) == len(layers) else f". The {len(worst)} worst, in execution order (-v lists all)"
        yield f"{paired}{f', {renamed} under another name' if renamed else ''}{shown}:"
        yield from _table([row for row in layers if row in worst])
    yield "Outputs:"
    yield from _table(found.outputs)
    on = f"on {count(found.samples, 'sample')} of {compared.data} ({bound.describe()})"
    if not compared.failures:
        yield f"{compared.second} agrees with {compared.first} {on}."
        return
    failure = compared.failures[0]
    by_snr = bound.min_snr is not None and failure.other and not failure.as_set
    detail = f"has {failure.snr or 0:.1f} dB" if by_snr else failure.detail
    yield f"{compared.second} differs from {compared.first} {on}: '{failure.name}' {detail}."
    if row := compared.first_divergence:
        producer = f", from {row.op} node '{row.node}'" if row.op else ""
        yield f"The first tensor that diverges is '{row.name}'{producer}: it {row.detail}."
    elif not layers:
        yield "Add --layers to find the first tensor that diverges."


def _table(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        snr = "" if row.snr is None else "exact" if row.error == 0 else f"{row.snr:.1f} dB"
        other = f" = {row.other} (by {row.paired_by})" if row.other not in (row.name, "") else ""
        as_set = "" if row.as_set is None else f", which {row.detail}"
        yield f"  error {row.error:<8.2g} {snr:>9}  {row.name}{other}{as_set}"
