"""The lowering builder, which knows the DLA and picks the cheapest of several candidates, and the rule decorator."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Dla
from surgery.dla.traits import largest_allowed
from surgery.graph.bounds import Prover
from surgery.graph.constants import Array, as_tensor, constant_value, derive, is_constant, read, tensor_of
from surgery.graph.nodes import VIEWS, is_op, sole_consumer
from surgery.graph.rewrite import Builder, MatchFailure, Replacement, known, need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.base import MAX_STEPS
from surgery.passes.lowering.infinities import Infinities
from surgery.runtime.evaluate import evaluate
from surgery.runtime.session import RunError

Candidate = Callable[[], ir.Value | None]  # returns None, or raises MatchFailure, where it does not apply
# When a rule runs. refused: the node is unsupported or has a caveat. cheaper: the result costs no more than before.
# faster: the rule, or the plan that it follows, compares the estimated times itself.
When = Literal["unsupported", "cheaper", "faster", "always"]
NodeTest = Callable[[ir.Node], bool]

_HINT = "If the inputs never hold one, set assume_finite in lower-for-dla"
_SPREADS_INFINITIES = f"its DLA lowering multiplies by 0, which would turn an infinity into NaN. {_HINT}"
_SPREADS_NAN = f"its DLA lowering would copy a NaN to other positions before the model tests for it. {_HINT}"


class LoweringBuilder(Builder):
    def __init__(
        self,
        builder: Builder,
        dla: Dla,
        costs: CostModel,
        excluded: NodeTest,
        skipped: NodeTest,
        bounds: Prover | None = None,
        infinities: Infinities | None = None,
        max_steps: int = MAX_STEPS,
    ) -> None:
        vars(self).update(vars(builder))  # the same lists, so the driver sees what is built here
        self.dla, self.costs = dla, costs
        self.excluded = excluded  # whether the user wants a node off the DLA, so that no rule may absorb it
        self.skipped = skipped  # whether a node is excluded, or its rewrite was unprofitable in a trial
        self.bounds = bounds or Prover()
        self.max_steps = max_steps
        self._infinities = infinities  # None if the user has promised that there are none

    @contextlib.contextmanager
    def limited(self, **limits: object) -> Iterator[None]:
        """Builds within stricter limits than the DLA's own."""
        usual, self.dla = self.dla, self.dla.model_copy(update=limits)
        try:
            yield
        finally:
            self.dla = usual

    def limited_as(self, op_type: str) -> AbstractContextManager[None]:
        """Builds within the windows and strides at which the target's entries do not reject this kind of pool."""
        dla = self.dla
        window = largest_allowed(dla, op_type, "window", dla.max_pool_window, 2)
        stride = largest_allowed(dla, op_type, "stride", dla.max_pool_stride, 2)
        return self.limited(max_pool_window=window, max_pool_stride=stride)

    def zeros_are_safe(self, *, dropped: bool = False) -> bool:
        """Returns whether a lowering may multiply by 0 here. `dropped`: some values are multiplied only by 0."""
        return self._infinities is None or not self._infinities.survives(self.root, dropped=dropped)

    def need_safe_zeros(self, *, dropped: bool = False) -> None:
        need(self.zeros_are_safe(dropped=dropped), _SPREADS_INFINITIES)

    def need_no_test_for_nan(self) -> None:
        """Fails to match if the model tests for NaN later. Lowerings that copy a NaN elsewhere call this."""
        need(self._infinities is None or not self._infinities.is_tested_later(self.root), _SPREADS_NAN)

    def sole_producer(self, value: ir.Value) -> ir.Node | None:
        """Returns the producer of a rank-4 value, if the value has one consumer and the node may be replaced."""
        node, shape = value.producer(), static_shape(value)
        if node is None or value.is_graph_output() or sole_consumer(value) is None or self.excluded(node):
            return None
        return node if len(node.outputs) == 1 and node.domain == "" and len(shape or ()) == 4 else None

    def cheapest(self, *candidates: Candidate) -> ir.Value:
        """Picks the candidate with the fewest unsupported nodes, then least cost. Else raises the first failure."""
        tried: list[tuple[tuple[int, float], ir.Value]] = []
        failures: list[MatchFailure] = []
        for candidate in candidates:
            start = len(self.nodes)
            try:
                if (value := candidate()) is not None:
                    tried.append((self.price(self.ancestry(value, start=start)[::-1]), value))
            except MatchFailure as why:
                failures.append(why)
        if not tried:
            raise failures[0] if failures else MatchFailure("it has no lowering that the DLA supports")
        return min(tried, key=lambda each: each[0])[1]

    def first(self, *candidates: Candidate) -> ir.Value:
        """Returns the first candidate whose nodes the DLA all supports, or else the last candidate."""
        for candidate in candidates[:-1]:
            start = len(self.nodes)
            try:
                if (value := candidate()) is not None and not self.price(self.ancestry(value, start=start)[::-1])[0]:
                    return value
            except MatchFailure:
                continue
        return self.cheapest(candidates[-1])

    def price(self, nodes: Sequence[ir.Node]) -> tuple[int, float]:
        """Returns how many of these nodes are unsupported, and their time. They must be in running order."""
        unsupported = sum(
            not is_op(node, *VIEWS) and unsupported_reason(node, self.dla, self.opsets) is not None for node in nodes
        )
        return unsupported, self.costs.dla_seconds(nodes)

    def probed(self, op_type: str, /, *arrays: Array | None, **attributes: Any) -> Array:
        """Returns ONNX Runtime's result for an op on these arrays. It adds no node."""
        inputs = [None if each is None else constant_value("in", as_tensor(each)) for each in arrays]
        result = ir.Value(name="out", type=ir.TensorType(ir.DataType.FLOAT))
        try:
            return read(known(evaluate(ir.node(op_type, inputs, attributes, outputs=[result]), self.opsets)[0], ""))
        except RunError:
            raise MatchFailure("ONNX Runtime cannot compute it") from None

    def numbers(self, array: Any, like: ir.Value, name: str | None = None, of: Sequence[ir.Value] = ()) -> ir.Value:
        """Returns a constant with the element type of `like`."""
        tensor = as_tensor(array, like.dtype)
        fits = np.isfinite(read(tensor)).all() or not np.isfinite(array).all()
        need(fits, f"its constants would overflow {like.dtype}")
        return self.constant(tensor, name, of=of)

    def derived(
        self, source: ir.Value, how: Callable[[Array], Array], shape: Iterable[int], suffix: str, *,
        elementwise: bool = False,
    ) -> ir.Value:  # fmt: skip
        """Returns a constant computed from another, renamed so that it is not taken for the checkpoint's tensor."""
        tensor = known(tensor_of(source), "its weights are not constant")
        name = source.name or "weight"
        name += "" if suffix in name else suffix
        return self.constant(derive(tensor, how, shape=tuple(shape), elementwise=elementwise), name, of=[source])

    def reshaped(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        if tuple(shape) == sizes_of(x):
            return x
        if is_constant(x):
            return self.derived(x, lambda array: array, shape, ".moved", elementwise=True)
        return self.node("Reshape", x, np.array(shape, np.int64))

    def transposed(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return x
        if is_constant(x):
            return self.derived(x, lambda array: array.transpose(order), (sizes_of(x)[a] for a in order), ".moved")
        return self.node("Transpose", x, perm=list(order))

    def swapped(self, x: ir.Value, first: int, second: int) -> ir.Value:
        """Exchanges two axes. If that leaves the elements in the same order, it is done with a Reshape."""
        order, shape = list(range(4)), sizes_of(x)
        order[first], order[second] = second, first
        moved = [axis for axis in order if shape[axis] != 1]
        is_a_view = moved == sorted(moved)
        return self.reshaped(x, [shape[axis] for axis in order]) if is_a_view else self.transposed(x, order)

    def cropped(self, x: ir.Value, spans: dict[int, tuple[int, int]]) -> ir.Value:
        """Slices x to a span on each axis. INT32 bounds and explicit steps let TensorRT make one layer of it."""
        cuts = [(*span, axis, 1) for axis, span in spans.items() if span != (0, sizes_of(x)[axis])]
        if cuts and is_constant(x):
            kept = tuple(slice(*spans.get(axis, (0, size))) for axis, size in enumerate(sizes_of(x)))
            return self.derived(x, lambda array: array[kept], (each.stop - each.start for each in kept), ".picked")
        return self.node("Slice", x, *np.array(cuts, np.int32).T) if cuts else x

    def split(self, x: ir.Value, axis: int, sizes: Sequence[int]) -> list[ir.Value]:
        return [x] if len(sizes) == 1 else self.several("Split", len(sizes), x, np.array(sizes, np.int64), axis=axis)

    def summed(self, terms: Sequence[ir.Value], op_type: str = "Add") -> ir.Value:
        """Combines the terms as a balanced tree, which rounds less than a running total."""
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        return self.node(op_type, self.summed(terms[:half], op_type), self.summed(terms[half:], op_type))

    def reduced(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opsets[""] >= (13 if op_type == "ReduceSum" else 18):
            return self.node(op_type, x, np.array(axes, np.int64))
        return self.node(op_type, x, axes=list(axes))

    def scaled(
        self, x: ir.Value, gain: Any = 1.0, shift: Any = 0.0, name: str | None = None,
        gain_of: Sequence[ir.Value] = (), shift_of: Sequence[ir.Value] = (),
    ) -> ir.Value:  # fmt: skip
        """Returns x * gain + shift per channel, as a BatchNormalization, which TensorRT makes one Scale layer.

        `gain_of` and `shift_of` are the constants that those were computed from, for weight provenance.
        """
        zeros, stem = np.zeros(sizes_of(x)[1]), name or self.root.outputs[0].name
        parts = {"gain": zeros + gain, "shift": zeros + shift, "mean": zeros, "variance": zeros + 1}
        of = {"gain": gain_of, "shift": shift_of}
        parameters = (self.numbers(part, x, f"{stem}.{word}", of.get(word, ())) for word, part in parts.items())
        return self.node("BatchNormalization", x, *parameters, epsilon=0.0)


Apply = Callable[[LoweringBuilder, ir.Node], Replacement]
Scratch = Callable[[ir.Node], AbstractContextManager[LoweringBuilder]]  # a builder whose work is dropped afterwards


@dataclass(frozen=True)
class Lowering:
    op_types: tuple[str, ...]
    apply: Apply
    when: When
    any_rank: bool  # else it sees only nodes whose computed tensors have rank 4
    any_type: bool = False  # else it sees only nodes that compute on floats
    lifts: bool = False  # it only changes ranks. With no GPU fallback, it sees every node that is not excluded

    @property
    def name(self) -> str:
        return self.apply.__name__.replace("_", " ")

    @property
    def summary(self) -> str:
        """Returns the first paragraph of the rule's docstring, which is its row in the manual."""
        return " ".join(inspect.cleandoc(self.apply.__doc__ or "").partition("\n\n")[0].split())


def lowering(
    *op_types: str, when: When = "unsupported", any_rank: bool = False, any_type: bool = False
) -> Callable[[Apply], Lowering]:
    return lambda apply: Lowering(op_types, apply, when, any_rank, any_type)


def factors(number: int, limit: int) -> list[int] | None:
    """Factorizes the number into factors up to the limit, largest first. Returns None if a prime is too large."""
    found = []
    while number > 1:
        found.append(largest_divisor(number, limit))
        if found[-1] == 1:
            return None
        number //= found[-1]
    return found


def largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(min(number, limit), 0, -1) if number % each == 0)


def even_parts(total: int, parts: int) -> list[int]:
    """Splits a total into nearly equal integers."""
    return [total // parts + (index < total % parts) for index in range(parts)]
