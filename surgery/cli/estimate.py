"""The estimate command."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import only_json, say
from surgery.cli.tables import wrapped
from surgery.commands.frame_rates import wanted_rates
from surgery.commands.milliseconds import Subject, latency_lines, ms
from surgery.errors import count

if TYPE_CHECKING:
    from surgery.commands.estimate import Estimated
    from surgery.dla.latency import LayerTime

_SLOWEST = 8
_KINDS = {"start": "starting loadables", "reformat": "reformatting", "conversion": "changing precision"}


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--fps",
    multiple=True,
    metavar="[NAME=]RATE",
    help="The wanted frame rate of all models, or of the one with this path, file name or stem. Repeatable.",
)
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
    models: tuple[str, ...], fps: tuple[str, ...], shape: tuple[str, ...], no_gpu_fallback: bool, as_json: bool,
    verbose: bool, **options: Any,
) -> None:  # fmt: skip
    """Estimate the latency and the GPU time, layer by layer.

    A raw export is taken as trtexec would build it, and a converted model as its manifest says. Nothing is run or
    written. With several models or --fps, it says what to put on each DLA core and on the GPU, and the frame rates to
    expect.
    """
    wanted, options = wanted_rates(fps, models), options | {"gpu_fallback": not no_gpu_fallback}
    (_several if len(models) > 1 else _one)(models, wanted, shape, options, as_json=as_json, verbose=verbose)


def _one(
    paths: Sequence[str], wanted: Sequence[float | None], shape: Sequence[str], options: dict[str, Any], *,
    as_json: bool, verbose: bool,
) -> None:  # fmt: skip
    from surgery.cli.sharing import sharing_document, sharing_lines
    from surgery.commands.estimate import estimate_model
    from surgery.commands.sharing import share
    from surgery.pipeline.settings import parse_shapes

    with only_json(as_json):
        found = estimate_model(paths[0], shapes=parse_shapes(shape), **options)
    sharing = share(paths, [found], wanted) if any(wanted) else None
    if as_json:
        say(json.dumps(found.summary() | ({"assignment": sharing_document(sharing)} if sharing else {}), indent=1))
    else:
        notices = (f"Notice: {sentence}" for sentence in found.notices)
        say("\n".join([*notices, *_lines(found, verbose), *(["", *sharing_lines(sharing)] if sharing else [])]))


def _several(
    paths: Sequence[str], wanted: Sequence[float | None], shape: Sequence[str], options: dict[str, Any], *,
    as_json: bool, verbose: bool,
) -> None:  # fmt: skip
    from surgery.cli.sharing import sharing_document, sharing_lines
    from surgery.commands.several import estimate_several
    from surgery.commands.sharing import share
    from surgery.pipeline.settings import parse_shapes

    shapes = [each for flag in shape for each in parse_shapes([flag]).items()]  # two models may use one name
    with only_json(as_json):
        found = estimate_several(paths, shapes=shapes, **options)
    sharing = share(paths, found.models, wanted)
    if as_json:
        document = sharing_document(sharing)
        document["notices"] = found.notices
        for entry, path, model in zip(document["models"], paths, found.models, strict=True):
            entry |= {"path": path, "estimate": model.summary()}
        say(json.dumps(document, indent=1))
        return
    say("\n".join([*(f"Notice: {sentence}" for sentence in found.notices), *sharing_lines(sharing)]))
    for path, model in dict(zip(paths, found.models, strict=True)).items() if verbose else ():
        say("\n".join([f"\n{path}, by itself:", *_lines(model, verbose)]))


def _lines(found: Estimated, verbose: bool) -> Iterator[str]:
    from surgery.commands.hints import BOUNDS

    latency, result = found.latency, found.latency.result
    subject: Subject = "part" if found.is_part else "model" if found.is_converted else "export"
    yield from latency_lines(latency, "This model" if found.is_converted else "Raw export", subject)
    if not result.layers:
        yield "The model computes nothing in an inference: it has only constants, casts and views."
        return
    shares: dict[str, float] = {}
    for layer in result.layers:
        what = f"{layer.device.upper()} layers" if layer.kind == "layer" else _KINDS[layer.kind]
        shares[what] = shares.get(what, 0) + layer.ms
    parts = (f"{what} {ms(time)}" for what, time in sorted(shares.items(), key=lambda pair: -pair[1]))
    yield f"\nThe time goes to: {', '.join(parts)}."
    pairs = list(zip(result.layers, found.hints, strict=True))
    shown = pairs if verbose else sorted(_with_edges_merged(pairs), key=lambda pair: -pair[0].ms)[:_SLOWEST]
    table = [("Time", "Device", "Layer", "Bound by", "Would help")]
    for layer, hint in shown:
        device = f"{layer.device} {layer.precision or ''}".upper().strip()
        name = layer.name if layer.op in layer.name else f"{layer.op}: {layer.name}"
        table.append((ms(layer.ms), device, name, BOUNDS[layer.bound], hint))
    yield "\nEvery layer, as estimated:" if verbose else "\nThe slowest layers, as estimated:"
    yield from wrapped(table, 4, {2: 40, 3: 16})
    if len(shown) < len(pairs):
        yield f"--verbose and --json list all {len(pairs)}."


def _with_edges_merged(pairs: Sequence[tuple[LayerTime, str]]) -> Iterator[tuple[LayerTime, str]]:
    """Yields the layers, and one row for each kind of overhead."""
    yield from (pair for pair in pairs if pair[0].kind == "layer")
    for kind, noun in (("start", "loadable"), ("reformat", "tensor"), ("conversion", "tensor")):
        if alike := [pair for pair in pairs if pair[0].kind == kind]:
            slowest, hint = max(alike, key=lambda pair: pair[0].ms)
            yield replace(slowest, name=count(len(alike), noun), ms=sum(layer.ms for layer, _ in alike)), hint
