"""Reads a target file, whether it comes with the package or is the user's own."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from surgery.dla.target import HIGHEST_MHZ, LOWEST_MHZ, Dla, Module, Parser, Rates, Target, chip_of, runs_on
from surgery.dla.targets import ALIASES, MODULE_NAMES, TARGET_NAMES
from surgery.dla.targets.migration import from_version_1
from surgery.documents.document import Document
from surgery.errors import SurgeryError, suggest
from surgery.options import Location, OptionError, key_of

FORMAT_VERSION = 2
OPTIONAL_KEYS = "dla", "tensorrt"  # `false` says that the target has none, whatever its base has
_MOST_BASES = 16
_ENTRIES = "rejects", "accepts"  # the keys of `dla` whose lists add to those of the base
_SECTIONS = ("dla", Dla), ("parser", Parser), ("rates", Rates), ("module", Module)
_SECTION_OF = {key: section for section, kind in _SECTIONS for key in kind.model_fields if key != "name"}
_KIND, _HINT = "target file", "The shortest one has the single line 'base: orin-jp6'."

TargetLike = str | os.PathLike[str] | Target


def is_file_name(given: str) -> bool:
    return given.strip().lower().endswith((".yaml", ".yml", ".json")) or os.path.basename(given) != given


def load_target(given: TargetLike, folder: Path = Path()) -> Target:
    """Returns the packaged target of this name, or the target in this file, whose path starts at `folder`."""
    if isinstance(given, Target):
        return given
    return _load(os.fspath(given) if isinstance(given, os.PathLike) else str(given), folder, ())


def on_module(target: Target, module: str | None = None, dla_clock: float | None = None) -> Target:
    """Returns the target on another module, or with another DLA clock in MHz, as --module and --dla-clock ask."""
    chosen = target.module
    if module is not None and (named := _module(module)).name != chosen.name:
        if target.chip != "Orin" and chosen.name not in MODULE_NAMES:
            raise SurgeryError(f"The module {named.name} has an Orin, and target {target.name} has not. Leave it out.")
        chosen = named
    if dla_clock is not None:
        if not LOWEST_MHZ <= dla_clock <= HIGHEST_MHZ:
            raise SurgeryError(f"A DLA clock of {dla_clock:g} MHz is not possible. Give it in MHz, such as 1369.")
        chosen = chosen.model_copy(update={"dla_mhz": float(dla_clock)})
    return target.model_copy(update={"module": chosen})


def is_packaged(target: Target) -> bool:
    return target.name in TARGET_NAMES and target == _packaged(target.name)


def target_document(target: Target) -> dict[str, Any]:
    """Returns the content of a target file that gives this target without a base."""
    empty = {key for key in _ENTRIES if target.dla is not None and not getattr(target.dla, key)}
    return {"version": FORMAT_VERSION, **target.model_dump(mode="json", exclude={"dla": empty})}


def target_from(given: Any, name: str, folder: Path = Path(), derived: tuple[Path, ...] = ()) -> Target:
    """Makes a target of a file's content. `derived` are the files that are being read, each the base of the last."""
    if not isinstance(given, Mapping):
        raise OptionError([((), f"A target file is a mapping of keys to values. {_HINT}")])
    keys = _respelled(given, ())
    if (version := keys.pop("version", None)) in (None, 1, "1"):
        keys = from_version_1(keys, _packaged)
    elif version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        sentence = f"This release reads target files up to version {FORMAT_VERSION}, not {version}."
        raise OptionError([(("version",), f"{sentence} Correct it, or upgrade.")])
    if (module := keys.get("module")) is not None:
        keys["module"] = _module_section(module)
    for key in keys:
        if section := _SECTION_OF.get(key):
            raise OptionError([((key,), f"'{key}' belongs in the section '{section}'. Indent it under that key.")])
    if (base := keys.pop("base", None)) is not None:
        try:
            inherited = _load(str(base), folder, derived).model_dump(mode="json") | {"name": name}
        except SurgeryError as problem:
            raise OptionError([(("base",), str(problem))]) from None
        keys = _overridden(inherited, keys, ())
    elif not {"parser", "rates"} <= keys.keys():
        hint = "A pipeline file goes to 'surgery run'." if "input" in keys else "Add a line such as 'base: orin-jp6'."
        raise OptionError([((), f"The key 'base' is missing, which names the target that this one is like. {hint}")])
    keys |= {key: None for key in OPTIONAL_KEYS if keys.get(key) is False}
    return Target.parse({"name": name} | keys, "the target")


def _load(given: str, folder: Path, derived: tuple[Path, ...]) -> Target:
    if is_file_name(given):
        return _read(folder / os.path.expanduser(given), derived)
    word = given.strip().lower().replace("_", "-")
    if (name := ALIASES.get(word, word)) not in TARGET_NAMES:
        hint = f"{suggest(word, [*TARGET_NAMES, *ALIASES])} The name of a target file ends in .yaml."
        raise SurgeryError(f"There is no target '{given}'. {hint}")
    return _packaged(name)


@functools.cache
def _packaged(name: str) -> Target:
    return target_from(_packaged_file(name), name)


def _packaged_file(name: str) -> Any:
    """Every run reads some of these. They need no line numbers, so the quicker parser of libyaml will do."""
    content = Path(__file__).with_name(f"{name}.yaml").read_bytes()
    return yaml.load(content, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)


