"""The simulation against an independent one, and the choice of layers that a goal leads to."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import SurgeryError, VerificationError
from surgery.verify.accuracy import Noise
from tests.int8.nets import answers, as_built, classifier, kernel, manifest, net, quantize, samples, snr
from tests.models import f32, noise
from tools.cache_as_qdq import precisions_of, scales_of
from tools.int8_example import MODEL, accuracies

pytestmark = pytest.mark.usefixtures("folder")
OUT = Path("out.onnx")
AS_IT_IS = {"equalize": False, "method": "minmax"}  # or `fragile` would not be


def fragile():
    """`c` has one huge channel that `d` ignores, and that leaves the others a few levels."""
    loud, deaf = kernel(8, 8, seed=3), kernel(8, 8, seed=4)
    loud[0] *= 60
    deaf[:, 0] = 0
    body = "a = Conv(x, u) b = Conv(a, v) c = Conv(b, loud) d = Conv(c, deaf) y = Conv(d, w)"
    return net(body, loud=loud, deaf=deaf)


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp5", "orin-jp7", "gpu"])
@pytest.mark.parametrize("keep", [(), "b"])
def test_the_simulation_is_what_the_files_compute(target, keep):
    np.save("test.npy", test := samples(200, seed=3))
    found = quantize(classifier(), target=target, keep_fp16=keep, settings={"verify": {"test_data": "test.npy"}}).int8
    simulated, built = found.simulation, as_built()
    assert ("b" in found.int8_nodes) == (not keep)
    assert (simulated.data, simulated.samples) == ("test data", 200)
    assert simulated.outputs.snr["y"] == pytest.approx(snr(classifier(), built, test), abs=0.4)
    agreement = np.mean(answers(classifier(), test).argmax(1) == answers(built, test).argmax(1))
    assert simulated.outputs.top1["y"] == pytest.approx(agreement, abs=0.016)


def test_a_tie_is_rounded_away_from_zero():
    data = np.zeros((4, 4, 8, 8), np.float32)
    data[:, 0, 0, :3] = 127, 0.5, -2.5
    seen = []
    model = net("y = Conv(x, u)", "1,4,8,8", u=np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1))
    quantize(model, data, method="minmax", min_snr=0, metric=lambda _, got: seen.append(got["y"][0, 0, 0, :3]) or 0)
    assert seen[0].tolist() == [127, 1, -3]


def test_each_layers_figure_shows_where_the_signal_is_lost():
    layers = quantize(fragile(), **AS_IT_IS, min_snr=0).int8.simulation.layers
    assert list(layers) == list("abcdy")
    assert min(layers[name] for name in "abc") > 25 > 18 > layers["d"]


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_a_goal_moves_only_the_sensitive_layers(target):
    found = quantize(fragile(), target=target, **AS_IT_IS, min_snr=26).int8
    # The last layer may follow them, as that saves a change of precision.
    assert found.reasons in [dict.fromkeys(names, "the accuracy goal needs it") for names in ("cd", "cdy")]
    assert snr(fragile(), as_built()) > 25.5
    assert precisions_of(OUT) == ({} if found.explicit else dict.fromkeys(found.reasons, "fp16"))


def test_with_no_goal_a_ruined_model_is_still_not_written():
    assert set(quantize(fragile(), **AS_IT_IS).int8.reasons) == {"c", "d"}
    assert manifest()["int8"]["simulation"]["goal"] == {"min_snr": 20}


def test_a_goal_out_of_reach_fails_and_writes_nothing(surgery, files):
    quantize(classifier())
    before = files()
    done = surgery("convert", "in.onnx", "-o", "out.onnx", "--precision=int8", "--data=data.npy", "--min-snr=150")
    assert (done.status, files()) == (1, before)
    assert "cannot be met" in done.err


def test_held_out_samples_do_not_calibrate():
    data, judged = samples(16), []
    data[1::4] *= 50
    found = quantize(
        classifier(), data, method="minmax", min_metric=0, metric=lambda *_, index: judged.append(index) or 0
    )
    assert sorted(set(judged)) == [1, 5, 9, 13]
    assert scales_of(OUT)["x"] * 127 == pytest.approx(np.abs(np.delete(data, judged, 0)).max())
    assert found.int8.simulation.data == "held-out data"


@pytest.mark.parametrize("options", [{"holdout": 0}, {"data": samples(1)}])
def test_a_goal_is_never_judged_on_the_calibration_data(options):
    with pytest.raises(SurgeryError, match="not used to calibrate"):
        quantize(classifier(), min_snr=10, **options)


METRICS = """
def nearness(expected, actual):
    return -abs(expected["y"] - actual["y"]).mean()

