"""The small networks that `probe` times, and the fit of a target's rates to their times."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.deploy.board.sketches import Sketch
from surgery.dla.cost import CostModel
from surgery.dla.latency import LayerTime
from surgery.dla.target import Target
from surgery.graph.shapes import sizes_of

_OF_THE_DLA = (
    "dla_macs_per_second", "dla_int8_macs_per_second", "dla_elements_per_second", "dla_int8_elements_per_second",
    "dla_shuffled_elements_per_second", "dla_bytes_per_second", "dla_layer_seconds", "round_trip_seconds",
    "transfer_bytes_per_second",
)  # fmt: skip
_OF_THE_GPU = "gpu_macs_per_second", "gpu_bytes_per_second", "gpu_launch_seconds"
_PULL, _STEPS, _NUDGE = 0.15, 40, 0.05
_LEAST_ERROR = 1.5  # a user's model is not among the timed ones


@dataclass(frozen=True)
class Network:
    title: str
    draw: Callable[[Sketch], object]
    in_int8: bool = False
    on_dla: bool = True


@dataclass(frozen=True)
class Timing:
    network: Network
    layers: Sequence[LayerTime]
    measured_ms: float

    def estimated_ms(self, target: Target) -> float:
        costs = CostModel(target)
        return 1e3 * sum(layer.seconds_at(costs) for layer in self.layers)


def _repeated(
    times: int, shape: tuple[int, ...], layer: Callable[[Sketch, ir.Value], ir.Value]
) -> Callable[[Sketch], object]:
    def draw(s: Sketch) -> None:
        x = s.input(*shape)
        for _ in range(times):
            x = layer(s, x)

    return draw


def _dense(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("Relu", s.conv(x, sizes_of(x)[1], 3))


def _tiny(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("Relu", s.conv(x, 16))


def _elementwise(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("Mul", x, s.add("Sigmoid", x))


def _pooled(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)


def _inverted(s: Sketch, x: ir.Value) -> ir.Value:
    """A block of a MobileNet."""
    wide = s.add("Relu", s.conv(x, 144))
    return s.add("Add", x, s.conv(s.add("Relu", s.conv(wide, 144, 3, groups=144)), sizes_of(x)[1]))


def _partial(s: Sketch, x: ir.Value) -> ir.Value:
    """A block of a YOLO."""
    half = _elementwise(s, s.conv(x, 32))
    return _elementwise(s, s.conv(s.add("Concat", half, _elementwise(s, s.conv(half, 32, 3)), axis=1), 64))


def _swapped(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("Relu", s.add("Transpose", x, perm=[0, 2, 1, 3]))


def _rotated(s: Sketch, x: ir.Value) -> ir.Value:
    """Moves the first channels to the end, which leaves both pieces out of line with the DLA's atoms."""
    parts = (s.add("Slice", x, *np.array([[start], [end], [1], [1]], np.int32)) for start, end in ((24, 64), (0, 24)))
    return s.add("Relu", s.add("Concat", *parts, axis=1))


def _reshaped(s: Sketch, x: ir.Value) -> ir.Value:
    batch, channels, height, width = sizes_of(x)
    return s.add("Relu", s.add("Reshape", s.add("Relu", x), np.array([batch, height, channels, width], np.int64)))


