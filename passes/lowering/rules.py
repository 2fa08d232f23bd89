"""The lowering rules in their order, and the driver that applies them in one trial."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from surgery.dla.caveats import caveat
from surgery.dla.cost import CostModel
from surgery.dla.devices import io_adapters, is_quantized
from surgery.dla.support import DLA_TYPES, unsupported_reason
from surgery.dla.target import Dla
from surgery.graph.bounds import Prover
from surgery.graph.constants import live_inputs
from surgery.graph.nodes import QUANTIZERS, connected, dead_without, is_op, is_used, schema_of
from surgery.graph.rewrite import Builder, MatchFailure, Replacement, Rule, need, rewrite
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering import (
    alternatives,
    arithmetic,
    assignments,
    convolution,
    deconvolution,
    elements,
    logic,
    masks,
    pooling,
    rearranging,
    recurrent,
    resizing,
    scales,
    selection,
    shuffles,
    upsampling,
    wide,
)
from surgery.passes.lowering.builder import Lowering, LoweringBuilder, NodeTest
from surgery.passes.lowering.channels import in_channel_orders
from surgery.passes.lowering.channels.orders import choose_orders
from surgery.passes.lowering.infinities import Infinities
from surgery.passes.lowering.layout import in_layouts
from surgery.passes.lowering.layout.choice import choose_layouts
from surgery.passes.lowering.siblings import merging, profitable_siblings
from surgery.passes.lowering.volumes import in_planes, volume_nodes
from surgery.passes.simplifying.duplicates import merge_duplicates
from surgery.reasons import Reason
from surgery.report import PassReport

_ASSIGNING = [assignments.assignments_as_a_concat]  # runs before any one of a series is lowered by itself
# These rules produce ops that layout assignment handles.
_PREPARING = [
    shuffles.cast_before_a_transpose,
    recurrent.recurrence_unrolled,
    *logic.RULES,
    masks.mask_carried_as_floats,
    *elements.RULES,
]
_TIDYING = [replace(shuffles.shuffles_in_rank_4, lifts=True)]
# These run before the data movement ops are lowered, while those can still be recognized.
_FOLDING = [selection.dropped_an_expand, selection.folded_a_pad, *rearranging.RULES]
_LEGALIZING = [
    *alternatives.RULES,
    *wide.RULES,
    *arithmetic.RULES,
    *selection.RULES,
    *pooling.RULES,
    resizing.resize_by_whole_scales,
    convolution.dilated_taps_apart,
    convolution.convolution_within_limits,
    deconvolution.deconvolution_within_limits,
    *scales.RULES,
]
_STACKING = [wide.wide_concat_as_a_stack]  # runs after each consumer has taken the pieces that it can
_SPACING = [shuffles.reshape_apart_from_slices]
_HOISTING = [upsampling.convolved_before_a_resize]
RULES = [
    *_ASSIGNING, *_PREPARING, in_planes(()), in_layouts({}), *_TIDYING, *_FOLDING, in_channel_orders({}), *_LEGALIZING,
    *_STACKING, *_SPACING, *_HOISTING, merging([]),
]  # fmt: skip

_MAX_ROUNDS = 4


@dataclass
class Lowerer:
    model: ir.Model
    dla: Dla
    costs: CostModel
    excluded: NodeTest
    skipped: NodeTest
    progress: Callable[[int, int | None], None]
    bounds: Prover
    infinities: Infinities | None
    max_steps: int
    report: PassReport = field(default_factory=lambda: PassReport(""))
    declines: dict[ir.Node, Reason] = field(default_factory=dict)
    _eligible: dict[tuple[ir.Node, bool], bool] = field(default_factory=dict)
    _supported: set[ir.Node] = field(default_factory=set)

    def run(self) -> None:
        """Applies the rules in rounds, because they leave shuffles that a further round may cancel or fold."""
        relaxed = self.dla.model_copy(update={"shuffle_beside_slice": True})  # _SPACING enforces that limit at the end
        self._apply(_ASSIGNING, relaxed)
        self._apply(_PREPARING, relaxed)
        if volumes := volume_nodes(self.model.graph, self._may_rewrite):
            self._apply([in_planes(volumes)], relaxed)
        for _ in range(_MAX_ROUNDS):
            layouts = choose_layouts(self.model.graph, relaxed, self.costs, self._is_free, self.excluded)
            made = sum(self._apply(stage, relaxed) for stage in ([in_layouts(layouts)], _TIDYING, _FOLDING))
            made += self._fold_channel_moves(relaxed, copies_too=False)
            made += sum(self._apply(stage, relaxed) for stage in (_LEGALIZING, _STACKING, _TIDYING))
            adapters = io_adapters(self.model.graph)
            if not made or not any(shuffles.is_shuffle(node) and node not in adapters for node in self.model.graph):
                break
        if not self.dla.shuffle_beside_slice:
            self._supported.clear()
            self._apply(_SPACING, self.dla)

    def speed_up(self) -> None:
        """Makes supported layers faster. That decides no device, so it is done once, after the last trial."""
        self._apply(_HOISTING, self.dla)
        if groups := profitable_siblings(
            self.model.graph, self._may_rewrite, functools.partial(self._scratch, self.dla)
        ):
            self._apply([merging(groups)], self.dla)
        self._fold_channel_moves(self.dla, copies_too=True)

    def _fold_channel_moves(self, dla: Dla, *, copies_too: bool) -> int:
        """Repeats, because the layers between two regions of moves can be reordered once one of them is gone."""
        made, scratch = 0, functools.partial(self._scratch, dla)
        for _ in range(_MAX_ROUNDS):
            if not (steps := choose_orders(self.model.graph, self._may_rewrite, scratch, copies_too=copies_too)):
                break
            made += self._apply([in_channel_orders(steps, self._may_rewrite)], dla)
        return made

    def _may_rewrite(self, node: ir.Node) -> bool:
        return not self.skipped(node) and self._is_eligible(node)

    def _builder(self, builder: Builder, dla: Dla, skipped: NodeTest) -> LoweringBuilder:
        return LoweringBuilder(
            builder, dla, self.costs, self.excluded, skipped, self.bounds, self.infinities, self.max_steps
        )

    @contextlib.contextmanager
    def _scratch(self, dla: Dla, node: ir.Node) -> Iterator[LoweringBuilder]:
        """Gives a builder for nodes that are only priced."""
        b = self._builder(Builder(self.model, node), dla, self.skipped)
        try:
            yield b
        finally:
            b.discard()

    def _is_free(self, node: ir.Node) -> bool:
        return not self._skipped_by(lifts=True)(node) and self._is_eligible(node, not self.dla.gpu_fallback)

    def _skipped_by(self, *, lifts: bool) -> NodeTest:
        return self.excluded if lifts and not self.dla.gpu_fallback else self.skipped

    @functools.cached_property
    def _is_quantized(self) -> bool:
        return is_quantized(self.model)

    def _moves_quantized(self, node: ir.Node) -> bool:
        """Returns whether the node shuffles a QuantizeLinear's result. Lifting Q/DQ leaves two, which cancel."""
        moves = self._is_quantized and shuffles.is_shuffle(node)
        start = shuffles.chain_to(node.outputs[0], self.excluded)[0] if moves else None
        return start is not None and is_op(start.producer(), "QuantizeLinear")

    def _is_eligible(self, node: ir.Node, any_type: bool = False) -> bool:
        if (node, any_type) not in self._eligible:
            self._eligible[node, any_type] = self._has_known_tensors(node, any_type or is_op(node, "Cast", *QUANTIZERS))
        return self._eligible[node, any_type]

    def _has_known_tensors(self, node: ir.Node, any_type: bool) -> bool:
        """Returns whether the node is in the main graph and computes on static shapes and suitable types."""
        if node.graph is not self.model.graph or schema_of(node, self.model.opset_imports) is None:
            return False  # the DLA does not run the body of an If or a Loop
        if any(static_shape(value) is None for value in connected(node)) or not live_inputs(node):
            return False
        live = [*live_inputs(node), *(value for value in node.outputs[:1] if value.name)]
        typed = all(value.dtype != ir.DataType.STRING if any_type else value.dtype in DLA_TYPES for value in live)
        return typed and all(0 not in sizes_of(value) for value in (*live, *filter(is_used, node.outputs)))

    def _apply(self, lowerings: Sequence[Lowering], dla: Dla) -> int:
        present = {node.op_type for node in self.model.graph}
        if all(present.isdisjoint(each.op_types) for each in lowerings):
            return 0
        rules = [Rule(each.op_types, functools.partial(self._try, each, dla), each.name) for each in lowerings]
        made = rewrite(self.model, rules, self.report, progress=self.progress)
        if made:
            merge_duplicates(self.model, lambda node: node.graph is self.model.graph and not self.excluded(node))
        return made

    def _try(self, lowering: Lowering, dla: Dla, builder: Builder, node: ir.Node) -> Replacement:
        if lowering.when == "unsupported" and node in self._supported:
            return None
        skipped = self._skipped_by(lifts=lowering.lifts)
        any_type = lowering.any_type or (lowering.lifts and (not dla.gpu_fallback or self._moves_quantized(node)))
        # A chain of shuffles is rewritten as a whole, so a skipped shuffle is rewritten with the rest of its chain.
        if (self.excluded if lowering is _TIDYING[0] else skipped)(node) or not self._is_eligible(node, any_type):
            return None
        if not lowering.any_rank and any(len(sizes_of(value)) != 4 for value in (*live_inputs(node), node.outputs[0])):
            return None
        if lowering.when == "unsupported" and not (unsupported_reason(node, dla, builder.opsets) or caveat(node, dla)):
            self._supported.add(node)
            return None
        b = self._builder(builder, dla, skipped)
        try:
            replacement = lowering.apply(b, node)
            if isinstance(replacement, ir.Value):
                need(static_shape(replacement) == sizes_of(node.outputs[0]), "runtimes disagree on its shape")
                b.keep_only([replacement])
                if lowering.when == "cheaper":
                    need(_is_profitable(b, node), "it would cost more")
                elif lowering.when == "unsupported" and not is_op(node, "Reshape"):
                    _need_progress(b, node)
            if replacement is not None:
                b.absorbed(replacement)  # called here so that its MatchFailure is reported to the user
        except MatchFailure as why:
            if lowering.when not in ("cheaper", "faster"):
                self.declines.setdefault(node, why.reason)
            return None
        return replacement


def _need_progress(b: LoweringBuilder, root: ir.Node) -> None:
    """Fails to match if the rule left an unsupported node of the type it replaces. Other rules may fix other ops."""
    for node in b.nodes:
        if node.op_type == root.op_type and (found := unsupported_reason(node, b.dla, b.opsets)) is not None:
            raise MatchFailure(found)


def _is_profitable(b: LoweringBuilder, root: ir.Node) -> bool:
    """Returns whether the DLA supports all the new nodes, and they cost no more than those that they replace."""
    unsupported, seconds = b.price(b.nodes)
    dying = [node for node in reversed(dead_without(root)) if not is_op(node, "Constant")]
    return not unsupported and seconds <= b.costs.dla_seconds(dying) * (1 + 1e-9)
