"""The `data` and `camera` sections, and how they preprocess images. This module does not import numpy."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from surgery.options import Count, Number, Options, PathText, Shape, Texts, Word, one_or_several, path_text

PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {"fit": "crop", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "yolo": {"fit": "letterbox", "interpolation": "opencv"},
    "unit": {},
    "raw": {"range": 255},
}
LETTERBOX_GREY = 114
_IMAGENET_MARGIN = 256 / 224


def implies_yolo(metadata: Mapping[str, str]) -> bool:
    """Returns whether a model's metadata shows an export by Ultralytics that takes the yolo preset."""
    return metadata.get("author") == "Ultralytics" and metadata.get("task") in ("detect", "segment", "pose", "obb")


def _as_list(given: Any) -> Any:
    if isinstance(given, str):
        return given.strip(" []()").replace(",", " ").split()
    return [given] if isinstance(given, (int, float)) else given


P = TypeVar("P", bound="Preprocessing")
Positive = Annotated[Count, Field(gt=0)]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_as_list), one_or_several("number", "string")]


class Preprocessing(Options):
    """How an image becomes a model's input. The defaults come from the preset or the model."""

    preset: Annotated[Literal["imagenet", "yolo", "unit", "raw"], Word] | None = None
    """How images are fitted and scaled. The keys below override it."""
    size: Shape | None = None
    """`[height, width]`, or one number for a square. By default, the input's."""
    fit: Annotated[Literal["stretch", "crop", "letterbox"], Word] | None = None
    """How an image is brought to that size. By default `stretch`. `crop` takes the centre."""
    resize: Annotated[Positive, Field(le=2**14)] | None = None
    """The shorter side before a crop, in pixels. It implies `fit: crop`. By default, just large enough to crop."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "opencv"], Word] | None = None
    """By default `bilinear`. The first three are Pillow's. `opencv` is `INTER_LINEAR`, which has no antialiasing."""
    fill: Annotated[Count, Field(le=255)] | None = None
    """The grey of a letterbox's bars, from 0 to 255. By default 114."""
    channels: Annotated[Literal["rgb", "bgr", "gray"], Word] | None = None
    """By default `rgb`, or `gray` for one channel."""
    layout: Annotated[Literal["nchw", "nhwc"], Word] | None = None
    """By default, the layout is inferred from the input's shape."""
    range: Annotated[Number, Field(gt=0)] | None = None
    """The value of a white pixel, before `mean` and `std` are applied. By default 1."""
    mean: Numbers | None = None
    """One number, or three in the model's order of channels. By default 0."""
    std: Numbers | None = None
    """One number or three, like `mean`. By default 1."""

    @field_validator("size")
    @classmethod
    def _height_and_width(cls, size: tuple[int, ...]) -> tuple[int, ...]:
        if len(size) not in (1, 2):
            raise ValueError("it must be a height and a width. Write it like [480, 640], or 224 for a square")
        return size[0], size[-1]

    @field_validator("resize", mode="before")
    @classmethod
    def _reject_fit_mode(cls, given: Any) -> Any:
        if isinstance(given, str) and given.strip().lower() in ("stretch", "crop", "letterbox"):
            raise ValueError(f"it is the shorter side before a crop, in pixels. Write 'fit: {given}'")
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Preprocessing:
        white, mean, std = self.value("range", 1), self.value("mean", (0,)), self.value("std", (1,))
        if len(mean) not in (1, 3) or len(std) not in (1, 3):
            raise ValueError("'mean' and 'std' each take one number or three. Write decimals with a point")
        if min(std) <= 0:
            raise ValueError("pixels are divided by 'std'. Give numbers above 0")
        if max(*mean, *std) > white:
            raise ValueError(
                f"pixels run from 0 to {white:g}, and 'mean' or 'std' is larger. If they are for 0 to 255, add "
                "'range: 255'"
            )
        if self.preset == "imagenet" and white != 1 and (self.mean is None or self.std is None):
            raise ValueError("the imagenet preset's mean and std are for a range of 1. Remove 'range', or give both")
        if self.resize is not None and self.value("fit", "crop") != "crop":
            raise ValueError("'resize' is the shorter side before a crop. Remove it, or write 'fit: crop'")
        return self

    def value(self, key: str, default: Any) -> Any:
        """Returns the user's value for a key, or else the preset's, or else `default`."""
        if (given := getattr(self, key)) is not None:
            return given
        found = PRESETS.get(self.preset or "", {}).get(key, default)
        # A preset's numbers are in RGB order, and the user's in the model's.
        return found[::-1] if key in ("mean", "std") and self.channels == "bgr" else found

    @property
    def crop_margin(self) -> float:
        """Returns how many times larger than the crop an image is resized when `resize` is not given."""
        return _IMAGENET_MARGIN if self.preset == "imagenet" else 1

    @property
    def fitting(self) -> str:
        return str(self.value("fit", "stretch" if self.resize is None else "crop"))

    @property
    def white(self) -> float:
        """Returns the value of a white pixel. With no scaling declared, an input of integers takes the bytes."""
        return float(self.value("range", 1 if self.scales_pixels else 255))

    @property
    def image_keys(self) -> list[str]:
        return [key for key in Preprocessing.model_fields if getattr(self, key) is not None]

    @property
    def preprocessing(self) -> Preprocessing:
        """Returns these keys without those of the section that they are in."""
        return Preprocessing.model_construct(**{key: getattr(self, key) for key in self.image_keys})

    def preprocessed_as(self: P, other: Preprocessing) -> P:  # noqa: PYI019  (typing.Self needs Python 3.11)
        return self.model_copy(update={key: getattr(other, key) for key in Preprocessing.model_fields})

    @property
    def scales_pixels(self) -> bool:
        """Returns whether the section declares the range of pixel values that the model expects."""
        return not {"preset", "range", "mean", "std"}.isdisjoint(self.image_keys)


