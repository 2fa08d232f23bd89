"""Predicts the device of each node by itself, from the support checks and the node's constraints."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.caveats import caveat, is_wrapped_in_shuffles
from surgery.dla.placement import Place
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Target
from surgery.graph.constants import HALVES
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA
from surgery.graph.nodes import QUANTIZERS, VIEWS, is_op, label, operand, walk
from surgery.graph.pixels import PACKS
from surgery.graph.shapes import sizes_of, static_shape
from surgery.reasons import Code, Reason

_NO_DLA = Reason(Code.NO_DLA, "the target has no DLA")
_QUANTIZED = Reason(Code.UNSUPPORTED, "this TensorRT release puts none of a Q/DQ model on the DLA", "observed")
_IN_FP32 = Reason(Code.NEEDS_FP32, "it computes in FP32", "documented")
_MAYBE_IN_FP32 = Reason(Code.NEEDS_FP32, f"{_IN_FP32}, and NVIDIA's pages disagree on whether this DLA does", "unknown")


def place_nodes(
    model: ir.Model, target: Target, adapters: Collection[ir.Node], *, fp16_follows: bool, caveats: bool = False
) -> dict[ir.Node, Place]:
    """`adapters` are the model's `io_adapters`. The other arguments are those of a partition's `Policy`."""
    by_type = set(() if fp16_follows else full_precision_nodes(model, strongly_typed=target.strongly_typed))
    quantized = not target.strongly_typed and is_quantized(model)

    def place(node: ir.Node) -> Place:
        name, op, kept = label(node), node.op_type, KEEP_FP32.get(node)
        if node in adapters:
            return Place(name, op, "io")
        if target.dla is None:
            return Place(name, op, "gpu", _NO_DLA)
        if why := KEEP_OFF_DLA.get(node):
            return Place(name, op, "gpu", why, pinned=True)
        why = _QUANTIZED if quantized else unsupported_reason(node, target.dla, model.opset_imports)
        in_fp32 = kept is not None or node in by_type
        if why is None and in_fp32:
            return Place(name, op, "gpu", replace(_IN_FP32, cause=kept), pinned=True)
        if why is None:
            return Place(name, op, "dla", caveat=caveat(node, target.dla) if caveats else None)
        if why.evidence == "unknown":
            return Place(name, op, "unknown", _MAYBE_IN_FP32 if in_fp32 else why)
        return Place(name, op, "gpu", why, pinned=why.code is Code.REJECTED)

    places = {node: place(node) for node in model.graph if not is_op(node, "Constant")}
    for node, found in places.items():
        if found.device == "gpu" and not found.pinned and _cancels_a_shuffle(node, places):
            places[node] = Place(found.name, found.op, "dla")
    return places


def _cancels_a_shuffle(view: ir.Node, places: Mapping[ir.Node, Place]) -> bool:
    """A flatten from NC11 undoes the reshape that TensorRT puts before a Gemm, and both vanish."""
    if not is_op(view, *VIEWS) or not all(map(is_wrapped_in_shuffles, view.outputs[0].consumers())):
        return False
    neighbours = (operand(view).producer(), *view.outputs[0].consumers())
    if not all(other is not None and other in places and places[other].device == "dla" for other in neighbours):
        return False
    return static_shape(operand(view)) == (*sizes_of(view.outputs[0]), 1, 1)


def is_quantized(model: ir.Model) -> bool:
    return any(is_op(node, *QUANTIZERS) for node in walk(model.graph))


def full_precision_nodes(model: ir.Model, *, strongly_typed: bool) -> list[ir.Node]:
    """The nodes that must compute in FP32.

    In a model that is all FP32, a weakly typed DLA build lowers everything to FP16. In one that mixes
    types, each FP32 node is there on purpose.
    """
    nodes = [node for node in model.graph if not is_op(node, "Cast", "Constant")]
    if not strongly_typed and not any(value.dtype in HALVES for node in nodes for value in node.outputs):
        return []
    adapters = io_adapters(model.graph)
    return [node for node in nodes if node not in adapters and any(v.dtype == ir.DataType.FLOAT for v in node.outputs)]


def io_adapters(graph: ir.Graph) -> set[ir.Node]:
    """The casts and reshapes that only adapt a graph input or output, and the packing that the application does."""
    candidates = [node for node in graph if is_op(node, "Cast", *VIEWS)]
    packing = set(filter(PACKS.get, graph))
    entering: set[ir.Node | None] = {*packing}
    for node in candidates:
        if operand(node).is_graph_input() or operand(node).producer() in entering:
            entering.add(node)
    leaving: set[ir.Node] = set()
    for node in reversed(candidates):
        if all(reader in leaving for reader in node.outputs[0].consumers()):
            leaving.add(node)
    return packing | {node for node in candidates if node in entering or node in leaving}
