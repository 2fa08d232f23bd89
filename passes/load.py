"""The load-weights pass."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from surgery.errors import SurgeryError, listing, nearest
from surgery.graph.provenance import provenance_or_own
from surgery.graph.weights import weights
from surgery.passes.base import Context
from surgery.storage.checkpoint import open_checkpoint
from surgery.weights.aliases import unmerged
from surgery.weights.checkpoints import Checkpoints
from surgery.weights.freezing import Freezer
from surgery.weights.loading import Load
from surgery.weights.naming import Rules
from surgery.weights.problems import Problems


def load_weights(
    model: ir.Model,
    context: Context,
    rules: Rules,
    checkpoint: str,
    base_checkpoint: str | None,
    key: str | None,
    ignore: Sequence[str],
    epsilon: Sequence[float],
) -> None:
    problems = Problems()
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(open_checkpoint(checkpoint, key))
        base = None
        if base_checkpoint is not None:
            base = stack.enter_context(open_checkpoint(base_checkpoint, key, lenient=True))
        new, base = given.renamed(rules.apply), base and base.renamed(rules.apply)
        problems.notes += given.notes
        problems.notes += [
            f"The rule for '{rule}' matches no tensor of the checkpoint. {nearest(rule, given.tensors)}"
            for rule in rules.unused()
        ]
        with unmerged(model):
            _reject_lost_aliases(model)
            checkpoints = Checkpoints(new, base, ignore, problems)
            load = Load(model, checkpoints, problems, context.freezer or Freezer(), context.report)
            verbatim = {name for name, tensor in new.tensors.items() if given.tensors.get(name) is tensor}
            load.run(load.by_name(verbatim) if base is None else load.by_value(epsilon, context.progress))


def _reject_lost_aliases(model: ir.Model) -> None:
    provenances = map(provenance_or_own, weights(model.graph))
    if merged := [name for provenance in provenances if not provenance.frozen for name in provenance.aliases]:
        raise SurgeryError(
            f"dedupe-initializers merged {listing(map(repr, merged))} away, and the graph has changed since, so "
            "they cannot be separated again. Load the checkpoint into the exported model."
        )
