"""The networks that the rows of measurements.yaml name. They have the measured shapes, and meaningless weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from . import classifiers, detectors, yolo
from .detr import detr
from .layers import Body, build, conv, dense, op, relu

Network = Callable[[], ir.Model]


def _on(body: Body, *shape: int) -> Network:
    return partial(build, body, shape)


def _stack(x: ir.Value, filters: int, depth: int) -> ir.Value:
    for _ in range(depth):
        x = relu(conv(x, filters, 3))
    return x


def _stack_with_shortcut(x: ir.Value) -> ir.Value:
    first = _stack(x, 64, 1)
    return op("Add", _stack(first, 64, 7), first)


def _conv_relu(channels: int, side: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> Network:
    return _on(lambda x: relu(conv(x, filters, kernel, stride, groups=groups)), 1, channels, side, side)


def _depthwise_relu(channels: int, side: int, kernel: int, stride: int = 1) -> Network:
    return _conv_relu(channels, side, channels, kernel, stride, groups=channels)


def _dense_relu(inputs: int, width: int) -> Network:
    return _on(lambda x: relu(dense(x, width)), 1, inputs)


NETWORKS: dict[str, Network] = {
    "resnet18": _on(classifiers.resnet18, 1, 3, 224, 224),
    "resnet34_backbone": _on(classifiers.resnet34_backbone, 1, 3, 768, 1280),
    "resnet50": _on(classifiers.resnet50, 1, 3, 224, 224),
    "resnet50_conv_head_b2": _on(classifiers.resnet50_conv_head, 2, 3, 224, 224),
    "cifar_cnn_b32": _on(classifiers.cifar_cnn, 32, 3, 32, 32),
    "ssd_resnet34": _on(detectors.ssd_resnet34, 1, 3, 1200, 1200),
    "ssd_mobilenet_v1_b2": _on(detectors.ssd_mobilenet_v1, 2, 3, 300, 300),
    "retinanet_resnext50": _on(detectors.retinanet_resnext50, 1, 3, 800, 800),
    "yolov5s_672": _on(yolo.yolov5s, 1, 3, 672, 672),
    "yolov5s_672_b4": _on(yolo.yolov5s, 4, 3, 672, 672),
    "yolo11n": _on(yolo.yolo11n, 1, 3, 640, 640),
    "yolo11n_dla": _on(yolo.yolo11n_dla, 1, 3, 640, 640),
    "detr_800x1066": _on(detr, 1, 3, 800, 1066),
    # The micro-benchmarks.
    "conv256_x8": _on(lambda x: _stack(relu(conv(x, 256, 3, 8)), 256, 8), 1, 3, 640, 640),
    **{f"conv64_x{depth}": _on(partial(_stack, filters=64, depth=depth), 1, 64, 56, 56) for depth in (2, 8, 32)},
    "conv64_x8_add": _on(_stack_with_shortcut, 1, 64, 56, 56),
    **{
        f"conv_{channels}_{filters}": _on(partial(conv, filters=filters), 1, channels, 1, 1)
        for channels, filters in ((5120, 8192), (5120, 6400), (6400, 5120))
    },
    **{
        f"softmax_{height}x{width}": _on(partial(op, "Softmax"), 1, 64, height, width)
        for height, width in ((1, 128), (128, 128), (512, 512))
    },
    "conv_3_64_k3s1": _conv_relu(3, 224, 64, kernel=3),
    "conv_64_64_k3s1": _conv_relu(64, 56, 64, kernel=3),
    "conv_64_128_k3s2": _conv_relu(64, 56, 128, kernel=3, stride=2),
    "conv_128_256_k3s2": _conv_relu(128, 28, 256, kernel=3, stride=2),
    "conv_256_512_k3s2": _conv_relu(256, 14, 512, kernel=3, stride=2),
    "conv_64_256_k1s1": _conv_relu(64, 56, 256, kernel=1),
    "conv_256_64_k1s1": _conv_relu(256, 56, 64, kernel=1),
    "conv_512_2048_k1s1": _conv_relu(512, 7, 2048, kernel=1),
    "conv_32_64_k5s1": _conv_relu(32, 112, 64, kernel=5),
    "depthwise_32_k3s1": _depthwise_relu(32, 112, kernel=3),
    "depthwise_64_k3s2": _depthwise_relu(64, 56, kernel=3, stride=2),
    "depthwise_128_k3s1": _depthwise_relu(128, 28, kernel=3),
    "depthwise_256_k5s1": _depthwise_relu(256, 14, kernel=5),
    "depthwise_512_k3s1": _depthwise_relu(512, 7, kernel=3),
    **{
        f"fc_{inputs}_{width}": _dense_relu(inputs, width)
        for inputs, width in ((512, 512), (512, 1000), (1024, 1024), (2048, 1000), (2048, 2048))
    },
}
