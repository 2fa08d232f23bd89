"""The commands and their flags. Each command imports what it needs only when it runs, to keep start-up fast."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.audit import audit, show_audits
from surgery.cli.build import build
from surgery.cli.compare import compare
from surgery.cli.estimate import estimate
from surgery.cli.export import export
from surgery.cli.infer import infer
from surgery.cli.printing import Terminal, only_json, say, show_pass, show_result
from surgery.cli.probe import probe
from surgery.cli.weights import list_, load
from surgery.errors import SurgeryError, suggest
from surgery.version import __version__

if TYPE_CHECKING:
    from surgery.commands.pipeline import Pipeline

_SWITCHES: dict[str, tuple[str, Any]] = {  # the pipeline's key and value for each flag
    "split": ("split", True),
    "dla_io": ("io", "dla"),
    "golden": ("golden", True),
    "report": ("report", True),
    "no_verify": ("verify", False),
}
_KEYS = ("module", "dla_clock", "goal", "max_latency")  # the flags that give the key of their own name
_OF_CALIBRATE = ("task", "max_loss", "min_snr", "min_top1", "fp16_layers")  # and that pass's option of their own name


class _Program(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"Unknown command '{args[0]}'. {suggest(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dla-surgery")
def program() -> None:
    """Rewrite an ONNX model for NVIDIA's DLA, verify the result, and build the TensorRT engine.

    Exit status: 0 success; 1 a verification or a requirement failed; 2 bad input, usage or environment.
    """


@program.command()
@click.argument("file", metavar="PIPELINE.yaml")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the file. Repeatable.")
@flags.of_a_run
@flags.manifest_as_json
@flags.verbose
def run(
    file: str, overrides: tuple[str, ...], target: str | None, shape: tuple[str, ...], data: str | None,
    preprocess: tuple[str, ...], dump_passes: str | None, as_json: bool, verbose: bool, **given: Any,
) -> None:  # fmt: skip
    """Run a pipeline file: load, run the passes, verify, save, build.

    \b
    --set takes dotted keys for sections and passes. Paths in its values are relative to the pipeline file:
      --set build.device=gpu --set passes.convert-dtype.to=bf16
    """
    from surgery.commands.pipeline import Pipeline
    from surgery.data.declaration import Preprocessing
    from surgery.dla.targets.loading import is_file_name
    from surgery.pipeline.definition import read_document
    from surgery.pipeline.settings import parse_preprocessing, parse_shapes

    path = Path(os.path.expanduser(file))
    document = read_document(path, overrides)
    if target is not None:
        document.put(["target"], _absolute(target) if is_file_name(target) else target, "--target")
    for name, sizes in parse_shapes(shape).items():
        document.put(["shapes", name], sizes, "--shape")
    if data is not None:
        document.put(["data", "path"] if document.keys_in("data") else ["data"], _absolute(data), "--data")
    if dump_passes is not None:
        document.put(["dump_passes"], _absolute(dump_passes), "--dump-passes")
    if given["camera"] is not None:
        document.put(["camera", "order"], given["camera"], "--camera")
    if given["float_frames"]:
        document.put(["camera", "float_frames"], True, "--float-frames")
    for name, value in _constants(given).items():
        document.put(["constants", name], value, "--constant")
    for key, value in _board(given, is_named=document.keys_in("on") is not None).items():
        document.put(["on", key], value, "--on" if key == "host" else "--" + key.replace("_", "-"))
    is_in_data = document.keys_in("camera") is None or Preprocessing.model_fields.keys() & (
        document.keys_in("data") or ()
    )
    of_frames, of_samples = flags.split_preprocessing(preprocess)
    for section, typed in (("data" if is_in_data else "camera", of_frames), ("data", of_samples)):
        for key, value in parse_preprocessing(typed).items():
            document.put([section, key], value, "--preprocess")
    for flag, (key, setting) in _keys_of(given).items():
        document.put([key], setting, "--" + flag.replace("_", "-"))
    _execute(Pipeline.from_document(document, path), as_json, verbose)


@program.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write.")
@flags.of_a_conversion
@flags.manifest_as_json
@flags.verbose
def convert(model: str, output: str, as_json: bool, verbose: bool, **given: Any) -> None:
    """Convert a model with the default pipeline. No YAML is needed."""
    _execute(_default_pipeline(model, output, **given), as_json, verbose)


@program.command()
@click.argument("model")
@click.option("-o", "--output", metavar="OUT", help="The model that the pipeline will write. The default is in build/.")
@flags.of_a_conversion
def init(model: str, output: str | None, **given: Any) -> None:
    """Print the pipeline that convert would run, as commented YAML."""
    from surgery.commands.template import commented_file, default_output

    pipeline = _default_pipeline(model, output or default_output(model), **given)
    say(commented_file(pipeline).removesuffix("\n"))


@program.command()
@click.argument("model")
@flags.target
@flags.shape
@flags.pinning_data
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document, with every node.")
@click.option("-v", "--verbose", is_flag=True, help="Show every cause, and name every node.")
def check(model: str, shape: tuple[str, ...], as_json: bool, verbose: bool, **options: Any) -> None:
    """Predict what falls back to the GPU, why, and what would help.

    It writes no files. The manifest next to a converted model supplies its target and its layer constraints.
    """
    from surgery.cli.findings import show_findings
    from surgery.commands.check.examining import check_model
    from surgery.pipeline.settings import parse_shapes

    shapes = parse_shapes(shape)
    with only_json(as_json), Terminal() as terminal:
        findings = check_model(model, shapes=shapes, observer=terminal, **options)
    if as_json:
        say(json.dumps(findings.summary(), indent=1))
    else:
        show_findings(findings, verbose=verbose)


for _command in (estimate, compare, build, audit, probe, infer, export):
    program.add_command(_command)


@program.group(cls=_Program, commands=[list_, load])
def weights() -> None:
    """List a model's weights, or load a new checkpoint into it."""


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
    say("\n'surgery passes NAME' describes a pass and its options.")


