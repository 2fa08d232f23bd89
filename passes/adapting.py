"""Giving a model the inputs and outputs that the DLA reads and writes by itself: FP16, and rank 4.

The casts and reshapes at the model's edge are left to the caller. Each tensor keeps its name, and its numbers in
their row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.io import AdaptedTensor, IoMapping, TensorSpec
from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.graph.choices import is_choice
from surgery.graph.constants import FLOATS, HALVES
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import VIEWS, is_op, label, operand, remove_dead, schema_of
from surgery.graph.shapes import aligned, dynamic_inputs, infer_shapes, rank_of, sizes_of, static_shape
from surgery.quant.outcome import Quantization

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def require_static(model: ir.Model) -> None:
    if names := [repr(value.name) for value in dynamic_inputs(model)]:
        raise SurgeryError(f"The DLA's own inputs need static shapes. Pin {listing(names)} with --shape or 'shapes'.")


def adapt_io(model: ir.Model, target: Target, int8: Quantization | None) -> tuple[IoMapping, Quantization | None]:
    """Edit the model. The INT8 scales follow their tensors, and a port of a node that must be FP32 stays so."""
    graph = model.graph
    require_static(model)
    infer_shapes(model)  # an output may be declared with named sizes that the inputs settle
    in_fp32 = not any(value.dtype in HALVES for node in graph for value in node.outputs)
    before = [[TensorSpec.of(value) for value in side] for side in (graph.inputs, graph.outputs)]
    editor = _Editor(graph)
    for value in graph.inputs:
        editor.adapt_input(value)
    for name in [value.name for value in graph.outputs]:
        editor.adapt_output(next(value for value in graph.outputs if value.name == name))
    remove_dead(graph)

    def change(original: TensorSpec, value: ir.Value) -> AdaptedTensor:
        now, wide = TensorSpec.of(value), any(map(KEEP_FP32.get, _work_at(value)))
        by_the_build = in_fp32 and not target.strongly_typed and value.dtype == _FLOAT and not wide
        by_the_build = by_the_build and not _is_made_by_a_plugin(value)
        return AdaptedTensor(value.name or "", original, now, replace(now, dtype="float16") if by_the_build else now)

    ports = IoMapping(tuple(map(change, before[0], graph.inputs)), tuple(map(change, before[1], graph.outputs)))
    return ports, int8 and editor.follow(int8)


def _work_at(port: ir.Value) -> Iterator[ir.Node]:
    """The nodes that make or read it, past the reshape that a port may have."""
    for node in filter(None, (port.producer(), *port.consumers())):
        yield from (node, *node.predecessors(), *node.successors()) if is_op(node, *VIEWS) else [node]


class _Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._names = graph, Names.of(graph)
        self._was = {value: name for name, value in tensors_by_name(graph).items()}  # whose numbers each tensor has

    def adapt_input(self, value: ir.Value) -> None:
        reads = list(self._reads(value, may_cast=True))
        if len({each.dtype for each, _ in reads}) > 1:
            reads = list(self._reads(value, may_cast=False))
        if not reads or not _is_plain(value) or any(each.is_graph_output() for each, _ in reads):
            return
        forms = [sizes_of(each) for each, _ in reads]
        chosen = next((each for each, _ in reads if rank_of(each) == 4), reads[0][0])
        was = [self._was[each] for each, _ in reads]
        value.type, value.shape = chosen.type, ir.Shape(_in_rank_4(sizes_of(chosen)))
        self._was[value] = self._was[chosen]
        for (_, uses), shape, name in zip(reads, forms, was, strict=True):
            fed = value if shape == sizes_of(value) else _reshaped(self._graph, self._names, value, shape)
            self._was.setdefault(fed, name)
            for node, index in uses:
                node.replace_input_with(index, fed)

    def _reads(self, value: ir.Value, *, may_cast: bool) -> Iterator[tuple[ir.Value, list[tuple[ir.Node, int]]]]:
        """The forms in which the model's own work reads an input, past its reshapes and one cast."""
        own: list[tuple[ir.Node, int]] = []
        for use in value.uses():
            node = use.node
            casts = (
                may_cast and is_op(node, "Cast") and value.dtype != _HALF and node.outputs[0].dtype in (_HALF, _FLOAT)
            )
            if (
                (casts or is_op(node, *VIEWS))
                and use.idx == 0
                and node.graph is self._graph
                and _is_plain(node.outputs[0])
            ):
                yield from self._reads(node.outputs[0], may_cast=may_cast and not casts)
            else:
                own.append(use)
        if own or value.is_graph_output():
            yield value, own

    def adapt_output(self, output: ir.Value) -> None:
        if not _is_plain(output) or output.producer() is None:
            return
        source, may_cast = output, output.dtype in FLOATS - {_HALF}
        while (node := source.producer()) is not None and is_op(node, "Cast", *VIEWS) and _is_plain(operand(node)):
            if is_op(node, "Cast") and not (may_cast and operand(node).dtype == _HALF):
                break
            source, may_cast = operand(node), may_cast and not is_op(node, "Cast")
        if (source is output and rank_of(output) == 4) or _is_made_by_a_plugin(source):
            return
        result = source
        if rank_of(source) != 4 or source.is_graph_output() or source.producer() is None:
            result = _reshaped(self._graph, self._names, source, _in_rank_4(sizes_of(source)))
            self._was[result] = self._was.get(source, "")
        _take_over(self._graph, self._names, output, result)

    def follow(self, int8: Quantization) -> Quantization:
        was = {name: self._was.get(value) for name, value in tensors_by_name(self._graph).items()}
        nodes = set(map(label, self._graph))
        return replace(
            int8,
            scales={name: int8.scales[old] for name, old in was.items() if old in int8.scales},
            int8_nodes=tuple(name for name in int8.int8_nodes if name in nodes),
            fp16_nodes=tuple(name for name in int8.fp16_nodes if name in nodes),
        )


