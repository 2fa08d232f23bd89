"""Turns the layers that showed a fault into entries of a target, by trying which of their traits the fault needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.commands.learn.bisecting import Cause
from surgery.commands.learn.induction import separating
from surgery.deploy.board.asking import Answer, Asker, Depth
from surgery.deploy.board.layers import Specimen, specimen, variations
from surgery.dla.entries import Fault, Only, Rejection, Traits, Where
from surgery.dla.support import unsupported_reason
from surgery.dla.traits import form_of, producer_of, traits_of
from surgery.errors import count, listing
from surgery.graph.nodes import PRODUCTS, is_op, label

_DEPTHS: Mapping[Fault, Depth] = {"unsupported": "checked", "uncompilable": "compiled", "wrong": "run"}
_MOST_FORMS = 2  # of one op, whose traits are varied
Layer = tuple[str, Traits]  # the op type, and the traits


@dataclass(frozen=True)
class Culprit:
    """A layer that showed a fault."""

    op: str
    traits: Traits
    evidence: str
    in_int8: bool = False


def entries_for(
    asker: Asker, fault: Fault, culprits: Sequence[Culprit], accepted: Sequence[Layer], *, strict: bool = False
) -> list[Rejection]:
    """Returns entries that cover every culprit. A `strict` build, with no GPU fallback, has shown these."""
    if not culprits:
        return []
    ops, depth = list(dict.fromkeys(each.op for each in culprits)), _DEPTHS[fault]
    tried = {at: list(_variants(asker, culprits[at])) for at in _representatives(culprits)}
    in_fp16 = {at: twin for at in tried if culprits[at].in_int8 and (twin := _twin(asker, culprits[at]))}
    specimens = [*(each for own in tried.values() for each in own), *in_fp16.values()]
    answers = asker.ask([each.piece for each in specimens], depth, f"which {listing(ops, 3)} layers show that too")
    only: dict[str, Only | None] = {}
    for at, twin in in_fp16.items():
        is_of_int8 = answers[twin.piece].verdict == "accepted" and all(
            each.in_int8 for each in culprits if each.op == twin.node.op_type
        )
        only[culprits[at].op] = "int8" if is_of_int8 and only.get(culprits[at].op, "int8") else None

    entries = []
    if strict:
        twins = {
            own[0].piece: culprits[at]
            for at, own in tried.items()
            if own and answers[own[0].piece].verdict == "accepted"
        }
        again = asker.ask(list(twins), depth, "whether they need GPU fallback", strict=True)
        for culprit in (twins[piece] for piece, answer in again.items() if answer.verdict == fault):
            evidence = f"{culprit.evidence} Alone, it builds with GPU fallback, and not without."
            where = Where.model_validate(form_of(culprit.traits))
            entries.append(
                Rejection(op=culprit.op, where=where, fault=fault, only="no-gpu-fallback", evidence=evidence)
            )
    for op in ops:
        own = {each: answers[each.piece] for at in tried if culprits[at].op == op for each in tried[at]}
        good = [traits for kind, traits in accepted if kind == op]
        seeds = [each for each in culprits if each.op == op]
        for entry in _induced(seeds, own, good, fault, entries):
            entries.append(entry.model_copy(update={"only": only.get(op)}))
    return entries


def _representatives(culprits: Sequence[Culprit]) -> list[int]:
    forms: dict[str, dict[str, int]] = {}
    for index, each in enumerate(culprits):
        forms.setdefault(each.op, {}).setdefault(repr(form_of(each.traits)), index)
    return [index for own in forms.values() for index in list(own.values())[:_MOST_FORMS]]


def _twin(asker: Asker, culprit: Culprit) -> Specimen | None:
    """Returns the same layer by itself, in FP16."""
    return next(_variants(asker, replace(culprit, in_int8=False)), None)


def _variants(asker: Asker, culprit: Culprit) -> Iterator[Specimen]:
    """Yields the same layer by itself, and then the variations of it that the target's limits allow."""
    dla, seen = asker.target.dla, set()
    assert dla is not None
    for traits in variations(culprit.op, culprit.traits):
        if (made := specimen(culprit.op, traits, asker.target)) is None or repr(made.traits) in seen:
            continue
        seen.add(repr(made.traits))
        if unsupported_reason(made.node, dla, made.piece.host.model.opset_imports) is None:
            yield (specimen(culprit.op, traits, asker.target, in_int8=True) if culprit.in_int8 else None) or made


def _induced(
    seeds: Sequence[Culprit],
    tried: Mapping[Specimen, Answer],
    good: Sequence[Traits],
    fault: Fault,
    entries: Sequence[Rejection],
) -> Iterator[Rejection]:
    """`entries` may grow between the results, and a seed that they cover gets no entry of its own."""
    failed = [each.traits for each, answer in tried.items() if answer.verdict == fault]
    passed = [each.traits for each, answer in tried.items() if answer.verdict == "accepted"]
    rejected = [*failed, *(each.traits for each in seeds)]
    tests = f" Of {count(len(tried), 'such layer')} tried alone, {len(failed)} did the same, and {len(passed)} did not."
    further = (
        Culprit(seeds[0].op, each.traits, answer.evidence) for each, answer in tried.items() if answer.verdict == fault
    )
    for seed in (*seeds, *further):
        if not any(each.op == seed.op and each.where.holds(seed.traits) for each in entries):
            where = separating(seed.traits, rejected, [*passed, *good])
            if seed in seeds or not where.name:  # a specimen's name means nothing in another model
                evidence = f"{seed.evidence.rstrip('.')}.{tests * bool(tried)}"
                yield Rejection(op=seed.op, where=where, fault=fault, evidence=evidence)


def entry_for_several(cause: Cause, fault: Fault, evidence: str) -> Rejection:
    """For a fault that needs several layers together, returns an entry that parts them at a light one."""
    first, last = cause.nodes[0], cause.nodes[-1]
    feeders: Iterable[ir.Node | None] = map(producer_of, last.inputs if is_op(last, *PRODUCTS) else ())
    node = next((each for each in feeders if each in cause.nodes and each and not is_op(each, *PRODUCTS)), last)
    if not cause.is_a_pair:
        where = {"name": label(node)}
    else:
        where = {"after": first.op_type} if node is last else {"before": last.op_type}
    span = f"The shortest run that shows it has {len(cause.nodes)} layers, from {label(first)} to {label(last)}."
    conditions = Where.model_validate(form_of(traits_of(node)) | where)
    return Rejection(op=node.op_type, where=conditions, fault=fault, evidence=f"{evidence.rstrip('.')}. {span}")
