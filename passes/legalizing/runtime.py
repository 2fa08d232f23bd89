"""Decomposes the fused ops that ONNX Runtime's optimizers write into standard ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from surgery.graph.nodes import attribute, input_at, is_used, operand, schema_of
from surgery.graph.rewrite import Builder, known, need, rule
from surgery.passes.legalizing.attributes import without
from surgery.passes.legalizing.helpers import cast, gelu, ints, known_rank, number, size_of, sliced, times, type_of
from surgery.passes.legalizing.norms import scaled_and_shifted, spelled_out_a_layer_normalization, standardized

DOMAIN = "com.microsoft"
_DOMAINS = (DOMAIN,)
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _plus(b: Builder, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return x if bias is None else b.Add(x, bias)


def _activated(b: Builder, x: ir.Value, name: str | None, parameters: Sequence[float]) -> ir.Value:
    if name is None:
        return x
    if name == "Clip":
        return b.Clip(x, *(number(b, bound, x) for bound in parameters))
    return b.node(name, x, **dict(zip(_PARAMETERS.get(name, ()), parameters, strict=False)))


@rule("FusedConv", domains=_DOMAINS)
def unfused_a_conv(b: Builder, node: ir.Node) -> ir.Value:
    """FusedConv(x, W, B, Z) -> activation(Conv(x, W, B) + Z)."""
    y = _plus(b, b.Conv(*node.inputs[:3], **without(node, "activation", "activation_params")), input_at(node, 3))
    return _activated(b, y, attribute(node, "activation"), attribute(node, "activation_params", ()))


@rule("FusedGemm", domains=_DOMAINS)
def unfused_a_gemm(b: Builder, node: ir.Node) -> ir.Value:
    """FusedGemm(a, b, c) -> activation(Gemm(a, b, c))."""
    own = [name for name in node.attributes if name.startswith("activation")]
    y = b.Gemm(*node.inputs, **without(node, *own))
    parameters = {name.removeprefix("activation_"): attribute(node, name) for name in own if name != "activation"}
    name = attribute(node, "activation")
    return y if name is None else b.node(name, y, **parameters)


@rule("FusedMatMul", "TransposeMatMul", domains=_DOMAINS)
def unfused_a_product(b: Builder, node: ir.Node) -> ir.Value:
    """FusedMatMul(a, b) -> MatMul of their transposes, times alpha."""
    factors = []
    for index, side in enumerate("AB"):
        x = operand(node, index)
        order = straight = list(range(known_rank(x)))
        if attribute(node, f"transBatch{side}"):  # the first axis holds the rows
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}"):
            order = [*order[:-2], *reversed(order[-2:])]
        factors.append(x if order == straight else b.Transpose(x, perm=order))
    return times(b, b.MatMul(*factors), attribute(node, "alpha", 1.0))


@rule("Gelu", "BiasGelu", "FastGelu", "QuickGelu", domains=_DOMAINS)
def unfused_a_gelu(b: Builder, node: ir.Node) -> ir.Value:
    """Gelu(x + bias) by Erf, by Tanh for FastGelu, and by Sigmoid for QuickGelu."""
    x = _plus(b, operand(node), input_at(node, 1))
    if node.op_type == "QuickGelu":
        return b.Mul(x, b.Sigmoid(times(b, x, attribute(node, "alpha", 1.702))))
    return gelu(b, x, by_tanh=node.op_type == "FastGelu")


def _layer_normalization(b: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float) -> ir.Value:
    if b.opsets[""] >= 17:
        return b.LayerNormalization(x, scale, bias, epsilon=epsilon)
    return scaled_and_shifted(b, standardized(b, x, [-1], epsilon)[0], scale, bias)


@rule("LayerNormalization", "SimplifiedLayerNormalization")
def unfused_a_normalization(b: Builder, node: ir.Node) -> Sequence[ir.Value | None] | ir.Value | None:
    """Decomposes these two where they have no schema: ONNX Runtime writes them in the standard domain in any opset."""
    return None if schema_of(node, b.opsets) else spelled_out_a_layer_normalization.apply(b, node)


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domains=_DOMAINS)
def unfused_a_skip_connection(b: Builder, node: ir.Node) -> list[ir.Value | None]:
    """SkipLayerNormalization(x, skip, s, b, bias) -> LayerNormalization(x + skip + bias, s, b)."""
    need(not any(map(is_used, node.outputs[1:3])), "its statistics are used")
    centred, epsilon = node.op_type == "SkipLayerNormalization", attribute(node, "epsilon", 1e-12)
    total = _plus(b, b.Add(*node.inputs[:2]), input_at(node, 4 if centred else 3))
    if centred:
        y = _layer_normalization(b, total, operand(node, 2), input_at(node, 3), epsilon)
    else:
        y = scaled_and_shifted(b, standardized(b, total, [-1], epsilon, centred=False)[0], operand(node, 2), None)
    return [y, None, None, total]


@rule("EmbedLayerNormalization", domains=_DOMAINS)
def unfused_embeddings(b: Builder, node: ir.Node) -> list[ir.Value | None]:
    """Sums and normalizes the word, position and segment embeddings. The second output counts the mask's ones."""
    words, mask, positions = operand(node), input_at(node, 7), input_at(node, 8)
    need(mask is not None or not any(map(is_used, node.outputs[1:2])), "it has no mask to count")
    if positions is None:
        placed = b.Slice(operand(node, 3), ints(0), sliced(b, b.Shape(words), 0, 1), ints(0), ints(1))
    else:
        placed = b.Gather(operand(node, 3), positions)
    total = b.Add(b.Gather(operand(node, 2), words), placed)
    if (segments := input_at(node, 1)) is not None:
        total = b.Add(total, b.Gather(operand(node, 4), segments))
    y = _layer_normalization(b, total, operand(node, 5), operand(node, 6), attribute(node, "epsilon", 1e-12))
    return [y, None if mask is None else b.ReduceSum(mask, ints(1), keepdims=0), total]


