"""The pipeline file. No test here has a model to read: mistakes must be found without one."""

import subprocess
import sys

import pytest

from surgery import Pipeline, SurgeryError

HEAD = "input: absent.onnx\noutput: out.onnx\n"
FULL = """\
version: 1
input: models/net.onnx
output: build/net.onnx
target: orin
shapes: {images: [1, 3, 640, 640]}
data: samples/
passes:
  - simplify
  - fold-batchnorm
  - rename-initializers: {strip_prefix: model_.}
  - lower-for-dla
  - convert-dtype: {to: fp16}
  - place-layers: {gpu: ["/head/*"]}
require: {max_segments: 1}
verify: {each_pass: false}
save: {external_data: auto}
build: {engine: build/net.engine}
"""


@pytest.fixture
def read(tmp_path):
    def call(text, *overrides):
        (tmp_path / "p.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Pipeline.from_yaml(tmp_path / "p.yaml", overrides)

    return call


def test_every_key(read, tmp_path):
    pipeline = read(FULL)
    assert pipeline.settings.model_dump(exclude={"passes", "build"}) == {
        "version": 1,
        "input": "models/net.onnx",
        "output": "build/net.onnx",
        "target": "orin-jp6",
        "module": None,
        "dla_clock": None,
        "goal": "auto",
        "max_latency": None,
        "shapes": {"images": (1, 3, 640, 640)},
        "data": "samples/",
        "require": {"max_segments": 1, "max_gpu_nodes": None},
        "verify": {"enabled": True, "each_pass": False, "tolerance": None, "test_data": None},
        "split": False,
        "camera": None,
        "constants": {},
        "uint8_outputs": (),
        "frozen": (),
        "save": {"external_data": None, "external_data_name": None},
        "io": None,
        "dump_passes": None,
        "on": None,
        "golden": False,
        "report": False,
    }
    assert pipeline.settings.build.model_dump(exclude_defaults=True) == {"engine": "build/net.engine"}
    assert (pipeline.passes[2].strip_prefix, pipeline.passes[5].gpu) == (("model_.",), ("/head/*",))
    assert pipeline.path("models/net.onnx") == str(tmp_path / "models" / "net.onnx")


@pytest.mark.parametrize(
    "text",
    [
        FULL.replace("\n", "\r\n"),
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        f"---\n{FULL}...\n",
        FULL.replace("max_segments", "Max-Segments").replace("fold-batchnorm", "fold_batchnorm"),
        FULL.replace("[1, 3, 640, 640]", "1x3x640x640").replace("fp16", "Float16"),
        FULL.replace('["/head/*"]', "/head/*").replace("- simplify", "- simplify:"),
        FULL.encode("utf-16-be"),
        FULL.replace("\n", "\r"),
        FULL.replace("  - ", "\t-\t").replace(": ", ":\t").replace("\n", "\t# it's so\n"),
        FULL.replace(" {to: fp16}", "\n\t\tto: fp16").replace("  - ", "\t- "),
        FULL.replace(" {each_pass: false}", "\n\teach_pass: false"),
        FULL.replace(" {each_pass: false}", "\n\xa0\xa0each_pass: false"),
        FULL.replace("[1, 3, 640, 640]", "1,3,640,640"),
        FULL.replace("{images: [1, 3, 640, 640]}", "\n  images: 1, 3, 640, 640"),
        FULL.replace("orin", "ORIN").replace("simplify", "Simplify").replace("false", "No").replace("auto", "AUTO"),
        FULL + "target: orin\nrequire: {max_segments: 1}",
    ],
    ids=range(17),
)
def test_other_spellings_mean_the_same(read, text):
    found, plain = read(text), read(FULL)
    assert found.passes == plain.passes
    assert found.settings.model_dump(exclude={"passes"}) == plain.settings.model_dump(exclude={"passes"})


def test_a_tab_in_quotes_stays_one(read):
    pipeline = read(HEAD + "passes:\n\t- place-layers: {gpu:\t['a\tb',\t\"c\td\"]}")
    assert pipeline.passes[0].gpu == ("a\tb", "c\td")


def test_shapes_with_commas_end_at_the_next_name(read):
    assert read(HEAD + "shapes: {a: 1,3,3, 7: 2, b: 4, 5}").settings.shapes == {"a": (1, 3, 3), "7": (2,), "b": (4, 5)}


@pytest.mark.parametrize("text", ["1e-3", "1E-03", "0.001", ".001", "'1e-3'"])
def test_a_number_in_any_spelling(read, text):
    assert read(HEAD + f"verify: {{tolerance: {text}}}").settings.verify.tolerance == 0.001


def test_names_that_look_like_other_types_stay_as_written(read):
    pipeline = read(HEAD + "passes:\n  - rename-initializers: {map: {010: no, 1.10: 2.50, on: 2026-01-02}}")
    assert pipeline.passes[0].map == {"010": "no", "1.10": "2.50", "on": "2026-01-02"}


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("pases: []", 3, "Did you mean 'passes'?"),
        ("target: orin-jp66", 3, "Did you mean 'orin-jp6'?"),
        ("verify:\n  each_pas: true", 4, "Did you mean 'each_pass'?"),
        ("passes:\n  - simplify\n  - fold-batchnrom", 5, "Did you mean 'fold-batchnorm'?"),
        ("passes:\n  - convert-dtype:\n      too: fp16", 5, "Did you mean 'to'?"),
        ("passes:\n  - convert-dtype:\n      to: fp61", 5, "Did you mean 'fp16'?"),
        ("passes:\n  - convert-dtype:\n    to: fp16", 4, "indent its options further"),
        ("passes:\n  - convert-dtype: fp16", 4, "must be a mapping"),
        ("passes:\n  - rename-initializers", 4, "there is no rule"),
        ("passes:\n  - rename-initializers: {regex: {'(': x}}", 4, "is not valid"),
        ("passes:\n  - place-layers\n  - simplify", 5, "Move place-layers to the end"),
        ("passes:\n  - convert-dtype\n  - fold-batchnorm", 5, "Move it before convert-dtype"),
        ("passes:\n  - place-layers: {gpu: [*head]}", 4, "in quotes"),
        ("passes: simplify", 3, "must be a list"),
        ("shapes:\n  x: [1, -1]", 4, "is not a shape"),
        ("require: {max_segments: yes}", 3, "must be a valid integer"),
        ("save: {external_data: false, external_data_name: w.bin}", 3, "Remove one"),
        ("target: gpu\nbuild:\n  device: dla", 5, "has no DLA"),
        ("version: 2", 3, "reads version 1"),
        ("output: other.onnx", 3, "given twice"),
        ("build:\n  memory:\n\tsparsity: true", 5, "not tabs"),
        ("verify:\n\teach_pass: true\n\t\ttolerance: 1", 5, "not valid YAML"),
        ("target:\xa0gpu\ndata: x.npy", 3, "Line 3 has a non-breaking space"),
        ("```", 3, "Markdown fence"),
        ("shapes: {x: [1, 2}\ntarget: gpu", 3, "not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", 3, "is not supported"),
        ("passes: &loop [*loop]", 3, "nested too deeply"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix(read, text, line, words):
    with pytest.raises(SurgeryError) as mistake:
        read(HEAD + text)
    assert f"p.yaml, line {line}: " in str(mistake.value)
    assert words in str(mistake.value)


def test_all_mistakes_are_reported_at_once_in_order(read):
    with pytest.raises(SurgeryError) as mistake:
        read("input: a\npasses: [simplfy]\nouput: b\nverify: {each_pass: maybe}")
    assert [line.split(", ")[1][:6] for line in str(mistake.value).splitlines()] == ["line 2", "line 3", "line 4"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("- a", "must be a mapping"),
        ("input: a", "'output' in the pipeline is missing"),
        (b"\x08\x07", "surgery convert"),
    ],
)
def test_a_file_that_is_no_pipeline(read, text, words):
    with pytest.raises(SurgeryError, match=words):
        read(text)


def test_set_reaches_sections_shapes_and_passes(read):
    pipeline = read(
        FULL,
        "target=gpu",
        "verify.each_pass=true",
        "shapes.input.1=2x3",
        "passes.convert-dtype.to=bf16",
        "passes.0.max_growth=7",
        "passes.place-layers.gpu=[a, b]",
        "build=false",
    )
    settings = pipeline.settings
    assert (settings.target, settings.verify.each_pass, settings.build) == ("gpu", True, None)
    assert settings.shapes == {"images": (1, 3, 640, 640), "input.1": (2, 3)}
    assert (pipeline.passes[0].max_growth, pipeline.passes[4].to, pipeline.passes[5].gpu) == (7, "bf16", ("a", "b"))
    assert read(HEAD, "passes.convert-dtype.to=keep").passes[3].to == "keep"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("target", "is not KEY=VALUE"),
        ("traget=gpu", "--set traget: .*Did you mean 'target'"),
        ("passes.convert-dtyp.to=bf16", "Did you mean 'convert-dtype'"),
        ("passes.convert-dtype.to=int4", "--set passes.convert-dtype.to: "),
    ],
)
def test_a_mistake_in_set_names_the_flag(read, override, words):
    with pytest.raises(SurgeryError, match=words):
        read(FULL, override)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run late.yaml", "is missing"),
        ("run early.yaml", "Did you mean 'simplify'"),
        ("convert a.onnx -o b.onnx --target orn", "Did you mean 'orin'"),
        ("passes", "fold-batchnorm"),
        *(
            (f"{each} --help", "Usage")
            for each in ("", "run", "convert", "check", "compare", "build", "audit", "weights")
        ),
    ],
)
def test_help_and_mistakes_import_no_heavy_library(tmp_path, arguments, words):
    (tmp_path / "late.yaml").write_text(FULL.replace("output: build/net.onnx\n", ""))
    (tmp_path / "early.yaml").write_text(FULL.replace("simplify", "simplfy"))
    command = [sys.executable, "-X", "importtime", "-m", "surgery", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert words in done.stdout + done.stderr
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in modules
    assert not {"onnx", "onnx_ir", "onnxruntime", "polygraphy", "numpy"} & modules
