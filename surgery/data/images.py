"""Reads image files as samples, preprocessed as the `data` section declares."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from surgery.data.declaration import LETTERBOX_GREY, Preprocessing
from surgery.data.samples import Feeds, Input
from surgery.errors import SurgeryError, brief, listing
from surgery.graph.constants import FLOATS, Array
from surgery.graph.shapes import fits, show

_LOADER = "Give the samples through a Python loader instead."
_ORIENTATION = 0x0112  # the EXIF tag
_JPEG2000_START = b"\xff\x4f\xff\x51"  # the codestream's first two markers
_JPEG2000_DEPTH = 38  # the offset after them of the first channel's bit depth minus 1
_UNDECLARED = (
    "The data is images, but no preprocessing is declared. A guess could give wrong calibration ranges "
    "that no check would detect. Add --preprocess imagenet (its mean and std), yolo (letterboxed, 0 to 1), "
    "unit (0 to 1) or raw (0 to 255); or give 'data' a preset, or a mean and std."
)


@dataclass(frozen=True)
class Format:
    """The sizes and layout of the model's image input."""

    batch: int
    channels: int
    height: int
    width: int
    channels_last: bool


class _Sample(Mapping[str, Array]):
    """A batch of images that is decoded on first access, so that skipping it costs nothing."""

    def __init__(self, files: Sequence[Path], data: Preprocessing, fmt: Format, spec: Input) -> None:
        self._files, self._data, self._format, self._spec = files, data, fmt, spec
        self._decoded: Feeds = {}

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[str]:
        yield self._spec.name

    def __getitem__(self, name: str) -> Array:
        if not self._decoded:
            data, fmt, spec = self._data, self._format, self._spec
            pixels = np.stack([_pixels(file, data, fmt) for file in self._files])
            self._decoded[spec.name] = as_the_input(pixels, data, fmt, spec)
        return self._decoded[name]


def read_images(files: Sequence[Path], data: Preprocessing, inputs: Sequence[Input]) -> Iterator[Mapping[str, Array]]:
    """Yields one batch at a time. The last batch is padded with the first images."""
    if len(inputs) != 1:
        raise SurgeryError(f"Images feed one input, but the model takes {listing(s.name for s in inputs)}. {_LOADER}")
    (spec,) = inputs
    if spec.dtype in FLOATS and not data.scales_pixels:
        raise SurgeryError(_UNDECLARED)
    fmt, endless = format_of(spec, data), itertools.cycle(files)
    for _ in range(0, len(files), fmt.batch):
        yield _Sample(list(itertools.islice(endless, fmt.batch)), data, fmt, spec)


def format_of(spec: Input, data: Preprocessing) -> Format:
    subject = f"Input '{spec.name}' is {show(spec.shape)}"
    sizes = [None] * 4 if spec.shape is None else [dim if isinstance(dim, int) else None for dim in spec.shape]
    if len(sizes) not in (3, 4):
        raise SurgeryError(f"{subject}, which is not an image. {_LOADER}")
    first, last = sizes[-3] in (1, 3), sizes[-1] in (1, 3)
    if data.layout is None and first == last:
        fix = "Give 'data' a layout, nchw or nhwc." if first or None in sizes[-3:] else _LOADER
        raise SurgeryError(f"{subject}, so it is not clear where an image's 1 or 3 channels go. {fix}")
    channels_last = last if data.layout is None else data.layout == "nhwc"
    channels, height, width = (sizes[-1], *sizes[-3:-1]) if channels_last else sizes[-3:]
    channels = 1 if data.channels == "gray" or (data.channels is None and channels == 1) else 3
    height, width = data.size or (height, width)
    if height is None or width is None:
        raise SurgeryError(f"{subject}, so the image size is unknown. Pin it with --shape, or give 'data' a size.")
    batch = (sizes[0] or 1) if len(sizes) == 4 else 1
    shape = (batch, height, width, channels) if channels_last else (batch, channels, height, width)
    if not fits(spec.shape, shape[-len(sizes) :]):
        raise SurgeryError(f"{subject}, but 'data' produces {show(shape)}. Correct its size, layout or channels.")
    if channels == 1 and max(len(data.value(key, (0,))) for key in ("mean", "std")) > 1:
        raise SurgeryError(f"{subject}, with one channel, and the mean or std is for three. Give one number for each.")
    return Format(batch, channels, height, width, channels_last)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(file) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as problem:
        raise SurgeryError(f"Cannot read the image {file}: {brief(problem)}. Replace it or remove it.") from None


