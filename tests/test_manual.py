"""The manual's examples run, its tables are complete, and its links lead somewhere."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

from surgery import Pipeline
from surgery.data.declaration import PRESETS
from surgery.deploy.options import FORMATS
from surgery.dla.targets import TARGET_NAMES
from surgery.documents import syntax
from surgery.graph import limits
from tests.models import noise, ops, parse
from tests.weights.nets import error, export, saved, state

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def read(name):
    """Returns the text of the one page with this file name, in whichever folder it is."""
    (page,) = (page for page in PAGES if page.name == name)
    return page.read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(name), re.M | re.S)


def words(name):
    return set(re.findall(r"[\w-]+(?:\.0)?", " ".join(re.findall(r"`(.+?)`", read(name)))))


def test_every_preset_format_and_target_is_named():
    assert set(PRESETS) <= words("data.md")
    assert set(FORMATS) <= words("engines.md")
    assert set(TARGET_NAMES) <= words("targets.md")


def test_the_generated_pages_are_the_codes():
    subprocess.run([sys.executable, ROOT / "tools/reference.py", "--check"], check=True)


def test_the_limits_are_the_codes():
    numbers = limits.MOST_ELEMENTS, limits.MOST_NESTING, limits.MOST_INLINED, syntax.MOST_VALUES, syntax.MOST_DEPTH
    assert {f"{each:,}" for each in numbers} <= set(re.findall(r"\d(?:[\d,]*\d)?", read("limits.md")))


def test_the_pipeline_file_is_valid(folder):
    Path("my_passes.py").write_text("def SwapHead(model): pass")
    settings = yaml.safe_load(blocks("pipeline.md", "yaml")[0])
    assert len(Pipeline.from_dict(settings).passes) == len(settings["passes"])


def test_the_build_section_runs(convert):
    assert "net.build.sh" in convert(**yaml.safe_load(blocks("engines.md", "yaml")[0]))


def as_an_editor_reads(text):
    """PyYAML follows YAML 1.1, in which the key `on` is true. A list stands for a pipeline's passes."""
    data = yaml.safe_load(text)
    return {"passes": data} if isinstance(data, list) else {"on" if key is True else key: data[key] for key in data}


def test_every_yaml_example_fits_its_schema():
    pipeline, target = (json.loads((DOCS / f"{kind}.schema.json").read_text()) for kind in ("pipeline", "target"))
    for data in (as_an_editor_reads(text) for page in PAGES for text in blocks(page.name, "yaml")):
        if "base" in data:
            jsonschema.validate(data, target)
        else:
            jsonschema.validate({"input": "a", "output": "b"} | data, pipeline)


def test_the_target_file_applies_and_is_not_needed_after_the_conversion(surgery):
    Path("my-board.yaml").write_text(blocks("targets.md", "yaml")[0])
    onnx.save(parse("(float[1,4,6,6] x) => (float[1,4,6,6] y) { y = Softmax<axis=1>(x) }"), "net.onnx")

    def check(*arguments):
        found = json.loads(surgery("check", *arguments, "--json").out)
        return found["target"], [node["device"] for node in found["nodes"] if node["op"] == "Softmax"]

    assert check("net.onnx") == ("orin-jp6", ["dla"])
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--target", "my-board.yaml").status == 0
    Path("my-board.yaml").unlink()
    assert check("out.onnx") == ("my-board", ["gpu"])


def test_the_dumps_have_the_names_that_the_guide_shows(surgery):
    for _ in range(2):
        assert surgery(*blocks("python.md", "sh")[0].split()[1:]).status == 0
    shown = re.findall(r"`(dumps/.+?)`", read("python.md"))
    assert shown
    assert [name for name in shown if not Path(name).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", re.sub(r"`.*?`", "", page.read_text("utf-8"))):
        name, _, anchor = link.partition("#")
        other = page.parent / name if name else page
        assert other.is_file(), link
        if anchor:
            prose = re.sub(r"^```.*?^```", "", other.read_text("utf-8"), flags=re.M | re.S)
            titles = re.findall(r"^#+ (.*)", prose, re.M)
            assert anchor in (re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles), link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()})" not in read("README.md")] == []


def test_the_source_paths_in_the_development_page_exist():
    paths = re.findall(r"`(\w+/[\w./-]*)`", read("development.md").replace("NAME", "gpu"))
    folders = ROOT, ROOT / "surgery", ROOT / "surgery/commands"
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_python_examples_run(folder):
    usage, own_passes = blocks("python.md", "python")
    passes = blocks("python.md", "yaml")[0].replace("  - simplify\n", "")  # which would remove the Identity itself
    onnx.save(parse("(float[2] x) => (float[2] y) { a = Identity(x) y = Relu(a) }"), "net.onnx")
    Path("my_passes.py").write_text(own_passes)
    Path("pipeline.yaml").write_text(f"input: net.onnx\noutput: out.onnx\n{passes}")
    exec(usage, {})  # noqa: S102
    assert ops(onnx.load("out.onnx")) == ["LeakyRelu"]
    assert ops(onnx.load("net.fp16.onnx")) == ["Cast", "Relu", "Cast"]


def test_the_session_examples_run(surgery):
    assert surgery("convert", "net.onnx", "-o", "build/net.onnx").status == 0
    exec("\n".join(blocks("running.md", "python")), names := {})  # noqa: S102
    assert [each["y"].tolist() for each in names["results"]] == [names["outputs"]["y"].tolist()] * 8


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
    Path("p.yaml").write_text(blocks("weights.md", "yaml")[0])
    for commands in (blocks("weights.md", "sh")[0].splitlines(), ["surgery run p.yaml"]):
        assert all(surgery(*command.split()[1:]).status == 0 for command in commands)
        assert error(onnx.load("build/net.onnx"), export(new)) < 5e-3
        Path("build/net.onnx").unlink()
