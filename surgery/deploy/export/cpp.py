"""The export for C++: one library with the packing, and with only the runtimes that the model needs."""

from __future__ import annotations

from surgery.deploy.export.contents import README, Export
from surgery.errors import SurgeryError
from surgery.inference.chain import steps_of
from surgery.inference.deployment import Tensor
from surgery.inference.packing import memory_shape
from surgery.inference.pixels import CENTRE, FOURTH_BYTE, PIXEL_SCALE

_TYPES = ("float32", "float16", "float64", "int8", "uint8", "int32", "int64", "bool")


def for_cpp(export: Export) -> None:
    deployment = export.deployment
    for tensor in (*deployment.inputs, *deployment.outputs):
        _check(tensor, of_an_engine=False)
    for stage in deployment.stages:
        for tensor in (*stage.inputs, *stage.outputs):
            _check(tensor, of_an_engine=stage.engine is not None)
    values = {
        "steps": steps_of(deployment.stages, [each.name for each in deployment.outputs], {}),
        "tensorrt": any(not stage.standalone for stage in deployment.built_stages),
        "cudla": any(stage.standalone for stage in deployment.stages),
        "cpu": any(stage.engine is None for stage in deployment.stages),
        "memory_shape": memory_shape,
        "pixels": {"centre": CENTRE, "fourth": FOURTH_BYTE, "scale": PIXEL_SCALE},
    }
    export.add_model()
    for name in ("dla_runner.hpp", "dla_runner.cpp", "example.cpp", "CMakeLists.txt", README):
        export.add(name, f"cpp/{name}", **values)


def _check(tensor: Tensor, *, of_an_engine: bool) -> None:
    if tensor.dtype not in _TYPES:
        raise SurgeryError(f"The C++ runner has no {tensor.dtype}, which '{tensor.name}' is. Use --for python.")
    if of_an_engine and tensor.static_shape is None:
        raise SurgeryError(
            f"The C++ runner allocates an engine's buffers once, and '{tensor.name}' is {tensor}. Convert with --shape "
            "to pin the inputs, or with --goal no-gpu if the size depends on the data. Or use --for python."
        )
