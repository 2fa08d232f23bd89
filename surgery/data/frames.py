"""Converts between a camera's frames, the original model's image input, and the packed pixels that replace it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from surgery.data.declaration import LETTERBOX_GREY, Preprocessing
from surgery.data.images import Format, as_the_input, normalized
from surgery.data.samples import Input
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.inference.pixels import packed_pixels

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, as in Pillow and OpenCV
_OVERSHOOT = 32  # levels past 0 or 255 that a sample may have, as a bicubic resize of floats gives


@dataclass(frozen=True)
class CameraInput:
    """An image input that takes frames: UINT8, NHWC, with the channels in the camera's `order`."""

    original: Input
    format: Format  # of the original
    preprocessing: Preprocessing  # with `channels` set to those of the original
    order: Literal["rgb", "bgr"]
    tensor: str  # the name of the packed pixels
    float_frames: bool = False  # the model takes the frames' bytes as FP32 numbers
    packing_nodes: tuple[str, ...] = ()  # those that make them from the frame
    binding: str | None = None  # as TYPE:FORMAT, if an engine takes the packed pixels and not the frame

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.format.batch, self.format.height, self.format.width, 3

    @property
    def frames(self) -> Input:
        return Input(self.name, ir.DataType.UINT8, ir.Shape(self.shape))

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.FLOAT if self.float_frames else ir.DataType.UINT8

    def original_of(self, frames: Array) -> Array:
        """Returns what the original model takes for these frames."""
        rgb, channels = _in_order(frames, self.order), self.preprocessing.channels
        pixels = (rgb @ _LUMA)[..., np.newaxis] if channels == "gray" else _in_order(rgb, channels)
        return as_the_input(pixels, self.preprocessing, self.format, self.original)

    def frames_of(self, sample: Array) -> Array:
        """Returns the frames that come closest to giving this input of the original model."""
        batch = sample.reshape(self.format.batch, *sample.shape[-3:])
        black, white = normalized(np.repeat([[0], [255]], 3, axis=1), self.preprocessing, self.original)
        pixels = (batch if self.format.channels_last else batch.transpose(0, 2, 3, 1)).astype(np.float32)
        levels = (pixels - black) * (255 / (white.astype(np.float32) - black))
        is_unscaled = white.min() == 255 and 0 < levels.max() <= 1 and (levels % 1).any()
        if is_unscaled or not (levels.min() >= -_OVERSHOOT and levels.max() <= 255 + _OVERSHOOT):
            raise SurgeryError(
                f"A sample of '{self.name}' runs from {pixels.min():.3g} to {pixels.max():.3g}, but the camera's "
                f"preprocessing gives {black.min():.3g} to {white.max():.3g}. Correct --preprocess, or the samples."
            )
        rgb = _in_order(np.rint(levels).clip(0, 255).astype(np.uint8), self.preprocessing.channels)
        return np.ascontiguousarray(_in_order(rgb, self.order))

    def resizing(self) -> dict[str, Any]:
        """Returns how the application brings a frame to the input's size. A crop is taken from `resize` or `cover`."""
        given = self.preprocessing
        keys: dict[str, Any] = {"size": [self.format.height, self.format.width], "fit": given.fitting}
        keys |= {"interpolation": given.value("interpolation", "bilinear")}
        if given.fitting == "crop":
            cover = [round(side * given.crop_margin) for side in keys["size"]]
            keys |= {"cover": cover} if given.resize is None else {"resize": given.resize}
        return keys | ({"fill": given.value("fill", LETTERBOX_GREY)} if given.fitting == "letterbox" else {})

    def folded(self) -> Mapping[str, Any]:
        """Returns the preprocessing that the model now does by itself."""
        given = self.preprocessing
        numbers = {"mean": list(given.value("mean", (0,))), "std": list(given.value("std", (1,)))}
        return {"channels": given.channels, "range": given.white, **numbers}


class CameraSample(Mapping[str, Array]):
    """A sample with frames or packed pixels for the camera's inputs. They are made only when they are read."""

    def __init__(
        self, feeds: Mapping[str, Array], cameras: Mapping[str, CameraInput | None], *, are_frames: bool
    ) -> None:
        """`cameras` has a key for each input of the model. Unless the `feeds` are frames, they are the original's."""
        self._feeds, self._cameras, self._are_frames = feeds, cameras, are_frames
        self._made: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self._cameras)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __getitem__(self, name: str) -> Array:
        if (camera := self._cameras[name]) is None:
            return self._feeds[name]
        if name not in self._made:
            frames = self._feeds[camera.name] if self._are_frames else camera.frames_of(self._feeds[camera.name])
            self._made[name] = packed_pixels(frames) if name == camera.tensor else frames
        return self._made[name]


def _in_order(pixels: Array, order: str | None) -> Array:
    """Converts between RGB and this order, in either direction."""
    return pixels[..., ::-1] if order == "bgr" else pixels
