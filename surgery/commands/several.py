"""Estimates several models for one board. Each flag applies to the models that it fits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from surgery.commands.estimate import Estimated, estimate_opened, make_estimable, precision_of
from surgery.commands.milliseconds import conditions
from surgery.commands.opening import OpenedModel, open_model
from surgery.commands.sharing import board_of
from surgery.deploy.needs import read_build_needs
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target, on_module
from surgery.errors import SurgeryError, listing
from surgery.graph.shapes import dynamic_inputs, fits, show
from surgery.passes.selection import is_named
from surgery.storage.load import Source, load_source

Shape = tuple[str, Sequence[int]]  # an input's name, and its sizes


@dataclass(frozen=True)
class Several:
    models: Sequence[Estimated]  # one for each path
    notices: Sequence[str]  # with those of the models


def estimate_several(
    paths: Sequence[str], *, target: str | None = None, module: str | None = None, dla_clock: float | None = None,
    shapes: Sequence[Shape] = (), data: str | None = None, precision: Literal["fp16", "int8"] | None = None,
    gpu: Sequence[str] = (), keep_fp16: Sequence[str] = (), gpu_fallback: bool = True,
) -> Several:  # fmt: skip
    """A file that is listed several times is read once. Raw exports are taken for the converted models' board."""
    first: dict[str, str] = {}
    files = [first.setdefault(os.path.realpath(path), path) for path in paths]
    sources = {path: load_source(path) for path in first.values()}
    made_for = {path: its_own for path, source in sources.items() if (its_own := _converted_for(source))}
    platform = _common_target(made_for, target, module, dla_clock)
    if len(paths) > (most := board_of(platform).most_streams):
        raise SurgeryError(
            f"estimate tries every assignment, so it takes at most {most} models, not {len(paths)}. "
            "Leave out the lightest ones."
        )
    opened, notices = _opened(sources, platform, shapes, data)
    in_int8 = [path for path, each in opened.items() if (precision or precision_of(each)) == "int8"]
    if keep_fp16 and not in_int8:
        raise SurgeryError(
            "--keep-fp16 keeps layers out of INT8, and none of the models is INT8. Add --precision int8."
        )
    to_gpu = {path: _matching(gpu, each) for path, each in opened.items()}
    to_fp16 = {path: _matching(keep_fp16, opened[path]) for path in in_int8}
    for patterns, used, models in ((gpu, to_gpu, "any model"), (keep_fp16, to_fp16, "any INT8 model")):
        idle = (pattern for pattern in patterns if not any(pattern in each for each in used.values()))
        notices += (f"The pattern '{pattern}' matches no node of {models}." for pattern in idle)
    found = {}
    for path, each in opened.items():
        own = made_for.get(path, platform)
        stays_off = own.dla is None and platform.dla is not None
        with _about(path):
            found[path] = estimate_opened(
                replace(each, needs=None) if stays_off else each, precision=precision, gpu=to_gpu[path],
                keep_fp16=to_fp16.get(path, ()), gpu_fallback=gpu_fallback or stays_off,
            )  # fmt: skip
        if stays_off:
            found[path] = replace(found[path], obstacle=f"it was converted for target {own.name}")
        notices += (f"{path}: {sentence}" for sentence in found[path].notices)
        if own.module.name != platform.module.name:
            notices.append(f"{path} was converted for {own.module.name}. The estimate is for {platform.module.name}.")
    return Several([found[file] for file in files], notices)


def _converted_for(source: Source) -> Target | None:
    with contextlib.suppress(SurgeryError):  # opening the model gives the notice
        return needs.target if (needs := read_build_needs(source)) else None
    return None


def _common_target(
    made_for: Mapping[str, Target], target: str | None, module: str | None, dla_clock: float | None
) -> Target:
    """A model that was converted for the GPU alone fits any board, so it has no say."""
    boards = {path: each for path, each in made_for.items() if each.dla is not None}
    if target is not None or not boards:
        return on_module(load_target(DEFAULT_TARGET if target is None else target), module, dla_clock)
    (path, board), *others = ((path, on_module(each, module, dla_clock)) for path, each in boards.items())
    for other_path, other in others:
        if other != board:
            own, others_own = boards[path], boards[other_path]
            raise SurgeryError(
                f"The models share one board, but {path} was converted for {own.name} ({conditions(own)}), and "
                f"{other_path} for {others_own.name} ({conditions(others_own)}). Convert them for the same board, or "
                f"say which one to estimate for with {_flag_that_settles(board, other)}."
            )
    return board


def _flag_that_settles(one: Target, other: Target) -> str:
    if other.model_copy(update={"module": one.module}) != one:
        return "--target"
    if one.module.name != other.module.name:
        return "--module"
    return "--dla-clock" if one.module.dla_mhz != other.module.dla_mhz else "--target"


def _opened(
    sources: Mapping[str, Source], platform: Target, shapes: Sequence[Shape], data: str | None
) -> tuple[dict[str, OpenedModel], list[str]]:
    """Also returns the notices about the flags. `data` is for the models that `shapes` leaves dynamic."""
    fitting = {path: [each for each in shapes if _takes(source, each)] for path, source in sources.items()}
    for name, sizes in shapes:
        if not any((name, sizes) in each for each in fitting.values()):
            inputs = (
                f"'{value.name}' {show(value.shape)} in {path}"
                for path, source in sources.items()
                for value in source.model.graph.inputs
                if not value.is_initializer()
            )
            raise SurgeryError(
                f"--shape {name}={'x'.join(map(str, sizes))} fits no model. Give the name of an input, and change only "
                f"its dynamic sizes. The inputs are {listing(inputs, 12)}."
            )
    opened, needs_data = {}, False
    for path, source in sources.items():
        with _about(path):
            pinned = dict(fitting[path])
            if twice := [name for name, sizes in fitting[path] if pinned[name] != sizes]:
                raise SurgeryError(f"--shape gives '{twice[0]}' two shapes that fit. Keep one.")
            is_dynamic = any(value.name not in pinned for value in dynamic_inputs(source.model))
            opened[path] = open_model(
                source, platform, pinned, data if is_dynamic else None, module=None, dla_clock=None
            )
            make_estimable(source.model)
            needs_data |= is_dynamic
    return opened, ["--data is not used, because no input is dynamic."] * (data is not None and not needs_data)


def _takes(source: Source, shape: Shape) -> bool:
    return any(value.name == shape[0] and fits(value.shape, shape[1]) for value in source.model.graph.inputs)


def _matching(patterns: Sequence[str], opened: OpenedModel) -> list[str]:
    return [pattern for pattern in patterns if any(is_named(node, [pattern]) for node in opened.model.graph)]


@contextlib.contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except SurgeryError as problem:
        raise SurgeryError(f"{path}: {problem}") from None
