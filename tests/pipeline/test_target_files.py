"""A user's own target file."""

import json
import shutil
from pathlib import Path

import jsonschema
import onnx
import pytest
import yaml

from surgery import PassManager, SurgeryError
from surgery.dla import targets
from surgery.dla.targets import TARGET_NAMES
from surgery.dla.targets.loading import load_target, on_module, target_document, target_from
from surgery.pipeline.schema import target_schema
from tests.fuzz.graphs import random_model
from tests.models import noise, parse

STORED = Path(__file__).parent / "stored/v1-target"
PACKAGED = Path(targets.__file__).parent


def written(text, name="board.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def with_softmax():
    return parse(
        "(float[1,8,4,4] x) => (float[1,8,4,4] y) { c = Conv(x, w) y = Softmax <axis=1> (c) }", w=noise(8, 8, 1, 1)
    )


def devices(surgery, *arguments):
    done = surgery("check", *arguments, "--json")
    assert done.status == 0, done.err
    return {node["name"]: node["device"] for node in json.loads(done.out)["nodes"]}


def test_a_version_1_file_overrides_its_base():
    target, base = load_target(STORED / "board.yaml"), load_target("orin")
    assert (target.name, target.dla.max_loadables, target.dla.reduce_max) == ("board", 8, False)
    assert (target.parser.lacks - base.parser.lacks, target.rates.round_trip_seconds) == ({"Mish"}, 3e-4)
    assert (target.dla.max_dim, target.tensorrt, target.module) == (8192, "10.3", base.module)


def test_a_version_1_target_with_no_base_gets_todays_rates_and_keeps_its_own():
    stored = json.loads((STORED / "net.manifest.json").read_text())["target"]
    assert target_from(stored, "board") == load_target(STORED / "board.yaml")
    own = stored | {"chip": "Xavier", "rates": stored["rates"] | {"dla_efficiency": 5, "gpu_macs_per_second": 1e12}}
    rates = target_from(own, "board").rates
    assert (rates.least_gpu_price, rates.gpu_macs_per_second, rates.fitted) == (5, 1e12, False)


def test_a_version_1_file_with_a_base_may_give_dla_efficiency(folder):
    assert load_target(written("version: 1\nbase: orin\nrates: {dla_efficiency: 4}")).rates.least_gpu_price == 4


def test_a_version_2_file_and_its_manifest_open(surgery):
    folder = STORED.with_name("v2-target")
    target, stored = load_target(folder / "board.yaml"), json.loads((folder / "net.manifest.json").read_text())
    assert (target.module.name, target.module.dla_cores, target.rates.dla_layer_seconds) == ("orin-nx", 1, 1e-5)
    assert (
        target_document(target_from(stored["target"], "board")).items()
        >= {"module": stored["target"]["module"]}.items()
    )
    estimate = json.loads(surgery("estimate", folder / "net.onnx", "--json").out)
    assert (estimate["notices"], estimate["dla_mhz"]) == ([], 1229)


@pytest.mark.parametrize("text", ["module: orin-nx", "module: Orin NX", "module: {name: orin_nx, dla_cores: }"])
def test_a_packaged_module_is_named(folder, text):
    assert load_target(written(f"base: orin\n{text}")).module == on_module(load_target("orin"), "orin-nx").module


def test_the_manifest_holds_the_target_so_the_file_is_not_needed_again(surgery):
    onnx.save(with_softmax(), "net.onnx")
    assert (
        surgery(
            "convert", "net.onnx", "-o", "out/net.onnx", "--target", written("base: orin\ndla: {softmax: no}")
        ).status
        == 0
    )
    manifest = json.loads(Path("out/net.manifest.json").read_text())
    assert (manifest["placement"]["target"], manifest["pipeline"]["target"]) == ("board", "../board.yaml")
    Path("board.yaml").unlink()
    assert devices(surgery, "out/net.onnx")["y"] == "gpu"
    assert devices(surgery, "out/net.onnx", "--target", "orin")["y"] == "dla"


def test_a_file_may_take_the_name_of_a_packaged_target_without_passing_for_it(surgery):
    onnx.save(with_softmax(), "net.onnx")
    surgery(
        "convert",
        "net.onnx",
        "-o",
        "out.onnx",
        "--target",
        written("base: orin-jp6\ndla: {softmax: false}", "orin-jp6.yaml"),
    )
    assert devices(surgery, "out.onnx")["y"] == "gpu"


@pytest.mark.parametrize(("seed", "name"), list(enumerate(TARGET_NAMES)))
def test_a_dumped_target_gives_the_same_model_bytes(surgery, seed, name):
    document = target_document(load_target(name))
    jsonschema.validate(document, target_schema())
    assert load_target(written(yaml.safe_dump(document))) == load_target(name)
    onnx.save(random_model(seed)[0], "net.onnx")
    for target, output in ((name, "a/net.onnx"), ("board.yaml", "b/net.onnx")):
        assert surgery("convert", "net.onnx", "-o", output, "--no-verify", "--target", target).status == 0
    assert Path("a/net.onnx").read_bytes() == Path("b/net.onnx").read_bytes()


def test_the_schema_takes_the_files_and_rejects_a_misspelt_key():
    assert {path.stem for path in PACKAGED.glob("*.yaml")} == {*TARGET_NAMES, "modules"}
    assert tuple(yaml.safe_load((PACKAGED / "modules.yaml").read_text())) == targets.MODULE_NAMES
    for path in (*(PACKAGED / f"{name}.yaml" for name in TARGET_NAMES), *STORED.parent.glob("*/board.yaml")):
        jsonschema.validate(yaml.safe_load(path.read_text()), target_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"base": "orin", "dla": {"max_loadable": 4}}, target_schema())


