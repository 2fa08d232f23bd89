"""Building an engine on this machine, through Polygraphy."""

from __future__ import annotations

import importlib
import importlib.util
import os
from dataclasses import dataclass
from typing import Any

from surgery.deploy.configure import configure, not_taken
from surgery.deploy.plan import BuildPlan, check_release, check_static
from surgery.dla.target import DLA_COMPILER, NO_DLA_COMPILER
from surgery.errors import SurgeryError, brief, listing
from surgery.graph.scratch import scratch_copy
from surgery.graph.snapshot import Snapshot
from surgery.quant.outcome import with_qdq
from surgery.runtime.quiet import logged

_RTX_SWITCH = "POLYGRAPHY_USE_TENSORRT_RTX"


@dataclass(frozen=True)
class TensorRT:
    """The TensorRT that is installed, and Polygraphy's backend for it."""

    trt: Any
    backend: Any

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.trt.__version__}"

    @property
    def is_rtx(self) -> bool:
        return bool(self.trt.__name__ == "tensorrt_rtx")

    def builds_typed(self, *, use_dla: bool) -> bool:
        """Returns whether a build is strongly typed. It is wherever possible, but the DLA allows that only from 11."""
        major = int(self.trt.__version__.partition(".")[0])
        return self.is_rtx or major >= 11 or (major == 10 and not use_dla)


def find_tensorrt() -> TensorRT:
    """Imports `tensorrt` if it is installed, and otherwise `tensorrt_rtx`, which builds without a GPU."""
    package = next((name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)), None)
    if package is None:
        raise SurgeryError(
            "Building an engine needs TensorRT, and none is installed. On a Jetson, let the virtual environment see "
            "JetPack's (--system-site-packages). On x86, run: pip install tensorrt-rtx-cu12"
        )
    os.environ[_RTX_SWITCH] = str(int(package == "tensorrt_rtx"))
    try:
        trt = importlib.import_module(package)
        importlib.import_module("polygraphy.config").USE_TENSORRT_RTX = package == "tensorrt_rtx"  # type: ignore[attr-defined]
        return TensorRT(trt, importlib.import_module("polygraphy.backend.trt"))
    except (ImportError, OSError) as problem:
        fix = NO_DLA_COMPILER if DLA_COMPILER in str(problem) else "Reinstall it, or uninstall it to use another."
        raise SurgeryError(f"Cannot load {package}: {brief(problem)}. {fix}") from None


def check_can_build(tensorrt: TensorRT, *, use_dla: bool, dla_core: int) -> None:
    """Rejects a DLA build on a machine without that DLA core: TensorRT would silently build a GPU engine."""
    with logged("TensorRT cannot start", "It needs an NVIDIA GPU and its driver; tensorrt-rtx builds without one."):
        cores = tensorrt.backend.create_network()[0].num_DLA_cores
    if use_dla and not cores:
        raise SurgeryError(
            f"This is a DLA build, and {tensorrt.name} finds no DLA on this machine. Build on the Jetson: with --on "
            "USER@HOST or 'host' in the 'build' section, or by the .build.sh script, which 'script_only: true' leaves "
            "for later. For a GPU engine here, ask for one: 'device: gpu' in the 'build' section, or --device gpu."
        )
    if use_dla and dla_core >= cores:
        raise SurgeryError(f"There is no DLA core {dla_core}: this machine has {cores}, numbered from 0.")


@dataclass(frozen=True)
class Built:
    engine: bytes
    timing_cache: bytes | None = None  # the updated cache, if TensorRT accepted the one that it was given


def build_with_cache(snapshot: Snapshot, plan: BuildPlan, tensorrt: TensorRT, timing_cache: bytes | None) -> Built:
    trt, backend, typed = tensorrt.trt, tensorrt.backend, is_typed(plan, tensorrt)
    _check_plan(plan, tensorrt)
    if typed and plan.int8 is not None:  # it would ignore the cache, and build the floats
        snapshot = with_qdq(snapshot, plan.int8, plan.target)
    with (
        scratch_copy(snapshot) as path,
        logged(f"{tensorrt.name} cannot build the model", "Rewrite or remove what it names."),
    ):
        builder, network, parser = backend.network_from_onnx_path(str(path), strongly_typed=typed or None)
        flags = {} if typed else {"fp16": plan.fp16, "bf16": plan.bf16, "int8": plan.quantized}
        settings: dict[str, Any] = {name: True for name, on in flags.items() if on}
        if plan.profile:  # or Polygraphy would add a profile of its own, and runtimes use the first
            settings["profiles"] = []
        config = backend.create_config(builder, network, **settings)
        configure(trt, builder, network, config, plan, typed=typed)
        if dropped := not_taken(trt, config, plan):
            raise SurgeryError(f"{tensorrt.name} does not accept that {listing(dropped)}. Give a supported value.")
        if plan.use_dla and not any(
            config.can_run_on_DLA(layer) and node not in plan.gpu_nodes for layer, node in plan.layers.owners(network)
        ):
            raise SurgeryError("TensorRT can put no layer of this model on the DLA. Convert it, or build for the GPU.")
        cache = None if timing_cache is None else config.create_timing_cache(timing_cache)
        taken = cache is not None and config.set_timing_cache(cache, False)  # not if it is from another device
        engine = bytes(backend.engine_bytes_from_network((builder, network, parser), config))
        return Built(engine, bytes(config.get_timing_cache().serialize()) if taken else None)


def is_typed(plan: BuildPlan, tensorrt: TensorRT) -> bool:
    return tensorrt.builds_typed(use_dla=plan.use_dla or plan.retypes)


def _check_plan(plan: BuildPlan, tensorrt: TensorRT) -> None:
    check_can_build(tensorrt, use_dla=plan.use_dla, dla_core=plan.dla_core)
    check_static(plan)
    # A weakly typed build of a strongly typed target's model would be free to run its FP32 nodes in FP16.
    if plan.use_dla or (plan.target.strongly_typed and not tensorrt.builds_typed(use_dla=False)):
        check_release(plan.target, tensorrt.trt.__version__, "This machine")
    if not plan.use_dla and tensorrt.builds_typed(use_dla=True):
        if blocked := [each.name for each in (*plan.inputs, *plan.outputs) if each.format == "chw16"]:
            raise SurgeryError(
                f"{tensorrt.name} has chw16 only on the DLA, and {listing(blocked)} asks for it. "
                "Build with --input-format linear --output-format linear."
            )
    if plan.retypes and is_typed(plan, tensorrt):
        raise SurgeryError(
            f"{tensorrt.name} keeps the model's own types at its inputs and outputs. Convert it with --dla-io, "
            "or ask for those types."
        )
