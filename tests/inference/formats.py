"""TensorRT's memory formats, element by element as its header defines them. It shares no code with the product."""

import numpy as np


def up(size, multiple):
    return (size + multiple - 1) // multiple * multiple


def layout(word, shape, itemsize, row_bytes=64):
    """Returns each NCHW element's position, the number of values in memory, the vector's length, and the strides."""
    if word == "linear":
        size = int(np.prod(shape))
        return np.arange(size).reshape(shape), size, 1, [0] * len(shape)
    (batch, channels, height, width), (n, c, h, w) = shape, np.indices(shape)
    if word == "dla_linear":
        row = up(width, 64 // itemsize)
        strides, vector = [channels * height * row, height * row, row, 1], 1
    elif word == "dla_hwc4":
        vector = 1 if channels == 1 else 4
        row = up(width, row_bytes // (vector * itemsize))
        strides = [height * row, 1, row, 1]
    elif word.startswith("chw"):
        vector = int(word[3:])
        strides = [up(channels, vector) // vector * height * width, height * width, width, 1]
    else:
        vector = int(word[3:] or 1)
        pixel = up(channels, vector) // vector
        strides = [height * width * pixel, 1, width * pixel, pixel]
    at = (n * strides[0] + c // vector * strides[1] + h * strides[2] + w * strides[3]) * vector + c % vector
    return at, batch * strides[0] * vector, vector, strides


def pack(word, array, row_bytes=64):
    at, size, *_ = layout(word, array.shape, array.itemsize, row_bytes)
    memory = np.zeros(size, array.dtype)
    memory[at] = array
    return memory.tobytes()
