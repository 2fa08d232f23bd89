"""Finds the nodes that a narrower float type would break, from measured ranges, constants and known patterns."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from surgery.dla.target import Target
from surgery.graph.blocks import blocks_of
from surgery.graph.constants import FLOATS, ints_of, is_constant, read, scalar_of, tensor_of
from surgery.graph.nodes import attribute, input_at, is_op, label, operand, walk
from surgery.graph.origins import APPROXIMATES, stands_for
from surgery.graph.shapes import static_shape
from surgery.passes.precision.flow import SUMS, Flow
from surgery.runtime.ranges import Ranges

FP16_MAX = 65504.0
FP16_TINY = 2.0**-14  # the smallest normal number; below it, digits are lost
BF16_MAX = 2.0**128 - 2.0**120
SAFE_IN_FP16 = FP16_MAX / 2  # leaves room for inputs somewhat larger than any sample
_UNMEASURED_INPUT = 64  # the assumed magnitude of an activation that was not measured
WHOLE_NUMBERS = 2048  # FP16 holds every integer up to this

_DIVISOR = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}
_BIASES = {
    "Conv": (2,),
    "ConvTranspose": (2,),
    "Gemm": (2,),
    "BatchNormalization": (2, 3, 4),
    "LayerNormalization": (2,),
    "PRelu": (1,),
}
_NORMS = ("ReduceL2", "ReduceSumSquare", "MeanVarianceNormalization", "LpNormalization")
_FRAGILE = (*_NORMS, "Exp", "ReduceProd", "CumSum")
_GROWING = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "CumSum")
# ONNX allows these in BF16. TensorRT 10.1's parser or TensorRT-RTX 1.7's builder does not.
_NO_BF16 = (
    "ConvTranspose", "DeformConv", "GlobalLpPool", "GridSample", "HardSwish", "InstanceNormalization",
    "LpNormalization", "LpPool", "Mish", "NonZero", "RoiAlign",
)  # fmt: skip


def divisors(graph: ir.Graph) -> set[str]:
    """Returns the names of the tensors whose smallest magnitude matters as well as their largest."""
    return {operand(node, _DIVISOR[node.op_type]).name or "" for node in graph if is_op(node, *_DIVISOR)}


def fp16_hazards(graph: ir.Graph, ranges: Ranges, *, trusted: bool) -> dict[ir.Node, str]:
    """Returns each node that must stay FP32, with the reason. Ranges from the user's data are `trusted`."""
    kept: dict[ir.Node, str] = {}
    flow = Flow()
    for node in graph:
        approximated = APPROXIMATES.get(node) is not None  # it was tested in FP16, so underflow in it is harmless
        by_constants = () if approximated else _by_constants(node, ranges, flow)
        for other, why in (*by_constants, *_by_ranges(node, ranges, approximated=approximated)):
            kept.setdefault(other, why)
    # Noise says little about how large a sum of squares gets on real data.
    flow.add_sinks([*kept, *(node for node in walk(graph) if not trusted and stands_for(node, *SUMS))])
    for node in graph:
        if _is_fragile(node) and APPROXIMATES.get(node) is None:
            if not _measured(node, ranges) or flow.reaches_a_sink(node):
                flow.add_sinks(chain := [node, *flow.downstream(node, through_sums=False)])
                for other in chain:
                    kept.setdefault(other, f"it is in a pattern, from '{label(node)}' on, that often overflows FP16")
        if _sums_a_dynamic_axis(node):
            why = f"the result of '{label(node)}' grows with a dynamic size, and may overflow FP16"
            for other in (node, *flow.downstream(node, through_sums=False)):
                kept.setdefault(other, why)
    return kept


def bf16_hazards(graph: ir.Graph, ranges: Ranges) -> dict[ir.Node, str]:
    """Returns the nodes that TensorRT lacks in BF16, and masks, where FP32's lowest number would round to infinity."""
    unbuildable = {node: f"TensorRT has no BF16 {node.op_type}" for node in graph if is_op(node, *_NO_BF16)}
    return unbuildable | {
        node: f"'{value.name}' reaches {size:.4g} and would overflow: BF16 ends at {BF16_MAX:.4g}"
        for node in graph
        for value in (*node.inputs, *node.outputs)
        if value is not None and BF16_MAX < (size := ranges.largest.get(value.name or "", 0)) < math.inf
    }


def misread_parameters(graph: ir.Graph, target: Target) -> dict[ir.Node, str]:
    """Returns the nodes whose parameters the target's parser would read as FP32, whatever type they have."""
    why = f"TensorRT {target.tensorrt} reads its parameters as FP32, whatever their type"
    return {node: why for node in graph if is_op(node, *target.parser.fp32_only)}


def exceeds_fp32(node: ir.Node, ranges: Ranges) -> str | None:
    """Returns the reason why a DOUBLE node does not even fit FP32, or None if it fits."""
    limits = np.finfo(np.float32)
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype == ir.DataType.DOUBLE:
            size = _largest(value) if is_constant(value) else ranges.largest.get(value.name or "", 0)
            if float(limits.max) < size < math.inf or 0 < size < float(limits.tiny):
                return f"'{value.name}' reaches {size:.3g}, which FP32 cannot hold"
    return None


def _measured(node: ir.Node, ranges: Ranges) -> bool:
    return node.outputs[0].name in ranges.largest


def _largest(constant: ir.Value) -> float:
    tensor = tensor_of(constant)
    assert tensor is not None
    return _extent(tensor)


