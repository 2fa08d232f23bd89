"""Finds what TensorRT would misread or reject in a model as it is, and whether `convert` would fix that."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.buildable import Problem, find_problems
from surgery.dla.target import Target
from surgery.errors import SurgeryError
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import remove_dead
from surgery.passes.base import Context
from surgery.passes.catalog import Legalize, LowerForDla, Simplify
from surgery.report import PassReport

_CONVERT = "'surgery convert' rewrites it."


def inline_and_find_problems(model: ir.Model, target: Target, *, fixes: bool) -> dict[ir.Node, Problem]:
    """Inlines the model's functions, and removes its dead nodes. With `fixes`, the passes are tried on a copy."""
    before = find_problems(model, target) if model.functions else {}
    calls = {node: problem for node, problem in before.items() if node.op_identifier() in model.functions}
    inline_functions(model)
    remove_dead(model.graph)
    problems = find_problems(model, target)
    if problems and fixes:
        with contextlib.suppress(SurgeryError):  # each problem then keeps its own fix
            left = _left_by_the_passes(model.clone(), target)
            fixed = {node: problem for node, problem in problems.items() if (node.op_type, problem.cause) not in left}
            problems |= {node: replace(problem, fix=_CONVERT) for node, problem in fixed.items()}
    return calls | problems


def _left_by_the_passes(trial: ir.Model, target: Target) -> set[tuple[str, str]]:
    context = Context(target, PassReport(""))
    for step in (Simplify(), LowerForDla(), Legalize()):
        if step.unmet_precondition(trial, context) is None and find_problems(trial, target):
            step.run(trial, context)
    return {(node.op_type, problem.cause) for node, problem in find_problems(trial, target).items()}
