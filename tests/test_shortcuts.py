"""The optimizations for speed and memory must not change any result."""

import hashlib
import importlib
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager, Pipeline, load_onnx_model, save_onnx_model
from surgery.graph import blocks
from surgery.graph.shapes import infer_shapes
from surgery.passes import precision
from surgery.runtime import session
from surgery.runtime.ranges import RangeCollector
from surgery.storage.load import load_source
from tests.models import check_pass, f32, i64, noise, parse, weights


@pytest.mark.parametrize("kind", ["FLOAT", "BFLOAT16", "INT4", "BOOL", "INT64"])
def test_a_large_tensor_is_scanned_as_protobuf_reads_it(folder, kind):
    dtype = ir.DataType[kind]
    data = np.random.RandomState(0).randint(0, 2, int(2**16 * dtype.itemsize), np.uint8).tobytes()
    tensor = onnx.TensorProto(name="w", data_type=dtype, dims=[2**8, 2**8], raw_data=data, doc_string="about")
    model = parse("(float[1] x) => (float[1] y) { y = Relu(x) }")
    model.graph.initializer.append(tensor)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
    onnx.save(model, "net.onnx")
    source = load_source("net.onnx")
    assert source.sha256 == hashlib.sha256(Path("net.onnx").read_bytes()).hexdigest()
    Path("net.onnx").write_bytes(b"")  # a loaded model does not need its file
    save_onnx_model(source.model, "out.onnx")
    saved = onnx.load("out.onnx").graph
    assert saved.initializer[0] == saved.node[1].attribute[0].t == tensor


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1, 1, 23), (5, 3), (2, 3, 11), (11, 1, 2)])
def test_blocks_are_the_numbers_in_order(monkeypatch, shape):
    monkeypatch.setattr(blocks, "BLOCK", 6)
    array = noise(*shape).T if shape else f32(1)
    pieces = list(blocks.cut(array))
    assert max(piece.size for piece in pieces) <= 6
    np.testing.assert_equal(np.concatenate(pieces), array.ravel())
    np.testing.assert_equal(np.concatenate(list(blocks.cut(array, any_order=True))), array.T.ravel())


def test_a_large_weight_is_never_whole_in_memory(folder):
    table = np.resize(noise(997), (2**14, 2**10))
    model = parse("(int64[1] i) => (float[1,1024] y) { g = Gather(w, i) y = Tanh(g) }", w=table)
    save_onnx_model(model, "net.onnx", use_external_data=True)
    pipeline = Pipeline.from_dict({"input": "net.onnx", "output": "out.onnx", "verify": False})
    pipeline.run()  # for the imports
    tracemalloc.start()
    pipeline.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 2
    np.testing.assert_equal(weights(onnx.load("out.onnx"))["w"], table.astype(np.float16))


def test_cached_shapes_depend_on_constants_and_are_not_shared(folder):
    nodes = "a = Reshape(x, s) b = Reshape(x, t) c = Reshape(x, s)"
    text = f"(float[6] x) => (float[A,B] a, float[C,D] b, float[E,F] c) {{ {nodes} }}"
    onnx.save(parse(text, s=i64([2, 3]), t=i64([3, 2])), "net.onnx")
    infer_shapes(model := load_onnx_model("net.onnx"))
    a, b, c = model.graph.outputs
    a.shape[0], a.dtype = 9, ir.DataType.INT8
    assert (b.shape, c.shape, c.dtype) == ([3, 2], [2, 3], ir.DataType.FLOAT)


def test_cached_folds_depend_on_attributes_and_numbers():
    folds = "a = LeakyRelu<alpha=0.5>(k) b = LeakyRelu<alpha=0.25>(k) c = LeakyRelu<alpha=0.5>(l)"
    text = f"(float[1] x) => (float[4] y) {{ {folds} y = Concat<axis=0>(x, a, b, c) }}"
    check_pass("simplify", parse(text, k=f32([-4]), l=f32([-8])), "Concat")


def test_duplicates_of_duplicates_merge_in_one_round():
    text = "(float[2] x) => (float[2] y) { a = Neg(x) b = Erf(a) c = Neg(x) d = Erf(c) y = Add(b, d) }"
    model = ir.from_proto(parse(text))
    assert importlib.import_module("surgery.passes.simplifying.duplicates").merge_duplicates(model) == 2


def test_ranges_from_the_verifications_runs_are_those_of_the_passs_own(monkeypatch):
    text = "(float[4,4] x) => (float[4,4] y) { a = Mul(x, k) t = Transpose(a) s = Tanh(t) r = Erf(x) y = Div(s, r) }"
    model, found, measured = parse(text, k=f32(1e5 / 2)), [], []
    hazards, measure = precision.fp16_hazards, RangeCollector.measure
    monkeypatch.setattr(precision, "fp16_hazards", lambda *a, **k: found.append(a[1]) or hazards(*a, **k))
    monkeypatch.setattr(RangeCollector, "measure", lambda *a: measured.append(len(found)) or measure(*a))
    results = [PassManager(passes).run(model) for passes in (["simplify", "convert-dtype"], ["convert-dtype"])]
    assert (measured, found[0]) == ([1], found[1])
    assert found[0].largest["t"] == found[0].largest["a"] > 65504
    assert results[0].fp32_nodes == results[1].fp32_nodes >= {"a", "t"}


@pytest.mark.parametrize(("limit", "through_a_file"), [("max", False), ("4096", True)])
def test_weights_that_would_crowd_the_memory_go_through_a_file(folder, monkeypatch, limit, through_a_file):
    Path("memory.max").write_text(limit)
    copies, copy = [], session.scratch_copy
    for name, value in {"_ALWAYS_FED": 0, "_IN_MEMORY": 0, "_CONTAINER_LIMITS": ["memory.max"]}.items():
        monkeypatch.setattr(session, name, value)
    monkeypatch.setattr(session, "scratch_copy", lambda snapshot: copies.append(snapshot) or copy(snapshot))
    assert PassManager().run("net.onnx").verification.verified
    assert bool(copies) == through_a_file
