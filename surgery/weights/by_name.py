"""With no base checkpoint, tensors are loaded by name, as they are. Finds the weights for which that is unsafe."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, dims, read
from surgery.graph.nodes import PRODUCTS, input_at, is_op
from surgery.graph.provenance import provenance_or_own
from surgery.graph.shapes import static_shape
from surgery.graph.weights import is_made_up, stored
from surgery.storage.checkpoint import Checkpoint
from surgery.weights.heuristics import filters_of, has_fold_traces, is_right_operand
from surgery.weights.recipes import Arranged, Norm
from surgery.weights.search import norms_in

_FOLDED = "The exporter folded a BatchNorm into these weights"
_PERHAPS_FOLDED = "The checkpoint has a BatchNorm that the model lacks, which may be folded into these weights"
_COMPUTED = "The exporter computed these weights, so the checkpoint's tensors may not fit them as they are"
_TRANSPOSED = "These weights are stored transposed, or are square and may be transposed"
_SIGMAS = 4  # standard deviations above the correlation that chance would give


def raw_recipe(weight: ir.Value, name: str, checkpoint: Checkpoint) -> Arranged:
    """Returns a recipe that takes the tensor as it is, or in the axis order that an earlier checkpoint proved."""
    form, rank = provenance_or_own(weight).form, len(checkpoint.shape(name))
    proved = isinstance(form, tuple) and sorted(form) == list(range(rank))
    return Arranged(name, form if proved and isinstance(form, tuple) else tuple(range(rank)))


def unsafe_to_load(
    named: Mapping[ir.Value, str], checkpoint: Checkpoint, verbatim: Collection[str], *, from_pytorch: bool
) -> Iterator[tuple[ir.Value, str]]:
    """Yields each weight that must not be loaded by name, and why. `verbatim` holds the names that no rule changed."""
    absent = _absent_norms(checkpoint, set(named.values()))
    for weight, name in named.items():
        provenance, recipe = provenance_or_own(weight), raw_recipe(weight, name, checkpoint)
        layers = [node for node, index in weight.uses() if index and is_op(node, *PRODUCTS)]  # as kernel or bias
        exported = provenance.exported_as or ""
        if provenance.form == recipe.order:
            continue
        as_stored = name in verbatim and is_made_up(name)  # someone took this checkpoint from an export
        fold_traces = (has_fold_traces(each) and not _is_prefolded(each, named) for each in layers)
        if provenance.form == "folded" or any(fold_traces):
            yield weight, _FOLDED
        elif any(checkpoint.shape(norm.variance) == _channels(layer) for layer in layers for norm in absent):
            yield weight, _PERHAPS_FOLDED
        elif provenance.form is not None or (from_pytorch and is_made_up(exported) and not as_stored):
            yield weight, _COMPUTED
        elif not as_stored and _may_be_transposed(weight, exported, checkpoint.read(name), from_pytorch=from_pytorch):
            yield weight, _TRANSPOSED


def _is_prefolded(layer: ir.Node, named: Mapping[ir.Value, str]) -> bool:
    """Returns whether the checkpoint is itself folded: it has the bias that only the dynamo exporter creates."""
    bias = input_at(layer, 2)
    return bias is not None and named.get(bias, "").endswith("weight_bias")


def _channels(layer: ir.Node) -> tuple[int] | None:
    shape = static_shape(layer.inputs[1])
    return (filters_of(layer, shape).count,) if shape and len(shape) > 1 else None


def _absent_norms(checkpoint: Checkpoint, used: Collection[str]) -> list[Norm]:
    """Returns the BatchNorms, ignored or not, that the model lacks. One whose whole block is missing is not counted."""
    found = []
    for norm in norms_in(checkpoint):
        block = norm.module.rpartition(".")[0] + "."
        inside = [name for name in checkpoint.tensors if name.startswith(block)]
        kernels = (checkpoint.shape(name) for name in inside if len(checkpoint.shape(name)) > 1)
        left_out = not any(name in used for name in inside) and any(
            shape[:1] == checkpoint.shape(norm.variance) for shape in kernels
        )
        found += [] if norm.variance in used or left_out else [norm]
    return found


def _may_be_transposed(weight: ir.Value, exported: str, new: Array, *, from_pytorch: bool) -> bool:
    shape = dims(stored(weight))
    if len(shape) != 2 or min(shape) == 1 or new.shape != shape[::-1]:
        return False
    if shape[0] != shape[1]:
        return True
    # PyTorch's exporters rename what they transpose, so someone has given such a weight its name back.
    if is_right_operand(weight) and (is_made_up(exported) or (from_pytorch and "weight" in exported)):
        return True
    old, new = read(stored(weight)).astype(np.float32), new.astype(np.float32)
    with np.errstate(all="ignore"):  # a fine-tuned weight still correlates with its old values
        lead = (np.vdot(old, new.T) - np.vdot(old, new)) / (np.linalg.norm(old) * np.linalg.norm(new))
    return bool(lead > min(_SIGMAS * np.sqrt(2 / old.size), 0.9))