def _is_plain(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and static_shape(value) is not None and 0 not in sizes_of(value)


def _is_made_by_a_plugin(value: ir.Value) -> bool:
    """The GPU writes it, and its declared shape is only the exporter's word. So it is left as it is."""
    node = value.producer()
    return node is not None and node.graph is not None and schema_of(node, node.graph.opset_imports) is None


def _in_rank_4(shape: Sequence[int]) -> tuple[int, ...]:
    return aligned(shape) if len(shape) <= 4 else (shape[0], math.prod(shape[1:-2]), *shape[-2:])


def _reshaped(
    graph: ir.Graph, names: Names, value: ir.Value, shape: Sequence[int], dtype: ir.DataType | None = None
) -> ir.Value:
    assert value.dtype is not None
    after = Inserter(graph, names, value)
    result = after.add("Reshape", value, np.array(shape, np.int64), dtype=value.dtype)
    result.shape = ir.Shape(shape)
    result = after.cast(result, dtype or value.dtype)
    result.shape = ir.Shape(shape)
    return result


def _take_over(graph: ir.Graph, names: Names, output: ir.Value, heir: ir.Value) -> None:
    replace_output(graph, output, heir, names.fresh(f"{output.name}.inner"))


def restored(model: ir.Model, ports: IoMapping) -> ir.Model:
    """A copy of an adapted model, or of a part of one, with the original's interface again.

    It is made from the mapping alone, as a caller would, so that verifying it verifies the mapping.
    """
    copy = model.clone()
    graph, names = copy.graph, Names.of(copy.graph)
    changed = {port.name: port for port in (*ports.inputs, *ports.outputs) if port.model != port.original}
    for value in graph.inputs:
        if port := changed.get(value.name or ""):
            uses, dtype = list(value.uses()), value.dtype
            value.type, value.shape = ir.TensorType(_type_of(port.original)), ir.Shape(port.original.shape or ())
            fed = _reshaped(graph, names, value, port.model.shape or (), dtype)
            for node, index in uses:
                node.replace_input_with(index, fed)
    for value in dict.fromkeys(graph.outputs):
        if port := changed.get(value.name or ""):
            _take_over(graph, names, value, _as_it_was(graph, names, value, port.original))
    return copy


def _as_it_was(graph: ir.Graph, names: Names, output: ir.Value, original: TensorSpec) -> ir.Value:
    """The result of a choice, such as TopK, gets its name back, because verification knows the choice by that name."""
    if (view := output.producer()) is not None and is_op(view, "Reshape") and TensorSpec.of(operand(view)) == original:
        if (source := operand(view).producer()) is not None and is_choice(source):
            return operand(view)
    return _reshaped(graph, names, output, original.shape or (), _type_of(original))


def _type_of(form: TensorSpec) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(form.dtype))
