"""Rewrites a global average pool as a convolution, so that its output gets its own INT8 scale.

On the DLA, a pool's output shares the scale of its input. An average over a whole image is many times smaller than the
image's peaks, so it would keep only a few INT8 levels. A convolution has no such restriction.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.dla.support import unsupported_reason
from surgery.dla.target import Dla
from surgery.graph.nodes import operand
from surgery.graph.rewrite import Builder, MatchFailure, rewrite, rule
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import windows_of
from surgery.report import PassReport

_LEAST_WINDOW = 9  # elements; the average of fewer is not much smaller than the elements are


def averages_to_convs(model: ir.Model, dla: Dla, report: PassReport) -> None:
    @rule("AveragePool")
    def global_average_as_conv(b: Builder, pool: ir.Node) -> ir.Value | None:
        """AveragePool(x) over all of x -> a depthwise Conv whose weights are all 1 / n, which INT8 holds exactly."""
        x = operand(pool)
        is_candidate = pool.graph is model.graph and x.dtype == ir.DataType.FLOAT
        if not is_candidate or unsupported_reason(pool, dla, b.opsets) is not None:
            return None
        _, channels, *sizes = sizes_of(x)
        windows = zip(windows_of(pool), sizes, strict=True)
        is_global = all((window.kernel, window.before, window.after) == (size, 0, 0) for window, size in windows)
        if not is_global or math.prod(sizes) < _LEAST_WINDOW:
            return None
        weights = np.full((channels, 1, *sizes), 1 / math.prod(sizes), np.float32)
        result = b.Conv(x, weights, kernel_shape=sizes, group=channels)
        if found := unsupported_reason(b.nodes[-1], dla, b.opsets):
            raise MatchFailure(found.after("as a Conv,"))
        return result

    rewrite(model, [global_average_as_conv], report, declined="shares the scale of its input")
