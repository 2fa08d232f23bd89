"""Runs a few elementwise layers on chosen inputs, to learn which function they compute and how accurately."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target
from surgery.graph.constants import Array
from surgery.graph.rewrite import Builder, MatchFailure
from surgery.graph.snapshot import Snapshot
from surgery.passes.approximating.sites import Build
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs

_PROBE_OPSET = 17


@functools.cache
def fp16_numbers() -> Array:
    """Returns every finite FP16 number, in ascending order."""
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16)
    return np.unique(numbers[np.isfinite(numbers)].astype(np.float64))


def builder_for(builder: Builder, costs: CostModel) -> LoweringBuilder:
    assert costs.target.dla is not None
    return LoweringBuilder(builder, costs.target.dla, costs, excluded=lambda _: False, skipped=lambda _: False)


def run_layers(build: Build, numbers: Array, dtype: ir.DataType, opset: int = _PROBE_OPSET) -> Array:
    """Returns the output of the layers that `build` adds, for these inputs. In FP16, each layer's is rounded."""
    x = ir.Value(name="x", type=ir.TensorType(dtype), shape=ir.Shape(numbers.shape))
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": opset}, name="probe")
    model = ir.Model(graph, ir_version=10)
    root = ir.node("Identity", [], outputs=[ir.Value(name="y")])
    b = builder_for(Builder(model, root), CostModel(load_target(DEFAULT_TARGET)))
    graph.outputs.append(build(b, x))
    for index, value in enumerate((*b.constants, *(value for node in b.nodes for value in node.outputs))):
        value.name = f"v{index}"
    graph.initializers.update({value.name or "": value for value in b.constants})
    graph.extend(b.nodes)
    try:
        with open_runner(Snapshot.of(model), Stubs()) as runner:
            (result,) = runner.run({"x": numbers.astype(np.float32)}).values()
    except RunError:
        raise MatchFailure("ONNX Runtime cannot compute it") from None
    return np.asarray(result, np.float64)


def worst_error(exact: Array, found: Array, floor: float) -> float:
    """Returns the largest difference, relative to max(|exact|, floor). NaN counts as infinite."""
    with np.errstate(all="ignore"):
        errors = np.abs(found - exact) / np.maximum(np.abs(exact), floor)
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
