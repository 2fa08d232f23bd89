"""Finds the tensors at a model's start that are the same linear function of every pixel, by their values.

These are the model's own casts, transposes, channel swaps and normalization, however an exporter has written them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.data.frames import CameraInput
from surgery.errors import SurgeryError
from surgery.graph.constants import FLOATS, HALVES, Array, fed_values
from surgery.graph.cutting import cut, tensors_by_name
from surgery.graph.nodes import VIEWS, attribute, connected, is_op, operand
from surgery.graph.provenance import frozen_among
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs

_MOVES = ("Transpose", "Gather", "Slice", "Split", "Concat", *VIEWS)
_MOST_NODES = 64
_TOLERANCE, _HALF_TOLERANCE = 2e-6, 4e-3  # of the tensor's largest value


@dataclass(frozen=True)
class PixelMap:
    """`gains @ pixel + offsets`, for a pixel of three bytes in the camera's order."""

    gains: Array
    offsets: Array

    @property
    def swaps_red_and_blue(self) -> bool:
        return self.gains.shape == (3, 3) and np.array_equal(self.gains != 0, np.eye(3, dtype=bool)[::-1])


def pixel_maps(model: ir.Model, value: ir.Value, camera: CameraInput) -> dict[ir.Value, PixelMap]:
    """Returns the last such tensors, from which the rest of the model is computed. One of them may be the input."""
    nodes, size = list(_linear_nodes(model.graph, value)), camera.shape
    floats = {each.name or "": each for node in nodes for each in node.outputs if each.dtype in FLOATS}
    colours = [np.broadcast_to(np.uint8(255) * row.astype(np.uint8), size) for row in np.eye(4, 3, -1)]  # black first
    frames = [*colours, np.random.RandomState(0).randint(0, 256, size).astype(np.uint8)]
    originals = [camera.original_of(each) for each in frames]
    seen = list(_computed(model, value, list(floats), originals)) if floats else []
    tolerance = _HALF_TOLERANCE if any(v.dtype in HALVES for node in nodes for v in connected(node)) else _TOLERANCE
    maps = {each: _fitted([found[name] for found in seen], frames[-1], tolerance) for name, each in floats.items()}
    batches = [each.reshape(size[0], *each.shape[-3:]) for each in originals]
    maps[value] = _fitted([np.moveaxis(x, -1 if camera.format.channels_last else 1, 1) for x in batches], None, 0)

    absorbed = set(nodes)
    for node in reversed(nodes):
        if any(_is_read(each, absorbed) and maps.get(each) is None for each in node.outputs):
            absorbed.remove(node)
    kept = (value, *(each for node in nodes if node in absorbed for each in node.outputs))
    return {each: found for each in kept if _is_read(each, absorbed) and (found := maps.get(each))}


def _is_read(value: ir.Value, absorbed: set[ir.Node]) -> bool:
    return value.is_graph_output() or not absorbed.issuperset(value.consumers())


def _linear_nodes(graph: ir.Graph, start: ir.Value) -> Iterator[ir.Node]:
    """Yields the nodes that only move the input, or scale and shift it by constants."""
    fed, reached, found = fed_values(graph), {start}, 0
    for node in graph:
        live = [each for each in node.inputs if each in fed]
        if not live or not reached.issuperset(live) or frozen_among(node.inputs) or found == _MOST_NODES:
            continue
        is_scale = len(live) == 1 and (is_op(node, "Mul") or (is_op(node, "Div") and live[0] is operand(node)))
        is_scale = is_scale or (is_op(node, "BatchNormalization") and not attribute(node, "training_mode"))
        is_float = node.outputs[0].dtype in FLOATS and (is_scale or is_op(node, "Add", "Sub", "Cast"))
        if is_float or is_op(node, "Concat") or (is_op(node, *_MOVES) and live == [operand(node)]):
            reached.update(node.outputs)
            found += 1
            yield node


def _computed(model: ir.Model, value: ir.Value, names: list[str], inputs: list[Array]) -> Iterator[Mapping[str, Array]]:
    prefix = model.clone()
    tensors = tensors_by_name(prefix.graph)
    cut(prefix.graph, [], [tensors[name] for name in names])
    try:
        with open_runner(Snapshot.of(prefix), Stubs()) as runner:
            yield from (runner.run({value.name or "": each}) for each in inputs)
    except RunError as problem:
        raise SurgeryError(f"Cannot run the first nodes after '{value.name}': {problem}. Repair the model.") from None


def _fitted(results: list[Array], frame: Array | None, tolerance: float) -> PixelMap | None:
    """Returns the map that gives the results for black and for each colour, if it also gives that of the `frame`."""
    if results[0].ndim != 4 or not results[0].size:
        return None
    black, *colours = (each[0, :, 0, 0].astype(np.float64) for each in results[:4])
    found = PixelMap((np.stack(colours, 1) - black[:, np.newaxis]) / 255, black)
    if frame is None:
        return found
    if results[-1].shape != (len(frame), len(black), *frame.shape[1:3]):
        return None
    expected = (frame @ found.gains.T + found.offsets).transpose(0, 3, 1, 2)
    return found if np.abs(results[-1] - expected).max() <= tolerance * np.abs(expected).max() < np.inf else None
