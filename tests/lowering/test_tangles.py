"""The seeded models with GPU ops, extra consumers and outputs, device constraints and other batch axes added."""

import random

import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from surgery import PassManager
from tests.lowering import beyond_cnns, generators
from tests.lowering.properties import GENERATORS, SEEDS, Net, assert_same_function, target_for

LIGHT = [each for each in GENERATORS if each not in (generators.wide_layers, generators.convolutions_past_the_buffer)]
VARIED = [generators.networks_of_any_rank, beyond_cnns.recurrent_layers]


def tangled(generator, seed):
    net, rng = Net(seed), random.Random(seed)
    outputs = generator(net)
    outputs, nodes = [outputs] if isinstance(outputs, str) else outputs, []
    typed = net.model([node.output[0] for node in net.nodes]).graph.output
    floats = {value.name for value in typed if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    for node in net.nodes:
        nodes.append(node)
        name, chance = node.output[0], rng.random()
        if name not in floats:
            continue
        if chance < 0.15:  # the GPU stands between it and its consumers
            node.output[0] = f"{name}_raw"
            nodes.append(helper.make_node("Softsign", [node.output[0]], [name], f"{name}_gpu"))
        elif chance < 0.3 and name not in outputs:
            outputs.append(name)
        elif chance < 0.5:  # another consumer, which may move the batch
            consumer = rng.choice(["Erf", "Transpose", "ReduceMax", "Flatten"])
            nodes.append(helper.make_node(consumer, [name], [f"{name}_side"], f"{name}_side"))
            nodes.append(helper.make_node("HardSigmoid", [f"{name}_side"], [f"{name}_out"], f"{name}_out"))
            outputs.append(f"{name}_out")
    net.nodes = nodes
    return net.model(outputs), [node.name for node in nodes if rng.random() < 0.08]


@pytest.mark.parametrize("generator", [*LIGHT, *VARIED * 2], ids=lambda each: each.__name__)
def test_whatever_is_lowered_is_equal_and_splits(generator, request):
    start = 1000 * request.node.callspec.indices["generator"]
    for seed in range(start, start + max(SEEDS // 3, 1)):
        model, on_gpu = tangled(generator, seed)
        passes = [*["simplify"] * (seed % 3 > 0), "lower-for-dla", {"place-layers": {"gpu": on_gpu}}]
        done = PassManager(passes, target=target_for(seed), split=True, for_tensorrt=False).run(model)
        assert_same_function(model, ir.to_proto(done.model), 1e-4)
        assert not set(on_gpu) & {place.name for place in done.placement.on("dla")}, seed
        for part in done.parts:
            onnx.checker.check_model(ir.to_proto(part.model), full_check=True)
