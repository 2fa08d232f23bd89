"""The sliding window of a convolution or a pool, along one axis, with `auto_pad` worked out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.shapes import sizes_of


@dataclass(frozen=True)
class Window:
    kernel: int = 1
    stride: int = 1
    before: int = 0  # padding; negative where input is left unread
    after: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, size: int) -> int:
        return (size + self.before + self.after - self.reach) // self.stride + 1

    def overhang(self, size: int, outputs: int) -> int:
        """Returns how far the last of `outputs` windows extends past the end of the input."""
        return (outputs - 1) * self.stride + self.reach - self.before - size


def windows_of(node: ir.Node) -> list[Window]:
    """Returns one window for each spatial axis. Shapes must be static. A ConvTranspose's padding crops its output."""
    sizes, results = sizes_of(operand(node))[2:], sizes_of(node.outputs[0])[2:]
    kernel, rank = attribute(node, "kernel_shape") or sizes_of(operand(node, 1))[2:], len(sizes)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads, mode = attribute(node, "pads", [0] * 2 * rank), attribute(node, "auto_pad", "NOTSET")
    extras = attribute(node, "output_padding", [0] * rank)
    windows = []
    for axis, (size, result) in enumerate(zip(sizes, results, strict=True)):
        bare = Window(kernel[axis], strides[axis], dilation=dilations[axis])
        transposed = is_op(node, "ConvTranspose")
        total = bare.overhang(result, size) + extras[axis] if transposed else bare.overhang(size, result)
        before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[axis + rank])
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            half = max(total, 0) // 2
            before = half if mode == "SAME_UPPER" else max(total, 0) - half
            after = total - before
        windows.append(Window(bare.kernel, bare.stride, before, after - extras[axis], bare.dilation))
    return windows


def window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    """Returns the windows as node attributes, without those that have their default values."""
    attributes = {"kernel_shape": [each.kernel for each in windows]}
    for name, values, default in (
        ("strides", [each.stride for each in windows], 1),
        ("pads", [each.before for each in windows] + [each.after for each in windows], 0),
        ("dilations", [each.dilation for each in windows], 1),
    ):
        if set(values) != {default}:
            attributes[name] = values
    return attributes
