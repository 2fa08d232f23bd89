"""The scales, as the calibration cache holds them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import PassManager, SurgeryError
from surgery.dla.targets.loading import load_target
from surgery.quant.cache import encode_cache
from surgery.quant.histogram import Histogram
from tests.int8.nets import answers, as_built, classifier, kernel, manifest, net, quantize, samples, snr
from tests.models import batchnorm, f32, noise, ops, transform
from tools.cache_as_qdq import precisions_of, scales_of

pytestmark = pytest.mark.usefixtures("folder")
OUT = Path("out.onnx")
PLAIN = {
    "method": "minmax", "equalize": False, "correct_bias": False, "round_weights": False, "holdout": 0,
    "settings": {"verify": False},
}  # fmt: skip


def histogram(*batches):
    found = Histogram()
    for batch in batches:
        found.add(float(np.abs(batch).max()), batch.astype(np.float32), batch.size)
    return found


def peak(body, data, **weights):
    return np.abs(answers(net(body, "N,C,H,W", **weights), data)).max()


@pytest.mark.parametrize("percentile", [60, 99, 99.99, 100])
def test_a_percentile_is_numpys_within_a_bin(percentile):
    batches = [noise(50_000, seed=seed) * size for seed, size in enumerate((1, 1e-3, 40))]
    expected = np.percentile(np.abs(batches), percentile)
    assert histogram(*batches).range("percentile", percentile) == pytest.approx(expected, rel=1 / 60)


def test_mse_is_near_the_best_range_of_all():
    """It is not the very best, as it counts clipping as worse than rounding."""
    values = np.random.RandomState(0).laplace(size=1_000_000)

    def error(size):
        return np.mean((np.clip(np.rint(values / size * 127), -127, 127) * size / 127 - values) ** 2)

    best = min(map(error, np.linspace(4, np.abs(values).max(), 30)))
    assert error(histogram(values).range("mse")) < 1.25 * best < error(np.abs(values).max())


def test_entropy_clips_an_outlier_and_leaves_an_even_spread_whole():
    assert 3 < histogram(noise(200_000), np.array([50.0])).range("entropy") < 12
    assert histogram(np.random.RandomState(0).uniform(-2, 2, 200_000)).range("entropy") == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("method", ["mse", "entropy", "percentile", "minmax"])
def test_every_method_gives_a_model_near_the_original(method):
    assert quantize(classifier(), method=method).int8.mac_share == 1
    assert 28 < snr(classifier(), as_built()) < 55


@pytest.mark.parametrize(("target", "version"), [("orin-jp6", 100300), ("xavier", 8502)])
def test_the_cache_is_in_tensorrts_format(target, version):
    found = encode_cache({"input:0": 1 / 127, "a b": 1.0}, load_target(target))
    assert found == f"TRT-{version}-EntropyCalibration2\ninput:0: 3c010204\na b: 3f800000\n".encode()


def test_minmax_is_each_tensors_own_peak():
    data = samples()
    quantize(net("a = Conv(x, u) r = Relu(a) y = Conv(r, v)"), data, **PLAIN)
    bodies = {"x": "y = Identity(x)", "a": "y = Conv(x, u)", "r": "a = Conv(x, u) y = Relu(a)"}
    bodies["y"] = "a = Conv(x, u) r = Relu(a) y = Conv(r, v)"
    assert scales_of(OUT) == pytest.approx({name: peak(body, data) / 127 for name, body in bodies.items()}, rel=1e-5)


@pytest.mark.parametrize(
    ("middle", "tied"),
    [
        ("m = Add(a, b)", "ab"),
        ("m = Mul(a, b)", "ab"),
        ("n = Add(a, b) m = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (n)", "nm"),
        ("n = Add(a, b) m = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1> (n)", "nm"),
        ("n = Concat <axis=1> (a, b) m = Conv(n, wide)", "abn"),
    ],
)
def test_the_dlas_ties_take_the_largest_scale(middle, tied):
    weights = {"loud": kernel(8, 4, seed=5) * 4, "wide": kernel(8, 16)}
    quantize(net(f"a = Conv(x, u) b = Conv(x, loud) {middle} y = Conv(m, v)", **weights), **PLAIN)
    scales = scales_of(OUT)
    assert len({scales[name] for name in tied}) == 1
    assert scales["b"] * 127 == pytest.approx(peak("y = Conv(x, loud)", samples(), **weights), rel=1e-5)
    assert not precisions_of(OUT)


@pytest.mark.parametrize("last", ["MaxPool <kernel_shape=[1,1], strides=[2,2]> (a)", "Concat <axis=1> (a, b)"])
def test_no_output_inherits_a_scale(last):
    model = net(f"a = Conv(x, u) b = Conv(x, u2) y = {last}", "N,C,H,W", u2=kernel(8, 4, seed=3) * 50)
    found = quantize(model, **PLAIN).int8
    assert "tie a graph output" in found.reasons["y"]
    assert precisions_of(OUT) == {"y": "fp16"}
    assert "y" not in scales_of(OUT)


def test_an_output_is_never_clipped():
    data = samples()
    data[0, :, 0, 0] *= 30
    quantize(net("y = Conv(x, u)"), data, **PLAIN | {"method": "percentile", "percentile": 99})
    scales = scales_of(OUT)
    assert scales["x"] * 127 < np.abs(data).max() / 4
    assert scales["y"] * 127 == pytest.approx(peak("y = Conv(x, u)", data), rel=1e-5)


def test_a_dead_tensor_gets_no_made_up_scale():
    body = "a = Conv(x, u) d = Conv(a, v, low) r = Relu(d) e = Conv(r, w, low) y = Add(e, a)"
    found = quantize(net(body, low=f32([-1000] * 8)), **PLAIN).int8
    assert "r" not in scales_of(OUT)
    assert "was 0" in found.reasons["d"]
    assert {"d", "e"} <= set(precisions_of(OUT))


def test_sigmoid_and_tanh_are_not_in_int8():
    found = quantize(net("a = Conv(x, u) s = Sigmoid(a) t = Tanh(s) y = Conv(t, v)")).int8
    assert found.int8_nodes == ("a", "y")
    assert set(scales_of(OUT)) == {"x", "a", "t", "y"}


def uneven(activation="Relu(a)"):
    gains = np.geomspace(1, 300, 8).astype(np.float32)
    weights = {"u": kernel(8, 4) * gains[:, None, None, None], "v": kernel(8, 8) / gains[:, None, None]}
    return net(f"a = Conv(x, u, bias) r = {activation} y = Conv(r, v)", bias=gains / 4, six=f32(6), **weights)


def test_equalization_helps_uneven_channels():
    found = []
    for equalize in (False, True):
        quantize(uneven(), **PLAIN | {"equalize": equalize})
        found.append(snr(uneven(), as_built()))
    assert found[1] > found[0] + 10


@pytest.mark.parametrize(
    "activation", ["Relu(a)", "LeakyRelu(a)", "Clip(a, , six)", "Tanh(a)", "Mul(a, a)", "HardSwish(a)"]
)
def test_equalization_never_changes_the_floats(activation):
    quantize(uneven(activation), **PLAIN | {"equalize": True})
    assert snr(uneven(activation), onnx.load(OUT)) > 100


GATED = {
    "hard swish": "r = HardSwish(a)",
    "excitation": "p = GlobalAveragePool(a) e = Conv(p, faint) g = Sigmoid(e) r = Mul(g, a)",
    "swish": "g = Sigmoid(a) r = Mul(a, g)",
    "two gates": "g = Sigmoid(a) h = HardSigmoid(a) r = Mul(h, g)",
    "a gate that spreads it": "p = GlobalAveragePool(a) e = Conv(x, u) g = Sigmoid(e) r = Mul(p, g)",
    "a gate that is also added": "e = Conv(x, u) g = Sigmoid(e) m = Mul(a, g) r = Add(m, g)",
    "a batch norm": "n = Relu(a) k = BatchNormalization(n, s, b, m, var) r = Add(k, n)",
}


@pytest.mark.parametrize("name", GATED)
def test_a_gate_is_not_starved_by_the_tensor_that_it_is_tied_to(name):
    weights = {"loud": kernel(8, 4) * 8, "faint": kernel(8, 8) / 8, **batchnorm(8)}
    weights["var"] = weights.pop("v")
    body, found = f"a = Conv(x, loud) {GATED[name]} y = Conv(r, w)", []
    model = net(body, **{key: array for key, array in weights.items() if f", {key}" in body})
    for equalize in (False, True):
        quantize(model, **PLAIN | {"equalize": equalize})
        found.append(snr(model, as_built()))
        assert snr(model, onnx.load(OUT)) > 100
    assert (found[1] > found[0] + 5) == (name in ("hard swish", "excitation"))


def test_bias_correction_takes_out_the_mean_error():
    weights = np.tile(f32([127, 0.45, 0.45, 0.45]).reshape(1, 4, 1, 1), (8, 1, 1, 1))
    data = np.abs(samples()) * f32([0, 1, 1, 1])[:, None, None]
    model, errors = net("y = Conv(x, u)", u=weights), []
    for correct in (False, True):
        quantize(model, data, **PLAIN | {"correct_bias": correct})
        errors.append(abs((answers(model, data) - answers(as_built(), data)).mean()))
    assert errors[1] < errors[0] / 20


def test_an_average_gets_a_finer_scale_as_a_conv():
    model, found = net("a = Conv(x, u) p = GlobalAveragePool(a) y = Conv(p, v)", "1,8,1,1"), []
    for by_conv in (False, True):
        quantize(model, noise(200, 4, 8, 8), average_by_conv=by_conv, min_snr=-100)
        found.append(snr(model, as_built(), noise(32, 4, 8, 8, seed=1)))
        assert ("AveragePool" in ops(onnx.load(OUT))) != by_conv
    assert found[1] > found[0] + 6


def test_scales_are_measured_for_what_later_passes_make():
    passes = ["calibrate", "simplify", "lower-for-dla", "place-layers"]
    result = quantize(net("a = Conv(x, u) h = HardSwish(a) y = Conv(h, v)"), settings={"passes": passes})
    assert result.int8.int8_nodes == tuple(node.name for node in onnx.load(OUT).graph.node)


def test_int8_with_no_real_data_is_rejected(surgery, files):
    before = files()
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--precision", "int8")
    assert (done.status, files()) == (2, before)
    assert "INT8 needs real samples" in done.err


def test_samples_with_nan_are_rejected():
    data = samples()
    data[4, 0, 0, 0] = np.nan
    with pytest.raises(SurgeryError, match="Sample 4 has NaN"):
        quantize(classifier(), data)


def test_a_dynamic_model_is_told_to_pin_its_shapes():
    model = classifier()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    with pytest.raises(SurgeryError, match="Pin 'x' with --shape"):
        quantize(model)


@pytest.mark.parametrize(
    ("passes", "target", "reason"),
    [
        (["calibrate"], "spark", "FP16 only"),
        (["calibrate", "calibrate"], "gpu", "listed twice"),
        (["calibrate", "strip-qdq"], "gpu", "Move it before calibrate"),
        ([{"calibrate": {"percentile": 99}}], "gpu", "method: percentile"),
        ([{"calibrate": {"min_metric": 1}}], "gpu", "Name one with 'metric'"),
    ],
)
def test_settings_that_cannot_work(passes, target, reason):
    with pytest.raises(SurgeryError, match=reason):
        PassManager(passes, target=target)


def test_a_generator_serves_as_data_and_the_callers_model_is_kept():
    model = classifier()
    result, _ = transform(model, "calibrate", data=(each for each in samples()), target="gpu", verify=True)
    assert "QuantizeLinear" in ops(result)
    assert model == classifier()


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7", "gpu"])
def test_a_node_kept_in_fp32_stays_out_of_int8(surgery, target):
    onnx.save(net("a = Conv(x, u)  b = Conv(a, v)  y = Conv(b, w)"), "in.onnx")
    np.save("data.npy", samples(16))
    flags = "--precision", "int8", "--data", "data.npy", "--keep-fp32", "b", "--target", target
    assert surgery("convert", "in.onnx", "-o", "out.onnx", *flags).status == 0
    assert manifest()["build"]["fp32_nodes"] == ["b"]
    assert "b" not in manifest()["build"].get("int8_nodes", ())
    graph = onnx.load("out.onnx").graph
    kernel_of_b = next(node.input[1] for node in graph.node if node.name == "b")
    assert [each.data_type for each in graph.initializer if each.name == kernel_of_b] == [onnx.TensorProto.FLOAT]
