"""The load-weights pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx_ir as ir

from surgery.errors import SurgeryError, listing, nearest
from surgery.graph.lineage import lineage_or_own
from surgery.graph.weights import weights
from surgery.passes.base import Context
from surgery.passes.weight_passes import transforming
from surgery.storage.checkpoint import open_checkpoint
from surgery.weights.accounts import Problems
from surgery.weights.aliases import parted
from surgery.weights.checkpoints import Checkpoints
from surgery.weights.freezing import Freezer
from surgery.weights.loading import Load
from surgery.weights.naming import Rules

if TYPE_CHECKING:
    from surgery.passes.weight_passes import LoadWeights

FROM_THE_SOURCE = "Load the checkpoint into its source, the exported model, and run its pipeline again."


def transformed(model: str, passes: Iterable[str]) -> str:
    return (
        f"dla-surgery has transformed {model} ({listing(dict.fromkeys(passes), 6)}). "
        "Its weights may be folded, moved or converted, so a checkpoint's raw tensors would corrupt it."
    )


def load_weights(model: ir.Model, context: Context, options: LoadWeights) -> None:
    if done := transforming(context.history):
        raise SurgeryError(f"{transformed('this model', done)} {FROM_THE_SOURCE}")
    rules, problems = Rules(options.strip_prefix, options.map, options.regex), Problems()
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(open_checkpoint(options.checkpoint, options.key))
        base = (
            None
            if options.base is None
            else stack.enter_context(open_checkpoint(options.base, options.key, lenient=True))
        )
        new, base = given.renamed(rules.apply), base and base.renamed(rules.apply)
        problems.notes += given.notes
        problems.notes += [
            f"The rule for '{rule}' matches no tensor of the checkpoint. {nearest(rule, given.tensors)}"
            for rule in rules.unused()
        ]
        with parted(model):
            _refuse_lost_aliases(model)
            checkpoints = Checkpoints(new, base, options.ignore, problems)
            load = Load(model, checkpoints, problems, context.freezer or Freezer(), context.report)
            verbatim = {name for name, tensor in new.tensors.items() if given.tensors.get(name) is tensor}
            load.run(load.by_name(verbatim) if base is None else load.by_proof(options.epsilon, context.progress))


def _refuse_lost_aliases(model: ir.Model) -> None:
    lineages = map(lineage_or_own, weights(model.graph))
    if merged := [name for lineage in lineages if not lineage.frozen for name in lineage.aliases]:
        raise SurgeryError(
            f"dedupe-initializers merged {listing(map(repr, merged))} away, and the graph has changed since, so "
            "they cannot be parted again. Load the checkpoint into the exported model."
        )
