"""Groups nodes into the layers that a device runs in one pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from surgery.graph.constants import live_inputs
from surgery.graph.nodes import PRODUCTS, QUANTIZERS, VIEWS, is_op, uses_of
from surgery.graph.shapes import static_shape

COPIES = frozenset({"Concat", "Split", "Slice", *VIEWS})
FUSED_ACTIVATIONS = frozenset({"Relu", "Clip", "LeakyRelu"})
_DLA_TAILS = FUSED_ACTIVATIONS | {"BatchNormalization", "Add"}
_GPU_TAILS = _DLA_TAILS | {"Cast", *QUANTIZERS}
POINTWISE = FUSED_ACTIVATIONS | {
    "Abs", "Add", "And", "BatchNormalization", "Cast", "Ceil", "Celu", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsNaN", "Less", "LessOrEqual", "Log",
    "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Round", "Selu", "Sigmoid", "Sign",
    "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor", *QUANTIZERS,
}  # fmt: skip

Layer = list[ir.Node]


def dla_layers(nodes: Sequence[ir.Node], precision_of: Callable[[ir.Node], str]) -> list[Layer]:
    """On its way out of a layer, a result can be scaled, added to another after a convolution, and then activated."""
    given = set(nodes)

    def joins(layer: Layer, value: ir.Value, node: ir.Node) -> bool:
        first, last = layer[0], layer[-1]
        if first.op_type in COPIES or last.op_type in FUSED_ACTIVATIONS or last.op_type == node.op_type:
            return False
        # While a rule builds new nodes, a tensor's consumers include those of the candidates that it has dropped.
        others = (each for each, _ in uses_of(value) if each is not node)
        if value.is_graph_output() or any(each in given or each.graph is not None for each in others):
            return False
        return not is_op(node, "Add") or (first.op_type in PRODUCTS and precision_of(node) == precision_of(first))

    return _fused(nodes, _DLA_TAILS, joins)


def gpu_layers(nodes: Iterable[ir.Node]) -> list[Layer]:
    return _fused(nodes, POINTWISE, lambda layer, _, node: fuses_on_the_gpu(layer[0], node))


def fuses_on_the_gpu(first: ir.Node, pointwise: ir.Node) -> bool:
    """A run of pointwise nodes is one kernel. Any other kernel takes in only what a DLA layer would, and casts."""
    return first.op_type in POINTWISE or (first.op_type not in COPIES and pointwise.op_type in _GPU_TAILS)


def _fused(
    nodes: Iterable[ir.Node], tails: frozenset[str], joins: Callable[[Layer, ir.Value, ir.Node], bool]
) -> list[Layer]:
    layers: list[Layer] = []
    place: dict[ir.Node | None, int] = {}  # the index of each node's layer
    for node in nodes:
        index = len(layers)
        if node.op_type in tails and not node.domain:
            # It can only join the layer that finishes last, as it needs all of its inputs.
            latest = max(live_inputs(node), key=lambda value: place.get(value.producer(), -1), default=None)
            if latest is not None and (before := place.get(latest.producer())) is not None:
                if static_shape(latest) == static_shape(node.outputs[0]) and joins(layers[before], latest, node):
                    index = before
        if index == len(layers):
            layers.append([])
        layers[index].append(node)
        place[node] = index
    return layers
