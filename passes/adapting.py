"""Converts a model's inputs and outputs to what the DLA reads and writes directly: FP16 tensors of rank 4.

The casts and reshapes at the model's boundary become the caller's job. Each tensor keeps its name and the row-major
order of its elements.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.io import AdaptedTensor, IoMapping, TensorSpec
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.graph.choices import is_choice
from surgery.graph.constants import FLOATS, HALVES
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import VIEWS, is_op, label, operand, remove_dead, remove_if_dead, schema_of
from surgery.graph.shapes import aligned, dynamic_inputs, infer_shapes, rank_of, sizes_of, static_shape
from surgery.quant.outcome import Quantization

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def require_static(model: ir.Model) -> None:
    if names := [repr(value.name) for value in dynamic_inputs(model)]:
        raise SurgeryError(f"The DLA's own inputs need static shapes. Pin {listing(names)} with --shape or 'shapes'.")


def adapt_io(
    model: ir.Model, target: Target, int8: Quantization | None, on_cpu: Container[ir.Node]
) -> tuple[IoMapping, Quantization | None]:
    """Adapts the model in place. INT8 scales follow their tensors, and the I/O of a node kept in FP32 stays FP32.

    An input or output that only the nodes `on_cpu` touch is left as it is, and is not in the mapping.
    """
    graph = model.graph
    require_static(model)
    infer_shapes(model)  # an output may be declared with symbolic sizes that the inputs determine
    in_fp32 = not any(value.dtype in HALVES for node in graph for value in node.outputs)
    inputs = [value for value in graph.inputs if not _only_feeds(value, on_cpu)]
    outputs = [value.name or "" for value in graph.outputs if not _is_made_by(value, on_cpu)]

    def output(name: str) -> ir.Value:
        return next(value for value in graph.outputs if value.name == name)

    before, editor = [list(map(TensorSpec.of, side)) for side in (inputs, map(output, outputs))], _Editor(graph, target)
    for value in inputs:
        editor.adapt_input(value)
    for name, original in zip(outputs, before[1], strict=True):
        alike = [value for value, own in zip(inputs, before[0], strict=True) if own == original]
        editor.adapt_output(output(name), _state_shape(name, alike) if len(graph.inputs) > 1 else None)
    remove_dead(graph)

    def change(original: TensorSpec, value: ir.Value) -> AdaptedTensor:
        now, wide = TensorSpec.of(value), any(map(KEEP_FP32.get, _nodes_at(value)))
        build_narrows = in_fp32 and not target.strongly_typed and value.dtype == _FLOAT and not wide
        build_narrows = build_narrows and not _is_made_by_a_plugin(value)
        return AdaptedTensor(value.name or "", original, now, replace(now, dtype="float16") if build_narrows else now)

    mapping = IoMapping(tuple(map(change, before[0], inputs)), tuple(map(change, before[1], map(output, outputs))))
    return mapping, int8 and editor.remap_scales(int8)


def _state_shape(output: str, alike: Sequence[ir.Value]) -> tuple[int, ...] | None:
    """Returns the adapted shape of the input that an output may be fed back to: the one whose name is most like it."""

    def likeness(value: ir.Value) -> float:
        return difflib.SequenceMatcher(None, output, value.name or "").ratio()

    shape = static_shape(max(reversed(alike), key=likeness)) if alike else None
    return shape if shape is not None and len(shape) == 4 else None


def _only_feeds(value: ir.Value, nodes: Container[ir.Node]) -> bool:
    """Returns whether only these nodes read an input, directly or through casts and reshapes."""
    return bool(value.consumers()) and all(
        each in nodes or (is_op(each, "Cast", *VIEWS) and _only_feeds(each.outputs[0], nodes))
        for each in value.consumers()
    )


def _is_made_by(value: ir.Value, nodes: Container[ir.Node]) -> bool:
    while (node := value.producer()) is not None and node not in nodes and is_op(node, "Cast", *VIEWS):
        value = operand(node)
    return node is not None and node in nodes


def _nodes_at(value: ir.Value) -> Iterator[ir.Node]:
    """Yields the producer and the consumers of an I/O tensor, and also their neighbours if they are reshapes."""
    for node in filter(None, (value.producer(), *value.consumers())):
        yield from (node, *node.predecessors(), *node.successors()) if is_op(node, *VIEWS) else [node]


class _Editor:
    def __init__(self, graph: ir.Graph, target: Target) -> None:
        self._graph, self._names, self._dla = graph, Names.of(graph), target.dla
        self._was = {value: name for name, value in tensors_by_name(graph).items()}  # tensor -> original name

    def adapt_input(self, value: ir.Value) -> None:
        reads = list(self._reads(value, may_cast=True))
        if len({each.dtype for each, _ in reads}) > 1:
            reads = list(self._reads(value, may_cast=False))
        if not reads or not _is_plain(value) or any(each.is_graph_output() for each, _ in reads):
            return
        shapes = [sizes_of(each) for each, _ in reads]
        chosen = next((each for each, _ in reads if rank_of(each) == 4), reads[0][0])
        was = [self._was[each] for each, _ in reads]
        value.type, value.shape = chosen.type, ir.Shape(_in_rank_4(sizes_of(chosen)))
        self._was[value] = self._was[chosen]
        for (_, uses), shape, name in zip(reads, shapes, was, strict=True):
            fed = value if shape == sizes_of(value) else _reshaped(self._graph, self._names, value, shape)
            self._was.setdefault(fed, name)
            for node, index in uses:
                node.replace_input_with(index, fed)

    def _reads(self, value: ir.Value, *, may_cast: bool) -> Iterator[tuple[ir.Value, list[tuple[ir.Node, int]]]]:
        """Yields each tensor through which the model consumes an input, after reshapes and one cast, with its uses."""
        own: list[tuple[ir.Node, int]] = []
        for use in value.uses():
            node = use.node
            is_float_cast = is_op(node, "Cast") and node.outputs[0].dtype in (_HALF, _FLOAT)
            casts = may_cast and is_float_cast and value.dtype != _HALF
            is_removable = (casts or is_op(node, *VIEWS)) and use.idx == 0 and node.graph is self._graph
            if is_removable and _is_plain(node.outputs[0]):
                yield from self._reads(node.outputs[0], may_cast=may_cast and not casts)
            else:
                own.append(use)
        if own or value.is_graph_output():
            yield value, own

    def adapt_output(self, output: ir.Value, as_a_state: tuple[int, ...] | None) -> None:
        """A state gets its input's shape where the DLA can give it that, so that its buffer can be fed back."""
        if not _is_plain(output) or output.producer() is None:
            return
        source, may_cast = output, output.dtype in FLOATS - {_HALF}
        while (node := source.producer()) is not None and is_op(node, "Cast", *VIEWS) and _is_plain(operand(node)):
            if is_op(node, "Cast") and not (may_cast and operand(node).dtype == _HALF):
                break
            source, may_cast = operand(node), may_cast and not is_op(node, "Cast")
        if _is_made_by_a_plugin(source):
            return
        shape = as_a_state if as_a_state and self._may_reshape(source, as_a_state) else _in_rank_4(sizes_of(source))
        if source is output and sizes_of(output) == shape:
            return
        result = source
        if sizes_of(source) != shape or source.is_graph_output() or source.producer() is None:
            result = _reshaped(self._graph, self._names, source, shape)
            self._was[result] = self._was.get(source, "")
        _replace_output(self._graph, self._names, output, result)

    def _may_reshape(self, source: ir.Value, shape: tuple[int, ...]) -> bool:
        """Returns False if that Reshape would take a result of the DLA to another device."""
        if self._dla is None or rank_of(source) != 4 or sizes_of(source) == shape:
            return True
        trial = _reshaped(self._graph, self._names, source, shape).producer()
        assert trial is not None
        is_supported = unsupported_reason(trial, self._dla, self._graph.opset_imports) is None
        remove_if_dead(trial)
        return is_supported

    def remap_scales(self, int8: Quantization) -> Quantization:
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
    """Returns whether a plugin op produces it. It is then left alone: the GPU writes it, and its shape is unproven."""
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


