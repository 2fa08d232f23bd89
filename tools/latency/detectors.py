"""SSD and RetinaNet, up to the raw maps of their heads."""

from __future__ import annotations

import onnx_ir as ir

from .classifiers import basic, grouped_bottleneck, resnet_stages
from .layers import conv, floats, op, relu, size, upsample


def ssd_resnet34(x: ir.Value) -> list[ir.Value]:
    """Each anchor has 4 coordinates and 81 classes, which one convolution for each level predicts together."""
    levels = resnet_stages(x, basic, depths=(3, 4, 6), strides=(1, 2, 1))[-1:]
    for width, stride, pad in ((256, 2, 1), (256, 2, 1), (128, 2, 1), (128, 2, 0), (128, 1, 0)):
        levels.append(relu(conv(relu(conv(levels[-1], width)), 2 * width, 3, stride, pad=pad)))
    return [conv(level, anchors * 85, 3, 3) for level, anchors in zip(levels, (4, 6, 6, 6, 4, 4), strict=True)]


def _relu6(x: ir.Value) -> ir.Value:
    return op("Clip", x, floats(x, 0), floats(x, 6))


def _mobilenet_stage(x: ir.Value, filters: int, depth: int, stride: int = 2) -> ir.Value:
    for block in range(depth):
        x = _relu6(conv(x, size(x), 3, 1 if block else stride, groups=size(x)))
        x = _relu6(conv(x, filters))
    return x


def ssd_mobilenet_v1(x: ir.Value) -> list[ir.Value]:
    """Each anchor has 4 coordinates and 91 classes."""
    x = _mobilenet_stage(_relu6(conv(x, 32, 3, 2)), 64, 1, stride=1)
    for filters, depth in ((128, 2), (256, 2), (512, 6)):
        x = _mobilenet_stage(x, filters, depth)
    levels = [x, _mobilenet_stage(x, 1024, 2)]
    for width in (256, 128, 128, 64):
        levels.append(_relu6(conv(_relu6(conv(levels[-1], width)), 2 * width, 3, 2)))
    return [conv(level, anchors * 95) for level, anchors in zip(levels, (3, 6, 6, 6, 6, 6), strict=True)]


def _pyramid(c3: ir.Value, c4: ir.Value, c5: ir.Value) -> list[ir.Value]:
    merged = [conv(c5, 256)]
    for lateral in (c4, c3):
        merged.insert(0, op("Add", conv(lateral, 256), upsample(merged[0])))
    p3, p4, p5 = (conv(level, 256, 3) for level in merged)
    p6 = conv(p5, 256, 3, 2)
    return [p3, p4, p5, p6, conv(relu(p6), 256, 3, 2)]


def _tower(x: ir.Value, filters: int) -> ir.Value:
    for _ in range(4):
        x = relu(conv(x, 256, 3))
    return conv(x, filters, 3)


def retinanet_resnext50(x: ir.Value) -> list[ir.Value]:
    """Each of 9 anchors has 264 classes and 4 coordinates."""
    levels = _pyramid(*resnet_stages(x, grouped_bottleneck)[1:])
    return [_tower(level, 9 * values) for level in levels for values in (264, 4)]
