"""Unrolls LSTM, GRU and RNN into convolutions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.dla.support import DLA_TYPES, fits_the_buffer
from surgery.graph.constants import Array, array_of, ints_of, is_constant
from surgery.graph.nodes import RECURRENT, attribute, input_at, is_op, is_used, operand
from surgery.graph.recurrence import STATES
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, joined
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.shuffles import chain_to, steps_of
from surgery.passes.lowering.strides import Step, shuffles_of

Function = Callable[[ir.Value], ir.Value]
State = tuple[ir.Value, ...]  # h, and an LSTM's c
Cell = Callable[[ir.Value, State], State]  # from one step's projected input and the state before it

_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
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

    def state(self, given: ir.Value, direction: int) -> ir.Value:
        directions, _, hidden = sizes_of(given)
        turned = self.b.transposed(given, (1, 0, 2) if self.batched else (0, 2, 1))
        both = self.b.reshaped(turned, self.shape(directions * hidden))
        return self.b.cropped(both, {CHANNELS: (direction * hidden, (direction + 1) * hidden)})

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
class _Direction:
    b: LoweringBuilder
    node: ir.Node
    index: int
    hidden: int
    functions: Sequence[Function]

    def kernel(self, which: int, gates: range | None = None) -> ir.Value:
        """Returns some gates' rows of W or R as a Conv's weights, or those of P as a depthwise Conv's."""
        weight = operand(self.node, which)
        _, rows, columns = (*sizes_of(weight), 1)[:3]
        kept = range(rows) if gates is None else range(gates.start * self.hidden, gates.stop * self.hidden)
        return self.b.derived(weight, lambda array: array[self.index][kept], (len(kept), columns, 1, 1), ".conv")

    def biases(self) -> tuple[ir.Value | None, ir.Value | None]:
        """Returns the input and recurrent biases. The second holds only what a reset gate multiplies."""
        bias = input_at(self.node, _BIAS)
        if bias is None:
            return None, None
        own, recurrent = np.split(known(array_of(bias), "")[self.index].astype(np.float64), 2)
        gated = recurrent * (np.arange(len(own)) >= 2 * self.hidden) * self.linear_before_reset
        first, second = (
            self.b.numbers(each, bias, f"{bias.name}.conv", [bias]) for each in (own + recurrent - gated, gated)
        )
        return first, second if gated.any() else None

    @property
    def linear_before_reset(self) -> bool:
        return bool(attribute(self.node, "linear_before_reset"))

    def project(self, x: ir.Value, kernel: ir.Value, bias: ir.Value | None = None, groups: int = 1) -> ir.Value:
        """Applies a 1x1 Conv. For a constant initial state, the result is folded into a constant."""
        attributes = {"kernel_shape": [1, 1], "group": groups}
        if not is_constant(x):
            return self.b.Conv(x, kernel, bias, **attributes)
        sources = [each for each in (x, kernel, bias) if each is not None]
        arrays: list[Array] = [known(array_of(each), "").astype(np.float32) for each in sources]
        return self.b.numbers(self.b.probed("Conv", *arrays, **attributes), x, f"{x.name}.projected", sources)

    def parts(self, x: ir.Value, *gates: int) -> list[ir.Value]:
        sizes = [count * self.hidden for count in gates]
        if not is_constant(x):
            return self.b.split(x, CHANNELS, sizes)
        return [self.b.cropped(x, {CHANNELS: span}) for span in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def plus(self, x: ir.Value, other: ir.Value) -> ir.Value:
        return x if _is_zero(other) else self.b.Add(x, other)

    def times(self, gate: ir.Value, state: ir.Value) -> ir.Value:
        return state if _is_zero(state) else self.b.Mul(gate, state)


def _is_zero(value: ir.Value) -> bool:
    return (array := array_of(value)) is not None and not array.any()


def _rnn(d: _Direction, _: ir.Value | None) -> Cell:
    kernel = d.kernel(_RECURRENCE)
    return lambda x, state: (d.functions[0](d.plus(x, d.project(state[0], kernel))),)


def _gru(d: _Direction, gated_bias: ir.Value | None) -> Cell:
    b, (gate, candidate) = d.b, d.functions
    kernels = [
        d.kernel(_RECURRENCE, gates) for gates in ([range(3)] if d.linear_before_reset else [range(2), range(2, 3)])
    ]

    def cell(x: ir.Value, state: State) -> State:
        (h,), (for_gates, for_new) = state, d.parts(x, 2, 1)
        from_state = d.project(h, kernels[0], gated_bias)
        from_state, *late = d.parts(from_state, 2, 1) if d.linear_before_reset else [from_state]
        update, reset = d.parts(gate(d.plus(for_gates, from_state)), 1, 1)
        recalled = d.times(reset, late[0]) if late else d.project(d.times(reset, h), kernels[1])
        new = candidate(d.plus(for_new, recalled))
        return (b.Sub(new, b.Mul(update, new)) if _is_zero(h) else b.Add(new, b.Mul(update, b.Sub(h, new))),)

    return cell


def _lstm(d: _Direction, _: ir.Value | None) -> Cell:
    b, (gate, candidate, squash), kernel = d.b, d.functions, d.kernel(_RECURRENCE)
    has_peepholes = input_at(d.node, _PEEPHOLES) is not None
    peepholes = [d.kernel(_PEEPHOLES, range(index, index + 1)) for index in range(3 * has_peepholes)]

    def cell(x: ir.Value, state: State) -> State:
        h, c = state
        for_gates, for_new = d.parts(d.plus(x, d.project(h, kernel)), 3, 1)
        gates = d.parts(for_gates if has_peepholes else gate(for_gates), 1, 1, 1)  # input, output, forget

        def gate_at(index: int, seen: ir.Value) -> ir.Value:
            if not has_peepholes:
                return gates[index]
            return gate(d.plus(gates[index], d.project(seen, peepholes[index], groups=d.hidden)))

        input_gate = gate_at(0, c)
        kept = b.scaled(input_gate, -1, 1) if attribute(d.node, "input_forget") else gate_at(2, c)
        c = d.plus(b.Mul(input_gate, candidate(for_new)), d.times(kept, c))
        return b.Mul(gate_at(1, c), squash(c)), c

    return cell


_CELLS = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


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
    """One Conv projects the input of all steps. Each step is then a Conv of the state, followed by its gates."""
    x = operand(node)
    if x.dtype not in DLA_TYPES or is_constant(x) or attribute(node, "layout"):
        return None
    (steps, sequences, _), (directions, _, hidden) = sizes_of(x), sizes_of(operand(node, _RECURRENCE))
    frame = _Frame(b, sequences, _stays_a_batch(b, node))
    _need_unrollable(b, node, frame)
    functions, count = list(_activations(b, node, directions)), len(_DEFAULTS[node.op_type])
    x, zeros = frame.sequence(x), b.numbers(np.zeros(frame.shape(hidden)), x)
    initial = [input_at(node, index) for index in STATES[: 1 + is_op(node, "LSTM")]]
    outputs: dict[tuple[int, int], ir.Value] = {}
    finals = []
    for index in range(directions):
        direction = _Direction(b, node, index, hidden, functions[index * count :][:count])
        bias, gated_bias = direction.biases()
        all_steps = direction.project(x, direction.kernel(_WEIGHTS), bias)
        inputs = list(enumerate(b.split(all_steps, frame.time, [1] * steps)))
        cell = _CELLS[node.op_type](direction, gated_bias)
        state = tuple(zeros if each is None else frame.state(each, index) for each in initial)
        for step, projected in reversed(inputs) if index or attribute(node, "direction") == "reverse" else inputs:
            state = cell(projected, state)
            outputs[step, index] = state[0]
        finals.append(state)
    results = [[outputs[key] for key in sorted(outputs)], *zip(*finals, strict=True)]
    return [
        frame.stacked(states, sizes_of(old)) if is_used(old) else None
        for old, states in zip(node.outputs, results, strict=False)
    ]
