"""Opening a built engine, to run it. That needs the TensorRT and the GPU that it was built for."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx_ir as ir

from surgery.deploy.engine import find_tensorrt
from surgery.errors import SurgeryError, brief
from surgery.runtime.quiet import logged
from surgery.storage.samples import Input

_READABLE = ("LINEAR", "CHW16")  # Polygraphy reorders no other format
_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16"}


def load_engine(path: Path) -> tuple[Any, list[Input], list[str]]:
    """Polygraphy's runner for it, its inputs, and the names of its outputs."""
    try:
        content = path.read_bytes()
    except OSError as problem:
        raise SurgeryError(f"Cannot read the engine {path}: {brief(problem)}. Check the path.") from None
    tensorrt = find_tensorrt()
    cure = (
        "An engine runs only on the kind of GPU, and with the TensorRT, that built it. Compare there; or convert with "
        "--golden, and run the line that it prints there."
    )
    with logged(f"{tensorrt.name} cannot load {path.name} on this machine", cure):
        engine = tensorrt.backend.engine_from_bytes(content)
        inputs, outputs = [], []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if (layout := engine.get_tensor_format(name).name) not in _READABLE:
                raise SurgeryError(
                    f"'{name}' of {path.name} is in the format {layout}, which Polygraphy cannot reorder. "
                    "Compare an engine that is built with linear or chw16."
                )
            if engine.get_tensor_mode(name) == tensorrt.trt.TensorIOMode.INPUT:
                kind = engine.get_tensor_dtype(name).name
                inputs.append(Input(name, ir.DataType[_TYPES.get(kind, kind)], _shape_of(engine, name)))
            else:
                outputs.append(name)
        return tensorrt.backend.TrtRunner(engine), inputs, outputs


def _shape_of(engine: Any, name: str) -> ir.Shape:
    """A dynamic input gets the sizes that the engine is tuned for, as only those are sure to be in its profile."""
    shape = tuple(engine.get_tensor_shape(name))
    return ir.Shape(shape if all(size >= 0 for size in shape) else tuple(engine.get_tensor_profile_shape(name, 0)[1]))
