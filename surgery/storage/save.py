"""Saves a model, inline or with a sidecar (an external data file), so that no failure loses data."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from surgery.errors import SurgeryError, brief
from surgery.graph import wire
from surgery.graph.limits import check_nesting
from surgery.graph.snapshot import Snapshot, proto_tensors, swap_tensors
from surgery.storage.leftovers import ExistingFiles, clear_journals, new_journal, unchanged, written_before
from surgery.storage.paths import as_path, same_file, sidecar_path
from surgery.storage.sidecar import Sidecars
from surgery.storage.transaction import Staged, Transaction, check_destination, file_sha256, transaction

_HASH_DIGITS = 16


@dataclass(frozen=True)
class Companion:
    """A file that is committed together with a model."""

    path: Path
    content: bytes
    executable: bool = False
    disposable: bool = False  # a later save that does not replace it removes it


Hashes = dict[str, str]  # each file's SHA-256 by its path relative to the model's folder; the model comes first


def save_onnx_model(
    model: onnx.ModelProto | ir.Model,
    path: str | os.PathLike[str],
    use_external_data: bool | None = None,
    external_data_name: str | os.PathLike[str] | None = None,
) -> None:
    """Saves a model. After any failure, the files that existed before are intact.

    `use_external_data=None` writes an external data file only if the model exceeds protobuf's 2 GiB limit. That file
    is named after its content's hash, unless `external_data_name` gives a path relative to the model's folder.
    """
    name = None if external_data_name is None else os.fsdecode(external_data_name)
    save_with_companions(model, as_path(path), use_external_data, name)


def check_output(path: Path, name: str | None) -> Path | None:
    """Rejects an unsafe output before anything is written. Returns the sidecar's path, if `name` is given."""
    check_destination(path)
    if name is None:
        return None
    sidecar = sidecar_path(path, name)
    if other := next(_other_users(sidecar, path), None):
        raise SurgeryError(
            f"The external data file {sidecar} holds the weights of {other.name}, which replacing it would corrupt. "
            "Use another name, or give none."
        )
    return sidecar


def save_with_companions(
    model: onnx.ModelProto | ir.Model,
    path: Path,
    external: bool | None,
    name: str | None,
    companions: Callable[..., list[Companion]] = lambda *_: [],
    parts: Mapping[Path, ir.Model] | None = None,
    earlier: Callable[..., ExistingFiles] = lambda *_: ExistingFiles(),
) -> list[Path]:
    """Saves a model, its `parts` and the files that describe them, all or none. Returns their paths.

    `companions` and `earlier` receive the `Hashes` of the model, and then of each part. They are called while
    the folder is locked against other saves.
    """
    fixed = check_output(path, name)
    whole = _Encoded.of(model, path, external, fixed)
    others = [_Encoded.of(part, place, external, None) for place, part in (parts or {}).items()]
    with transaction(path) as work:
        placed: dict[Path, Staged] = {}
        main, hashes = whole.stage(work, placed, name)
        every = {path: hashes}
        for other in others:
            placed[other.path], every[other.path] = other.stage(work, placed, None)
        disposable = [other.path for other in others]
        for companion in companions(*every.values()):
            placed[companion.path] = work.stage(companion.path, [companion.content], executable=companion.executable)
            disposable += [companion.path] * companion.disposable
        known = earlier(*every.values())
        before, journal = written_before(path, known), {}
        if on_record := before | {(each, placed[each].sha256) for each in disposable}:
            place, content = new_journal(path, on_record)
            journal[place] = work.stage(place, [content])
        stale = unchanged(each for each in before if each[0] not in placed and not known.spares(each[0]))
        retire = fixed in placed and _uses_sidecar(path, fixed)
        work.commit(main, journal | placed, retire_main=retire, aside=known.aside, remove=stale)
        if work.durable:
            with contextlib.suppress(OSError):
                for owner in (*every, *{old for old, _ in before if not old.exists()}):
                    _clear_old_sidecars(owner, every.get(owner, {}), known)
                clear_journals(path)
    return [path, *placed]


