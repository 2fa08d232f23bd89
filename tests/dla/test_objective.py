"""The goals and the bounds: which device each node gets, and what the run then says."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager, RequirementError, SurgeryError
from surgery.data.preparing import prepare
from surgery.dla.cost import CostModel
from surgery.dla.partition import Mode, Policy, partition
from surgery.dla.targets.loading import load_target
from surgery.pipeline.settings import default_passes
from surgery.report import Observer
from tests.fuzz.graphs import random_model
from tests.models import all_on_the_dla, f32, i64, noise, parse


def cnn(layers=8, channels=64, side=56):
    body = " ".join(f"c{i} = Conv <pads=[1,1,1,1]> (r{i}, w) r{i + 1} = Relu(c{i})" for i in range(layers))
    shape = f"1,{channels},{side},{side}"
    weights = noise(channels, channels, 3, 3) / (9 * channels / 2) ** 0.5
    return parse(f"(float[{shape}] r0) => (float[{shape}] r{layers}) {{ {body} }}", w=weights.astype(np.float32))


def recognizer():
    """A convolution, and then an LSTM over its 32 columns."""
    text = """(float[1,64,3,32] x) => (float[32,1,1,64] y) {
        c = Conv <pads=[0,1,0,1]> (x, k)  s = Reshape(c, flat)  t = Transpose <perm=[2,0,1]> (s)
        y = LSTM <hidden_size=64> (t, w, r) }"""
    weights = {"k": noise(256, 64, 3, 3) / 24, "w": noise(1, 256, 256) / 16, "r": noise(1, 256, 64) / 8}
    return parse(text, flat=i64([1, 256, 32]), **weights)


def converted(model, passes=None, **settings):
    return PassManager(passes, verify=False, **settings).run(model)


def on_gpu(result):
    return {place.op for place in result.placement.on("gpu")}


def test_auto_keeps_a_cnn_whole_although_the_gpu_is_faster():
    result = converted(cnn())
    assert (result.placement.segments, on_gpu(result)) == (1, set())
    assert result.latency.result.latency_ms > 10 * result.latency.gpu_only.latency_ms


def test_fastest_is_the_gpu_for_a_cnn_in_fp16():
    result = converted(cnn(), goal="fastest")
    assert (result.placement.segments, len(result.gpu_nodes)) == (0, 16)
    assert result.latency.result.latency_ms == pytest.approx(result.latency.gpu_only.latency_ms)


def test_fastest_uses_a_dla_that_is_faster(tmp_path):
    (tmp_path / "slow.yaml").write_text("base: orin-jp6\nmodule: {gpu_factor: 0.01}")
    assert on_gpu(converted(cnn(), goal="fastest", target=tmp_path / "slow.yaml")) == set()


def test_an_lstm_is_unrolled_only_for_no_gpu():
    auto, forced = converted(recognizer()), converted(recognizer(), goal="no-gpu")
    assert ("LSTM" in on_gpu(auto), auto.placement.segments, forced.placement.off_the_dla()) == (True, 1, [])
    assert auto.latency.result.latency_ms < forced.latency.result.latency_ms / 2


def test_the_precision_changes_the_choice():
    """In FP16 the GPU's time is worth so much that a slow Transpose stays on the DLA."""
    text = """(float[1,64,64,64] x) => (float[1,64,64,64] y) {
        c = Conv(x, w)  t = Transpose <perm=[0,2,3,1]> (c)  y = Erf(t) }"""
    model, target = ir.from_proto(parse(text, w=noise(64, 64, 1, 1))), load_target("orin")
    prepare(model, {}, Observer())
    fp16, int8 = (
        partition(model, target, Policy(Mode.PROFITABLE, costs=CostModel(target, p))) for p in ("fp16", "int8")
    )
    assert ([*fp16.moved], [node.name for node in int8.moved]) == ([], ["t"])


def test_a_slow_tail_leaves_the_dla_on_each_branch():
    tails = " ".join(f"c{i} = Conv(x, w) t{i} = Softmax <axis=3> (c{i})" for i in range(3))
    text = f"(float[1,8,256,256] x) => (float[1,2,768,256] y) {{ {tails} y = Concat <axis=2> (t0, t1, t2) }}"
    result = converted(parse(text, w=noise(2, 8, 1, 1)), ["place-layers"])
    assert (result.gpu_nodes, result.placement.segments) == ({"t0", "t1", "t2"}, 1)


@pytest.mark.parametrize("seed", range(12))
def test_no_goal_is_beaten_by_another_on_its_own_terms(seed):
    model, _ = random_model(seed)
    auto, fastest = (converted(model, goal=goal) for goal in ("auto", "fastest"))
    forced = converted(model, all_on_the_dla(default_passes()))
    if auto.latency is not None:
        assert fastest.latency.result.latency_ms <= 1.05 * min(
            each.latency.result.latency_ms for each in (auto, forced)
        )
    assert len(forced.placement.on("dla")) >= len(auto.placement.on("dla")) >= len(fastest.placement.on("dla"))


