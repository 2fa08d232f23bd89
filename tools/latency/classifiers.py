"""ResNet, ResNeXt and a small CNN for CIFAR-10, with each BatchNorm folded into its convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from .layers import conv, dense, op, pool, relu, size

Branch = Callable[[ir.Value, int, int], ir.Value]  # takes the input, the stage's width and the stride


def basic(x: ir.Value, width: int, stride: int) -> ir.Value:
    return conv(relu(conv(x, width, 3, stride)), width, 3)


def bottleneck(x: ir.Value, width: int, stride: int) -> ir.Value:
    return conv(relu(conv(relu(conv(x, width)), width, 3, stride)), 4 * width)


def grouped_bottleneck(x: ir.Value, width: int, stride: int) -> ir.Value:
    """The branch of ResNeXt 32x4d."""
    return conv(relu(conv(relu(conv(x, 2 * width)), 2 * width, 3, stride, groups=32)), 4 * width)


def resnet_stages(
    x: ir.Value, branch: Branch, depths: Sequence[int] = (3, 4, 6, 3), strides: Sequence[int] = (1, 2, 2, 2)
) -> list[ir.Value]:
    """Returns the output of each stage."""
    x, stages = pool("MaxPool", relu(conv(x, 64, 7, 2)), 3, 2), []
    for stage, (depth, first_stride) in enumerate(zip(depths, strides, strict=True)):
        for block in range(depth):
            stride = 1 if block else first_stride
            y = branch(x, 64 << stage, stride)
            shortcut = x if x.shape == y.shape else conv(x, size(y), 1, stride)
            x = relu(op("Add", y, shortcut, scope=f"/layer{stage + 1}/layer{stage + 1}.{block}"))
        stages.append(x)
    return stages


def _classify(x: ir.Value, classes: int) -> ir.Value:
    return dense(op("Flatten", op("GlobalAveragePool", x)), classes, scope="/fc")


def resnet18(x: ir.Value) -> ir.Value:
    return _classify(resnet_stages(x, basic, (2, 2, 2, 2))[-1], 1000)


def resnet34_backbone(x: ir.Value) -> list[ir.Value]:
    return resnet_stages(x, basic)[1:]


def resnet50(x: ir.Value) -> ir.Value:
    return _classify(resnet_stages(x, bottleneck)[-1], 1000)


def resnet50_conv_head(x: ir.Value) -> ir.Value:
    return conv(pool("AveragePool", resnet_stages(x, bottleneck)[-1], 7, pad=0), 1001)


def cifar_cnn(x: ir.Value) -> ir.Value:
    for filters in (64, 128, 256, 512):
        x = relu(conv(x, filters, 3, 2))
    return _classify(x, 10)
