"""Makes the model that stands in for an engine in ONNX Runtime, and rounds as that engine is expected to."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from surgery.deploy.converted import Converted
from surgery.dla.devices import full_precision_nodes
from surgery.dla.target import Target
from surgery.graph.constants import HALVES
from surgery.graph.names import Names
from surgery.graph.nodes import label, walk
from surgery.graph.snapshot import Snapshot
from surgery.inference.deployment import Stage
from surgery.quant.outcome import Quantization, named_scheme
from surgery.quant.simulator import Simulator, is_typed
from surgery.runtime.rounding import cast, take_halves_as_fp32
from surgery.runtime.runner import Probe, outputs, probed, runnable
from surgery.runtime.session import with_safe_ir_version
from surgery.runtime.stubs import Stubs, plugin_nodes


def can_simulate(converted: Converted, stage: Stage) -> bool:
    return not plugin_nodes(runnable(Snapshot.of(converted.source_of(stage).model)))


def without_rounding(converted: Converted, stage: Stage) -> Snapshot:
    """Returns the stage's own model, with FP32 in place of FP16 at its inputs and outputs. NumPy casts far slower."""
    model = runnable(Snapshot.of(converted.source_of(stage).model))
    graph, names = model.graph, Names.of(model.graph)
    take_halves_as_fp32(graph, names)
    for index, value in enumerate(graph.outputs):
        if value.dtype in HALVES:
            graph.append(wide := cast(value, ir.DataType.FLOAT, names))
            graph.outputs[index] = wide.outputs[0]
    return with_safe_ir_version(Snapshot.of(model))


def rounding_probe(
    model: ir.Model, target: Target, int8: Quantization | None, fp32_nodes: Collection[str], *, on_dla: bool
) -> Probe:
    """Returns the probe for a model's outputs that also puts in the rounding which its build decides."""
    typed = is_typed(model, strongly_typed=target.strongly_typed)
    if int8 is None and (typed or not on_dla):
        return outputs
    fp32 = {*fp32_nodes, *map(label, full_precision_nodes(model, strongly_typed=False))}
    scheme = named_scheme(model.graph, target, int8.int8_nodes if int8 else (), int8.scales if int8 else {})
    return Simulator(model, None if typed else fp32, Stubs(), outputs).rounding(scheme, {})


def with_rounding(converted: Converted, stage: Stage) -> Snapshot:
    """Returns a model with the stage's outputs in their order. It takes and gives half-precision tensors as FP32."""
    model, needs = converted.source_of(stage).model, converted.needs
    probe = rounding_probe(model, needs.target, converted.int8, needs.fp32_nodes, on_dla=stage.device == "dla")
    has_doubles = any(value.dtype == ir.DataType.DOUBLE for node in walk(model.graph) for value in node.outputs)
    found = probed(Snapshot.of(model), Stubs(), probe, HALVES | {ir.DataType.DOUBLE} if has_doubles else HALVES)
    graph = found.model.graph
    by_name = {value.name: value for value in graph.outputs}
    graph.outputs[:] = [by_name[found.keys[each.name]] for each in stage.outputs]
    return with_safe_ir_version(Snapshot.of(found.model))
