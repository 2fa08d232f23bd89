"""Reading each dialect of log, past its traps."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

from surgery.deploy.audit.names import NodeFinder
from tests.audit.logs import LISTS_8, TIMING, VERBOSE_10, run_of, stamped
from tests.models import noise, parse

UNSUPPORTED = "[W] [TRT] Layer '{}' ({}): Unsupported on DLA. Switching this layer's device type to GPU.\n"


@pytest.fixture
def audit(surgery):
    def read(log, *flags):
        Path("build.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        done, shown = (surgery("audit", "build.log", *flags, *more) for more in (["--json"], []))
        assert (done.status, shown.status) == (0, 0), done.err
        return json.loads(done.out) | {"text": shown.out}

    return read


def model():
    body = (
        """a = Conv(x, w) r = Relu(a) j = Concat <axis=1> (r, a) b = Conv(j, k) e = Erf(b) c = Conv(e, w) y = Relu(c)"""
    )
    shape = "float[1,4,8,8]"
    onnx.save(parse(f"({shape} x) => ({shape} y) {{ {body} }}", w=noise(4, 4, 1, 1), k=noise(4, 8, 1, 1)), "net.onnx")
    return "--model", "net.onnx"


def test_a_verbose_log_of_10_is_read_by_its_end_and_not_by_its_lists(audit):
    found = audit(run_of(VERBOSE_10))
    assert (found["tensorrt"], found["device"], found["passed"], found["loadables"]) == ("10.3.0", "Orin", True, 2)
    assert found["dla_layers"] == ["stem", "gain", "fc"]
    assert found["gpu_layers"] == ["view", "turn", "scores", "mask", "late", "act"]
    assert (found["removed"], found["undetermined"], found["reformats"]) == (["flat"], [], 1)
    assert found["groups"][0]["precisions"] == {"Int8": 1, "Half": 1}
    reasons = found["reasons"]
    assert reasons["scores"].startswith("MatMul is unsupported")
    assert ("merged" in reasons["turn"], "SELECT" in reasons["mask"]) == (True, True)
    assert reasons["late"] == reasons["act"] == "a DLA core holds 2 loadables, and its subgraph was not among them"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig") + b"\xff\n",
        lambda text: re.sub(r"(?m)^(.+)$", "\x1b[33m\\1\x1b[0m", text),
        lambda text: re.sub(r"(?m)^", "2026-01-02T03:04:05Z web_1 | ", text),
        lambda text: re.sub(r"\[([VIW])\] \[TRT\]", r"[TRT] [\1]", text),
        lambda text: re.sub(r"\[\d.*?\] ", "", text),
        lambda text: text.replace("[W] [TRT] ", "WARNING: [TRT]: "),
        lambda text: text.replace("[W]", "[01/02/2026-03:04:05] [W]").replace("GPU.\n", "GPU."),
        lambda text: run_of("[E] an earlier try", end="FAILED") + text,
    ],
    ids=["gzip", "utf-16", "damaged", "colours", "docker", "api", "no-times", "deepstream", "interleaved", "appended"],
)
def test_however_it_was_saved(audit, save):
    clean, found = audit(run_of(VERBOSE_10)), audit(save(run_of(VERBOSE_10)))
    keys = "tensorrt", "passed", "loadables", "dla_layers", "reasons", "errors"
    assert [found[key] for key in keys] == [clean[key] for key in keys]


def test_a_log_that_is_not_verbose_does_not_claim_an_empty_dla(audit):
    warnings = "\n".join(line for line in VERBOSE_10.splitlines() if line.startswith("[W]") and "only 2" not in line)
    found = audit(run_of(f"{warnings}\n{TIMING}"))
    assert (found["loadables"], found["complete"], found["gpu_layers"]) == (
        None,
        False,
        ["view", "scores", "mask", "flat"],
    )
    assert "--verbose --profilingVerbosity=detailed" in found["text"]
    assert found["timing"] == {"throughput_qps": 650.5, "median_latency_ms": 1.5, "median_compute_ms": 1.3}
    assert "a plain '>' loses" in audit(run_of("[I] Engine built"))["text"]


@pytest.mark.parametrize(
    "end", ["[DlaLayer] stem", "[DlaLayer] act", "[GpuLayer] SELECT", "DLA Network Layer", "Layer(SCALE)"]
)
def test_a_log_that_is_cut_short_never_gives_candidates_as_placed(audit, end):
    found = audit(run_of(VERBOSE_10[: VERBOSE_10.index(end)], end=None))
    assert (found["complete"], found["passed"]) == (False, None)
    assert not {"late", "act"} & {*found["dla_layers"]}
    assert "cut short" in found["text"]


def test_a_log_cut_in_the_engines_layers_has_not_fewer_loadables(audit):
    assert audit(run_of(VERBOSE_10[: VERBOSE_10.index("Layer(Myelin)")], end=None))["loadables"] == 2


def test_8_5_names_only_the_ends_and_the_model_gives_the_rest(audit):
    log = UNSUPPORTED.format("e", "UNARY") + LISTS_8.format(dla="a...b", gpu="POINTWISE: PWN(e)")
    log = run_of(
        log.replace(
            "[I] [TRT] ---------- Layers Running on GPU", "[DlaLayer] {ForeignNode[c...y]}\n-- Layers Running on GPU"
        ),
        "8502",
    )
    alone, found = audit(log), audit(log, *model())
    assert (alone["tensorrt"], alone["loadables"], alone["dla_layers"]) == ("8.5.2", 2, list("abcy"))
    assert "Give --model" in alone["text"]
    assert (found["dla_layers"], found["gpu_layers"], found["undetermined"]) == (list("arbcy"), ["e"], ["j"])
    assert (found["prediction"]["target"], found["prediction"]["misses"]) == ("orin-jp5", [])


def test_8_5_without_its_gpu_list_puts_nothing_on_the_dla_by_elimination(audit):
    found = audit(stamped(LISTS_8.format(dla="a...b", gpu="")).partition("Layers Running on GPU")[0], *model())
    assert (found["complete"], "e" in found["dla_layers"]) == (False, False)


def test_8_5_gives_a_reason_that_names_no_layer_to_the_next_unsupported_layer(audit):
    beside = "This version of DLA does not support reshape layers directly connected to Slice or Concat"
    found = audit(
        run_of(
            "[W] [TRT] Input tensor has less than 4 dimensions for q. At least one shuffle layer will be inserted\n"
            + UNSUPPORTED.format("q", "SHUFFLE")
            + f"[W] [TRT] {beside}\n[W] [TRT] Validation failed for DLA layer: p. Switching to GPU fallback.\n" * 2
            + "[W] [TRT] Splitting DLA subgraph at: p because DLA validation failed for this layer.\n"
            + "[I] Set layer z to device type 0\n[I] Set layer d to device type 1",
            "8602",
        )
    )
    assert found["reasons"] == {
        "q": "TensorRT reports this SHUFFLE layer as unsupported, without a reason",
        "p": beside, "z": "the build keeps it on the GPU",
    }  # fmt: skip


def test_only_the_last_lists_count_and_empty_ones_mean_no_dla(audit):
    empty = LISTS_8.format(dla="", gpu="CONVOLUTION: a + r").replace("[I] [TRT] [DlaLayer] {ForeignNode[]}\n", "")
    assert [audit(stamped(empty))[key] for key in ("loadables", "gpu_layers")] == [0, ["a", "r"]]
    found = audit(stamped(f"{empty}\n{LISTS_8.format(dla='a...r', gpu='COPY: r copy')}"))
    assert (found["loadables"], found["dla_layers"], found["gpu_layers"]) == (1, ["a", "r"], [])


def test_a_build_for_the_gpu_and_a_later_run_of_the_engine(audit):
    found = audit(run_of("[I] Engine built", flags="--fp16") + run_of(TIMING).replace("--onnx", "--loadEngine"))
    assert (found["loadables"], found["timing"]["median_latency_ms"]) == (0, 1.5)
    assert "did not ask for the DLA" in found["text"]


def test_exported_layers_tell_a_loadable_by_its_type(audit):
    nodes = "[ONNX Layer: e]\x1e[ONNX Layer: c]\x1f[ONNX Layer: y]"
    layers = [
        {"Name": "Reformatting CopyNode for Input Tensor 0 to {ForeignNode[a...b]}", "LayerType": "Reformat"},
        {"Name": "{ForeignNode[a...b]}", "LayerType": "DLA", "Metadata": ""},
        {"Name": "{ForeignNode[e...y]}", "LayerType": "Myelin", "Metadata": nodes},
    ]  # fmt: skip
    found = audit(json.dumps({"Layers": layers}), *model())
    assert (found["loadables"], found["dla_layers"], found["gpu_layers"]) == (1, list("arjb"), list("ecy"))
    del layers[2]["Metadata"]
    assert audit(json.dumps({"Layers": layers}), *model())["undetermined"] == list("rjc")
    bare = audit(json.dumps({"Layers": [layer["Name"] for layer in layers]}))
    assert (bare["loadables"], bare["dla_layers"], "have no types" in bare["text"]) == (None, [], True)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("Layer 'e' is not supported on DLA but GPU fallback is not enabled.", "only the first"),
        ("checkDLASupport: [8] DLA validation failed for layer: e", "only the first"),
        ("Error Code 10: (Could not find any implementation for node {ForeignNode[a...b]}.)", "and a GPU kernel"),
        ("DLA Compilation failed with error code 3", "supports each layer"),
        ("BuilderFlag::kDIRECT_IO specified but no conformant implementation exists", "--dla-io"),
        ("Safe DLA is enabled but not all layers are running on DLA.", "--split"),
        ("Calibration failure occurred with no scaling factors detected.", ".calib.cache"),
        ("Failure to submit program to DLA engine.", "dmesg"),
        ("Cannot create DLA engine, 0 not available", "Orin Nano"),
        ("Unknown option: --layerDeviceTypes", "lacks that flag"),
        ("Something that nobody has seen", ""),
    ],
)  # fmt: skip
def test_fatal_errors_are_explained_without_their_consequences(audit, error, words):
    found = audit(run_of(f"[E] [TRT] {error}\n[E] Building engine failed\n[E] Engine set up failed", end="FAILED"))
    (failure,) = found["errors"]
    assert (found["passed"], failure["text"], bool(failure["meaning"])) == (False, error, bool(words))
    assert words in failure["meaning"]


@pytest.mark.parametrize(
    ("layer", "nodes"),
    [
        ("PWN(a, PWN(f(x)))", ["a", "f(x)"]),
        ("a || b + c", ["a", "b + c"]),
        ("{ForeignNode[b + c...wait...what]}", ["b + c", "wait...what"]),
        ("{ForeignNode[a + (Unnamed Layer* 3) [Shuffle]...x, y]}", ["a", "x, y"]),
        ("split_17", ["split"]),
        ("m_0/conv_myl3_1", ["m.0/conv"]),
        ("reshape_before_a + scale_eltwise_of_a + weight", []),
        ("a copy", []),
    ],
)
def test_layers_are_traced_to_nodes_whatever_those_are_called(layer, nodes):
    assert NodeFinder({"a", "f(x)", "b + c", "wait...what", "x, y", "split", "m.0/conv"}, ())(layer) == nodes


@pytest.mark.parametrize("pin", ["", "--shape x=2x4x8x8", "--data x.npy", "in the log"])
def test_a_dynamic_model_is_predicted_at_the_shapes_that_were_built(audit, pin):
    onnx.save(parse("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Conv(x, w) }", w=noise(4, 4, 1, 1)), "net.onnx")
    np.save("x.npy", noise(2, 4, 8, 8))
    log = run_of(
        LISTS_8.format(dla="y", gpu="COPY: y copy"), flags="--useDLACore=0" + " --shapes=x:2x4x8x8" * ("log" in pin)
    )
    found = audit(log, "--model", "net.onnx", *pin.split() * pin.startswith("-"))
    assert len(found["prediction"]["misses"]) == (0 if pin else 1)


def test_the_printed_lines_make_the_prediction_follow_the_build(audit, surgery):
    flags, name = model(), 'c[0]: "x"'
    renamed = onnx.load("net.onnx")
    renamed.graph.node[5].name, renamed.graph.node[6].name = name, ""
    onnx.save(renamed, "net.onnx")
    log = run_of(LISTS_8.format(dla="a...b", gpu=f"CONVOLUTION: {name} + node_of_y") + "\n[GpuLayer] UNARY: e", "8602")
    found = audit(log, *flags)
    misses = [(miss["name"], miss["predicted"], miss["actual"]) for miss in found["prediction"]["misses"]]
    assert misses == [(name, "dla", "gpu"), ("node_of_y", "dla", "gpu")]
    lines = found["text"].partition("passes with:\n")[2].partition("\n\n")[0]
    settings = {
        "input": "net.onnx",
        "output": "out.onnx",
        "target": "orin-jp6.0",
    }
    Path("p.yaml").write_text(f"{yaml.safe_dump(settings)}passes:\n  - simplify\n{lines}")
    assert "matches no node" not in surgery("run", "p.yaml").out
    assert len(json.loads(Path("out.manifest.json").read_text())["build"]["gpu_nodes"]) == 2


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"", "", "is empty"),
        (b"hello\n", "", "is not a TensorRT log"),
        (b'{"Layers": [', "", "cut short"),
        (b'[{"count": 3}]', "", "not the layers"),
        (b'{"Layers": [3]}', "", "not the layers"),
        (gzip.compress(b"x" * 999)[:20], "", "Cannot read the log"),
        (None, "", "No such file"),
        (run_of(VERBOSE_10).encode(), "--model net.onnx", "exact file that was built"),
        (run_of(VERBOSE_10).encode(), "--target xavier", "Name the model"),
    ],
    ids=range(9),
)
def test_what_is_no_log_or_not_this_models(surgery, content, flags, words):
    if content is not None:
        Path("build.log").write_bytes(content)
    done = surgery("audit", "build.log", "--json", *flags.split())
    assert (done.status, done.out, words in done.err) == (2, "", True), done.err
