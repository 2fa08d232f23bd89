"""Finds the nodes that the target's TensorRT would read wrongly or could not build, on any device.

`passes/legalizing/` rewrites those that have an exact fix. `check` and every run report the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from surgery.dla.target import Target
from surgery.errors import listing
from surgery.graph.constants import FLOATS, HALVES, array_of, ints_of, is_constant, scalar_of
from surgery.graph.nodes import (
    QUANTIZERS,
    attribute,
    connected,
    input_at,
    is_op,
    is_random,
    label,
    operand,
    schema_of,
    walk,
)
from surgery.graph.opsets import HARMLESS, REDUCTIONS, first_opset, has_default
from surgery.graph.shapes import disputed_axes, pool_geometry, rank_of, static_shape

# misread: the engine builds and is wrong. rejected: the build fails. doubtful: it fails unless the user
# supplies a plugin or feeds the engine otherwise, which cannot be known here.
Kind = Literal["misread", "rejected", "doubtful"]


@dataclass(frozen=True)
class Problem:
    kind: Kind
    cause: str  # completes "... because"
    fix: str  # a sentence
    unfixable: bool = False  # no built-in pass rewrites such a node, so a run can report it before the passes


_T = ir.DataType
_TYPES = frozenset(
    {*FLOATS, _T.BOOL, _T.INT8, _T.UINT8, _T.INT32, _T.INT64, _T.FLOAT8E4M3FN, _T.INT4, _T.FLOAT4E2M1, None}
)
_MOST_DIMENSIONS = 8
_NONSTANDARD = ("ImageScaler", "ParametricSoftplus", "ScaledTanh")  # old ops that the parser still imports
_GRIDS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_INT8 = "Convert it with --precision int8, which gives the model scales that TensorRT supports."
_EXPORT = "Export the model without that, or cut the node off with the extract pass."
_PIN_SHAPES = "Pin the shapes with --shape."
_PLAIN_TENSORS = "Pin the shapes with --shape, and read it only at constant places. Otherwise export plain tensors."
_FIXES = {
    "antialias": "Export it with antialias off, or pin its shapes and choose a DLA target, which rewrites it.",
    "reduction": "Export it with other ops, such as a MatMul by a one-hot matrix, or cut it off with the extract pass.",
}

Check = Callable[[ir.Node, Target, Mapping[str, int]], Iterator[Problem]]
_CHECKS: dict[str, list[Check]] = defaultdict(list)


def find_problems(model: ir.Model, target: Target) -> dict[ir.Node, Problem]:
    """Returns each node's problem, in subgraphs too but not in function bodies. Shapes must be inferred first."""
    problems = {}
    for node in walk(model.graph):
        is_call = bool(model.functions) and node.op_identifier() in model.functions
        if problem := _of_a_call(node, target) if is_call else problem_of(node, target, model.opset_imports):
            problems[node] = problem
    return problems


def problem_of(node: ir.Node, target: Target, opsets: Mapping[str, int]) -> Problem | None:
    """Returns the problem that the target's TensorRT has with a node, if any. A "misread" one takes priority."""
    if node.domain != "" or schema_of(node, opsets) is None:
        return _of_a_custom_op(node, target)
    if lacks(node.op_type, target):
        return _of_a_missing_op(node)
    found = [*_of_attributes(node, target, opsets)]
    found += [problem for check in _CHECKS.get(node.op_type, ()) for problem in check(node, target, opsets)]
    found += _of_types(node, target)
    return min(found, key=lambda problem: problem.kind != "misread", default=None)


def lacks(op_type: str, target: Target) -> bool:
    """Whether the target's parser has no importer for this standard op."""
    return op_type in target.parser.lacks or (first_opset(op_type) or 0) > target.parser.newest_ops


def has_unnamed_layers(node: ir.Node, target: Target) -> bool:
    """Whether part of the node's arithmetic is in a TensorRT layer that a constraint by layer name cannot reach."""
    if not is_op(node, *target.parser.unnamed_layers):
        return False
    if is_op(node, "Gemm"):
        return input_at(node, 2) is not None or attribute(node, "alpha", 1.0) != 1
    if is_op(node, "Clip"):
        return not all(value is None or is_constant(value) for value in node.inputs[1:])
    return True


