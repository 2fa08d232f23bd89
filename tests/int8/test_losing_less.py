"""Equalization, ranges, fitted weights, and the decoding that stays out of INT8."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.quant.gains import RangeTerm, best_gains
from surgery.quant.rounding import Rows, fit_layer
from tests.int8.nets import answers, as_built, kernel, manifest, net, quantize, samples, snr
from tests.models import f32, noise, ops, weights
from tools.cache_as_qdq import precisions_of, scales_of

pytestmark = pytest.mark.usefixtures("folder")
OUT = Path("out.onnx")
UNFITTED = {"round_weights": False, "correct_bias": False, "min_snr": -100}
GAINS = np.geomspace(1 / 100, 1, 8).astype(np.float32)


def uneven(middle, peak=30, **more):
    """The channels of `a` differ 100 times, and `v` makes up for that."""
    gains = GAINS * peak / 4
    return net(
        f"a = Conv(x, u) {middle} y = Conv(r, v)",
        u=kernel(8, 4) * gains[:, None, None, None], v=kernel(8, 8) / gains[:, None, None], **more,
    )  # fmt: skip


THROUGH = {
    "SiLU": uneven("g = Sigmoid(a) r = Mul(a, g)"),
    "ReLU6": uneven("r = Clip(a, zero, six)", 6, zero=f32(0), six=f32(6)),
    "Split and Concat": uneven("p, q = Split <axis=1> (a) m = Relu(p) n = LeakyRelu(q) r = Concat <axis=1> (m, n)"),
    "a depthwise Conv": uneven("m = Relu(a) r = Conv <group=8, pads=[1,1,1,1]> (m, k)", k=kernel(8, 1, 3)),
}


@pytest.mark.parametrize("name", THROUGH)
def test_equalization_helps_and_keeps_the_floats(name):
    found = []
    for equalize in (False, True):
        quantize(THROUGH[name], equalize=equalize, **UNFITTED | {"min_snr": None, "fp16_layers": 0})
        found.append(snr(THROUGH[name], as_built()))
        assert snr(THROUGH[name], onnx.load(OUT)) > 100
    assert found[1] > found[0] + 6


def test_a_silu_gets_a_scale_layer_only_where_a_goal_needs_it():
    def layers(model, **options):
        quantize(model, **options)
        return ops(onnx.load(OUT)).count("BatchNormalization")

    assert layers(THROUGH["SiLU"]) == 1
    assert layers(net("a = Conv(x, u) g = Sigmoid(a) r = Mul(a, g) y = Conv(r, v)")) == 0
    assert layers(THROUGH["SiLU"], settings={"verify": False}) == 0


def test_a_relu6_still_clips_the_channels_that_reach_6():
    model = uneven("r = Clip(a, zero, six)", 40, zero=f32(0), six=f32(6))
    quantize(model, **UNFITTED)
    assert snr(model, onnx.load(OUT), samples() * 2) > 100


def test_a_channel_that_is_nearly_dead_on_the_samples_keeps_room():
    faint = kernel(8, 4)
    faint[0] = f32([1, 0, 0, 0])[:, None, None]
    model, quiet = (
        net("a = Conv(x, u) r = Relu(a) y = Conv(r, v)", u=faint),
        samples() * f32([1e-4, 1, 1, 1])[:, None, None],
    )
    quantize(model, quiet, **UNFITTED)
    assert snr(model, as_built(), samples(seed=5) * f32([0.2, 1, 1, 1])[:, None, None]) > 25


def test_gains_that_the_other_samples_contradict_are_dropped():
    model = net("a = Conv(x, k) y = Conv(a, j)", "1,4,8,8", k=f32(np.eye(4))[..., None, None], j=kernel(4, 4))
    data, gains = noise(32, 4, 8, 8), f32([1, 1, 0.05, 0.05])[:, None, None]
    for swapped in (False, True):
        alternating = np.stack([x * (gains[::-1] if swapped and i % 2 else gains) for i, x in enumerate(data)])
        quantize(model, alternating, holdout=0, settings={"verify": False})
        assert ("a.equalized" in scales_of(OUT)) != swapped


def test_the_solver_brings_a_tensor_to_its_gates_range():
    peaks = np.array([1, 1, 100, 3.0])
    term = RangeTerm(np.array([0, 0, 1, 2]), peaks, np.array([1, 1, 1e-4, 0.1]))
    gains = best_gains([term], np.array([1, 1e-3, 1e-3]), np.array([1, 1e3, 1e3]))
    assert gains[1:] * peaks[2:] == pytest.approx([1, 1], rel=0.1)


def test_a_range_ends_where_the_consumer_saturates():
    model = net("a = Conv(x, loud) y = Sigmoid(a)", loud=kernel(8, 4) * 20)
    quantize(model, min_snr=-100)
    assert scales_of(OUT)["a"] * 127 <= 8
    assert snr(model, as_built()) > 20


def test_tiny_scores_are_not_clipped_as_saturated():
    model = net("a = Conv(x, u, low) y = Sigmoid(a)", low=f32([-16] * 8))
    quantize(model, min_snr=-100)
    assert snr(model, as_built()) > 15


def test_a_range_follows_the_channels_that_matter():
    loud, deaf = kernel(8, 4), kernel(8, 8)
    loud[0] *= 8
    deaf[:, 0] = 0
    model, found = net("a = Conv(x, loud) y = Conv(a, deaf)", loud=loud, deaf=deaf), []
    for method in ("minmax", "mse"):
        quantize(model, method=method, equalize=False, **UNFITTED)
        found.append(snr(model, as_built()))
    assert found[1] > found[0] + 5


def correlated(rows, seed):
    mixing = np.random.RandomState(0).randn(6, 64)
    return f32((np.random.RandomState(seed).randn(rows, 6) @ mixing + 0.05 * noise(rows, 64, seed=seed))[None])


@pytest.mark.parametrize(("rows", "gain"), [(2000, 10), (3, 0.9)])
def test_fitted_levels_beat_the_nearest_on_new_inputs(rows, gain):
    exact = noise(1, 16, 64)
    scales = np.abs(exact).max(2, keepdims=True) / 127
    fitting, checking, new = (Rows(x, x @ exact.swapaxes(1, 2)) for x in map(correlated, (rows, rows, 2000), (1, 2, 3)))
    levels, shift = fit_layer(exact, scales, fitting, checking, rounds=True, shifts=True)
    assert (np.abs(levels).max(2) == 127).all()
    assert (levels % 1 == 0).all()
    nearest = new.error(np.rint(exact / scales) * scales, 0 * shift).sum()
    assert nearest / new.error(levels * scales, shift).sum() > gain


def smooth_images(seed=0):
    return samples(seed=seed)[:, :1] + f32(0.05) * samples(seed=seed + 1)


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_the_written_weights_are_on_tensorrts_grid_and_lose_less(target):
    filters = kernel(8, 4, 3)
    filters[:, 0, 0, 0], filters[:, 1, 0, 0] = 12, -12
    model, found = net("y = Conv <pads=[1,1,1,1]> (x, k)", k=filters), []
    for rounds in (False, True):
        quantize(model, smooth_images(), target=target, round_weights=rounds, min_snr=-100)
        found.append(snr(model, as_built(), smooth_images(7)))
    assert found[1] > found[0] + 0.7
    (written,) = (array for array in weights(onnx.load(OUT)).values() if array.ndim == 4)
    levels = written / (np.abs(written).max((1, 2, 3), keepdims=True) / 127)
    assert np.abs(levels - np.rint(levels)).max() < 1e-3


def test_sparse_weights_stay_sparse():
    filters = kernel(8, 4, 3) * f32([1, 0, 1, 0])[:, None, None]
    quantize(net("y = Conv <pads=[1,1,1,1]> (x, k)", k=filters), smooth_images())
    (written,) = (array for array in weights(onnx.load(OUT)).values() if array.ndim == 4)
    assert not written[:, 1::2].any()


def test_a_bias_takes_out_the_error_of_earlier_layers():
    """The small channels of `a` round to 0, which only the next layer's bias can make up for."""
    model = net("a = Conv(x, k, b) y = Conv(a, v)", k=kernel(8, 4) * f32([50] + [0] * 7)[:, None, None, None],
                b=f32([0] + [0.3] * 7), v=kernel(8, 8) * f32([0.01] + [1] * 7)[:, None, None])  # fmt: skip
    errors = []
    for correct in (False, True):
        quantize(model, method="minmax", equalize=False, **UNFITTED | {"correct_bias": correct})
        errors.append(np.abs((answers(model, samples()) - answers(as_built(), samples())).mean((0, 2, 3))).max())
    assert errors[1] < errors[0] / 20


