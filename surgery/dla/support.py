"""Whether a target's DLA runs a node in FP16, and if not, why.

This is the one source of DLA knowledge: lowering and placement both ask here. Where the evidence
conflicts, the answer is the stricter one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from surgery.dla.targets import Dla
from surgery.graph.constants import array_of, ints_of, is_constant, scalar_of
from surgery.graph.nodes import QUANTIZERS, attribute, connected, input_at, is_op, operand, schema_of
from surgery.graph.shapes import show, static_shape

# observed: in a real build's log. documented: by NVIDIA. derived: inferred from those two.
# unconfirmed: one second-hand report. unknown: nothing to go on either way.
Evidence = Literal["observed", "documented", "derived", "unconfirmed", "unknown"]


@dataclass(frozen=True)
class Refusal:
    reason: str  # completes "stays on the GPU because ..."
    evidence: Evidence = "documented"


Check = Callable[[ir.Node, Dla], Iterator[Refusal]]
_CHECKS: dict[str, Check] = {}
_UNCONDITIONAL = frozenset({"Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs"})
_NO_LAYER = {
    "GlobalAveragePool": Refusal("TensorRT imports it as an average Reduce, which the DLA refuses", "observed"),
    "ReduceMean": Refusal("the DLA has no average Reduce", "observed"),
    "Gemm": Refusal("TensorRT runs it as a convolution only between reshapes on the GPU", "observed"),
    "MatMul": Refusal("the DLA multiplies matrices only as a convolution by constant weights", "observed"),
    "Flatten": Refusal("its result is not rank 4", "observed"),
    "Div": Refusal("the DLA has no FP16 division", "observed"),
    "Pow": Refusal("the DLA has no FP16 power", "observed"),
    **dict.fromkeys(("Equal", "Greater", "Less"), Refusal("the DLA compares only INT8 tensors")),
    **dict.fromkeys(QUANTIZERS, Refusal("the DLA takes no explicit quantization", "observed")),
}
_NEAREST = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def refusal(node: ir.Node, dla: Dla, opsets: Mapping[str, int]) -> Refusal | None:
    """Why the DLA is predicted to refuse a node, or None if it should run."""
    if node.domain != "" or schema_of(node, opsets) is None:
        return Refusal("it is a plugin op or a local function")
    check = _CHECKS.get(node.op_type)
    if check is None and node.op_type not in _UNCONDITIONAL and (dla.ops_known or node.op_type in ("Gemm", "Flatten")):
        return _NO_LAYER.get(node.op_type, Refusal(f"the DLA has no {node.op_type} layer"))
    if found := next(_general(node, dla), None):
        return found
    if not dla.ops_known:
        return Refusal("this DLA's list of ops is not known", "unknown")
    if node.op_type == "Softmax" and opsets[""] < 13:
        return Refusal("before opset 13, TensorRT takes Softmax through rank 2", "derived")
    return None if check is None else next(check(node, dla), None)


def _general(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    live = [value for value in connected(node) if not is_constant(value)]
    for value in live:
        shape = static_shape(value)
        if shape is None:
            yield Refusal("its shapes are not static", "observed")
        elif value.dtype not in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            yield Refusal(f"it works on {value.dtype}, and the DLA computes in FP16 or INT8")
        elif len(shape) != 4:
            yield Refusal(f"it works on a tensor of rank {len(shape)}, not 4", "derived")
        elif 0 in shape:
            yield Refusal("it works on an empty tensor", "derived")
        elif shape[0] > dla.max_batch:
            yield Refusal(f"its batch of {shape[0]} is over the limit of {dla.max_batch}")
        elif max(shape[1:]) > dla.max_dim:
            yield Refusal(f"its dimension of {max(shape[1:])} is over the limit of {dla.max_dim}", "observed")
    if len({_shape(value)[0] for value in live}) > 1:
        yield Refusal("it changes the batch size, and a loadable has only one")


def _checks(*op_types: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(op_types, check))
        return check

    return register


def _shape(value: ir.Value) -> tuple[int, ...]:
    shape = static_shape(value)
    assert shape is not None, "the general checks come first"
    return shape


def _computed_parameters(node: ir.Node) -> Iterator[Refusal]:
    if not all(value is None or is_constant(value) for value in node.inputs[1:]):
        yield Refusal("its weights or parameters are not constant")


def _over(what: str, sizes: list[int] | tuple[int, ...], limit: int) -> Iterator[Refusal]:
    if max(sizes, default=0) > limit:
        yield Refusal(f"its {what} of {max(sizes)} is over the limit of {limit}")


def _padding(node: ir.Node, reach: list[int]) -> list[int]:
    """Each spatial axis's larger padding, with `auto_pad` worked out."""
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        sizes = zip(
            _shape(operand(node))[2:],
            _shape(node.outputs[0])[2:],
            attribute(node, "strides", [1, 1]),
            reach,
            strict=True,
        )
        return [math.ceil(max((out - 1) * stride + span - size, 0) / 2) for size, out, stride, span in sizes]
    pads = attribute(node, "pads", [0] * 4)
    return [max(pads[0], pads[2]), max(pads[1], pads[3])]


