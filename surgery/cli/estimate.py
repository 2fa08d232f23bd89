"""The estimate command."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import only_json, say
from surgery.commands.milliseconds import aligned, latency_lines, ms

if TYPE_CHECKING:
    from surgery.commands.estimate import Estimated

_SLOWEST = 8
_KINDS = {"start": "starting loadables", "reformat": "reformatting"}


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@flags.target
@flags.shape
@flags.pinning_data
@click.option(
    "--precision",
    type=click.Choice(["fp16", "int8"], case_sensitive=False),
    help="The precision of the build. The default is the manifest's, or else fp16.",
)
@click.option("--gpu", multiple=True, metavar="PATTERN", help="Put matching nodes on the GPU. Repeatable.")
@click.option("--keep-fp16", multiple=True, metavar="PATTERN", help="Keep matching nodes out of INT8. Repeatable.")
@click.option("--no-gpu-fallback", is_flag=True, help="The inputs and outputs are in the DLA's own formats.")
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="List every layer, in running order.")
def estimate(
    models: tuple[str, ...], shape: tuple[str, ...], no_gpu_fallback: bool, as_json: bool, verbose: bool, **options: Any
) -> None:
    """Estimate the latency and the GPU time, layer by layer.

    A raw export is taken as trtexec would build it, and a converted model as its manifest says. Nothing is run or
    written.
    """
    from surgery.commands.estimate import estimate_model
    from surgery.pipeline.settings import parse_shapes

    with only_json(as_json):
        found = estimate_model(models[0], shapes=parse_shapes(shape), gpu_fallback=not no_gpu_fallback, **options)
    say(json.dumps(found.summary(), indent=1) if as_json else "\n".join(_lines(found, verbose)))


def _lines(found: Estimated, verbose: bool) -> Iterator[str]:
    from surgery.commands.hints import BOUNDS

    yield from (f"Notice: {sentence}" for sentence in found.notices)
    yield from latency_lines(found.latency, "This model" if found.is_converted else "Raw export")
    result = found.latency.result
    if not result.layers:
        return
    shares: dict[str, float] = {}
    for layer in result.layers:
        what = f"{layer.device.upper()} layers" if layer.kind == "layer" else _KINDS[layer.kind]
        shares[what] = shares.get(what, 0) + layer.ms
    parts = (f"{what} {ms(time)}" for what, time in sorted(shares.items(), key=lambda pair: -pair[1]))
    yield f"\nThe time goes to: {', '.join(parts)}."
    pairs = list(zip(result.layers, found.hints, strict=True))
    shown = pairs if verbose else sorted(pairs, key=lambda pair: -pair[0].ms)[:_SLOWEST]
    table = [("Time", "Device", "Layer", "Bound by", "Would help")]
    for layer, hint in shown:
        device = f"{layer.device} {layer.precision or ''}".upper().strip()
        name = layer.name if layer.op in layer.name else f"{layer.op}: {layer.name}"
        table.append((ms(layer.ms), device, name, BOUNDS[layer.bound], hint))
    yield "\nEvery layer, as estimated:" if verbose else "\nThe slowest layers, as estimated:"
    yield from aligned(table)
    if len(shown) < len(pairs):
        yield f"--verbose and --json list all {len(pairs)}."
