"""Recipes: the ways in which an exporter computes a stored weight from a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.provenance import SourceRelation
from surgery.graph.weights import Filters

Read = Callable[[str], Array]
Shape = tuple[int, ...]

# For each type: its machine epsilon, and the magnitude below which the type or a converter loses a value.
_ROUNDING = {
    ir.DataType.DOUBLE: (2.0**-52, 1e-300),
    ir.DataType.FLOAT: (2.0**-23, 2e-38),
    ir.DataType.FLOAT16: (2.0**-10, 2e-7),
    ir.DataType.BFLOAT16: (2.0**-7, 2e-38),
}


def is_near(found: Array, wanted: Array, dtype: ir.DataType, ulps: float = 1, scale: Array | None = None) -> Array:
    """Returns where rounding to `dtype` explains the difference. For a sum, `scale` is the magnitude of its terms."""
    if dtype not in _ROUNDING:
        return np.asarray(found == wanted)
    spacing, least = _ROUNDING[dtype]
    wide = np.float64 if dtype == ir.DataType.DOUBLE else np.float32
    with np.errstate(all="ignore"):
        found, wanted = found.astype(wide, copy=False), wanted.astype(wide, copy=False)
        allowed = ulps * (spacing * np.abs(wanted if scale is None else scale) + least)
        near = ((np.abs(found - wanted) <= allowed) & np.isfinite(wanted)) | (found == wanted)
        return np.asarray(near | (np.isnan(found) & np.isnan(wanted)))


def folding_ulps(dtype: ir.DataType) -> float:
    """Returns a fold's tolerance. It rounds about six times by up to half an ULP, and its epsilon is always FP32."""
    return {ir.DataType.FLOAT: 8, ir.DataType.DOUBLE: 2**29}.get(dtype, 4)


class Recipe:
    @property
    def sources(self) -> tuple[str, ...]:
        """Returns the checkpoint tensors that it reads. The first is the one that the weight corresponds to."""
        raise NotImplementedError

    @property
    def form(self) -> SourceRelation:
        return "folded"

    def compute(self, read: Read) -> Array:
        """Returns the weight's values in their stored order, in any shape."""
        raise NotImplementedError

    def terms(self, read: Read) -> Array | None:
        """Returns the magnitude of the terms if the values are sums, because that determines their rounding error."""
        return None

    def describe(self) -> str:
        return " and ".join(map(repr, self.sources))

    def gives(self, stored: Array, dtype: ir.DataType, read: Read, ulps: float | None = None) -> bool:
        """Returns whether the recipe reproduces the stored values from a checkpoint, within rounding."""
        ulps = ulps or (folding_ulps(dtype) if self.form == "folded" else 1)
        made, terms = self.compute(read).ravel(), self.terms(read)
        return made.size == stored.size and bool(is_near(stored.ravel(), made, dtype, ulps, terms).all())


@dataclass(frozen=True)
class Arranged(Recipe):
    """One tensor, perhaps transposed or reshaped."""

    source: str
    order: Shape

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def form(self) -> SourceRelation:
        return self.order

    @property
    def is_transposed(self) -> bool:
        return list(self.order) != sorted(self.order)

    def compute(self, read: Read) -> Array:
        return read(self.source).transpose(self.order)

    def describe(self) -> str:
        return f"'{self.source}'{' transposed' if self.is_transposed else ''}"


@dataclass(frozen=True)
class Pieced(Recipe):
    """Slices of tensors, concatenated: attention's split projections, or a recurrent layer's reordered gates."""

    pieces: tuple[tuple[str, int, int], ...]  # each is a tensor's name, and a start and stop in its flat values
    columns: int = 0  # if the matrix is stored transposed, its number of columns before transposing

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _, _ in self.pieces))

    @property
    def form(self) -> SourceRelation:
        return "pieced"

    def compute(self, read: Read) -> Array:
        joined = np.concatenate([read(name).ravel()[start:stop] for name, start, stop in self.pieces])
        return joined.reshape(-1, self.columns).T if self.columns else joined

    def describe(self) -> str:
        return f"parts of {super().describe()}"


@dataclass(frozen=True)
class Norm:
    """A BatchNorm in a checkpoint. No checkpoint holds its epsilon."""

    module: str
    mean: str
    variance: str
    scale: str | None
    shift: str | None
    epsilon: float = 0.0

    def gain(self, read: Read) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(vector(read, self.scale, 1) / np.sqrt(vector(read, self.variance, 1) + self.epsilon))

    def describe(self) -> str:
        return f"the BatchNorm '{self.module}' (epsilon {self.epsilon:g})"


def vector(read: Read, name: str | None, default: float) -> Array:
    return np.full(1, default) if name is None else read(name).astype(np.float64).ravel()


@dataclass(frozen=True)
class Gain(Recipe):
    """The factor that a BatchNorm multiplies by."""

    norm: Norm

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.norm.scale, self.norm.variance)))

    def compute(self, read: Read) -> Array:
        return self.norm.gain(read)

    def describe(self) -> str:
        return f"the gain of {self.norm.describe()}"


@dataclass(frozen=True)
class Shift(Recipe):
    """The term that a BatchNorm adds, including the bias of the layer before it, if there is one."""

    norm: Norm
    bias: str | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        norm = self.norm
        return tuple(filter(None, (self.bias, norm.shift, norm.mean, norm.scale, norm.variance)))

    def compute(self, read: Read) -> Array:
        bias, mean, shift = (vector(read, name, 0) for name in (self.bias, self.norm.mean, self.norm.shift))
        with np.errstate(all="ignore"):
            return np.asarray((bias - mean) * self.norm.gain(read) + shift)

    def terms(self, read: Read) -> Array:
        bias, mean, shift = (np.abs(vector(read, name, 0)) for name in (self.bias, self.norm.mean, self.norm.shift))
        with np.errstate(all="ignore"):
            return np.asarray((bias + mean) * np.abs(self.norm.gain(read)) + shift)

    def describe(self) -> str:
        return f"the shift of {self.norm.describe()}"


@dataclass(frozen=True)
class Folded(Recipe):
    """A layer's weights times the gain of the BatchNorm after it. The layer's bias is then `shift`."""

    kernel: Arranged
    filters: Filters
    shift: Shift

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.kernel.source, *Gain(self.shift.norm).sources)

    def compute(self, read: Read) -> Array:
        kernel = self.kernel.compute(read).reshape(self.filters.shape).astype(np.float64)
        with np.errstate(all="ignore"):
            return kernel * self.filters.spread(self.shift.norm.gain(read))

    def describe(self) -> str:
        return f"{self.kernel.describe()} folded with {self.shift.norm.describe()}"


def choices(recipes: Sequence[Recipe]) -> str:
    more = f", or {len(recipes) - 2} more" if len(recipes) > 2 else ""
    return " or ".join(recipe.describe() for recipe in recipes[:2]) + more


def all_sources(recipe: Recipe) -> tuple[str, ...]:
    """Returns the recipe's sources, including those of a folded layer's bias."""
    return tuple(dict.fromkeys((*recipe.sources, *(recipe.shift.sources if isinstance(recipe, Folded) else ()))))
