"""Copies groups of nodes out of their models and into one, so that a single build tries each group by itself."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.data.noise import noise
from surgery.data.samples import inputs_of
from surgery.deploy.board.checking import simulated_tensors
from surgery.deploy.board.jobs import Tensors
from surgery.dla.fusion import COPIES
from surgery.dla.traits import producer_of
from surgery.graph.constants import constant_value, fed_values, tensor_of
from surgery.graph.names import addressable
from surgery.graph.nodes import QUANTIZERS, is_op, label
from surgery.quant.outcome import Quantization

# At a model's edge, TensorRT may make these part of a reformat, and never offer them to the DLA.
_MAY_VANISH = (*COPIES, "Transpose")
FENCES = "Relu", "Abs", "LeakyRelu"  # one of these is put between such a layer and the edge


@dataclass(frozen=True, eq=False)
class Host:
    """The model that pieces are cut from."""

    model: ir.Model
    int8: Quantization | None = None  # if its build needs a calibration cache
    sample: Tensors | None = None  # without one, the pieces get noise

    @functools.cached_property
    def fed(self) -> set[ir.Value]:
        return fed_values(self.model.graph)


@dataclass(frozen=True, eq=False)
class Piece:
    host: Host
    nodes: tuple[ir.Node, ...]  # in running order

    @property
    def may_be_fenced(self) -> bool:
        return any(is_op(node, *_MAY_VANISH) for node in self.nodes)

    def components(self) -> list[Piece]:
        """Returns its connected parts. Each would be a DLA subgraph."""
        groups = {node: [node] for node in self.nodes}
        for node in self.nodes:
            for other in map(producer_of, node.inputs):
                if other is not None and other in groups and groups[other] is not groups[node]:
                    small, large = sorted((groups[other], groups[node]), key=len)
                    large += small
                    groups |= dict.fromkeys(small, large)
        members: dict[int, list[ir.Node]] = {}
        for node in self.nodes:
            members.setdefault(id(groups[node]), []).append(node)
        return [Piece(self.host, tuple(nodes)) for nodes in members.values()]


@dataclass
class Copy:
    """The names of a piece's nodes and tensors in an assembly."""

    piece: Piece
    nodes: dict[ir.Node, str] = field(default_factory=dict)  # of the piece's own nodes
    layers: list[str] = field(default_factory=list)  # of those, and of the ones that were put around them
    inputs: dict[str, str] = field(default_factory=dict)  # each with its name in the host
    outputs: list[str] = field(default_factory=list)


class Assembly:
    """A model of pieces side by side. Their hosts must have the same opset.

    TensorRT may join unconnected pieces in one DLA subgraph. If they are `chained`, each has to wait for the one
    before it, through layers on the GPU that change no value.
    """

    def __init__(self, pieces: Sequence[Piece], fence: str | None, *, chained: bool = False) -> None:
        first, self.fence = pieces[0].host.model, fence
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(first.opset_imports), name="pieces")
        self.model = ir.Model(graph, ir_version=first.ir_version)
        self.scales, self.int8_nodes = dict[str, float](), list[str]()
        self.copies: list[Copy] = []
        for number, piece in enumerate(pieces):
            earlier = graph.outputs[-1] if chained and number else None
            self.copies.append(_Copier(self, piece, f"p{number}", earlier).copy())

    @property
    def int8(self) -> Quantization | None:
        others = dict.fromkeys(map(label, self.model.graph)).keys() - self.int8_nodes
        return (
            Quantization(False, self.scales, tuple(self.int8_nodes), tuple(sorted(others))) if self.int8_nodes else None
        )

    def sample(self) -> Tensors:
        """Each input gets the values that its tensor has in its host, where those can be computed."""
        feeds = dict(next(noise(inputs_of(self.model))))
        for host in dict.fromkeys(each.piece.host for each in self.copies):
            if host.sample is not None:
                names = {
                    new: old for each in self.copies if each.piece.host is host for new, old in each.inputs.items()
                }
                known = simulated_tensors(host.model, set(names.values()), host.sample)
                feeds |= {new: known[old] for new, old in names.items() if old in known}
        return feeds


