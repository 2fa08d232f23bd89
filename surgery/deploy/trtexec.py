"""Translates a build plan into the flags of the target's trtexec, and reports what those cannot express."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from surgery.deploy.bindings import Binding
from surgery.deploy.options import FORMATS, MIB
from surgery.deploy.plan import BuildPlan
from surgery.dla.target import Release
from surgery.errors import SurgeryError, listing
from surgery.graph.names import addressable
from surgery.quant.cache import CACHE_SUFFIX

_MOST_ARGUMENT = 120_000  # bytes; Linux rejects a single argument of 128 KiB
_POOLS = {
    "dla_sram": "dlaSRAM", "dla_local_dram": "dlaLocalDRAM", "dla_global_dram": "dlaGlobalDRAM",
    "workspace": "workspace",
}  # fmt: skip
_TYPES_BEFORE_10 = ("fp32", "fp16", "int8", "int32")


def trtexec_flags(plan: BuildPlan, cache: str = "net" + CACHE_SUFFIX) -> list[str]:
    flags = [*_devices(plan), *_precision(plan, cache), *_constraints(plan), *_rest(plan)]
    return [*flags, plan.target.build_only_flag, "--verbose"]


def timing_flags(plan: BuildPlan, shapes: Mapping[str, Sequence[int]] | None = None) -> list[str]:
    """Returns the flags for running the built engine, by default at its profile's usual shapes."""
    listed = _listed(shapes) if shapes else _shapes(plan, "opt")
    return [*[f"--useDLACore={plan.dla_core}"] * plan.use_dla, *[f"--shapes={listed}"] * bool(plan.profile)]


def _devices(plan: BuildPlan) -> Iterator[str]:
    if plan.use_dla:
        yield f"--useDLACore={plan.dla_core}"
        yield from ["--allowGPUFallback"] * plan.gpu_fallback
        yield from ["--buildDLAStandalone"] * plan.standalone


def _precision(plan: BuildPlan, cache: str) -> Iterator[str]:
    if plan.target.strongly_typed:
        yield "--stronglyTyped"
    else:
        flags = {"--fp16": plan.fp16, "--bf16": plan.bf16, "--int8": plan.quantized}
        yield from (flag for flag, on in flags.items() if on)
    if plan.int8 is not None:
        yield f"--calib=./{cache}"


def layer_flags(plan: BuildPlan) -> dict[str, dict[str, str]]:
    """Returns, for each flag that constrains layers, each node's constraint by the name of its first layer."""
    devices = dict.fromkeys(plan.gpu_nodes if plan.target.layer_device_flag else (), "GPU")
    flags = {"--layerPrecisions": plan.precisions, "--layerDeviceTypes": devices}
    return {flag: plan.layers.first_layers(words) for flag, words in flags.items() if words}


def needs_lookup(plan: BuildPlan, name: str) -> bool:
    """Returns whether the node has further layers that no wildcard can match, whose names the script must look up."""
    return name in plan.layers.several and not (plan.target.wildcards and plan.layers.has_own_prefix(name))


def _constraints(plan: BuildPlan) -> Iterator[str]:
    yield from ["--precisionConstraints=obey"] * bool(plan.precisions)
    for flag, words in layer_flags(plan).items():
        wild = {f"{n}_*": word for n, word in words.items() if n in plan.layers.several and not needs_lookup(plan, n)}
        yield f"{flag}=" + ",".join(f"{name}:{word}" for name, word in (words | wild).items())


def _rest(plan: BuildPlan) -> Iterator[str]:
    for flag, bindings in (("--inputIOFormats", plan.inputs), ("--outputIOFormats", plan.outputs)):
        if bindings:
            yield f"{flag}={_formats(plan, bindings)}"
    if plan.pools:  # in MiB, the one unit that every release takes
        sizes = (f"{_POOLS[pool]}:{Decimal(size) / MIB:f}" for pool, size in plan.pools.items())
        yield "--memPoolSize=" + ",".join(sizes)
    yield from ["--sparsity=enable"] * plan.sparsity
    if plan.timing_cache is not None:
        yield f"--timingCacheFile=./{os.path.basename(plan.timing_cache)}"
    if plan.profile:
        yield from (f"--{end}Shapes={_shapes(plan, end)}" for end in ("min", "opt", "max"))


