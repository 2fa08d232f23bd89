"""The build plan: one description of a build, which both the build script and the API build follow."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from surgery.data.profile import Range
from surgery.deploy.bindings import Binder, Binding, check_image_inputs, type_word
from surgery.deploy.layers import LayerNames
from surgery.deploy.options import EngineOptions
from surgery.dla.buildable import describe, find_problems, has_unnamed_layers
from surgery.dla.devices import full_precision_nodes, io_adapters, is_quantized
from surgery.dla.target import Target, describe_releases, runs_on
from surgery.dla.targets.loading import target_for
from surgery.dla.traits import rejection_of
from surgery.errors import SurgeryError, listing, suggest
from surgery.graph.constants import HALVES
from surgery.graph.nodes import is_op, label, subgraphs, walk
from surgery.graph.shapes import dynamic_inputs, fits, show
from surgery.quant.outcome import Quantization


@dataclass(frozen=True)
class BuildPlan:
    target: Target
    use_dla: bool
    dla_core: int = 0
    gpu_nodes: tuple[str, ...] = ()  # kept on the GPU; the rest go wherever TensorRT can put them
    fp32_nodes: tuple[str, ...] = ()  # a weakly typed build would otherwise be free to run them in FP16
    fp16: bool = False
    bf16: bool = False
    quantized: bool = False
    dynamic_inputs: tuple[str, ...] = ()  # those that `profile` does not cover
    int8: Quantization | None = None  # for a float model that is built with a calibration cache
    no_fallback: bool = False  # the user has turned GPU fallback off
    standalone: bool = False
    inputs: tuple[Binding, ...] = ()  # all of them, or none if each is as the model has it
    outputs: tuple[Binding, ...] = ()
    retypes: bool = False  # a binding has a different type from the model's tensor
    pools: Mapping[str, int] = field(default_factory=dict)  # bytes, by the pipeline's key
    sparsity: bool = False
    timing_cache: str | None = None
    profile: Mapping[str, Range] = field(default_factory=dict)
    partly_named: tuple[str, ...] = ()  # the FP32 nodes that also compute in a layer with no name
    layers: LayerNames = field(default_factory=LayerNames)  # empty if no node has a constraint
    outside_qdq: tuple[str, ...] = field(default=(), compare=False)  # as in BuildNeeds, only for an estimate

    @property
    def precisions(self) -> dict[str, str]:
        """The layers whose type a weakly typed build must obey."""
        return dict.fromkeys(self.int8.fp16_nodes if self.int8 else (), "fp16") | dict.fromkeys(self.fp32_nodes, "fp32")

    @property
    def gpu_fallback(self) -> bool:
        return self.target.dla is not None and self.target.dla.gpu_fallback and not self.no_fallback

    @property
    def suffix(self) -> str:
        """The suffix of the file that the build writes."""
        return ".loadable" if self.standalone else ".engine"


def plan_build(
    model: ir.Model, target: Target, *, use_dla: bool,
    gpu_nodes: Collection[str] = (), fp32_nodes: Collection[str] = (), int8: Quantization | None = None,
    options: EngineOptions | None = None, halves: Collection[str] = (), shared: Mapping[str, str] | None = None,
) -> BuildPlan:  # fmt: skip
    """Returns the plan for building a model. `Binder` describes `halves` and `shared`."""
    options, graph = options or EngineOptions(), model.graph
    names = dict.fromkeys(map(label, walk(graph)))
    has_cache = int8 is not None and not int8.explicit
    int8 = _within(int8, graph) if int8 is not None and has_cache else None
    fp32 = set[str]()
    if not target.strongly_typed:
        fp32 = {*fp32_nodes, *map(label, full_precision_nodes(model, strongly_typed=False))}
    rejected = _rejected(graph, target, options) if use_dla else set()
    fp32 |= set() if target.layer_device_flag or target.strongly_typed else rejected  # the DLA has no FP32
    fp32 |= {label(node) for node in _bodies(graph, fp32) if _computes_in_fp32(node)}
    off_dla = {*gpu_nodes, *fp32, *rejected, *map(label, _bodies(graph, gpu_nodes))} if use_dla else set()
    on_gpu = tuple(name for name in names if name in off_dla)
    if on_gpu and options.is_strict:
        raise SurgeryError(
            f"This build has no GPU fallback, and {listing(on_gpu)} must stay on the GPU. Allow the fallback, "
            "or convert with --split --standalone."
        )
    types = {value.dtype for node in graph for value in node.outputs} & HALVES
    scales = int8.scales if int8 else {}
    binder = Binder(use_dla, options.is_strict, target.strongly_typed, halves, shared or {}, scales)
    inputs = binder.bind(graph.inputs, options.input_format, "input")
    outputs = binder.bind(graph.outputs, options.output_format, "output")
    check_image_inputs(model, inputs, target, on_gpu, int8.int8_nodes if int8 else ())
    own = {value.name: type_word(value) for value in (*graph.inputs, *graph.outputs)}
    _check_profile(model, options.profile)
    return BuildPlan(
        target,
        use_dla,
        options.dla_core,
        gpu_nodes=on_gpu,
        fp32_nodes=tuple(name for name in names if name in fp32),
        fp16=use_dla or has_cache or ir.DataType.FLOAT16 in types,
        bf16=ir.DataType.BFLOAT16 in types,
        quantized=is_quantized(model) or int8 is not None,
        dynamic_inputs=tuple(v.name or "" for v in dynamic_inputs(model) if v.name not in options.profile),
        int8=int8,
        no_fallback=options.is_strict,
        standalone=options.standalone,
        inputs=inputs,
        outputs=outputs,
        retypes=any(each.dtype != own[each.name] for each in (*inputs, *outputs)),
        pools=options.memory.sizes,
        sparsity=options.sparsity,
        timing_cache=options.timing_cache,
        profile=options.profile,
        partly_named=tuple(label(n) for n in walk(graph) if label(n) in fp32 and has_unnamed_layers(n, target)),
        layers=LayerNames.of(graph) if on_gpu or fp32 or (int8 and int8.fp16_nodes) else LayerNames(),
    )


def _rejected(graph: ir.Graph, target: Target, options: EngineOptions) -> set[str]:
    """Returns the nodes that TensorRT would put on the DLA, where the target says that they fail or compute wrongly."""
    dla = (target.without_gpu_fallback() if options.is_strict else target).dla
    entries = {node: rejection_of(node, dla) for node in graph} if dla is not None and dla.rejects else {}
    adapters = io_adapters(graph) if entries and options.is_strict else set()
    return {
        label(node) for node, each in entries.items() if each and each.fault != "unsupported" and node not in adapters
    }


def _bodies(graph: ir.Graph, nodes: Collection[str]) -> list[ir.Node]:
    """Returns the nodes inside these Ifs, Loops and Scans, whose layers have names of their own."""
    chosen = set(nodes)
    return [inner for node in graph if label(node) in chosen for body in subgraphs(node) for inner in walk(body)]


def _computes_in_fp32(node: ir.Node) -> bool:
    return not is_op(node, "Cast", "Constant") and any(value.dtype == ir.DataType.FLOAT for value in node.outputs)


def check_static(plan: BuildPlan) -> None:
    if plan.dynamic_inputs:
        ranges = "" if plan.use_dla else ", or give it a range with --profile or 'profile'"
        names = listing(map(repr, plan.dynamic_inputs))
        raise SurgeryError(f"An engine needs to know its shapes. Pin {names} with --shape or 'shapes'{ranges}.")


def check_release(target: Target, version: str, machine: str, device: str = "") -> None:
    """Rejects a TensorRT release that the model was not converted for."""
    if not runs_on(target, version):
        other = target_for(version, device)
        fix = f"Convert it with --target {other.name}." if other else "No DLA target has that release."
        raise SurgeryError(
            f"{machine} has TensorRT {version}, and the model is for {target.name} ({describe_releases(target)}). {fix}"
        )


def check_not_misread(model: ir.Model, target: Target | None) -> None:
    """Rejects a model from which the target's TensorRT is known to build a wrong engine without any error."""
    if target is not None and target.parser.is_certain:
        if misread := {node: each for node, each in find_problems(model, target).items() if each.kind == "misread"}:
            fix = f"'surgery convert --target {target.name}' rewrites most such nodes."
            raise SurgeryError("\n".join([*describe(misread, target), fix]))


def _within(int8: Quantization, graph: ir.Graph) -> Quantization | None:
    """Returns the quantization of one part of the model. It keeps all the scales, as the parts share one cache.

    A part in which no tensor has a scale is not built in INT8: TensorRT would fail with "no scaling factors detected".
    """
    if not any(value.name in int8.scales for value in (*graph.inputs, *(v for node in graph for v in node.outputs))):
        return None
    nodes = set(map(label, graph))
    return replace(int8, fp16_nodes=tuple(name for name in int8.fp16_nodes if name in nodes))


def _check_profile(model: ir.Model, profile: Mapping[str, Range]) -> None:
    dynamic = {value.name or "": value.shape for value in dynamic_inputs(model)}
    for name, sizes in profile.items():
        if name not in dynamic:
            raise SurgeryError(f"The profile names '{name}', which is not a dynamic input. {suggest(name, dynamic)}")
        if misfit := next((each for each in (sizes.min, sizes.max) if not fits(dynamic[name], each)), None):
            raise SurgeryError(
                f"Input '{name}' is {show(dynamic[name])}, so its profile cannot have {show(misfit)}. "
                "Change only the dynamic dimensions."
            )
