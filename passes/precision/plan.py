"""Chooses a type for each node, and inserts casts exactly where two types meet."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, as_tensor, constant_value, derive, tensor_of
from surgery.graph.names import Names, addressable
from surgery.graph.nodes import is_op, schema_of, values
from surgery.graph.provenance import record_changed, record_derived
from surgery.graph.rewrite import rewrite
from surgery.passes.simplifying.identities import removed_an_identity
from surgery.report import PassReport

_Formal = onnx.defs.OpSchema.FormalParameter
_Needs = Mapping[ir.DataType | None, list[tuple[ir.Node, int]]]  # a tensor's uses, by the type that each needs
_NAMES = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.DOUBLE: "fp64",
}
_ANY_INPUT = ("Cast", "CastLike", "Shape", "Size")  # whose first input may have any type
_POSITIONS = {("Resize", 1), ("OneHot", 0), ("OneHot", 1), ("Range", 0)}  # float inputs that give a position or a count


@dataclass(frozen=True)
class IoIndices:
    """The inputs and outputs of a node that change type together, by index."""

    inputs: frozenset[int]
    outputs: frozenset[int]

    def values(self, node: ir.Node) -> list[ir.Value]:
        inputs = (node.inputs[index] for index in sorted(self.inputs))
        return [*(value for value in inputs if value is not None), *(node.outputs[i] for i in sorted(self.outputs))]


def convertible_io(
    node: ir.Node, opsets: Mapping[str, int], sources: Collection[ir.DataType], dtype: ir.DataType
) -> IoIndices | None:
    """Returns the node's inputs and outputs that have a type in `sources` and that its schema allows to be `dtype`."""
    schema = schema_of(node, opsets)
    assert schema is not None
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    word = f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})"

    def variables(tensors: Collection[ir.Value | None], formals: Sequence[_Formal]) -> dict[int, str]:
        indices = [index for index, value in enumerate(tensors) if value and value.name and value.dtype in sources]
        names = {index: formals[min(index, len(formals) - 1)].type_str for index in indices}
        return {index: name for index, name in names.items() if word in allowed.get(name, ())}

    inputs, outputs = variables(node.inputs, schema.inputs), variables(node.outputs, schema.outputs)
    if is_op(node, *_ANY_INPUT):
        inputs.pop(0, None)
    fixed = {name for index, name in inputs.items() if (node.op_type, index) in _POSITIONS}
    inputs = {index: name for index, name in inputs.items() if name not in fixed}
    if not is_op(node, "Cast", "ConstantOfShape"):  # other ops' output types follow an input or are fixed
        given = {each.type_str for each, value in zip(schema.inputs, node.inputs, strict=False) if value is not None}
        left_out = {formal.type_str for formal in schema.inputs} - given  # an omitted state has the data's type
        outputs = {i: name for i, name in outputs.items() if name in inputs.values() or (inputs and name in left_out)}
    return IoIndices(frozenset(inputs), frozenset(outputs)) if inputs or outputs else None


@dataclass(frozen=True)
class Choice:
    io: IoIndices
    dtype: ir.DataType


class Plan:
    """The nodes that change type. Every other node still gets its inputs in their original types."""

    def __init__(self, model: ir.Model, io_type: ir.DataType | None = None) -> None:
        self.model = model
        self.choices: dict[ir.Node, Choice] = {}
        self._io_type = io_type

    def choose(self, node: ir.Node, io: IoIndices, dtype: ir.DataType) -> None:
        self.choices[node] = Choice(io, dtype)

    def retype(self, node: ir.Node, dtype: ir.DataType) -> None:
        self.choices[node] = replace(self.choices[node], dtype=dtype)

    def _declared(self, value: ir.Value) -> ir.DataType | None:
        """Returns the type that a graph input or output will have."""
        converts = self._io_type and value.graph is self.model.graph and value.dtype in FLOATS
        return self._io_type if converts and isinstance(value.type, ir.TensorType) else value.dtype

    def produced_as(self, value: ir.Value) -> ir.DataType | None:
        producer = value.producer()
        if producer is None:
            return self._declared(value) if value.is_graph_input() else value.dtype
        choice = self.choices.get(producer)
        return choice.dtype if choice and value.index() in choice.io.outputs else value.dtype

    def needed_as(self, value: ir.Value) -> _Needs:
        """Returns the value's consumers, grouped by the type that each needs."""
        needs: dict[ir.DataType | None, list[tuple[ir.Node, int]]] = defaultdict(list)
        if value.is_graph_output():
            needs[self._declared(value)] = []
        for node, index in value.uses():
            if not (index == 0 and is_op(node, *_ANY_INPUT)):
                choice = self.choices.get(node)
                needs[choice.dtype if choice and index in choice.io.inputs else value.dtype].append((node, index))
        return needs

    def casts(self, value: ir.Value) -> int:
        """Returns how many casts the value needs. A constant needs none, and a Cast can produce any one type itself."""
        if tensor_of(value) is not None:
            return 0
        needs = set(self.needed_as(value))
        return max(len(needs) - 1, 0) if is_op(value.producer(), "Cast") else len(needs - {self.produced_as(value)})

    def apply(self, report: PassReport) -> None:
        graph = self.model.graph
        for node, choice in self.choices.items():
            if is_op(node, "Cast") and len(types := set(self.needed_as(node.outputs[0]))) == 1:
                self.choices[node] = replace(choice, dtype=types.pop() or choice.dtype)
        steps = [(value, self.produced_as(value), self.needed_as(value)) for value in values(graph)]
        for node, choice in self.choices.items():
            if any(value.dtype != choice.dtype for value in choice.io.values(node)):
                report.changed(f"converted a node to {_name(choice.dtype).upper()}")
            _set_attribute(node, choice.dtype)
        names = Names.of(graph)
        for value, produced, needs in steps:
            if tensor_of(value) is not None:
                _convert_constant(value, needs, names)
            elif produced is not None and isinstance(value.type, ir.TensorType):
                report.changed("added a cast", _cast(value, produced, needs, self._declared(value), names))
        idle = replace(removed_an_identity, op_types=("Cast",), name="removed a cast")
        rewrite(self.model, [idle], report)


