"""One description of a build, as trtexec's flags and as calls on a real TensorRT config."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import SurgeryError
from surgery.commands.build import build_from
from surgery.commands.builders import LocalBuilder
from surgery.deploy.configure import configure, not_taken
from surgery.deploy.needs import read_build_needs
from surgery.deploy.options import EngineOptions
from surgery.deploy.plan import plan_build
from surgery.deploy.planning import plan_for
from surgery.dla.targets.loading import load_target
from surgery.graph.shapes import infer_shapes
from surgery.pipeline.settings import default_passes
from surgery.quant.outcome import Quantization
from surgery.storage.load import load_source
from tests.deploy.test_script import PINS, chain
from tests.int8.nets import classifier, net, quantize
from tests.models import all_on_the_dla, noise, parse

EVERYTHING = {
    "script_only": True,
    "dla_core": 1,
    "standalone": True,
    "input_format": "dla_hwc4",
    "output_format": {"y": "FP16:dla-linear"},
    "memory": {"dla_sram": "512KiB", "dla_local_dram": "0.5 GiB", "dla_global_dram": 256, "workspace": "64m"},
    "sparsity": True,
    "timing_cache": "caches/orin.cache",
}
POOLS = "--memPoolSize=dlaSRAM:0.5,dlaLocalDRAM:512,dlaGlobalDRAM:256,workspace:64"
RANGE = {"x": {"min": "1x4x8x8", "opt": [2, 4, 8, 8], "max": "8,4,8,8"}}


def manifest(path="out/net.manifest.json"):
    return json.loads(Path(path).read_text())


def stored_plan(path="out/net.onnx", *, use_dla=True):
    source = load_source(path)
    needs = read_build_needs(source)
    return plan_for(source.model, needs.target, needs, None, use_dla=use_dla)


@pytest.mark.parametrize(
    ("target", "own"),
    [
        ("orin-jp6", "--buildDLAStandalone --fp16 --inputIOFormats=fp16:dla_hwc4 --outputIOFormats=fp16:dla_linear"),
        ("orin-jp6.0", "--buildDLAStandalone --fp16 --inputIOFormats=fp16:dla_hwc4 --outputIOFormats=fp16:dla_linear"),
        ("orin-jp5", "--buildDLAStandalone --fp16 --inputIOFormats=fp16:dla_hwc4 --outputIOFormats=fp16:dla_linear"),
        ("orin-jp7", "--buildDLAStandalone --stronglyTyped --inputIOFormats=dla_hwc4 --outputIOFormats=dla_linear"),
    ],
)
def test_every_option_reaches_trtexec_in_the_targets_words(convert, board, target, own):
    said = convert(target=target, build=EVERYTHING)
    rest = [POOLS, "--sparsity=enable", "--timingCacheFile=./orin.cache"]
    assert board("out/net.build.sh").flags[2:-2] == ["--useDLACore=1", *own.split(), *rest]
    assert Path("out/net.loadable").read_text() == "new"
    assert ("has no --buildDLAStandalone" in said) == (target == "orin-jp5")


class Watched:
    """Passes everything on to TensorRT's own object, which checks the types, and notes it."""

    def __init__(self, real):
        vars(self).update(real=real, calls=[])

    def __setattr__(self, name, value):
        setattr(self.real, name, value)
        self.calls.append((name, value))

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            return getattr(self.real, name)(*arguments)

        return call if callable(getattr(self.real, name)) else getattr(self.real, name)


def configured(tensorrt, plan):
    builder, network, parser = tensorrt.backend.network_from_onnx_path("out/net.onnx", strongly_typed=True)
    config = Watched(builder.create_builder_config())
    configure(tensorrt.trt, builder, network, config, plan, typed=True)
    return network, config, (builder, parser)


