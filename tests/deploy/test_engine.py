"""Real engines, from whichever TensorRT is installed."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.commands.builders import LocalBuilder
from surgery.deploy.configure import configure_dla
from surgery.deploy.plan import BuildPlan
from surgery.dla.targets.loading import load_target
from tests.models import i64, noise, parse

EXAMPLES = Path(__file__).parents[2] / "examples"
MAGIC = (b"ftrt", b"ptrt", b"vtrt")  # how a serialized engine begins


@pytest.fixture
def no_dla(tensorrt):
    if tensorrt.backend.create_network()[0].num_DLA_cores:
        pytest.skip("this machine has a DLA")


def test_the_example_goes_through_to_an_engine(surgery, tensorrt):
    shutil.copytree(EXAMPLES, "examples", ignore=shutil.ignore_patterns("build"))
    done = surgery("run", "examples/pipeline.yaml", "--set", "build.device=gpu")
    assert done.status == 0, done.err
    engine = Path("examples/build/digits.engine").read_bytes()
    assert engine.startswith(MAGIC)
    assert len(engine) > Path("examples/build/digits.onnx").stat().st_size / 2  # the weights are in it
    manifest = json.loads(Path("examples/build/digits.manifest.json").read_text())
    assert manifest["engine"] == {"builder": tensorrt.name, "device": "gpu"}
    assert "--useDLACore=0" in Path("examples/build/digits.build.sh").read_text()


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_build_takes_the_target_from_the_manifest(surgery, tensorrt, precision):
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--target", "gpu", "--precision", precision).status == 0
    done = surgery("build", "out.onnx", "-o", "engines/net.plan")
    assert done.status == 0, done.err
    assert Path("engines/net.plan").read_bytes().startswith(MAGIC)
    assert "built a GPU engine" in done.out + done.err


@pytest.mark.parametrize(
    ("inputs", "shape"),
    [("a, b", (1, 4, 8)), ("a, b, c", (2, 4, 7)), ("a, b, , c", (1, 4, 8)), ("a, b, c, c", (2, 4, 4))],
)
def test_a_narrowed_slice_is_one_layer_to_tensorrt(surgery, tensorrt, inputs, shape):
    text = f"(float[2,4,8] x) => (float{list(shape)} y) {{ y = Slice(x, {inputs}) }}"
    onnx.save(parse(text, a=i64([1]), b=i64([2**63 - 1]), c=i64([2])), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--precision", "keep", "--target", "gpu").status == 0
    _builder, network, _parser = tensorrt.backend.network_from_onnx_path("out.onnx", strongly_typed=True)
    assert (len(network), tuple(network.get_output(0).shape)) == (1, shape)


@pytest.mark.parametrize(
    "op", ["HardSwish(a)", "Mish(a)", "ConvTranspose(a, w)", "LpNormalization(a)", "LpPool <kernel_shape=[1,1]> (a)"]
)
def test_a_bf16_model_builds_around_ops_that_tensorrt_lacks(surgery, tensorrt, op):
    text = f"(float[1,4,8,8] x) => (float[1,4,8,8] y) {{ a = Conv(x, w) b = {op} y = Conv(b, w) }}"
    onnx.save(parse(text, opset=18, w=noise(4, 4, 1, 1)), "net.onnx")
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--target", "gpu", "--precision", "bf16")
    assert "b stays FP32 because TensorRT has no BF16" in done.out
    assert surgery("build", "out.onnx", "-o", "out.engine").status == 0


def test_builds_a_model_with_external_data(surgery, tensorrt):
    onnx.save(onnx.load("net.onnx"), "big.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert surgery("build", "big.onnx", "-o", "big.engine", "--device", "gpu").status == 0
    assert Path("big.engine").read_bytes().startswith(MAGIC)


@pytest.mark.parametrize("command", ["build net.onnx -o net.engine", "run p.yaml"])
def test_a_dla_build_without_a_dla_is_rejected(surgery, no_dla, files, command):
    Path("p.yaml").write_text("input: net.onnx\noutput: out.onnx\nbuild: {engine: net.engine}\n")
    Path("net.engine").write_bytes(b"earlier")
    before = files()
    done = surgery(*command.split())
    assert (done.status, files()) == (2, before)
    assert "finds no DLA" in done.err


def test_what_tensorrt_cannot_parse_is_named_and_nothing_is_written(surgery, tensorrt, files):
    onnx.save(parse("(float[1,4] x) => (float[1,4] y) { a = Relu(x) y = custom.Warp(a) }"), "net.onnx")
    Path("p.yaml").write_text("input: net.onnx\noutput: out.onnx\ntarget: gpu\nbuild: true\n")
    before = files()
    done = surgery("run", "p.yaml")
    assert (done.status, files()) == (2, before)
    assert "Warp" in done.err.partition("cannot build")[2]


def test_dynamic_inputs_must_be_pinned(surgery, tensorrt):
    onnx.save(parse("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"), "net.onnx")
    done = surgery("build", "net.onnx", "-o", "net.engine", "--device", "gpu")
    assert done.status == 2
    assert "Pin 'x' with --shape" in " ".join(done.err.split())
    assert surgery("build", "net.onnx", "-o", "net.engine", "--device", "gpu", "--shape", "x=2x4").status == 0


def test_an_engine_never_replaces_the_model(surgery, files):
    before = files()
    assert surgery("build", "net.onnx", "-o", "./net.onnx", "--device", "gpu").status == 2
    assert files() == before


@pytest.mark.parametrize(("target", "flag"), [("orin-jp6", "GPU_FALLBACK"), ("spark", "DIRECT_IO")])
def test_the_dla_settings_are_valid_api(folder, tensorrt, target, flag):
    trt = tensorrt.trt
    builder, network, _parser = tensorrt.backend.network_from_onnx_path("net.onnx", strongly_typed=True)
    config = builder.create_builder_config()
    configure_dla(trt, network, config, BuildPlan(load_target(target), use_dla=True, gpu_nodes=("n",)))
    assert config.default_device_type == trt.DeviceType.DLA
    assert config.get_flag(getattr(trt.BuilderFlag, flag))
    pinned = {layer.metadata: config.get_device_type(layer) for layer in network if config.is_device_type_set(layer)}
    assert pinned == {"[ONNX Layer: n]": trt.DeviceType.GPU}


def test_says_how_to_get_tensorrt(surgery, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if "tensorrt" in name else find(name, *rest)
    )
    done = surgery("build", "net.onnx", "-o", "net.engine", "--device", "gpu")
    assert done.status == 2
    assert "pip install tensorrt-rtx-cu12" in " ".join(done.err.split())


def test_data_pins_a_dynamic_input_for_a_build(surgery, monkeypatch):
    onnx.save(parse("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"), "net.onnx")
    np.save("data.npy", np.zeros((3, 4), np.float32))
    shapes, build = [], LocalBuilder.build
    monkeypatch.setattr(
        LocalBuilder, "build", lambda *a: shapes.append(a[1][0].model.graph.inputs[0].shape) or build(*a)
    )
    assert surgery("build", "net.onnx", "-o", "net.engine", "--device", "gpu", "--data", "data.npy").status == 0
    assert shapes == [[3, 4]]
