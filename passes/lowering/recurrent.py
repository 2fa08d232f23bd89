"""Unrolls LSTM, GRU and RNN into convolutions.

A step's layers are so small that starting one takes longer than its work. So the forms here trade data movement for
fewer layers, and the estimated time chooses among them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.dla.support import DLA_TYPES, fits_the_buffer
from surgery.graph.constants import Array, array_of, ints_of, is_constant
from surgery.graph.nodes import RECURRENT, attribute, input_at, is_op, is_used, operand
from surgery.graph.recurrence import STATES
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, along, joined
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.shuffles import chain_to, steps_of
from surgery.passes.lowering.strides import Step, shuffles_of

Function = functools.partial[ir.Value]  # an activation, bound to its name and parameters
State = tuple[ir.Value, ...]  # h, and an LSTM's c
Cell = Callable[[ir.Value, State], State]  # from one step's projected input and the state before it

_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# The order in which ONNX's gates are stacked here. An LSTM's input and forget gates become neighbours.
_GATES = {"LSTM": (1, 0, 2, 3), "GRU": (0, 1, 2), "RNN": (0,)}
_PLAIN = {name.lower(): name for name in ("Sigmoid", "Tanh", "Relu")}
_PARAMETERS = {"leakyrelu": 1, "hardsigmoid": 2, "affine": 2, "scaledtanh": 2}  # alpha, and then beta
_WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _PEEPHOLES = 1, 2, 3, 4, 7


@dataclass(frozen=True)
class _Frame:
    """The layout of the unrolled layer. Features are channels, and sequences are the batch or else the width."""

    b: LoweringBuilder
    sequences: int
    batched: bool

    @property
    def time(self) -> int:
        return WIDTH if self.batched else HEIGHT

    def shape(self, channels: int, steps: int = 1) -> tuple[int, ...]:
        return (self.sequences, channels, 1, steps) if self.batched else (1, channels, steps, self.sequences)

    def sequence(self, x: ir.Value) -> ir.Value:
        steps, _, features = sizes_of(x)
        moved = self.b.transposed(x, (1, 2, 0) if self.batched else (2, 0, 1))
        return self.b.reshaped(moved, self.shape(features, steps))

    def backwards(self, x: ir.Value) -> ir.Value:
        """Reverses the steps of a sequence."""
        b, ones = self.b, [1] * sizes_of(x)[self.time]
        return along(b, x, self.time, CHANNELS, lambda y: joined(b, b.split(y, CHANNELS, ones)[::-1], CHANNELS))

    def state(self, given: ir.Value, kept: range) -> ir.Value:
        directions, _, hidden = sizes_of(given)
        turned = self.b.transposed(given, (1, 0, 2) if self.batched else (0, 2, 1))
        both = self.b.reshaped(turned, self.shape(directions * hidden))
        return self.b.cropped(both, {CHANNELS: (kept.start * hidden, kept.stop * hidden)})

    def stacked(self, states: Sequence[ir.Value], shape: Sequence[int]) -> ir.Value:
        """Stacks the states in order, as a tensor whose last axes are the sequences and the features."""
        b, (batch, hidden, _, width), count = self.b, sizes_of(states[0]), len(states)
        if count * hidden > b.dla.max_dim:
            states = [b.reshaped(each, (batch, 1, hidden, width)) for each in states]
        whole = b.reshaped(joined(b, states, CHANNELS), (batch, count, hidden, width))
        return b.reshaped(b.transposed(whole, (1, 0, 3, 2)), shape)


def _stays_a_batch(b: LoweringBuilder, node: ir.Node) -> bool:
    """Returns whether the sequences can stay in N: there is one, or they arrive as the batch of an earlier layer."""
    shape = sizes_of(operand(node))
    source, chain = chain_to(operand(node), b.excluded)
    steps = [*(step for each in chain for step in steps_of(each)), Step(shape, (1, 2, 0))]
    arrives = sizes_of(source)[:1] == shape[1:2] and all(each.within(shape[1]) for each in shuffles_of(steps))
    return shape[1] == 1 or (arrives and not source.is_graph_input() and shape[1] <= b.dla.max_batch)


def _activations(b: LoweringBuilder, node: ir.Node, directions: int) -> Iterator[Function]:
    names = attribute(node, "activations", _DEFAULTS[node.op_type] * directions)
    need(len(names) >= len(_DEFAULTS[node.op_type]) * directions, "it lists too few activations")
    given = [iter(attribute(node, name, [])) for name in ("activation_alpha", "activation_beta")]
    clip = attribute(node, "clip")
    need(clip is None or not is_op(node, "LSTM"), "TensorRT clips its cell state too, and ONNX Runtime does not")

    def activate(name: str, parameters: Sequence[float], x: ir.Value) -> ir.Value:
        if clip is not None:
            x = b.Clip(x, b.numbers(-clip, x), b.numbers(clip, x))
        if name == "affine":
            return b.scaled(x, parameters[0], parameters[1])
        if name == "scaledtanh":
            return b.scaled(b.Tanh(b.scaled(x, parameters[1])), parameters[0])
        op_type = _PLAIN.get(name, "LeakyRelu" if name == "leakyrelu" else "HardSigmoid")
        return b.node(op_type, x, **dict(zip(("alpha", "beta"), parameters, strict=False)))

    for name in names:
        need(name.lower() in (*_PLAIN, *_PARAMETERS), f"the DLA cannot compute its {name} activation exactly")
        parameters = [next(each, None) for each in given[: _PARAMETERS.get(name.lower(), 0)]]
        if name.lower() == "hardsigmoid" and parameters == [None, None]:
            parameters = [0.2, 0.5]
        # ONNX assigns the parameters to the activations that take one. Some runtimes go by position instead.
        unambiguous = None not in parameters and not (parameters and is_op(node, "RNN") and len(set(names)) > 1)
        need(unambiguous, f"runtimes disagree on the parameters of its {name}")
        yield functools.partial(activate, name.lower(), parameters)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Lane:
    """One chain of steps, which runs one direction or both at once. Its channels go by gate, and then by direction."""

    b: LoweringBuilder
    node: ir.Node
    frame: _Frame
    directions: range
    functions: Sequence[Function]
    one_product: bool  # one Mul applies an LSTM's input and forget gates

    @property
    def hidden(self) -> int:
        return sizes_of(operand(self.node, _RECURRENCE))[2]

    @property
    def gates(self) -> Sequence[int]:
        return _GATES[self.node.op_type]

    @property
    def linear_before_reset(self) -> bool:
        return bool(attribute(self.node, "linear_before_reset"))

    def states(self, x: ir.Value) -> Iterator[State]:
        """Builds one step at a time, and yields the state after it."""
        b, frame = self.b, self.frame
        inputs, cell = self._inputs(x), _CELLS[self.node.op_type](self)
        zeros = b.numbers(np.zeros(frame.shape(len(self.directions) * self.hidden)), x)
        initial = (input_at(self.node, index) for index in STATES[: 1 + is_op(self.node, "LSTM")])
        state = tuple(zeros if each is None else frame.state(each, self.directions) for each in initial)
        for projected in inputs:
            state = cell(projected, state)
            yield state

    def in_order(self, steps: Sequence[ir.Value], direction: int) -> Sequence[ir.Value]:
        """Converts between the order of time and the order in which a direction runs."""
        return steps[::-1] if direction or attribute(self.node, "direction") == "reverse" else steps

    def by_direction(self, state: ir.Value) -> list[ir.Value]:
        return self.b.split(state, CHANNELS, [self.hidden] * len(self.directions))

    def _inputs(self, x: ir.Value) -> Sequence[ir.Value]:
        """Returns the projected input of each step, in the order in which the steps run."""
        b, frame, ones = self.b, self.frame, [1] * sizes_of(x)[self.frame.time]
        if len(self.directions) == 1:
            return self.in_order(b.split(self._projected(x), frame.time, ones), self.directions[0])
        gates = []
        for direction, source in enumerate((x, frame.backwards(x))):
            alone = replace(self, directions=range(direction, direction + 1))
            gates.append(alone.parts(alone._projected(source), *[1] * len(self.gates)))
        return b.split(b.Concat(*itertools.chain(*zip(*gates, strict=True)), axis=CHANNELS), frame.time, ones)

    def _projected(self, x: ir.Value) -> ir.Value:
        return self.b.Conv(x, self.kernel(_WEIGHTS, self.gates), self.bias(gated=False), kernel_shape=[1, 1])

    def _rows(self, gates: Sequence[int]) -> tuple[Array, Array]:
        """Returns the index of these gates' rows in one of the node's weights, in the order of the channels."""
        gate, direction, row = np.meshgrid(gates, self.directions, range(self.hidden), indexing="ij")
        return direction.ravel(), (gate * self.hidden + row).ravel()

    def kernel(self, which: int, gates: Sequence[int]) -> ir.Value:
        """Returns some gates' rows of W or R as a Conv's weights, or those of P as a depthwise Conv's."""
        weight, rows = operand(self.node, which), self._rows(gates)
        return self.b.derived(
            weight, lambda array: array[rows], (len(rows[0]), (*sizes_of(weight), 1)[2], 1, 1), ".conv"
        )

    def bias(self, *, gated: bool) -> ir.Value | None:
        """Returns the recurrent biases that a reset gate multiplies, or else the sum of all the other biases."""
        bias = input_at(self.node, _BIAS)
        if bias is None:
            return None
        own, recurrent = np.split(known(array_of(bias), "").astype(np.float64), 2, axis=1)
        late = recurrent * (np.arange(own.shape[1]) >= 2 * self.hidden) * self.linear_before_reset
        kept = (late if gated else own + recurrent - late)[self._rows(self.gates)]
        return None if gated and not kept.any() else self.b.numbers(kept, bias, f"{bias.name}.conv", [bias])

    def recalled(self, h: ir.Value, kernel: ir.Value, bias: ir.Value | None = None) -> ir.Value:
        """Multiplies the state by R. With both directions, each gate of each direction is a group of one Conv.

        A dense Conv would need block-diagonal weights, whose zeros double the MACs and carry a NaN across directions.
        """
        groups = 1 if len(self.directions) == 1 else sizes_of(kernel)[0] // self.hidden
        return self.project(h, kernel, bias, groups, copies=max(groups // 2, 1))

    def project(
        self, x: ir.Value, kernel: ir.Value, bias: ir.Value | None = None, groups: int = 1, copies: int = 1
    ) -> ir.Value:
        """Applies a 1x1 Conv to copies of x. For a constant initial state, the result is folded into a constant."""
        attributes = {"kernel_shape": [1, 1], "group": groups}
        if not is_constant(x):
            return self.b.Conv(joined(self.b, [x] * copies, CHANNELS), kernel, bias, **attributes)
        if bias is None and _is_zero(x):
            return self.b.numbers(np.zeros(self.frame.shape(sizes_of(kernel)[0])), x)
        sources = [each for each in (x, kernel, bias) if each is not None]
        state, *weights = (known(array_of(each), "").astype(np.float32) for each in sources)
        result = self.b.probed("Conv", np.tile(state, (1, copies, 1, 1)), *weights, **attributes)
        return self.b.numbers(result, x, f"{x.name}.projected", sources)

    def parts(self, x: ir.Value, *gates: int) -> list[ir.Value]:
        sizes = [count * len(self.directions) * self.hidden for count in gates]
        if not is_constant(x):
            return self.b.split(x, CHANNELS, sizes)
        return [self.b.cropped(x, {CHANNELS: span}) for span in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def plus(self, x: ir.Value, other: ir.Value) -> ir.Value:
        return x if _is_zero(other) else self.b.Add(x, other)

    def times(self, gate: ir.Value, state: ir.Value) -> ir.Value:
        return state if _is_zero(state) else self.b.Mul(gate, state)


def _is_zero(value: ir.Value) -> bool:
    return (array := array_of(value)) is not None and not array.any()


def _rnn(lane: _Lane) -> Cell:
    kernel = lane.kernel(_RECURRENCE, lane.gates)
    return lambda x, state: (lane.functions[0](lane.plus(x, lane.recalled(state[0], kernel))),)


def _gru(lane: _Lane) -> Cell:
    b, (gate, candidate), gated_bias = lane.b, lane.functions, lane.bias(gated=True)
    stages = [lane.gates] if lane.linear_before_reset else [lane.gates[:2], lane.gates[2:]]
    kernels = [lane.kernel(_RECURRENCE, gates) for gates in stages]

    def cell(x: ir.Value, state: State) -> State:
        (h,), (for_gates, for_new) = state, lane.parts(x, 2, 1)
        from_state = lane.recalled(h, kernels[0], gated_bias)
        from_state, *late = lane.parts(from_state, 2, 1) if lane.linear_before_reset else [from_state]
        update, reset = lane.parts(gate(lane.plus(for_gates, from_state)), 1, 1)
        recalled = lane.times(reset, late[0]) if late else lane.recalled(lane.times(reset, h), kernels[1])
        new = candidate(lane.plus(for_new, recalled))
        return (b.Sub(new, b.Mul(update, new)) if _is_zero(h) else b.Add(new, b.Mul(update, b.Sub(h, new))),)

    return cell


def _lstm(lane: _Lane) -> Cell:
    b, (gate, candidate, squash), kernel = lane.b, lane.functions, lane.kernel(_RECURRENCE, lane.gates)
    has_peepholes = input_at(lane.node, _PEEPHOLES) is not None
    peepholes = [lane.kernel(_PEEPHOLES, [index]) for index in lane.gates[: 3 * has_peepholes]]

    def cell(x: ir.Value, state: State) -> State:
        h, c = state
        for_gates, for_new = lane.parts(lane.plus(x, lane.recalled(h, kernel)), 3, 1)
        if lane.one_product and not is_constant(c):
            output_gate, others = lane.parts(gate(for_gates), 1, 2)
            c = b.Add(*lane.parts(b.Mul(others, b.Concat(candidate(for_new), c, axis=CHANNELS)), 1, 1))
            return b.Mul(output_gate, squash(c)), c
        gates = lane.parts(for_gates if has_peepholes else gate(for_gates), 1, 1, 1)  # output, input, forget

        def gate_at(index: int, seen: ir.Value) -> ir.Value:
            if not has_peepholes:
                return gates[index]
            return gate(lane.plus(gates[index], lane.project(seen, peepholes[index], groups=sizes_of(seen)[CHANNELS])))

        input_gate = gate_at(1, c)
        kept = b.scaled(input_gate, -1, 1) if attribute(lane.node, "input_forget") else gate_at(2, c)
        c = lane.plus(b.Mul(input_gate, candidate(for_new)), lane.times(kept, c))
        return b.Mul(gate_at(0, c), squash(c)), c

    return cell


_CELLS = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _forms(b: LoweringBuilder, node: ir.Node, frame: _Frame) -> Iterator[list[_Lane]]:
    """Yields each way to unroll the layer, as the lanes that it needs."""
    (directions, rows, hidden), count = sizes_of(operand(node, _RECURRENCE)), len(_DEFAULTS[node.op_type])
    functions = list(_activations(b, node, directions))
    splits = [[range(index, index + 1) for index in range(directions)]]
    alike = [each.args for each in functions[:count]] == [each.args for each in functions[count:][:count]]
    fits = max(2 * rows, sizes_of(operand(node))[2]) <= b.dla.max_dim
    if directions == 2 and alike and fits and fits_the_buffer(2 * rows, frame.shape(1)[WIDTH], (hidden,), 1, b.dla):
        splits.append([range(2)])
    plain = is_op(node, "LSTM") and input_at(node, _PEEPHOLES) is None and not attribute(node, "input_forget")
    for split, one_product in itertools.product(splits, (False, True) if plain else (False,)):
        yield [_Lane(b, node, frame, each, functions[each.start * count :][:count], one_product) for each in split]


def _seconds(lane: _Lane, x: ir.Value) -> float:
    """Estimates a lane's time from its first two steps. Only the first differs, as its state may be constant."""
    b, states, start = lane.b, lane.states(x), len(lane.b.nodes)
    first = b.costs.dla_seconds(b.ancestry(*next(states), start=start)[::-1])
    start = len(b.nodes)
    later = b.costs.dla_seconds(b.ancestry(*next(states, ()), start=start)[::-1])
    return first + later * (sizes_of(x)[lane.frame.time] - 1)


def _need_unrollable(b: LoweringBuilder, node: ir.Node, frame: _Frame) -> None:
    (steps, *_), (directions, rows, hidden) = sizes_of(operand(node)), sizes_of(operand(node, _RECURRENCE))
    weights = (input_at(node, index) for index in (_WEIGHTS, _RECURRENCE, _BIAS, _PEEPHOLES))
    need(all(each is None or is_constant(each) for each in weights), "its weights are not constant")
    lengths = input_at(node, _LENGTHS)
    need(lengths is None or set(ints_of(lengths) or ()) == {steps}, "its sequences may end before the last step")
    need(
        steps * directions <= b.max_steps,
        f"it would unroll into {steps * directions} steps, and max_steps of lower-for-dla is {b.max_steps}",
    )
    fits = rows <= b.dla.max_dim and fits_the_buffer(hidden, frame.shape(hidden)[WIDTH], (hidden,), 1, b.dla)
    need(fits, f"one step of its {hidden} features does not fit one convolution")


@lowering(*sorted(RECURRENT), any_rank=True, any_type=True)
def recurrence_unrolled(b: LoweringBuilder, node: ir.Node) -> list[ir.Value | None] | None:
    """A Conv projects the input of all steps. Each step is then a Conv of the state, followed by its gates. Both
    directions share their layers where that is faster.
    """
    x = operand(node)
    if x.dtype not in DLA_TYPES or is_constant(x) or attribute(node, "layout"):
        return None
    frame = _Frame(b, sizes_of(x)[1], _stays_a_batch(b, node))
    _need_unrollable(b, node, frame)
    x = frame.sequence(x)
    outputs: list[Sequence[ir.Value]] = []  # h at each time, for each direction
    finals: list[State] = []  # for each direction
    for lane in min(_forms(b, node, frame), key=lambda lanes: sum(_seconds(lane, x) for lane in lanes)):
        states = list(lane.states(x))
        steps = zip(*(lane.by_direction(h) for h, *_ in states), strict=True)
        outputs += map(lane.in_order, steps, lane.directions)
        finals += zip(*map(lane.by_direction, states[-1]), strict=True)
    results = [[*itertools.chain(*zip(*outputs, strict=True))], *zip(*finals, strict=True)]
    return [
        frame.stacked(states, sizes_of(old)) if is_used(old) else None
        for old, states in zip(node.outputs, results, strict=False)
    ]
