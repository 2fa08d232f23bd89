"""Loads a built engine in order to run it, which needs the TensorRT and the GPU that it was built for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from surgery.data.samples import Input
from surgery.deploy.engine import find_tensorrt
from surgery.errors import SurgeryError, brief
from surgery.runtime.quiet import logged

_READABLE = ("LINEAR", "CHW16")  # Polygraphy reorders no other format
_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16"}


@dataclass(frozen=True)
class Engine:
    runner: Any  # Polygraphy's
    inputs: list[Input]
    outputs: list[str]
    opt_shapes: dict[str, tuple[int, ...]]  # for each dynamic input, the optimal shape of the first profile


def load_engine(path: Path) -> Engine:
    try:
        content = path.read_bytes()
    except OSError as problem:
        raise SurgeryError(f"Cannot read the engine {path}: {brief(problem)}. Check the path.") from None
    tensorrt = find_tensorrt()
    fix = (
        "An engine runs only on the kind of GPU, and with the TensorRT, that built it. Compare on that machine, or "
        "convert with --golden and run the printed command there."
    )
    with logged(f"{tensorrt.name} cannot load {path.name} on this machine", fix):
        engine = tensorrt.backend.engine_from_bytes(content)
        found = Engine(tensorrt.backend.TrtRunner(engine), [], [], {})
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if (layout := engine.get_tensor_format(name).name) not in _READABLE:
                raise SurgeryError(
                    f"'{name}' of {path.name} is in the format {layout}, which Polygraphy cannot reorder. "
                    "Compare an engine that is built with linear or chw16."
                )
            if engine.get_tensor_mode(name) != tensorrt.trt.TensorIOMode.INPUT:
                found.outputs.append(name)
                continue
            kind = engine.get_tensor_dtype(name).name
            sizes = [size if size >= 0 else None for size in engine.get_tensor_shape(name)]
            found.inputs.append(Input(name, ir.DataType[_TYPES.get(kind, kind)], ir.Shape(sizes)))
            if None in sizes:
                found.opt_shapes[name] = tuple(engine.get_tensor_profile_shape(name, 0)[1])
        return found
