"""The range of shapes of one dynamic input in an optimization profile. This module does not import onnx."""

from __future__ import annotations

from pydantic import model_validator

from surgery.options import Options, Shape


class Range(Options):
    min: Shape
    opt: Shape
    max: Shape

    @model_validator(mode="after")
    def _ascends(self) -> Range:
        same_rank = len(self.min) == len(self.opt) == len(self.max)
        if not same_rank or not all(a <= b <= c for a, b, c in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("min, opt and max need the same rank, and sizes that do not fall. Correct them")
        return self