def upright(file: Path, mode: str) -> Image.Image:
    """Reads an image in one of Pillow's modes, turned as its EXIF data says."""
    with _opened(file) as stored:
        if _has_more_than_8_bits(stored, file):
            raise SurgeryError(f"The image {file} has more than 8 bits a channel, and no known range. {_LOADER}")
        if getattr(stored, "is_animated", False) and stored.format != "MPO":  # a camera's JPEG with its previews
            raise SurgeryError(
                f"The image {file} has several frames, but a file is one sample. Save each frame as a file of "
                "its own, or give the samples through a Python loader."
            )
        return (ImageOps.exif_transpose(stored) or stored).convert(mode)


def _pixels(file: Path, data: Preprocessing, fmt: Format) -> Array:
    image = upright(file, "L" if fmt.channels == 1 else "RGB")
    pixels = np.asarray(_fitted(image, data, fmt)).reshape(fmt.height, fmt.width, fmt.channels)
    return pixels[..., ::-1] if data.channels == "bgr" else pixels


def _has_more_than_8_bits(image: ImageFile.ImageFile, file: Path) -> bool:
    """Checks the file format's own bit depth, because Pillow silently opens a deep colour image in an 8-bit mode."""
    if image.mode.startswith(("I", "F")):
        return True
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 1)) > 8)
    if image.format == "JPEG2000":
        header = file.read_bytes().partition(_JPEG2000_START)[2]
        return int.from_bytes(header[_JPEG2000_DEPTH:][:1], "big") & 0x7F >= 8
    for decoder, _, _, options in image.tile:
        if image.format == "PNG" and ";16" in str(options):
            return True
        if decoder.startswith("ppm") and isinstance(options, tuple) and options[-1] > 255:  # the maximum value
            return True
    return False


def _resized(image: Image.Image, size: tuple[int, int], interpolation: str) -> Image.Image:
    if interpolation != "opencv":
        return image.resize(size, Image.Resampling[interpolation.upper()])
    # Image.resize averages over a wider area as it shrinks. A transform reads the nearest 2x2 pixels, as OpenCV does.
    # It would round 8-bit results down, so each channel is done in floats.
    channels = (
        channel.convert("F").transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
        for channel in image.split()
    )
    return Image.merge(image.mode, [each.point(lambda number: number + 0.5).convert("L") for each in channels])


def fitted_place(size: tuple[int, int], data: Preprocessing, fmt: Format) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns where the corner of an image of this width and height goes in the input, and its size there."""
    fit = data.fitting
    if fit == "stretch":
        return (0, 0), (fmt.width, fmt.height)
    ratios = fmt.width / size[0], fmt.height / size[1]
    if fit == "letterbox":
        zoom = min(ratios)
    else:
        zoom = max(ratios) * data.crop_margin if data.resize is None else data.resize / min(size)
    width, height = (max(round(side * zoom), 1) for side in size)
    if fit == "crop" and (width < fmt.width or height < fmt.height):
        raise SurgeryError(f"'resize' is {data.resize}, too small to crop {fmt.height}x{fmt.width} from. Raise it.")
    return (int((fmt.width - width) / 2), int((fmt.height - height) / 2)), (width, height)


def _fitted(image: Image.Image, data: Preprocessing, fmt: Format) -> Image.Image:
    corner, size = fitted_place(image.size, data, fmt)
    canvas = Image.new(image.mode, (fmt.width, fmt.height), (data.value("fill", LETTERBOX_GREY),) * fmt.channels)
    canvas.paste(_resized(image, size, data.value("interpolation", "bilinear")), corner)
    return canvas


def in_the_input(data: Preprocessing, spec: Input, file: Path) -> Callable[[Array], Array]:
    """Returns the function from x and y as shares of the upright image's size to the input's pixels."""
    fmt = format_of(spec, data)
    with _opened(file) as stored:
        is_turned = stored.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        corner, size = fitted_place(stored.size[::-1] if is_turned else stored.size, data, fmt)
    return lambda shares: np.clip(shares * size + corner, 0, (fmt.width, fmt.height))


def batch_size(data: Preprocessing, spec: Input) -> int:
    return format_of(spec, data).batch


def as_the_input(pixels: Array, data: Preprocessing, fmt: Format, spec: Input) -> Array:
    """Returns a batch of NHWC pixels with the values, the layout and the rank that the input takes."""
    batch = normalized(pixels, data, spec)
    batch = batch if fmt.channels_last else batch.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(batch[0] if len(spec.shape or ()) == 3 else batch)


def normalized(batch: Array, data: Preprocessing, spec: Input) -> Array:
    white = data.white
    mean, std = np.array(data.value("mean", (0,)), np.float32), np.array(data.value("std", (1,)), np.float32)
    numbers = (batch.astype(np.float32) / np.float32(255 / white) - mean) / std
    with np.errstate(all="ignore"):
        typed = numbers.astype(spec.feed_type)
    if spec.dtype not in FLOATS and not np.array_equal(typed, numbers):
        raise SurgeryError(f"Input '{spec.name}' ({spec.dtype}) cannot hold the scaled pixels. Use the raw preset.")
    return typed
