"""Opens a safetensors, NumPy or PyTorch checkpoint, and reads its tensors lazily by name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from surgery.errors import SurgeryError, brief, listing, suggest
from surgery.graph.constants import Array
from surgery.storage.arrays import open_arrays
from surgery.storage.paths import as_path
from surgery.storage.pickles import CodeError, Inert, Stored, read_legacy, read_zipped
from surgery.storage.sidecar import LFS_POINTER

_MAX_ENTRIES, _MAX_DEPTH = 10**6, 64
_WRAPPERS = {"state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights", "ema", "params"}
_TRAINING = ("optim", "lr_sched", "scheduler", "scaler", "grad_scaler", "amp", "rng", "callbacks", "loops", "hyper_par")
_FORMATS = "Give a .safetensors file, an .npz, or a state_dict that torch.save wrote."


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, Stored]
    notes: tuple[str, ...] = ()  # sentences about the entries that were skipped

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape

    def read(self, name: str) -> Array:
        with _reading(self.path):
            array = self.tensors[name].read()
            if array.dtype.kind in "OSUMmc" or array.dtype.names:
                raise ValueError(f"'{name}' does not hold real numbers")
        return array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.byteorder == ">" else array

    def renamed(self, rename: Callable[[str], str]) -> Checkpoint:
        owners: dict[str, str] = {}
        for old in self.tensors:
            if (other := owners.setdefault(new := rename(old), old)) != old:
                raise SurgeryError(
                    f"The rules would rename both '{other}' and '{old}' of {self.path.name} to '{new}'. Narrow them."
                )
        return replace(self, tensors={new: self.tensors[old] for new, old in owners.items()})


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    path = as_path(path)
    if not path.exists():
        others = [other.name for other in path.parent.glob(f"*{path.suffix}") if other.is_file()]
        fix = suggest(path.name, others) if others else "Check the path."
        raise SurgeryError(f"The checkpoint {path} does not exist. {fix}")
    if not path.is_file():
        raise SurgeryError(f"The checkpoint {path} is not a regular file. {_FORMATS}")
    return path


@contextlib.contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], key: str | None = None, *, lenient: bool = False
) -> Iterator[Checkpoint]:
    """Opens a checkpoint, detecting its format. `key` picks one set of weights, and may be absent if `lenient`."""
    path = find_checkpoint(path)
    with contextlib.ExitStack() as stack:
        with _reading(path):
            tensors, notes = _weights_in(_content(path, stack), key, path, lenient=lenient)
        if not tensors:
            raise SurgeryError(f"The checkpoint {path} holds no tensor. {_FORMATS}")
        yield Checkpoint(path, tensors, notes)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SurgeryError:
        raise
    except CodeError as call:
        raise SurgeryError(
            f"The checkpoint {path} asks to run {call}, and no code in a checkpoint is ever run. "
            "If you trust the file, load it in PyTorch and save only the model's state_dict()."
        ) from None
    except Exception as problem:  # a damaged pickle can raise any exception
        why = f"it lacks {problem}" if isinstance(problem, KeyError) else brief(problem)
        raise SurgeryError(f"Cannot read the checkpoint {path}: {why}. Copy or save it again. {_FORMATS}") from None


def _content(path: Path, stack: contextlib.ExitStack) -> Any:
    file = stack.enter_context(path.open("rb"))
    head = file.read(len(LFS_POINTER))
    file.seek(0)
    if head == LFS_POINTER:
        raise SurgeryError(f"{path} is a Git LFS pointer, not the checkpoint. Run 'git lfs pull'.")
    if head[8:9] == b"{":
        return _safetensors(path, stack)
    if head.startswith(b"PK"):
        return _zipped(path, file, stack)
    if head.startswith(b"\x80"):
        return read_legacy(file)
    raise SurgeryError(f"{path} is {'not a checkpoint of a known kind' if head else 'empty'}. {_FORMATS}")


def _safetensors(path: Path, stack: contextlib.ExitStack) -> dict[str, Stored]:
    from safetensors import safe_open

    file: Any = stack.enter_context(safe_open(path, "numpy"))
    return {
        name: Stored(tuple(file.get_slice(name).get_shape()), functools.partial(file.get_tensor, name))
        for name in file.keys()  # noqa: SIM118  (the file is not a mapping)
    }


def _zipped(path: Path, file: IO[bytes], stack: contextlib.ExitStack) -> Any:
    archive = stack.enter_context(zipfile.ZipFile(file))
    names = archive.namelist()
    if index := next((name for name in names if name.endswith("/data.pkl") and name.count("/") == 1), None):
        return read_zipped(archive, index)

    def read(name: str) -> Array:
        with archive.open(f"{name}.npy") as member:
            array: Array = np.lib.format.read_array(member, allow_pickle=False)
        return array

    with open_arrays(path, "checkpoint") as arrays:
        return {name: Stored(array.shape, functools.partial(read, name)) for name, array in arrays.items()}


def _weights_in(
    content: Any, key: str | None, path: Path, *, lenient: bool
) -> tuple[dict[str, Stored], tuple[str, ...]]:
    """Returns the weights without training state or wrapper keys such as "state_dict", and notes on the omissions."""
    found = dict(_leaves(content, (), itertools.count()))
    if key is not None:
        joined, prefix = _joined(found), key.removesuffix(".") + "."
        if chosen := {name.removeprefix(prefix): each for name, each in joined.items() if name.startswith(prefix)}:
            return chosen, ()
        if not lenient:
            raise SurgeryError(f"{path} has no key '{key}'. {suggest(key, {name.split('.')[0] for name in joined})}")
    skipped: dict[str, None] = {}
    while True:
        nested = {keys[0] for keys in found if len(keys) > 1}
        training = {name for name in nested if name.lower().startswith(_TRAINING)}
        if not nested - training:
            break
        lone = {keys[0] for keys, each in found.items() if len(keys) == 1 and _is_training_state(keys[0], each)}
        beside = lone if nested & _WRAPPERS else set()
        skipped |= dict.fromkeys(sorted(training | beside))
        found = {keys: each for keys, each in found.items() if keys[0] not in training | beside}
        (first, *others) = {keys[0] for keys in found}
        if others or first not in _WRAPPERS:
            break
        found = {keys[1:]: each for keys, each in found.items()}
    notes = (f"Skipped as training state in {path.name}: {listing(skipped)}.",) if skipped else ()
    return _joined(found), notes


def _is_training_state(name: str, tensor: Stored) -> bool:
    """Returns whether a tensor beside a state dict is training state, such as the loss."""
    return not tensor.shape or "rng" in name.lower()


def _joined(found: Mapping[tuple[str, ...], Stored]) -> dict[str, Stored]:
    joined = {".".join(keys): tensor for keys, tensor in found.items()}
    if len(joined) < len(found):
        raise ValueError("two of its tensors have the same name")
    return joined


def _leaves(item: Any, keys: tuple[str, ...], visits: Iterator[int]) -> Iterator[tuple[tuple[str, ...], Stored]]:
    if next(visits) > _MAX_ENTRIES or len(keys) > _MAX_DEPTH:
        raise ValueError(f"it has over {_MAX_ENTRIES:,} entries, or over {_MAX_DEPTH} levels")
    if isinstance(item, Stored):
        yield keys, item
    elif isinstance(item, Inert) and isinstance(item.state, dict) and "_modules" in item.state:
        own = {name: each for name, each in _module_entries(item.state) if isinstance(each, Stored)}
        yield from (((*keys, name), each) for name, each in own.items())
        for name, child in item.state["_modules"].items():
            for inner, each in _leaves(child, (*keys, str(name)), visits):
                yield (*keys, ".".join(inner[len(keys) :])), each
    else:
        entries = vars(item).get("items", {}) if isinstance(item, Inert) else item
        if isinstance(entries, (dict, list, tuple)):
            for name, child in entries.items() if isinstance(entries, dict) else enumerate(entries):
                yield from _leaves(child, (*keys, str(name)), visits)


def _module_entries(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the entries that a pickled module's own parameters and buffers would have in its state_dict."""
    transient = state.get("_non_persistent_buffers_set", ())
    yield from state["_parameters"].items()
    yield from ((name, each) for name, each in state["_buffers"].items() if name not in transient)
