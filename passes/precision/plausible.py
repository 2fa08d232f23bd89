"""Estimates how large a model's tensors may get on real inputs, when the user gives no data.

Noise has values near 1 and small sizes. The model is therefore also run on inputs that it may really get: pixels from 0
to 255, integers as large as a depth value or an image's side, and larger dynamic sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from surgery.data.noise import picture, tiled
from surgery.graph.constants import FLOATS, Array, array_of
from surgery.graph.nodes import VIEWS, attribute, input_at, is_op
from surgery.graph.pixels import IS_PIXELS
from surgery.graph.sizes import FREE_SIZE
from surgery.passes.precision.hazards import SAFE_IN_FP16
from surgery.report import PassReport
from surgery.runtime.ranges import Ranges

PIXELS, INTEGERS, SIZES = "pixels from 0 to 255", "large integer inputs", "larger sizes of the dynamic inputs"
_LONGEST_SIDE = 4096
_FEW_NUMBERS = 8  # an input this small, next to a larger one, may hold the larger one's height and width
# By the number of dynamic axes: the size that is run, and the size to which the growth is projected.
_SIZES = {1: (512, 2**18), 2: (256, _LONGEST_SIDE), 3: (128, 512)}
_MOST_ELEMENTS = 2**24  # the limit on an enlarged input
_GROWS = 3  # the maximum of more values is larger by chance, but not by this factor
_LEAST_BIASED_LAYERS = 8
_MATTERS, _NEGLIGIBLE = 0.1, 0.02  # a layer's largest bias over its largest result
_FROM_THE_FIRST = (*VIEWS, "Transpose", "Expand", "Tile", "Slice", "Split", "Gather")
_FROM_ANY = ("Cast", "Concat", "Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "ReduceMax", "ReduceSum", "ReduceProd")


def plausible_inputs(graph: ir.Graph, sample: Mapping[str, Array], *, sizes_known: bool) -> dict[str, dict[str, Array]]:
    """Returns variants of a noise sample that the model accepts, keyed by a description of each."""
    floats = [value.name or "" for value in graph.inputs if value.dtype in FLOATS and not IS_PIXELS.get(value)]
    largest = max((array.size for array in sample.values()), default=0)
    large = {name: _LONGEST_SIDE for name in floats if sample[name].size <= _FEW_NUMBERS < largest // _FEW_NUMBERS}
    large |= {value.name or "": peak for value in graph.inputs if (peak := _integer_peak(value, sample))}
    with_large = {name: picture(array, large[name]) if name in large else array for name, array in sample.items()}
    found = {INTEGERS: with_large} if large else {}
    if pixels := {name: picture(sample[name], 255) for name in floats if name not in large}:
        found[PIXELS] = with_large | pixels
    if not sizes_known and (larger := _at_larger_sizes(graph, sample)):
        found[SIZES] = larger
    return found


def _integer_peak(value: ir.Value, sample: Mapping[str, Array]) -> int:
    """Returns the largest plausible value of an integer input that is a quantity, and 0 for an index, mask or shape."""
    dtype = value.dtype
    if dtype is None or not dtype.is_integer() or dtype == ir.DataType.UINT8 or "mask" in (value.name or "").lower():
        return 0
    reached, becomes_float = [value], False
    for each in reached:
        for node, index in each.uses():
            if is_op(node, "Cast") and attribute(node, "to") in FLOATS:
                becomes_float = True
            elif is_op(node, *_FROM_ANY) or (is_op(node, *_FROM_THE_FIRST) and index == 0):
                reached += [result for result in node.outputs if result not in reached]
            elif not is_op(node, "Shape", "Size", "Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Where"):
                return 0
    is_image = sample[value.name or ""].ndim >= 3 or dtype.bitwidth <= 16
    return min(int(dtype.max), 2**16 - 1 if is_image else _LONGEST_SIDE) * becomes_float


def _free_axes(value: ir.Value) -> list[int]:
    return [axis for axis, dim in enumerate(value.shape or ()) if axis and not isinstance(dim, int)]


def _sizes_for(graph: ir.Graph) -> tuple[int, int] | None:
    return _SIZES.get(min(max((len(_free_axes(value)) for value in graph.inputs), default=0), max(_SIZES)))


def _at_larger_sizes(graph: ir.Graph, sample: Mapping[str, Array]) -> dict[str, Array] | None:
    if (sizes := _sizes_for(graph)) is None:
        return None
    larger = {}
    for value in graph.inputs:
        array, free = sample[value.name or ""], _free_axes(value)
        shape = [sizes[0] if axis in free else size for axis, size in enumerate(array.shape)]
        if math.prod(shape) > _MOST_ELEMENTS:
            return None
        # Positive numbers add up fastest.
        larger[value.name or ""] = tiled(np.abs(array) if value.dtype in FLOATS else array, shape)
    return larger


def plausible_peaks(
    graph: ir.Graph, on_noise: Ranges, on_variants: Mapping[str, Ranges], report: PassReport
) -> dict[str, tuple[float, str]]:
    """Returns the tensors that overflow FP16 only on a plausible input, each with its peak and that input."""
    unit = on_noise.largest
    outputs = [value.name or "" for value in graph.outputs if math.isfinite(unit.get(value.name or "", math.inf))]
    # An input on which FP32 overflows too is not one that the model is meant for.
    peaks = {
        phrase: ranges.largest
        for phrase, ranges in on_variants.items()
        if all(math.isfinite(ranges.largest.get(name, 0)) for name in outputs)
    }
    if PIXELS in peaks and _overflowing(peaks[PIXELS], unit) and _takes_normalized_input(graph, unit, peaks[PIXELS]):
        report.note(
            "Pixels from 0 to 255 would overflow FP16, but the biases show that the model takes normalized ones."
        )
        del peaks[PIXELS]
    if (sizes := _sizes_for(graph)) is not None and (larger := peaks.pop(SIZES, None)) is not None:
        steps = math.log(sizes[1] / FREE_SIZE) / math.log(sizes[0] / FREE_SIZE)
        growth = {name: min(size / unit[name], 2.0**16) for name, size in larger.items() if unit.get(name)}
        at_first = {name: max(each.get(name, 0) for each in (unit, *peaks.values())) for name in growth}
        peaks[SIZES] = larger | {name: at_first[name] * by**steps for name, by in growth.items() if by > _GROWS}
    return {
        name: (largest[name], phrase)
        for phrase, largest in reversed(peaks.items())
        for name in _overflowing(largest, unit)
    }


def _overflowing(largest: Mapping[str, float], unit: Mapping[str, float]) -> list[str]:
    return [name for name, size in largest.items() if size > SAFE_IN_FP16 >= unit.get(name, 0)]


def _takes_normalized_input(graph: ir.Graph, unit: Mapping[str, float], on_pixels: Mapping[str, float]) -> bool:
    """Returns whether the biases match the size of the results, as in a trained layer, on noise but not on pixels."""
    layers = (node for node in graph if is_op(node, "Conv", "ConvTranspose", "Gemm", "BatchNormalization"))
    biases = {node.outputs[0].name or "": array_of(input_at(node, 2)) for node in layers}
    sizes = {name: float(np.abs(bias).max(initial=0)) for name, bias in biases.items() if bias is not None}
    names = [name for name, size in sizes.items() if size and unit.get(name) and on_pixels.get(name)]
    if len(names) < _LEAST_BIASED_LAYERS:
        return False
    at_unit, at_pixels = ([sizes[name] / largest[name] for name in names] for largest in (unit, on_pixels))
    loud = [share for name, share in zip(names, at_unit, strict=True) if on_pixels[name] > SAFE_IN_FP16]
    if loud and np.median(loud) < _NEGLIGIBLE:  # the layers that would overflow say nothing of their input's range
        return False
    return bool(np.quantile(at_unit, 0.25) > _MATTERS and np.median(at_pixels) < _NEGLIGIBLE)