def test_every_option_reaches_the_real_config_by_way_of_the_manifest(convert, tensorrt):
    convert(target="orin-jp7", build=EVERYTHING)
    trt, plan = tensorrt.trt, stored_plan()
    network, config, _alive = configured(tensorrt, plan)
    real, pools = config.real, trt.MemoryPoolType
    assert (real.default_device_type, real.engine_capability) == (
        trt.DeviceType.DLA,
        trt.EngineCapability.DLA_STANDALONE,
    )
    flags = {
        name: real.get_flag(getattr(trt.BuilderFlag, name)) for name in ("GPU_FALLBACK", "DIRECT_IO", "SPARSE_WEIGHTS")
    }
    assert flags == {"GPU_FALLBACK": False, "DIRECT_IO": True, "SPARSE_WEIGHTS": True}
    assert network.get_input(0).allowed_formats == 1 << int(trt.TensorFormat.DLA_HWC4)
    assert network.get_output(0).allowed_formats == 1 << int(trt.TensorFormat.DLA_LINEAR)
    assert real.get_memory_pool_limit(pools.WORKSPACE) == 64 << 20
    assert plan.timing_cache == os.path.abspath("caches/orin.cache")

    # A TensorRT with no DLA takes these calls and forgets them, which a build must notice.
    sizes = {pools.DLA_MANAGED_SRAM: 512 << 10, pools.DLA_LOCAL_DRAM: 1 << 29, pools.DLA_GLOBAL_DRAM: 256 << 20}
    assert all(("set_memory_pool_limit", *pair) in config.calls for pair in sizes.items())
    assert ("DLA_core", 1) in config.calls
    forgotten = ["dla_core", "dla_sram", "dla_local_dram", "dla_global_dram"]
    assert not_taken(trt, real, plan) == (forgotten if tensorrt.is_rtx else [])


def test_the_script_and_the_api_constrain_the_same_layers(convert, board, tensorrt):
    convert(chain(), passes=PINS)
    network, config, _alive = configured(tensorrt, stored_plan())
    pinned = [layer.name for layer in network if config.real.is_device_type_set(layer)]
    assert "--layerDeviceTypes=" + ",".join(f"{name}:GPU" for name in pinned) in board("out/net.build.sh").flags
    assert config.real.get_flag(tensorrt.trt.BuilderFlag.GPU_FALLBACK)


def test_a_profile_makes_a_dynamic_gpu_engine(convert, board, tensorrt, surgery):
    assert "needs trtexec's --shapes" not in convert(chain("N"), target="gpu", build={"profile": RANGE})
    assert Path("out/net.engine").stat().st_size
    done = board("out/net.build.sh", MEASURE="1")
    assert done.flags[5:8] == ["--minShapes=x:1x4x8x8", "--optShapes=x:2x4x8x8", "--maxShapes=x:8x4x8x8"]
    assert "--shapes=x:2x4x8x8" in Path("board/arguments.run").read_text()
    _, config, _alive = configured(tensorrt, stored_plan(use_dla=False))
    (profile,) = (call[1] for call in config.calls if call[0] == "add_optimization_profile")
    assert [tuple(shape) for shape in profile.get_shape("x")] == [(batch, 4, 8, 8) for batch in (1, 2, 8)]
    flags = "--device", "gpu", "--profile", "x=1x4x8x8:1x4x8x8:3x4x8x8"
    assert surgery("build", "net.onnx", "-o", "net.engine", *flags).status == 0


def test_a_gpu_script_spells_formats_for_the_release_that_it_finds(convert, board):
    convert(target="gpu", io="dla", build={"script_only": True, "input_format": "hwc8"})
    assert "--inputIOFormats=fp16:hwc8" in board("out/net.build.sh", CODE="101602").flags
    assert "--inputIOFormats=hwc8" in board("out/net.build.sh", CODE="110100").flags


def test_the_timing_cache_goes_through_the_real_config(convert, tensorrt, monkeypatch):
    assert "does not use a timing" in convert(target="gpu", build={"timing_cache": "t.cache"}) or not tensorrt.is_rtx
    assert Path("t.cache").exists() != tensorrt.is_rtx
    monkeypatch.setattr(type(tensorrt), "is_rtx", False)
    monkeypatch.setattr(type(tensorrt), "builds_typed", lambda *_, **__: True)
    assert build_from("out/net.onnx", "e.engine").files[:2] == [Path("e.engine").absolute(), Path("t.cache").absolute()]
    assert Path("t.cache").stat().st_size > 0


