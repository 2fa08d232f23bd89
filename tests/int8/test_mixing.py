"""The choice of FP16 layers: by accuracy for each millisecond, and with few samples."""

import pytest

from surgery import SurgeryError, VerificationError
from surgery.passes.quantizing.mixing import Mixer
from surgery.quant.search import Move
from surgery.verify.accuracy import Accuracy, Goal
from surgery.verify.tasks.classification import Classification
from surgery.verify.tasks.scoring import TaskAccuracy
from surgery.verify.tasks.uncertainty import share_of_trials
from tests.int8.nets import kernel, manifest, quantize
from tests.int8.test_accuracy import AS_IT_IS, fragile
from tests.models import noise, parse

TASK = Classification(assumed="", outputs=("y",), classes=2, probabilities=False)


class Named(str):
    name = property(str)


def chosen(agreeing, trials, latencies=(1, 2, 3, 4), *, noises=(1, 0.5, 0.25, 0), is_default=True, goal=None):
    """Each argument has an entry for 0, 1, 2 and all 3 layers in FP16."""
    layers = list(map(Named, "abc"))

    def simulate(in_fp16):
        return Accuracy(task=TaskAccuracy(TASK, [share_of_trials("top-1", agreeing[len(in_fp16)], trials)]))

    moves = [Move((layer,), left) for layer, left in zip(layers, noises[1:], strict=True)]
    mixer = Mixer(layers, lambda: (noises[0], moves), simulate, lambda in_fp16: latencies[len(in_fp16)])
    return mixer.choose(goal or Goal(max_loss=10), is_default=is_default, fix="")


def test_a_miss_that_may_be_chance_buys_no_costly_layer():
    assert chosen((13, 16, 16, 16), 16) == 0
    assert chosen((1300, 1600, 1600, 1600), 1600) == 1


def test_a_ruined_model_does_not_pass_for_want_of_samples():
    assert chosen((1, 2, 2, 2), 2) == 1


def test_cheap_layers_are_taken_only_while_the_goal_is_in_doubt_and_the_noise_matters():
    cheap = (1, 1.02, 2, 4)
    assert chosen((16, 16, 16, 16), 16, cheap) == 1
    assert chosen((1600,) * 4, 1600, cheap) == 0
    assert chosen((16, 16, 16, 16), 16, cheap, noises=(0.1, 0.05, 0.02, 0)) == 0


def test_the_users_goal_is_met_by_the_figure_itself_where_it_can_be():
    assert chosen((13, 14, 15, 16), 16, is_default=False) == 2


@pytest.mark.parametrize("is_default", [True, False])
def test_a_noisy_measure_does_not_fail_the_run(is_default):
    assert chosen((3, 7, 7, 7), 8, is_default=is_default) == 1
    assert chosen((3, 7, 7, 7), 8, is_default=is_default, goal=Goal(min_top1=0.9)) == 1


def test_a_clear_miss_names_the_layers_and_the_way_back_from_training():
    with pytest.raises(VerificationError, match=r"most at fault are b, a.*train with quantization"):
        chosen((10, 20, 30, 100), 100, noises=(1, 0.8, 0.01, 0))


def test_of_two_equally_harmful_places_the_faster_goes_first(folder):
    loud, deaf = kernel(32, 32, seed=3), kernel(32, 32, seed=4)
    loud[0] *= 40
    deaf[:, 0] = 0
    body = """a = Conv(x, loud) b = Conv(a, deaf) p = Conv <strides=[8,8]> (b, v)
        c = Conv(p, loud) d = Conv(c, deaf) y = Conv(d, v)"""
    model = parse(f"(float[1,32,64,64] x) => (float[1,32,8,8] y) {{ {body} }}", loud=loud, deaf=deaf, v=kernel(32, 32))
    found = quantize(model, noise(8, 32, 64, 64), equalize=False, method="minmax", fp16_layers=2).int8
    assert set(found.reasons) == {"c", "d"}


def test_a_point_can_be_asked_for_again(folder, files):
    found = quantize(fragile(), **AS_IT_IS, min_snr=26).int8.simulation
    first = files()["out.onnx"], files()["out.calib.cache"]
    assert set(found.at_fault) == {"c", "d"}
    assert manifest()["latency"]["latency_ms"] == next(
        each["latency_ms"] for each in manifest()["int8"]["simulation"]["tradeoffs"] if each["fp16_layers"] == 2
    )
    quantize(fragile(), **AS_IT_IS, fp16_layers=found.fp16_layers)
    assert (files()["out.onnx"], files()["out.calib.cache"]) == first
    with pytest.raises(SurgeryError, match="only 5 layers can be in INT8"):
        quantize(fragile(), fp16_layers=5)


def test_a_change_of_precision_takes_time(folder):
    estimate = quantize(fragile(), keep_fp16="c", min_snr=-100, equalize=False).latency.result
    changes = [layer for layer in estimate.layers if layer.kind == "conversion"]
    assert [layer.name for layer in changes] == ["b to FP16", "c to INT8"]
    assert all(layer.ms > 0 for layer in changes)
