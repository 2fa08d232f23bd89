"""The files that a board needs to build models and to run samples through them, and the outputs that it returns."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from surgery.deploy.board.connection import OUTPUTS, RUN_LOG, SCRIPT
from surgery.deploy.converted import bound_tensors
from surgery.deploy.plan import BuildPlan
from surgery.deploy.planning import BuildUnit
from surgery.deploy.script import Job, script_for
from surgery.deploy.trtexec import timing_flags
from surgery.errors import SurgeryError, brief
from surgery.graph.constants import Array
from surgery.graph.scratch import scratch_errors
from surgery.inference.packing import Packed, packed_size
from surgery.quant.cache import CACHE_SUFFIX, encode_cache
from surgery.storage.save import Companion, Hashes, save_with_companions

STEM, TIMING_CACHE = "net", "net.timing.cache"  # on the board
Tensors = Mapping[str, Array]
_ONCE = "--iterations=1", "--duration=0", "--warmUp=0"
_NOT_JSON = re.compile(rb"(?<=[\s,\[])(-?nan|-?inf)(?=[\s,\]])")


def pack(units: Sequence[BuildUnit], folder: Path, samples: Sequence[Tensors] = ()) -> list[Path]:
    """Writes the files into `folder`, under fixed names, and returns their paths. `samples` are for the first unit."""
    plans = [replace(each.plan, timing_cache=each.plan.timing_cache and TIMING_CACHE) for each in units]
    first, *others = paths = [folder / f"{STEM}{unit.tag}.onnx" for unit in units]
    runs = [_run(units[0], number, feeds, folder) for number, feeds in enumerate(samples)]

    def companions(*hashes: Hashes) -> list[Companion]:
        jobs = [Job(path.stem, plan, own) for path, plan, own in zip(paths, plans, hashes, strict=True)]
        script = "".join([script_for(jobs, STEM + CACHE_SUFFIX), *(command for command, _ in runs)])
        made = [Companion(folder / SCRIPT, script.encode(errors="surrogateescape"))]
        if (int8 := next((plan.int8 for plan in plans if plan.int8), None)) is not None:
            made.append(Companion(folder / (STEM + CACHE_SUFFIX), encode_cache(int8.scales, plans[0].target)))
        if cache := timing_cache(units[0].plan):
            made.append(Companion(folder / TIMING_CACHE, cache))
        return made

    rest = {path: unit.model for path, unit in zip(others, units[1:], strict=True)}
    return [
        *save_with_companions(units[0].model, first, None, None, companions, rest),
        *(p for _, own in runs for p in own),
    ]


def _run(unit: BuildUnit, number: int, feeds: Tensors, folder: Path) -> tuple[str, list[Path]]:
    """Writes one sample as trtexec reads it: raw, in each binding's type and format. Returns the command and files."""
    files: dict[str, Path] = {}
    for index, tensor in enumerate(bound_tensors(unit.model.graph.inputs, unit.plan.inputs, unit.plan.target)):
        if re.search(r"[,'*]", tensor.name):
            raise SurgeryError(f"trtexec cannot feed the input {tensor.name!r}. Rename it, or give --no-verify.")
        array = feeds[tensor.name]
        packed = Packed(tensor, array.shape, np.zeros(packed_size(tensor, array.shape), np.uint8))
        packed.write(array)
        files[tensor.name] = folder / f"{number}.{index}.raw"
        with scratch_errors():
            packed.memory.tofile(files[tensor.name])
    shapes = {name: feeds[name].shape for name in unit.plan.profile}
    words = [f"--loadEngine=./{STEM}{unit.tag}.engine", *timing_flags(unit.plan, shapes), *_ONCE]
    words += ["--loadInputs=" + ",".join(f"'{name}':./{path.name}" for name, path in files.items())] * bool(files)
    words += [f"--exportOutput=./{number}{OUTPUTS}"]
    return f'"$trtexec" {shlex.join(words)} >>./{RUN_LOG} 2>&1 || rm -f ./{number}{OUTPUTS}\n', list(files.values())


def outputs_in(content: bytes, unit: BuildUnit) -> dict[str, Array]:
    """Reads what --exportOutput wrote: values in NCHW order, INT8 as levels, and NaN and infinity as bare words."""
    words = {b"nan": b"NaN", b"-nan": b"NaN", b"inf": b"Infinity", b"-inf": b"-Infinity"}
    content = (
        _NOT_JSON.sub(lambda found: words[found[0]], content) if b"nan" in content or b"inf" in content else content
    )
    rows, found = {row["name"]: row for row in json.loads(content)}, {}
    for tensor in bound_tensors(unit.model.graph.outputs, unit.plan.outputs, unit.plan.target):
        row, is_float = rows[tensor.name], tensor.scale is not None or np.dtype(tensor.dtype).kind == "f"
        shape = [int(size) for size in re.findall(r"\d+", row["dimensions"])]
        array = np.array(row["values"], np.float32 if is_float else tensor.dtype).reshape(shape)
        found[tensor.name] = array if tensor.scale is None else array * np.float32(tensor.scale)
    return found


def timing_cache(plan: BuildPlan) -> bytes | None:
    """Returns the content of the plan's timing cache: empty if the file does not exist yet, None if there is none."""
    if (path := plan.timing_cache) is None:
        return None
    try:
        content = Path(path).read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as problem:
        raise SurgeryError(f"Cannot read the timing cache {path}: {brief(problem)}. Name another file.") from None
    if content and b"\0" not in content:  # TensorRT would start a new cache, which would replace this file
        raise SurgeryError(f"{path} is a text file, not a timing cache. Name another file.")
    return content
