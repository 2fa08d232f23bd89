"""Measures how much of an error a model's own rounding explains.

An exact pass reorders sums and rounds new weights, so its result is rounded differently from the original. To see how
far that can move each output, the model is run again with its inputs and weights perturbed by about one ULP.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import HALVES, Array, as_tensor, derive, digest, read
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import is_op, values, walk
from surgery.graph.snapshot import Snapshot, swap_tensors
from surgery.verify.comparison import Comparison

_FLOAT = ir.DataType.FLOAT
_ULPS = {_FLOAT: 2.0**-23, ir.DataType.FLOAT16: 2.0**-11, ir.DataType.BFLOAT16: 2.0**-8}
_LEAST_WEIGHT = 9  # elements. A smaller FP32 constant may be a position or a size, as Resize's scales are
_DRAWS = 4
_SLACK = 4  # the pass's own error is like one more draw, which is seldom this many times the largest of the others
MOST_IN_FP32 = 0.01  # a model whose own rounding error is larger is too unstable to show that a pass is exact


def in_fp32(snapshot: Snapshot) -> Snapshot:
    """Returns the model with no rounding to FP16 or BF16, so that only differences in its constants remain."""
    model = snapshot.model()
    swap_tensors(model, lambda tensor: derive(tensor, dtype=_FLOAT) if tensor.dtype in HALVES else tensor)
    return _retyped(model)


def half_constants(snapshot: Snapshot) -> set[str]:
    """Returns the digests of the model's FP16 and BF16 constants."""
    found: set[str] = set()

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype in HALVES:
            found.add(digest(tensor))
        return tensor

    swap_tensors(snapshot.model(), note)
    return found


def explain_by_rounding(
    found: Comparison, tolerance: float, most: float, snapshot: Snapshot, compare: Callable[[Snapshot], Comparison],
    rounded: Container[str] = (),
) -> None:  # fmt: skip
    """Records in `found` the error, up to `most`, that rounding explains. `compare` compares a model with `snapshot`.

    `rounded` has the digests of the half-precision constants that the pass made, which it had to round.
    """
    for seed in range(_DRAWS):
        if found.holds(tolerance) or not found.holds(most):
            return
        for key, error in compare(_perturbed(snapshot, seed, rounded)).errors.items():
            if error <= most:  # a larger error is a discontinuity, and does not measure rounding
                found.own_rounding[key] = max(found.own_rounding.get(key, 0.0), min(_SLACK * error, most))


def _perturbed(snapshot: Snapshot, seed: int, rounded: Container[str]) -> Snapshot:
    model, seeds = snapshot.model(), np.random.RandomState(seed)

    def perturb(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in _ULPS:
            return tensor
        is_new = tensor.dtype in HALVES and digest(tensor) in rounded and bool((read(tensor).astype("f") % 1).any())
        ulp = _ULPS[tensor.dtype] if is_new else _ULPS[_FLOAT] * (tensor.size >= _LEAST_WEIGHT)
        own_seed = seeds.randint(2**31)

        def moved(array: Array) -> Array:
            signs = np.random.default_rng(own_seed).integers(0, 2, array.shape, np.int8) * np.float32(2) - 1
            wide = array.astype(np.float32)
            with np.errstate(all="ignore"):
                result = wide + wide * np.float32(ulp) * signs
            return np.where(np.isfinite(result), result, wide)

        return derive(tensor, moved, dtype=_FLOAT)

    swap_tensors(model, perturb)
    names = Names.of(model.graph)
    for value in model.graph.inputs if model.opset_imports[""] >= 7 else ():  # before it, Mul does not broadcast
        if isinstance(value.type, ir.TensorType) and value.dtype in _ULPS:
            uses, gain = value.uses(), as_tensor(1 + (seed + 1) * _ULPS[_FLOAT], _FLOAT)
            result = Inserter(model.graph, names, value).add("Mul", value, gain)
            for use in uses:
                use.node.replace_input_with(use.idx, result)
    return _retyped(model)


def _retyped(model: ir.Model) -> Snapshot:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for value in values(graph):
            if value.type is not None and value.dtype in HALVES:
                value.dtype = _FLOAT
        for node in walk(graph):
            for name in ("to",) if is_op(node, "Cast") else ("dtype", "output_dtype") if node.domain == "" else ():
                if name in node.attributes and node.attributes[name].value in HALVES:
                    node.attributes.add(ir.AttrInt64(name, int(_FLOAT)))
    return Snapshot.of(model)
