"""Fits the weights and biases of a scheme's layers in running order, each on what the INT8 layers before it give it.

The float model and the INT8 one run side by side, one node at a time on all the samples. Only the tensors that are
still needed are kept, and large ones are kept on disk.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, is_constant, live_inputs
from surgery.graph.cutting import tensors_by_name
from surgery.graph.nodes import attribute, input_at, is_op, is_pure, label, operand
from surgery.graph.scratch import DiskList
from surgery.graph.shapes import static_shape
from surgery.graph.windows import windows_of
from surgery.quant.measuring import Feeds, fits_inputs, pinned
from surgery.quant.rounding import Rows, fit_layer
from surgery.quant.scheme import Scheme
from surgery.quant.weights import NEAREST, Fitted, channel_axis, is_on_its_grid, quantized, weights_of
from surgery.runtime.evaluate import open_node
from surgery.runtime.session import AT_ONCE, RunError

_SCRATCH = 2**30  # bytes, for the tensors of all samples. A large model is fitted on fewer
_BYTES = 5  # for each element: the float, and its INT8 level
_IN_MEMORY = 2**17  # bytes of one sample's tensor, above which it goes to disk
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64
_CHECKING = 4  # every so-manieth sample checks the fit, and has no part in it
_PATCH_ELEMENTS, _MOST_ROWS = 2**23, 2**14
_Stack = list[Array] | DiskList[Array]  # one tensor on every sample


@dataclass(frozen=True)
class Reconstruction:
    model: ir.Model
    samples: Callable[[int], Iterable[Feeds]]  # gives at most so many
    rounds: bool  # the weights may leave their nearest levels
    shifts: bool  # the biases are corrected
    keeps_grids: bool  # weights that were trained on their grid stay as they are

    def fit(self, scheme: Scheme, progress: Callable[[int, int], None]) -> dict[str, Fitted]:
        """Returns the fitted layers by name. One that follows a plugin op or a subgraph is left out."""
        weighted = (node for node in scheme.nodes if channel_axis(node) is not None)
        wanted = {label(node) for node in weighted if not (self.keeps_grids and is_on_its_grid(node))}
        if not wanted or not (self.rounds or self.shifts):
            return {}
        model = pinned(self.model, self.samples(1))[0]
        nodes = _needed_for([node for node in model.graph if label(node) in wanted], model.graph)
        number = min(max(_SCRATCH // (_BYTES * _most_live_elements(nodes)), _FEWEST_SAMPLES), _MOST_SAMPLES)
        samples = (feeds for feeds in self.samples(number) if fits_inputs(model, feeds))
        with ThreadPoolExecutor(AT_ONCE) as pool, contextlib.closing(_SideBySide(model, nodes, scheme, pool)) as run:
            run.feed(samples)
            fitted = {}
            for done, node in enumerate(nodes if run.samples > 1 else ()):
                progress(done, len(nodes))
                with contextlib.suppress(RunError):  # a plugin op, or one that ONNX Runtime lacks for this type
                    if found := run.step(node, self._fitted if label(node) in wanted else None):
                        fitted[label(node)] = found
                run.release_inputs_of(node)
        return fitted

    def _fitted(self, node: ir.Node, inputs: Iterable[Array], results: _Stack) -> Fitted | None:
        bias, (levels, scales) = input_at(node, 2), quantized(node)
        is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        old = np.zeros((), np.float32) if bias is None else array_of(bias)
        if is_op(node, "ConvTranspose") or not is_plain or old is None or old.size not in (1, scales.size):
            return None
        groups, transposed = attribute(node, "group", 1), channel_axis(node) == 1
        weights = (weights_of(node).T if transposed else weights_of(node)).reshape(groups, scales.size // groups, -1)
        old = np.broadcast_to(old.ravel(), scales.size).astype(np.float32)
        rows = min(_PATCH_ELEMENTS // (groups * max(weights.shape[1:])), _MOST_ROWS)
        random, halves = np.random.default_rng(0), (list[tuple[Array, Array]](), list[tuple[Array, Array]]())
        for index, (x, y) in enumerate(zip(inputs, results, strict=True)):
            patches, answers = _examples(node, x, y, -(-rows // len(results)), random)
            pair = (each.reshape(len(each), groups, -1).swapaxes(0, 1) for each in (patches, answers - old))
            halves[index % _CHECKING == 1].append((next(pair), next(pair)))
        fitting, checking = (Rows(*(np.concatenate(side, 1) for side in zip(*half, strict=True))) for half in halves)
        del halves
        if not all(np.isfinite(each).all() for rows in (fitting, checking) for each in (rows.inputs, rows.results)):
            return None
        shifts = self.shifts and not is_op(node, "MatMul")
        found, shift = fit_layer(
            weights, scales.reshape(groups, -1, 1), fitting, checking, rounds=self.rounds, shifts=shifts
        )
        found = found[0].T if transposed else found.reshape(levels.shape)
        new_levels = None if np.array_equal(found, levels) else found.astype(np.int8)
        return Fitted(new_levels, scales, old + shift.ravel() if shift.any() else None)


def _examples(node: ir.Node, x: Array, y: Array, most: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Returns the layer's input patches and its results at a few random positions, one row for each."""
    if not is_op(node, "Conv"):
        chosen = random.permutation(y.size // y.shape[-1])[:most]
        return x.reshape(-1, x.shape[-1])[chosen], y.reshape(-1, y.shape[-1])[chosen]
    grid, windows = (len(y), *y.shape[2:]), windows_of(node)
    items, *places = np.unravel_index(np.sort(random.permutation(math.prod(grid))[:most]), grid)
    taps = np.indices([window.kernel for window in windows]).reshape(len(windows), 1, -1)
    sources = [
        w.stride * place[:, None] - w.before + w.dilation * tap
        for w, place, tap in zip(windows, places, taps, strict=True)
    ]
    inside = np.all([(each >= 0) & (each < size) for each, size in zip(sources, x.shape[2:], strict=True)], axis=0)
    flat = np.ravel_multi_index(sources, x.shape[2:], mode="clip")
    patches = x.reshape(*x.shape[:2], -1)[items[:, np.newaxis], :, flat] * inside[..., np.newaxis]
    return patches.swapaxes(1, 2).reshape(len(items), -1), y.reshape(*y.shape[:2], -1)[
        items, :, np.ravel_multi_index(places, grid[1:])
    ]


class _SideBySide:
    """The float and the INT8 model's tensors on every sample. A tensor that is rounded is held as its levels."""

    def __init__(self, model: ir.Model, nodes: Sequence[ir.Node], scheme: Scheme, pool: ThreadPoolExecutor) -> None:
        self.samples, self._model, self._pool = 0, model, pool
        tensors = tensors_by_name(model.graph)
        self._scales = {tensors[value.name or ""]: np.float32(scale) for value, scale in scheme.scales.items()}
        self._written = {value.name for layer in scheme.layers for value in layer.writes}
        self._read = {(value.name, layer.name) for layer in scheme.layers for value in layer.reads}
        self._weighted = {layer.name for layer in scheme.layers if channel_axis(layer.nodes[0]) is not None}
        self._uses = Counter(value for node in nodes for value in set(live_inputs(node)))
        self._floats, self._int8 = dict[ir.Value, _Stack](), dict[ir.Value, _Stack]()

    def close(self) -> None:
        self._release([*self._floats, *self._int8])

    def feed(self, samples: Iterable[Feeds]) -> None:
        for feeds in samples:
            self.samples += 1
            _append(self._floats, {value: feeds[value.name or ""] for value in self._model.graph.inputs})
        self._int8 |= self._floats

    def step(
        self, node: ir.Node, fit: Callable[[ir.Node, Iterable[Array], _Stack], Fitted | None] | None
    ) -> Fitted | None:
        """Runs a node in both models, and lets `fit` choose its INT8 weights in between."""
        fitted = None
        if is_pure(node, self._model.opset_imports) and all(value in self._int8 for value in live_inputs(node)):
            self._run(self._floats, node, {}, lambda value, index: self._floats[value][index], lambda _, array: array)
            if fit is not None:
                seen = (self._as_read(node, operand(node), index) for index in range(self.samples))
                fitted = fit(node, seen, self._floats[node.outputs[0]])
            constants = (fitted or NEAREST).constants(node) if label(node) in self._weighted else {}
            self._run(self._int8, node, constants, functools.partial(self._as_read, node), self._as_held)
        return fitted

    def release_inputs_of(self, node: ir.Node) -> None:
        self._uses.subtract(set(live_inputs(node)))
        self._release(value for value in (*live_inputs(node), *node.outputs) if self._uses[value] <= 0)

    def _release(self, values: Iterable[ir.Value]) -> None:
        for value, stacks in itertools.product(values, (self._floats, self._int8)):
            if isinstance(stack := stacks.pop(value, None), DiskList):
                stack.close()

    def _run(
        self, into: dict[ir.Value, _Stack], node: ir.Node, constants: Mapping[int, ir.TensorProtocol],
        read: Callable[[ir.Value, int], Array], hold: Callable[[ir.Value, Array], Array],
    ) -> None:  # fmt: skip
        inputs = live_inputs(node)

        def one(index: int) -> dict[ir.Value, Array]:
            results = run({value: read(value, index) for value in inputs})
            return {value: hold(value, array) for value, array in results.items()}

        try:
            with open_node(node, self._model.opset_imports, constants) as run:
                for start in range(0, self.samples, 2 * AT_ONCE):
                    for results in self._pool.map(one, range(self.samples)[start : start + 2 * AT_ONCE]):
                        _append(into, results)
        except RunError:
            self._release(node.outputs)
            raise

    def _as_held(self, value: ir.Value, array: Array) -> Array:
        return self._levels(value, array) if value.name in self._written else array

    def _as_read(self, node: ir.Node, value: ir.Value, index: int) -> Array:
        array = self._int8[value][index]
        if value.name not in self._written:
            if (value.name, label(node)) not in self._read:
                return array
            array = self._levels(value, array)
        return np.asarray(array * self._scales[value], np.float32)

    def _levels(self, value: ir.Value, array: Array) -> Array:
        with np.errstate(all="ignore"):
            levels = np.asarray(np.divide(array, self._scales[value], dtype=np.float32))
            np.rint(levels, out=levels).clip(-128, 127, out=levels)
            return levels.astype(np.int8)


def _append(stacks: dict[ir.Value, _Stack], arrays: Mapping[ir.Value, Array]) -> None:
    for value, array in arrays.items():
        if value not in stacks:
            stacks[value] = DiskList() if getattr(array, "nbytes", 0) > _IN_MEMORY else []
        stacks[value].append(array)


def _needed_for(layers: Iterable[ir.Node], graph: ir.Graph) -> list[ir.Node]:
    needed = set(layers)
    for node in reversed(graph):
        if node in needed:
            needed.update(filter(None, (value.producer() for value in live_inputs(node))))
    return [node for node in graph if node in needed and not is_constant(node.outputs[0])]


def _most_live_elements(nodes: Sequence[ir.Node]) -> int:
    def sizes(values: Iterable[ir.Value]) -> Iterator[int]:
        return (math.prod(static_shape(value) or ()) for value in values)

    live, total, most = set[ir.Value](), 0, 1
    for node in reversed(nodes):
        total += sum(sizes(new := {*live_inputs(node), *node.outputs} - live))
        most, total = max(most, total), total - sum(sizes(node.outputs))
        live.update(new)
    return most