def _module(given: str) -> Module:
    if (name := _module_name(given)) not in MODULE_NAMES:
        raise SurgeryError(f"There is no module '{given}'. {suggest(name, MODULE_NAMES)}")
    return Module.model_validate({"name": name} | _packaged_file("modules")[name])


def _module_section(given: Any) -> Any:
    """A section that names a packaged module starts from that one's keys. A bare name must be such a module's."""
    if isinstance(given, Mapping):
        keys = _respelled(given, ("module",))
        if (name := _module_name(str(keys.get("name")))) not in MODULE_NAMES:
            return keys
        return (
            _module(name).model_dump() | {key: each for key, each in keys.items() if each is not None} | {"name": name}
        )
    try:
        return _module(str(given)).model_dump()
    except SurgeryError as problem:
        raise OptionError([(("module",), str(problem))]) from None


def _module_name(given: str) -> str:
    return re.sub(r"[\s_]+", "-", given.strip().lower())


def _read(path: Path, derived: tuple[Path, ...]) -> Target:
    document = Document.read(path, _KIND, _HINT)
    if path.resolve() in derived or len(derived) > _MOST_BASES:
        raise SurgeryError(f"{path} is its own base, or the last of over {_MOST_BASES} bases. Name a packaged target.")
    try:
        target = target_from(document.data, name_of(path), path.parent, (*derived, path.resolve()))
        _check_op_names(target)
        return target
    except OptionError as problem:
        raise document.explain(problem) from None


def name_of(path: Path) -> str:
    """Returns the name of the target in this file, unless the file gives one."""
    return re.sub(r"[^\w.+-]+", "-", path.stem).lstrip(".+-")[:100] or "target"


def _respelled(given: Mapping[str, Any], where: Location) -> dict[str, Any]:
    keys = {key_of(key): value for key, value in given.items()}
    if len(keys) != len(given):
        raise OptionError([(where, "One key is given twice, in two spellings. Keep one.")])
    return keys


def _overridden(inherited: Any, given: Any, where: Location) -> Any:
    """A section keeps the keys that it does not give, and a list of the parser's is edited instead of replaced."""
    if given is None:  # a key with nothing after it is as good as absent
        return inherited
    if where == ("dla",) and inherited is None and given is not False:
        raise OptionError([(where, "The base has no DLA. Name one that has, such as orin-jp6.")])
    if isinstance(inherited, dict) and isinstance(given, Mapping):
        keys = _respelled(given, where)
        return inherited | {key: _overridden(inherited.get(key), each, (*where, key)) for key, each in keys.items()}
    if isinstance(inherited, list) and where[0] == "dla":
        return [*(given if isinstance(given, list) else [given]), *inherited]
    if not isinstance(inherited, list) or where[0] != "parser":
        return given
    edits = _respelled(given, where) if isinstance(given, Mapping) else {}
    if not edits or edits.keys() - {"add", "remove"}:
        sentence = f"The base has a list for '{where[-1]}'. Say how it changes, as in {{add: [A, B], remove: [C]}}."
        raise OptionError([(where, sentence)])
    add, remove = (each if isinstance(each := edits.get(key) or [], list) else [each] for key in ("add", "remove"))
    if absent := [each for each in remove if each not in inherited]:
        raise OptionError([(where, f"The base does not list {absent[0]!r}. {suggest(str(absent[0]), inherited)}")])
    return [each for each in inherited if each not in remove] + add


def _check_op_names(target: Target) -> None:
    """A misspelt op or attribute would silently match nothing."""
    import onnx.defs  # only for a user's file, so that a mistake in a pipeline file need not wait for onnx

    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    op_types = {each.name for each in schemas}
    known = op_types | {f"{each.name}.{name}" for each in schemas for name in each.attributes}
    for key, listed in target.parser:
        # A packaged target may name ops that are newer than the installed onnx.
        if isinstance(listed, frozenset) and (unknown := listed - known):
            if unknown := unknown.difference(*(getattr(_packaged(name).parser, key) for name in TARGET_NAMES)):
                raise OptionError([(("parser", key), f"ONNX has no '{min(unknown)}'. {suggest(min(unknown), known)}")])
    for key in _ENTRIES if target.dla else ():
        for index, entry in enumerate(getattr(target.dla, key)):
            ops = (each for each in (entry.op, entry.where.after, entry.where.before) if each is not None)
            if (op := next((each for each in ops if each not in op_types), None)) is not None:
                raise OptionError([(("dla", key, index), f"ONNX has no '{op}'. {suggest(op, op_types)}")])


def target_for(version: str, device: str = "") -> Target | None:
    """Returns the packaged DLA target that has this TensorRT, and this chip if the device's name tells."""
    fitting = [target for target in map(_packaged, TARGET_NAMES) if target.dla is not None and runs_on(target, version)]
    fitting.sort(key=lambda target: version.startswith(target.never_shipped))
    return next((target for target in fitting if device and target.chip == chip_of(device)), next(iter(fitting), None))


def nearest_target(version: str, device: str) -> Target:
    """Returns what `target_for` does, or else the DLA target of the latest earlier release, or of the first of all."""
    starts = sorted({each.releases[0] for each in map(_packaged, TARGET_NAMES) if each.dla is not None})
    major, minor = max((each for each in starts if each <= tuple(map(int, version.split(".")))), default=starts[0])
    found = target_for(version, device) or target_for(f"{major}.{minor}", device)
    assert found is not None
    return found
