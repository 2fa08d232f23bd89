"""Four logs of a real Orin with TensorRT 10.3. They are not ours, so these tests skip where they are absent."""

from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

from surgery.commands.audit import audit_log
from surgery.deploy.audit.blame import blame_of, trouble_of
from surgery.deploy.audit.files import read_record
from tools.log_agreement import agreement_of, rebuild

LOGS = Path(__file__).parents[3] / "shared/dla/logs"
RESNET, DETR = LOGS / "resnet50_orin_trt10.3_fp16_verbose.log", LOGS / "detr_orin_trt10.3_fp16_verbose.log.gz"
POOL = "/avgpool/GlobalAveragePool"
pytestmark = pytest.mark.skipif(not LOGS.is_dir(), reason="the logs are not here")


def test_resnet():
    audit = audit_log(RESNET).audit
    assert (audit.tensorrt, audit.loadables, len(audit.dla_layers), audit.dla_layers[-1]) == (
        "10.3.0",
        2,
        120,
        "/fc/Gemm",
    )
    assert (audit.gpu_layers, audit.removed) == ({POOL: "DLA cores do not support AVG Reduce operation"}, ["/Flatten"])


def test_detr():
    audit = audit_log(DETR).audit
    assert (audit.loadables, len(audit.dla_layers), len(audit.gpu_layers), audit.undetermined) == (16, 161, 474, [])
    assert len(audit.fallbacks()[0][1]) == 326 - 161


def test_what_may_be_learned_from_a_real_log():
    record, graph = read_record(RESNET), ir.from_proto(rebuild(RESNET.read_text())).graph
    blame = blame_of(record, graph)
    assert (list(blame.layers), blame.subgraphs) == ([POOL, "/Flatten"], [])
    assert blame.layers[POOL].startswith(f"{POOL}: DLA cores do not support AVG Reduce operation. Layer '{POOL}'")
    assert [trouble_of(each, "", went_wrong=True, is_full=False) for each in (record, read_record(DETR))] == [None] * 2


def test_the_logs_that_are_not_verbose():
    resnet = audit_log(LOGS / "resnet50_orin_trt10.3_int8_default.log").audit
    assert (resnet.loadables, resnet.complete, list(resnet.gpu_layers)) == (None, False, [POOL, "/Flatten"])
    assert any("results are wrong" in sentence for sentence in resnet.notices)
    detr = audit_log(LOGS / "detr_orin_trt10.3_fp16_default.log").audit
    assert (detr.loadables, detr.complete, len(detr.gpu_layers)) == (16, False, 388)
    assert detr.gpu_layers.keys() <= audit_log(DETR).audit.gpu_layers.keys()


def test_resnets_time_in_int8_is_inside_the_range(tmp_path):
    onnx.save(rebuild(RESNET.read_text()), tmp_path / "net.onnx")
    timed = audit_log(LOGS / "resnet50_orin_trt10.3_int8_default.log", tmp_path / "net.onnx").timed
    assert (timed.measured_ms, timed.conditions, timed.in_range) == (1.27832, "agx-orin, DLA at 1600 MHz, INT8", True)


@pytest.mark.parametrize(("log", "loadables", "nodes", "misses"), [(RESNET, 2, 121, 0), (DETR, 16, 634, 43)])
def test_the_agreement_that_the_manual_gives(log, loadables, nodes, misses):
    agreement = agreement_of(log).agreement
    assert (agreement.predicted_loadables, agreement.compared, len(agreement.misses)) == (loadables, nodes, misses)
