"""Random graphs, with the ops that parsers differ in, converted and then given to the real parser and builder."""

import onnx_ir as ir
from onnx import TensorProto

from surgery import PassManager, SurgeryError
from surgery.deploy.engine import build_with_cache, find_tensorrt
from surgery.deploy.plan import plan_build
from surgery.dla.buildable import find_problems
from surgery.dla.targets.loading import load_target
from surgery.graph.opsets import REDUCTIONS
from surgery.graph.snapshot import Snapshot
from surgery.pipeline.settings import default_passes
from surgery.report import Observer
from tests.fuzz.graphs import STEPS, random_model, unnamed
from tests.fuzz.pipelines import assert_agrees

TARGETS = ("orin-jp5", "gpu", "orin-jp6", "orin-jp6.0", "orin-jp7")


def _activation(d, x):
    return d.node(d.choice(["Gelu", "Mish", "Celu", "Shrink", "Softsign", "Selu", "LogSoftmax", "Sin"]), x)


def _normalization(d, x):
    shape = d.shape(x)
    groups = d.choice([n for n in range(1, shape[1] + 1) if shape[1] % n == 0])
    return d.choice(
        [
            lambda: d.LayerNormalization(x, *d.noise(2, shape[-1]), epsilon=0.1),
            lambda: d.GroupNormalization(x, *d.noise(2, shape[1]), num_groups=groups, epsilon=0.1),
            lambda: d.LpNormalization(d.Exp(d.Tanh(x)), axis=d.axis(x), p=d.randint(1, 2)),
        ]
    )()


def _reduction(d, x):
    op, axes = d.choice(REDUCTIONS), d.sample(range(len(d.shape(x))), 1)
    x = d.Exp(d.Tanh(x)) if op == "ReduceLogSum" else x
    return d.node(op, x, axes=axes, keepdims=d.randint(0, 1), inputs={"axes": 13 if op == "ReduceSum" else 18})


def _pieces(d, x):
    axis = d.axis(x)
    return d.choice(
        [
            lambda: d.Split(x, outputs=2, axis=axis, num_outputs=2),
            lambda: d.Pad(x, [d.randint(0, 1), 1], None, [axis], mode=d.choice(["constant", "edge", "wrap"])),
            lambda: d.Resize(x, None, [2.0], axes=[-1], mode=d.choice(["nearest", "linear"])),
            lambda: d.TopK(x, [d.randint(1, d.shape(x)[axis])], outputs=2, axis=axis)[0],
            lambda: d.CumSum(x, axis),
        ]
    )()


def _bytes(d, x):
    """Of a condition that rounding cannot move."""
    flags = d.Cast(d.Greater(x, -600.0), to=TensorProto.UINT8)
    return d.Mul(x, d.Cast(d.Transpose(d.Transpose(flags)), to=TensorProto.FLOAT))


_STEPS = STEPS | {_activation: 5, _normalization: 6, _reduction: 5, _pieces: 8, _bytes: 1}


def builds_or_says_why_not(seed):
    model, feeds = random_model(seed, _STEPS)
    target, precision = TARGETS[seed % len(TARGETS)], ("fp16", "keep")[seed % 3 == 0]
    observer, notices = Observer(), []
    observer.notice = notices.append
    try:
        result = PassManager(default_passes(precision, target), target=target, verify=False).run(model, observer)
    except SurgeryError as problem:
        if " build " not in str(problem):
            raise
        return
    if precision == "keep":  # FP16 with no data has no promise of accuracy
        assert_agrees(unnamed(model), ir.to_proto(result.model), feeds, precision)
    said = any(each.startswith("TensorRT") and " build " in each for each in notices)
    here = load_target("gpu")  # the installed TensorRT may have a limit that a board's has not
    if not said and not any(each.kind == "doubtful" for each in find_problems(result.model, here).values()):
        plan = plan_build(result.model, here, use_dla=False)
        assert build_with_cache(Snapshot.of(result.model), plan, find_tensorrt(), None).engine
