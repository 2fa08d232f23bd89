"""Equalizes the ranges of a tensor's channels, which all share one INT8 scale.

Each channel is multiplied by a gain. The producer's weights absorb the gain at no cost, because each output channel has
its own weight scale. The consumer's weights are divided by it, so the gain is a compromise between the two.

A tensor that is multiplied by a gate shares the gate's scale on the DLA, so the gains also bring it to the gate's
range. In a SiLU, that takes a new scale layer before the Sigmoid.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, count
from surgery.graph.constants import Array, derive, scalar_of, tensor_of
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.graph.shapes import static_shape
from surgery.passes.affine import Affine, absorb_after, absorb_before
from surgery.passes.base import Context
from surgery.passes.quantizing.channels import FIXED, Variables
from surgery.quant.gains import RangeTerm, Term, WeightTerm, best_gains, noise_of, renumbered
from surgery.quant.layers import Layer, tie_groups
from surgery.quant.measuring import channel_peaks
from surgery.quant.saturation import headroom, unsaturated
from surgery.quant.sensitivity import Profile
from surgery.quant.weights import weights_of
from surgery.report import PassReport

_LEAST_GAIN, _MOST_GAIN = 2.0**-11, 2.0**8  # so that the weights still fit FP16
_FAINTEST = 1 / 4  # of the median channel's peak. A channel that is weak on the samples may be strong on other inputs
_HEADROOM = 2  # a channel that takes a gain before a ReLU6 is clipped no lower than this many times its peak
_WORTH_A_LAYER = 0.1  # scale layers are left out as long as that raises the noise by less than this share


@dataclass
class _Problem:
    """Variables whose gains depend on one another, and on no others."""

    variables: Array  # sorted, and FIXED among them
    terms: Sequence[Sequence[Term]]  # on all the samples, and on each half
    least: Array
    most: Array

    def solved(self, fixed: Array, on: int = 0) -> Array:
        is_fixed = fixed[self.variables]
        return best_gains(self.terms[on], np.where(is_fixed, 1, self.least), np.where(is_fixed, 1, self.most))

    def least_noise(self, fixed: Array) -> float:
        return noise_of(self.terms[0], self.solved(fixed))

    def is_confirmed(self, fixed: Array) -> bool:
        """Returns whether gains that one half of the samples chooses lower the noise on the other half."""
        return noise_of(self.terms[2], self.solved(fixed, 1)) < noise_of(self.terms[2], np.ones(len(self.variables)))


def equalize(
    model: ir.Model, context: Context, layers: Sequence[Layer], profiles: Sequence[Profile], tolerated: float | None
) -> None:
    """`tolerated` is the noise below which no time is spent on scale layers, or None if none may be spent at all."""
    variables = Variables.of(model.graph)
    fixed, gains = np.arange(variables.count) == FIXED, np.ones(variables.count)
    sites = {node: own for node in variables.sigmoids if (own := variables.of_tensor.get(operand(node))) is not None}
    problems = list(_problems(model, context, variables, layers, profiles))
    for node in sites.keys() - (
        set() if tolerated is None else _worth_a_layer(sites, problems, fixed, context, tolerated)
    ):
        fixed[sites[node]] = True
    for done, problem in enumerate(problems):
        context.progress(done, len(problems))
        if problem.is_confirmed(fixed):
            gains[problem.variables] = problem.solved(fixed)
    if tolerated is None and sites and context.target.dla is not None:
        context.report.note("With no accuracy goal, no scale layers are added to SiLUs. They can cost much accuracy.")
    _apply(model, variables, gains, context.report)


def _problems(
    model: ir.Model, context: Context, variables: Variables, layers: Sequence[Layer], profiles: Sequence[Profile]
) -> Iterator[_Problem]:
    known = [profile or profiles[0] for profile in profiles]  # a single sample has no second half
    terms = list(zip(*(_terms(model.graph, variables, layers, profile) for profile in known), strict=True))
    least, most = _bounds(model, context, variables, profiles[0])
    owners, groups = np.full(variables.count, -1), dict[int, list[int]]()
    for index, (term, *_) in enumerate(terms):
        if len(own := term.variables[term.variables != FIXED]):
            groups[index] = [each for owner in np.unique(owners[own]) for each in groups.pop(owner, ())] + [index]
            for member in groups[index]:
                owners[terms[member][0].variables] = index
    for members in groups.values():
        own = np.unique(np.concatenate([[FIXED], *(terms[member][0].variables for member in members)]))
        by_profile = zip(*(terms[member] for member in members), strict=True)
        yield _Problem(own, [renumbered(each, own) for each in by_profile], least[own], most[own])


def _terms(graph: ir.Graph, variables: Variables, layers: Sequence[Layer], profile: Profile) -> Iterator[Term]:
    interval = unsaturated(graph, profile)

    def of_tensor(value: ir.Value) -> tuple[Array, Array, Array]:
        seen, (low, high) = profile[value.name or ""], interval(value)
        peaks = np.maximum(*(np.abs((headroom(value, seen) * end).clip(low, high)) for end in (seen.low, seen.high)))
        floor = _FAINTEST * np.median(peaks[peaks > 0]) if peaks.any() else 1
        own = variables.of_tensor.get(value, np.full(len(peaks), FIXED))
        return own, np.maximum(peaks, floor), seen.floored_sensitivity

    copies = {value for layer in layers for value in layer.copies}
    for group in tie_groups(layers):
        if measured := [of_tensor(value) for value in group if value.name in profile and value not in copies]:
            yield RangeTerm(*map(np.concatenate, zip(*measured, strict=True)))
    for conv in (layer.nodes[0] for layer in layers if is_op(layer.nodes[0], "Conv")):
        x, y = (profile.get(value.name or "") for value in (operand(conv), conv.outputs[0]))
        if (
            x is not None
            and y is not None
            and conv.outputs[0] in variables.of_tensor
            and operand(conv) in variables.of_tensor
        ):
            weights, groups = weights_of(conv), attribute(conv, "group", 1)
            if weights.shape[1] > 1:  # a depthwise filter has a scale for its one input, so gains cost it nothing
                sizes = np.abs(weights).reshape(groups, len(weights) // groups, weights.shape[1], -1).max(3)
                peaks = np.maximum(sizes.max(2), np.finfo(np.float32).tiny)
                sensitivity = y.sensitivity.reshape(groups, -1) * peaks.astype(float) ** 2 * weights[0, 0].size
                own = variables.of_tensor[operand(conv)]
                yield WeightTerm(own, sizes / peaks[..., np.newaxis], sensitivity, x.variance.reshape(groups, -1))


def _bounds(model: ir.Model, context: Context, variables: Variables, profile: Profile) -> tuple[Array, Array]:
    least, most = np.full(variables.count, _LEAST_GAIN), np.full(variables.count, _MOST_GAIN)
    clips = {node.outputs[0].name or "": node for node in variables.clips if variables.of_tensor[node.outputs[0]].any()}
    assert context.samples is not None
    # The held-out samples count here too, as the result is verified on them.
    peaks = channel_peaks(model, context.samples(), clips) if clips else {}
    for name, node in clips.items():
        own, bound = variables.of_tensor[node.outputs[0]], scalar_of(node.inputs[2]) or 0
        seen = np.nan_to_num(peaks.get(name, np.full(len(own), bound)), nan=bound)
        least[own] = 1
        np.minimum.at(
            most, own, np.maximum(bound / (_HEADROOM * np.maximum(seen, _FAINTEST * np.median(seen)) + 1e-30), 1)
        )
    return least, most


def _worth_a_layer(
    sites: Mapping[ir.Node, Array], problems: Sequence[_Problem], fixed: Array, context: Context, tolerated: float
) -> set[ir.Node]:
    """Returns the Sigmoids before which a scale layer pays, by the noise that it saves for its time."""
    if context.target.dla is None or not sites:
        return set()
    noises, savings = [problem.least_noise(fixed) for problem in problems], dict[ir.Node, float]()
    for done, (node, own) in enumerate(sites.items()):
        context.progress(done, len(sites))
        without = fixed.copy()
        without[own] = True
        touched = (pair for pair in zip(problems, noises, strict=True) if (without ^ fixed)[pair[0].variables].any())
        savings[node] = sum(problem.least_noise(without) - noise for problem, noise in touched)

    def seconds(node: ir.Node) -> float:
        return context.costs.elementwise_seconds(static_shape(operand(node)) or (1, 1, 1, 1))

    ranked = sorted(savings, key=lambda node: savings[node] / seconds(node))
    given_up = np.cumsum([max(savings[node], 0) for node in ranked])
    return set(ranked[np.searchsorted(given_up, max(_WORTH_A_LAYER * sum(noises), tolerated - sum(noises)), "right") :])


def _apply(model: ir.Model, variables: Variables, gains: Array, report: PassReport) -> None:
    changed = {value: gains[own] for value, own in variables.of_tensor.items() if (gains[own] != 1).any()}
    readers = (node for node in (*variables.layers, *variables.sigmoids) if operand(node) in changed)
    before = {node.outputs[0].name: 1 / changed[operand(node)] for node in readers}
    after = {node.outputs[0].name: changed[node.outputs[0]] for node in variables.layers if node.outputs[0] in changed}
    renamed = {value.name for value in changed}
    report.changed("added a scale layer to a SiLU", sum(operand(node) in changed for node in variables.sigmoids))
    if clipped := sum(node.outputs[0] in changed for node in variables.clips):
        report.note(
            f"Weak channels of {count(clipped, 'Clip')} are now clipped at a lower value, though no lower than "
            f"{_HEADROOM} times their peak on the samples. In INT8 they would saturate there anyway."
        )

    @rule("Conv", "BatchNormalization", "Sigmoid")
    def took_gains(b: Builder, layer: ir.Node) -> ir.Value | None:
        if (gain := before.pop(layer.outputs[0].name, None)) is not None:
            return _after_a_gain(b, layer, gain)
        gain = after.pop(layer.outputs[0].name, None)
        return None if gain is None else absorb_after(b, layer, Affine(gain, np.zeros(1), ""))

    if (wanted := len(before) + len(after)) != rewrite(model, [took_gains], PassReport("")):
        raise SurgeryError(f"Not all of {wanted} gains fit their weights. Give calibrate 'equalize: false'.")
    fresh = Names.of(model.graph).fresh
    for value in (value for node in model.graph for value in node.outputs if value.name in renamed):
        value.name = fresh(f"{value.name}.equalized")  # a name must mean the same values in every pass
    report.changed("equalized a tensor's channels", len(renamed))


def _after_a_gain(b: Builder, layer: ir.Node, gain: Array) -> ir.Value:
    """Builds layer(x * gain), as one layer unless it is a Sigmoid."""
    if is_op(layer, "Conv"):
        return absorb_before(b, layer, operand(layer), Affine(gain, np.zeros(1), ""))
    if is_op(layer, "Sigmoid"):
        zeros, epsilon = np.zeros(len(gain), np.float32), 2.0**-10  # 1 - epsilon is exact in FP16 too
        parameters = gain.astype(np.float32), zeros, zeros, zeros + 1 - np.float32(epsilon)
        return b.Sigmoid(b.BatchNormalization(operand(layer), *parameters, epsilon=epsilon))

    def times(index: int, factor: Array) -> ir.Value:
        tensor = tensor_of(old := operand(layer, index))
        assert tensor is not None
        return b.constant(derive(tensor, lambda array: array * factor), f"{old.name}.equalized", of=[old])

    x, _, shift, _, variance = layer.inputs
    return b.BatchNormalization(x, times(1, gain), shift, times(3, 1 / gain), variance, **layer.attributes)
