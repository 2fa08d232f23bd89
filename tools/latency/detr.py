"""DETR with a ResNet-50 at batch 1, in the form that export and simplification leave it in."""

from __future__ import annotations

import onnx_ir as ir

from .classifiers import bottleneck, resnet_stages
from .layers import conv, dense, floats, op, relu, reshape, size, transpose, weight

WIDTH, HEADS, LAYERS, QUERIES = 256, 8, 6, 100


def _rows(tokens: ir.Value) -> ir.Value:
    return reshape(tokens, -1, size(tokens, 2))


def _linear(tokens: ir.Value, width: int) -> ir.Value:
    return reshape(dense(_rows(tokens), width), 1, -1, width)


def _heads(rows: ir.Value, *order: int) -> ir.Value:
    return transpose(reshape(dense(rows, WIDTH), 1, -1, HEADS, WIDTH // HEADS), *order)


def _scaled(x: ir.Value) -> ir.Value:
    return op("Mul", x, floats(x, (WIDTH // HEADS) ** -0.25))


def _query(rows: ir.Value) -> ir.Value:
    return _scaled(_heads(rows, 0, 2, 1, 3))


def _norm(x: ir.Value) -> ir.Value:
    return op("LayerNormalization", x, weight(x, WIDTH), weight(x, WIDTH), axis=-1)


def _attend(x: ir.Value, query: ir.Value, keys: ir.Value, values: ir.Value, masked: bool) -> ir.Value:
    """Where attention can have a mask, the export replaces the NaNs that a fully masked row would give."""
    shares = op("Softmax", op("MatMul", query, _scaled(_heads(keys, 0, 2, 3, 1))), axis=-1)
    if masked:
        shares = op("Where", op("IsNaN", shares), floats(x, [0]), shares)
    mixed = transpose(op("MatMul", shares, _heads(values, 0, 2, 1, 3)), 0, 2, 1, 3)
    return _norm(op("Add", x, reshape(dense(reshape(mixed, -1, WIDTH), WIDTH), 1, -1, WIDTH)))


def _attend_to_self(x: ir.Value, positions: ir.Value, masked: bool) -> ir.Value:
    placed = _rows(op("Add", x, positions))
    return _attend(x, _query(placed), placed, _rows(x), masked)


def _feed_forward(x: ir.Value) -> ir.Value:
    return _norm(op("Add", x, _linear(relu(_linear(x, 2048)), WIDTH)))


def _decoder(keys: ir.Value, values: ir.Value) -> ir.Value:
    # The first layer's self-attention and its query do not depend on the image, so they are constants.
    x, query = weight(keys, 1, QUERIES, WIDTH), weight(keys, 1, HEADS, QUERIES, WIDTH // HEADS)
    positions = weight(keys, 1, QUERIES, WIDTH)
    for layer in range(LAYERS):
        if layer:
            x = _attend_to_self(x, positions, masked=False)
            query = _query(_rows(op("Add", x, positions)))
        x = _feed_forward(_attend(x, query, keys, values, masked=True))
    return _norm(x)


def _predict(x: ir.Value, width: int) -> ir.Value:
    return op("Add", weight(x, width), op("MatMul", x, weight(x, WIDTH, width)))


def detr(image: ir.Value) -> list[ir.Value]:
    x = transpose(reshape(conv(resnet_stages(image, bottleneck)[-1], WIDTH), 1, WIDTH, -1), 0, 2, 1)
    positions = weight(x, 1, size(x), WIDTH)
    for _ in range(LAYERS):
        x = _feed_forward(_attend_to_self(x, positions, masked=True))
    x = _decoder(_rows(op("Add", x, positions)), _rows(x))
    return [_predict(x, 92), op("Sigmoid", _predict(relu(_predict(relu(_predict(x, WIDTH)), WIDTH)), 4))]