def _resized(s: Sketch, x: ir.Value) -> ir.Value:
    scales = np.array([1, 1, 2, 2], np.float32)
    return s.add("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _deconvolved(s: Sketch, x: ir.Value) -> ir.Value:
    return s.add("ConvTranspose", x, s.weights(32, 32, 2, 2), kernel_shape=[2, 2], strides=[2, 2])


def _edge(s: Sketch) -> None:
    """Little but the reformatting of a large input."""
    corner = s.add("Slice", s.input(1, 16, 512, 512), *np.array([[0, 0], [4, 4], [2, 3], [1, 1]], np.int32))
    _tiny(s, corner)


_SHORT = (
    Network("one tiny layer", _repeated(1, (1, 16, 4, 4), _tiny)),
    Network("48 tiny layers", _repeated(48, (1, 16, 4, 4), _tiny)),
    Network("3x3 convolutions", _repeated(4, (1, 128, 28, 28), _dense)),
    Network("elementwise layers", _repeated(6, (1, 32, 80, 80), _elementwise)),
    Network("MobileNet blocks", _repeated(6, (1, 24, 28, 28), _inverted)),
    Network("Transposes", _repeated(4, (1, 64, 64, 32), _swapped)),
    Network("Slices and Concats", _repeated(6, (1, 64, 64, 64), _rotated)),
    Network("a large input", _edge),
    Network("3x3 convolutions in INT8", _repeated(8, (1, 256, 56, 56), _dense), in_int8=True),
    Network("MobileNet blocks in INT8", _repeated(6, (1, 24, 56, 56), _inverted), in_int8=True),
    Network("3x3 convolutions on the GPU", _repeated(8, (1, 256, 56, 56), _dense), on_dla=False),
    Network("48 tiny layers on the GPU", _repeated(48, (1, 16, 4, 4), _tiny), on_dla=False),
)
_FURTHER = (
    Network("YOLO blocks", _repeated(4, (1, 64, 40, 40), _partial)),
    Network("pools", _repeated(6, (1, 64, 64, 64), _pooled)),
    Network("Reshapes", _repeated(6, (1, 64, 32, 64), _reshaped)),
    Network("Softmaxes", _repeated(4, (1, 16, 64, 64), lambda s, x: s.add("Softmax", x, axis=1))),
    Network("Resizes", _repeated(3, (1, 32, 20, 20), _resized)),
    Network("ConvTransposes", _repeated(3, (1, 32, 20, 20), _deconvolved)),
    Network("large weights", _repeated(2, (1, 2048, 1, 1), lambda s, x: s.conv(x, 2048))),
    Network("YOLO blocks in INT8", _repeated(4, (1, 64, 80, 80), _partial), in_int8=True),
    Network("pools in INT8", _repeated(12, (1, 64, 128, 128), _pooled), in_int8=True),
    Network("pools on the GPU", _repeated(8, (1, 64, 256, 256), _pooled), on_dla=False),
)


def networks_for(target: Target, *, full: bool) -> list[Network]:
    assert target.dla is not None
    has_int8, has_gpu = target.dla.int8, target.dla.gpu_fallback
    every = (*_SHORT, *_FURTHER * full)
    return [each for each in every if (has_int8 or not each.in_int8) and (has_gpu or each.on_dla)]


def fitted(target: Target, timings: Sequence[Timing]) -> Target:
    """Returns the target with the rates that fit these times best. The GPU's come first, as the DLA's need them."""
    for on_dla, keys, error in ((False, _OF_THE_GPU, "gpu_error"), (True, _OF_THE_DLA, "dla_error")):
        if own := [each for each in timings if each.network.on_dla == on_dla]:
            target = _fit(target, keys, own)
            worst = max(abs(math.log(each.estimated_ms(target) / each.measured_ms)) for each in own)
            factor = min(max(math.ceil(10 * math.exp(worst)) / 10, _LEAST_ERROR), 100)
            target = _with_rates(target, {error: factor} | ({"fitted": True} if on_dla else {}))
    return target


def _with_rates(target: Target, rates: Mapping[str, object]) -> Target:
    return target.model_copy(update={"rates": target.rates.model_copy(update=rates)})


def _fit(target: Target, keys: Sequence[str], timings: Sequence[Timing]) -> Target:
    """Minimizes the errors as logarithms, by damped Gauss-Newton steps.

    Each rate is pulled towards the base's, slowed by the median factor. That decides a rate which no time depends on.
    """
    slower = math.log(statistics.median(each.measured_ms / each.estimated_ms(target) for each in timings))

    def at(point: np.ndarray) -> Target:
        signs = (1 if key.endswith("_seconds") else -1 for key in keys)
        factors = (math.exp(sign * (slower + each)) for sign, each in zip(signs, point, strict=True))
        return _with_rates(
            target, {key: getattr(target.rates, key) * each for key, each in zip(keys, factors, strict=True)}
        )

    def residuals(point: np.ndarray) -> np.ndarray:
        board = at(point)
        return np.concatenate(
            [np.log([each.estimated_ms(board) / each.measured_ms for each in timings]), _PULL * point]
        )

    point, nudges = np.zeros(len(keys)), _NUDGE * np.eye(len(keys))
    for _ in range(_STEPS):
        slopes = np.array([residuals(point + each) - residuals(point - each) for each in nudges]).T / (2 * _NUDGE)
        point -= np.linalg.lstsq(slopes, residuals(point), rcond=None)[0].clip(-1, 1) / 4
    return _with_rates(target, {key: float(f"{getattr(at(point).rates, key):.3g}") for key in keys})
