"""YOLOv5s and YOLO11n for 80 classes. A few nodes have the names of the export, for the rows that refer to them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from .layers import concat, conv, floats, integers, op, pool, reshape, size, split, transpose, upsample, weight

Block = Callable[[ir.Value], ir.Value]


def _conv_silu(
    x: ir.Value, filters: int, kernel: int = 1, stride: int = 1, groups: int = 1, scope: str = ""
) -> ir.Value:
    x = conv(x, filters, kernel, stride, groups=groups, scope=scope)
    return op("Mul", x, op("Sigmoid", x, scope=scope), scope=scope)


def _down(x: ir.Value, filters: int) -> ir.Value:
    return _conv_silu(x, filters, 3, 2)


def _bottleneck(x: ir.Value, kernel: int, squeeze: int = 1, shortcut: bool = True) -> ir.Value:
    y = _conv_silu(_conv_silu(x, size(x) // squeeze, kernel), size(x), 3)
    return op("Add", x, y) if shortcut else y


def _c3(x: ir.Value, filters: int, depth: int = 1, kernel: int = 1, shortcut: bool = True, last: str = "") -> ir.Value:
    y, bypass = _conv_silu(x, filters // 2), _conv_silu(x, filters // 2)
    for _ in range(depth):
        y = _bottleneck(y, kernel, shortcut=shortcut)
    return _conv_silu(concat(y, bypass), filters, scope=last)


def _sppf(x: ir.Value) -> ir.Value:
    maps = [_conv_silu(x, size(x) // 2)]
    for _ in range(3):
        maps.append(pool("MaxPool", maps[-1], 5))
    return _conv_silu(concat(*maps), size(x))


def yolov5s(x: ir.Value) -> list[ir.Value]:
    """Ends in the raw map of 3 anchors for each level."""
    c2 = _c3(_down(_conv_silu(x, 32, 6, 2), 64), 64)
    c3 = _c3(_down(c2, 128), 128, depth=2)
    c4 = _c3(_down(c3, 256), 256, depth=3)
    top = _conv_silu(_sppf(_c3(_down(c4, 512), 512)), 256)
    fuse = partial(_c3, shortcut=False)
    middle = _conv_silu(fuse(concat(upsample(top), c4), 256), 128)
    p3 = fuse(concat(upsample(middle), c3), 128)
    p4 = fuse(concat(_down(p3, 128), middle), 256)
    p5 = fuse(concat(_down(p4, 256), top), 512, last="/model.23/cv3")
    return [conv(level, 3 * 85, scope=f"/model.24/m.{index}") for index, level in enumerate((p3, p4, p5))]


def _c3k2(x: ir.Value, filters: int, half: int, deep: bool = False) -> ir.Value:
    bypass, y = split(_conv_silu(x, 2 * half), half, half)
    inner = _c3(y, half, depth=2, kernel=3) if deep else _bottleneck(y, 3, squeeze=2)
    return _conv_silu(concat(bypass, y, inner), filters)


def _self_attention(x: ir.Value) -> ir.Value:
    shape = [size(x, axis) for axis in range(4)]
    query, key, value = split(reshape(conv(x, 256), 1, 2, 128, shape[2] * shape[3]), 32, 32, 64, axis=2)
    scores = op("MatMul", transpose(op("Mul", query, floats(x, 32**-0.5)), 0, 1, 3, 2), key)
    mixed = op("MatMul", value, transpose(op("Softmax", scores, axis=-1), 0, 1, 3, 2))
    return op("Add", reshape(mixed, *shape), conv(reshape(value, *shape), 128, 3, groups=128))


def _channel_attention(x: ir.Value) -> ir.Value:
    mixed = conv(op("Softmax", conv(x, 32), axis=1), 128, bias=False)
    return op("Add", mixed, conv(conv(x, 128), 128, 3, groups=128))


def _c2psa(x: ir.Value, attention: Block) -> ir.Value:
    bypass, y = split(_conv_silu(x, 256), 128, 128)
    y = op("Add", y, conv(attention(y), 128))
    y = op("Add", y, conv(_conv_silu(y, 256), 128))
    return _conv_silu(concat(bypass, y), 256)


def _box_and_class_maps(x: ir.Value) -> tuple[ir.Value, ir.Value]:
    boxes = conv(_conv_silu(_conv_silu(x, 64, 3), 64, 3), 64)
    for _ in range(2):
        x = _conv_silu(_conv_silu(x, size(x), 3, groups=size(x)), 80)
    return boxes, conv(x, 80)


def _yolo11n_maps(x: ir.Value, attention: Block) -> list[tuple[ir.Value, ir.Value]]:
    c2 = _c3k2(_down(_down(x, 16), 32), 64, 16)
    c3 = _c3k2(_down(c2, 64), 128, 32)
    c4 = _c3k2(_down(c3, 128), 128, 64, deep=True)
    top = _c2psa(_sppf(_c3k2(_down(c4, 256), 256, 128, deep=True)), attention)
    middle = _c3k2(concat(upsample(top), c4), 128, 64)
    p3 = _c3k2(concat(upsample(middle), c3), 64, 32)
    p4 = _c3k2(concat(_down(p3, 64), middle), 128, 64)
    p5 = _c3k2(concat(_down(p4, 128), top), 256, 128, deep=True)
    return [_box_and_class_maps(level) for level in (p3, p4, p5)]


def _decode_boxes(bins: ir.Value) -> ir.Value:
    """Turns 16 bins for each side of a box into its centre and size, in pixels."""
    cells = size(bins, 2)
    shares = op("Softmax", transpose(reshape(bins, 1, 4, 16, cells), 0, 2, 1, 3), axis=1)
    sides = reshape(conv(shares, 1, bias=False), 1, 4, cells)
    before, after = (op("Slice", sides, *(integers(bins, n) for n in (start, start + 2, 1))) for start in (0, 2))
    grid = weight(bins, 1, 2, cells)
    low, high = op("Sub", grid, before), op("Add", grid, after)
    centre = op("Div", op("Add", low, high), floats(bins, 2))
    return op("Mul", concat(centre, op("Sub", high, low)), weight(bins, 1, cells))


def yolo11n(x: ir.Value) -> ir.Value:
    bins, classes = (
        concat(*(reshape(level, 1, size(level), -1) for level in maps), axis=-1)
        for maps in zip(*_yolo11n_maps(x, _self_attention), strict=True)
    )
    return concat(_decode_boxes(bins), op("Sigmoid", classes))


def yolo11n_dla(x: ir.Value) -> list[ir.Value]:
    """The variant that runs on the DLA alone: it has a Softmax over channels for attention, and no decoding."""
    return [concat(*maps) for maps in _yolo11n_maps(x, _channel_attention)]