class Worst:
    error = 0
    def update(self, expected, actual):
        self.error = max(self.error, abs(expected["y"] - actual["y"]).mean())
    def compute(self):
        return -self.error

def broken(expected, actual):
    return actual["boxes"]

def undefined(expected, actual):
    return float("nan")
"""


@pytest.mark.parametrize("name", ["nearness", "Worst"])
def test_a_metric_of_the_users_own_is_a_goal(name):
    Path("metrics.py").write_text(METRICS)
    found = quantize(fragile(), **AS_IT_IS, metric=f"metrics.py:{name}", min_metric=-0.06).int8
    assert set(found.reasons) == {"c", "d"}
    assert -0.06 <= found.simulation.outputs.metric < 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"metric": "metrics.py:broken"}, "The metric .*KeyError"),
        ({"metric": "metrics.py:undefined"}, "gave nan"),
        ({"min_top1": 0.9}, "class_axis"),
    ],
)
def test_a_goal_that_cannot_be_measured_is_not_passed(options, reason):
    Path("metrics.py").write_text(METRICS)
    with pytest.raises(SurgeryError, match=reason):
        quantize(fragile(), **options)


def test_top1_along_a_given_axis():
    found = quantize(fragile(), **AS_IT_IS, class_axis=1, min_top1=0.93).int8
    assert set(found.reasons) == {"c", "d"}
    with pytest.raises(VerificationError, match="min_top1 1"):
        quantize(fragile(), class_axis=1, min_top1=1)


def test_box_coordinates_do_not_hide_ruined_scores():
    expected = np.abs(noise(1, 6, 100)) * f32([300] * 4 + [0.2] * 2)[:, None]
    found = Noise()
    found.add(expected, expected * f32([1] * 4 + [0] * 2)[:, None])
    assert found.decibels == pytest.approx(0)


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7", "gpu"])
def test_the_example_keeps_its_test_accuracy(folder, target):
    in_fp32, in_int8 = accuracies(folder, target)
    recorded = {entry.key: entry.value for entry in onnx.load(MODEL).metadata_props}["held_out_accuracy"]
    assert f"{round(in_fp32 * 360)}/360" == recorded
    assert in_int8 >= in_fp32 - 0.005


def ending_in_top_k():
    return net(
        """a = Conv(x, u)  r = Relu(a)  b = Conv(r, v)  rows = Reshape(b, eight)  c = Conv(r, one)  s = Reshape(c, flat)
        best, places = TopK(s, twenty)  y = Gather <axis=1> (rows, places)""",
        "8,20",
        one=kernel(1, 8), eight=np.array([8, 64]), flat=np.array([64]), twenty=np.array([20]),
    )  # fmt: skip


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_a_model_that_ends_in_a_selection_op_is_measured_before_it(folder, target):
    int8 = quantize(ending_in_top_k(), target=target).int8
    snr = int8.simulation.outputs.snr
    assert (int8.mac_share, len(snr), "y" in snr, min(snr.values()) > 20) == (1, 2, False, True)
    with pytest.raises(VerificationError, match="cannot be met"):
        quantize(ending_in_top_k(), target=target, min_snr=90)
