"""The build command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from surgery.cli import flags
from surgery.cli.audit import show_audits
from surgery.cli.printing import Terminal, show_files
from surgery.errors import SurgeryError

_FORMAT = "[NAME=]TYPE:FORMAT"


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="ENGINE", help="The engine or loadable to write.")
@click.option("--on", "host", metavar="USER@HOST", help="Build on this board, or 'local', and audit the build log.")
@click.option("--no-timing", is_flag=True, help="With --on: do not run the engine to time it.")
@flags.target
@flags.shape
@flags.pinning_data
@click.option(
    "--device", type=click.Choice(["dla", "gpu"], case_sensitive=False), help="Default: the DLA, if the target has one."
)
@click.option("--dla-core", type=click.IntRange(min=0), metavar="N", help="The DLA core. The default is 0.")
@click.option("--gpu-fallback/--no-gpu-fallback", default=None, help="Let unsupported layers run on the GPU.")
@click.option("--standalone/--no-standalone", default=None, help="Build a loadable for cuDLA instead of an engine.")
@click.option("--input-format", multiple=True, metavar=_FORMAT, help="Such as fp16:chw16 or int8:dla_hwc4. Repeatable.")
@click.option("--output-format", multiple=True, metavar=_FORMAT, help="Such as fp16:dla_linear. Repeatable.")
@click.option(
    "--memory",
    multiple=True,
    metavar="POOL=SIZE",
    help="dla_sram, dla_local_dram, dla_global_dram or workspace, such as dla_sram=512KiB. Repeatable.",
)
@click.option("--sparsity/--no-sparsity", default=None, help="Use sparse kernels for weights that are already 2:4.")
@click.option("--timing-cache", metavar="PATH", help="A timing cache to reuse and update, which makes builds faster.")
@click.option(
    "--profile",
    multiple=True,
    metavar="NAME=MIN:OPT:MAX",
    help="For GPU builds: a dynamic input's range, such as x=1x3x64x64:4x3x64x64:8x3x64x64. Repeatable.",
)
def build(
    model: str, output: str, host: str | None, no_timing: bool, target: str | None, shape: tuple[str, ...],
    data: str | None, device: str | None, module: str | None, dla_clock: float | None, **options: Any,
) -> None:  # fmt: skip
    """Build a TensorRT engine or DLA loadable, here or on a board.

    The manifest next to a converted model supplies its target, its device and precision constraints, its INT8 scales
    and the options of its pipeline's build section. The flags below override those options.
    """
    from surgery.pipeline.settings import parse_shapes

    options |= {key: _formats(options[key]) for key in ("input_format", "output_format")}
    options["memory"] = flags.pairs(options["memory"], "--memory", "dla_sram=512KiB")
    options["profile"] = {
        name: _range(text) for name, text in flags.pairs(options["profile"], "--profile", "x=1x8:2x8:4x8").items()
    }
    given, shapes = {key: value for key, value in options.items() if value not in (None, {})}, parse_shapes(shape)
    from surgery.commands.build import build_from

    with Terminal() as terminal:
        outcome = build_from(
            model, output, target=target, device=device, shapes=shapes, host=host, measure=not no_timing,
            options=given, data=data, observer=terminal, module=module, dla_clock=dla_clock,
        )  # fmt: skip
    show_audits(outcome.audits)
    show_files(outcome.files)


def _formats(given: Sequence[str]) -> str | dict[str, str]:
    """Returns one format for all tensors, or a format for each tensor name."""
    return given[0] if len(given) == 1 and "=" not in given[0] else flags.pairs(given, "A format", "images=fp16:chw16")


def _range(text: str) -> dict[str, str]:
    if len(shapes := text.split(":")) != 3:
        raise SurgeryError(f"--profile needs three shapes, not {text}. Write it like x=1x3x8x8:4x3x8x8:8x3x8x8.")
    return dict(zip(("min", "opt", "max"), shapes, strict=True))
