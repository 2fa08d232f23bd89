"""Replaces each image input of a model with packed pixels, and a 1x1 Conv that does the preprocessing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.data.declaration import Camera, Preprocessing, implies_yolo
from surgery.data.frames import CameraInput
from surgery.data.images import format_of
from surgery.data.samples import Input
from surgery.errors import SurgeryError, listing, suggest
from surgery.graph.constants import FLOATS, as_tensor
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import remove_dead
from surgery.graph.origins import IS_UNTRAINED
from surgery.graph.pixels import IS_PIXELS
from surgery.graph.shapes import infer_shapes, show, sizes_of, static_shape
from surgery.inference.pixels import CENTRE, FOURTH_BYTE, PIXEL_SCALE
from surgery.passes.camera.prefix import PixelMap, pixel_maps
from surgery.report import PassReport

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def take_frames(model: ir.Model, camera: Camera, report: PassReport) -> list[CameraInput]:
    graph, names, found = model.graph, Names.of(model.graph), []
    for value in _image_inputs(graph, camera):
        spec = Input(value.name or "", value.dtype or _FLOAT, value.shape)
        declared = _declared(camera.preprocessing, spec, model, report)
        fmt = format_of(spec, declared)
        declared = declared.model_copy(update={"channels": declared.channels or "rgb"})
        each = CameraInput(spec, fmt, declared, camera.order, names.fresh(f"{spec.name}.packed"), camera.float_frames)
        if spec.dtype not in FLOATS and camera.channels is None:
            each = _with_its_own_order(model, value, each, report)
        _replace(graph, names, value, pixel_maps(model, value, each), each)
        report.changed("made an input take frames")
        found.append(each)
    report.changed("absorbed a node of the model's own preprocessing", remove_dead(graph))
    infer_shapes(model)
    return found


def _image_inputs(graph: ir.Graph, camera: Camera) -> list[ir.Value]:
    inputs, channels = {value.name or "": value for value in graph.inputs}, 1 if camera.channels == "gray" else 3

    def is_an_image(value: ir.Value) -> bool:
        shape = list(value.shape or ())
        is_numeric = value.dtype in FLOATS or (value.dtype is not None and value.dtype.is_integer())
        return is_numeric and len(shape) in (3, 4) and channels in (shape[-3], shape[-1])

    if unknown := next((name for name in camera.inputs if name not in inputs), None):
        raise SurgeryError(f"The camera's input '{unknown}' is not an input of the model. {suggest(unknown, inputs)}")
    candidates = [value for name, value in inputs.items() if name in camera.inputs or not camera.inputs]
    found = list(filter(is_an_image, candidates))
    if not found or (camera.inputs and found != candidates):
        shapes = listing(f"'{value.name}' is {show(value.shape)}" for value in candidates if value not in found)
        raise SurgeryError(
            f"--camera needs an image input with {channels} channel{'s' * (channels > 1)}, first or last, but "
            f"{shapes or 'the model has no input'}. Leave --camera out, or for a grey image add --preprocess "
            "channels=gray."
        )
    for value in found:
        if static_shape(value) is None:
            raise SurgeryError(f"--camera needs the size of '{value.name}', which is {show(value.shape)}. Add --shape.")
        if value.is_graph_output() or not value.uses():
            raise SurgeryError(f"Input '{value.name}' is an output too, or nothing reads it. Leave --camera out.")
    return found


def _declared(given: Preprocessing, spec: Input, model: ir.Model, report: PassReport) -> Preprocessing:
    """Floats need a declared range. Ultralytics' metadata counts as a declaration, as its preprocessing is known."""
    if given.scales_pixels or spec.dtype not in FLOATS:
        return given
    if implies_yolo(model.metadata_props):
        report.note("The metadata shows an export by Ultralytics, so the preprocessing is the yolo preset's.")
        return given.model_copy(update={"preset": "yolo"})
    raise SurgeryError(
        f"--camera folds the preprocessing of '{spec.name}' into the model, but none is declared. Add --preprocess "
        "imagenet (its mean and std), yolo (letterboxed, 0 to 1), unit (0 to 1) or raw (0 to 255), or a mean and std."
    )


def _with_its_own_order(model: ir.Model, value: ir.Value, camera: CameraInput, report: PassReport) -> CameraInput:
    """A model that takes bytes and reverses their channels by itself was made for BGR frames. Others take RGB."""
    reverses = all(each.swaps_red_and_blue for each in pixel_maps(model, value, replace(camera, order="rgb")).values())
    if reverses and camera.order == "rgb":
        raise SurgeryError(
            f"The model swaps red and blue in '{camera.name}' by itself, so it is not clear which order it takes. "
            "Add --preprocess channels=bgr if it was made for BGR frames, or channels=rgb if for RGB."
        )
    channels = "bgr" if reverses else "rgb"
    report.note(
        f"The original '{camera.name}' is taken to be {channels.upper()}, as the model "
        f"{'swaps red and blue by itself' if reverses else 'keeps the order of its channels'}. "
        f"If it is not, add --preprocess channels={channels[::-1]}."
    )
    return replace(camera, preprocessing=camera.preprocessing.model_copy(update={"channels": channels}))


def _replace(
    graph: ir.Graph, names: Names, value: ir.Value, maps: dict[ir.Value, PixelMap], camera: CameraInput
) -> None:
    fmt, dtype = camera.format, _HALF if all(each.dtype == _HALF for each in maps) else _FLOAT
    shape = ir.Shape([fmt.batch, 4, fmt.height, fmt.width])
    pixels = ir.Value(name=camera.tensor, type=ir.TensorType(dtype), shape=shape)
    IS_PIXELS.set(pixels, True)
    for old, found in maps.items():
        after = Inserter(graph, names, None, f"{camera.name}.preprocessing")
        fourth = (found.offsets + CENTRE * found.gains.sum(axis=1)) / FOURTH_BYTE
        weights = np.column_stack([found.gains, fourth])[..., np.newaxis, np.newaxis] / PIXEL_SCALE
        new = after.add("Conv", pixels, after.constant(as_tensor(weights, dtype), "weight"), dtype=dtype)
        IS_UNTRAINED.set(graph[0], True)
        if old is value and fmt.channels_last:
            new = after.add("Transpose", new, dtype=dtype, perm=[0, 2, 3, 1])
        if old is value and len(sizes_of(old)) == 3:
            new = after.add("Reshape", new, np.array(sizes_of(old), np.int64), dtype=dtype)
        if old.dtype not in FLOATS:  # a Cast would round down
            new = after.add("Floor", after.add("Add", new, as_tensor(0.5, dtype), dtype=dtype), dtype=dtype)
        new = after.cast(new, old.dtype or dtype)
        if old.is_graph_output():
            replace_output(graph, old, new, names.fresh(f"{old.name}.original"))
        old.replace_all_uses_with(new)
    graph.inputs[graph.inputs.index(value)] = pixels
