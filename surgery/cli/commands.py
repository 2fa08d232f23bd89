"""The commands and their flags. Each imports what it needs when it runs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import surgery
from surgery.cli.printing import Terminal, say, show_files, show_pass, show_result
from surgery.cli.weights import list_, load
from surgery.dla.targets import DEFAULT_TARGET, TARGETS
from surgery.errors import SurgeryError, suggest

if TYPE_CHECKING:
    from surgery.pipeline.definition import Pipeline

F = TypeVar("F", bound=Callable[..., Any])

_target = click.option("--target", metavar="T", help=f"{', '.join(TARGETS)}. The default is {DEFAULT_TARGET}.")
_shape = click.option("--shape", multiple=True, metavar="NAME=1x3x224x224", help="Pin a dynamic input. Repeatable.")
_data = click.option(
    "--data",
    metavar="PATH",
    help="Samples: images, .npz, .npy, Polygraphy's .json, a folder of them, or LOADER.py:NAME. The default is noise.",
)
_preprocess = click.option(
    "--preprocess",
    multiple=True,
    metavar="PRESET|KEY=VALUE",
    help="For images: imagenet, yolo, unit or raw, or a key such as mean=0.5, channels=bgr or fit=crop. Repeatable.",
)
_min_snr = click.option(
    "--min-snr", type=float, metavar="DB", help="For int8: the goal at each output. The default is 20."
)
_min_top1 = click.option(
    "--min-top1", type=float, metavar="SHARE", help="For int8: a goal for top-1 agreement, 0 to 1."
)
_no_verify = click.option("--no-verify", is_flag=True, help="Do not compare the result with the original.")
_split = click.option(
    "--split", is_flag=True, help="Also write each DLA loadable, and the rest, as models of their own."
)
_verbose = click.option(
    "-v", "--verbose", is_flag=True, help="List every node that a pass declined, and each INT8 layer."
)
_precision = click.option(
    "--precision",
    type=click.Choice(["keep", "fp16", "bf16", "fp32", "int8"], case_sensitive=False),
    default="fp16",
    show_default=True,
    help="The type to compute in. int8 needs --data, unless the model has Q/DQ.",
)
_approximate = click.option(
    "--approximate", is_flag=True, help="Also put GELU, normalizations and the like on the DLA, in close forms."
)


def _conversion_flags(command: F) -> F:
    command = _precision(_approximate(_min_snr(_min_top1(_split(_no_verify(command))))))
    return _target(_shape(_data(_preprocess(command))))


class _Program(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"Unknown command '{args[0]}'. {suggest(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(surgery.__version__, prog_name="dla-surgery")
def program() -> None:
    """Rewrite an ONNX model for NVIDIA's DLA, verify the result, and build the TensorRT engine.

    Exit status: 0 done; 1 a verification or a requirement failed; 2 bad input, usage or environment.
    """


@program.command()
@click.argument("file", metavar="PIPELINE.yaml")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the file. Repeatable.")
@_target
@_shape
@_data
@_preprocess
@_split
@_no_verify
@_verbose
def run(
    file: str,
    overrides: tuple[str, ...],
    target: str | None,
    shape: tuple[str, ...],
    data: str | None,
    preprocess: tuple[str, ...],
    split: bool,
    no_verify: bool,
    verbose: bool,
) -> None:
    """Run a pipeline file: load, passes, verify, save, build.

    \b
    --set reaches into sections and passes, and its paths are relative to the file:
      --set build.device=gpu --set passes.convert-dtype.to=bf16
    """
    from surgery.pipeline.definition import Pipeline, read_document
    from surgery.pipeline.settings import parse_preprocessing, parse_shapes

    path = Path(os.path.expanduser(file))
    document = read_document(path, overrides)
    if target is not None:
        document.put(["target"], target, "--target")
    for name, sizes in parse_shapes(shape).items():
        document.put(["shapes", name], sizes, "--shape")
    if data is not None:
        document.put(["data", "path"] if document.has_section("data") else ["data"], _absolute(data), "--data")
    for key, value in parse_preprocessing(preprocess).items():
        document.put(["data", key], value, "--preprocess")
    if split:
        document.put(["split"], True, "--split")
    if no_verify:
        document.put(["verify"], False, "--no-verify")
    _execute(Pipeline.from_document(document, path), verbose)


@program.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write.")
@_conversion_flags
@_verbose
def convert(model: str, output: str, verbose: bool, **flags: Any) -> None:
    """Run the default pipeline on a model, with no file to write."""
    _execute(_default_pipeline(model, output, **flags), verbose)


@program.command()
@click.argument("model")
@click.option("-o", "--output", metavar="OUT", help="The model that the pipeline will write. The default is in build/.")
@_conversion_flags
def init(model: str, output: str | None, **flags: Any) -> None:
    """Print the commented pipeline file that convert would run."""
    from surgery.pipeline.template import commented_file, default_output

    pipeline = _default_pipeline(model, output or default_output(model), **flags)
    click.echo(commented_file(pipeline), nl=False)


@program.command()
@click.argument("model")
@_target
@_shape
@click.option("--data", metavar="PATH", help="Samples, of which the first pins the dynamic inputs.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document, with every node.")
@click.option("-v", "--verbose", is_flag=True, help="Show every cause, and name every node.")
def check(
    model: str, target: str | None, shape: tuple[str, ...], data: str | None, as_json: bool, verbose: bool
) -> None:
    """Predict what falls back to the GPU, why, and which pass would help.

    Writes nothing. The manifest beside a converted model gives its target and its pinned layers.
    """
    from surgery.cli.findings import show_findings
    from surgery.pipeline.checking import check_model
    from surgery.pipeline.settings import parse_shapes

    shapes = parse_shapes(shape)
    with Terminal() as terminal:
        findings = check_model(model, target=target, shapes=shapes, data=data, observer=terminal)
    if as_json:
        say(json.dumps(findings.summary(), indent=1))
    else:
        show_findings(findings, verbose=verbose)


@program.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="ENGINE", help="The engine to write.")
@_target
@_shape
@click.option(
    "--device", type=click.Choice(["dla", "gpu"], case_sensitive=False), help="Default: the DLA, if the target has one."
)
@click.option("--dla-core", type=click.IntRange(min=0), default=0, metavar="N", help="The DLA core. The default is 0.")
def build(
    model: str, output: str, target: str | None, shape: tuple[str, ...], device: str | None, dla_core: int
) -> None:
    """Build a TensorRT engine from a model, on this machine.

    The manifest beside a converted model gives its target, and the layers to keep on the GPU or in FP32.
    """
    from surgery.pipeline.building import build_model
    from surgery.pipeline.settings import parse_shapes

    shapes = parse_shapes(shape)
    with Terminal() as terminal:
        engine = build_model(
            model, output, target=target, device=device, dla_core=dla_core, shapes=shapes, observer=terminal
        )
    show_files([engine])


@program.group(cls=_Program, commands=[list_, load])
def weights() -> None:
    """List a model's weights, or put a new checkpoint into an exported model."""