def cbuf_banks(channels: int, width: int, kernel: tuple[int, ...], rows: int) -> int:
    """The banks of the convolution buffer that an FP16 layer needs for one filter and `rows` of input."""
    weight_banks = math.ceil(math.ceil(math.prod(kernel) * 2 / 128) * 128 / 32768)
    row_entries = math.ceil(math.ceil(channels * 2 / 32) * width / 4)
    return weight_banks + math.ceil(row_entries * rows / 256)


@_checks("Conv")
def _conv(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    _, channels, _, width = _shape(operand(node))
    weight, dilations = _shape(operand(node, 1)), attribute(node, "dilations", [1, 1])
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(weight[2:], dilations, strict=True)]
    yield from _over("kernel", weight[2:], dla.max_kernel)
    yield from _over("stride", attribute(node, "strides", []), dla.max_conv_stride)
    yield from _over("dilation", dilations, dla.max_kernel)
    for pad, span in zip(_padding(node, reach), reach, strict=True):
        yield from _over("padding", [pad], min(span, dla.max_kernel) - 1)
    # A layer that needs exactly all the banks was refused on an Orin, so one stays spare.
    if (banks := cbuf_banks(channels, width, weight[1:], reach[0])) >= dla.cbuf_banks:
        yield Refusal(
            f"it needs {banks} banks of the convolution buffer, where {dla.cbuf_banks - 1} are safe", "observed"
        )