def test_a_gpu_engine_of_a_dla_model_leaves_the_dlas_options_out(convert, surgery, tensorrt):
    convert(build=EVERYTHING)
    assert surgery("build", "out/net.onnx", "-o", "e.engine", "--device", "gpu").status == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"build": {"memory": {"dla_sram": "600KiB"}}}, "power of two, of 4KiB or more. Give one, such as 512KiB"),
        ({"build": {"memory": {"dla_sram": "2KiB"}}}, "power of two"),
        ({"build": {"memory": {"workspace": "lots"}}}, "is not a size"),
        ({"build": {"memory": {"dla_ram": 1}}}, "Did you mean 'dla_sram'"),
        ({"build": {"input_format": "chw61"}}, "Did you mean"),
        ({"build": {"input_format": "int8:chw16"}}, "chw16 holds fp16, not int8"),
        ({"build": {"input_format": {"z": "chw16"}}}, "'input_format' names 'z'"),
        ({"build": {"input_format": "int8:chw32"}}, "no INT8 scale"),
        ({"build": {"output_format": "dla_hwc4"}}, "for inputs with 1, 3 or 4 channels"),
        ({"build": {"input_format": "hwc16"}}, "hwc16 only from TensorRT 10.10, and orin-jp6 has 10.3"),
        ({"build": {"gpu_fallback": False, "input_format": "linear"}}, "With no GPU fallback, use fp16:chw16"),
        ({"build": {"profile": RANGE}}, "The DLA needs static shapes"),
        ({"build": {"host": "jetson"}}, "script_only builds nothing"),
        ({"build": {"timing_cache": "elsewhere/net.onnx"}}, "both the output and the timing cache"),
        ({"build": {"sparsity": True}, "target": "xavier"}, "has no sparsity"),
        ({"build": {"standalone": True}, "target": "gpu"}, "applies only to the DLA"),
        ({"build": {"input_format": "dla_linear"}, "target": "gpu"}, "That format is DLA-only"),
        ({"build": {"input_format": "chw16"}, "target": "orin-jp7"}, "Convert with --dla-io"),
        ({"build": {"profile": RANGE}, "target": "gpu"}, "not a dynamic input"),
        ({"build": {"profile": {"x": {"min": [2], "opt": [1], "max": [2]}}}, "target": "gpu"}, "do not fall"),
        ({"build": {}, "save": {"external_data_name": "net.engine"}}, "both the external data and the script's"),
    ],
)
def test_what_cannot_be_built_is_rejected_before_anything_is_written(convert, settings, words):
    assert words in convert(status=2, **settings | {"build": settings["build"] | {"script_only": True}})
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--memory 1MiB", "is not NAME=VALUE"),
        ("--memory dla_sram=1 --memory dla_sram=2", "two values"),
        ("--profile x=1x3", "three shapes"),
        ("--input-format chw16 --input-format chw32", "is not NAME=VALUE"),
        ("--standalone --device gpu", "applies only to the DLA"),
        ("--timing-cache net.onnx", "both the model and the timing cache"),
        ("--on -oProxyCommand=false", "is not a host"),
    ],
)
def test_mistakes_in_the_flags(surgery, flags, words):
    done = surgery("build", "net.onnx", "-o", "net.engine", *flags.split())
    assert (done.status, words in done.err) == (2, True), done.err


def test_options_are_stored_as_they_are_read():
    options = EngineOptions.parse({key: EVERYTHING[key] for key in EVERYTHING.keys() - {"script_only"}}, "options")
    assert EngineOptions.model_validate(json.loads(json.dumps(options.stored()))) == options


def test_a_standalone_build_of_a_model_that_needs_the_gpu_says_to_split(convert):
    said = convert(net("a = Conv(x, u) e = Erf(a) y = Conv(e, v)"), 1, build={"standalone": True, "script_only": True})
    assert "e (" in said
    assert "Add --split" in said
    build = {"standalone": True, "script_only": True}
    assert "no node is predicted" in convert(net("y = Erf(x)", "1,4,8,8"), 1, split=True, build=build)


def in_parts(target="orin-jp6", **build):
    model = net("a = Conv(x, u) b = Conv(a, v) e = Erf(b) f = Flatten(e) y = Softsign(f)", "1,512")
    return quantize(
        model, target=target, settings={"split": True, "build": {"standalone": True, "script_only": True} | build}
    )


def test_each_part_is_built_for_its_device_and_neighbours_share_a_format(folder, board):
    scales = in_parts(input_format="int8:dla_hwc4").int8.scales
    assert board("out.build.sh", MEASURE="1").returncode == 0
    dla, gpu = (set(line.split()) for line in Path("board/arguments.all").read_text().splitlines())
    both = {"--int8", "--calib=./out.calib.cache"}
    assert both | {"--buildDLAStandalone", "--inputIOFormats=int8:dla_hwc4", "--outputIOFormats=fp16:chw16"} <= dla
    assert both | {"--onnx=./out.1.gpu.onnx", "--inputIOFormats=fp16:chw16", "--outputIOFormats=fp16:chw"} <= gpu
    assert not any("DLA" in flag or "Fallback" in flag for flag in gpu)
    first, second = manifest("out.manifest.json")["build"]["engines"]
    assert (first["path"], second["path"]) == ("out.0.dla.loadable", "out.1.gpu.engine")
    assert all(Path(each["path"]).read_text() == "new" for each in (first, second))
    assert first["outputs"] == second["inputs"]
    binding = {"name": "x", "shape": [1, 4, 8, 8], "dtype": "int8", "format": "dla_hwc4", "scale": scales["x"]}
    assert first["inputs"] == [binding]
    assert manifest("out.manifest.json")["io"]["inputs"][0]["engine"]["dtype"] == "int8"


