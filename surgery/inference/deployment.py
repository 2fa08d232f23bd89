"""What running a converted model takes: its parts in order, and how each of their tensors lies in memory."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ..errors import SurgeryError, brief

FORMAT_VERSION = 1
DYNAMIC = -1  # a size that is known only when the model runs


@dataclass(frozen=True)
class Tensor:
    """An input or output of the model, or of one of its parts."""

    name: str
    shape: tuple[int, ...] | None  # None if not even the rank is known
    dtype: str  # as NumPy names it
    format: str = "linear"  # as trtexec names it
    scale: float | None = None  # if INT8 levels stand for floats
    row_alignment: int = 1  # in bytes

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", None if self.shape is None else tuple(map(int, self.shape)))
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)

    def __str__(self) -> str:
        return describe(self.dtype, self.shape) + ("" if self.format == "linear" else f" in {self.format}")

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        return None if self.shape is None or DYNAMIC in self.shape else self.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(own in (DYNAMIC, size) for own, size in zip(self.shape, shape))


def describe(dtype: object, shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return f"{dtype} of any shape"
    return f"{dtype} {'x'.join('?' if size == DYNAMIC else str(size) for size in shape) or 'scalar'}"


@dataclass(frozen=True)
class Stage:
    """A model that runs as a whole: as an engine, as a loadable, or on the CPU. Its files are given by their names."""

    device: str  # dla, gpu or cpu
    model: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    engine: str | None = None  # the engine or the loadable, unless the CPU runs the model
    standalone: bool = False  # it is a loadable
    conversion: str = ""  # the hash that the engine's record must have
    simulation: str | None = None  # a model that rounds as the hardware is expected to


@dataclass(frozen=True)
class Deployment:
    name: str  # of the converted model's file
    inputs: tuple[Tensor, ...]  # as the original model has them, or as frames
    outputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    dla_core: int = 0
    packed_pixels: dict[str, str] = field(default_factory=dict)  # by input, the tensor that the stages take instead

    @property
    def built_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.engine is not None]

    def encode(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> Deployment:
        try:
            keys = json.loads(path.read_bytes())
            if (version := keys.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this runner reads {FORMAT_VERSION}")
            for each in (keys, *keys["stages"]):
                each.update({side: tuple(Tensor(**own) for own in each[side]) for side in ("inputs", "outputs")})
            return cls(**{**keys, "stages": tuple(Stage(**each) for each in keys["stages"])})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as problem:
            raise SurgeryError(f"Cannot read {path}: {brief(problem)}. Export the model again.") from None
