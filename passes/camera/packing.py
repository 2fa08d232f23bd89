"""The final passes that put a camera's frames before the packed pixels, which the other passes took as the input."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from surgery.dla.parts import Part
from surgery.graph.constants import as_tensor
from surgery.graph.constraints import KEEP_OFF_DLA
from surgery.graph.cutting import cut, tensors_by_name
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import is_op, label, remove_if_dead, sole_consumer
from surgery.graph.pixels import PACKS
from surgery.graph.shapes import infer_node
from surgery.graph.snapshot import Snapshot
from surgery.inference.pixels import CENTRE, FOURTH_BYTE, PIXEL_SCALE
from surgery.passes.camera.options import TakeFrames
from surgery.passes.final import FinalPass, RunContext
from surgery.reasons import Code, Reason

if TYPE_CHECKING:
    from surgery.data.frames import CameraInput

_PACKS = Reason(Code.NOT_PROFITABLE, "it packs the camera's frame, which the DLA would do slowly")


class PackFrames(FinalPass):
    """Gives the model its inputs of frames. With no GPU fallback, the parts leave that packing to the application."""

    edits_model = True

    def title(self) -> str:
        return TakeFrames.pass_name

    def run(self, model: ir.Model, context: RunContext) -> None:
        inputs, reference = {value.name for value in model.graph.inputs}, context.reference.model()
        cameras, context.cameras = [each for each in context.cameras if each.tensor in inputs], []
        for camera in cameras:
            _pack(reference, camera)
            nodes = _pack(model, camera, narrowed=not context.parts)
            for node in nodes:
                KEEP_OFF_DLA.set(node, _PACKS)
                PACKS.set(node, not context.gpu_fallback)
            context.cameras.append(replace(camera, packing_nodes=tuple(map(label, nodes))))
        tensors = [each.tensor for each in cameras]
        if context.parts and context.gpu_fallback and cameras:
            packing = model.clone()
            cut(packing.graph, [], [tensors_by_name(packing.graph)[name] for name in tensors])
            context.parts.insert(0, Part("gpu", packing))
        if context.io is not None:
            context.io = replace(context.io, inputs=tuple(io for io in context.io.inputs if io.name not in tensors))
        context.reference, context.samples = Snapshot.of(reference), None
        context.record_placement(model)


def _pack(model: ir.Model, camera: CameraInput, *, narrowed: bool = False) -> list[ir.Node]:
    """Returns the nodes that it adds. If `narrowed`, they also take the place of a Cast of the packed pixels."""
    graph, before = model.graph, len(model.graph)
    index = next(index for index, value in enumerate(graph.inputs) if value.name == camera.tensor)
    pixels = graph.inputs[index]
    if narrowed and (cast := sole_consumer(pixels)) is not None and is_op(cast, "Cast"):
        pixels = cast.outputs[0]
    frames = ir.Value(name=camera.name, type=ir.TensorType(camera.dtype), shape=camera.frames.shape)
    after, dtype = Inserter(graph, Names.of(graph), None, f"{camera.name}.packing"), pixels.dtype or ir.DataType.FLOAT
    numbers = {"weight": np.eye(4, 3).reshape(4, 3, 1, 1), "bias": np.array([-CENTRE] * 3 + [FOURTH_BYTE])}
    weight, bias = (after.constant(as_tensor(each * PIXEL_SCALE, dtype), role) for role, each in numbers.items())
    planes = after.add("Transpose", after.cast(frames, dtype), dtype=dtype, perm=[0, 3, 1, 2])
    new = after.add("Conv", planes, weight, bias, dtype=dtype)
    nodes = list(graph)[: len(graph) - before]
    for node in nodes:
        infer_node(node, model.opset_imports)
    pixels.replace_all_uses_with(new)
    graph.inputs[index], new.name = frames, pixels.name
    if (cast := pixels.producer()) is not None:
        remove_if_dead(cast)
    return nodes


class TakePixelsAsInt8(FinalPass):
    """Makes a DLA part with Q/DQ take the packed pixels in INT8, as a strongly typed build keeps the model's types."""

    def has_work(self, context: RunContext) -> bool:
        return context.int8 is not None and context.int8.explicit and not context.gpu_fallback

    def run(self, model: ir.Model, context: RunContext) -> None:
        assert context.int8 is not None
        names = {each.tensor for each in context.cameras if context.int8.scales.get(each.tensor) == PIXEL_SCALE}
        for graph in (part.model.graph for part in context.parts if part.device == "dla"):
            for value in (value for value in graph.inputs if value.name in names):
                if (quantizer := sole_consumer(value)) is not None and is_op(quantizer, "QuantizeLinear"):
                    value.type = ir.TensorType(ir.DataType.INT8)
                    quantizer.outputs[0].replace_all_uses_with(value)
                    remove_if_dead(quantizer)
