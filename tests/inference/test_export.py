"""What every export shares, and the exports for Python, Triton and Ultralytics, each read by its real reader."""

import ast
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

from surgery import Session, SurgeryError
from surgery.deploy.converted import Converted
from surgery.inference.engine_files import read_engine
from surgery.inference.session import Session as Portable
from tests.inference.cases import ODD, STANDALONE, assert_same, converted, plain, renamed, two_loadables
from tests.inference.test_infer import red_finder
from tests.int8.nets import classifier
from tests.models import feeds_for, parse
from tests.models import session as session_of

MODEL = "out/net.onnx"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def export(surgery):
    def write(kind, *flags, status=0, model=MODEL):
        done = surgery("export", model, "--for", kind, "-o", "export", *flags)
        assert done.status == status, done.err
        return " ".join((done.out + done.err).split())

    return write


def module_of(package, path):
    """Loads one file of a package, whose other modules need libraries that are not installed."""
    if (found := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    spec = importlib.util.spec_from_file_location("module", Path(found.origin).parent / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def without_surgery(*arguments):
    code = "import runpy, sys; sys.modules['surgery'] = sys.modules['onnx'] = None; sys.path.insert(0, 'export')\n"
    code += "runpy.run_path('export/example.py', run_name='__main__')"
    return subprocess.run([sys.executable, "-B", "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("case", ["cpu-parts", "camera-int8"])
def test_the_python_runner_is_the_sessions_code_and_stands_alone(export, case):
    frames, _ = converted(case)
    wanted = Session(MODEL).run(frames[0])
    export("python")
    shutil.rmtree("out")
    np.savez("in.npz", **frames[0])
    done = without_surgery("in.npz", "--save", "found.npz")
    assert "runs in ONNX Runtime" in done.stdout, done.stderr
    assert_same(wanted, dict(np.load("found.npz")))
    for path in Path("export/dla_runner").rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))
        original = ROOT / "surgery" / path.relative_to("export/dla_runner")
        assert original == ROOT / "surgery/__init__.py" or path.read_bytes() == original.read_bytes()


def test_a_stored_export_still_runs_and_is_replaced(export):
    shutil.copytree(ROOT / "tests/inference/stored/v1-python", "export")
    with Portable("export/model") as session:
        assert session.run({"x": np.float32([[[[-1]], [[2]]]])})["y"].ravel().tolist() == [0, 2]
    converted("whole")
    export("triton")
    assert not Path("export/model/deployment.json").exists()
    Path("export/model/deployment.json").write_text('{"format_version": 2}')
    with pytest.raises(SurgeryError, match="format version 2, and this runner reads 1"):
        Portable("export/model")


@pytest.mark.parametrize("case", ["whole", "gpu-parts", "camera-int8", "int8-explicit"])
def test_the_exports_script_builds_as_the_conversions_does(export, board, case):
    converted(case)
    export("python")
    calls = []
    for script in ("out/net.build.sh", "export/build.sh"):
        assert board(script).returncode == 0
        lines = (log := Path("board/arguments.all")).read_text().splitlines()
        calls.append([[word for word in line.split() if not word.endswith(".partial")] for line in lines])
        log.unlink()
    assert calls[0] == calls[1]
    for stage in Converted.open(MODEL).deployment.built_stages:
        assert read_engine(Path("export/model", stage.engine), stage) == read_engine(Path("out", stage.engine), stage)


def test_an_export_replaces_its_own_files_and_never_the_users(convert, export, files):
    convert()
    export("cpp")
    Path("export/notes.txt").write_text("mine")
    convert(plain())
    export("cpp")
    assert Path("export/model/net.onnx").read_bytes() == Path(MODEL).read_bytes()
    Path("export/example.cpp").write_text("my application")
    before = files()
    assert "would replace export/example.cpp" in export("cpp", status=2)
    assert files() == before
    export("triton")
    assert {path.name for path in Path("export").glob("*.*")} == {
        "README.md", "build.sh", "example.cpp", "export.json", "notes.txt"
    }  # fmt: skip
    Path("export/export.json").write_text("my own")
    assert "is not the record of an export" in export("triton", status=2)


def test_a_conversion_in_the_exports_own_folder_is_not_taken_for_its_copy(convert, export):
    convert(output="export/model/mine.onnx")
    Path("export/model/mine.build.sh").unlink()
    export("python", model="export/model/mine.onnx")
    convert()
    export("python")
    assert Path("export/model/mine.onnx").exists()


def test_an_engine_is_taken_along_only_while_it_is_current(convert, export, board):
    convert()
    board("out/net.build.sh", ENGINE="first")
    export("triton")
    plan = Path("export/repository/net/1/model.plan")
    assert plan.read_text() == "first"
    Path("out/net.engine").unlink()
    assert ("moved aside" in export("triton"), plan.read_text()) == (False, "first")
    convert(plain())
    assert "model.plan is now model.plan.stale-1" in export("triton")
    assert (plan.exists(), Path("export/model/net.engine").exists()) == (False, False)
    assert (board("export/build.sh", ENGINE="second").returncode, plan.read_text()) == (0, "second")


def test_an_engine_that_was_built_otherwise_is_marked(convert, surgery, tensorrt):
    convert()
    assert surgery("build", MODEL, "-o", "out/net.engine", "--device", "gpu", "--input-format", "linear").status == 0
    assert json.loads(Path("out/net.engine.source.json").read_text())["overrides"] == ["input_format", "device"]
    convert(target="gpu", build={"engine": "fast.plan"})
    stage = (opened := Converted.open(MODEL)).deployment.stages[0]
    assert read_engine(opened.engine_path(stage), stage) == Path("fast.plan").read_bytes()


@pytest.fixture
def configs():
    schema = module_of("tritonclient", "grpc/model_config_pb2.py")
    return lambda: {
        path.parent.name: text_format.Parse(path.read_text(), schema.ModelConfig())
        for path in sorted(Path("export/repository").glob("*/config.pbtxt"))
    }


def test_tritons_schema_reads_the_config(convert, export, configs, board):
    name = "out/my $(net) 'é'.onnx"
    convert(renamed(plain(), x=ODD), output=name)
    export("triton", "--dla-core", "1", model=name)
    (folder, config), (group,) = *configs().items(), configs()["my_net"].instance_group
    assert (folder, config.name, config.platform, config.max_batch_size) == ("my_net", "my_net", "tensorrt_plan", 0)
    assert [(each.name, each.dims) for each in (*config.input, *config.output)] == [
        (ODD, [2, 3, 5, 10]), ("y", [2, 35, 5, 10])
    ]  # fmt: skip
    said = text_format.MessageToString(group, as_one_line=True)
    assert (group.kind, said.count("device_id: 1"), len(group.secondary_devices)) == (group.KIND_GPU, 1, 1)
    assert group.secondary_devices[0].kind == group.SecondaryDevice.KIND_NVDLA
    assert board("export/build.sh").returncode == 0
    assert Path("export/repository/my_net/1/model.plan").read_text() == "new"


@pytest.mark.parametrize("case", ["split", "camera"])
def test_an_ensemble_chains_the_parts_to_the_models_result(convert, export, configs, board, case):
    settings = {"camera": {"order": "rgb", "preset": "unit"}} if case == "camera" else {}
    convert(two_loadables(), split=True, passes=["simplify", {"place-layers": {"dla": "*"}}], **settings)
    export("triton")
    ensemble = (models := configs()).pop("net")
    assert (ensemble.platform, Path("export/repository/net/1").is_dir(), len(models) > 2) == ("ensemble", True, True)
    feeds = {name: np.abs(array) for name, array in feeds_for(onnx.load(MODEL)).items()}
    values = {each.name: feeds[each.name] for each in ensemble.input}
    for step in ensemble.ensemble_scheduling.step:
        config, part = models[step.model_name], f"export/model/{step.model_name.replace('_', '.')}.onnx"
        assert bool(config.instance_group[0].secondary_devices) == step.model_name.endswith("dla")
        runner = session_of(onnx.load(part))
        given = {name: values[source] for name, source in step.input_map.items()}
        made = dict(zip((each.name for each in runner.get_outputs()), runner.run(None, given), strict=True))
        for each in (*config.input, *config.output):
            array, word = (given | made)[each.name], each.DESCRIPTOR.fields_by_name["data_type"].enum_type
            kind = word.values_by_number[each.data_type].name.lower().replace("type_", "").replace("fp", "float")
            assert (list(array.shape), array.dtype) == (each.dims, kind)
        values |= {target: made[name] for name, target in step.output_map.items()}
    wanted = Session(MODEL, rounding=False).run(feeds)
    for each in ensemble.output:
        np.testing.assert_allclose(values[each.name], wanted[each.name], atol=1e-4)
    assert board("export/build.sh").returncode == 0
    assert len(list(Path("export/repository").glob("*/1/model.plan"))) == len(models)
    assert sum("--useDLACore" in line for line in Path("board/arguments.all").read_text().splitlines()) == 2


def test_ultralytics_own_loader_reads_the_header(convert, export, board, monkeypatch):
    for name in ("torch", "ultralytics.utils"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock(Tensor=object, device=object))
    base = module_of("ultralytics", "nn/backends/base.py").BaseBackend
    model = red_finder()
    onnx.helper.set_model_props(model, {p.key: p.value for p in model.metadata_props} | {"names": repr({0: ODD})})
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    convert(model, shapes={"images": [1, 3, 64, 64]}, output="out/it's.onnx")
    export("ultralytics", "--dla-core", "1", model="out/it's.onnx")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert board("export/build.sh", ENGINE="the engine", PATH=path).returncode == 0
    offset, metadata = base.engine_header("export/yolo.engine")
    base.apply_metadata(loaded := mock.Mock(), metadata)
    assert (loaded.names, loaded.imgsz, loaded.stride, loaded.batch) == ({0: ODD}, [64, 64], 32, 1)
    assert (loaded.task, loaded.dla, loaded.dynamic, loaded.end2end) == ("detect", "1", False, False)
    assert Path("export/yolo.engine").read_bytes()[offset:] == b"the engine"
    assert "moved aside" not in export("ultralytics", "--dla-core", "1", model="out/it's.onnx")
    Path("export/model/it's.engine").write_text("another")
    done = subprocess.run([sys.executable, "export/add_header.py"], capture_output=True, text=True)
    assert "was not built from this model" in done.stderr


def scalar():
    return parse("(float[1,4] x, float s) => (float[1,4] y) { y = Mul(x, s) }")


LINEAR = {"build": {"output_format": "fp16:chw16", "script_only": True}}


@pytest.mark.parametrize(
    ("kind", "make", "settings", "message"),
    [
        ("triton", plain, {"goal": "no-gpu"}, "without --standalone, --goal no-gpu"),
        ("triton", plain, LINEAR, "would misread 'y', which the engine has as float16 2x35x5x10 in chw16"),
        ("triton", scalar, {}, "with --constant"),
        ("ultralytics", plain, {}, "has no 'task', 'names', 'stride'"),
        ("ultralytics", red_finder, {"goal": "no-gpu"}, "without --standalone, --goal no-gpu"),
        ("ultralytics", red_finder, {"camera": "rgb"}, "without --camera"),
        ("ultralytics", red_finder, {"io": "dla"}, "without --dla-io"),
        ("ultralytics", red_finder, {"passes": [{"extract": {"outputs": "s"}}]}, "without the extract pass"),
        ("ultralytics", lambda: renamed(red_finder(), images="x"), {}, "named 'images'"),
        ("deepstream", plain, {"build": STANDALONE}, "is built as a standalone loadable. Convert it without"),
        ("deepstream", plain, LINEAR, "would misread 'y'"),
        ("deepstream", plain, {"io": "dla"}, "without --dla-io"),
        ("deepstream", red_finder, {"camera": "rgb"}, "with --float-frames"),
        ("deepstream", plain, {}, "declared none. Add --preprocess"),
        ("deepstream", classifier, {}, "1 or 3 channels, and 'x' is float32 1x4x8x8"),
        ("deepstream", scalar, {}, "Fix the others with --constant"),
    ],
)
def test_a_runtime_that_would_misread_is_refused_with_the_cure(convert, export, kind, make, settings, message):
    convert(make(), verify=False, **settings)
    assert message in export(kind, status=2)
    assert not Path("export").exists()
