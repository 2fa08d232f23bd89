"""With no base checkpoint, a weight can only be loaded raw. These are the signs that the stored one is not raw."""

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
from surgery.weights.clues import filters_of, is_multiplied_from_the_right, shows_a_fold
from surgery.weights.recipes import Arranged, Norm
from surgery.weights.search import norms_in

_FOLDED = "The exporter folded a BatchNorm into these"
_PERHAPS_FOLDED = "The checkpoint has a BatchNorm that the model lacks, which may be folded into these"
_COMPUTED = "The exporter computed these, so a raw tensor may not be their stored form"
_TRANSPOSED = "These are stored transposed, or square and perhaps so"
_SIGMAS = 4  # of a correlation that chance would give


def raw_recipe(weight: ir.Value, name: str, checkpoint: Checkpoint) -> Arranged:
    """As it is, unless an earlier checkpoint has proved another order of its axes."""
    form, rank = provenance_or_own(weight).form, len(checkpoint.shape(name))
    proved = isinstance(form, tuple) and sorted(form) == list(range(rank))
    return Arranged(name, form if proved and isinstance(form, tuple) else tuple(range(rank)))


def doubts(
    named: Mapping[ir.Value, str], checkpoint: Checkpoint, verbatim: Collection[str], *, from_pytorch: bool
) -> Iterator[tuple[ir.Value, str]]:
    """Each weight that must not be loaded by name, with a heading. No rule made the `verbatim` names."""
    absent = _absent_norms(checkpoint, set(named.values()))
    for weight, name in named.items():
        provenance, recipe = provenance_or_own(weight), raw_recipe(weight, name, checkpoint)
        layers = [node for node, index in weight.uses() if index and is_op(node, *PRODUCTS)]  # of a kernel or a bias
        exported = provenance.exported_as or ""
        if provenance.form == recipe.order:
            continue
        as_stored = name in verbatim and is_made_up(name)  # someone took this checkpoint from an export
        if provenance.form == "folded" or any(shows_a_fold(each) and not _is_stored(each, named) for each in layers):
            yield weight, _FOLDED
        elif any(checkpoint.shape(norm.variance) == _channels(layer) for layer in layers for norm in absent):
            yield weight, _PERHAPS_FOLDED
        elif provenance.form is not None or (from_pytorch and is_made_up(exported) and not as_stored):
            yield weight, _COMPUTED
        elif not as_stored and _may_be_transposed(weight, exported, checkpoint.read(name), from_pytorch=from_pytorch):
            yield weight, _TRANSPOSED


def _is_stored(layer: ir.Node, named: Mapping[ir.Value, str]) -> bool:
    """Whether the checkpoint has the bias that only the dynamo exporter makes, so that it is folded itself."""
    bias = input_at(layer, 2)
    return bias is not None and named.get(bias, "").endswith("weight_bias")


def _channels(layer: ir.Node) -> tuple[int] | None:
    shape = static_shape(layer.inputs[1])
    return (filters_of(layer, shape).count,) if shape and len(shape) > 1 else None


def _absent_norms(checkpoint: Checkpoint, used: Collection[str]) -> list[Norm]:
    """Ignored or not. One that is left out with the whole of its block, kernel and all, is folded into nothing."""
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
    if is_multiplied_from_the_right(weight) and (is_made_up(exported) or (from_pytorch and "weight" in exported)):
        return True
    old, new = read(stored(weight)).astype(np.float32), new.astype(np.float32)
    with np.errstate(all="ignore"):  # fine-tuning leaves a weight much like what it was
        lead = (np.vdot(old, new.T) - np.vdot(old, new)) / (np.linalg.norm(old) * np.linalg.norm(new))
    return bool(lead > min(_SIGMAS * np.sqrt(2 / old.size), 0.9))
