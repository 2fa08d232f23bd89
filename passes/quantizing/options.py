"""The options of the calibrate pass, which the choice of INT8 layers reads too. Importing this does not import onnx."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, field_validator, model_validator

from surgery.options import Number, Options, Texts, Word
from surgery.usercode import find_code


class Int8Options(Options):
    method: Annotated[Literal["mse", "entropy", "percentile", "minmax"], Word] = "mse"
    """How a tensor's range is chosen: by least squared error, by least divergence, by a percentile, or its peak."""
    percentile: Annotated[Number, Field(gt=50, le=100)] = 99.999
    """For that method: the share, in percent, of the values other than 0 that are not clipped."""
    equalize: bool = True
    """Even out each tensor's channels first, by moving gains between convolutions. This is exact."""
    average_by_conv: bool = True
    """Write a global average as a depthwise Conv, whose result need not share the scale of its input."""
    correct_bias: bool = True
    """Take the mean error of each INT8 convolution's rounded weights out of its bias."""
    keep_fp16: Texts = ()
    """Patterns for the names of nodes to keep out of INT8."""
    holdout: Annotated[Number, Field(ge=0, le=0.9)] = 0.25
    """The share of the samples that is kept for judging, unless verify.test_data gives others."""
    min_snr: Number | None = None
    """A goal: the least signal-to-noise at any output, in decibels."""
    min_top1: Annotated[Number, Field(ge=0, le=1)] | None = None
    """A goal: the least share, from 0 to 1, of predicted classes that agree with the original's."""
    class_axis: int | None = None
    """The axis of the outputs that holds the classes. An output that is one vector of scores needs none."""
    metric: Any = None
    """Your own measure, as FILE.py:NAME: a function of the original's outputs and the simulated ones."""
    min_metric: Number | None = None
    """A goal: the least value of that metric."""

    _metric: Any = PrivateAttr(None)

    @field_validator("method", mode="before")
    @classmethod
    def _other_spellings(cls, word: object) -> object:
        return re.sub(r"^(min[-_ ]?)?max$", "minmax", word.strip().lower()) if isinstance(word, str) else word

    @field_validator("metric")
    @classmethod
    def _is_code(cls, metric: Any) -> Any:
        if not callable(metric) and not (isinstance(metric, str) and ":" in metric):
            raise ValueError("it names a function of yours. Write it FILE.py:NAME")
        return metric

    @model_validator(mode="after")
    def _options_are_used(self) -> Int8Options:
        if self.min_metric is not None and self.metric is None:
            raise ValueError("min_metric bounds a metric of your own. Name one with 'metric'")
        if self.percentile != Int8Options.model_fields["percentile"].default and self.method != "percentile":
            raise ValueError(f"{self.method} uses no percentile. Add 'method: percentile'")
        return self

    @property
    def bounds(self) -> dict[str, float]:
        """The goals that were given."""
        return {key: value for key, value in self if key.startswith("min_") and value is not None}

    @property
    def loaded_metric(self) -> Any:
        return self._metric

    def load_metric(self, folder: Path) -> None:
        if self._metric is None and self.metric is not None:
            self._metric = self.metric if callable(self.metric) else find_code(self.metric, folder, "metric")[0]

    def holds_out(self, index: int) -> bool:
        """Whether this sample is for judging. Those are spread evenly, from the second on."""
        return math.ceil(index * self.holdout) > math.ceil((index - 1) * self.holdout)
