"""A constraint on a node reaches every layer that the parser makes of it."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest

from surgery.deploy.configure import configure_dla, configure_precision
from surgery.deploy.plan import plan_build
from surgery.deploy.script import Job, script_for
from surgery.deploy.trtexec import layer_flags
from surgery.dla.targets.loading import load_target
from surgery.graph.shapes import infer_shapes
from surgery.storage.transaction import file_sha256
from tests.models import i64, noise, parse

SHAPE = "float[1,4,8,8]"


def around(middle, **weights):
    text = f"({SHAPE} x) => (float[1,4,H,W] y) {{ a = Conv(x, w) {middle} y = Conv(n, w) }}"
    return parse(text, w=noise(4, 4, 1, 1), **weights)


def plan_of(model, target="orin-jp6", **pins):
    loaded = ir.from_proto(model)
    loaded.graph.outputs[0].shape = None
    infer_shapes(loaded)
    return plan_build(loaded, load_target(target), use_dla=True, **pins)


class Layer:
    """A real layer, with the name and the metadata that an earlier release's parser gives it."""

    def __init__(self, real, release):
        self._real, self.name, self.precision = real, real.name, None
        if release == "unnamed" and real.name not in ("a", "n", "y", "w"):
            self.name = f"(Unnamed Layer* {id(real)})"
        if release == "8.6":
            self.metadata = real.metadata.replace("]", " | net.py(7): forward | x[0] = 1]")

    def __getattr__(self, name):
        if name == "metadata":
            raise AttributeError(name)
        return getattr(self._real, name)


@pytest.mark.parametrize("release", ["8.5", "8.6", "unnamed"])
@pytest.mark.parametrize("op", ["ReduceL2 <axes=[2]> (a)", "HardSwish(a)", "Sum(a, a, x)", "GlobalLpPool(a)"])
def test_the_api_build_constrains_every_layer_of_a_node_and_no_other(tensorrt, op, release):
    trt, model = tensorrt.trt, around(f"n = {op}")
    _builder, network, _parser = tensorrt.backend.network_from_onnx_bytes(model.SerializeToString())
    layers, on_gpu, flags = [Layer(each, release) for each in network], [], []
    config = SimpleNamespace(set_flag=flags.append, set_device_type=lambda layer, _: on_gpu.append(layer))
    words = ("OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS", "GPU_FALLBACK")
    weakly_typed = SimpleNamespace(float32=trt.float32, float16=trt.float16, DeviceType=trt.DeviceType)
    weakly_typed.BuilderFlag = SimpleNamespace(**{word: word for word in words})
    plan = plan_of(model, fp32_nodes=["n"])
    configure_precision(weakly_typed, layers, config, plan)
    configure_dla(weakly_typed, layers, config, plan)
    kinds = trt.LayerType
    computing = [
        each for each in layers if each.type in (kinds.ELEMENTWISE, kinds.REDUCE, kinds.UNARY, kinds.ACTIVATION)
    ]
    assert len(computing) > 1
    assert all(each.precision == trt.float32 and each in on_gpu for each in computing)
    assert [(each.precision, each in on_gpu) for each in layers if each.type == kinds.CONVOLUTION] == [
        (None, False)
    ] * 2
    assert set(flags) == {"OBEY_PRECISION_CONSTRAINTS", "GPU_FALLBACK"}  # TensorRT refuses PREFER after OBEY


PARSED = """\
[V] [TRT] Registering layer: a for ONNX node: a
[V] [TRT] Registering layer: n for ONNX node: n
[V] [TRT] Registering layer: n_17 for ONNX node: n
[V] [TRT] Registering layer: n_1 for ONNX node: n_1
[V] [TRT] Registering layer: n_1_18 for ONNX node: n_1
[I] Finished parsing network model. Parse time: 0.1
[V] [TRT] Registering layer: n_99 for ONNX node: n
"""


def run_script(board, model, plan):
    onnx.save(model, "net.onnx")
    Path("parsed.log").write_text(PARSED)
    job = Job("net", plan, {"net.onnx": file_sha256(Path("net.onnx"))})
    Path("net.build.sh").write_text(script_for([job], "net.calib.cache"))
    Path("net.build.sh").chmod(0o755)
    return board("net.build.sh", LOG=str(Path("parsed.log").absolute()))


@pytest.mark.parametrize(
    "node", ["n, t = Split <axis=2> ({}, sizes)", "n = HardSwish({})", "n = ReduceL1 <axes=[2]> ({})"]
)
@pytest.mark.parametrize(
    ("target", "before", "further"),
    [("orin-jp6", "b", "n_*"), ("orin-jp6", "n_1", "n_17"), ("orin-jp6.0", "b", "n_17"), ("orin-jp5", "b", "n_17")],
)
def test_the_script_constrains_the_layers_that_have_a_counter(board, node, target, before, further):
    model = around(f"{before} = Relu(a) {node.format(before)}", sizes=i64([4, 4]))
    flags = run_script(board, model, plan_of(model, target, fp32_nodes=["n"])).flags
    assert f"--layerPrecisions=n:fp32,{further}:fp32" in flags
    assert (f"--layerDeviceTypes=n:GPU,{further}:GPU" in flags) == (target != "orin-jp5")
    assert not list(Path().glob(".*partial"))


def test_a_node_with_no_name_is_constrained_under_the_parsers_name_for_it():
    model = around("n = Relu(a)")
    model.graph.node[1].name = ""
    assert layer_flags(plan_of(model, gpu_nodes=["Relu(n)"])) == {"--layerDeviceTypes": {"node_of_n": "GPU"}}


def test_the_nodes_inside_a_constrained_if_are_constrained():
    branches = (f"{key} = g () => ({SHAPE} {op}d) {{ {op}d = {op}(a) }}" for key, op in BRANCHES.items())
    model = around(f"n = If <{', '.join(branches)}> (c)", c=i64(1).astype(bool))
    for attribute in model.graph.node[1].attribute:
        attribute.g.node[0].name = attribute.name
    assert set(plan_of(model, fp32_nodes=["n"]).fp32_nodes) == {"n", *BRANCHES}
    assert set(plan_of(model, gpu_nodes=["n"]).gpu_nodes) == {"n", *BRANCHES}


BRANCHES = {"then_branch": "Exp", "else_branch": "Neg"}


def test_the_script_does_not_build_without_a_constraint_that_trtexec_cannot_take(board):
    model = around("n = Exp(a)")
    model.graph.node[1].name = "it's"
    done = run_script(board, model, plan_of(model, fp32_nodes=["it's"]))
    assert (done.returncode, done.flags, "cannot address" in done.stderr) == (2, None, True)


def test_the_script_does_not_build_where_an_fp32_constraint_would_miss_a_layer(board):
    model = around("n = CumSum(a, axis)", axis=i64(2))
    done = run_script(board, model, plan_of(model, fp32_nodes=["n"]))
    assert (done.returncode, done.flags, "cannot keep all of 'n' in FP32" in done.stderr) == (2, None, True)
    assert run_script(board, model, plan_of(model, gpu_nodes=["n"])).returncode == 0
