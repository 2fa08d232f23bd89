"""The manual's examples run, and its tables are complete."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import yaml

from surgery import Pipeline
from surgery.data.declaration import PRESETS
from surgery.deploy.options import FORMATS
from surgery.dla.targets import TARGET_NAMES
from surgery.documents import syntax
from surgery.graph import limits
from tests.models import noise, ops, parse
from tests.weights.nets import error, export, saved, state

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def words(page):
    return set(re.findall(r"[\w-]+(?:\.0)?", " ".join(re.findall(r"`(.+?)`", (DOCS / page).read_text()))))


def test_every_preset_format_and_target_is_named():
    assert set(PRESETS) <= words("data.md")
    assert set(FORMATS) <= words("engines.md")
    assert set(TARGET_NAMES) <= words("targets.md")


def test_the_generated_pages_are_the_codes():
    subprocess.run([sys.executable, DOCS.parent / "tools/reference.py", "--check"], check=True)


def test_the_limits_are_the_codes():
    numbers = limits.MOST_ELEMENTS, limits.MOST_NESTING, limits.MOST_INLINED, syntax.MOST_VALUES, syntax.MOST_DEPTH
    assert {f"{each:,}" for each in numbers} <= set(re.findall(r"\d(?:[\d,]*\d)?", (DOCS / "limits.md").read_text()))


def test_the_pipeline_file_is_valid(folder):
    Path("my_passes.py").write_text("def SwapHead(model): pass")
    (settings,) = map(yaml.safe_load, blocks("pipeline.md", "yaml"))
    assert len(Pipeline.from_dict(settings).passes) == len(settings["passes"])


def test_the_build_section_runs(convert):
    assert "net.build.sh" in convert(**yaml.safe_load(blocks("engines.md", "yaml")[0]))


def test_every_link_leads_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", re.sub(r"`.*?`", "", page.read_text())):
            other = page.parent / name if name else page
            assert other.is_file(), (page.name, name)
            titles = re.findall(r"^#+ (.*)", other.read_text(), re.M) if anchor else []
            assert anchor in ("", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)), page


def test_the_python_examples_run(folder):
    usage, own_passes = blocks("python.md", "python")
    passes = blocks("python.md", "yaml")[0].replace("  - simplify\n", "")  # which would remove the Identity itself
    onnx.save(parse("(float[2] x) => (float[2] y) { a = Identity(x) y = Relu(a) }"), "net.onnx")
    Path("my_passes.py").write_text(own_passes)
    Path("pipeline.yaml").write_text(f"input: net.onnx\noutput: out.onnx\n{passes}")
    exec(usage, {})  # noqa: S102
    assert ops(onnx.load("out.onnx")) == ["LeakyRelu"]
    assert ops(onnx.load("net.fp16.onnx")) == ["Cast", "Relu", "Cast"]


def test_the_loader_and_the_metric_run(folder):
    Path("frames").mkdir()
    for seed in range(100):
        np.save(f"frames/{seed}.npy", noise(1, 3, 6, 6, seed=seed))
    Path("loader.py").write_text(blocks("data.md", "python")[1])
    Path("metrics.py").write_text(blocks("int8.md", "python")[0])
    settings = {"input": "net.onnx", "output": "out.onnx", "data": "loader.py"}
    result = Pipeline.from_dict(settings | {"passes": yaml.safe_load(blocks("int8.md", "yaml")[1])}).run()
    assert 0.95 < result.int8.simulation.outputs.metric < 1


def test_the_retraining_examples_run(surgery):
    old, new = state(1), state(2)
    onnx.save(export(old, "dynamo"), "net.onnx")
    for name, tensors in (("exported", old), ("new", new)):
        Path(saved(name, tensors)).rename(f"{name}.pt")
    Path("p.yaml").write_text(blocks("retraining.md", "yaml")[0])
    for commands in (blocks("retraining.md", "sh")[0].splitlines(), ["surgery run p.yaml"]):
        assert all(surgery(*command.split()[1:]).status == 0 for command in commands)
        assert error(onnx.load("build/net.onnx"), export(new)) < 5e-3
        Path("build/net.onnx").unlink()