def _formats(plan: BuildPlan, bindings: Sequence[Binding]) -> str:
    """Returns the value of an I/O formats flag. From TensorRT 11, a format has no type."""
    typed = plan.target.releases[0] < (11, 0)
    return ",".join(f"{each.dtype}:" * typed + {"linear": "chw"}.get(each.format, each.format) for each in bindings)


def _shapes(plan: BuildPlan, end: str) -> str:
    return _listed({name: getattr(sizes, end) for name, sizes in plan.profile.items()})


def _listed(shapes: Mapping[str, Sequence[int]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def newest_format(plan: BuildPlan) -> tuple[Release, str]:
    """Returns the first release whose trtexec knows all of the plan's formats, and the format that asks for it."""
    words = (each.format for each in (*plan.inputs, *plan.outputs))
    return max(((FORMATS[word].in_trtexec, word) for word in words), default=((0, 0), ""))


def script_errors(plan: BuildPlan) -> list[str]:
    """Returns the reasons why trtexec cannot build the plan correctly. The script stops with these messages."""
    target, found = plan.target, []
    constrained = dict.fromkeys(name for words in layer_flags(plan).values() for name in words)
    if unreadable := [name for name in constrained if name != addressable(name)]:
        found.append(
            f"trtexec cannot address {listing(map(repr, unreadable))}. Add the simplify pass, which renames such nodes."
        )
    if plan.partly_named:
        found.append(
            f"trtexec cannot keep all of {listing(map(repr, plan.partly_named))} in FP32, because TensorRT gives some "
            "of its layers no name, so the script will not build. Run 'surgery build' on the board, which reaches "
            "every layer, or cut that node off with the extract pass."
        )
    if unreadable := [name for name in plan.profile if name != addressable(name)]:
        found.append(f"trtexec cannot give a profile to {listing(map(repr, unreadable))}. Rename that input.")
    untyped = [each.name for each in (*plan.inputs, *plan.outputs) if each.dtype not in _TYPES_BEFORE_10]
    if untyped and target.releases[0] < (10, 0):
        found.append(f"trtexec {target.tensorrt} cannot express the type of {listing(untyped)}. Give no formats.")
    return found


def script_limits(plan: BuildPlan) -> list[str]:
    """Returns a sentence for each thing that the plan asks for and the script cannot do."""
    target, limits = plan.target, script_errors(plan)
    if not target.layer_device_flag and (unconstrained := [n for n in plan.gpu_nodes if n not in plan.fp32_nodes]):
        limits.append(
            f"trtexec {target.tensorrt} has no --layerDeviceTypes, "
            f"so the build script cannot keep {listing(unconstrained)} on the GPU."
        )
    if (newest := newest_format(plan))[0] > target.releases[0]:
        (major, minor), word = newest
        limits.append(f"trtexec has the format {word} only from TensorRT {major}.{minor}, so the script needs that.")
    if plan.standalone and target.standalone_needs_patch:
        limits.append(
            f"JetPack's trtexec {target.tensorrt} has no --buildDLAStandalone, which the script passes. "
            "Set TRTEXEC to one that has the patch from NVIDIA's cuDLA-samples."
        )
    if any(len(flag.encode(errors="surrogateescape")) > _MOST_ARGUMENT for flag in trtexec_flags(plan)):
        limits.append("The script names more layers than fit on a command line. Use 'surgery build' on the board.")
    if plan.dynamic_inputs:
        names = listing(map(repr, plan.dynamic_inputs))
        limits.append(f"Input {names} is dynamic, so the build script needs trtexec's --shapes.")
    return limits


def check_script_formats(plan: BuildPlan) -> None:
    """Rejects a build through trtexec that uses a format which the target's trtexec does not support."""
    (major, minor), word = newest_format(plan)
    if (major, minor) > plan.target.releases[1]:
        raise SurgeryError(
            f"trtexec has the format {word} only from TensorRT {major}.{minor}, and {plan.target.name} has "
            f"{plan.target.tensorrt}. Use another format, such as hwc8, or give it to 'surgery build' on the board."
        )
