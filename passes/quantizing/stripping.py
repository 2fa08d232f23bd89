"""The strip-qdq pass, which turns a Q/DQ model into a float model whose tensors are annotated with the scales."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, count, listing
from surgery.graph.constants import scalar_of, tensor_of
from surgery.graph.constraints import KEEP_FP16
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import PRODUCTS, QUANTIZERS, VIEWS, attribute, input_at, is_op, label, operand, walk
from surgery.graph.origins import IS_UNTRAINED
from surgery.graph.rewrite import Builder, Replacement, Rule, known, need, rewrite, rule
from surgery.graph.scales import LEVELS, SCALE, Scale
from surgery.graph.shapes import infer_shapes, static_shape
from surgery.passes.base import Context
from surgery.passes.quantizing.qdq import RUNTIME_DOMAIN, computes_on_integers, is_quantizer, prepare_for_int8
from surgery.passes.quantizing.quantizers import QuantParams
from surgery.passes.simplifying import folding
from surgery.passes.simplifying.duplicates import merge_duplicates
from surgery.passes.simplifying.identities import removed_an_identity
from surgery.passes.simplifying.naming import name_nodes
from surgery.quant.spreading import spread_scales
from surgery.quant.ties import MOST_WIDENING
from surgery.quant.weights import channel_axis, quantized, weights_of
from surgery.reasons import Code, Reason
from surgery.report import PassReport

_MOVES = (*VIEWS, "Transpose", "MaxPool", "Slice", "Gather", "DepthToSpace", "SpaceToDepth")
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "HardSigmoid", "Softmax", "Abs", "Exp")
_KEEPS_THE_SIGN = (*_MOVES, "Split", "Concat", "Add", "Mul", "AveragePool", "GlobalAveragePool", "ReduceMean")
_FARTHEST = 6  # nodes to look back for a sign
_ASYMMETRIC, _WIDE, _PER_CHANNEL = "made a range symmetric", "dropped a pair that is not 8-bit", "merged channel scales"
_NOTES = {
    _ASYMMETRIC: "The DLA has no zero point, so {} took the symmetric range that covers its own. That costs up to one "
    "bit. Where a range starts at 0, the Relu or Clip that it may stand for is put back.",
    _WIDE: "The DLA has only INT8 and FP16, so the layers beside {} of another type stay in FP16.",
    _PER_CHANNEL: "The DLA has one scale for an activation, so {} with one for each channel took the largest. "
    f"Where those differ more than {MOST_WIDENING} times, the layers beside it stay in FP16.",
}


def strip_qdq(model: ir.Model, context: Context) -> None:
    report, graph = context.report, model.graph
    inline_functions(model)
    _reject_integer_layers(graph)
    for node in filter(is_quantizer, walk(graph)):
        node.domain = ""
    rewrite(model, [removed_an_identity, *folding.rules(model, 0), quantized_a_constant], PassReport(""))
    report.changed("named a node", name_nodes(model))  # so a layer keeps its label if its result is renamed
    in_8_bits = {label(node) for node in graph if is_op(node, *PRODUCTS) and _has_8_bit_weights(node)}
    rewrite(model, [dequantized_a_constant, _pairs(report)], report, declined="cannot be stripped")
    rewrite(model, [spelled_out_a_lone_quantizer], report, declined="cannot be stripped")
    if left := next(filter(is_quantizer, walk(graph)), None):
        why = report.declines.get(label(left), "cannot be stripped")
        fix = "Start from the float model, or use --precision keep."
        raise SurgeryError(f"{left.op_type} '{label(left)}' {why}. {fix}")
    report.left_alone.clear()
    if not any(node.domain == RUNTIME_DOMAIN for node in walk(graph)):
        model.opset_imports.pop(RUNTIME_DOMAIN, None)
    infer_shapes(model)
    rewrite(model, folding.rules(model, 0), PassReport(""))  # folds what stood between a weight and its layer
    merge_duplicates(model, lambda node: is_op(node, "Relu", "Clip"))
    prepare_for_int8(model, context)
    spread_scales(model.graph)
    for change, note in _NOTES.items():
        if report.changes[change]:
            report.note(note.format(count(report.changes[change], "tensor")))
    _note_weights(model.graph, in_8_bits, context)
    context.stripped_qdq = context.given_scales = True


def fuse_qdq(model: ir.Model) -> None:
    """Removes the Q/DQ pairs that a strongly typed TensorRT fuses into layers, which are the symmetric INT8 ones."""

    def if_symmetric(inner: Rule) -> Rule:
        def apply(b: Builder, node: ir.Node) -> Replacement:
            params = QuantParams.of(node)
            return inner.apply(b, node) if params.storage == ir.DataType.INT8 and params.is_symmetric else None

        return replace(inner, apply=apply)

    discarded = PassReport("")
    rewrite(model, map(if_symmetric, (quantized_a_constant, dequantized_a_constant, _pairs(discarded))), discarded)


def _reject_integer_layers(graph: ir.Graph) -> None:
    if found := [node for node in walk(graph) if computes_on_integers(node)]:
        raise SurgeryError(
            f"The model computes on integers itself ({listing(sorted({node.op_type for node in found}))}), which "
            "TensorRT cannot. Start from the float model, or quantize it statically in the QDQ format."
        )


def _has_8_bit_weights(layer: ir.Node) -> bool:
    source = operand(layer, 1).producer()
    while source is not None and is_op(source, "Cast", *_MOVES):
        source = operand(source).producer()
    stored = operand(source).dtype if source is not None and is_op(source, "DequantizeLinear") else None
    return stored is not None and stored.is_integer() and stored.bitwidth <= 8


def _note_weights(graph: ir.Graph, in_8_bits: set[str], context: Context) -> None:
    again = []
    for node in (node for node in graph if channel_axis(node) is not None and not IS_UNTRAINED.get(node)):
        if label(node) not in in_8_bits:
            KEEP_FP16.set(node, Reason(Code.NO_INT8_FORM, "the Q/DQ model did not have its weights in 8 bits"))
            continue
        levels, scales = quantized(node)
        if (np.abs(weights_of(node) / scales - levels) > 0.1).any():
            again.append(label(node))
    if again:
        context.report.note(
            f"TensorRT gives weights max |w| / 127 for each output channel. Those of {listing(again, 3)} had other "
            "scales, so they are rounded a second time."
        )


@rule("QuantizeLinear")
def quantized_a_constant(b: Builder, node: ir.Node) -> ir.Value | None:
    """Q(W) -> an integer constant, as in a model whose weights are already quantized."""
    tensor = tensor_of(operand(node))
    name = f"{operand(node).name}.quantized"
    return None if tensor is None else b.constant(QuantParams.of(node).quantized(tensor), name, of=node.inputs)


@rule("DequantizeLinear")
def dequantized_a_constant(b: Builder, node: ir.Node) -> ir.Value | None:
    """DQ(W) -> a float constant. It lies on the quantization grid, so TensorRT rounds it to the same integers."""
    if (tensor := tensor_of(operand(node))) is None:
        return None
    floats = QuantParams.of(node).dequantized(tensor, _float_type(node))
    return b.constant(floats, f"{operand(node).name}.dequantized", of=node.inputs)


def _float_type(dequantizer: ir.Node) -> ir.DataType:
    return ir.DataType(attribute(dequantizer, "output_dtype") or operand(dequantizer, 1).dtype or ir.DataType.FLOAT)


def _pairs(report: PassReport) -> Rule:
    @rule("DequantizeLinear")
    def stripped_a_pair(b: Builder, node: ir.Node) -> ir.Value | None:
        """DQ(Q(x)) -> x, annotated with the scale. Data movement between the two is applied to the floats."""
        moves, source = list[ir.Node](), operand(node).producer()
        while source is not None and is_op(source, *_MOVES) and operand(moves[-1] if moves else node).index() == 0:
            moves.append(source)
            source = operand(source).producer()
        if source is None or not is_op(source, "QuantizeLinear"):
            return None
        if not (params := QuantParams.of(source)).matches(QuantParams.of(node)):
            return None
        if (moves and params.scale.size > 1) or operand(source).dtype not in (None, _float_type(node)):
            return None
        x = _bounded(b, operand(source), params, _float_type(node))
        _annotate(x, params, report)
        for move in reversed(moves):
            x = b.node(move.op_type, x, *move.inputs[1:], **move.attributes)
        SCALE.set(node.outputs[0], SCALE.get(x) or Scale(_factor(params), given=True))
        return x

    return stripped_a_pair


def _bounded(b: Builder, x: ir.Value, params: QuantParams, dtype: ir.DataType) -> ir.Value:
    """Adds the Relu or Clip that a quantizer whose range starts at 0 implies. Quantization tools drop the real one."""
    low, high = params.bounds
    if low != 0 or _is_never_negative(x, _FARTHEST):
        return x
    if not 1 <= high <= LEVELS or b.opsets[""] < 11:  # the DLA's own Clip has no other bound
        return b.Relu(x)
    return b.Clip(x, b.constant(0, dtype=dtype), b.constant(high, dtype=dtype))


def _is_never_negative(value: ir.Value, reach: int) -> bool:
    node = value.producer()
    if node is None or not reach:
        return False
    if is_op(node, "Clip"):
        return (low := scalar_of(input_at(node, 1))) is not None and low >= 0
    operands = node.inputs if is_op(node, "Concat", "Add", "Mul") else node.inputs[:1]
    passed_on = is_op(node, *_KEEPS_THE_SIGN) and all(v and _is_never_negative(v, reach - 1) for v in operands)
    return passed_on or is_op(node, *_NEVER_NEGATIVE)


def _factor(params: QuantParams) -> float | None:
    if not params.is_8_bit or params.scale.max() > MOST_WIDENING * params.scale.min():
        return None
    return float(params.scale.max() if params.is_symmetric else np.float32(max(map(abs, params.bounds)) / LEVELS))


def _annotate(value: ir.Value, params: QuantParams, report: PassReport) -> None:
    """Annotates the tensor with its scale. A tensor that is quantized twice gets the larger of the two scales."""
    factor, earlier = _factor(params), SCALE.get(value)
    if earlier is not None:
        factor = None if factor is None or earlier.factor is None else max(factor, earlier.factor)
    else:
        report.changed(_WIDE, not params.is_8_bit)
        report.changed(_ASYMMETRIC, params.is_8_bit and not params.is_symmetric)
        report.changed(_PER_CHANNEL, params.is_8_bit and params.scale.size > 1)
    SCALE.set(value, Scale(factor, given=True))


@rule(*QUANTIZERS)
def spelled_out_a_lone_quantizer(b: Builder, node: ir.Node) -> ir.Value:
    """Rewrites a Q or DQ without a partner, as at an INT8 input or output, as the same arithmetic in ordinary ops."""
    params, x = QuantParams.of(node), operand(node)
    need(
        params.storage.is_integer() and params.storage.bitwidth >= 8, f"it has no partner, and stores {params.storage}"
    )
    need(b.opsets[""] >= 11, "it has no partner, and the opset is too old to decompose it")
    shape = () if params.scale.size == 1 else known(static_shape(x), "it has no partner, and its shape is not known")
    dtype = _float_type(node)
    scale, zero, low, high = (
        b.constant(np.asarray(each), dtype=dtype)
        for each in (*params.broadcast_to(shape), params.storage.min, params.storage.max)
    )
    if is_op(node, "QuantizeLinear"):
        return b.Cast(b.Clip(b.Add(b.Round(b.Div(x, scale)), zero), low, high), to=int(params.storage))
    wide = b.Cast(x, to=int(dtype))
    SCALE.set(node.outputs[0], Scale(_factor(params), given=True))
    return b.Mul(b.Sub(wide, zero) if params.zero.any() else wide, scale)
