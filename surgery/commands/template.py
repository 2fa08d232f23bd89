"""The default pipeline: as the settings that `convert` runs, and as the commented file that `init` prints."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surgery.commands.pipeline import Pipeline
from surgery.data.declaration import Data
from surgery.dla.targets import DEFAULT_TARGET, TARGET_NAMES
from surgery.dla.targets.loading import is_file_name
from surgery.documents.syntax import quoted
from surgery.passes.catalog import Approximate, Calibrate, ConvertDtype, LoadCalibrationCache
from surgery.pipeline.settings import FORMAT_VERSION, default_passes

_TEMPLATE = """\
# Run with: surgery run THIS_FILE. Paths are relative to this file.
version: {version}
input: {input}
output: {output}

# One of: {targets}; or a target file of your own.
{target}

# The board whose speed is estimated: agx-orin or orin-nx, and its DLA's clock in MHz, which depends on the power mode.
{module}
{dla_clock}

# 'auto' weighs latency against GPU time, and 'fastest' ignores GPU time. 'no-gpu' always splits the model, into
# standalone loadables for the DLA and parts for the CPU.
# With max_latency, in milliseconds, 'auto' uses the least GPU time within it. The run fails if the estimate is higher.
goal: {goal}
{max_latency}

# Shapes for dynamic inputs. The DLA needs a static shape for every input.
{shapes}

# Samples for verification, FP16 ranges and INT8: an .npz, an .npy, Polygraphy's .json, a folder, or loader.py:name.
# Images need preprocessing: {{path: photos, preset: imagenet}}. The default is seeded noise, which rules out INT8.
{data}

# Make the image input take UINT8 NHWC frames in this order. The section, or else 'data', gives the preprocessing.
{camera}

# Fix inputs to constant values, and give class maps or masks as UINT8.
{constants}
{uint8_outputs}

# Weights that no pass may change. 'surgery weights list' shows their names.
# frozen: ["stem.*"]

# 'surgery passes' describes these. A pass of your own is written my_passes.py:Name.
passes:
  # - load-weights: {{checkpoint: new.pt, base: exported.pt}}
{scales}  - simplify
  - fold-batchnorm
  # - rename-initializers: {{strip_prefix: model_.}}
  {approximate}- approximate  # GELU, normalizations and similar ops; the result is close but not exact
  - lower-for-dla
{calibrate}  - convert-dtype: {{to: {precision}{keep_fp32}}}
  - place-layers

# Fail, and write nothing, if the predicted DLA subgraphs on the longest path, or the GPU nodes, exceed these limits.
# require: {{max_segments: 1, max_gpu_nodes: 0}}

verify: {verify}
save: {{external_data: auto}}

# Also write the model as a chain of parts, one for each DLA subgraph, and the GPU parts between them.
split: {split}

# 'dla' makes the inputs and outputs FP16 and rank 4, which a build without GPU fallback needs.
{io}

# Also write reference inputs and outputs for checking the engine, and an HTML report of the conversion.
golden: {golden}
report: {report}
{dump_passes}
# Build the engine on this machine, or with 'host: user@jetson' on the board. Where there is no DLA, add 'device: gpu'.
# Without this section, or with 'script_only: true', copy the .build.sh script to the board with the model.
{build}

# Build on this board, and convert again until it builds the model as planned. It also chooses any target left open.
{on}
"""
_PATHS = ("path", "labels", "cache", "host")
_CALIBRATE = """\
  # The task is auto, classification, detection, segmentation, keypoints, text or none. Layers go back to FP16 until
  # the goal is met: max_loss in the task's own measure, min_snr, min_top1, or a metric of your own.
  - calibrate: {}
