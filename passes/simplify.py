"""The simplify pass."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.interface import inline_functions
from surgery.graph.nodes import remove_dead
from surgery.graph.recurrence import put_time_first
from surgery.graph.rewrite import rewrite
from surgery.passes import legalizing
from surgery.passes.base import Context
from surgery.passes.camera.folding import folded_the_preprocessing
from surgery.passes.opset import convert_opset
from surgery.passes.simplifying import folding, fusion, identities
from surgery.passes.simplifying.branches import inline_taken_branches
from surgery.passes.simplifying.duplicates import merge_duplicates
from surgery.passes.simplifying.gathering import gathered_whole_rows
from surgery.passes.simplifying.naming import name_nodes
from surgery.report import PassReport

_MOST_ROUNDS = 32


def simplify(model: ir.Model, context: Context, max_growth: int, *, keep_fused: bool = False) -> None:
    report, target = context.report, context.target
    report.changed("inlined a function", inline_functions(model))
    report.changed("removed a dead node", remove_dead(model.graph))
    convert_opset(model, max(model.opset_imports[""], target.min_opset), report)
    report.changed("named a node", name_nodes(model))

    rules = [*identities.RULES, *folding.rules(model, max_growth), *fusion.RULES, put_time_first, gathered_whole_rows]
    rules += [folded_the_preprocessing, *legalizing.rules(model, target, keep_fused=keep_fused)]
    for _ in range(_MOST_ROUNDS):
        report.left_alone.clear()
        rewrite(model, rules, report, progress=context.progress)
        merged, inlined = merge_duplicates(model), inline_taken_branches(model)
        report.changed("merged a duplicate", merged)
        report.changed("inlined a constant If", inlined)
        if not merged and not inlined:
            break
    remove_dead(model.graph)
    lowering = PassReport("")  # if it fails here, legalize tries again after the other passes, and says why
    legalizing.lower_opset(model, target, lowering)
    report.changes.update(lowering.changes)
