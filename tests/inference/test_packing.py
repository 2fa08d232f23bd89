"""Packing gives the bytes that TensorRT's formats define, and unpacking gives the values back."""

import numpy as np
import pytest

from surgery import SurgeryError
from surgery.deploy.options import FORMATS
from surgery.inference.deployment import Tensor
from surgery.inference.packing import Packed, converted, packed_size
from surgery.inference.pixels import write_frames
from tests.inference.formats import pack
from tests.models import f32

DTYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


def buffer(shape, dtype, word, scale=None, row_bytes=64):
    tensor = Tensor("t", shape, dtype, word, scale, row_bytes if word.startswith("dla") else 1)
    return Packed(tensor, shape, np.zeros(packed_size(tensor, shape), np.uint8))


@pytest.mark.parametrize(
    ("dtype", "word", "row_bytes", "size"),
    [
        ("float16", "dla_linear", 64, 960),
        ("float16", "chw16", 64, 1600),
        ("float16", "dla_hwc4", 64, 640),
        ("float16", "dla_hwc4", 32, 480),
        ("int8", "chw32", 64, 1600),
    ],
)
def test_the_sizes_follow_nvidias_definitions(dtype, word, row_bytes, size):
    assert len(buffer((1, 3, 5, 10), dtype, word, row_bytes=row_bytes).memory) == size


@pytest.mark.parametrize(("word", "kind"), [(word, kind) for word, each in FORMATS.items() for kind in each.types])
def test_odd_shapes_are_packed_as_defined_and_come_back(word, kind):
    random = np.random.RandomState(0)
    for _ in range(40):
        channels = random.choice([1, 3, 4] if word == "dla_hwc4" else [1, 2, 3, 5, 15, 16, 17, 32, 33, 70])
        shape = random.randint(1, 4), int(channels), random.randint(1, 6), int(random.choice([1, 7, 16, 33, 65]))
        row_bytes = int(random.choice([32, 64])) if word == "dla_hwc4" else 64
        array = random.randint(-128, 128, shape).astype(DTYPES[kind])
        packed = buffer(shape, DTYPES[kind], word, row_bytes=row_bytes)
        packed.write(np.asfortranarray(array))
        assert packed.memory.tobytes() == pack(word, array, row_bytes), shape
        np.testing.assert_array_equal(packed.read(), array, strict=True)


def test_a_large_tensor_is_packed_in_strips_to_the_same_bytes():
    array = np.random.RandomState(0).standard_normal((2, 19, 101, 160)).astype(np.float32)
    packed = buffer(array.shape, "float16", "chw16")
    packed.write(array)
    assert packed.memory.tobytes() == pack("chw16", array.astype(np.float16))


def test_levels_are_rounded_to_even_saturated_and_scaled_back():
    packed = buffer((8,), "int8", "linear", scale=0.5)
    packed.write(f32([0.25, 0.75, -0.3, 63.5, 64, -1e9, np.inf, np.nan]))
    assert packed.stored.tolist() == [0, 2, -1, 127, 127, -128, 127, 0]
    np.testing.assert_array_equal(packed.read(), f32([0, 1, -0.5, 63.5, 63.5, -64, 63.5, 0]), strict=True)


def test_an_integer_that_the_engines_type_cannot_hold_is_not_wrapped():
    assert converted(np.array([2**31 - 1]), Tensor("ids", (1,), "int32")).dtype == np.int32
    with pytest.raises(SurgeryError, match="'ids' as int32, which cannot hold"):
        converted(np.array([2**31]), Tensor("ids", (1,), "int32"))


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 70, 17), (1, 129, 16)])
@pytest.mark.parametrize(
    ("dtype", "word", "scale"),
    [
        ("int8", "dla_hwc4", 1 / 128),
        ("int8", "dla_hwc4", None),
        ("float16", "dla_hwc4", None),
        ("int8", "chw32", 1 / 128),
        ("int8", "chw32", None),
        ("float16", "chw16", None),
    ],
)
def test_a_frame_becomes_its_bytes_less_128_and_a_fourth_of_127(size, dtype, word, scale):
    frames = np.random.RandomState(0).randint(0, 256, (*size, 3), np.uint8)[..., ::-1]  # a view, as BGR often is
    levels = np.concatenate([frames.astype(int) - 128, np.full((*size, 1), 127)], -1).transpose(0, 3, 1, 2)
    packed = buffer(levels.shape, dtype, word, scale)
    write_frames(packed, frames)
    assert packed.memory.tobytes() == pack(word, (levels if dtype == "int8" else levels / 128).astype(dtype))
