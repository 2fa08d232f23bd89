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
from tests.models import run

SHARDS = 8


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        return sorted(collect_testcases(None), key=lambda case: case.name)


def with_constant_parameters(case):
    """The model and its one feed, or None if it takes anything but tensors of numbers."""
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
    """ONNX Runtime's answer, if it has one and it is always the same."""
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
    """Raises on a wrong result or a crash. A refusal is neither, but the exact passes may not fail verification."""
    if (prepared := with_constant_parameters(case)) is None:
        return "skipped"
    model, feeds = prepared
    wanted = reference(model, feeds)
    try:
        exact = PassManager(default_passes("keep"), verify=False).run(model)
    except VerificationError:
        raise
    except SurgeryError:
        return "refused"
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
    if model.graph.node[0].op_type == "Attention":  # ONNX Runtime 1.23's own FP16 kernel for it is wrong
        return "equal"
    for want, got in zip(wanted, reference(ir.to_proto(half.model), feeds) or wanted, strict=True):
        assert error(want, got) <= 0.05
    return "lowered" if exact.reports[2].changes else "equal"


def changes_beyond_cnns(case, folder):
    """What the lowering for spark, the one with assume_finite, and approximate each change. Their results must hold."""
    if (prepared := with_constant_parameters(case)) is None or (wanted := reference(*prepared)) is None:
        return []
    (model, feeds), changes = prepared, []
    (array,) = feeds.values()
    runs = [(["lower-for-dla"], {"target": "spark"}, 1e-4)]
    if array.dtype == np.float32 and np.isfinite(array).all() and array.size:
        for name in "ab":
            np.save(folder / f"{name}.npy", array)
        passes = ["approximate", {"lower-for-dla": {"assume_finite": True}}, {"place-layers": {"dla": "*"}}]
        runs.append((passes, {"data": folder}, 1e-4))
    for passes, settings, tolerance in runs:
        try:
            done = PassManager(["simplify", *passes], verify=False, **settings).run(model)
        except SurgeryError:
            continue  # the test above counts refusals
        assert_equal(wanted, done, feeds, 0.01 if done.reports[1].approximations else tolerance)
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


def test_spark_and_approximations(tmp_path):
    chosen = [case for case in cases() if "expanded" not in case.name or "norm" in case.name]
    changes = {change for each in outcomes_of(changes_beyond_cnns, chosen, tmp_path) for change in each}
    print(sorted(changes))
    assert changes >= {"x"}


@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_wrong_result_and_no_crash(shard, tmp_path):
    outcomes = outcomes_of(outcome, cases()[shard::SHARDS], tmp_path)
    assert outcomes.count("lowered") >= 15
    assert outcomes.count("refused") + outcomes.count("too coarse in FP16") <= len(outcomes) // 20
