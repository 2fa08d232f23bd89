"""`check` against placements that people reported from real Jetsons. The reports are model-labelled.

Each case is the smallest model that has what the report describes, and its node `y` is the one reported on.
A build that failed for want of fallback counts as `gpu`.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.commands.check.examining import check_model
from tests.models import batchnorm, f32, i64, noise, parse

REPORTS = Path(__file__).parents[3] / "shared/dla/observed.json"
JP5, JP6, JP7 = "orin-jp5", "orin-jp6", "orin-jp7"


def case(shape, body, kind="float", outputs="out", **constants):
    """Puts an op other than a reshape on each side of `y`, so that `y` does not count as an I/O adapter."""
    body = body if " = " in body else f"y = {body}"
    model = parse(f"({kind}[{shape}] in) => () {{ x = Abs(in) {body} out = Concat <axis=0> (y, y) }}", **constants)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def conv(shape, filters, kernel=1, attributes="", group=1, kind="float"):
    weight = np.zeros(
        (filters, int(shape.split(",")[1]) // group, kernel, kernel), "float16" if kind == "float16" else "float32"
    )
    return case(shape, f"Conv <group={group}{attributes and ', '}{attributes}> (x, w)", kind, w=weight)


def gemm(rows, inputs, outputs):
    return case(f"{rows},{inputs}", "Gemm(x, w, b)", w=np.zeros((inputs, outputs), np.float32), b=noise(outputs))


def reshape(shape, to):
    return case(shape, "Reshape(x, s)", s=i64(to))


def deconv(kernel, attributes):
    return case("1,8,16,16", f"ConvTranspose <strides=[2,2]{attributes}> (x, w)", w=noise(8, 32, kernel, kernel))


MAP, PADDED = "1,32,20,20", "pads=[1,1,1,1]"
SILU = case(MAP, "s = Sigmoid(x) y = Mul(x, s)")
SPLIT = case(MAP, "y, z = Split <axis=1> (x)")
NEAREST = case(
    MAP,
    'Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (x, , s)',
    s=f32([1, 1, 2, 2]),
)
TRANSPOSE = case("1,2,32,400", "Transpose <perm=[0,1,3,2]> (x)")
ATTENTION = case("1,2,400,400", "Softmax(x)")
PRODUCT = case("1,8,850,32", "t = Transpose <perm=[0,1,3,2]> (x) y = MatMul(x, t)")
INTO_A_SPLIT = case(
    "1,256,20,20", "y = Reshape(x, s) a, b = Split <axis=2> (y) c = Add(a, b)", outputs="c", s=i64([1, 2, 128, 400])
)
SCALAR = case("1,8,850,32", "Mul(x, k)", k=f32(0.2))
DFL = conv("1,16,4,8400", 1)
GROUP_NORM = "r = Reshape(x, three) n = InstanceNormalization(r, s, b) a = Reshape(n, four)"
GROUPS = {"three": i64([32, 4, -1]), "four": i64([32, 8, 4, 4]), **batchnorm(4), "k": noise(8, 1, 1)}
QUANTIZED = case(MAP, "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Relu(d)", s=f32(0.1))
POOL_7 = case("1,2048,7,7", "AveragePool <kernel_shape=[7,7]> (x)")
DYNAMIC = conv("N,3,640,640", 8)

AGREE = {
    "rn50-01": (JP6, "dla", conv("1,3,224,224", 64, 7, "strides=[2,2], pads=[3,3,3,3]")),
    "rn50-02": (JP6, "dla", case(MAP, "Relu(x)")),
    "rn50-03": (JP6, "dla", case("1,64,112,112", f"MaxPool <kernel_shape=[3,3], strides=[2,2], {PADDED}> (x)")),
    "rn50-04": (JP6, "dla", case(MAP, "r = Relu(x) y = Add(x, r)")),
    "rn50-05": (JP6, "gpu", case("1,2048,7,7", "GlobalAveragePool(x)")),
    "rn50-06": (
        JP6,
        "gpu",
        case("1,2048,7,7", "p = GlobalAveragePool(x) y = Flatten(p) g = Gemm(y, w)", outputs="g", w=noise(2048, 2)),
    ),
    "rn50-07": (JP6, "dla", gemm(1, 2048, 1000)),
    "rn50-08": (JP6, "dla", case("1,8", "y = Identity(w) g = Gemm(x, y)", outputs="g", w=noise(8, 8))),
    "detr-01": (JP6, "dla", conv("1,2048,25,34", 256)),
    "detr-02": (JP6, "dla", gemm(850, 256, 256)),
    "detr-03": (JP6, "dla", SCALAR),
    "detr-04": (JP6, "gpu", PRODUCT),
    "detr-05": (JP6, "gpu", case("1,850,256", "LayerNormalization(x, s)", s=noise(256))),
    "detr-06": (JP6, "gpu", case("1,8,850,850", "y = IsNaN(x)")),
    "detr-07": (JP6, "gpu", case("1,8,850,850", "n = IsNaN(x) y = Where(n, k, x)", k=f32(0))),
    "detr-08": (JP6, "gpu", reshape("850,256", [1, 850, 8, 32])),
    "detr-09": (JP6, "gpu", case("1,256,850", "Transpose <perm=[0,2,1]> (x)")),
    "detr-12": (JP6, "gpu", case("1,850,256", "Add(x, x)")),
    "detr-13": (JP6, "gpu", case("850,2048", "Relu(x)")),
    "y11s-01": (JP6, "dla", SILU),
    "y11s-02": (JP6, "dla", SPLIT),
    "y11s-03": (JP6, "dla", case(MAP, "Concat <axis=1> (x, x)")),
    "y11s-04": (JP6, "dla", case(MAP, "MaxPool <kernel_shape=[5,5], pads=[2,2,2,2]> (x)")),
    "y11s-05": (JP6, "dla", NEAREST),
    "y11s-06": (JP6, "dla", case(MAP, "Softmax <axis=1> (x)")),
    "y11s-07": (JP6, "dla", conv("1,128,20,20", 128, 3, PADDED, 128)),
    "y11o-01": (JP6, "gpu", PRODUCT),
    "y11o-02": (JP6, "dla", INTO_A_SPLIT),
    "y11o-03": (JP6, "dla", TRANSPOSE),
    "y11o-04": (JP6, "dla", ATTENTION),
    "y11o-05": (JP6, "gpu", reshape("1,64,80,80", [1, 64, -1])),
    "y11o-06": (JP6, "gpu", case("1,16,4,8400", "Softmax <axis=1> (x)")),
    "y11o-07": (JP6, "gpu", DFL),
    "y11o-08": (JP6, "gpu", case("1,80,8400", "Sigmoid(x)")),
    "y11x-01": ("xavier", "dla", SILU),
    "y11x-02": ("xavier", "dla", NEAREST),
    "y11x-03": ("xavier", "dla", SPLIT),
    "y11x-04": ("xavier", "dla", TRANSPOSE),
    "y11x-05": ("xavier", "dla", SCALAR),
    "y11x-06": ("xavier", "gpu", ATTENTION),
    "y11x-07": ("xavier", "gpu", INTO_A_SPLIT),
    "y11x-08": (
        "xavier",
        "dla",
        case("1,2,64,64", "p = MatMul(x, x) y = Reshape(p, s) r = Relu(y)", outputs="r", s=i64([1, 128, 8, 8])),
    ),
    "y11x-09": ("xavier", "gpu", DFL),
    "u18012-01": (JP5, "gpu", INTO_A_SPLIT),
    "u18012-02": (JP5, "gpu", case("1,4,400", "y, z = Split <axis=1> (x)")),
    "u18012-03": (JP5, "gpu", case("1,2,400", "Concat <axis=1> (x, x)")),
    "u18012-04": (JP5, "dla", ATTENTION),
    "u23488-01": ("xavier", "gpu", case("1,300,1", "Expand(x, s)", s=i64([1, 300, 4]))),
    "u23488-02": ("xavier", "gpu", case(MAP, "Tile(x, s)", s=i64([1, 1, 1, 4]))),
    "u23488-03": ("xavier", "gpu", case("1,1,1,2", "GatherElements(x, i)", i=i64([[[[0, 0]]]]))),
    "u23488-04": ("xavier", "gpu", case("1,300", "v, i = TopK(x, k) y = Mod(i, k)", k=i64([80]))),
    "u16449-01": ("orin-jp6.0", "gpu", case(MAP, "Div(x, k)", k=f32(2))),
    "sam2-01": (JP6, "gpu", case(MAP, "ReduceMean <axes=[1]> (x)")),
    "sam2-02": (JP6, "gpu", case(MAP, "Div(x, x)")),
    "sam2-03": (JP6, "gpu", case(MAP, "Pow(x, k)", k=f32(2))),
    "sam2-04": (JP6, "gpu", case(MAP, "Erf(x)")),
    "y8wide-01": (JP6, "gpu", conv("1,16,4,22680", 1)),
    "yolox-01": (JP6, "gpu", case(MAP, "MaxPool <kernel_shape=[9,9], pads=[4,4,4,4]> (x)")),
    "yolox-02": (JP6, "gpu", case(MAP, "Cast <to=7> (x)")),
    "tut-01": (JP5, "dla", conv("32,3,32,32", 64, 3, f"strides=[2,2], {PADDED}")),
    "tut-02": (JP5, "gpu", case("32,8,4,4", "r = Reshape(x, three) y = InstanceNormalization(r, s, b)", **GROUPS)),
    "tut-04": (JP5, "gpu", case("32,512,2,2", "GlobalAveragePool(x)")),
    "tut-05": (JP5, "dla", case("32,512,2,2", "AveragePool <kernel_shape=[2,2]> (x)")),
    "avg7-01": (JP6, "dla", POOL_7),
    "avg7-02": (JP6, "gpu", QUANTIZED),
    "q19-01": (JP5, "gpu", QUANTIZED),
    "ref-01": (JP5, "dla", POOL_7),
    "ref-02": (JP5, "dla", conv("1,128,200,200", 128, 3, PADDED, 32)),
    "syn-01": (JP5, "dla", conv("1,256,28,28", 256, 5, group=256)),
    "syn-02": (JP5, "dla", conv("1,32,56,56", 64, 5)),
    "t3499-01": (JP5, "gpu", conv("1,512,80,160", 256, 3, PADDED)),
    "t3365-01": (JP5, "gpu", deconv(3, ', auto_pad="SAME_UPPER"')),
    "t4486-01": ("orin-jp6.0", "gpu", case(MAP, "Ceil(x)")),
    "t4413-01": (JP5, "gpu", DYNAMIC),
    "ds27-02": ("xavier", "gpu", case(MAP, "Concat <axis=1> (x)")),
    "mish-01": ("xavier", "gpu", case(MAP, "Softplus(x)")),
    "mish-02": ("xavier", "dla", case(MAP, "s = Softplus(x) t = Tanh(s) y = Mul(x, t)")),
    "shuf-01": ("xavier", "gpu", DYNAMIC),
    "shuf-02": ("xavier", "gpu", reshape(MAP, [1, 2, 16, 20, 20])),
    "shuf-03": ("xavier", "gpu", case("N,3,8,8", "s = Shape(x) y = Gather(s, i)", i=i64([0]))),
    "bench-01": ("xavier", "gpu", gemm(1, 25088, 8)),
    "bench-02": ("xavier", "dla", deconv(3, "")),
    "bench-03": ("xavier", "gpu", reshape("1,9,20,20", [1, 1, 3, 3, 20, 20])),
    "deconv-01": (JP6, "gpu", deconv(4, f", {PADDED}")),
    "llm-01": (JP7, "dla", conv("1,512,1,1", 8192, kind="float16")),
    "llm-02": (JP7, "gpu", conv("1,512,1,1", 8193, kind="float16")),
    "llm-03": (JP7, "gpu", conv("1,5120,1,128", 8, kind="float16")),
    "llm-04": (JP7, "dla", case("1,64,1,128", "Softmax(x)", "float16")),
}
# Each has a row in docs/check.md. The device is the one that was reported.
DISAGREE = {
    "detr-10": (
        JP6,
        "gpu",
        case("850,256", "r = Reshape(x, s) y = Transpose <perm=[0,2,1,3]> (r)", s=i64([1, 850, 8, 32])),
    ),
    "tut-03": (JP5, "gpu", case("32,8,4,4", f"{GROUP_NORM} y = Mul(a, k)", **GROUPS)),
    "t3847-01": ("xavier", "gpu", conv("32,3,32,32", 64, 3, f"strides=[2,2], {PADDED}")),
    "t2318-01": ("xavier", "gpu", case("128,4,8,8", "Add(x, x)")),
    "ds27-01": ("xavier", "gpu", case(MAP, "LeakyRelu(x)")),
    "llm-05": (JP7, "dla", case("1,64,128,128", "MatMul(x, x)", "float16")),
    "llm-06": (JP7, "dla", case("1,5120,1,1", "s = Mul(x, x) y = ReduceMean <axes=[1]> (s)", "float16")),
}
OF_THE_LIMIT = {"detr-11", "detr-14", "seg-01"}


def check(model, target, folder):
    onnx.save(model, folder / "net.onnx")
    return check_model(folder / "net.onnx", target=target)


@pytest.mark.parametrize("report", [*AGREE, *DISAGREE])
def test_the_prediction_is_what_was_reported(report, tmp_path):
    target, device, model = (AGREE | DISAGREE)[report]
    (predicted,) = (each.place.device for each in check(model, target, tmp_path).nodes if each.place.name == "y")
    assert (predicted == device) == (report in AGREE)


def test_resnet_50_is_two_loadables_with_only_the_global_pool_computing_on_the_gpu(tmp_path):
    text = (
        "(float[1,8,7,7] x) => (float[1,1000] y) { c = Conv(x, w) r = Relu(c) p = %s(r) f = Flatten(p) y = Gemm(f, m) }"
    )
    constants = {"w": noise(2048, 8, 1, 1), "m": noise(2048, 1000)}
    placement = check(parse(text % "GlobalAveragePool", **constants), JP6, tmp_path).placement
    assert (placement.loadables, [place.name for place in placement.on("gpu")]) == ((("c", "r"), ("y",)), ["p", "f"])
    # With a plain pool in its place, one loadable was seen to reach from the first Conv to the Gemm.
    placement = check(parse(text % "AveragePool <kernel_shape=[7,7]>", **constants), JP6, tmp_path).placement
    assert (placement.loadables, placement.on("gpu")) == ((("c", "r", "p", "f", "y"),), [])


@pytest.mark.parametrize("target", [JP6, "xavier"])
def test_past_16_loadables_tensorrt_keeps_those_with_the_most_layers_and_then_the_first(target, tmp_path):
    pairs = (f"a{i} = Relu(e{i}) b{i} = Tanh(a{i}) e{i + 1} = Erf(b{i})" for i in range(1, 18))
    body = f"heavy = Conv(x, w) e1 = Erf(heavy) {' '.join(pairs)}"
    findings = check(
        parse(f"(float[{MAP}] x) => (float[{MAP}] e18) {{ {body} }}", w=noise(32, 32, 1, 1)), target, tmp_path
    )
    assert [each.place.name for each in findings.nodes if each.past_the_limit] == ["heavy", "a17", "b17"]


@pytest.mark.skipif(not REPORTS.exists(), reason="the reports are not here")
def test_the_cases_say_what_the_reports_do_and_leave_out_only_those_that_say_too_little():
    reports = {entry["id"]: entry for entry in json.loads(REPORTS.read_text())}
    for name, (_, device, _) in (AGREE | DISAGREE).items():
        assert device == reports[name]["observed"].replace("build-error", "gpu")
    for name in reports.keys() - AGREE.keys() - DISAGREE.keys() - OF_THE_LIMIT:
        entry = reports[name]
        assert (
            entry["onnx_op"].startswith(("(", "unknown"))
            or entry["attributes"] == "unknown"
            or entry["observed"] == "wrong-result"
        )
