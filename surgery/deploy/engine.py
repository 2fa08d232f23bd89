"""Building an engine on this machine, through Polygraphy."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from surgery.deploy.plan import BuildPlan
from surgery.errors import SurgeryError, brief, listing
from surgery.graph.outline import Outline
from surgery.graph.scales import LEVELS
from surgery.graph.scratch import scratch_copy
from surgery.graph.shapes import infer_shapes
from surgery.int8.explicit import write_qdq
from surgery.int8.outcome import named_scheme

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
        """The model's types are followed exactly wherever that is possible. The DLA before 11 needs flags instead."""
        major = int(self.trt.__version__.partition(".")[0])
        return self.is_rtx or major >= 11 or (major == 10 and not use_dla)


def find_tensorrt() -> TensorRT:
    """`tensorrt` where it is installed, else `tensorrt_rtx`, which builds with no GPU."""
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
        raise SurgeryError(
            f"Cannot load {package}: {brief(problem)}. Reinstall it, or uninstall it to use another."
        ) from None


def check_can_build(tensorrt: TensorRT, *, use_dla: bool, dla_core: int) -> None:
    """Refuse a DLA build where there is no DLA: TensorRT would make a GPU engine and say nothing."""
    with _logged("TensorRT cannot start", "It needs an NVIDIA GPU and its driver; tensorrt-rtx builds without one."):
        cores = tensorrt.backend.create_network()[0].num_DLA_cores
    if use_dla and not cores:
        raise SurgeryError(
            f"This is a DLA build, and {tensorrt.name} finds no DLA on this machine. Build on the Jetson, with the "
            ".build.sh script that a run with no 'build' section leaves. For a GPU engine here, ask for one: "
            "'device: gpu' in the 'build' section, or --device gpu."
        )
    if use_dla and dla_core >= cores:
        raise SurgeryError(f"There is no DLA core {dla_core}: this machine has {cores}, numbered from 0.")


def build_engine(outline: Outline, plan: BuildPlan, tensorrt: TensorRT) -> bytes:
    check_can_build(tensorrt, use_dla=plan.use_dla, dla_core=plan.dla_core)
    if plan.dynamic_inputs:
        raise SurgeryError(
            f"An engine needs static shapes. Pin {listing(map(repr, plan.dynamic_inputs))} with --shape or 'shapes'."
        )
    backend, typed = tensorrt.backend, tensorrt.builds_typed(use_dla=plan.use_dla)
    if typed and plan.int8 is not None:  # it would ignore the cache, and build the floats
        model = outline.model()
        infer_shapes(model)
        write_qdq(model, named_scheme(model.graph, plan.target, plan.int8.int8_nodes, plan.int8.scales))
        outline = Outline.of(model)
    with (
        scratch_copy(outline) as path,
        _logged(f"{tensorrt.name} cannot build the model", "Rewrite or remove what it names."),
    ):
        builder, network, parser = backend.network_from_onnx_path(str(path), strongly_typed=typed or None)
        flags = {} if typed else {"fp16": plan.fp16, "bf16": plan.bf16, "int8": plan.quantized}
        config = backend.create_config(builder, network, **{name: True for name, on in flags.items() if on})
        if not typed:
            configure_precision(tensorrt.trt, network, config, plan)
        if plan.use_dla:
            configure_dla(tensorrt.trt, network, config, plan)
            if not any(config.can_run_on_DLA(layer) and not _belongs(layer, plan.gpu_nodes) for layer in network):
                raise SurgeryError(
                    "TensorRT can put no layer of this model on the DLA. Lower it first, or build for the GPU."
                )
        return bytes(backend.engine_bytes_from_network((builder, network, parser), config))


def configure_dla(trt: Any, network: Any, config: Any, plan: BuildPlan) -> None:
    """What trtexec's --useDLACore does. Polygraphy's own option knows only core 0, and no per-layer device."""
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = plan.dla_core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK if plan.gpu_fallback else trt.BuilderFlag.DIRECT_IO)
    for layer in network:
        if _belongs(layer, plan.gpu_nodes):
            config.set_device_type(layer, trt.DeviceType.GPU)


def configure_precision(trt: Any, network: Any, config: Any, plan: BuildPlan) -> None:
    """What trtexec's --layerPrecisions and --calib do, in a weakly typed build."""
    precisions = plan.precisions
    for word, dtype, floats in (
        ("fp32", trt.float32, [trt.float32]),
        ("fp16", trt.float16, [trt.float32, trt.float16]),
    ):
        nodes = tuple(name for name, wanted in precisions.items() if wanted == word)
        for layer in network:
            if _belongs(layer, nodes) and layer.num_outputs and layer.get_output(0).dtype in floats:
                layer.precision = dtype
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if plan.int8 is None:
        return
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    tensors += [layer.get_output(index) for layer in network for index in range(layer.num_outputs)]
    for tensor in tensors:
        if (scale := plan.int8.scales.get(tensor.name)) is not None:
            tensor.dynamic_range = (-LEVELS * scale, LEVELS * scale)


def _belongs(layer: Any, nodes: tuple[str, ...]) -> bool:
    """Whether a layer was made from one of these nodes. From TensorRT 8.6, its metadata says which."""
    return (
        layer.name in nodes or getattr(layer, "metadata", "").removeprefix("[ONNX Layer: ").removesuffix("]") in nodes
    )


@contextlib.contextmanager
def _logged(failure: str, cure: str) -> Iterator[None]:
    """Keep Polygraphy's log off the terminal, and quote its errors if it fails."""
    log = io.StringIO()
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield
    except SurgeryError:
        raise
    except Exception as problem:  # Polygraphy's own, or whatever the bindings raise
        errors = re.findall(r"^\[E\] (.*)", re.sub(r"\x1b\[[0-9;]*m", "", log.getvalue()), re.MULTILINE)
        raise SurgeryError(f"{failure}: {brief(RuntimeError(errors[-1]) if errors else problem)}. {cure}") from None
