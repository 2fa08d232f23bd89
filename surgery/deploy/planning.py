"""Plans the builds that a model needs: one, or one for each DLA or GPU part if there is no GPU fallback."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from surgery.deploy.bindings import FOR_THE_DLA, check_names, why_not_hwc4
from surgery.deploy.needs import BuildNeeds
from surgery.deploy.options import FORMATS, EngineOptions
from surgery.deploy.plan import BuildPlan, plan_build
from surgery.deploy.script import LAYERS, LOG, TIMES
from surgery.deploy.trtexec import script_limits
from surgery.dla.caveats import caveat
from surgery.dla.parts import Part
from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.graph.nodes import label
from surgery.inference.engine_files import record_path
from surgery.inference.pixels import PIXEL_SCALE
from surgery.quant.outcome import Quantization

FAILED = ".failed.log"
ENGINE_SUFFIXES = (".engine", ".loadable", ".plan", ".trt")


@dataclass(frozen=True)
class BuildUnit:
    """A model that is built into one engine: the whole model, or one of its parts."""

    tag: str  # what follows the stem in its file names: "" for the whole model, or such as ".0.dla"
    model: ir.Model
    plan: BuildPlan

    def summary(self, stem: str) -> dict[str, Any]:
        plan = self.plan
        sides = {"inputs": list(map(asdict, plan.inputs)), "outputs": list(map(asdict, plan.outputs))}
        return {"path": stem + self.tag + plan.suffix, "device": "dla" if plan.use_dla else "gpu", **sides}


def plan_for(
    model: ir.Model, target: Target, needs: BuildNeeds, int8: Quantization | None, *, use_dla: bool
) -> BuildPlan:
    shared = needs.shared if use_dla else {name: _for_the_gpu(each, target) for name, each in needs.shared.items()}
    options = needs.options.model_copy(update={"profile": {}}) if use_dla else needs.options
    layers: dict[str, Any] = {"gpu_nodes": needs.gpu_nodes, "fp32_nodes": needs.fp32_nodes, "int8": int8}
    plan = plan_build(model, target, use_dla=use_dla, options=options, halves=needs.halves, shared=shared, **layers)
    return replace(plan, outside_qdq=tuple(int8.left_out) if int8 and int8.explicit else needs.outside_qdq)


def _for_the_gpu(request: str, target: Target) -> str:
    kind, _, word = request.rpartition(":")
    only_dla = not FORMATS[word].on_gpu or (word == "chw16" and target.releases[0] >= (11, 0))
    return f"{kind}:linear" if only_dla else request


def on_the_gpu(needs: BuildNeeds, *, as_a_part: bool) -> BuildNeeds:
    """Returns the needs for a GPU engine of a DLA model. Only a part must match the DLA parts' tensor formats."""
    needs = replace(needs, options=needs.options.for_the_gpu())
    return needs if as_a_part else replace(needs, halves=(), shared={})


def plan_units(
    model: ir.Model, parts: Sequence[Part], target: Target, needs: BuildNeeds, int8: Quantization | None
) -> list[BuildUnit]:
    """Plans the builds on the target itself, whichever device this machine builds for."""
    options = needs.options
    if not (parts and options.is_strict):
        units = [BuildUnit("", model, plan_for(model, target, needs, int8, use_dla=target.dla is not None))]
    else:
        units = plan_parts(parts, target, needs, int8)
    check_formats(options, [unit.model for unit in units])
    return units


def plan_parts(parts: Sequence[Part], target: Target, needs: BuildNeeds, int8: Quantization | None) -> list[BuildUnit]:
    units = []
    for index, part in enumerate(parts):
        if part.device != "cpu":  # ONNX Runtime reads that as it is
            own = needs if part.device == "dla" else on_the_gpu(needs, as_a_part=True)
            plan = plan_for(part.model, target, own, int8, use_dla=part.device == "dla")
            units.append(BuildUnit(f".{index}.{part.device}", part.model, plan))
    return units