def _extent(tensor: ir.TensorProtocol) -> float:
    """Returns the largest magnitude in the tensor. NaN counts as infinite."""
    blocks = blocks_of(tensor, any_order=True)
    sizes = [abs(float(end)) for block in blocks if block.size for end in (block.max(), block.min())]
    return math.inf if any(map(math.isnan, sizes)) else max(sizes, default=0.0)


def _by_ranges(node: ir.Node, ranges: Ranges, *, approximated: bool) -> Iterator[tuple[ir.Node, str]]:
    for index, value in (*enumerate(node.inputs), *((None, value) for value in node.outputs)):
        if value is None or value.dtype not in FLOATS or (size := ranges.largest.get(value.name or "")) is None:
            continue
        producer = value.producer()
        counts = producer is not None and is_op(producer, "Cast") and operand(producer).dtype not in FLOATS
        least = ranges.smallest.get(value.name or "", math.inf)
        if size == math.inf:
            yield node, f"'{value.name}' holds infinity or NaN, which hides its range"
        elif size > SAFE_IN_FP16:
            yield node, f"'{value.name}' reaches {size:.3g} and would overflow: FP16 ends at {FP16_MAX:.0f}"
        elif (plausible := ranges.plausible.get(value.name or "")) is not None:
            peak, inputs = plausible
            yield node, f"'{value.name}' would overflow FP16, at {peak:.3g}, on {inputs}. --data can rule that out"
        elif 0 < size < FP16_TINY and not approximated:
            yield node, f"'{value.name}' never passes {size:.3g} and would vanish in FP16"
        elif counts and size > WHOLE_NUMBERS:
            yield node, f"'{value.name}' holds integers up to {size:.0f}, and FP16 skips some past {WHOLE_NUMBERS}"
        elif least < FP16_TINY and index in (None, _DIVISOR.get(node.op_type)):
            use = "a division, root or logarithm"
            yield node, f"'{value.name}' falls to {least:.3g} before {use}, and would vanish in FP16"


def _by_constants(node: ir.Node, ranges: Ranges, flow: Flow) -> Iterator[tuple[ir.Node, str]]:
    tensors = [(index, value.name, tensor_of(value)) for index, value in enumerate(node.inputs) if value is not None]
    if is_op(node, "ConstantOfShape"):
        tensors = [(0, node.outputs[0].name, node.attributes.get_tensor("value"))]
    for index, name, tensor in tensors:
        if tensor is None or tensor.dtype not in FLOATS or is_op(node, "Resize", "Shape", "Size"):
            continue
        size, measured = _extent(tensor), _measured(node, ranges)
        unbounded = is_op(node, "Clip") and index > 0 and size > 1e30 and (read(tensor) > 0).all() == (index == 2)
        amplifies = not measured and is_op(node, "Mul", "Conv", "ConvTranspose", "Gemm", "MatMul")
        if size > (FP16_MAX / _UNMEASURED_INPUT if amplifies else FP16_MAX) and not unbounded:
            why = f"the constant '{name}' reaches {size:.3g} and would overflow FP16"
            # A mask is followed to its Softmax even if it was measured, because the samples may have masked nothing.
            spreads = not measured or (tensor.size == 1 and (read(tensor) < 0).all())
            reach = flow.downstream(node, through_sums=True) if spreads else []
        elif 0 < size < FP16_TINY and not _is_bias(node, index, tensor):
            why = f"the constant '{name}' is at most {size:.3g} and would vanish in FP16"
            reach = flow.downstream(node, through_sums=False)  # an epsilon, which matters for a 0 that the samples lack
        elif (least := _least_divisor(node, index, tensor)) < FP16_TINY / 16:
            why, reach = f"it divides by as little as {least:.3g}, from '{name}', which would vanish in FP16", []
        else:
            continue
        yield node, why
        yield from ((other, f"it takes values from '{label(node)}', where {why}") for other in reach)


def _is_bias(node: ir.Node, index: int, tensor: ir.TensorProtocol) -> bool:
    """Returns whether a tiny constant is a bias, which may underflow. An epsilon has one sign, and a bias has both."""
    if is_op(node, "Add", "Sub"):
        return bool(read(tensor).min() < 0 < read(tensor).max())
    return index in _BIASES.get(node.op_type, ())


def _least_divisor(node: ir.Node, index: int, tensor: ir.TensorProtocol) -> float:
    if is_op(node, "BatchNormalization") and index == 4:
        return float(read(tensor).min(initial=math.inf)) + float(attribute(node, "epsilon", 1e-5))
    if is_op(node, "Div") and index == 1:
        sizes = np.abs(read(tensor).astype(np.float64))
        return float(sizes[sizes > 0].min(initial=math.inf))
    return math.inf


def _sums_a_dynamic_axis(node: ir.Node) -> bool:
    if not is_op(node, *_GROWING) or (x := operand(node)).dtype not in FLOATS or static_shape(x) is not None:
        return False
    if x.shape is None:
        return True
    axes = attribute(node, "axes") or ints_of(input_at(node, 1)) or range(len(x.shape))
    return any(not isinstance(x.shape[axis], int) for axis in axes)


def _is_fragile(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        exponent = scalar_of(node.inputs[1])
        return exponent is None or abs(exponent) > 1
    return is_op(node, *_FRAGILE) or (is_op(node, "Mul") and node.inputs[0] is node.inputs[1])
