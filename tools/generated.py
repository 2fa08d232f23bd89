"""Write a model of any size, for the benchmarks.

Usage: python tools/generated.py KIND SIZE OUT.onnx
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery import save_onnx_model

_SIDE = 2048  # of a weight of 16 MiB


class _Net:
    def __init__(self, shape: Sequence[int]) -> None:
        self.x = ir.val("x", ir.DataType.FLOAT, shape)
        self.graph = ir.Graph([self.x], [], nodes=[], opset_imports={"": 17}, name="generated")
        self._seeds = itertools.count()

    def constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        self.graph.register_initializer(value := ir.Value(name=f"w{len(self.graph.initializers)}", const_value=tensor))
        return value

    def weight(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> ir.Value:
        """Adds a random weight, whose values are generated only when it is saved."""
        seed = next(self._seeds)

        def draw() -> ir.TensorProtocol:
            return ir.Tensor(np.random.default_rng(seed).standard_normal(shape, np.float32) * scale + mean)

        return self.constant(ir.LazyTensor(draw, ir.DataType.FLOAT, ir.Shape(shape)))

    def add(self, op_type: str, *inputs: ir.Value | list[int], **attributes: Any) -> ir.Value:
        given = [
            self.constant(ir.Tensor(np.array(each, np.int64))) if isinstance(each, list) else each for each in inputs
        ]
        self.graph.append(node := ir.node(op_type, given, attributes))
        return node.outputs[0]

    def conv(self, x: ir.Value) -> ir.Value:
        return self.add("Conv", x, self.weight(8, 8, 1, 1, scale=0.1))

    def ending_in(self, y: ir.Value) -> ir.Model:
        y.name, y.type, y.shape = "y", self.x.type, self.x.shape
        self.graph.outputs.append(y)
        return ir.Model(self.graph, ir_version=8)


def _repeated(block: Callable[[_Net, ir.Value], ir.Value]) -> Callable[[int], ir.Model]:
    def make(nodes: int) -> ir.Model:
        net = _Net([1, 8, 8, 8])
        y = net.x
        while len(net.graph) < nodes:
            y = block(net, y)
        return net.ending_in(y)

    return make


def _convolution(net: _Net, x: ir.Value) -> ir.Value:
    """Adds a block that needs BatchNorm folding and lowering for the DLA."""
    statistics = (net.weight(8, scale=0.1, mean=mean) for mean in (1, 0.5, 0, 1))
    y = net.add("HardSwish", net.add("BatchNormalization", net.conv(x), *statistics))
    return net.add("Mul", y, net.add("Sigmoid", net.conv(net.add("GlobalAveragePool", y))))


def _tokens(net: _Net, x: ir.Value) -> ir.Value:
    """Adds a block that needs layout changes. Its Erf stays on the GPU, so each block adds a DLA subgraph."""
    y = net.add("Transpose", net.add("Reshape", x, [1, 8, 64]), perm=[0, 2, 1])
    y = net.add("Erf", net.add("Add", net.add("MatMul", y, net.weight(8, 8, scale=0.1)), net.weight(8)))
    return net.add("Reshape", net.add("Transpose", y, perm=[0, 2, 1]), [1, 8, 8, 8])


def weights(mib: int) -> ir.Model:
    """Returns a chain of MatMuls with this many MiB of weights."""
    net = _Net([1, _SIDE])
    y = net.x
    for _ in range(max(mib // 16, 1)):
        y = net.add("Tanh", net.add("MatMul", y, net.weight(_SIDE, _SIDE, scale=_SIDE**-0.5)))
    return net.ending_in(y)


KINDS = {"convolutions": _repeated(_convolution), "tokens": _repeated(_tokens), "weights": weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("size", type=int, help="in nodes, or for weights in MiB")
    parser.add_argument("output")
    given = parser.parse_args()
    save_onnx_model(KINDS[given.kind](given.size), given.output, use_external_data=given.kind == "weights")


if __name__ == "__main__":
    main()