"""


def default_pipeline(
    model: str,
    output: str,
    *,
    target: str | None,
    precision: str,
    accuracy: Mapping[str, Any] | None = None,
    cache: str | None = None,
    approximate: bool = False,
    keep_fp32: Sequence[str] = (),
    **keys: Any,
) -> Pipeline:
    """Returns the pipeline that `convert` runs. `keys` are further keys of a pipeline file."""
    passes = default_passes(
        precision, DEFAULT_TARGET if target is None else target, approximate=approximate, **(accuracy or {})
    )
    if cache is not None:
        passes[0] = {LoadCalibrationCache.pass_name: {"cache": cache}}
    for step in passes:
        if keep_fp32 and isinstance(step, dict) and ConvertDtype.pass_name in step:
            step[ConvertDtype.pass_name]["keep_fp32"] = list(keep_fp32)
    return Pipeline.from_dict({"input": model, "output": output, "target": target, "passes": passes, **keys})


def default_output(model: str) -> str:
    source, output = Path(model), Path("build", Path(model).name)
    return (output.with_stem(f"{output.stem}.converted") if output.resolve() == source.resolve() else output).as_posix()


def commented_file(pipeline: Pipeline) -> str:
    """Returns the text of a default pipeline. It reads the model, to check the shapes and list the dynamic inputs."""
    from surgery.deploy.companions import beside
    from surgery.graph.interface import normalize
    from surgery.graph.shapes import dynamic_inputs, pin_shapes, show
    from surgery.storage.load import load_onnx_model

    settings, model = pipeline.settings, load_onnx_model(pipeline.path(pipeline.settings.input))
    normalize(model)
    pin_shapes(model, settings.shapes)
    pinned = [f"  {quoted(name)}: {list(sizes)}" for name, sizes in settings.shapes.items()]
    free = [
        f"  # {quoted(value.name)}: {[dim if isinstance(dim, int) else 1 for dim in value.shape or ()]}"
        f"  # declared as {quoted(show(value.shape))}"
        for value in dynamic_inputs(model)
    ]
    calibrate = next((step for step in pipeline.passes if isinstance(step, Calibrate)), None)
    conversion = next(step for step in pipeline.passes if isinstance(step, ConvertDtype))
    return _TEMPLATE.format(
        version=FORMAT_VERSION,
        input=quoted(settings.input),
        output=quoted(settings.output),
        targets=", ".join(TARGET_NAMES),
        target="# " * (settings.on is not None and "target" not in settings.model_fields_set)
        + f"target: {quoted(settings.target) if is_file_name(settings.target) else settings.target}",
        on="# on: user@jetson" if settings.on is None else f"on: {_flow(settings.on.model_dump())}",
        module=_optional("module", settings.module, pipeline.target.module.name),
        dla_clock=_optional("dla_clock", settings.dla_clock, pipeline.target.module.dla_mhz),
        goal=settings.goal,
        max_latency=_optional("max_latency", settings.max_latency, 33),
        shapes="\n".join(["shapes:", *pinned, *free]) if pinned or free else "shapes: {}  # this model has none",
        data="# data: samples/" if settings.data is None else f"data: {_data(settings.data)}",
        camera="# camera: {order: bgr, preset: yolo}"
        if settings.camera is None
        else f"camera: {_flow(settings.camera.model_dump(mode='json', exclude_defaults=True))}",
        constants="# constants: {threshold: 0.25}"
        if not settings.constants
        else f"constants: {{{', '.join(f'{quoted(k)}: {json.dumps(v)}' for k, v in settings.constants.items())}}}",
        uint8_outputs=f"{'# ' * (not settings.uint8_outputs)}uint8_outputs: "
        f"[{', '.join(map(quoted, settings.uint8_outputs or ['classes']))}]",
        scales=_scales_entry(pipeline) if calibrate else "",
        approximate="" if any(isinstance(step, Approximate) for step in pipeline.passes) else "# ",
        calibrate=_CALIBRATE.format(_flow(_options_of(calibrate))) if calibrate else "",
        precision=conversion.to,
        keep_fp32=f", keep_fp32: [{', '.join(map(quoted, conversion.keep_fp32))}]" if conversion.keep_fp32 else "",
        verify="{each_pass: false}" if settings.verify.enabled else "false",
        **{key: str(getattr(settings, key)).lower() for key in ("split", "golden", "report")},
        dump_passes="" if settings.dump_passes is None else f"dump_passes: {quoted(settings.dump_passes)}\n",
        io="# io: dla" if settings.io is None else f"io: {settings.io}",
        build=f"# build: {{engine: {quoted(beside(Path(settings.output), '.engine').as_posix())}}}"
        if settings.build is None
        else f"build: {json.dumps(settings.build.model_dump(mode='json', exclude_defaults=True))}",
    )


def _scales_entry(pipeline: Pipeline) -> str:
    (first, *_), name = pipeline.settings.passes, LoadCalibrationCache.pass_name
    if isinstance(first, Mapping) and name in first:
        return f"  - {name}: {_flow(first[name])}\n"
    return "  - strip-qdq  # skipped unless the model has Q/DQ\n"


def _options_of(calibrate: Calibrate) -> dict[str, Any]:
    requested = {} if calibrate.fp16_layers is None else {"fp16_layers": calibrate.fp16_layers}
    return {"task": calibrate.task, "method": calibrate.method} | calibrate.bounds | requested


def _optional(key: str, given: str | float | None, example: str | float) -> str:
    return f"{'# ' * (given is None)}{key}: {str(given or example).removesuffix('.0')}"


def _data(data: str | Data) -> str:
    return quoted(data) if isinstance(data, str) else _flow(data.model_dump(mode="json", exclude_none=True))


def _flow(options: Mapping[str, Any]) -> str:
    entries = (f"{key}: {quoted(value) if key in _PATHS else value}" for key, value in options.items())
    return "{" + ", ".join(entries) + "}"
