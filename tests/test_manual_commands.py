"""Every command in the manual is run as it is written, unless its comment says that it needs a board."""

import glob
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from surgery import Pipeline
from tests.models import conv_bn_relu, noise, weights
from tests.test_manual import PAGES, ROOT, blocks, read
from tests.weights.nets import named, saved

GUIDE = ROOT / "docs/guides/jetson.md"  # tests/deploy/test_board.py runs it whole, through ssh
# A tool's whole run takes minutes.
SMALLER = {
    "benchmark.py peers": "--rounds 1",
    "benchmark.py scale": "--rounds 1 --nodes 60 --mib 16",
    "benchmark.py save": "--rounds 1 --mib 16",
    "session_benchmark.py": "--rounds 1",
    "fuzz.py": "--seeds 2",
    "int8_benchmark.py": "--peers MinMax",
}
WITH_PYTORCH = ("retraining.py",)


def commands_in(page):
    lines = (line for block in blocks(page.name, "sh") for line in block.replace("\\\n", "").splitlines())
    return [line for line in lines if not re.search(r"#.*needs a board", line)]


def starting(start):
    return [line for page in PAGES for line in commands_in(page) if line.startswith(start)]


def copy_the_example():
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("build"))


def test_each_is_of_a_kind_that_is_run():
    assert sum(len(starting(kind)) for kind in ("surgery ", "python tools/", "python3 -m venv")) == len(starting(""))
    assert [line in (ROOT / ".ci/run").read_text() for line in set(starting("python3 -m venv"))] == [True, True]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != GUIDE and any(line.startswith("surgery ") for line in commands_in(page))],
    ids=lambda page: page.name,
)
def test_a_pages_commands(surgery, page, request):
    model = conv_bn_relu()
    onnx.save(named(model, {"w": "stem.weight"}), "net.onnx")
    for name, factor in (("exported", 1), ("new", 2)):
        Path(saved(name, {key: array * factor for key, array in weights(model).items()})).rename(f"{name}.pt")
    np.savez("samples.npz", x=noise(4, 3, 6, 6))
    Path("my-board.yaml").write_text(blocks("targets.md", "yaml")[0])
    copy_the_example()
    Path("photos").mkdir()
    for seed in range(16):
        Image.fromarray(np.random.RandomState(seed).randint(0, 256, (30, 40, 3), np.uint8)).save(f"photos/{seed}.png")
    assert surgery("convert", "net.onnx", "-o", "build/net.onnx").status == 0
    saving = "--save-inputs", "inputs.json", "--save-outputs", "saved.json"
    assert surgery("compare", "net.onnx", "net.onnx", *saving).status == 0
    for line in (line for line in commands_in(page) if line.startswith("surgery ")):
        if line.startswith("surgery build"):
            request.getfixturevalue("tensorrt")
        command, _, file = line.partition("#")[0].partition(" > ")
        done = surgery(*shlex.split(command)[1:])
        assert (done.status, bool(done.out)) == (0, True), (line, done.err)
        if file:
            Path(file.strip()).write_text(done.out)


@pytest.mark.parametrize("page", ["README.md", "tutorial.md"])
def test_the_output_that_a_page_shows_is_real(surgery, page):
    def words(text):
        """Times and errors vary between machines, and a table's cells wrap to the terminal's width."""
        return sorted(re.sub(r"\d+\.\d+(e-\d+)?|\de-\d+", "N", text).split())

    copy_the_example()
    shown = re.findall(r"surgery ([^\n]*)\n```\n\n```text\n(.*?)^```", read(page), re.M | re.S)
    assert len(shown) == len(blocks(page, "text")) > 0
    for command, output in shown:
        assert words(surgery(*shlex.split(command.rpartition("surgery ")[2])).out) == words(output), command


def run_tool(line):
    Path("models").mkdir()
    shutil.copy("net.onnx", "models")
    Pipeline.from_dict({"input": "net.onnx", "output": "converted/net/net.onnx", "verify": False}).run()
    Path("trained/net").mkdir(parents=True)
    shutil.copy("net.onnx", "trained/net/model.onnx")
    np.save("trained/net/calib.npy", noise(8, 3, 6, 6))
    np.savez("trained/net/test.npz", x=noise(4, 3, 6, 6, seed=1))
    line = line.partition("#")[0] + next((f" {flags}" for start, flags in SMALLER.items() if f"/{start}" in line), "")
    _, tool, *words = shlex.split(line)
    arguments = [each for word in words for each in (glob.glob(word) if "*" in word else [word])]
    done = subprocess.run([sys.executable, ROOT / tool, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    assert "--check" in words or re.search(r"\d", done.stdout)


def title(line):
    return " ".join(line.partition("#")[0].split()[1:3]).removeprefix("tools/")


@pytest.mark.parametrize(
    "line", [line for line in starting("python tools/") if not title(line).startswith(WITH_PYTORCH)], ids=title
)
def test_a_tool(folder, tensorrt, line):
    run_tool(line)


@pytest.mark.parametrize(
    "line", [line for line in starting("python tools/") if title(line).startswith(WITH_PYTORCH)], ids=title
)
def test_a_tool_that_needs_pytorch(folder, line):
    pytest.importorskip("torch")
    run_tool(re.sub(r"(retraining.py example).*", r"\1", line))  # the other names need torchvision