def _name(dtype: ir.DataType) -> str:
    return _NAMES.get(dtype, dtype.name.lower())


def _set_attribute(node: ir.Node, dtype: ir.DataType) -> None:
    if is_op(node, "Cast"):
        node.attributes.add(ir.AttrInt64("to", int(dtype)))
    elif is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        number = [0] if fill is None else _saturated(fill.numpy(), dtype, single=True)
        node.attributes.add(ir.AttrTensor("value", as_tensor(number, dtype)))


def _convert_constant(value: ir.Value, needs: _Needs, names: Names) -> None:
    """Makes one copy of the constant for each type that is needed. The first copy keeps the name."""
    source, graph = value.const_value, value.graph
    assert source is not None
    assert graph is not None
    for order, (dtype, uses) in enumerate(needs.items()):
        assert dtype is not None
        tensor = source
        if dtype != source.dtype:
            how = functools.partial(_saturated, dtype=dtype, single=source.size == 1)
            tensor = derive(source, how, dtype=dtype, elementwise=True)
            tensor.metadata_props.update(source.metadata_props)
        if order == 0:
            value.const_value, value.type = tensor, ir.TensorType(dtype)
            if tensor is not source:
                record_changed(value)
        else:
            graph.initializers.add(copy := constant_value(names.fresh(f"{value.name}.{_name(dtype)}"), tensor))
            record_derived(copy, [value])
            for node, index in uses:
                node.replace_input_with(index, copy)


def _saturated(array: Array, dtype: ir.DataType, *, single: bool) -> Array:
    """Clamps to the range of `dtype`. Only numbers that mean "no bound", or FP32's extremes in BF16, are affected."""
    if dtype == ir.DataType.INT32:
        return np.clip(array, dtype.min, dtype.max)
    if single or dtype == ir.DataType.BFLOAT16:
        wide = array if array.dtype == np.float64 else array.astype(np.float32)
        return np.where(np.isinf(wide), wide, np.clip(wide, float(dtype.min), float(dtype.max)))
    return array


def _cast(value: ir.Value, produced: ir.DataType, needs: _Needs, declared: ir.DataType | None, names: Names) -> int:
    graph, producer, added = value.graph, value.producer(), 0
    assert graph is not None
    if produced != value.dtype:
        value.type = ir.TensorType(produced)
    for dtype, uses in needs.items():
        if dtype is None or dtype == produced:
            continue
        name = names.fresh(f"{value.name}.{_name(dtype)}")
        result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        node_name = names.fresh(addressable(f"{name}/Cast"))
        cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=node_name)
        if producer is None:
            graph.insert_before(graph[0], cast)
        else:
            graph.insert_after(producer, cast)
        for node, index in uses:
            node.replace_input_with(index, result)
        if value.is_graph_output() and dtype == declared:  # the cast's result becomes the output
            result.name, result.doc_string = value.name, value.doc_string
            value.name = names.fresh(f"{value.name}.{_name(produced)}")
            result.metadata_props.update(value.metadata_props)
            for index in [index for index, output in enumerate(graph.outputs) if output is value]:
                graph.outputs[index] = result
        added += 1
    return added
