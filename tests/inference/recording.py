"""Stands in for a build: it writes each engine as a recording of what ONNX Runtime makes of a few frames."""

import hashlib
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from surgery import Session
from surgery.deploy.engine_record import EngineRecord
from surgery.inference.engine_files import record_path
from surgery.inference.onnx_runtime import SimulatedEngine
from tests.inference.formats import layout


def record(model, frames, change=lambda tensor: tensor, **options):
    """Returns the outputs for each frame. `change` may make the engines claim other tensors."""
    recorded, launch = defaultdict(list), SimulatedEngine.launch

    def spy(engine):
        launch(engine)
        recorded[engine._stage].append({name: own.packed.memory.tobytes() for name, own in engine._buffers.items()})

    with mock.patch.object(SimulatedEngine, "launch", spy), Session(model, backend="onnxruntime", **options) as session:
        outputs = [session.run(feeds) for feeds in frames]
    for stage, own in recorded.items():
        write_engine(Path(stage.engine), encode(stage, own, change), stage.conversion)
    return outputs


def encode(stage, frames, change):
    """The tensors are reversed, as a runtime need not keep the model's order."""
    tensors = [*stage.inputs, *stage.outputs][::-1]
    content = f"{len(tensors)} {len(frames)}\n".encode()
    for tensor in tensors:
        is_input, tensor = tensor in stage.inputs, change(tensor)
        itemsize = np.dtype(tensor.dtype).itemsize
        _, size, vector, strides = layout(tensor.format, tensor.shape, itemsize, tensor.row_alignment)
        numbers = int(is_input), size * itemsize, 1 if vector > 1 else -1, vector, len(strides), *tensor.shape, *strides
        line = " ".join(map(str, (tensor.dtype, tensor.format, *numbers)))
        content += sized(tensor.name.encode()) + f" {line}\n".encode()
    return content + b"".join(sized(frame[tensor.name]) for frame in frames for tensor in tensors)


def sized(content):
    return f"{len(content)}\n".encode() + content


def write_engine(path, content, conversion):
    path.write_bytes(content)
    record_path(path).write_text(EngineRecord("net.onnx", "", conversion).encode(hashlib.sha256(content).hexdigest()))
