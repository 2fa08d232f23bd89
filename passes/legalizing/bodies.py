"""Replaces an op by the function with which ONNX itself defines it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from surgery.graph.constants import FLOATS, is_constant
from surgery.graph.nodes import attribute, is_op, is_used, operand, schema_of
from surgery.graph.rewrite import Builder, MatchFailure, known, need, rule
from surgery.graph.shapes import static_shape
from surgery.passes.legalizing.helpers import cast, ints, type_of
from surgery.runtime.evaluate import evaluate
from surgery.runtime.session import RunError

_SMALL = 64  # elements; shape arithmetic is folded immediately, so that later nodes have known shapes


@rule(
    "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU", "HammingWindow",
    "HannWindow", "Mish", "NegativeLogLikelihoodLoss", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish",
)  # fmt: skip
def written_as_its_function(b: Builder, node: ir.Node) -> list[ir.Value | None]:
    """Replaces the op with the body of its ONNX function."""
    if is_op(node, "Attention"):
        need(not any(map(is_used, node.outputs[3:])), "its scores are used, and runtimes mask those in different ways")
    schema = schema_of(node, b.opsets)
    assert schema is not None
    function = _function(node, schema, b.opsets[""])
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.type)
    given = {each.name: ir.serde.deserialize_attribute(each) for each in defaults} | dict(node.attributes)
    scope = dict(zip(function.input, node.inputs, strict=False))
    for proto in function.node:
        results = _node(b, proto, [scope.get(name) for name in proto.input], _attributes(proto, given))
        scope.update((name, value) for name, value in zip(proto.output, results, strict=True) if name)
    return [scope.get(name) for name in function.output[: len(node.outputs)]]


def _function(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> onnx.FunctionProto:
    by_context = schema.has_context_dependent_function  # type: ignore[attr-defined]
    versions = schema.context_dependent_function_opset_versions if by_context else schema.function_opset_versions  # type: ignore[attr-defined]
    version = known(max((each for each in versions if each <= opset), default=None), "ONNX has no function for it")
    if not by_context:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        )
    except (ValueError, RuntimeError):
        body = b""
    need(body, "ONNX cannot write its function for these inputs")
    return onnx.FunctionProto.FromString(body)


def _attributes(proto: onnx.NodeProto, given: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    """Returns the attributes of a node in the function body, resolving references to the op's own attributes."""
    attributes = {}
    for each in proto.attribute:
        need(not each.HasField("g"), "its function has a subgraph")
        attr = given.get(each.ref_attr_name) if each.ref_attr_name else ir.serde.deserialize_attribute(each)
        if attr is not None:
            attributes[each.name] = ir.Attr(each.name, attr.type, attr.value)
    return attributes


def _node(
    b: Builder, proto: onnx.NodeProto, inputs: Sequence[ir.Value | None], attributes: Mapping[str, ir.Attr]
) -> Sequence[ir.Value | None]:
    if proto.op_type == "Identity":
        return inputs
    outputs = b.several(proto.op_type, len(proto.output), *inputs, **attributes)
    node = b.nodes[-1]
    if node.op_type == "Constant":
        return [b.constant(ir.convenience.get_const_tensor(outputs[0]))]
    if node.op_type in ("Shape", "Size") and (shape := static_shape(inputs[0])) is not None:
        sizes = ints(*shape)[attribute(node, "start", 0) : attribute(node, "end")]
        return [b.constant(sizes if node.op_type == "Shape" else sizes.prod())]
    if node.op_type == "CastLike":
        outputs = [cast(b, operand(node), type_of(operand(node, 1)))]
        if outputs[0] is inputs[0]:
            return outputs
        node = b.nodes[-1]
    small = all((shape := static_shape(value)) is not None and math.prod(shape) <= _SMALL for value in outputs)
    inputs_known = (v in b.constants or (is_constant(v) and v.dtype not in FLOATS) for v in node.inputs if v)
    if small and all(inputs_known):
        try:
            return [None if tensor is None else b.constant(tensor) for tensor in evaluate(node, b.opsets)]
        except RunError:
            raise MatchFailure("ONNX Runtime cannot compute a part of its function") from None
    return outputs