class Data(Preprocessing):
    """Where the samples are, and for images how they are preprocessed."""

    path: PathText
    """An image, an .npz, an .npy, Polygraphy's .json, a folder of those, or a loader as `FILE.py:NAME`."""
    limit: Positive | None = None
    """The maximum number of samples. The first ones are used, except that images are picked evenly across a folder."""
    labels: PathText | None = None
    """For a detector's images: a COCO .json, or a folder of YOLO .txt files. Those are also found beside the images."""


class Camera(Preprocessing):
    """The camera's frames, and the preprocessing of the original model. By default, that is the one in `data`."""

    order: Annotated[Literal["rgb", "bgr"], Word]
    """The order of the colours in a frame. `camera: bgr` is short for `camera: {order: bgr}`."""
    inputs: Texts = ()
    """The inputs that take frames. By default, every input that has the shape of a colour image."""
    float_frames: bool = False
    """Take the frames as FP32 numbers from 0 to 255, and not as UINT8. DeepStream needs that."""

    @model_validator(mode="before")
    @classmethod
    def _order_alone(cls, given: Any) -> Any:
        return {"order": given} if isinstance(given, (str, bool)) else given


def _path_or_declaration(given: Any) -> str | Data:
    """Validates a pipeline's `data` value. A mapping becomes a `Data`, and a bare path stays a string."""
    if isinstance(given, (Mapping, Data)):
        return Data.model_validate(given)
    if isinstance(given, bool) or not isinstance(given, (str, int, float, os.PathLike)):
        raise ValueError("it must be one path, or a mapping such as {path: photos, preset: imagenet}")
    return str(path_text(given))


Samples = Annotated[str | Data, BeforeValidator(_path_or_declaration)]


def with_path(data: str | Data, change: Callable[[str], str]) -> str | Data:
    """Returns the same data with `change` applied to its paths."""
    if isinstance(data, str):
        return change(data)
    return data.model_copy(update={"path": change(data.path), "labels": data.labels and change(data.labels)})


def declared(data: str | Data) -> Data:
    return data if isinstance(data, Data) else Data(path=data)