def test_from_tensorrt_11_the_gpu_does_not_read_the_dlas_format(surgery, tensorrt):
    in_parts("orin-jp7")
    dla, gpu = manifest("out.manifest.json")["build"]["engines"]
    assert [each["format"] for each in (*dla["outputs"], *gpu["inputs"])] == ["chw16", "linear"]
    assert surgery("build", "out.1.gpu.onnx", "-o", "e.engine").status == 0
    done = surgery("build", "out.1.gpu.onnx", "-o", "e.engine", "--input-format", "chw16")
    assert ("has chw16 only on the DLA" in done.err) == tensorrt.builds_typed(use_dla=True)


def test_one_part_that_fails_replaces_no_engine(folder, board):
    in_parts()
    board("out.build.sh", ENGINE="old")
    names = sorted(os.listdir())
    assert board("out.build.sh", FAIL_ON="1.gpu.onnx").returncode == 2
    assert (Path("out.0.dla.loadable").read_text(), sorted(os.listdir())) == ("old", names)


def test_a_part_is_built_by_the_manifest_of_the_whole(folder, monkeypatch):
    result, plans = in_parts(), []

    def build(_, pieces, engines):
        plans.extend(piece.plan for piece in pieces)
        raise SurgeryError("far enough")

    monkeypatch.setattr("surgery.commands.build.ready_tensorrt", lambda **_: None)
    monkeypatch.setattr(LocalBuilder, "build", build)
    for name, words in (("out.0.dla", "far enough"), ("out.1.gpu", "far enough"), ("out", "built in parts")):
        with pytest.raises(SurgeryError, match=words):
            build_from(f"{name}.onnx", "e.bin")
    dla, gpu = plans
    assert (dla.standalone, dla.use_dla, gpu.standalone, gpu.use_dla) == (True, True, False, False)
    assert (dla.int8.scales, dla.outputs) == (pytest.approx(result.int8.scales), gpu.inputs)
    with pytest.raises(SurgeryError, match="far enough"):
        build_from("out.onnx", "e.bin", options={"standalone": False})
    assert (plans[-1].gpu_fallback, [each.format for each in plans[-1].inputs]) == (True, ["linear"])
    onnx.save(classifier(), "out.0.dla.onnx")
    with pytest.raises(SurgeryError, match=r"another version of out\.0\.dla"):
        build_from("out.0.dla.onnx", "e.bin")


def test_a_typed_builder_does_not_pass_over_a_type_that_it_cannot_set(surgery, tensorrt):
    if not tensorrt.is_rtx:
        pytest.skip("this TensorRT can")
    done = surgery("build", "net.onnx", "-o", "e.engine", "--device", "gpu", "--input-format", "fp16:linear")
    assert (done.status, "keeps the model's own types" in done.err) == (2, True)


def test_an_integer_input_keeps_its_type_among_formats(convert, board):
    text = "(float[1,4,2,2] x, int32[2] i) => (float[1,2,2,2] y) { a = Conv(x, w) y = Gather <axis=1> (a, i) }"
    model, build = parse(text, w=noise(4, 4, 1, 1)), {"script_only": True}
    np.savez("d.npz", x=noise(1, 4, 2, 2), i=np.array([0, 3], np.int32))
    assert "Only floats" in convert(model, 2, data="d.npz", build=build | {"input_format": "chw16"})
    convert(model, data="d.npz", build=build | {"input_format": {"x": "chw16"}})
    assert "--inputIOFormats=fp16:chw16,int32:chw" in board("out/net.build.sh").flags


