"""Chooses the data type and memory format of each input and output of an engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.deploy.options import FORMATS
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Target
from surgery.errors import SurgeryError, suggest
from surgery.graph.constants import FLOATS
from surgery.graph.nodes import attribute, is_op, label
from surgery.graph.shapes import rank_of, show, static_shape

FOR_THE_DLA = "fp16:chw16"  # Polygraphy reads it too, and up to TensorRT 10 so does the GPU
_MOST_HWC4_GROUPS = 4
_WORDS = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Binding:
    name: str
    shape: tuple[int, ...] | None
    dtype: str  # in trtexec's words
    format: str
    scale: float | None = None  # if floats are bound as INT8

    @property
    def numpy_type(self) -> str:
        return self.dtype.replace("fp", "float").replace("bf", "bfloat")


def type_word(value: ir.Value) -> str:
    name = "float" if value.dtype is None else value.dtype.name.lower()
    return _WORDS.get(name, name)


@dataclass(frozen=True)
class Binder:
    use_dla: bool
    strict: bool  # nothing may reformat a tensor
    typed: bool  # the model's types are final
    halves: Collection[str] = ()  # FP32 in the model, and FP16 in the engine
    shared: Mapping[str, str] = field(default_factory=dict)  # the formats of the tensors between parts
    scales: Mapping[str, float] = field(default_factory=dict)

    def bind(self, values: Sequence[ir.Value], given: str | Mapping[str, str] | None, side: str) -> tuple[Binding, ...]:
        """Returns a binding for every tensor, or none if no format is requested: trtexec takes all formats or none."""
        requests = [self._request(value, given) for value in values]
        if not any(requests):
            return ()
        return tuple(self._binding(value, each or "linear", side) for value, each in zip(values, requests, strict=True))

    def _request(self, value: ir.Value, given: str | Mapping[str, str] | None) -> str | None:
        name = value.name or ""
        if request := self.shared.get(name) or (given.get(name) if isinstance(given, Mapping) else given):
            return request
        return FOR_THE_DLA if self.strict else "fp16:linear" if name in self.halves else None

    def _binding(self, value: ir.Value, request: str, side: str) -> Binding:
        name, own, shape = value.name or "", type_word(value), static_shape(value)
        kind, _, word = request.rpartition(":")
        kind = kind or ("fp16" if name in self.halves else own)

        def need(holds: object, why: str) -> None:
            if not holds:
                raise SurgeryError(f"The {side} '{name}' ({own} {show(value.shape)}) cannot be {kind}:{word}. {why}")

        need(self.use_dla or FORMATS[word].on_gpu, "That format is DLA-only, and this is a GPU build. Use linear.")
        need(not self.strict or FORMATS[word].on_dla, f"With no GPU fallback, use {FOR_THE_DLA} or another DLA format.")
        need(kind == own or value.dtype in FLOATS, "Only floats can change their type. Name the others in a mapping.")
        need(word == "linear" or rank_of(value) == 4, "That format is for rank 4. Convert with --dla-io.")
        need(kind == own or not self.typed, "A strongly typed build keeps the model's type. Convert with --dla-io.")
        if word == "dla_hwc4":
            need(side == "input" and shape and shape[1] in (1, 3, 4), "It is for inputs with 1, 3 or 4 channels.")
        rounded = kind == "int8" != own
        need(not rounded or name in self.scales, "It has no INT8 scale, as no INT8 layer is next to it. Use fp16.")
        return Binding(name, shape, kind, word, self.scales[name] if rounded else None)


def check_image_inputs(
    model: ir.Model, inputs: Sequence[Binding], target: Target, gpu_nodes: Collection[str], int8_nodes: Collection[str]
) -> None:
    """Checks that each dla_hwc4 input feeds only Convs on the DLA, in its precision. Others need a GPU reformat."""
    for binding, value in zip(inputs, model.graph.inputs, strict=False):  # there may be no bindings
        is_an_image = binding.format == "dla_hwc4"
        if is_an_image and (why := why_not_hwc4(model, value, binding.dtype, target, gpu_nodes, int8_nodes)):
            raise SurgeryError(
                f"The input '{binding.name}' cannot be {binding.dtype}:dla_hwc4. Only a Conv on the DLA reads that "
                f"format, in its own precision, and its consumer {why}."
            )


def why_not_hwc4(
    model: ir.Model,
    value: ir.Value,
    dtype: str,
    target: Target,
    gpu_nodes: Collection[str],
    int8_nodes: Collection[str],
) -> str | None:
    """Names a consumer of the input that cannot read it as dla_hwc4 in this type, with the cause and the fix."""

    def why_not(node: ir.Node, *, quantized: bool) -> str | None:
        assert target.dla is not None
        if not is_op(node, "Conv"):
            return f"is a {node.op_type}. Use {FOR_THE_DLA}, or fold that into the first Conv"
        if attribute(node, "group", 1) > _MOST_HWC4_GROUPS:
            return f"has more than {_MOST_HWC4_GROUPS} groups. Use {FOR_THE_DLA}"
        if label(node) in gpu_nodes:
            return "must stay on the GPU. Use linear"
        is_fused = quantized and target.strongly_typed  # with the DequantizeLinear of its weights
        why = None if is_fused else unsupported_reason(node, target.dla, model.opset_imports)
        if why is not None and why.evidence != "unknown":
            return f"stays on the GPU because {why}. Use linear"
        precision = "int8" if quantized or label(node) in int8_nodes else "fp16"
        if precision == dtype:
            return None
        keep = "Keep that Conv out of INT8" if quantized else f"Use {precision}:dla_hwc4"
        return f"computes in {precision.upper()}. {keep}"

    reasons = ((node, why_not(node, quantized=quantized)) for node, quantized in _first_layers(value))
    return next((f"'{label(node)}' {why}" for node, why in reasons if why), None)


def _first_layers(value: ir.Value, *, quantized: bool = False) -> Iterator[tuple[ir.Node, bool]]:
    """Yields the consumers of a tensor, looking through casts and Q/DQ, each with whether it reads through Q/DQ."""
    for node in value.consumers():
        if is_op(node, "Cast", "Identity", "QuantizeLinear", "DequantizeLinear"):
            yield from _first_layers(node.outputs[0], quantized=quantized or is_op(node, "DequantizeLinear"))
        else:
            yield node, quantized


def check_names(given: str | Mapping[str, str] | None, names: Collection[str], key: str) -> None:
    for name in given if isinstance(given, Mapping) else ():
        if name not in names:
            raise SurgeryError(f"'{key}' names '{name}', but the model has no such I/O tensor. {suggest(name, names)}")
