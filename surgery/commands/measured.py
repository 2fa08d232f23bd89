"""Sets the time in a log beside the estimate for the same build, and says why the two may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from surgery.commands.milliseconds import conditions, lack_of_evidence
from surgery.commands.opening import constrain
from surgery.deploy.audit.agreement import Audited, Timed
from surgery.deploy.audit.invocation import Invocation, layers_told
from surgery.dla.cost import CostModel
from surgery.dla.devices import full_precision_nodes, is_quantized
from surgery.dla.latency import Estimate
from surgery.dla.target import Target, chip_of
from surgery.dla.targets import MODULE_NAMES
from surgery.dla.targets.loading import on_module
from surgery.errors import count, listing
from surgery.graph.nodes import label
from surgery.passes.estimating import BuildFlags, latency_of
from surgery.passes.prediction import predict


def on_the_seen_module(target: Target, seen: str | None, module: str | None, dla_clock: float | None) -> Target:
    """The module that ran the engine outranks the target's, unless the user has named one or described their own."""
    follows = module is None and target.module.name in MODULE_NAMES
    return on_module(target, seen, dla_clock) if follows else target


def as_told(model: ir.Model, build: BuildFlags, told: Invocation) -> BuildFlags:
    """Returns the flags of the build that trtexec was told to make, and gives the nodes its constraints."""
    precision: Literal["fp16", "int8"] = "int8" if told.int8 else "fp16"
    names = list(map(label, model.graph))
    constrain(model, layers_told(told.devices, "gpu", names), layers_told(told.precisions, "fp32", names))
    if build.converted and (precision == build.precision or is_quantized(model)):
        return replace(build, gpu_fallback=told.gpu_fallback)
    return BuildFlags(precision, frozenset(layers_told(told.precisions, "fp16", names)), told.gpu_fallback)


def beside_the_estimate(
    found: Audited, model: ir.Model, target: Target, build: BuildFlags, told: Invocation | None, seen: str | None
) -> Audited:
    """Adds the estimate, if the log has a time and the model static shapes. `seen` is the module that the log shows."""
    if found.audit.timing is None or (measured := found.audit.timing.median_compute_ms) is None:
        return found
    partition = predict(model, target).partition
    if (latency := latency_of(model, partition, build)) is None:
        return found
    estimate = latency.result
    if not (use_dla := target.dla is not None and (told is None or told.use_dla)):
        estimate = partition.estimate_on_the_gpu(_on_the_gpu(model, estimate.costs, told))
        target = target.model_copy(update={"dla": None})
    timed = Timed(measured, estimate, conditions(target, estimate.precision))
    causes = [] if timed.in_range else list(_causes(found, timed, seen, is_told=told is not None, use_dla=use_dla))
    return replace(found, timed=replace(timed, causes=causes))


def _on_the_gpu(model: ir.Model, costs: CostModel, told: Invocation | None) -> CostModel:
    """Only a build for the DLA is in FP16 without being told so. A strongly typed one follows the model's types."""
    costs = replace(costs, gpu_precision=costs.precision)
    if told is None or is_quantized(model):
        return costs
    if told.strongly_typed:
        return replace(costs, fp32_nodes=frozenset(map(label, full_precision_nodes(model, strongly_typed=True))))
    return replace(costs, fp32_nodes=frozenset()) if told.halves or told.int8 else replace(costs, gpu_precision="fp32")


def _causes(found: Audited, timed: Timed, seen: str | None, *, is_told: bool, use_dla: bool) -> Iterator[str]:
    """Yields what is known to differ from the estimate's assumptions, and then what a log does not show."""
    estimate, device, target = timed.estimate, found.audit.device, timed.estimate.costs.target
    module = target.module
    if device and not chip_of(device):
        yield f"The log is from {device}, and the estimate is for {module.name}."
    elif seen not in (None, module.name):
        yield f"The log shows an {seen}, and the estimate is for {module.name}. Give --module {seen}."
    if caution := lack_of_evidence(target):
        yield caution
    if estimate.uncounted:
        yield f"The estimate counts the time of {listing(estimate.uncounted, 2)} only in part."
    if use_dla:
        yield from _of_the_placement(found, estimate)
    if not is_told:
        yield "The log lacks the build's command line, so the precision and the device are assumed."
    if estimate.loadables:
        yield (
            f"The power mode sets the DLA's clock, and the estimate assumes {module.dla_mhz:g} MHz. "
            "Find the mode with 'nvpmodel -q', and give its clock with --dla-clock."
        )
    if seen is None and module.name in MODULE_NAMES and chip_of(device or "Orin") == "Orin":
        yield f"The log does not show the module, and the estimate is for {module.name}. Name another with --module."
    if timed.measured_ms > estimate.latency_ms:
        yield "A low power mode or other work may have slowed the board. Run jetson_clocks, and time the engine alone."


def _of_the_placement(found: Audited, estimate: Estimate) -> Iterator[str]:
    audit, misses = found.audit, found.agreement.misses if found.agreement else []
    differences = [f"{count(len(misses), 'node')} on another device"] if misses else []
    if audit.loadables not in (None, estimate.loadables):
        differences.append(f"{count(audit.loadables or 0, 'loadable')} in place of {estimate.loadables}")
    if differences:
        yield f"The estimate is for the predicted placement, and the build has {' and '.join(differences)}."
    elif not audit.complete and estimate.loadables:
        yield "The placement may differ from the prediction, as the log does not show all of it."
