"""Lowers a ConvTranspose that has padding, groups or dilation."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import attribute
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, windows_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, joined, need_small_matrix
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.convolution import Convolution, convolved, part_of, spans
from surgery.passes.lowering.shuffles import depth_to_space

_MAX_GROUPS = 4  # for one layer per group. The DLA works on 16 channels at a time, so more would leave most idle


@lowering("ConvTranspose")
def deconvolution_within_limits(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Padding becomes a Slice after it, and dilation and output padding become zeros in its kernel. Groups and large
    kernels become a Conv for each phase of the stride, one layer for each group, or one dense layer.
    """
    layer = Convolution.of(node)
    need_unambiguous_padding(node)
    return deconvolved(b, layer)


def need_unambiguous_padding(node: ir.Node) -> None:
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME") or "output_shape" in node.attributes:
        windows = windows_of(node)
        extras = attribute(node, "output_padding", [0] * len(windows))
        unambiguous = all(each.after + extra >= 0 for each, extra in zip(windows, extras, strict=True))
        need(unambiguous, "runtimes disagree on its padding")


def deconvolved(b: LoweringBuilder, layer: Convolution) -> ir.Value:
    """Builds the ConvTranspose from nodes that the DLA supports."""
    if all(each.stride == 1 for each in layer.windows):
        return b.cheapest(functools.partial(_flipped, b, layer), functools.partial(_dense, b, layer))
    return b.cheapest(*(functools.partial(candidate, b, layer) for candidate in (_dense, _by_groups, _by_phases)))


def _dilated_weights(b: LoweringBuilder, layer: Convolution, kernel: list[int]) -> ir.Value:
    """Returns the weights with their dilation filled in with zeros, and zero-padded to this kernel size."""
    shape = (*sizes_of(layer.weight)[:2], *kernel)
    if shape == sizes_of(layer.weight):
        return layer.weight
    b.need_safe_zeros()
    rows, columns = (slice(0, each.reach, each.dilation) for each in layer.windows)

    def dilated(array: Array) -> Array:
        result = np.zeros(shape, array.dtype)
        result[:, :, rows, columns] = array
        return result

    return b.derived(layer.weight, dilated, shape, ".spread")


def _kernel(layer: Convolution) -> list[int]:
    return [each.reach + max(-each.after, 0) for each in layer.windows]


def _cut(b: LoweringBuilder, layer: Convolution, full: ir.Value) -> ir.Value:
    ends = {axis: (sizes_of(layer.x)[axis] - 1) * layer.window(axis).stride for axis in (HEIGHT, WIDTH)}
    windows = {axis: layer.window(axis) for axis in ends}
    return b.cropped(full, {axis: (w.before, ends[axis] + w.reach - w.after) for axis, w in windows.items()})


def _plain(b: LoweringBuilder, layer: Convolution) -> ir.Value:
    kernel, strides = _kernel(layer), [each.stride for each in layer.windows]
    return b.ConvTranspose(
        layer.x, _dilated_weights(b, layer, kernel), layer.bias, kernel_shape=kernel, strides=strides
    )


def _dense(b: LoweringBuilder, layer: Convolution) -> ir.Value:
    if (groups := layer.groups) > 1:
        b.need_safe_zeros()
        channels, filters, *kernel = sizes_of(layer.weight)
        need_small_matrix(channels * kernel[0], filters * groups * kernel[1])
        own = np.equal.outer(np.arange(channels) // (channels // groups), np.arange(filters * groups) // filters)
        shape = (*own.shape, *kernel)
        weight = b.derived(
            layer.weight, lambda w: np.tile(w, (1, groups, 1, 1)) * own[..., None, None], shape, ".dense"
        )
        layer = replace(layer, weight=weight, groups=1)
    return _cut(b, layer, _plain(b, layer))


def _by_groups(b: LoweringBuilder, layer: Convolution) -> ir.Value | None:
    if not 1 < layer.groups <= _MAX_GROUPS:
        return None
    channels, filters = sizes_of(layer.weight)[:2]
    sizes, results = [channels // layer.groups] * layer.groups, []
    for x, inputs, outputs in zip(
        b.split(layer.x, CHANNELS, sizes), spans(sizes), spans([filters] * layer.groups), strict=True
    ):
        bias = None if layer.bias is None else part_of(b, layer.bias, 0, outputs)
        results.append(_plain(b, Convolution(x, part_of(b, layer.weight, 0, inputs), bias, layer.windows)))
    return _cut(b, layer, joined(b, results, CHANNELS))


def _as_conv_weights(b: LoweringBuilder, weight: ir.Value, groups: int, strides: list[int]) -> ir.Value:
    """Flips the kernel and turns each group's [in, out, rows * s, cols * t] into [out * s * t, in, rows, cols]."""
    channels, filters, height, width = sizes_of(weight)
    rows, columns = height // strides[0], width // strides[1]

    def rearrange(array: Array) -> Array:
        phased = array.reshape(groups, channels // groups, filters, rows, strides[0], columns, strides[1])
        return phased.transpose(0, 2, 4, 6, 1, 3, 5)[..., ::-1, ::-1]

    shape = (groups * filters * strides[0] * strides[1], channels // groups, rows, columns)
    return b.derived(weight, rearrange, shape, ".conv")


def _flipped(b: LoweringBuilder, layer: Convolution) -> ir.Value:
    """Builds a ConvTranspose of stride 1 as a Conv with the flipped kernel."""
    windows = tuple(replace(w, before=w.reach - 1 - w.before, after=w.reach - 1 - w.after) for w in layer.windows)
    return convolved(b, replace(layer, weight=_as_conv_weights(b, layer.weight, layer.groups, [1, 1]), windows=windows))


def _by_phases(b: LoweringBuilder, layer: Convolution) -> ir.Value:
    strides = [each.stride for each in layer.windows]
    taps = [-(-size // stride) for size, stride in zip(_kernel(layer), strides, strict=True)]
    dilated = _dilated_weights(b, layer, [count * stride for count, stride in zip(taps, strides, strict=True)])
    weight = _as_conv_weights(b, dilated, layer.groups, strides)
    phases, bias = strides[0] * strides[1], layer.bias
    bias = None if bias is None else b.derived(bias, lambda array: array.repeat(phases), sizes_of(weight)[:1], ".conv")
    windows = tuple(Window(count, 1, count - 1, count - 1) for count in taps)
    y = convolved(b, Convolution(layer.x, weight, bias, windows, layer.groups))
    return _cut(b, layer, depth_to_space(b, y, strides))