def check_formats(options: EngineOptions, models: Collection[ir.Model]) -> None:
    check_names(options.input_format, [v.name or "" for each in models for v in each.graph.inputs], "input_format")
    check_names(options.output_format, [v.name or "" for each in models for v in each.graph.outputs], "output_format")


def formats_between(parts: Sequence[Part], options: EngineOptions) -> dict[str, str]:
    """Returns the formats of tensors between a DLA part and another. Both use one if they can, to share a buffer."""
    if not options.is_strict:
        return {}
    named = [each for each in (options.input_format, options.output_format) if isinstance(each, Mapping)]
    between = {n for part in parts for n in part.outputs} & {n for part in parts for n in part.inputs}
    on_dla = (name for part in parts if part.device == "dla" for name in (*part.inputs, *part.outputs))
    return {
        name: next((each[name] for each in named if name in each), FOR_THE_DLA) for name in on_dla if name in between
    }


def formats_of_pixels(
    parts: Sequence[Part], tensors: Collection[str], target: Target, options: EngineOptions, int8: Quantization | None
) -> dict[str, str]:
    """Returns the formats of a camera's packed pixels: dla_hwc4 if the DLA can read that, unless the user chose one."""
    given, in_int8 = options.input_format, int8.int8_nodes if int8 and not int8.explicit else ()
    formats = {}
    for name in tensors if options.is_strict and not isinstance(given, str) else ():
        readers = [(part, value) for part in parts for value in part.model.graph.inputs if value.name == name]
        on_dla = [(part.model, value) for part, value in readers if part.device == "dla"]
        types = ("int8", "fp16") if int8 and int8.scales.get(name) == PIXEL_SCALE else ("fp16",)
        fitting = (t for t in types if not any(why_not_hwc4(*each, t, target, (), in_int8) for each in on_dla))
        if on_dla and name not in (given or ()):
            is_int8 = any(value.dtype == ir.DataType.INT8 for _, value in on_dla)
            formats[name] = next((f"{each}:dla_hwc4" for each in fitting), "int8:chw32" if is_int8 else FOR_THE_DLA)
    return formats


def limits_of(units: Sequence[BuildUnit]) -> list[str]:
    """Returns what the build script cannot do for these builds, each sentence once."""
    return list(dict.fromkeys(sentence for unit in units for sentence in script_limits(unit.plan)))


def doubts_of(units: Sequence[BuildUnit]) -> list[str]:
    """Returns a sentence about the layers that are reported, but not confirmed, to fail without GPU fallback."""
    strict = [(unit.model.graph, dla) for unit in units if unit.plan.no_fallback and (dla := unit.plan.target.dla)]
    caveats = {label(node): caveat(node, dla) for graph, dla in strict for node in graph}
    if not (doubted := {name: why for name, why in caveats.items() if why and why.evidence == "unconfirmed"}):
        return []
    return [
        f"By an unconfirmed report, the build may reject {listing(doubted, 3)}: {next(iter(doubted.values()))}. "
        "If it does, keep that off the DLA with the 'gpu' patterns of place-layers."
    ]


def with_suffix(engine: Path, suffix: str) -> Path:
    known = engine.suffix.lower() in (*ENGINE_SUFFIXES, ".bin")
    return engine.with_name((engine.stem if known else engine.name) + suffix)


def check_replace_no_model(files: Mapping[str, Path]) -> None:
    """Rejects an engine or a timing cache, given by role, that would replace an ONNX file."""
    for role, path in files.items():
        if path.suffix.lower() == ".onnx" and path.exists():
            raise SurgeryError(f"{path} is a model, and {role} would replace it. Choose another path for {role}.")


def files_of(engine: Path, role: str, *, remote: bool) -> dict[str, Path]:
    """Returns the files that building this engine may write, by role."""
    kinds = {"log": LOG, "layers": LAYERS, "timings": TIMES, "failed log": FAILED} if remote else {}
    own = {role: engine, f"{role}'s record": record_path(engine)}
    return own | {f"{role}'s {kind}": with_suffix(engine, suffix) for kind, suffix in kinds.items()}
