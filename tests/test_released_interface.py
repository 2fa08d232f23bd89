"""Every name, flag and key that the manual of release 0.1.0 shows still works, and the files of that release open."""

import inspect
import shutil
from pathlib import Path

import pytest
import yaml

import surgery as package
import surgery.passes
from surgery import Observer, PassManager, PassReport, Pipeline, audit_log, build_from, compare_files
from surgery.cli.commands import program
from surgery.deploy.manifest import Manifest
from surgery.pipeline.schema import json_schema

STORED = Path(__file__).parent / "pipeline/stored"
SHOWN = yaml.safe_load((STORED / "v1-released/interface.yaml").read_text())
SECTIONS = {
    "data": "Data",
    "require": "Require",
    "verify": "Verify",
    "save": "Save",
    "build": "Build",
    "build.memory": "Memory",
}
ARGUMENTS = {
    Pipeline.from_yaml: "path overrides",
    Pipeline.from_dict: "settings folder",
    PassManager: "passes target shapes data verify require split frozen io gpu_fallback",
    build_from: "model engine target device shapes host measure options observer data",
    audit_log: "log model target shapes data observer",
    compare_files: "first second data shapes layers tolerance min_snr save_inputs save_outputs target observer",
    package.save_onnx_model: "model use_external_data external_data_name",
}


@pytest.mark.parametrize(("section", "keys"), SHOWN["keys"].items())
def test_the_pipeline_keys_are_taken(section, keys):
    schema = json_schema()
    assert set(keys) <= (schema["$defs"][SECTIONS[section]] if section else schema)["properties"].keys()


@pytest.mark.parametrize(("name", "options"), SHOWN["passes"].items())
def test_the_passes_are_classes_with_their_options(name, options):
    kind = getattr(surgery.passes, name.title().replace("-", ""))
    assert surgery.passes.PASSES[name] is kind
    assert set(options) <= kind.model_fields.keys()


@pytest.mark.parametrize(("words", "flags"), SHOWN["commands"].items())
def test_the_commands_have_their_flags(words, flags):
    command = program
    for word in words.split():
        command = command.commands[word]
    assert set(flags) <= {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def test_the_python_names_take_their_arguments():
    for function, names in ARGUMENTS.items():
        assert set(names.split()) <= inspect.signature(function).parameters.keys(), function
    assert issubclass(package.GraphSurgeonPass, package.Pass)
    assert {package.VerificationError.exit_status, package.RequirementError.exit_status} == {1}
    assert issubclass(package.VerificationError, package.SurgeryError)


def test_a_result_has_what_the_manual_shows(folder):
    class Watching(Observer):
        def finished(self, report):
            finished.append(report)

    def counted(model, context):
        assert isinstance(context, package.Context)
        context.report.changed("counted")

    shutil.copytree(STORED / "v1-standalone", "v1")
    finished, settings = [], yaml.safe_load(Path("v1/pipeline.yaml").read_text())
    settings |= {"passes": [counted, *settings["passes"]], "golden": True, "frozen": ["no weight"]}
    result = Pipeline.from_dict(settings, folder="v1").run(Watching())
    assert finished == result.reports
    assert isinstance(finished[0], PassReport)
    assert (finished[0].changes, finished[0].declines) == ({"counted": 1}, {})
    assert (result.placement.segments, result.verification.verified, result.engine, result.audits) == (
        1,
        True,
        None,
        [],
    )
    assert [(part.device, bool(part.model.graph)) for part in result.parts] == [("dla", True), ("gpu", True)]
    assert (result.files[0].name, "polygraphy" in result.check_command) == ("net.onnx", True)
    assert (result.ports.halves != (), result.frozen.cost, result.model.graph.outputs != []) == (True, {}, True)
    int8 = result.int8
    assert (int8.explicit, bool(int8.scales), bool(int8.int8_nodes), int8.mac_share > 0) == (False, True, True, True)
    assert all(isinstance(each, str) for each in (*int8.fp16_nodes, *int8.reasons.values()))
    assert int8.simulation.samples > 0


@pytest.mark.parametrize("manifest", sorted(STORED.glob("*/net.manifest.json")), ids=lambda path: path.parent.name)
def test_a_stored_manifest_is_written_back_to_the_same_bytes(surgery, manifest):
    assert Manifest.beside(manifest.with_name("net.onnx")).encode() == manifest.read_bytes()
    done = surgery("check", manifest.with_name("net.onnx"))
    assert (done.status, "manifest is ignored" in done.out) == (0, False)


def test_the_golden_files_of_the_release_still_match_its_model(surgery):
    shutil.copytree(STORED / "v1-released", "v1")
    assert surgery("compare", "v1/net.outputs.json", "v1/net.onnx", "--data", "v1/net.inputs.json").status == 0
    assert surgery("run", "v1/pipeline.yaml").status == 0


def test_a_users_pass_keeps_its_own_names_and_no_target_is_the_default(folder):
    class Mine(package.Pass):
        new_inputs: int = 0

        def has_work(self):
            return True

        def run(self, model, context):
            context.report.changed("ran", self.has_work() + self.new_inputs)

    result = PassManager([Mine(new_inputs=1)], target=None).run("net.onnx")
    assert (result.reports[0].changes, result.placement.target) == ({"ran": 2}, "orin-jp6")
