"""The sentences about a run's INT8 simulation. Importing this does not import onnx."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from surgery.errors import count, listing
from surgery.quant import QAT_HINT

if TYPE_CHECKING:
    from surgery.quant.outcome import Simulation


def simulation_lines(simulation: Simulation, *, verbose: bool) -> Iterator[str]:
    accuracy, layers = simulation.outputs, simulation.layers
    yield f"INT8 simulation on {count(simulation.samples, 'sample')} of {simulation.data}, not on hardware."
    if accuracy.task is not None and accuracy.measures:
        task = accuracy.task.task
        yield f"    The task is {task.name}, assuming that {task.assumed}. --task changes that."
    elif accuracy.task is None and simulation.data != "noise" and accuracy.metric is None:
        yield "    No task is assumed. With --task, the loss is measured in the task's own terms."
    yield from (f"    {line}" for line in accuracy.lines())
    yield from (f"    {line}" for line in _goal_lines(simulation))
    if verbose:
        yield from (f"    {snr:6.1f} dB after {name}" for name, snr in layers.items())
    elif layers:
        worst = listing((f"{name} ({layers[name]:.1f} dB)" for name in sorted(layers, key=layers.__getitem__)), 3)
        yield f"    noisiest layers: {worst}; --verbose and the manifest list them all"


def _goal_lines(simulation: Simulation) -> Iterator[str]:
    goal, accuracy = simulation.goal, simulation.outputs
    if accuracy.measures:
        yield "In brackets is the 95% confidence interval. More samples, or verify.test_data, narrow it."
    if not goal.bounds:
        return
    unit = " points" if accuracy.measures and accuracy.measures[0].unit == "%" else " pixels"
    bounds = ", ".join(f"{key} {bound:g}{unit * (key == 'max_loss')}" for key, bound in goal.bounds.items())
    if goal.is_met(accuracy):
        yield f"That meets the goal ({bounds})."
    else:
        yield f"That misses the goal ({bounds}), but by less than these few samples can tell from chance."
    if simulation.at_fault:
        yield f"With every layer in INT8 it is missed, mostly because of {listing(simulation.at_fault, 3)}. {QAT_HINT}"