class _Copier:
    def __init__(self, assembly: Assembly, piece: Piece, prefix: str, earlier: ir.Value | None) -> None:
        self._assembly, self._graph, self._piece, self._prefix = assembly, assembly.model.graph, piece, prefix
        self._copy, self._inside = Copy(piece), set(piece.nodes)
        self._values, self._fed, self._earlier = dict[ir.Value, ir.Value](), set[ir.Value](), earlier
        self._count, self._int8 = 0, piece.host.int8
        self._in_int8 = set(self._int8.int8_nodes if self._int8 else ())

    def copy(self) -> Copy:
        for node in self._piece.nodes:
            self._copy.nodes[node] = self._node(node)
        for node in self._piece.nodes:
            for value in (value for value in node.outputs if not self._inside.issuperset(_readers(value))):
                result = self._value(_requantized(value))
                result = self._fenced(result, value, node) if is_op(node, *_MAY_VANISH) else result
                self._graph.outputs.append(result)
                self._copy.outputs.append(result.name or "")
        return self._copy

    def _name(self) -> str:
        self._count += 1
        return f"{self._prefix}.{self._count}"

    def _like(self, value: ir.Value) -> ir.Value:
        new = ir.Value(name=f"{self._name()}t", type=value.type, shape=value.shape)
        if self._int8 is not None and value.name in self._int8.scales:
            self._assembly.scales[new.name or ""] = self._int8.scales[value.name]
        return new

    def _add(self, node: ir.Node, like: ir.Node) -> str:
        node.name = name = f"{self._name()}.{addressable(like.name or like.op_type)}"
        self._graph.append(node)
        self._copy.layers.append(name)
        self._assembly.int8_nodes += [name] * (label(like) in self._in_int8)
        return name

    def _node(self, node: ir.Node) -> str:
        inputs = [value and self._value(value) for value in node.inputs]
        if is_op(node, *_MAY_VANISH):
            for index, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
                if old is not None and new is not None and new in self._fed:
                    inputs[index] = self._fenced(new, old, node)
        results = [self._values.setdefault(value, self._like(value)) for value in node.outputs]
        return self._add(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results), node)

    def _fenced(self, new: ir.Value, old: ir.Value, neighbour: ir.Node) -> ir.Value:
        if self._assembly.fence is None:
            return new
        self._add(fence := ir.node(self._assembly.fence, [new], outputs=[self._like(old)]), neighbour)
        return fence.outputs[0]

    def _value(self, value: ir.Value) -> ir.Value:
        """A tensor from outside becomes an input, but weights and Q/DQ are copied along."""
        if value in self._values:
            return self._values[value]
        if (tensor := tensor_of(value)) is not None:
            self._values[value] = constant_value(f"{self._name()}w", tensor)
            self._graph.register_initializer(self._values[value])
        elif (node := value.producer()) is not None and (is_op(node, *QUANTIZERS) or value not in self._piece.host.fed):
            self._node(node)
        else:
            self._graph.inputs.append(new := self._like(value))
            self._copy.inputs[new.name or ""] = value.name or ""
            self._values[value] = new if self._earlier is None else self._after(self._earlier, new, value)
            self._fed.add(self._values[value])
        return self._values[value]

    def _after(self, earlier: ir.Value, new: ir.Value, old: ir.Value) -> ir.Value:
        """Returns Where(IsNaN(ReduceMean(earlier)), new, new)."""

        types, result = (earlier.type, ir.TensorType(ir.DataType.BOOL)), self._like(old)
        mean, flag = (ir.Value(name=f"{self._name()}t", type=each, shape=ir.Shape([])) for each in types)
        self._graph.append(ir.node("ReduceMean", [earlier], {"keepdims": 0}, outputs=[mean], name=self._name()))
        self._graph.append(ir.node("IsNaN", [mean], outputs=[flag], name=self._name()))
        self._graph.append(ir.node("Where", [flag, new, new], outputs=[result], name=self._name()))
        return result


def _readers(value: ir.Value) -> Iterator[ir.Node | None]:
    """Yields the layers that read a tensor, looking through Q/DQ. None stands for the model's caller."""
    yield from [None] * value.is_graph_output()
    for node in value.consumers():
        yield from _readers(node.outputs[0]) if is_op(node, *QUANTIZERS) else [node]


def _requantized(value: ir.Value) -> ir.Value:
    """Returns the tensor after its Q/DQ pair, if it has one. Without that, its layer would not write INT8."""
    pairs: Iterable[ir.Node] = (
        after for each in value.consumers() if is_op(each, "QuantizeLinear") for after in each.successors()
    )
    return next((each.outputs[0] for each in pairs if is_op(each, "DequantizeLinear")), value)
