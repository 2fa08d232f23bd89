"""Generates seeded random samples, for runs in which the user gives no data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from surgery.data.samples import Feeds, Input
from surgery.errors import SurgeryError
from surgery.graph.constants import FLOATS, Array
from surgery.graph.sizes import default_sizes

_MAX_ELEMENTS = 2**28  # elements
_SAMPLES, _SAMPLES_IF_LARGE, _LARGE = 8, 2, 2**14


def noise(inputs: Sequence[Input]) -> Iterator[Feeds]:
    """Yields seeded samples. They alternate between normal and uniform values, and a dynamic batch of 1 and 2."""
    shapes = [[_noise_shape(spec, batch) for spec in inputs] for batch in (1, 2)]
    elements = sum(map(math.prod, shapes[0]))
    if elements > _MAX_ELEMENTS:
        raise SurgeryError(f"{elements} input elements are too many for noise. Pin smaller shapes, or give --data.")
    for seed in range(_SAMPLES_IF_LARGE if elements >= _LARGE else _SAMPLES):
        rng = np.random.RandomState(seed)  # its stream is the same in every numpy release
        feeds = {}
        for spec, shape in zip(inputs, shapes[seed % 2], strict=True):
            drawn: Array
            if spec.dtype in FLOATS:
                drawn = rng.random_sample(shape) if seed % 2 else rng.standard_normal(shape)
            elif spec.dtype == ir.DataType.UINT8:
                drawn = rng.randint(0, 256, shape)
            else:  # 0 and 1 are valid as indices and as masks; the first sample masks nothing
                drawn = rng.randint(0, 2, shape) if seed else np.ones(shape, np.int64)
            feeds[spec.name] = np.asarray(drawn).astype(str if spec.dtype == ir.DataType.STRING else spec.feed_type)
        yield feeds


def _noise_shape(spec: Input, batch: int) -> tuple[int, ...]:
    if spec.shape is None:
        raise SurgeryError(f"Input '{spec.name}' declares no shape. Give one with --shape, or samples with --data.")
    return default_sizes(spec.shape, batch)


def picture(like: Array, peak: float) -> Array:
    """Returns noise from 0 to `peak` with a saturated and a black patch, which cause larger activations than noise."""
    if like.ndim < 1 or like.shape[-1] < 3 or like.size < 16:
        return np.full_like(like, peak)
    drawn = np.random.RandomState(0).random_sample(like.shape) * peak
    along = np.moveaxis(drawn, int(np.argmax(like.shape)), 0)
    third = len(along) // 3
    along[:third], along[third : 2 * third] = peak, 0
    return drawn.astype(like.dtype)


def tiled(array: Array, shape: Sequence[int]) -> Array:
    """Returns the array repeated or cropped along each axis to this shape."""
    if not array.size or array.ndim != len(shape):
        return np.resize(array, shape)
    return np.asarray(array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))])
