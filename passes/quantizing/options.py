"""The options of the calibrate pass, which INT8 layer selection also reads. This module does not import onnx."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, field_validator, model_validator

from surgery.options import Count, Number, Options, Texts, Word
from surgery.usercode import find_code

_TASK_WORDS = {"classify": "classification", "detect": "detection", "segment": "segmentation", "pose": "keypoints"}


def task_word(word: str) -> str:
    """Returns our word for a task, which may be given as Ultralytics names it."""
    word = word.strip().lower()
    return "text" if re.fullmatch(r"ocr|ctc|text[-_ ]recognition", word) else _TASK_WORDS.get(word, word)


class Int8Options(Options):
    task: Annotated[
        Literal["auto", "classification", "detection", "segmentation", "keypoints", "text", "none"], Word
    ] = "auto"
    """What the model does, and so how accuracy is measured. `auto` looks at the outputs, and `none` uses decibels."""
    method: Annotated[Literal["mse", "entropy", "percentile", "minmax"], Word] = "mse"
    """How a tensor's range is chosen: by least error at the outputs, least KL divergence, a percentile, or its peak."""
    percentile: Annotated[Number, Field(gt=50, le=100)] = 99.999
    """For `method: percentile`, the percentage of a tensor's nonzero values that are not clipped."""
    equalize: bool = True
    """Equalize the ranges of each tensor's channels first, by rescaling the convolutions around it."""
    average_by_conv: bool = True
    """Rewrite a global average pool as a depthwise Conv, so that its output need not share the scale of its input."""
    correct_bias: bool = True
    """Correct the bias of each INT8 layer for the mean error that has built up in its result."""
    round_weights: bool = True
    """Choose the level of each INT8 weight by the layer's error on the samples, and not simply the nearest one."""
    keep_fp16: Texts = ()
    """Name patterns for nodes to keep out of INT8."""
    holdout: Annotated[Number, Field(ge=0, le=0.9)] = 0.25
    """The fraction of the samples held out of calibration to measure accuracy. Unused if verify.test_data is given."""
    max_loss: Annotated[Number, Field(ge=0)] | None = None
    """An accuracy goal: the most that the task's measure may lose against FP32, in points (pixels for keypoints)."""
    min_snr: Number | None = None
    """An accuracy goal: the minimum signal-to-noise ratio at every output, in decibels."""
    min_top1: Annotated[Number, Field(ge=0, le=1)] | None = None
    """An accuracy goal: the minimum fraction, from 0 to 1, of top-1 predictions that match the original model's."""
    class_axis: int | None = None
    """The output axis that holds the classes. It is not needed for an output that is a single vector of scores."""
    metric: Any = None
    """Your own accuracy metric, as FILE.py:NAME: a function of the original model's outputs and the simulated ones."""
    min_metric: Number | None = None
    """An accuracy goal: the minimum value of `metric`."""
    fp16_layers: Count | None = None
    """In place of a goal: keep this many layers in FP16, those that win the most accuracy for their time."""

    _metric: Any = PrivateAttr(None)

    @field_validator("method", mode="before")
    @classmethod
    def _normalize_method(cls, word: object) -> object:
        return re.sub(r"^(min[-_ ]?)?max$", "minmax", word.strip().lower()) if isinstance(word, str) else word

    @field_validator("task", mode="before")
    @classmethod
    def _normalize_task(cls, word: object) -> object:
        return task_word(word) if isinstance(word, str) else word

    @field_validator("metric")
    @classmethod
    def _is_code(cls, metric: Any) -> Any:
        if not callable(metric) and not (isinstance(metric, str) and ":" in metric):
            raise ValueError("it must name a function of yours. Write it as FILE.py:NAME")
        return metric

    @model_validator(mode="after")
    def _options_are_used(self) -> Int8Options:
        if self.min_metric is not None and self.metric is None:
            raise ValueError("min_metric bounds a metric of your own. Name one with 'metric'")
        if self.fp16_layers is not None and self.bounds:
            raise ValueError(f"fp16_layers and {next(iter(self.bounds))} each choose the FP16 layers. Remove one")
        if self.percentile != Int8Options.model_fields["percentile"].default and self.method != "percentile":
            raise ValueError(f"{self.method} uses no percentile. Add 'method: percentile'")
        return self

    @property
    def bounds(self) -> dict[str, float]:
        """The accuracy goals that the user gave, by option name."""
        return {key: value for key, value in self if key.startswith(("min_", "max_")) and value is not None}

    @property
    def loaded_metric(self) -> Any:
        return self._metric

    def load_metric(self, folder: Path) -> None:
        if self._metric is None and self.metric is not None:
            self._metric = self.metric if callable(self.metric) else find_code(self.metric, folder, "metric")[0]

    def holds_out(self, index: int) -> bool:
        """Returns whether this sample is held out of calibration. These are spread evenly, from the second on."""
        return math.ceil(index * self.holdout) > math.ceil((index - 1) * self.holdout)
