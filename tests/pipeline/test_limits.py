"""A small file that stands for something huge is refused in words, under a cap on memory. A deep graph is not."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from surgery import PassManager, SurgeryError, save_onnx_model
from surgery.graph.limits import MOST_NESTING
from tests.models import batchnorm, check_pass, f32, i64, noise, parse, transform
from tests.pipeline.test_file import HEAD

CAPPED = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
runpy.run_module("surgery", run_name="__main__")
"""


def capped(*arguments):
    return subprocess.run([sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True, timeout=120)


def nested(depth):
    model = parse("(float[2] x, bool c) => (float[2] y) { y = Relu(x) }")
    graph = model.graph
    for level in range(depth):
        del graph.node[:]
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for side, op in (("else_branch", "Neg"), ("then_branch", "Relu")):
            result = helper.make_tensor_value_info(f"{side}{level}", onnx.TensorProto.FLOAT, [2])
            graph = node.attribute.add(name=side, type=onnx.AttributeProto.GRAPH).g
            graph.CopyFrom(helper.make_graph([helper.make_node(op, ["x"], [result.name])], side, [], [result]))
    return model


def calling(*, last):
    """Forty functions, each of which calls the next twice."""
    model = parse("(float[2] x) => (float[2] y) { y = custom.f0(x) }")
    for index in range(40):
        op, domain = (f"f{index + 1}", "custom") if index < 39 else last
        nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("at", "tb")]
        model.functions.append(helper.make_function("custom", f"f{index}", ["a"], ["b"], nodes, model.opset_import))
    return model


def sparse(count, size):
    model = parse("(float[1] x) => (float[1] y) { y = Relu(x) }")
    for index in range(count):
        halves = map(onnx.numpy_helper.from_array, (f32([1]), i64([0])), (f"w{index}", f"i{index}"))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*halves, [size]))
    return model


def with_no_data():
    model = parse("(float[1] x) => (float[N] y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[10**12])
    return model


HUGE = i64([10**5, 10**5, 100])
FILLED = "c = ConstantOfShape(t) a = Add(c, x) y = ReduceSum<keepdims=0>(a)"
MODELS = {
    "input": (lambda: parse("(float[100000,100000] x) => (float[N,N] y) { y = Relu(x) }"), "the limit is"),
    "filled": (lambda: parse(f"(float[1] x) => (float y) {{ {FILLED} }}", t=HUGE), "100000x100000x100, and the limit"),
    "computed": (lambda: parse(f"(float[1] x) => (float y) {{ t = Abs(s) {FILLED} }}", s=HUGE), "the limit is"),
    "weight": (with_no_data, "its shape needs 4000000000000"),
    "sparse": (lambda: sparse(40, 2**28), "16 GiB, with the others, when dense"),
    "subgraphs": (lambda: nested(500), f"more than {MOST_NESTING} deep"),
    "functions": (lambda: calling(last=("Relu", "")), "more than 1,000,000 nodes"),
    "recursion": (lambda: calling(last=("f0", "custom")), "call themselves"),
}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))
FILES = {
    "aliases": (LAUGHS, "expands too far"),
    "merges": (LAUGHS.replace("[x, x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"), "expands too far"),
    "text": (f"frozen: [&a {'x' * 10**5}{', *a' * 10**4}]", "expands too far"),
    "depth": (f"frozen: {'[' * 10**6}", "nested too deeply"),
    "size": ("#" * 2**24, "the limit is 16 MiB"),
    "passes": (f"passes: [{'simplify, ' * 2000}]", "the limit is 1000"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_past_a_limit(folder, name):
    make, words = MODELS[name]
    Path("net.onnx").write_bytes(make().SerializeToString())
    done = capped("convert", "net.onnx", "-o", "out.onnx", "--no-verify")
    assert (done.returncode, words in done.stderr, Path("out.onnx").exists()) == (2, True, False), done.stderr


@pytest.mark.parametrize("name", FILES)
def test_a_pipeline_file_past_a_limit(folder, name):
    Path("p.yaml").write_text(HEAD + FILES[name][0])
    done = capped("run", "p.yaml")
    assert (done.returncode, FILES[name][1] in done.stderr) == (2, True), done.stderr[:500]


def test_an_axis_too_long_for_the_rules_stays_on_the_gpu(folder):
    text = "(float[1,1,1,1000000000] x) => (float[1,1,1,N] y) { h = HardSwish(x) y = Slice(h, a, b, c, d) }"
    onnx.save(parse(text, a=i64([0]), b=i64([10**9]), c=i64([3]), d=i64([2])), "net.onnx")
    done = capped("convert", "net.onnx", "-o", "out.onnx", "--no-verify")
    assert (done.returncode, "an axis of 1000000000 is too long" in done.stdout) == (0, True), done.stderr


def test_subgraphs_nest_up_to_the_limit(surgery):
    onnx.save(nested(MOST_NESTING), "net.onnx")
    assert "Verified" in surgery("convert", "net.onnx", "-o", "out.onnx").out
    for model in (nested(MOST_NESTING + 1), ir.from_proto(nested(MOST_NESTING + 1))):
        with pytest.raises(SurgeryError, match="flatter control flow"):
            PassManager().run(model)
        with pytest.raises(SurgeryError, match="flatter control flow"):
            save_onnx_model(model, "deep.onnx")


def test_a_thousand_folds_into_one_weight():
    lines = "\n".join(f"t{n + 1} = BatchNormalization(t{n}, s, b, m, v)" for n in range(1000))
    steady = batchnorm(8) | {"s": f32([1.0001] * 8), "v": f32([1] * 8), "b": f32([1e-3] * 8), "m": f32([0] * 8)}
    text = f"(float[1,8,9,9] x) => (float[1,8,1,1] t1000) {{ t0 = Conv(x, w)\n{lines} }}"
    result, _ = transform(parse(text, w=noise(8, 8, 9, 9), **steady), "fold-batchnorm", verify=True)
    assert [node.op_type for node in result.graph.node] == ["Conv"]


def test_a_thousand_moves_of_one_weight():
    lines = "\n".join(f"v{n} = Transpose(w{n}) w{n + 1} = Reshape(v{n}, to)" for n in range(500))
    text = f"(float[1,70] x) => (float[1,70] y) {{ {lines}\ny = MatMul(x, w500) }}"
    check_pass("simplify", parse(text, w0=noise(70, 70), to=np.array([70, 70])), "MatMul")