def test_paths_start_at_the_file_that_names_them(surgery):
    shutil.copytree(STORED, "project")
    written("base: ../board.yaml\nname: mine\ndla: {max_batch: 2}", "project/boards/new.yaml")
    assert "mine" in surgery("run", "project/pipeline.yaml", "--set", "target=boards/new.yaml").out
    assert "mine" in surgery("run", "project/pipeline.yaml", "--target", "project/boards/new.yaml").out
    dla = PassManager(target=Path("project/boards/new.yaml")).target.dla
    assert (dla.max_batch, dla.max_loadables) == (2, 8)


def test_init_prints_a_file_that_names_the_target_file(surgery):
    Path("p.yaml").write_text(surgery("init", "net.onnx", "--target", written("base: xavier", "my #1.yaml")).out)
    assert "my-1" in surgery("run", "p.yaml").out


def test_the_rates_decide_the_placement(folder):
    model = parse(
        "(float[1,32,8,8] x) => (float[1,32,8,8] y) { c = Conv <pads=[1,1,1,1]> (x, w) e = Erf(c) "
        "d = Conv <group=32> (e, v) y = Erf(d) }",
        w=noise(32, 32, 3, 3),
        v=noise(32, 1, 1, 1),
    )
    quick = written(
        "base: orin\nrates: {round_trip_seconds: 1e-9, transfer_bytes_per_second: 1e18, gpu_bytes_per_second: 1e8}"
    )
    found = [PassManager(["place-layers"], target=each, verify=False).run(model) for each in ("orin", quick)]
    assert [each.placement.segments for each in found] == [1, 2]


def test_a_changed_target_makes_an_engine_stale(surgery, board):
    convert = "convert", "net.onnx", "-o", "out.onnx", "--target", "board.yaml"
    written("base: orin")
    surgery(*convert)
    assert board("out.build.sh").returncode == 0
    surgery(*convert)
    assert Path("out.engine").exists()
    written("base: orin\nwildcards: false")
    surgery(*convert)
    assert not Path("out.engine").exists()


def test_a_run_never_replaces_its_target_file(surgery):
    done = surgery("convert", "net.onnx", "-o", "board.yaml", "--target", written("base: orin"))
    assert (done.status, "the target file" in done.err, Path("board.yaml").read_text()) == (2, True, "base: orin")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "board.yaml is empty"),
        ("- orin", "is a mapping"),
        ("dla: {softmax: false}", "'base' is missing"),
        ("input: net.onnx\noutput: out.onnx", "goes to 'surgery run'"),
        ("base: orrin", "line 1: There is no target 'orrin'. Did you mean 'orin'"),
        ("base: other.yaml", "line 1: The target file other.yaml does not exist"),
        ("base: board.yaml", "is its own base"),
        ("version: 3\nbase: orin", "line 1: .* version 2, not 3"),
        ("version: 0\nbase: orin", "line 1: .* version 2, not 0"),
        ("base: orin\nmodule: orin-nano", "line 2: There is no module 'orin-nano'"),
        ("base: orin\nmodule: {dla_mhz: 1.6}", "line 2: .*dla_mhz"),
        (
            "base: orin\ndla:\n  max_loadable: 4",
            "line 3: Unknown key 'max_loadable' in 'dla'. Did you mean 'max_loadables'",
        ),
        ("base: orin\nmax_loadables: 4", "line 2: 'max_loadables' belongs in the section 'dla'"),
        ("base: orin\ndla: {max_batch: 0}", "line 2: 'dla.max_batch' .* greater than or equal to 1"),
        ("base: orin\ndla: {max_batch: 2, Max-Batch: 4}", "twice"),
        ("base: orin\nrates: {dla_macs_per_second: fast}", "line 2: .* number"),
        ("base: orin\nparser: {lacks: [Mish]}", "line 2: .*add: "),
        ("base: orin\nparser: {lacks: {remove: Uniq}}", "Did you mean 'Unique'"),
        ("base: orin\nparser: {lacks: {add: Gellu}}", "Did you mean 'Gelu'"),
        ("base: orin\nparser: {ignores: {add: Resize}}", "like Resize.antialias"),
        ("base: orin\ntensorrt: 10.10", "TensorRT 10.10 is not between"),
        ("base: orin\nstrongly_typed: true", "cache_version"),
        ("base: gpu\ndla: {max_batch: 1}", "has no DLA"),
        ("base: orin\nname: $(reboot)", "line 2: 'name'"),
        ('base: orin\nsummary: "a\\nreboot"', "line 2: 'summary'"),
        ("base: orin\nbuild_only_flag: ; reboot", "line 2: 'build_only_flag'"),
    ],
)
def test_a_mistake_is_named_with_its_line(folder, text, message):
    with pytest.raises(SurgeryError, match=message):
        load_target(written(text))


def test_a_section_with_nothing_in_it_keeps_the_bases(folder):
    """As when its only line is commented out. Only `dla: false` takes the DLA away."""
    assert load_target(written("base: orin\ndla:\n  # softmax: false\ntensorrt:\n")).dla == load_target("orin").dla
    assert load_target(written("base: orin\ndla: false")).dla is None


def test_a_summary_stays_text_in_the_script_and_the_report(surgery, board):
    written("base: orin\nsummary: 'Zoë $(touch hit) <b> 56 ℃ \\'")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--target", "board.yaml", "--report").status == 0
    assert (board("out.build.sh").returncode, list(Path().rglob("hit"))) == (0, [])
    assert "$(touch hit) &lt;b&gt; 56 ℃" in Path("out.report.html").read_text()
