"""Seeded models, and the properties that the lowering of each must have."""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from surgery import PassManager
from surgery.dla.caveats import caveat
from surgery.dla.targets.loading import load_target
from tests.models import ALL_ON_THE_DLA, feeds_for, interface, run

SEEDS = int(os.environ.get("SURGERY_SEEDS", "12"))  # for each generator
GENERATORS = {}


def target_for(seed):
    return ("orin-jp6", "xavier", "orin-jp6", "orin-jp5")[seed % 4]


def exercises(*rules):
    """Registers a generator, with the rules that its models must trigger between them."""

    def register(generator):
        GENERATORS[generator] = rules
        return generator

    return register


def _code(kind):
    return helper.np_dtype_to_tensor_dtype(np.dtype(kind))


class Net(random.Random):
    """Draws sizes and builds a model from them. `net.Conv(x, weights, pads=...)` adds a node."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.RandomState(seed)
        self.batch, self.opset = self.choice([1, 1, 2]), self.choice([13, 17, 18, 19])
        self.has_softmax = load_target(target_for(seed)).dla.softmax
        self.inputs, self.nodes, self.weights = [], [], []

    def noise(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def sizes(self, count, low=1, high=9):
        return [self.randint(low, high) for _ in range(count)]

    def input(self, *shape, kind=np.float32):
        """Adds an input with the batch before these sizes."""
        return self.bare_input(self.batch, *shape, kind=kind)

    def bare_input(self, *shape, kind=np.float32):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", _code(kind), shape))
        return self.inputs[-1].name

    def conv(self, x, channels, filters, kernel=(1, 1), group=1, **attributes):
        weight = self.noise(filters, channels // group, *kernel)
        return self.Conv(x, weight, *[self.noise(filters)] * self.randint(0, 1), group=group, **attributes)

    def reduce(self, op_type, x, axes, keepdims=1):
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.node(op_type, x, list(axes), keepdims=keepdims)
        return self.node(op_type, x, axes=list(axes), keepdims=keepdims)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, list(map(self._name, inputs)), names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def _name(self, item):
        if item is None or isinstance(item, str):
            return item or ""
        array = np.asarray(item)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def model(self, outputs):
        """Returns the model, with its outputs declared with the shapes that ONNX Runtime gives them."""
        names = [outputs] if isinstance(outputs, str) else outputs
        graph = helper.make_graph(
            self.nodes, "g", self.inputs, [onnx.ValueInfoProto(name=n) for n in names], self.weights
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        for value, array in zip(model.graph.output, run(model, feeds_for(model)), strict=True):
            value.CopyFrom(helper.make_tensor_value_info(value.name, _code(array.dtype), array.shape))
        return model


def draw(generator, seed):
    net = Net(seed)
    return net.model(generator(net))


def lowered(model, target="orin-jp6", passes=("simplify", "lower-for-dla")):
    done = PassManager([*passes, ALL_ON_THE_DLA], target=target, verify=False).run(model)
    return replace(done, reports=[each for each in done.reports if each.name != "place-layers"])


def assert_same_function(model, result, tolerance=2e-5):
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    feeds = {name: array * 3 if array.dtype.kind == "f" else array for name, array in feeds_for(model).items()}
    for want, got in zip(run(model, feeds), run(result, feeds), strict=True):
        assert got.shape == want.shape
        scale = max(np.abs(want).max(), 1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * scale)


def assert_lowers(model, target, parser):
    """Checks that the result equals the original, is one DLA subgraph, parses, and is unchanged by a second run."""
    done = lowered(model, target)
    if any("multiplies by 0" in sentence for sentence in done.reports[-1].declines.values()):
        done = lowered(model, target, ["simplify", {"lower-for-dla": {"assume_finite": True}}])
    result = ir.to_proto(done.model)
    assert_same_function(model, result)
    if any("this ONNX Runtime" in sentence for sentence in done.reports[-1].declines.values()):
        return Counter()
    assert not done.placement.on("gpu"), (done.placement.on("gpu"), done.reports[-1].declines)
    assert done.placement.segments <= 1
    on_dla = {place.name for place in done.placement.on("dla")}
    for node in (node for node in done.model.graph if node.name in on_dla):
        found = caveat(node, load_target(target).dla)
        assert found is None or "Constant layer" in found.text, (node, found)
    parser(result)
    if load_target(target).dla.shuffle_beside_slice:  # else the layers that keep those apart may be placed anew
        assert not lowered(result, target, ["lower-for-dla"]).reports[0].changes
    return Counter(done.reports[-1].changes)