def _replace_output(graph: ir.Graph, names: Names, output: ir.Value, new: ir.Value) -> None:
    replace_output(graph, output, new, names.fresh(f"{output.name}.inner"))


def restored(model: ir.Model, mapping: IoMapping) -> ir.Model:
    """Returns a copy of an adapted model, or of a part of one, with the original inputs and outputs.

    The copy is built from the mapping alone, as a caller would do it, so verifying the copy verifies the mapping.
    """
    copy = model.clone()
    graph, names = copy.graph, Names.of(copy.graph)
    changed = {io.name: io for io in (*mapping.inputs, *mapping.outputs) if io.model != io.original}
    for value in graph.inputs:
        if io := changed.get(value.name or ""):
            uses, dtype = list(value.uses()), value.dtype
            value.type, value.shape = ir.TensorType(_type_of(io.original)), ir.Shape(io.original.shape or ())
            fed = _reshaped(graph, names, value, io.model.shape or (), dtype)
            for node, index in uses:
                node.replace_input_with(index, fed)
    for value in dict.fromkeys(graph.outputs):
        if io := changed.get(value.name or ""):
            _replace_output(graph, names, value, _restored_output(graph, names, value, io.original))
    return copy


def _restored_output(graph: ir.Graph, names: Names, output: ir.Value, original: TensorSpec) -> ir.Value:
    """Restores an output. The result of a selection op such as TopK regains its name, which verification looks for."""
    if (view := output.producer()) is not None and is_op(view, "Reshape") and TensorSpec.of(operand(view)) == original:
        if (source := operand(view).producer()) is not None and is_choice(source):
            return operand(view)
    return _reshaped(graph, names, output, original.shape or (), _type_of(original))


def _type_of(spec: TensorSpec) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(spec.dtype))