@rule("Attention", "MultiHeadAttention", domains=_DOMAINS)
def unfused_attention(b: Builder, node: ir.Node) -> ir.Value:
    """Builds Softmax(Q K' * scale + bias + mask) V for each head. Excludes past state, rotation and causal masks."""
    need(not any(map(is_used, node.outputs[1:])), "its keys and values are kept for later")
    need(not attribute(node, "unidirectional") and not attribute(node, "do_rotary"), "it is causal or rotary")
    x, heads, packed = operand(node), attribute(node, "num_heads"), node.op_type == "Attention"
    need(not any(node.inputs[6:]) and not (packed and input_at(node, 4)), "it reads earlier keys and values")
    mask, bias = input_at(node, 3 if packed else 4), input_at(node, 5)
    if packed:
        joined = _plus(b, b.MatMul(x, operand(node, 1)), input_at(node, 2))
        widths = attribute(node, "qkv_hidden_sizes") or [_width(operand(node, 1)) // 3] * 3
        qkv = _thirds(b, joined, 2, widths)
    else:
        qkv = [known(input_at(node, index), "its queries, keys and values are packed") for index in range(3)]
        need(all(known_rank(each) == 3 for each in qkv), "its keys and values are already split into heads")
        widths = list(map(_width, qkv))
        if (shifts := input_at(node, 3)) is not None:
            qkv = list(map(b.Add, qkv, _thirds(b, shifts, 0, widths)))
    q, k, v = (
        b.Transpose(b.Reshape(side, ints(0, 0, heads, width // heads)), perm=order)
        for side, width, order in zip(qkv, widths, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scale = attribute(node, "scale") or 1 / math.sqrt(widths[0] // heads)
    scores = _plus(b, b.MatMul(times(b, q, scale), k), bias)
    if mask is not None:
        hidden = cast(b, b.Not(_visible(b, mask, qkv[1])), type_of(scores))
        scores = b.Add(scores, times(b, hidden, attribute(node, "mask_filter_value", -10000.0)))
    y = b.Transpose(b.MatMul(b.Softmax(scores, axis=3), v), perm=[0, 2, 1, 3])
    return b.Reshape(y, ints(0, 0, widths[2]))


def _thirds(b: Builder, x: ir.Value, axis: int, widths: Sequence[int]) -> list[ir.Value]:
    return [sliced(b, x, axis, sum(widths[:index]), sum(widths[: index + 1])) for index in range(3)]


def _width(value: ir.Value) -> int:
    return known(size_of(value, -1), "its width is not static")


def _visible(b: Builder, mask: ir.Value, keys: ir.Value) -> ir.Value:
    """Builds the N x 1 x 1 x keys mask of attended keys. `mask` holds a flag for each key, or a count of keys."""
    if known_rank(mask) == 2:
        return b.Greater(b.Reshape(mask, ints(0, 1, 1, -1)), number(b, 0, mask))
    batch = size_of(keys, 0)
    one_each = known_rank(mask) == 1 and (size_of(mask, 0) == batch or mask.producer() is not None)
    need(one_each and size_of(mask, 0) in (batch, None), "its mask has an unusual form")
    count = cast(b, b.Gather(b.Shape(keys), number(b, 1, b.Shape(keys))), type_of(mask))
    return b.Less(b.Range(number(b, 0, mask), count, number(b, 1, mask)), b.Reshape(mask, ints(-1, 1, 1, 1)))


RULES = [
    unfused_a_conv,
    unfused_a_gemm,
    unfused_a_product,
    unfused_a_gelu,
    unfused_a_normalization,
    unfused_a_skip_connection,
    unfused_embeddings,
    unfused_attention,
]
