"""Decides whether a target's DLA supports a node in FP16, and if not, why.

Lowering and placement both ask this module, so that they agree. Where evidence conflicts, the stricter answer wins.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from surgery.dla.target import Dla
from surgery.dla.traits import is_accepted, rejection_of
from surgery.graph.constants import FLOATS, array_of, ints_of, is_constant, is_weight, live_io, scalar_of, tensor_of
from surgery.graph.indexing import has_constant_parameters, reduced_axes
from surgery.graph.nodes import QUANTIZERS, attribute, input_at, is_op, operand, schema_of
from surgery.graph.shapes import aligned, show, sizes_of, static_shape
from surgery.graph.windows import Window, windows_of
from surgery.reasons import Code, Evidence, Reason


def _unsupported(text: str, evidence: Evidence = "documented", limit: str = "") -> Reason:
    return Reason(Code.UNSUPPORTED, text, evidence, limit)


DLA_TYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT)  # a weakly typed build lowers the second to the first
Check = Callable[[ir.Node, Dla], Iterator[Reason]]
_CHECKS: dict[str, Check] = {}
_UNCONDITIONAL = frozenset({"Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs"})
_SEEN_UNSUPPORTED = (
    "Cast", "Ceil", "Erf", "Expand", "Floor", "Gather", "GatherElements", "IsNaN", "LayerNormalization", "Softplus",
    "Sqrt", "Tile", "Where",
)  # fmt: skip
_NO_LAYER = {
    "GlobalAveragePool": _unsupported("TensorRT imports it as an average Reduce, which the DLA lacks", "observed"),
    "ReduceMean": _unsupported("the DLA has no average Reduce", "observed"),
    "Flatten": _unsupported("its result is not rank 4", "observed", "rank 4"),
    **{op: _unsupported(f"the DLA has no {op} layer", "observed") for op in _SEEN_UNSUPPORTED},
    "Div": _unsupported("the DLA has no FP16 division", "observed"),
    "Pow": _unsupported("the DLA has no FP16 power", "observed"),
    **dict.fromkeys(("Equal", "Greater", "Less"), _unsupported("the DLA compares only INT8 tensors")),
    **dict.fromkeys(QUANTIZERS, _unsupported("the DLA takes no explicit quantization", "observed")),
}
_NEAREST = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def unsupported_reason(node: ir.Node, dla: Dla, opsets: Mapping[str, int]) -> Reason | None:
    """Returns why the DLA is predicted not to support a node, or None if it should run there."""
    if node.domain != "" or schema_of(node, opsets) is None:
        return _unsupported("it is a plugin op or a local function")
    if (entry := rejection_of(node, dla)) is not None:
        return Reason(Code.REJECTED, entry.describe(), "observed")
    if is_accepted(node, dla):
        return next(_general(node, dla), None)
    if not dla.ops_known:
        return next(_generic_limits(node, dla), _unsupported("this DLA's list of ops is not known", "unknown"))
    if is_op(node, "Gemm", "MatMul"):
        return next(_matrix_product(node, dla), None)
    check = _CHECKS.get(node.op_type)
    if check is None and node.op_type not in _UNCONDITIONAL:
        return _NO_LAYER.get(node.op_type, _unsupported(f"the DLA has no {node.op_type} layer"))
    if found := next(_general(node, dla), None):
        return found
    if node.op_type == "Softmax" and opsets[""] < 13:
        return _unsupported("before opset 13, TensorRT takes Softmax through rank 2", "derived")
    return None if check is None else next(check(node, dla), None)


def _generic_limits(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    """Checks the few known limits of a DLA with no op list. Its largest dimension and integer support are unknown."""
    for value in live_io(node):
        if static_shape(value) is None or value.dtype in FLOATS:
            yield from _static_floats([value])
            if not is_weight(value):
                yield from unsupported_shape_reasons(sizes_of(value), dla.model_copy(update={"max_dim": sys.maxsize}))


def _general(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    live = live_io(node)
    yield from _static_floats(live)
    for value in live:
        yield from unsupported_shape_reasons(sizes_of(value), dla)
    if len({sizes_of(value)[0] for value in live}) > 1:
        reason = "it changes the batch size, and a loadable has only one"
        yield Reason(Code.CHANGES_BATCH, reason, "documented", "one batch size")


def _static_floats(live: list[ir.Value]) -> Iterator[Reason]:
    for value in live:
        if static_shape(value) is None:
            yield _unsupported("its shapes are not static", "observed")
        elif value.dtype not in DLA_TYPES:
            yield _unsupported(f"it works on {value.dtype}, and the DLA computes in FP16 or INT8")


def unsupported_shape_reasons(shape: Sequence[int], dla: Dla) -> Iterator[Reason]:
    """Yields the reasons why the DLA cannot hold a tensor of this shape."""
    if 0 in shape:
        yield _unsupported("it works on an empty tensor", "derived")
    if (size := max(shape[1:], default=0)) > dla.max_dim:
        limit = f"dimensions to {dla.max_dim}"
        yield Reason(Code.OVER_LIMIT, f"its dimension of {size} is over the limit of {dla.max_dim}", "observed", limit)
    if len(shape) != 4:
        yield _unsupported(f"it works on a tensor of rank {len(shape)}, not 4", "derived", "rank 4")
    yield from _over("batch", shape[:1], dla.max_batch)


def _matrix_product(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    """Checks a Gemm or MatMul as the 1x1 convolution that TensorRT makes of it, with the rows as the batch."""
    weights = tensor_of(operand(node, 1))
    if weights is None or len(weights.shape) != 2 or attribute(node, "transA"):
        yield _unsupported("the DLA multiplies matrices only as a convolution by constant weights", "observed")
    yield from _computed_parameters(node)
    yield from _static_floats([operand(node), node.outputs[0]])
    for *rows, columns in map(sizes_of, (operand(node), node.outputs[0])):
        yield from unsupported_shape_reasons((math.prod(rows), columns, 1, 1), dla)


def _checks(*op_types: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(op_types, check))
        return check

    return register


def _computed_parameters(node: ir.Node) -> Iterator[Reason]:
    if not has_constant_parameters(node):
        yield _unsupported("its weights or parameters are not constant")


def _over(what: str, sizes: Sequence[int], limit: int) -> Iterator[Reason]:
    if max(sizes, default=0) > limit:
        reason = f"its {what} of {max(sizes)} is over the limit of {limit}"
        yield Reason(Code.OVER_LIMIT, reason, "documented", f"{what} to {limit}")


def cbuf_banks(channels: int, width: int, kernel: tuple[int, ...], rows: int) -> int:
    """Returns how many convolution buffer banks an FP16 layer needs for one filter and `rows` rows of input."""
    weight_banks = math.ceil(math.ceil(math.prod(kernel) * 2 / 128) * 128 / 32768)
    row_entries = math.ceil(math.ceil(channels * 2 / 32) * width / 4)
    return weight_banks + math.ceil(row_entries * rows / 256)


def fits_the_buffer(channels: int, width: int, kernel: tuple[int, ...], rows: int, dla: Dla) -> bool:
    """Whether a layer leaves one bank spare. A layer that needed exactly all of them was rejected on an Orin."""
    return cbuf_banks(channels, width, kernel, rows) < dla.cbuf_banks


def most_conv_padding(window: Window, dla: Dla) -> int:
    return min(window.reach, dla.max_kernel) - 1


@_checks("Conv")
def _conv(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    (_, channels, _, width), windows = sizes_of(operand(node)), windows_of(node)
    yield from _over("kernel", [each.kernel for each in windows], dla.max_kernel)
    yield from _over("stride", [each.stride for each in windows], dla.max_conv_stride)
    yield from _over("dilation", [each.dilation for each in windows], dla.max_kernel)
    for each in windows:
        yield from _over("padding", [each.before, each.after], most_conv_padding(each, dla))
    layer = channels, width, sizes_of(operand(node, 1))[1:], windows[0].reach
    if not fits_the_buffer(*layer, dla):
        safe = dla.cbuf_banks - 1
        reason = f"it needs {cbuf_banks(*layer)} banks of the convolution buffer, where {safe} are safe"
        yield _unsupported(reason, "observed", f"{safe} buffer banks")


@_checks("ConvTranspose")
def _deconvolution(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    windows = windows_of(node)
    if attribute(node, "group", 1) != 1 or any(each.dilation != 1 for each in windows):
        yield _unsupported("the DLA has no grouped or dilated deconvolution")
    if any(attribute(node, "pads", [])) or any(each.before or each.after for each in windows):
        yield _unsupported("the DLA has no padded deconvolution", "observed")
    for what, sizes in (("kernel", [each.kernel for each in windows]), ("stride", [each.stride for each in windows])):
        if sorted(sizes) not in ([1, 64], [1, 96], [1, 128]):
            yield from _over(what, sizes, 22 if sizes[0] == sizes[1] else dla.max_kernel)


@_checks("MaxPool", "AveragePool")
def _pool(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    padding = [max(each.before, each.after) for each in windows_of(node)]
    yield from _over("window", attribute(node, "kernel_shape"), dla.max_pool_window)
    yield from _over("stride", attribute(node, "strides", []), dla.max_pool_stride)
    yield from _over("padding", padding, dla.max_pool_window - 1)
    yield from _over("dilation", attribute(node, "dilations", []), 1)
    exclusive = is_op(node, "AveragePool") and max(padding) > 0 and not attribute(node, "count_include_pad")
    if exclusive and not dla.exclusive_average:
        yield _unsupported("this DLA's average must count the padding")


@_checks("GlobalMaxPool", "ReduceMax")
def _reduce_max(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    if not dla.reduce_max:
        yield _unsupported("this TensorRT release has no Reduce on the DLA")
    if 0 in (reduced_axes(node) or ()):
        yield _unsupported("it runs along the batch")


@_checks("Clip")
def _clip(node: ir.Node, _: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    low, high = (attribute(node, name, scalar_of(input_at(node, index))) for index, name in ((1, "min"), (2, "max")))
    if low != 0 or high is None or not 1 <= high <= 127:
        yield _unsupported("the DLA clips only from 0 to a bound between 1 and 127", "derived")


@_checks("BatchNormalization", "PRelu")
def _scale(node: ir.Node, _: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    if attribute(node, "training_mode"):
        yield _unsupported("it uses batch statistics", "derived")
    if is_op(node, "PRelu") and math.prod(slope := aligned(sizes_of(operand(node, 1)))) != slope[1]:
        yield _unsupported("its slope varies along another axis than the channels", "derived")


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether an elementwise layer can broadcast an operand of this shape to the `full` shape."""
    return aligned(shape)[1:] in (tuple(full[1:]), (full[1], 1, 1), (1, 1, 1))