def test_a_tighter_bound_takes_more_gpu_time_and_is_nearly_used_up():
    found = {bound: converted(cnn(12), max_latency=bound).latency.result for bound in (10, 4, 3, 2)}
    assert not found[10].has_gpu_layers
    for bound, estimate in found.items():
        assert min(bound, found[10].latency_ms) - 0.45 < estimate.latency_ms <= bound  # a layer takes 0.4 ms
    assert all(first.gpu_ms < second.gpu_ms for first, second in itertools.pairwise(found.values()))


def test_a_bound_that_nothing_meets_writes_nothing(surgery):
    onnx.save(cnn(), "net.onnx")
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--max-latency", "0.05ms", "--no-verify")
    assert (done.status, Path("out.onnx").exists()) == (1, False)
    assert "max_latency is 0.05 ms, and the result is estimated at 0.1" in done.err


def test_under_no_gpu_the_bound_is_only_checked():
    with pytest.raises(RequirementError, match=r"--precision int8.*--target gpu.*relax the goal"):
        converted(cnn(), goal="no-gpu", max_latency=1)


def test_a_bound_needs_static_shapes():
    with pytest.raises(SurgeryError, match="Pin 'x' with --shape"):
        converted(parse("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Relu(x) }"), max_latency=5)


def int8_run(model, shape, settings, **calibrate):
    samples = [{model.graph.input[0].name: noise(*shape, seed=seed)} for seed in range(8)]
    return PassManager(default_passes("int8", **calibrate), data=lambda: iter(samples), **settings).run(model)


def test_layers_that_the_accuracy_goal_keeps_in_fp16_move_to_the_gpu_to_meet_the_bound():
    model, shape = cnn(6, side=24), (1, 64, 24, 24)
    free = int8_run(model, shape, {}, min_snr=36)
    bound = 0.8 * free.latency.result.latency_ms
    assert int8_run(model, shape, {"verify": False}).latency.result.latency_ms < bound  # so the first placement holds
    bounded = int8_run(model, shape, {"max_latency": bound}, min_snr=36)
    assert (bounded.latency.result.latency_ms <= bound, "Conv" in on_gpu(bounded)) == (True, True)
    assert min(bounded.int8.simulation.outputs.snr.values()) >= 36


def test_int8_with_everything_on_the_gpu_says_so_and_is_estimated_as_fp16(surgery):
    onnx.save(cnn(2, side=8), "net.onnx")
    np.save("x.npy", noise(4, 64, 8, 8))
    done = surgery(
        "convert", "net.onnx", "-o", "out.onnx", "--precision", "int8", "--data", "x.npy", "--goal", "fastest"
    )
    assert (done.status, "No layer is in INT8, because the goal" in done.out) == (0, True)
    assert json.loads(Path("out.manifest.json").read_text())["latency"]["precision"] == "fp16"


def test_max_segments_outranks_the_estimate():
    model = parse(
        """(float[96,1,64] x) => (float[96,1,64] y) {
            a = MatMul(x, k)  h = LSTM <hidden_size=64> (a, w, r)  s = Reshape(h, flat)  y = MatMul(s, m) }""",
        k=noise(64, 512), w=noise(1, 256, 512), r=noise(1, 256, 64), flat=i64([96, 1, 64]), m=noise(64, 64),
    )  # fmt: skip
    assert "LSTM" in on_gpu(converted(model))
    assert converted(model, require={"max_segments": 1}).placement.segments == 1
    assert on_gpu(converted(model, require={"max_gpu_nodes": 0})) == set()


def test_an_approximation_that_would_not_pay_is_left_exact():
    text = (
        "(float[1,4,512,512] x) => (float[1,4,512,512] y) { c = Conv(x, w) s = Sigmoid(c) h = Add(s, one) y = Log(h) }"
    )
    model, passes = parse(text, w=noise(4, 4, 1, 1), one=f32(1)), default_passes(approximate=True)
    assert "Log" in on_gpu(converted(model, passes))
    assert not converted(model, passes, goal="no-gpu").placement.off_the_dla()


def test_a_transpose_that_moves_nothing_is_dropped_between_gpu_nodes_too():
    layer = 'LSTM <hidden_size=32, direction="bidirectional">'
    text = f"""(float[96,1,64] x) => (float[96,2,1,32] y) {{
        h = {layer} (x, w, r)  t = Transpose <perm=[0,2,1,3]> (h)  s = Reshape(t, flat)  y = {layer} (s, w, r) }}"""
    result = converted(parse(text, w=noise(2, 128, 64) / 8, r=noise(2, 128, 32) / 8, flat=i64([96, 1, 64])))
    assert on_gpu(result) == {"LSTM", "Reshape"}
