"""What an INT8 run hands to a build: the cache, the script, Q/DQ and the API's settings."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from surgery.deploy.configure import configure_precision
from surgery.deploy.plan import plan_build
from surgery.dla.targets.loading import load_target
from tests.int8.nets import classifier, kernel, manifest, net, quantize, samples, snr
from tests.models import noise, ops, run, weights
from tools.cache_as_qdq import scales_of

pytestmark = pytest.mark.usefixtures("folder")
CACHE = Path("out.calib.cache")


def test_the_script_passes_the_cache_and_the_layers_that_stay_in_fp16(board):
    quantize(classifier(), keep_fp16="b")
    wanted = {
        "--int8",
        "--fp16",
        "--calib=./out.calib.cache",
        "--precisionConstraints=obey",
        "--layerPrecisions=b:fp16",
    }
    assert wanted <= set(board("out.build.sh").flags)


@pytest.mark.parametrize("spoil", [CACHE.unlink, lambda: CACHE.write_text("TRT-100300-EntropyCalibration2\n")])
def test_no_build_starts_without_the_right_cache(board, surgery, tensorrt, spoil):
    quantize(classifier())
    spoil()
    done = board("out.build.sh")
    assert (done.returncode, done.flags) == (2, None)
    done = surgery("build", "out.onnx", "-o", "out.engine", "--device", "gpu")
    assert (done.status, Path("out.engine").exists()) == (2, False)
    assert "out.calib.cache" in done.err


def test_a_later_run_in_fp16_removes_the_cache_unless_it_was_changed(surgery):
    for change in ("", "x: 3f800000\n"):
        quantize(classifier())
        CACHE.write_text(CACHE.read_text() + change)
        assert surgery("convert", "in.onnx", "-o", "out.onnx").status == 0
        assert CACHE.exists() == bool(change)


def test_the_same_input_gives_the_same_files(files):
    quantize(classifier())
    first = files()
    quantize(classifier())
    assert files() == first


def test_a_weakly_typed_build_gets_the_ranges_and_the_precisions():
    """Stubs replace the board's TensorRT, because TensorRT-RTX has neither call."""

    def layer(node):
        result = SimpleNamespace(name=node.outputs[0].name, dtype="float32", dynamic_range=None)
        return SimpleNamespace(name=node.name, num_outputs=1, get_output=lambda _: result, precision=None)

    class Network(list):
        num_inputs, source = 1, SimpleNamespace(name="x")

        def get_input(self, _):
            return self.source

    result, flags = quantize(classifier(), keep_fp16="b"), set()
    network = Network(map(layer, result.model.graph))
    trt = SimpleNamespace(float32="float32", float16="float16")
    trt.BuilderFlag = SimpleNamespace(OBEY_PRECISION_CONSTRAINTS="obey")
    plan = plan_build(result.model, load_target("orin-jp6"), use_dla=True, int8=result.int8)
    configure_precision(trt, network, SimpleNamespace(set_flag=flags.add), plan)
    assert ({each.name: each.precision for each in network if each.precision}, flags) == ({"b": "float16"}, {"obey"})
    ranges = {t.name: t.dynamic_range for t in (network.source, *(each.get_output(0) for each in network))}
    expected = {name: (-127 * scale, 127 * scale) for name, scale in scales_of(Path("out.onnx")).items()}
    assert {name: bounds for name, bounds in ranges.items() if bounds} == expected


def decoder():
    body = """a = Conv(x, u) r = LeakyRelu(a) d = ConvTranspose <strides=[2,2]> (r, k)
        s = Sigmoid(d) m = Mul(s, d) y = Conv(m, v)"""
    return net(body, "1,8,16,16", k=kernel(8, 8, 2))


def perceptron():
    body = "f = Flatten(x) a = MatMul(f, k) r = Relu(a) y = Gemm(r, head)"
    return net(body, "1,16", k=noise(256, 32) / 16, head=noise(32, 16))


@pytest.mark.parametrize("make", [classifier, decoder, perceptron])
@pytest.mark.parametrize("target", ["orin-jp7", "gpu", "orin-jp6"])
def test_tensorrt_builds_it_with_int8_layers(surgery, tensorrt, monkeypatch, target, make):
    quantize(make(), target=target)
    model, explicit = onnx.load("out.onnx"), target != "orin-jp6"
    onnx.checker.check_model(model, full_check=True)
    assert ("QuantizeLinear" in ops(model), CACHE.exists()) == (explicit, not explicit)
    assert snr(make(), model) > 22
    assert not any(array.dtype == np.int32 and "bias" in name for name, array in weights(model).items())

    kinds, build = set(), tensorrt.backend.engine_bytes_from_network

    def watched(parts, config):
        kinds.update(layer.type for layer in parts[1])
        return build(parts, config)

    monkeypatch.setattr(tensorrt.backend, "engine_bytes_from_network", watched)
    done = surgery("build", "out.onnx", "-o", "out.engine", "--device", "gpu")
    assert done.status == 0, done.err
    assert tensorrt.trt.LayerType.QUANTIZE in kinds


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_the_parts_of_an_int8_model_compute_what_it_does(target):
    model = net("a = Conv(x, u) b = Conv(a, v) e = Erf(b) y = Conv(e, w)")
    passes = [
        {"calibrate": {"method": "minmax"}},
        {"convert-dtype": {"to": "fp16" if target == "orin-jp7" else "keep"}},
        {"place-layers": {"dla": "*"}},
    ]
    quantize(model, target=target, settings={"split": True, "passes": passes})
    tensors = {"x": samples(1)}
    for part in manifest()["parts"]:
        found = run(onnx.load(part["path"]), {name: tensors[name] for name in part["inputs"]})
        tensors |= zip(part["outputs"], found, strict=True)
    assert len(manifest()["parts"]) == 3
    np.testing.assert_array_equal(tensors["y"], run(onnx.load("out.onnx"), {"x": samples(1)})[0])


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7", "gpu"])
def test_a_model_that_is_in_fp16_already(surgery, target):
    onnx.save(classifier(), "in.onnx")
    assert surgery("convert", "in.onnx", "-o", "half.onnx", "--target", "gpu").status == 0
    assert quantize(onnx.load("half.onnx"), target=target).int8.simulation.outputs.snr["y"] > 28


def test_init_writes_the_pipeline_that_convert_runs(surgery):
    os.mkdir("photos")
    for seed in range(20):
        Image.fromarray(np.random.RandomState(seed).randint(0, 256, (9, 12, 3), np.uint8)).save(f"photos/{seed}.jpg")
    flags = "--precision=int8", "--data=photos", "--preprocess=imagenet", "--preprocess=channels=bgr", "--min-snr=25"
    done = surgery("convert", "net.onnx", "-o", "out.onnx", *flags)
    assert "INT8 simulation on 5 samples of held-out data, not on hardware" in done.out
    assert manifest()["int8"]["simulation"]["goal"] == {"min_snr": 25}
    Path("p.yaml").write_text(surgery("init", "net.onnx", *flags).out)
    assert surgery("run", "p.yaml", "--set", "output=again.onnx").status == 0
    assert Path("again.calib.cache").read_text() == CACHE.read_text()
    assert json.loads(Path("again.manifest.json").read_text())["int8"] == manifest()["int8"]