@_checks("ConvTranspose")
def _deconvolution(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    kernel, strides = list(_shape(operand(node, 1))[2:]), attribute(node, "strides", [1, 1])
    if attribute(node, "group", 1) != 1 or max(attribute(node, "dilations", [1])) != 1:
        yield Refusal("the DLA has no grouped or dilated deconvolution")
    unpadded = [(size - 1) * s + k for size, s, k in zip(_shape(operand(node))[2:], strides, kernel, strict=True)]
    if any(attribute(node, "pads", [])) or list(_shape(node.outputs[0])[2:]) != unpadded:
        yield Refusal("the DLA has no padded deconvolution", "observed")
    for what, sizes in (("kernel", kernel), ("stride", strides)):
        if sorted(sizes) not in ([1, 64], [1, 96], [1, 128]):
            yield from _over(what, sizes, 22 if sizes[0] == sizes[1] else dla.max_kernel)


@_checks("MaxPool", "AveragePool")
def _pool(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    window = attribute(node, "kernel_shape")
    padding = _padding(node, window)
    yield from _over("window", window, dla.max_pool_window)
    yield from _over("stride", attribute(node, "strides", []), dla.max_pool_stride)
    yield from _over("padding", padding, dla.max_pool_window - 1)
    yield from _over("dilation", attribute(node, "dilations", []), 1)
    exclusive = is_op(node, "AveragePool") and any(padding) and not attribute(node, "count_include_pad")
    if exclusive and not dla.exclusive_average:
        yield Refusal("this DLA's average must count the padding")


@_checks("GlobalMaxPool", "ReduceMax")
def _reduce_max(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    if not dla.reduce_max:
        yield Refusal("this TensorRT release has no Reduce on the DLA")


@_checks("Clip")
def _clip(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    low, high = (attribute(node, name, scalar_of(input_at(node, index))) for index, name in ((1, "min"), (2, "max")))
    if low != 0 or high is None or not 1 <= high <= 127:
        yield Refusal("the DLA clips only from 0 to a bound between 1 and 127", "derived")


@_checks("BatchNormalization", "PRelu")
def _scale(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    if attribute(node, "training_mode"):
        yield Refusal("it uses batch statistics", "derived")


@_checks("Add", "Sub", "Mul", "Max", "Min", "Sum")
def _elementwise(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    full = _shape(node.outputs[0])
    # TensorRT repeats a constant along the batch itself.
    shapes = [(full[0], *((1, 1, 1, *_shape(value))[-3:])) for value in node.inputs if value is not None]
    if len(shapes) < 2:
        yield Refusal("with one input it is an Identity, which the DLA lacks", "derived")
    for shape in shapes:
        if full not in shapes or shape not in (full, (*full[:2], 1, 1), (full[0], 1, 1, 1)):
            yield Refusal(f"it broadcasts {show(shape)} to {show(full)}, and the DLA takes only NC11 or N111")


@_checks("Concat")
def _concat(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    if attribute(node, "axis") % 4 != 1:
        yield Refusal("the DLA concatenates only along channels", "observed")
    if len(node.inputs) < 2:
        yield Refusal("it has one input", "observed")
    if any(map(is_constant, node.inputs)):
        yield Refusal("one of its inputs is a constant", "derived")


@_checks("Resize")
def _resize(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    scales = array_of(input_at(node, 2))
    if scales is None or scales.size != 4 or attribute(node, "axes", [0, 1, 2, 3]) != [0, 1, 2, 3]:
        yield Refusal("the DLA resizes only by four constant scales")
        return
    if (scales[:2] != 1).any() or (scales % 1).any():
        yield Refusal("the DLA only enlarges height and width, by whole factors")
    mode, grid = attribute(node, "mode", "nearest"), attribute(node, "coordinate_transformation_mode", "half_pixel")
    nearest = mode == "nearest" and (grid, attribute(node, "nearest_mode", "round_prefer_floor")) in _NEAREST
    if not nearest and not (mode == "linear" and grid in ("half_pixel", "pytorch_half_pixel")):
        yield Refusal(f"the DLA has no {mode} resize with this {grid} grid")
    yield from _over("scale", [int(scales.max())], 32 if nearest else 4)


@_checks("Slice", "Split")
def _slice(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    if any(step != 1 for step in ints_of(input_at(node, 4)) or []):
        yield Refusal("the DLA slices only with a step of 1")


@_checks("Softmax")
def _softmax(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    shape, axis = _shape(operand(node)), attribute(node, "axis", -1) % 4
    if not dla.softmax:
        yield Refusal("this DLA has no Softmax", "observed")
    if axis == 0:
        yield Refusal("it runs along the batch")
    if shape[axis] != math.prod(shape[1:]):
        yield from _over("axis", [shape[axis]], 1024)


@_checks("Reshape", "Transpose")
def _shuffle(node: ir.Node, dla: Dla) -> Iterator[Refusal]:
    yield from _computed_parameters(node)
    if is_op(node, "Transpose") and attribute(node, "perm", [3])[0] != 0:
        yield Refusal("it moves the batch axis", "unconfirmed")
    neighbours = (operand(node).producer(), *node.outputs[0].consumers())
    beside_slice = any(is_op(other, "Slice", "Split", "Concat") for other in neighbours)
    if is_op(node, "Reshape") and beside_slice and not dla.shuffle_beside_slice:
        yield Refusal("this TensorRT release refuses a Reshape wired to a Slice or Concat", "observed")


@_checks("LRN")
def _lrn(node: ir.Node, _: Dla) -> Iterator[Refusal]:
    if attribute(node, "size") not in (3, 5, 7, 9):
        yield Refusal("its window is not 3, 5, 7 or 9")