def describe(problems: Mapping[ir.Node, Problem], target: Target) -> list[str]:
    """Returns one message for each cause, which names the op, the nodes and the fix."""
    groups: dict[tuple[str, Problem], list[str]] = defaultdict(list)
    for node, problem in problems.items():
        groups[node.op_type, problem].append(repr(label(node)))
    release, certain = f"TensorRT {target.tensorrt or '10'}", target.parser.is_certain
    verdicts = {
        "misread": f"{release} {'would' if certain else 'may'} build a wrong engine from",
        "rejected": f"{release} {'cannot' if certain else 'is not expected to'} build",
    }
    return [
        f"{verdicts.get(problem.kind, verdicts['rejected'])} the {op_type} node{'s' * (len(names) > 1)} "
        f"{listing(names, 3)}, because {problem.cause}. {problem.fix}"
        for (op_type, problem), names in groups.items()
    ]


def _of_a_call(node: ir.Node, target: Target) -> Problem | None:
    fix = "Convert the model, which inlines its functions."
    if first_opset(node.op_type) is not None and not lacks(node.op_type, target):
        return Problem("misread", f"its parser mistakes this local function for ONNX's own {node.op_type}", fix)
    return None if target.parser.functions else Problem("rejected", "its parser reads no local functions", fix)


def _of_a_custom_op(node: ir.Node, target: Target) -> Problem | None:
    name = node.op_type
    if name in _NONSTANDARD or name.startswith("TRT_") or name.endswith("_TRT"):
        return None  # TensorRT ships with these
    if node.domain.startswith("com.microsoft"):
        fix = "Convert the export itself, and not a copy that ONNX Runtime has optimized, or give TensorRT a plugin."
        return Problem("doubtful", "the op is specific to ONNX Runtime", _INT8 if "Linear" in name else fix)
    if first_opset(name) is not None and not lacks(name, target):
        cause = f"its parser matches ops by name alone, and mistakes it for ONNX's own {name}"
        return Problem("doubtful", cause, "If it is another function, give the op and its plugin another name.")
    if "plugin_version" in node.attributes or "plugin_namespace" in node.attributes:
        return None  # it was written for a plugin
    fix = f"Load a plugin named {name} when you build, or cut the node off with the extract pass."
    return Problem("doubtful", "its parser has no importer for that op", fix)


def _of_a_missing_op(node: ir.Node) -> Problem:
    name = node.op_type
    if "Sequence" in name or name.startswith("Optional"):
        return Problem("doubtful", "it has no sequences or optionals", _PLAIN_TENSORS)
    fix = f"Export the model with other ops, cut the node off with the extract pass, or load a plugin named {name}."
    quantizes = "Linear" in name.replace("LinearAttention", "") or "Integer" in name
    return Problem("doubtful", "its parser has no importer for that op", _INT8 if quantizes else fix)


def _of_attributes(node: ir.Node, target: Target, opsets: Mapping[str, int]) -> Iterator[Problem]:
    for name in node.attributes.data:
        ignored, rejected = (
            f"{node.op_type}.{name}" in each for each in (target.parser.ignores, target.parser.refuses)
        )
        ignored |= not rejected and opsets[""] > target.max_opset and _is_too_new(node, name, target)
        if (ignored or rejected) and not has_default(node, name, opsets):
            cause = f"its parser {'ignores' if ignored else 'rejects'} {name}={attribute(node, name)}"
            yield Problem("misread" if ignored else "rejected", cause, _FIXES.get(name, _EXPORT))


def _is_too_new(node: ir.Node, name: str, target: Target) -> bool:
    """Whether an attribute that changes the result is newer than the target's last opset, so the parser ignores it."""
    known = schema_of(node, {"": target.max_opset})
    return known is not None and name not in (*known.attributes, *HARMLESS) and not is_op(node, *QUANTIZERS)


