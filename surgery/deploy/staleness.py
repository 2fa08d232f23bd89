"""Recording which model an engine is built from, and finding the engines that a new conversion makes stale."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from surgery.deploy.companions import PART_TAG, relative, stem_of
from surgery.deploy.engine_record import STALE, EngineRecord, read_engine_record
from surgery.deploy.manifest import Manifest
from surgery.deploy.needs import BuildNeeds, needs_in
from surgery.deploy.planning import ENGINE_SUFFIXES, with_suffix
from surgery.deploy.script import LAYERS, LOG, TIMES
from surgery.errors import SurgeryError
from surgery.inference.engine_files import RECORD_SUFFIX, record_path
from surgery.storage.paths import same_file
from surgery.storage.save import Companion


def engine_record_of(model: Path, hashes: Mapping[str, str], needs: BuildNeeds, folder: Path) -> EngineRecord:
    """Returns the record for an engine in `folder`. `hashes` are those of the model's files, the model first."""
    path = relative(os.path.join(os.path.realpath(model.parent), model.name), Path(os.path.realpath(folder)))
    return EngineRecord(path, next(iter(hashes.values())), needs.conversion(hashes.values()))


def record_for(
    engine: Companion, model: Path, hashes: Mapping[str, str], needs: BuildNeeds, overrides: Sequence[str] = ()
) -> Companion:
    record = replace(engine_record_of(model, hashes, needs, engine.path.parent), overrides=tuple(overrides))
    return Companion(record_path(engine.path), record.encode(hashlib.sha256(engine.content).hexdigest()).encode())


def stale_engines(model: Path, conversions: Collection[str], replaced: Collection[Path]) -> list[Path]:
    """Returns the engines that could be mistaken for those of a new model, which is about to be saved as `model`.

    `conversions` are the new model's and its parts'. `replaced` are the engines that the run itself writes.
    """
    stem, (earlier, built) = re.escape(stem_of(model)), _earlier_run(model)
    usual = re.compile(rf"{stem}(?:{PART_TAG})?(?:{'|'.join(map(re.escape, ENGINE_SUFFIXES))})")
    names = sorted(os.listdir(model.parent))
    named = [*(model.with_name(name) for name in names if usual.fullmatch(name)), *replaced]
    recorded = [model.parent / name.removesuffix(RECORD_SUFFIX) for name in names if name.endswith(RECORD_SUFFIX)]

    def is_stale(engine: Path) -> bool:
        if (record := read_engine_record(engine)) is None:  # it can only be of the model that was there before
            return engine in (*named, *built) and earlier != set(conversions)
        source = engine.parent / record.model
        is_ours = source.name == model.name or re.fullmatch(rf"{stem}{PART_TAG}\.onnx", source.name)
        of_this_model = bool(is_ours) and same_file(source.parent, model.parent)
        return (engine in named or of_this_model) and record.conversion not in conversions

    stale: list[Path] = []
    for engine in dict.fromkeys((*named, *built, *recorded)):
        waiting = engine.is_file() and STALE not in engine.name and not any(_is_same_entry(engine, e) for e in stale)
        stale += [engine] if waiting and is_stale(engine) else []
    return stale


def moves_aside(engines: Collection[Path]) -> dict[Path, Path]:
    """Returns an unused name for each engine, with the same number for its record and its logs."""
    moves: dict[Path, Path] = {}
    for engine in engines:
        logs = (with_suffix(engine, suffix) for suffix in (LOG, LAYERS, TIMES))
        own = [path for path in (engine, *logs) if path.is_file() and not any(_is_same_entry(path, e) for e in moves)]
        moves |= next(each for each in _numbered(engine, own) if not any(map(os.path.lexists, each.values())))
    return {path: aside for path, aside in moves.items() if path.is_file()}


def _numbered(engine: Path, files: Collection[Path]) -> Iterator[dict[Path, Path]]:
    for number in itertools.count(1):
        names = {path: path.with_name(f"{path.name}{STALE}{number}") for path in files}
        yield names | {record_path(engine): record_path(names[engine])}


def _is_same_entry(one: Path, other: Path) -> bool:
    """Returns whether two paths name the same directory entry. A link to a file is a different entry."""
    return one.name == other.name and same_file(one.parent, other.parent)


def _earlier_run(model: Path) -> tuple[set[str], list[Path]]:
    """Returns the conversion hashes in the existing manifest, and the engine that its run built at a given path."""
    with contextlib.suppress(SurgeryError):
        if (manifest := Manifest.beside(model)) is not None:
            needs, files = needs_in(manifest, model), [manifest.output, *manifest.parts]
            conversions = {needs.conversion([each.sha256, *each.external_data.values()]) for each in files}
            given = manifest.given_engine(model) if manifest.engine else None
            return conversions, [given] if given else []
    return set(), []
