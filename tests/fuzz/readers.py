"""Damaged logs, caches, manifests, models and pipeline files. Each is read, or refused in words: nothing else."""

import contextlib
import functools
import gzip
import json
import math
import random
import re
import shutil
import struct
import tempfile
from pathlib import Path

import onnx

from surgery import Pipeline, SurgeryError, audit_log, load_onnx_model
from surgery.cli.audit import show_audits
from surgery.commands.check.examining import check_model
from surgery.dla.targets.loading import load_target
from surgery.quant.cache import decode_cache, encode_cache
from tests.audit import logs
from tests.models import conv_bn_relu, noise, parse
from tests.pipeline.test_file import FULL

STORED = Path(__file__).parents[1] / "pipeline/stored"
ODD = [
    *"\0\t\r\n \"'()[]{}:,+*&!|#%\\é\u2028\u0663", "\x1b[31m", "\ud800", "...", "9" * 5000, "-1", "1e999", "nan",
    "null", "{ForeignNode[", "]}", "PWN(", " + ", "[TRT] ", "&&&& ", "--shapes=", "\ufeff",
]  # fmt: skip
LAYERS = {"Layers": [{"Name": "{ForeignNode[c...y]}", "LayerType": "DLA", "Metadata": "[ONNX Layer: c]"}, "n"]}
LOGS = [
    logs.run_of(logs.VERBOSE_10 + "\n" + logs.TIMING),
    logs.run_of(
        logs.LISTS_8.format(dla="c...n", gpu="y") + "\n[E] DLA Compilation failed", "8502", "--shapes=x:1x3x6x6"
    ),
    json.dumps(LAYERS),
]


def damaged_text(rng, text):
    pieces = list(sound := re.split(rng.choice([r"(?<=\n)", r"\b"]), text))
    for _ in range(rng.choice([1, 1, 2, 5, 20])):
        at, other = rng.randrange(len(pieces)), rng.choice(sound)
        cut = rng.randint(0, len(pieces[at]))
        head, tail = pieces[at][:cut], pieces[at][cut:]
        pieces[at] = rng.choice(
            ["", other, head, head + other + tail, head + rng.choice(ODD) + tail, rng.choice(ODD), other * 300]
        )
    whole = "".join(pieces)
    return whole[: rng.randrange(len(whole) + 1)] if rng.random() < 0.15 else whole


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(content) + 1)
        content[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(content)


def damaged_json(rng, data):
    if not isinstance(data, (dict, list)) or not data or rng.random() < 0.2:
        return rng.choice([None, True, -1, 1e400, "", "x", [], [[]], [None], {}, {"a": 1}, rng.choice(ODD)])
    key, copy = rng.choice(list(data) if isinstance(data, dict) else range(len(data))), data.copy()
    copy[key] = damaged_json(rng, data[key])
    if rng.random() < 0.15:
        del copy[key]
    return copy


def as_saved(rng, text):
    content = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]), "surrogatepass")
    return damaged_bytes(rng, content) if rng.random() < 0.1 else content


def in_a_folder(case):
    @functools.wraps(case)
    def run(seed):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SurgeryError):
            case(random.Random(seed), Path(folder))

    return run


@in_a_folder
def log(rng, folder):
    text = json.dumps(damaged_json(rng, LAYERS)) if rng.random() < 0.15 else damaged_text(rng, rng.choice(LOGS))
    content = as_saved(rng, text)
    (folder / "log").write_bytes(damaged_bytes(rng, gzip.compress(content, mtime=0)) if rng.random() < 0.1 else content)
    onnx.save(conv_bn_relu(), folder / "net.onnx")
    found = audit_log(folder / "log", folder / "net.onnx" if rng.random() < 0.3 else None)
    json.dumps(found.summary(), allow_nan=False)
    with contextlib.redirect_stdout(None):
        show_audits([found])
    assert not set(found.audit.dla_layers) & set(found.audit.gpu_layers)
    assert found.audit.loadables != 0 or not found.audit.dla_layers


def cache(seed):
    """A whole one gives back its scales. Of a damaged one, each line is read as it stands, or the cache is refused."""
    rng = random.Random(seed)
    letters = [each for each in (*ODD, "a", ": ") if each not in ("\0", "\r", "\n", "\ud800")]
    names = ("".join(rng.choices(letters, k=rng.randint(1, 4))) for _ in range(6))
    scales = {name: struct.unpack("f", struct.pack("f", 10 ** rng.uniform(-30, 30)))[0] for name in names}
    content = encode_cache(scales, load_target("orin"))
    assert decode_cache(content) == decode_cache(content.replace(b"\n", b"\r\n")) == scales
    content = rng.choice([damaged_bytes(rng, content), as_saved(rng, damaged_text(rng, content.decode()))])
    with contextlib.suppress(SurgeryError):
        found = decode_cache(content)
        assert all(0 < scale < math.inf for scale in found.values())
        lines = {line.removesuffix(b"\r").lower() for line in content.split(b"\n")[1:]} - {b""}
        assert lines == set(encode_cache(found, load_target("orin")).lower().split(b"\n")[1:-1])


@in_a_folder
def manifest(rng, folder):
    shutil.copytree(STORED / rng.choice(["v1", "v1-int8", "v1-standalone"]), folder, dirs_exist_ok=True)
    path = next(folder.rglob("*.manifest.json"))
    data = json.loads(path.read_text())
    key = rng.choice(["build", "build", "output", "placement", "parts" if "parts" in data else "format_version"])
    path.write_text(json.dumps(data | {key: damaged_json(rng, data[key])}))
    check_model(path.with_name(data["output"]["path"]), fixes=False)


@in_a_folder
def model(rng, folder):
    """Our own scan of the file must find what protobuf finds."""
    large = parse("(float[1,80] x) => (float[1,80] y) { y = MatMul(x, w) }", w=noise(80, 80)).SerializeToString()
    head, tail = large[:100], large[-100:]
    contents = [damaged_bytes(rng, head) + large[100:], large[:-100] + damaged_bytes(rng, tail)]
    (folder / "net.onnx").write_bytes(
        content := rng.choice([*contents, damaged_bytes(rng, conv_bn_relu().SerializeToString())])
    )
    loaded = load_onnx_model(folder / "net.onnx")
    for tensor in onnx.ModelProto.FromString(content).graph.initializer:
        if tensor.name and tensor.raw_data:
            assert loaded.graph.initializers[tensor.name].const_value.tobytes() == tensor.raw_data
    Pipeline.from_dict({"input": "net.onnx", "output": "out.onnx"}, folder).run()


@in_a_folder
def pipeline_file(rng, folder):
    (folder / "p.yaml").write_bytes(as_saved(rng, damaged_text(rng, FULL)))
    Pipeline.from_yaml(folder / "p.yaml")