@program.command()
@click.argument("kind", type=click.Choice(["pipeline", "target"]), default="pipeline")
def schema(kind: str) -> None:
    """Print the JSON Schema of a pipeline or target file, for editors."""
    from surgery.pipeline.schema import json_schema, target_schema

    say(json.dumps(target_schema() if kind == "target" else json_schema(), indent=1))


def _default_pipeline(
    model: str, output: str, target: str | None, shape: tuple[str, ...], data: str | None, preprocess: tuple[str, ...],
    precision: str, approximate: bool, labels: str | None, calibration_cache: str | None, standalone: bool,
    keep_fp32: tuple[str, ...], dump_passes: str | None, **given: Any,
) -> Pipeline:  # fmt: skip
    from surgery.commands.template import default_pipeline
    from surgery.pipeline.settings import parse_preprocessing, parse_shapes

    shapes = parse_shapes(shape)
    accuracy = {key: given[key] for key in _OF_CALIBRATE if given[key] is not None}
    for_int8 = accuracy | {"labels": labels, "calibration_cache": calibration_cache}
    if precision != "int8" and (key := next((key for key, value in for_int8.items() if value is not None), None)):
        raise SurgeryError(f"--{key.replace('_', '-')} is for INT8. Add --precision int8.")
    if keep_fp32 and precision in ("keep", "fp32"):
        raise SurgeryError(
            f"--keep-fp32 has no effect with --precision {precision}, which lowers no precision. Remove one of the two."
        )
    keys: dict[str, Any] = {"verify": True, "dump_passes": dump_passes}
    keys |= dict(_keys_of(given).values())
    keys |= {"on": _board(given) or None}
    keys |= {"build": {"standalone": True, "script_only": keys["on"] is None}} if standalone else {}
    if given["camera"] is not None:
        of_frames, preprocess = flags.split_preprocessing(preprocess)
        keys["camera"] = {**parse_preprocessing(of_frames), "order": given["camera"]}
        keys["camera"] |= {"float_frames": True} if given["float_frames"] else {}
    elif given["float_frames"]:
        raise SurgeryError("--float-frames is for a camera's frames. Add --camera rgb or --camera bgr.")
    keys |= {
        "constants": _constants(given),
        "data": flags.samples_from(data, preprocess, labels),
        "cache": calibration_cache,
        "precision": precision,
        "keep_fp32": keep_fp32,
    }
    return default_pipeline(
        model, output, target=target, shapes=shapes, approximate=approximate, accuracy=accuracy, **keys
    )


def _keys_of(given: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Returns the pipeline's key and value for each of these flags that was given."""
    switched = {flag: pair for flag, pair in _SWITCHES.items() if given[flag]}
    switched |= {"uint8_output": ("uint8_outputs", list(given["uint8_output"]))} if given["uint8_output"] else {}
    return switched | {flag: (flag, given[flag]) for flag in _KEYS if given[flag] is not None}


def _board(given: dict[str, Any], *, is_named: bool = False) -> dict[str, Any]:
    """Returns the keys of the `on` section that flags give. If `is_named`, a pipeline file has that section already."""
    limits = {key: given[key] for key in ("max_builds", "max_minutes") if given[key] is not None}
    if given["on"] is not None:
        return {"host": given["on"], **limits}
    if limits and not is_named:
        raise SurgeryError(
            f"--{next(iter(limits)).replace('_', '-')} limits the builds on a board. Name one with --on."
        )
    return limits


def _constants(given: dict[str, Any]) -> dict[str, str]:
    return flags.pairs(given["constant"], "--constant", "threshold=0.25")


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))


def _execute(pipeline: Pipeline, as_json: bool, verbose: bool) -> None:
    with only_json(as_json):
        with Terminal(verbose=verbose) as terminal:
            result = pipeline.run(terminal)
        show_audits(result.audits)
        show_result(result, pipeline.target, verbose=verbose)
    if as_json:
        from surgery.deploy.companions import manifest_path

        say(manifest_path(result.files[0]).read_text().removesuffix("\n"))
