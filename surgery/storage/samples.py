"""The inputs that a model is run on: the user's files, or seeded noise."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, brief, listing, suggest
from surgery.graph.constants import FLOATS, HALVES, Array
from surgery.graph.shapes import fits, show

Feeds = dict[str, Array]
_SUFFIXES = (".npz", ".npy")
_FREE_SIZE = 64  # for a dynamic dimension other than the batch: strided networks need a multiple of 32
_MOST_NOISE = 2**28  # elements


@dataclass(frozen=True)
class Input:
    name: str
    dtype: ir.DataType
    shape: ir.Shape | None

    @property
    def feed_type(self) -> np.dtype[np.generic]:
        """Half-precision inputs are fed as FP32, and rounded inside the model."""
        return np.dtype(np.float32 if self.dtype in HALVES else self.dtype.numpy())


def inputs_of(model: ir.Model) -> list[Input]:
    found = []
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise SurgeryError(f"Input '{value.name}' is not a tensor, so the model cannot be run. Use --no-verify.")
        found.append(Input(value.name or "", value.type.dtype, value.shape))
    return found


def noise(inputs: Sequence[Input]) -> Iterator[Feeds]:
    """Seeded samples: normal and uniform in turn, with a dynamic batch of 1 and 2 in turn."""
    shapes = [[_noise_shape(spec, batch) for spec in inputs] for batch in (1, 2)]
    elements = sum(map(math.prod, shapes[0]))
    if elements > _MOST_NOISE:
        raise SurgeryError(
            f"The inputs have {elements} elements, too many to draw. Pin smaller shapes, or give --data."
        )
    for seed in range(2 if elements >= 2**14 else 8):
        rng = np.random.RandomState(seed)  # its stream is the same in every numpy release
        feeds = {}
        for spec, shape in zip(inputs, shapes[seed % 2], strict=True):
            drawn: Array
            if spec.dtype in FLOATS:
                drawn = rng.random_sample(shape) if seed % 2 else rng.standard_normal(shape)
            elif spec.dtype == ir.DataType.UINT8:
                drawn = rng.randint(0, 256, shape)
            else:  # 0 and 1 are valid as indices and as masks; the first sample masks nothing
                drawn = rng.randint(0, 2, shape) if seed else np.ones(shape, np.int64)
            feeds[spec.name] = np.asarray(drawn).astype(str if spec.dtype == ir.DataType.STRING else spec.feed_type)
        yield feeds


def _noise_shape(spec: Input, batch: int) -> tuple[int, ...]:
    if spec.shape is None:
        raise SurgeryError(f"Input '{spec.name}' declares no shape. Give one with --shape, or samples with --data.")
    return tuple(dim if isinstance(dim, int) else _FREE_SIZE if axis else batch for axis, dim in enumerate(spec.shape))


def sample_files(path: Path) -> list[Path]:
    """The files that `data` names, in a fixed order."""
    if path.is_dir():
        found = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _SUFFIXES
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not file.is_dir()
        )
        if not found:
            raise SurgeryError(f"The folder {path} holds no .npz or .npy files. Save samples with numpy.savez.")
        return found
    if not path.exists():
        raise SurgeryError(f"The data {path} does not exist. Name an .npz or .npy file, or a folder of them.")
    if path.suffix.lower() not in _SUFFIXES:
        raise SurgeryError(f"The data {path} is not an .npz or .npy file. Save samples with numpy.savez.")
    return [path]


def read_samples(files: Sequence[Path], inputs: Sequence[Input]) -> Iterator[Feeds]:
    """The samples in the files, read one file at a time."""
    for file in files:
        arrays = _by_input(file, _arrays(file), inputs)
        stacks = {spec.name: _stack(file, _cast(file, arrays[spec.name], spec), spec) for spec in inputs}
        counts = {len(stack) for stack in stacks.values()}
        if len(counts - {1}) > 1 or 0 in counts:
            sizes = ", ".join(f"{len(stack)} of '{name}'" for name, stack in stacks.items())
            raise SurgeryError(f"{file} holds {sizes}. Give every input the same number of samples, at least one.")
        for index in range(max(counts, default=1)):
            yield {name: np.array(stack[index % len(stack)], order="C") for name, stack in stacks.items()}


def _arrays(file: Path) -> Mapping[str, Array]:
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as problem:
        why = "it is not a file of plain arrays" if "pickle" in str(problem) else brief(problem)
        raise SurgeryError(f"Cannot read the data {file}: {why}. Save numeric arrays with numpy.savez.") from None


def _by_input(file: Path, arrays: Mapping[str, Array], inputs: Sequence[Input]) -> Mapping[str, Array]:
    if len(inputs) == 1 == len(arrays):
        return {inputs[0].name: next(iter(arrays.values()))}
    for spec in inputs:
        if "" in arrays:
            names = listing(spec.name for spec in inputs)
            raise SurgeryError(f"{file} holds one array, but the model takes {names}. Use an .npz with those keys.")
        if spec.name not in arrays:
            cure = f"It holds {listing(arrays)}. {suggest(spec.name, arrays)}" if arrays else "It is empty."
            raise SurgeryError(f"{file} has no array for input '{spec.name}'. {cure} Name each array after its input.")
    return arrays


def _cast(file: Path, array: Array, spec: Input) -> Array:
    if array.dtype == spec.feed_type or spec.dtype == ir.DataType.STRING:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(spec.feed_type)
        if spec.dtype in FLOATS or np.array_equal(cast, array):
            return cast
    raise SurgeryError(
        f"{file} holds {array.dtype} values that input '{spec.name}' ({spec.dtype}) cannot take. Convert them."
    )


def _stack(file: Path, array: Array, spec: Input) -> Array:
    """The array with a new first axis that counts samples."""
    if fits(spec.shape, array.shape):
        return array[np.newaxis]
    assert spec.shape is not None
    if fits(spec.shape, (1, *array.shape)):  # no batch axis
        return array[np.newaxis, np.newaxis]
    if array.ndim and fits(spec.shape, array.shape[1:]):
        return array
    batch = spec.shape[0] if len(spec.shape) else None
    if array.ndim and isinstance(batch, int) and batch and fits(spec.shape, (batch, *array.shape[1:])):
        if len(array) % batch == 0:
            return array.reshape(-1, batch, *array.shape[1:])
    raise SurgeryError(
        f"{file} holds a {show(array.shape)} array, but input '{spec.name}' is {show(spec.shape)}. "
        "Give samples of that shape, or several joined along the first axis."
    )