def test_a_profile_is_the_engines_only_one(surgery, tensorrt, monkeypatch):
    """This Conv cannot take the size of 1 that Polygraphy's own profile would have."""
    model = parse("(float[N,4,H,W] x) => (float[N,4,A,B] y) { y = Conv(x, w) }", w=noise(4, 4, 5, 5))
    onnx.save(model, "net.onnx")
    counts, build = [], tensorrt.backend.engine_bytes_from_network
    monkeypatch.setattr(
        tensorrt.backend,
        "engine_bytes_from_network",
        lambda parts, config: counts.append(config.num_optimization_profiles) or build(parts, config),
    )
    done = surgery("build", "net.onnx", "-o", "e", "--target", "gpu", "--profile", "x=1x4x8x8:2x4x8x8:4x4x16x16")
    assert (done.status, counts) == (0, [1]), done.err


def test_a_script_for_any_gpu_stops_where_trtexec_lacks_a_format(convert, board):
    said = convert(target="gpu", io="dla", build={"script_only": True, "input_format": "hwc16"})
    assert "hwc16 only from TensorRT 10.10" in said
    done = board("out/net.build.sh", CODE="100900")
    assert (done.returncode, done.flags, "hwc16 only from" in done.stderr) == (2, None, True)
    assert "--inputIOFormats=fp16:hwc16" in board("out/net.build.sh", CODE="101000").flags


@pytest.mark.parametrize(
    ("body", "kind", "more", "words"),
    [
        ("y = Conv(x, u)", "fp16", {}, None),
        ("y = Conv(x, u)", "int8", {"int8_nodes": ("y",)}, None),
        ("y = Conv <group=4> (x, k)", "fp16", {}, None),
        ("m = Mul(x, x) y = Conv(m, u)", "fp16", {}, "its consumer 'm' is a Mul"),
        ("a = Conv(x, u) c = Concat <axis=1> (x, x) y = Add(a, c)", "fp16", {}, "its consumer 'c' is a Concat"),
        ("y = Conv(x, u)", "fp16", {"int8_nodes": ("y",)}, "computes in INT8. Use int8:dla_hwc4"),
        ("y = Conv(x, u)", "int8", {"int8_nodes": ()}, "computes in FP16. Use fp16:dla_hwc4"),
        ("y = Conv(x, u)", "fp16", {"gpu_nodes": ("y",)}, "must stay on the GPU"),
        ("y = Conv <pads=[1,1,1,1]> (x, u)", "fp16", {}, "stays on the GPU because"),
    ],
)
def test_only_a_conv_on_the_dla_reads_dla_hwc4_and_in_its_own_precision(body, kind, more, words):
    model = ir.from_proto(net(body, "1,8,H,W", k=noise(8, 1, 1, 1)))
    model.graph.outputs[0].shape = None
    infer_shapes(model)
    int8 = Quantization(False, {"x": 0.1}, more["int8_nodes"]) if "int8_nodes" in more else None
    given = {"gpu_nodes": more.get("gpu_nodes", ()), "options": EngineOptions(input_format=f"{kind}:dla_hwc4")}
    with pytest.raises(SurgeryError, match=words) if words else contextlib.nullcontext():
        assert (
            plan_build(model, load_target("orin-jp6"), use_dla=True, int8=int8, **given).inputs[0].format == "dla_hwc4"
        )


def test_a_part_with_no_scale_is_no_int8_build(folder, board):
    model = net("e = Erf(x) s = Sigmoid(e) a = Conv(s, u) b = Conv(a, v) t = Sigmoid(b) y = Erf(t)")
    settings = {"split": True, "build": {"standalone": True, "script_only": True}}
    settings["passes"] = all_on_the_dla(default_passes("int8"))
    assert not {"x", "e", "t", "y"} & quantize(model, settings=settings).int8.scales.keys()
    assert board("out.build.sh").returncode == 0
    builds = [set(line.split()) for line in Path("board/arguments.all").read_text().splitlines()]
    assert [len(flags & {"--int8", "--calib=./out.calib.cache"}) for flags in builds] == [0, 2, 0]
    assert all("--fp16" in flags for flags in builds)


@pytest.mark.parametrize(("code", "anyway"), [("100300", ""), ("100700", ""), ("8602", "1")])
def test_the_cache_names_the_release_that_builds(folder, board, code, anyway):
    quantize(classifier(), settings={"verify": False})
    before, copy = Path("out.calib.cache").read_text(), 'for a; do case $a in --calib=*) cp "${a#*=}" seen;; esac; done'
    assert board("out.build.sh", CODE=code, ANY_TENSORRT=anyway, THEN=copy).returncode == 0
    assert Path("seen").read_text() == before.replace("TRT-100300-", f"TRT-{code}-")
    assert (Path("out.calib.cache").read_text(), list(folder.glob("*partial"))) == (before, [])
