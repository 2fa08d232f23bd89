"""The ONNX package's own node cases, with every input but the first made constant, through the default pipeline."""

import functools
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from surgery import PassManager, SurgeryError, VerificationError
from surgery.pipeline.settings import default_passes
from tests.lowering.properties import SEEDS
from tests.models import run

SHARDS = 6


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        return sorted(collect_testcases(None), key=lambda case: case.name)


def default_pipeline_cases():
    """An "expanded" case is another one's op, written out as its function. Those are slow and much alike."""
    expanded = [case for case in cases() if "_expanded" in case.name]
    return [case for case in cases() if "_expanded" not in case.name] + expanded[:: max(96 // SEEDS, 1)]


def with_constant_parameters(case):
    """Returns the model and its one feed, or None if it takes anything but tensors of numbers."""
    model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    tensors = all(value.type.HasField("tensor_type") for value in (*model.graph.input, *model.graph.output))
    if not inputs or not tensors or not all(isinstance(each, (np.ndarray, np.generic)) for each in inputs):
        return None
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[1:]
    model.ir_version = min(max(model.ir_version, 4), 10)
    return model, {model.graph.input[0].name: np.asarray(inputs[0])}


def reference(model, feeds):
    """Returns ONNX Runtime's result, if it has one and the model is deterministic."""
    if any(
        node.op_type in ("Bernoulli", "RandomUniformLike", "Dropout") and len(node.input) != 2
        for node in model.graph.node
    ):
        return None
    try:
        return run(model, feeds)
    except Exception:
        return None


def error(want, got):
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return np.inf
    if want.dtype.kind != "f":
        return float((want != got).mean()) if want.size else 0
    want, got = want.astype(float), got.astype(float)
    with np.errstate(invalid="ignore"):
        gaps = np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0, np.abs(want - got))
    return np.nan_to_num(gaps, nan=np.inf).max(initial=0) / (np.abs(want[np.isfinite(want)]).max(initial=0) or 1)


def assert_equal(wanted, done, feeds, tolerance=1e-4):
    for want, got in zip(wanted, run(ir.to_proto(done.model), feeds), strict=True):
        assert error(want, got) <= max(1e-2 * (want.dtype == np.float16), tolerance)


def outcome(case, folder):
    """Raises on a wrong result or a crash. The model may be rejected, but exact passes may not fail verification."""
    if (prepared := with_constant_parameters(case)) is None:
        return "skipped"
    model, feeds = prepared
    wanted = reference(model, feeds)
    try:
        exact = PassManager(default_passes("keep"), verify=False).run(model)
    except VerificationError:
        raise
    except SurgeryError:
        return "rejected"
    if wanted is None:
        return "not runnable"
    assert_equal(wanted, exact, feeds)
    (array,) = feeds.values()
    if array.dtype != np.float32:
        return "equal"
    np.save(folder / "x.npy", array)
    try:
        half = PassManager(data=folder / "x.npy").run(model)
    except VerificationError as problem:
        assert "'convert-dtype'" in str(problem)  # noqa: PT017  (only rounding may fail)
        return "too coarse in FP16"
    except SurgeryError as problem:
        assert "cannot build" in str(problem)  # noqa: PT017
        return "not buildable"
    if model.graph.node[0].op_type == "Attention":  # ONNX Runtime 1.23's own FP16 kernel for it is wrong
        return "equal"
    for want, got in zip(wanted, reference(ir.to_proto(half.model), feeds) or wanted, strict=True):
        assert error(want, got) <= 0.05
    return "lowered" if exact.reports[2].changes else "equal"


def changes_beyond_cnns(case, folder):
    """Returns what lowering changes for spark, and with approximate and assume_finite. Checks each result."""
    if (prepared := with_constant_parameters(case)) is None:
        return []
    (model, feeds), changes, runnable = prepared, [], reference(*prepared)
    (array,) = feeds.values()
    runs = [
        ([*[{"convert-dtype": {"to": "fp32"}}] * (array.dtype == np.float64), "lower-for-dla"], {"target": "spark"})
    ]
    if array.dtype == np.float32 and np.isfinite(array).all() and array.size:
        for name in "ab":
            np.save(folder / f"{name}.npy", array)
        passes = ["approximate", {"lower-for-dla": {"assume_finite": True}}, {"place-layers": {"dla": "*"}}]
        runs.append((passes, {"data": folder}))
    for passes, settings in runs:
        try:
            done = PassManager(["simplify", *passes], verify=False, **settings).run(model)
        except SurgeryError:
            continue  # the default pipeline's test counts rejected models
        if runnable is None and reference(ir.to_proto(done.model), feeds) is None:
            continue
        stored = (numpy_helper.to_array(y) if isinstance(y, onnx.TensorProto) else y for y in case.data_sets[0][1])
        wanted = runnable or list(stored)  # its op may be newer than ONNX Runtime
        assert_equal(wanted, done, feeds, 0.01 if done.reports[1].approximations else 1e-4)
        changes += [change for report in done.reports for change in report.changes]
    return changes


def outcomes_of(judge, chosen, folder):
    outcomes, faults = [], {}
    for case in chosen:
        try:
            outcomes.append(judge(case, folder))
        except Exception as problem:
            faults[case.name] = repr(problem)[:400]
    assert not faults
    return outcomes


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("lstm gru rnn", ["recurrence unrolled"]),
        (
            "where and or xor not equal greater less",
            ["logic as arithmetic", "comparison as a step", "choice as products"],
        ),
        ("elements cumsum", ["constant gather of elements", "constant scatter of elements", "running sum by doubling"]),
        ("argmax top expand matmul gather quantizelinear dequantizelinear 1d", ["brought to rank 4"]),
        ("l1 l2 square prod hardmax tril", ["brought to rank 4", "approximated norm"]),
        (
            "gelu erf mish elu selu celu softplus",
            [f"approximated {name}" for name in ("GELU", "Erf", "Softplus", "ELU")],
        ),
        ("exp sqrt reciprocal div pow sin tan softsign", ["approximated Sqrt", "approximated Reciprocal"]),
        ("instancenorm group mvn l2normalization", ["approximated InstanceNormalization"]),
        ("layer", ["approximated normalization"]),
        ("rms", ["approximated RMSNormalization", "approximated normalization"]),
    ],
)
def test_spark_and_approximations(words, expected, tmp_path):
    chosen = [case for case in cases() if set(case.name.split("_")) & set(words.split())]
    chosen = [case for case in chosen if not {"attention", "ver18", "3d", "4d"} & set(case.name.split("_"))]
    assert {change for each in outcomes_of(changes_beyond_cnns, chosen, tmp_path) for change in each} >= set(expected)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_wrong_result_and_no_crash(shard, tmp_path):
    outcomes = outcomes_of(outcome, default_pipeline_cases()[shard::SHARDS], tmp_path)
    assert outcomes.count("lowered") >= 15
    assert outcomes.count("rejected") + outcomes.count("too coarse in FP16") <= len(outcomes) // 20