@_checks("Add", "Sub", "Mul", "Max", "Min", "Sum")
def _elementwise(node: ir.Node, _: Dla) -> Iterator[Reason]:
    full = sizes_of(node.outputs[0])
    # TensorRT repeats a constant along the batch itself.
    shapes = [(full[0], *aligned(sizes_of(value))[1:]) for value in node.inputs]
    if len(shapes) < 2:
        yield _unsupported("with one input it is an Identity, which the DLA lacks", "derived")
    for shape in shapes:
        if full not in shapes or not broadcasts(shape, full):
            reason = f"it broadcasts {show(shape)} to {show(full)}, and the DLA takes only NC11 or N111"
            yield _unsupported(reason, limit="broadcasts from NC11 or N111")


@_checks("Concat")
def _concat(node: ir.Node, _: Dla) -> Iterator[Reason]:
    if attribute(node, "axis") % 4 != 1:
        yield _unsupported("the DLA concatenates only along channels", "observed")
    if len(node.inputs) < 2:
        yield _unsupported("it has one input", "observed")
    if any(map(is_constant, node.inputs)):
        yield _unsupported("one of its inputs is a constant", "derived")


@_checks("Resize")
def _resize(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    scales = array_of(input_at(node, 2))
    if scales is None or scales.size != 4 or attribute(node, "axes", [0, 1, 2, 3]) != [0, 1, 2, 3]:
        yield _unsupported("the DLA resizes only by four constant scales")
        return
    if (scales[:2] != 1).any() or (scales % 1).any():
        yield _unsupported("the DLA only enlarges height and width, by whole factors")
    mode, grid = attribute(node, "mode", "nearest"), attribute(node, "coordinate_transformation_mode", "half_pixel")
    nearest = mode == "nearest" and (grid, attribute(node, "nearest_mode", "round_prefer_floor")) in _NEAREST
    if not nearest and not (mode == "linear" and grid in ("half_pixel", "pytorch_half_pixel")):
        yield _unsupported(f"the DLA has no {mode} resize with this {grid} grid")
    if attribute(node, "antialias"):
        yield _unsupported("the DLA has no antialiased resize", "derived")
    yield from _over("scale", [int(scales.max())], dla.max_nearest_scale if nearest else dla.max_linear_scale)


@_checks("Slice", "Split")
def _slice(node: ir.Node, _: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    if any(step != 1 for step in ints_of(input_at(node, 4)) or []):
        yield _unsupported("the DLA slices only with a step of 1")


@_checks("Softmax")
def _softmax(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    shape, axis = sizes_of(operand(node)), attribute(node, "axis", -1) % 4
    if not dla.softmax:
        yield _unsupported("this DLA has no Softmax", "observed")
    if axis == 0:
        yield _unsupported("it runs along the batch")
    if shape[axis] != math.prod(shape[1:]):
        yield from _over("axis", [shape[axis]], 1024)


@_checks("Reshape", "Transpose")
def _shuffle(node: ir.Node, dla: Dla) -> Iterator[Reason]:
    yield from _computed_parameters(node)
    if is_op(node, "Transpose") and attribute(node, "perm", [3])[0] != 0:
        yield _unsupported("it moves the batch axis", "unconfirmed")
    neighbours = (operand(node).producer(), *node.outputs[0].consumers())
    beside_slice = any(is_op(other, "Slice", "Split", "Concat") for other in neighbours)
    if is_op(node, "Reshape") and beside_slice and not dla.shuffle_beside_slice:
        yield _unsupported("this TensorRT release rejects a Reshape connected to a Slice or Concat", "observed")


@_checks("LRN")
def _lrn(node: ir.Node, _: Dla) -> Iterator[Reason]:
    if attribute(node, "size") not in (3, 5, 7, 9):
        yield _unsupported("its window is not 3, 5, 7 or 9")
