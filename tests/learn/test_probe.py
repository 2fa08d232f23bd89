"""`probe` against a double whose faults and speed the product does not know."""

import getpass
import json
import re
import socket
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

from surgery.commands.learn.questions import questions_for
from surgery.commands.learn.timings import networks_for
from surgery.deploy.board.layers import specimen
from surgery.deploy.board.pieces import Assembly
from surgery.deploy.board.sketches import Sketch
from surgery.dla.targets.loading import load_target
from tests.deploy.sshd import NEEDS_SSH
from tests.int8.nets import kernel
from tests.learn.test_adapting import is_op, network
from tests.models import f32, parse


def usual_limits(layer):
    """The double knows only op types, so these stand for the documented limits that `probe` asks about."""
    is_deconvolution = layer.op == "ConvTranspose" and (layer["pads"] or layer["group"] > 1)
    is_plane = layer.op == "Mul" and layer.shapes[1][1] == 1 < layer.shapes[1][2]
    return is_deconvolution or is_plane or (layer.op == "Conv" and layer.shapes[0][1] * layer.shapes[0][3] > 80000)


def devices(surgery, model, target):
    onnx.save(model, "other.onnx")
    found = json.loads(surgery("check", "other.onnx", "--target", target, "--json").out)
    return {node["op"]: node["device"] for node in found["nodes"]}


@NEEDS_SSH
def test_the_file_describes_the_board_and_names_nobody(surgery, dla, jetson):
    dla.behave(
        refuses=lambda layer: usual_limits(layer) or (layer.op == "AveragePool" and layer["kernel_shape"] > 5),
        poisons=lambda layer: layer.op == "Mul" and len(set(layer.node.input)) == 1,
        miscomputes=is_op("Pow"),
        also_runs=is_op("HardSwish", "Pow"),
        needs_fallback=lambda layer: layer.op == "Add" and layer.constants,
        slower=3,
    )
    done = surgery("probe", "--on", "jetson", "-o", "board.yaml")
    assert done.status == 0, done.err
    promised = int(re.search(r"in (\d+) builds and a few more", done.out)[1])
    assert (
        done.out.index("that is about") < done.out.index("Build 1 "),
        promised <= len(dla.builds) <= promised + 9,
    ) == (True, True)
    text, target = Path("board.yaml").read_text(), load_target("board.yaml")
    assert {(each.fault, str(each), each.only) for each in target.dla.rejects} == {
        ("unsupported", "AveragePool (window 6 or more)", None),
        ("unsupported", "Add (operand constant, broadcast none)", "no-gpu-fallback"),
        ("uncompilable", "Mul (operand same)", None),
        ("wrong", "every Pow", None),
    }
    assert "every HardSwish" in map(str, target.dla.accepts)
    assert "power mode MODE_30W" in target.summary
    for private in ("jetson", "127.0.0.1", getpass.getuser(), socket.gethostname(), str(dla.home.parent)):
        assert not re.search(rf"\b{re.escape(private)}\b", text)
    assert sorted(path.name for path in Path().iterdir()) == ["board.yaml", "net.onnx"]

    body = "a = Conv(x, v) h = HardSwish(a) y = Mul(h, h)"
    model = parse(f"(float[1,64,20,20] x) => (float[1,64,20,20] y) {{ {body} }}", v=kernel(64, 64))
    assert devices(surgery, model, "board.yaml") == {"Conv": "dla", "HardSwish": "dla", "Mul": "gpu"}
    onnx.save(network(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out/net.onnx", "--target", "board.yaml").status == 0
    estimated = json.loads(surgery("estimate", "out/net.onnx", "--json").out)["latency_ms"]
    assert surgery("build", "out/net.onnx", "-o", "out/net.engine", "--on", "jetson").status == 0
    assert (dla.on_gpu, 1 / 1.5 < estimated / dla.ms < 1.5) == ([], True)


def test_a_dla_with_no_known_ops_and_no_gpu_gets_a_list(surgery, dla):
    runs = is_op("Gelu", "MatMul", "LayerNormalization", "GlobalAveragePool")
    dla.behave(code=110500, also_runs=runs, refuses=lambda layer: usual_limits(layer) or layer.op == "Tanh")
    done = surgery("probe", "--on", "local", "-o", "spark.yaml", "--target", "spark")
    assert done.status == 0, done.err
    assert not any("--allowGPUFallback" in flags or "--useDLACore" not in flags for flags in dla.builds)
    body = "g = Gelu(x) m = MatMul(g, x) n = LayerNormalization(m, s) t = Tanh(n) y = Erf(t)"
    model = parse(
        f"(float16[1,8,8,8] x) => (float16[1,8,8,8] y) {{ {body} }}", opset=20, s=f32([1] * 8).astype("float16")
    )
    assert set(devices(surgery, model, "spark").values()) == {"unknown"}
    assert devices(surgery, model, "spark.yaml") == {
        "Gelu": "dla",
        "MatMul": "dla",
        "LayerNormalization": "dla",
        "Tanh": "gpu",
        "Erf": "gpu",
    }
    assert load_target("spark.yaml").rates.fitted


def test_a_board_with_no_working_dla_is_not_described(surgery, dla):
    Path("board.yaml").write_text("old")
    dla.behave(refuses=lambda _: True)
    done = surgery("probe", "--on", "local", "-o", "board.yaml")
    assert (done.status, "even a plain Conv" in done.err, Path("board.yaml").read_text()) == (2, True, "old")
    assert "ends in .yaml" in surgery("probe", "--on", "local", "-o", "net.onnx").err
    assert "has no DLA" in surgery("probe", "--on", "local", "-o", "b.yaml", "--target", "gpu").err


@pytest.mark.parametrize("name", ["orin-jp6", "orin-jp7"])
def test_tensorrt_parses_every_model_of_the_full_set(parsed, name):
    target = load_target(name)
    questions = questions_for(target.dla, full=True)
    made = [specimen(each.op, each.traits, target, in_int8=each.in_int8) for each in questions]
    assert None not in made
    for question, layer in zip(questions, made, strict=True):
        asked = {key: value for key, value in question.traits.items() if key not in ("before", "int64")}
        assert {key: layer.traits[key] for key in asked} == asked, question
    pieces = [each.piece for each in made]
    for each in networks_for(target, full=True):
        each.draw(sketch := Sketch(target))
        pieces.append(sketch.piece(in_int8=each.in_int8))
    model = ir.to_proto(Assembly(pieces, "Relu", chained=True).model)
    onnx.checker.check_model(model, full_check=True)
    assert parsed(model).count("SELECT") >= len(pieces) - 1
