"""A peak search compares a heat map with its own maximum, so both sides must be rounded alike in every precision."""

import onnx
import pytest

from surgery import PassManager
from surgery.pipeline.settings import default_passes
from tests.int8.nets import as_built, kernel, net, quantize, samples
from tests.models import ALL_ON_THE_DLA, all_on_the_dla, f32, parse, run, transform

POOL = "p = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (h)"
MASK = "m = Cast <to=1> (e)  y = Mul(h, m)"


def centre_head(search=f"{POOL}  e = Equal(p, h)", **constants):
    body = f"a = Conv <pads=[1,1,1,1]> (x, k)  r = Relu(a)  b = Conv(r, v)  h = Sigmoid(b)  {search}  {MASK}"
    return net(body, k=kernel(8, 4, 3), **constants)


def assert_same_peaks(model, result):
    for sample in samples(4, seed=1):
        want, got = (run(each, {"x": sample[None]})[0] > 0 for each in (model, result))
        assert (want & got).sum() >= 0.85 * (want | got).sum()


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_int8_keeps_the_peaks(folder, target):
    quantize(
        centre_head(), samples(16), target=target, settings={"passes": all_on_the_dla(default_passes("int8", target))}
    )
    assert_same_peaks(centre_head(), as_built())


def test_no_tensor_of_a_search_by_difference_gets_a_scale(folder):
    quantize(
        centre_head(f"{POOL}  d = Sub(p, h)  e = Less(d, tiny)", tiny=f32(1e-6)),
        samples(16),
        settings={"goal": "no-gpu"},
    )
    scaled = {line.partition(":")[0] for line in (folder / "out.calib.cache").read_text().splitlines()}
    assert "r" in scaled
    assert scaled.isdisjoint("bhpd")


def types(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return {node.name: kinds[node.input[0]] for node in graph.node}


@pytest.mark.parametrize("kept", [[], ["h"], ["e"], ["p"], ["h", "e"], ["h", "e", "y"]])
def test_fp16_rounds_both_sides_or_neither(kept):
    model = parse(
        f"""(float[1,4,8,8] x) => (float[1,4,8,8] y, float[1,4,8,8] z) {{
            h = Sigmoid(x)  {POOL}  e = Equal(p, h)  {MASK}  a = Conv(p, k)  b = Conv(h, k)  z = Add(a, b)
        }}""",
        k=kernel(4, 4),
    )
    reads = types(transform(model, {"convert-dtype": {"to": "fp16", "keep_fp32": kept}})[0])
    half = onnx.TensorProto.FLOAT16
    assert half in (reads["h"], reads["e"]) or reads["p"] != half


@pytest.mark.parametrize("goal", ["auto", "no-gpu"])
def test_the_dla_does_not_pool_scores_that_it_has_not_rounded(goal):
    body = f"h = Erf(x)  {POOL}  e = Equal(p, h)  {MASK}  z = Conv(p, k)"
    model = parse(f"(float[1,4,8,8] x) => (float[1,4,8,8] y, float[1,4,8,8] z) {{ {body} }}", k=kernel(4, 4))
    result = PassManager([ALL_ON_THE_DLA], goal=goal, verify=False).run(model)
    assert ([place.name for place in result.placement.on("dla")].count("p"), "p" in result.fp32_nodes) == (0, True)
