"""Turns the layers that showed a fault into entries of a target, by trying which of their traits the fault needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import onnx_ir as ir

from surgery.commands.learn.bisecting import Cause
from surgery.commands.learn.induction import separating
from surgery.deploy.board.asking import Answer, Asker, Depth
from surgery.deploy.board.layers import Specimen, specimen, variations
from surgery.dla.entries import Fault, Rejection, Traits, Where
from surgery.dla.support import unsupported_reason
from surgery.dla.traits import form_of, producer_of, traits_of
from surgery.errors import listing
from surgery.graph.nodes import PRODUCTS, is_op, label

_DEPTHS: Mapping[Fault, Depth] = {"unsupported": "checked", "uncompilable": "compiled", "wrong": "run"}
_MOST_FORMS = 2  # of one op, whose traits are varied
_SPARE_BUILDS = 3
Layer = tuple[str, Traits]  # the op type, and the traits


@dataclass(frozen=True, eq=False)
class Culprit:
    """A layer that showed a fault."""

    op: str
    traits: Traits
    evidence: str
    in_int8: bool = False


def entries_for(
    asker: Asker, fault: Fault, culprits: Sequence[Culprit], accepted: Sequence[Layer], *, strict: bool = False
) -> list[Rejection]:
    """Returns entries that cover every culprit. With `strict`, a build with no GPU fallback has shown these."""
    if not culprits:
        return []
    ops = list(dict.fromkeys(each.op for each in culprits))
    tried = {each: list(_variants(asker, each)) for each in _representatives(culprits)}
    in_fp16 = {each: next(_variants(asker, replace(each, in_int8=False)), None) for each in tried if each.in_int8}
    # The most telling ones come first, as a board on which each failure ends the build gets to only a few.
    specimens = filter(None, chain(in_fp16.values(), *zip_longest(*tried.values())))
    purpose = f"which {listing(ops, 3)} layers show that too"
    answers = asker.ask([each.piece for each in specimens], _DEPTHS[fault], purpose, spare_builds=_SPARE_BUILDS)

    def is_accepted(layer: Specimen | None) -> bool:
        return layer is not None and answers[layer.piece].verdict == "accepted"

    twins = {culprit: own[0] for culprit, own in tried.items() if strict and own and is_accepted(own[0])}
    entries = list(_needing_fallback(asker, fault, twins))
    for op in ops:
        seeds = [each for each in culprits if each.op == op]
        own = {each: answers[each.piece] for seed in seeds for each in tried.get(seed, ())}
        is_of_int8 = all(each.in_int8 and (each not in tried or is_accepted(in_fp16[each])) for each in seeds)
        for entry in _induced(seeds, own, [traits for kind, traits in accepted if kind == op], fault, entries):
            entries.append(entry.model_copy(update={"only": "int8" if is_of_int8 else None}))
    return entries


def _representatives(culprits: Sequence[Culprit]) -> list[Culprit]:
    forms: dict[str, dict[str, Culprit]] = {}
    for each in culprits:
        forms.setdefault(each.op, {}).setdefault(repr(form_of(each.traits)), each)
    return [each for own in forms.values() for each in list(own.values())[:_MOST_FORMS]]


def _variants(asker: Asker, culprit: Culprit) -> Iterator[Specimen]:
    """Yields the same layer by itself, and then its variations, as far as the target's limits allow them."""
    dla, seen = asker.target.dla, set()
    assert dla is not None
    for traits in variations(culprit.op, culprit.traits):
        if (made := specimen(culprit.op, traits, asker.target)) is None or repr(made.traits) in seen:
            continue
        seen.add(repr(made.traits))
        if unsupported_reason(made.node, dla, made.piece.host.model.opset_imports) is None:
            yield (specimen(culprit.op, traits, asker.target, in_int8=True) if culprit.in_int8 else None) or made


def _needing_fallback(asker: Asker, fault: Fault, twins: Mapping[Culprit, Specimen]) -> Iterator[Rejection]:
    """Each of the `twins` is a culprit by itself, which has built with GPU fallback."""
    pieces = [each.piece for each in twins.values()]
    answers = asker.ask(pieces, _DEPTHS[fault], "whether they need GPU fallback", strict=True)
    for culprit, twin in twins.items():
        if answers[twin.piece].verdict in ("unsupported", "uncompilable"):
            evidence = f"{culprit.evidence.rstrip('.')}. Alone, it builds with GPU fallback, and not without."
            where = Where.model_validate(form_of(culprit.traits))
            yield Rejection(op=culprit.op, where=where, fault=fault, only="no-gpu-fallback", evidence=evidence)


def _induced(
    seeds: Sequence[Culprit], tried: Mapping[Specimen, Answer], good: Sequence[Traits], fault: Fault,
    entries: Sequence[Rejection],
) -> Iterator[Rejection]:  # fmt: skip
    """`entries` may grow between the results, and a layer that they cover gets no entry of its own."""
    op, verdicts = seeds[0].op, Counter(answer.verdict for answer in tried.values())
    failed = [Culprit(op, each.traits, answer.evidence) for each, answer in tried.items() if answer.verdict == fault]
    passed = [each.traits for each, answer in tried.items() if answer.verdict == "accepted"]
    tests = f" Tried alone, {len(failed)} such layers did the same, and {len(passed)} did not." * bool(tried)
    for seed in (*seeds, *failed):
        if not any(each.op == op and each.where.holds(seed.traits) for each in entries):
            where = separating(seed.traits, [each.traits for each in (*seeds, *failed)], [*passed, *good])
            if verdicts["unknown"] or not (tried or fault == "wrong"):  # a trait that was not varied may matter
                where = Where.model_validate({**form_of(seed.traits), **where.conditions})
            if seed in seeds or not where.name:  # a specimen's name means nothing in another model
                yield Rejection(op=op, where=where, fault=fault, evidence=f"{seed.evidence.rstrip('.')}.{tests}")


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