def _of_types(node: ir.Node, target: Target) -> Iterator[Problem]:
    for value in connected(node):
        dtype = value.dtype
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            yield Problem("doubtful", "it has no sequences or optionals", _PLAIN_TENSORS)
        elif dtype == _T.UINT8 and not is_constant(value) and not is_op(node, *QUANTIZERS):
            is_io = value.is_graph_input() or value.is_graph_output()
            if not is_op(node, "Cast", "Identity") or not is_io:
                cause = "it takes UINT8 only as a graph input or output, with a Cast next to it"
                yield Problem("rejected", cause, "Export the model with a cast to float first, and to UINT8 last.")
        elif (dtype not in _TYPES or (dtype == _T.BFLOAT16 and not target.bf16)) and not is_op(node, "Constant"):
            fix = "Export the model with FP32 or INT32 in its place, and convert the data before you feed it."
            yield Problem("doubtful", f"it has no {dtype} tensors", fix)
        elif (rank_of(value) or 0) > _MOST_DIMENSIONS:
            yield Problem("rejected", f"its tensors have at most {_MOST_DIMENSIONS} dimensions", _EXPORT)


def _checks(*op_types: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        for op_type in op_types:
            _CHECKS[op_type].append(check)
        return check

    return register


@_checks(*REDUCTIONS)
def _reduction(node: ir.Node, target: Target, opsets: Mapping[str, int]) -> Iterator[Problem]:
    axes, old = input_at(node, 1), not target.parser.reads_axes_input
    if is_op(node, "ReduceLogSumExp") and operand(node).dtype in FLOATS:
        yield Problem("misread", "its parser computes the exponentials directly, so they overflow", _EXPORT)
    if axes is not None and not is_constant(axes):
        ignored = old and not is_op(node, "ReduceSum", "ReduceLogSum")
        kind: Kind = "misread" if ignored else "rejected"
        yield Problem(kind, "its axes must be a constant", _PIN_SHAPES)
    elif old and not ints_of(axes) and (axes is not None or attribute(node, "noop_with_empty_axes")):
        yield Problem("misread", "its parser misreads an empty list of axes", _EXPORT)
    elif old and axes is not None and not is_op(node, "ReduceSum", "ReduceLogSum"):
        cause = f"its parser ignores the axes input of opset {opsets['']}, and reduces every axis"
        fix = f"Remove what keeps the model above opset {target.max_opset}, or export it with that opset."
        yield Problem("misread", cause, fix)
    if operand(node).dtype == _T.BOOL:
        yield Problem("rejected", "it does not reduce BOOL tensors", _EXPORT)


@_checks("InstanceNormalization", *QUANTIZERS)
def _half_parameters(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if node.op_type in target.parser.fp32_only and operand(node, 1).dtype in HALVES:
        yield Problem("misread", "its parser reads the FP16 scale as FP32 numbers", "Export that node in FP32.")


@_checks("InstanceNormalization")
def _instance_normalization(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if node.op_type in target.parser.fp32_only:  # it is a plugin there
        if not all(map(is_constant, node.inputs[1:])) or (rank_of(node.inputs[0]) or 0) > 5:
            yield Problem("rejected", "it needs a constant scale and bias, and at most 5 dimensions", _EXPORT)
    if target.parser.rtx_limits and set((static_shape(node.inputs[0]) or (0,) * 3)[2:]) == {1}:
        yield Problem("doubtful", "some releases do not normalize a single element", _EXPORT)


@_checks("GroupNormalization")
def _group_normalization(node: ir.Node, target: Target, opsets: Mapping[str, int]) -> Iterator[Problem]:
    if opsets[""] >= 21 and target.parser.group_scales:
        yield Problem("misread", "its parser expects a scale for each group, as before opset 21", _EXPORT)
    if rank_of(node.inputs[0]) == 2:
        yield Problem("rejected", "its parser needs at least 3 dimensions", _EXPORT)


@_checks("BatchNormalization")
def _batch_normalization(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "training_mode") or any(value.name for value in node.outputs[1:]):
        fix = "Export the model in evaluation mode, or give the running statistics constants of their own."
        yield Problem("doubtful", "it has no normalization by batch statistics", fix)


@_checks("MaxPool", "LayerNormalization", "Attention")
def _further_outputs(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if len(node.outputs) > 1 and is_op(node, "MaxPool"):
        needed = bool(node.outputs[1].uses()) or node.outputs[1].is_graph_output()
        fix = "Export it without return_indices. To find peaks, compare the pool's result with its input."
        yield Problem("rejected", "its MaxPool gives no indices", fix, unfixable=needed)
    elif len(node.outputs) > 1 or (is_op(node, "Attention") and len(node.inputs) > 4):
        yield Problem("rejected", "its parser takes only the plain form, with one output", _EXPORT)


@_checks("TopK", "ArgMax", "ArgMin")
def _top_k(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    parser, k = target.parser, attribute(node, "k", scalar_of(input_at(node, 1)))
    if is_op(node, "TopK") and k is not None and k > parser.max_k:
        fix = f"Export it with a K of at most {parser.max_k}, or cut it off with the extract pass and sort afterwards."
        yield Problem("rejected", f"its K of {int(k)} is over the limit of {parser.max_k}", fix, unfixable=True)
    if is_op(node, "TopK") and k is None and not parser.computed_k:
        yield Problem("rejected", "its K must be a constant", "Pin the shapes with --shape, or export a fixed K.")
    if operand(node).dtype in (_T.INT32, _T.INT64) and not parser.integer_top_k:
        yield Problem("doubtful", "it ranks only floats", "Export it with a cast to float before it.")


@_checks("Resize")
def _resize(node: ir.Node, _target: Target, opsets: Mapping[str, int]) -> Iterator[Problem]:
    if (grid := attribute(node, "coordinate_transformation_mode", "half_pixel")) not in _GRIDS:
        yield Problem("rejected", f"its parser has no {grid} coordinates", "Export it with half_pixel coordinates.")
    scales = array_of(input_at(node, 2 if opsets[""] >= 11 else 1))
    mode = attribute(node, "mode", "nearest")
    if scales is not None and (inner := {"linear": 3, "cubic": 2}.get(mode)) and (scales[:-inner] != 1).any():
        yield Problem("rejected", f"its {mode} resize works only on the last {inner} axes", _EXPORT)


@_checks("Pad")
def _pad(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    axes = input_at(node, 3)
    if attribute(node, "mode") == "wrap" and not target.parser.wraps:
        yield Problem("rejected", "its parser has no mode 'wrap'", _PIN_SHAPES)
    if axes is not None and not (is_constant(axes) and target.parser.reads_axes_input):
        yield Problem("rejected", "its parser does not take these axes", "Export it with pads for every axis.")


@_checks("GridSample")
def _grid_sample(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if (mode := attribute(node, "mode")) in ("linear", "cubic") and not target.parser.reads_linear_grid:
        yield Problem("misread", f"its parser reads the mode '{mode}' as 'nearest'", "Export it with opset 17.")
    if rank_of(node.inputs[0]) not in (4, None):
        yield Problem("doubtful", "it samples only images, of rank 4", _EXPORT)


@_checks("RoiAlign")
def _roi_align(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if "sampling_ratio" not in node.attributes:
        yield Problem("misread", "its parser's default sampling_ratio is 1, and ONNX's is 0", "Set that attribute.")


@_checks("ScatterND")
def _scatter(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "reduction") == "none" and f"{node.op_type}.reduction" in target.parser.refuses:
        yield Problem("rejected", "its parser rejects even reduction=none", "Leave the attribute out.")


@_checks("ScatterElements")
def _scatter_elements(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "reduction") == "mean":
        yield Problem("rejected", "its parser rejects reduction=mean", _FIXES["reduction"])


@_checks("Mod")
def _mod(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if node.outputs[0].dtype in FLOATS and not attribute(node, "fmod"):
        yield Problem("rejected", "it takes floats only with fmod=1", "Export it as x - Floor(x / y) * y.")


@_checks("Einsum")
def _einsum(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if "..." in attribute(node, "equation") and not target.parser.ellipsis:
        yield Problem("rejected", "its Einsum does not support an ellipsis", "Export it with a letter for each axis.")


@_checks("Mean")
def _mean(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if node.outputs[0].dtype in HALVES:
        yield Problem("misread", "its parser stores an FP32 factor in an FP16 constant", "Export it as a sum.")


@_checks("Cast")
def _cast(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    types = {operand(node).dtype, node.outputs[0].dtype}
    unsupported = _T.UINT8 in types and not target.parser.casts_bytes_freely and not types <= {_T.UINT8, *FLOATS}
    if unsupported and not is_constant(operand(node)):
        yield Problem("rejected", "it casts UINT8 only to and from floats", "Export it with a cast to float between.")


@_checks("Dropout")
def _dropout(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if is_random(node):
        yield Problem("doubtful", "it has no training mode", "Export the model in evaluation mode.")


@_checks("LpPool", "LpNormalization")
def _lp_norm(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "p", 2) not in (1, 2):
        yield Problem("rejected", "its p must be 1 or 2", _EXPORT)


@_checks("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
def _window(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if (rank_of(node.inputs[0]) or 0) > 5:
        yield Problem("rejected", "its windows have at most 3 dimensions", _EXPORT)


@_checks("ConvTranspose")
def _deconvolution(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    both = all(max(attribute(node, name, [1])) > 1 for name in ("strides", "dilations"))
    if both and target.parser.rtx_limits:
        cause = "some releases have no deconvolution that is both strided and dilated"
        yield Problem("doubtful", cause, "If yours fails, export it with zeros in its kernel in place of the dilation.")


@_checks("Softmax", "LogSoftmax")
def _softmax(node: ir.Node, target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if rank_of(node.inputs[0]) == 1 and target.parser.rtx_limits:
        yield Problem("doubtful", "some releases need at least 2 dimensions", "Export it with a batch axis.")


@_checks("MaxPool", "AveragePool", "LpPool")
def _pool(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "ceil_mode") and disputed_axes(node):
        cause = "with ceil_mode it counts a last window that starts past the input"
        yield Problem("misread", cause, "Export it with explicit padding in place of ceil_mode.")
    sides = () if attribute(node, "ceil_mode") else pool_geometry(node).values()
    if any(reach > size + before + after for size, before, after, reach, _ in sides):
        cause = "its window is larger than its padded input, and TensorRT gives an empty result for that"
        yield Problem("doubtful", cause, "Export it for a larger input, or with a smaller window.")


@_checks("LRN")
def _lrn(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    if attribute(node, "size") not in range(1, 16, 2):
        yield Problem("rejected", "its window must be odd, and at most 15", _EXPORT)


@_checks("CumSum", "Slice", "Squeeze", "Unsqueeze")
def _computed_axes(node: ir.Node, _target: Target, _: Mapping[str, int]) -> Iterator[Problem]:
    axes = input_at(node, 3 if is_op(node, "Slice") else 1)
    if axes is not None and not is_constant(axes):
        yield Problem("doubtful", "its axes must be known at build time", _PIN_SHAPES)


@_checks(*QUANTIZERS)
def _quantizer(node: ir.Node, target: Target, opsets: Mapping[str, int]) -> Iterator[Problem]:
    scale, zero = operand(node, 1), input_at(node, 2)
    quantized = node.outputs[0] if is_op(node, "QuantizeLinear") else operand(node)
    scales, zeros = array_of(scale), array_of(zero)
    if scale.dtype in HALVES and opsets[""] < 19:
        yield Problem("rejected", "ONNX has FP16 scales only from opset 19 on", "Export it with opset 19, or in FP32.")
    if scales is not None and not (scales.astype(float) > 0).all():
        yield Problem("rejected", "a scale is 0 or negative", _INT8)
    if quantized.dtype == _T.INT32:
        yield Problem("rejected", "it cannot dequantize INT32, and needs float biases", _INT8)
    elif zeros is not None and zeros.astype(float).any():
        yield Problem("rejected", "its zero point must be 0", _INT8)
    elif quantized.dtype == _T.UINT8 and quantized.is_graph_input():
        yield Problem("rejected", "only a Cast may read a UINT8 input", "Export it with a Cast and a Mul instead.")
    elif quantized.dtype == _T.UINT8 and is_constant(quantized):
        yield Problem("rejected", "its quantized weights must be INT8", _INT8)
    elif quantized.dtype == _T.UINT8:
        unparsed = any(each and lacks(each.op_type, target) for each in (quantized.producer(), *quantized.consumers()))
        kind: Kind = "doubtful" if unparsed else "misread"
        yield Problem(kind, "its parser reads UINT8 as INT8, whose maximum is 127", _INT8)
    if static_shape(scale) not in ((), (1,)) and "axis" not in node.attributes:
        yield Problem("misread", "its parser's default axis is 0, and ONNX's is 1", "Set the axis attribute.")
    if zero is None and not target.parser.optional_zero_point:
        yield Problem("rejected", "its parser needs a zero point", "Give the node a zero point input.")