def test_anchors_are_added_and_scaled_outside_int8():
    body = """a = Conv(x, k) near, far = Split <axis=1> (a) low = Sub(cells, near) high = Add(cells, far)
        sum = Add(low, high) centres = Mul(sum, four) sizes = Add(near, far) s = Conv(x, j) scores = Sigmoid(s)
        y = Concat <axis=1> (centres, sizes, scores)"""
    cells = f32(np.mgrid[:8, :8][None] * 10 + 0.5)
    found = quantize(net(body, "1,6,8,8", k=kernel(4, 4), j=kernel(2, 4), cells=cells, four=f32(4))).int8
    assert max(scales_of(OUT).values()) < 0.1
    assert "decodes coordinates" in found.reasons["sizes"]
    assert precisions_of(OUT)["sum"] == "fp16"
    assert manifest()["int8"]["mac_share"] == 1


def test_a_tail_that_decodes_nothing_stays_in_int8():
    assert "m" in quantize(net("a = Conv(x, u) b = Conv(a, v) m = Add(a, b) y = Sigmoid(m)")).int8.int8_nodes


def test_an_activation_that_is_not_fused_would_lose_nothing():
    quantize(net("a = Conv(x, u, low) r = Relu(a) y = Conv(r, v)", low=f32([-1] * 8)), equalize=False)
    assert scales_of(OUT)["a"] == scales_of(OUT)["r"]


def test_samples_that_are_sorted_by_kind_are_all_represented():
    """The last two channels are silent for the first 100 samples, and the gains must not take them as weak."""
    data = noise(200, 4, 8, 8)
    data[:100, 2:] /= 100
    model = net("a = Conv(x, k) y = Conv(a, j)", "1,4,8,8", k=f32(np.eye(4))[..., None, None], j=kernel(4, 4))
    quantize(model, data, min_snr=-100)
    assert snr(model, as_built(), noise(16, 4, 8, 8, seed=1)) > 32