@dataclass(frozen=True)
class _Encoded:
    path: Path
    snapshot: Snapshot
    inline: list[wire.Piece] | None  # None if its weights are external
    data: list[wire.Piece]

    @classmethod
    def of(cls, model: onnx.ModelProto | ir.Model, path: Path, external: bool | None, fixed: Path | None) -> _Encoded:
        try:
            snapshot = _snapshot(model, path, fixed)
            pieces = [] if external else wire.inline(snapshot)
            if external or (external is None and wire.size(pieces) > wire.PROTOBUF_LIMIT):
                return cls(path, snapshot, None, wire.external(snapshot, "")[1])
            return cls(path, snapshot, pieces, [])
        except (ValueError, TypeError, RuntimeError, NotImplementedError) as problem:
            cause = brief(problem.__cause__ or problem)
            raise SurgeryError(f"The model cannot be written as ONNX: {cause}. Repair it and save again.") from problem

    def stage(self, work: Transaction, placed: dict[Path, Staged], name: str | None) -> tuple[Staged, Hashes]:
        """Stages the model, and adds its sidecar to `placed`."""
        path, location, hashes = self.path, "", {}
        if self.data:
            staged = work.stage(path if name is None else sidecar_path(path, name), wire.chunks(self.data))
            sidecar = sidecar_path(path, name or f"{_stem(path)}.{staged.sha256[:_HASH_DIGITS]}.data")
            location = sidecar.relative_to(path.parent).as_posix()
            placed[sidecar], hashes[location] = staged, staged.sha256
        pieces = wire.external(self.snapshot, location)[0] if self.inline is None else self.inline
        if wire.size(pieces) > wire.PROTOBUF_LIMIT:
            raise SurgeryError("The model exceeds protobuf's 2 GiB limit. Save it with external data.")
        main = work.stage(path, wire.chunks(pieces))
        return main, {path.name: main.sha256} | hashes


def _snapshot(model: onnx.ModelProto | ir.Model, path: Path, fixed: Path | None) -> Snapshot:
    """Returns a model snapshot in which onnx-ir's external tensors are read through checked, open files."""
    if isinstance(model, (ir.Model, onnx.ModelProto)):
        check_nesting(model)  # protobuf could not read back a model that is nested too deeply
    if not isinstance(model, ir.Model):
        return Snapshot.of(model)
    files = Sidecars()
    tensors = (value.const_value for value in model.graph.initializers.values())
    # onnx_ir.load tells only the main graph's tensors where the model is.
    folder = next((t.base_dir for t in tensors if isinstance(t, ir.ExternalTensor) and t.base_dir), "")

    def opened(tensor: ir.TensorProtocol, *, if_replaced: bool = False) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor) or not tensor.nbytes:
            return tensor
        if not tensor.valid():
            raise SurgeryError(f"The file of tensor '{tensor.name}' was overwritten. Load the model again.")
        file = Path(tensor.base_dir or folder, tensor.location).absolute()
        if if_replaced and not (_content_hash(path, file.name) or (fixed is not None and same_file(file, fixed))):
            return tensor
        return files[file].tensor(tensor, tensor.offset or 0, tensor.length)

    # An ExternalTensor opens its file by name, so if this save replaces the file, it reads new bytes at old offsets.
    # Such a tensor is therefore replaced permanently by one that keeps reading the old values.
    swap_tensors(model, lambda tensor: opened(tensor, if_replaced=True))
    with contextlib.ExitStack() as undo:
        swap_tensors(model, opened, undo)
        return Snapshot.of(model)


def _stem(model: Path) -> str:
    """Returns the model's file name, made safe for use as the start of a sidecar's name."""
    return re.sub(r"[:\\]|\.(?=\.)", "_", os.fsencode(model.name)[:200].decode(errors="ignore"))


def _content_hash(model: Path, name: str) -> str | None:
    found = re.fullmatch(rf"{re.escape(_stem(model))}\.([0-9a-f]{{{_HASH_DIGITS}}})\.data", name)
    return found[1] if found else None


def _clear_old_sidecars(model: Path, current: Container[str], earlier: ExistingFiles) -> None:
    """Deletes the sidecars of earlier saves. A file counts as ours only if its name holds the hash of its content."""
    for path in model.parent.iterdir():
        digest = _content_hash(model, path.name)
        if digest is None or path.name in current or path.is_symlink() or not path.is_file():
            continue
        if file_sha256(path).startswith(digest) and not (earlier.spares(path) or any(_other_users(path, model))):
            path.unlink()


def _other_users(sidecar: Path, model: Path) -> Iterator[Path]:
    """Yields the other models in the folder that use this sidecar, such as a backup copy."""
    if sidecar.exists():
        for other in model.parent.iterdir():
            named_as_model = ".onnx" in other.name.lower() or other.name.startswith(model.stem)
            if named_as_model and other != sidecar and not _is_alias(other, model) and _uses_sidecar(other, sidecar):
                yield other


def _is_alias(other: Path, model: Path) -> bool:
    """Returns whether `other` will also refer to the new model once `model` is replaced."""
    return other == model or (other.is_symlink() and not model.is_symlink() and same_file(other, model))


def _uses_sidecar(model: Path, sidecar: Path) -> bool:
    if not model.is_file():
        return False
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[0] != 0x08 or len(content) > wire.PROTOBUF_LIMIT or content.find(os.fsencode(sidecar.name)) < 0:
                return False
            proto = onnx.ModelProto.FromString(content[:])
    except (OSError, ValueError, DecodeError):  # unreadable, empty, or not a model
        return False
    locations = {e.value for tensor in proto_tensors(proto) for e in tensor.external_data if e.key == "location"}
    return any("\0" not in location and same_file(model.parent / location, sidecar) for location in locations)
