"""A build plan in the flags that the target's trtexec has, and what those cannot say."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from surgery.deploy.bindings import Binding
from surgery.deploy.cache import CACHE_SUFFIX
from surgery.deploy.options import MIB
from surgery.deploy.plan import BuildPlan
from surgery.errors import listing
from surgery.graph.names import addressable

_MOST_ARGUMENT = 120_000  # bytes; Linux refuses a single argument of 128 KiB
_POOLS = {
    "dla_sram": "dlaSRAM", "dla_local_dram": "dlaLocalDRAM", "dla_global_dram": "dlaGlobalDRAM",
    "workspace": "workspace",
}  # fmt: skip
_TYPES_BEFORE_10 = ("fp32", "fp16", "int8", "int32")


def trtexec_flags(plan: BuildPlan, cache: str = "net" + CACHE_SUFFIX) -> list[str]:
    """The flags for the plan that the target's trtexec has."""
    return [
        *_devices(plan),
        *_precision(plan, cache),
        *_pins(plan),
        *_rest(plan),
        plan.target.build_only_flag,
        "--verbose",
    ]


def timing_flags(plan: BuildPlan) -> list[str]:
    """For a run of the built engine."""
    shapes = ["--shapes=" + _shapes(plan, "opt")] if plan.profile else []
    return [*([f"--useDLACore={plan.dla_core}"] if plan.use_dla else []), *shapes]


def _devices(plan: BuildPlan) -> Iterator[str]:
    if plan.use_dla:
        yield f"--useDLACore={plan.dla_core}"
        yield from ["--allowGPUFallback"] * plan.gpu_fallback
        yield from [plan.target.standalone_flag] * plan.standalone


def _precision(plan: BuildPlan, cache: str) -> Iterator[str]:
    if plan.target.strongly_typed:
        yield "--stronglyTyped"
    else:
        yield from (
            flag for flag, on in (("--fp16", plan.fp16), ("--bf16", plan.bf16), ("--int8", plan.quantized)) if on
        )
    if plan.int8 is not None:
        yield f"--calib=./{cache}"


def _pins(plan: BuildPlan) -> Iterator[str]:
    if plan.precisions:
        yield "--precisionConstraints=obey"
        yield "--layerPrecisions=" + _by_layer(plan, plan.precisions)
    if plan.gpu_nodes and plan.target.layer_device_flag:
        yield "--layerDeviceTypes=" + _by_layer(plan, dict.fromkeys(plan.gpu_nodes, "GPU"))


def _by_layer(plan: BuildPlan, words: Mapping[str, str]) -> str:
    further = {
        f"{name}_*": word for name, word in words.items() if _is_whole(plan, name) and name in plan.several_layers
    }
    return ",".join(f"{name}:{word}" for name, word in {**words, **further}.items())


def _is_whole(plan: BuildPlan, node: str) -> bool:
    """Whether trtexec can address every layer of the node. The later ones end in a number that cannot be foreseen."""
    return node not in plan.several_layers or (plan.target.wildcards and plan.several_layers[node])


def _rest(plan: BuildPlan) -> Iterator[str]:
    for flag, bindings in (("--inputIOFormats", plan.inputs), ("--outputIOFormats", plan.outputs)):
        if bindings:
            yield f"{flag}={_formats(plan, bindings)}"
    if plan.pools:  # in MiB, the one unit that every release takes
        yield "--memPoolSize=" + ",".join(
            f"{_POOLS[pool]}:{Decimal(size) / MIB:f}" for pool, size in plan.pools.items()
        )
    yield from ["--sparsity=enable"] * plan.sparsity
    if plan.timing_cache is not None:
        yield f"--timingCacheFile=./{os.path.basename(plan.timing_cache)}"
    if plan.profile:
        yield from (f"--{end}Shapes={_shapes(plan, end)}" for end in ("min", "opt", "max"))


def _formats(plan: BuildPlan, bindings: Sequence[Binding]) -> str:
    """From TensorRT 11, a format comes with no type."""
    typed = plan.target.releases[0] < (11, 0)
    return ",".join(f"{each.dtype}:" * typed + {"linear": "chw"}.get(each.format, each.format) for each in bindings)


def _shapes(plan: BuildPlan, end: str) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, getattr(sizes, end)))}" for name, sizes in plan.profile.items())


def script_limits(plan: BuildPlan) -> list[str]:
    """What the plan asks for that the script cannot do, as sentences."""
    target, limits, pinned = plan.target, [], list(dict.fromkeys((*plan.precisions, *plan.gpu_nodes)))
    if not target.layer_device_flag and (unpinned := [n for n in plan.gpu_nodes if n not in plan.fp32_nodes]):
        limits.append(
            f"trtexec {target.tensorrt} has no --layerDeviceTypes, "
            f"so the build script cannot keep {listing(unpinned)} on the GPU."
        )
    if unreadable := [name for name in pinned if name != addressable(name)]:
        limits.append(
            f"trtexec cannot address {listing(map(repr, unreadable))}. Add the simplify pass, which renames such nodes."
        )
    if partly := [n for n in pinned if not _is_whole(plan, n) and (target.layer_device_flag or n in plan.precisions)]:
        limits.append(
            f"The build script pins only the first output of the Split {listing(partly)}, as trtexec cannot name the "
            "others. 'surgery build' on the board pins them all."
        )
    if unreadable := [name for name in plan.profile if name != addressable(name)]:
        limits.append(f"trtexec cannot give a profile to {listing(map(repr, unreadable))}. Rename that input.")
    untyped = [each.name for each in (*plan.inputs, *plan.outputs) if each.dtype not in _TYPES_BEFORE_10]
    if untyped and target.releases[0] < (10, 0):
        limits.append(f"trtexec {target.tensorrt} has no word for the type of {listing(untyped)}. Give no formats.")
    if plan.standalone and target.standalone_flag == "--safe":
        limits.append(
            f"trtexec {target.tensorrt} has no --buildDLAStandalone. The script passes --safe, which JetPack's trtexec "
            "refuses: set TRTEXEC to one that is patched as NVIDIA's cuDLA-samples describe."
        )
    if any(len(flag.encode(errors="surrogateescape")) > _MOST_ARGUMENT for flag in trtexec_flags(plan)):
        limits.append(
            "The build script names more layers than fit on a command line. Use 'surgery build' on the board."
        )
    if plan.dynamic_inputs:
        limits.append(
            f"Input {listing(map(repr, plan.dynamic_inputs))} is dynamic, so the build script needs trtexec's --shapes."
        )
    return limits
