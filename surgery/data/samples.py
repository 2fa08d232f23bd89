"""Describes a model's inputs, and splits the user's arrays into samples that fit them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from surgery.data.folders import JSON
from surgery.errors import SurgeryError, brief, listing, suggest
from surgery.graph.constants import FLOATS, HALVES, Array
from surgery.graph.shapes import fits, show
from surgery.storage.arrays import StoredArray, json_samples, open_arrays

T = TypeVar("T")
Feeds = dict[str, Array]
Samples = Callable[[], Iterator[Mapping[str, Array]]]  # each call starts again from the first sample
_Numbers: TypeAlias = Array | StoredArray


@dataclass(frozen=True)
class Input:
    name: str
    dtype: ir.DataType
    shape: ir.Shape | None

    @property
    def feed_type(self) -> np.dtype[np.generic]:
        """Returns the type to feed. Half-precision inputs are fed as FP32, and rounded inside the model."""
        return np.dtype(np.float32 if self.dtype in HALVES else self.dtype.numpy())


def inputs_of(model: ir.Model) -> list[Input]:
    found = []
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise SurgeryError(f"Input '{value.name}' is not a tensor, so the model cannot be run. Use --no-verify.")
        found.append(Input(value.name or "", value.type.dtype, value.shape))
    return found


def read_samples(files: Sequence[Path], inputs: Sequence[Input], *, singly: bool = False) -> Iterator[Feeds]:
    """Yields the samples in NumPy's or Polygraphy's files. `singly` splits a dynamic batch into batches of one."""
    for file in files:
        if file.suffix.lower() in JSON:
            for index, entry in enumerate(json_samples(file)):
                yield from samples_in(f"Entry {index} of {file}", entry, inputs, singly=singly)
        else:
            with open_arrays(file) as arrays:
                yield from _samples(str(file), arrays, inputs, singly)


def samples_in(source: str, entry: Any, inputs: Sequence[Input], *, singly: bool = False) -> Iterator[Feeds]:
    """Yields the samples in a mapping of input names to arrays, or in one bare array."""
    given = entry if isinstance(entry, Mapping) else {"": entry}
    try:
        arrays = {str(key): np.asarray(item) for key, item in given.items()}
    except (TypeError, ValueError, RuntimeError) as problem:
        raise SurgeryError(f"{source} holds a non-array value: {brief(problem)}. Give NumPy arrays.") from None
    return _samples(source, arrays, inputs, singly)


def _samples(source: str, arrays: Mapping[str, _Numbers], inputs: Sequence[Input], singly: bool) -> Iterator[Feeds]:
    arrays = _by_input(source, arrays, inputs)
    stacks = {spec.name: _stacked(source, arrays[spec.name].shape, spec) for spec in inputs}
    if singly and all(_is_batch(stacks[spec.name], spec) for spec in inputs):
        if len({stack[:2] for stack in stacks.values()}) == 1:
            stacks = {name: (number * batch, 1, *rest) for name, (number, batch, *rest) in stacks.items()}
    counts = {stack[0] for stack in stacks.values()}
    if len(counts - {1}) > 1 or 0 in counts:
        sizes = ", ".join(f"{stack[0]} of '{name}'" for name, stack in stacks.items())
        raise SurgeryError(f"{source} holds {sizes}. Give every input the same number of samples, at least one.")
    pieces = {name: _pieces(arrays[name], stack) for name, stack in stacks.items()}
    for _ in range(max(counts, default=1)):
        yield {spec.name: _cast(source, next(pieces[spec.name]), spec) for spec in inputs}


def _pieces(array: _Numbers, stack: tuple[int, ...]) -> Iterator[Array]:
    """Yields the array's samples and then repeats the last, so that a single value can serve every sample."""
    piece = np.empty(0)
    for piece in array.pieces(stack[1:]) if isinstance(array, StoredArray) else array.reshape(stack):
        yield piece
    yield from itertools.repeat(piece)


def _is_batch(stack: tuple[int, ...], spec: Input) -> bool:
    return spec.shape is not None and len(spec.shape) > 1 and not isinstance(spec.shape[0], int) and stack[1] > 0


def _by_input(source: str, arrays: Mapping[str, _Numbers], inputs: Sequence[Input]) -> Mapping[str, _Numbers]:
    if len(inputs) == 1 == len(arrays):
        return {inputs[0].name: next(iter(arrays.values()))}
    for spec in inputs:
        if "" in arrays:
            names = listing(spec.name for spec in inputs)
            raise SurgeryError(f"{source} holds one array, but the model takes {names}. Give one under each name.")
        if spec.name not in arrays:
            fix = f"It holds {listing(arrays)}. {suggest(spec.name, arrays)}" if arrays else "It is empty."
            raise SurgeryError(f"{source} has no array for input '{spec.name}'. {fix} Name each array after its input.")
    return arrays


def _cast(source: str, array: Array, spec: Input) -> Array:
    """Returns the array in the input's type. It always copies, because a loader may reuse its buffer."""
    if array.dtype == spec.feed_type or spec.dtype == ir.DataType.STRING:
        return np.array(array, order="C")
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = np.array(array, spec.feed_type, order="C")
        if spec.dtype in FLOATS or np.array_equal(cast, array):
            return cast
    raise SurgeryError(
        f"{source} holds {array.dtype} values that input '{spec.name}' ({spec.dtype}) cannot take. Convert them."
    )


def _stacked(source: str, shape: tuple[int, ...], spec: Input) -> tuple[int, ...]:
    """Returns the array's shape as (number of samples, *shape of one sample)."""
    if fits(spec.shape, shape):
        return 1, *shape
    assert spec.shape is not None
    if fits(spec.shape, (1, *shape)):  # no batch axis
        return 1, 1, *shape
    if shape and fits(spec.shape, shape[1:]):
        return shape
    batch = spec.shape[0] if len(spec.shape) else None
    if shape and isinstance(batch, int) and batch and fits(spec.shape, (batch, *shape[1:])) and shape[0] % batch == 0:
        return shape[0] // batch, batch, *shape[1:]
    raise SurgeryError(
        f"{source} holds a {show(shape)} array, but input '{spec.name}' is {show(spec.shape)}. "
        "Give samples of that shape, or several joined along the first axis."
    )


def evenly(items: Callable[[], Iterable[T]], most: int | None, progress: Callable[[int, int], None]) -> Iterator[T]:
    """Yields at most so many items, from all over a stream: its start alone may be one class, or one scene."""
    total = sum(1 for _ in items())
    wanted = min(most or total, total)
    chosen = {number * total // wanted: number for number in range(wanted)}
    for index, item in enumerate(items()):
        if index in chosen:
            progress(chosen[index], wanted)
            yield item