@program.command()
@click.argument("name", required=False)
def passes(name: str | None) -> None:
    """List the passes and their options, or describe one.

    NAME may be a pass of your own, as FILE.py:NAME or MODULE:NAME.
    """
    from surgery.passes.catalog import PASSES
    from surgery.passes.user import find_pass
    from surgery.pipeline.steps import builtin_pass

    if name is not None:
        show_pass(find_pass(name, Path.cwd()) if ":" in name else builtin_pass(name), full=True)
        return
    for each in PASSES.values():
        show_pass(each, full=False)
    say("\n'surgery passes NAME' says more.")


def _default_pipeline(
    model: str,
    output: str,
    target: str | None,
    shape: tuple[str, ...],
    data: str | None,
    preprocess: tuple[str, ...],
    precision: str,
    approximate: bool,
    min_snr: float | None,
    min_top1: float | None,
    split: bool,
    no_verify: bool,
) -> Pipeline:
    from surgery.dla.targets import target_named
    from surgery.pipeline.settings import parse_preprocessing, parse_shapes
    from surgery.pipeline.template import default_pipeline

    name, shapes = target_named(DEFAULT_TARGET if target is None else target).name, parse_shapes(shape)
    goal = {key: bound for key, bound in (("min_snr", min_snr), ("min_top1", min_top1)) if bound is not None}
    if goal and precision != "int8":
        raise SurgeryError("--min-snr and --min-top1 are goals for INT8. Add --precision int8.")
    if preprocess and data is None:
        raise SurgeryError("--preprocess is for images. Name their folder with --data.")
    samples = {**parse_preprocessing(preprocess), "path": data} if preprocess else data
    work: dict[str, Any] = {"precision": precision, "goal": goal, "verify": not no_verify, "split": split}
    return default_pipeline(model, output, target=name, shapes=shapes, data=samples, approximate=approximate, **work)


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))


def _execute(pipeline: Pipeline, verbose: bool) -> None:
    with Terminal(verbose=verbose) as terminal:
        result = pipeline.run(terminal)
    show_result(result, pipeline.target, verbose=verbose)
