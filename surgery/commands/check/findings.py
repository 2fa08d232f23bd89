"""The records of what `check` finds: each node's predicted device, and the pass that would move it to the DLA."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from surgery.commands.milliseconds import why_the_dla_is_a_poor_choice
from surgery.dla.buildable import Problem
from surgery.dla.comparison import Latency
from surgery.dla.placement import Place, Placement
from surgery.dla.target import Target
from surgery.errors import listing
from surgery.reasons import Reason
from surgery.report import Decline

NO_EVIDENCE = "not a DLA limit"  # shown as the evidence for a reason that is a decision


@dataclass(frozen=True)
class Finding:
    place: Place
    help: str | None = None  # the pass, or the flag, that would move it to the DLA
    declined: Decline | None = None  # why no pass does
    past_the_limit: bool = False  # its DLA subgraph exceeds the limit on loadables, so it is likely to fall back
    addressed_as: str = ""  # its name after simplify, which is unique and usable in trtexec's flags
    problem: Problem | None = None  # why TensorRT would misread or reject it, on any device

    @property
    def why(self) -> Reason | None:
        return self.place.caveat or self.place.reason

    @property
    def why_not_rewritten(self) -> Reason | None:
        """Why the passes left the node alone, unless that only repeats why the DLA does not support it."""
        if self.declined is None or (self.why is not None and self.why.code is self.declined.reason.code):
            return None
        return self.declined.reason

    def summary(self) -> dict[str, Any]:
        place, why, problem = self.place, self.why, self.problem
        details = {
            "caveat" if place.caveat else "reason": why and why.text,
            "evidence": why and why.evidence,
            "limit": why and why.limit,
            "pinned": place.pinned,
            "help": self.help,
            "declined": self.declined and str(self.declined),
            "folded": place.folded,
            "past_the_limit": self.past_the_limit,
            "problem": problem and {"kind": problem.kind, "cause": problem.cause, "cure": problem.fix},
        }
        return {"name": place.name, "op": place.op, "device": place.device, "reason": ""} | {
            key: value for key, value in details.items() if value
        }


def count_ops(group: Iterable[Finding], most: int) -> str:
    """Returns the most common op types with their counts, such as "2 Erf, 1 Div"."""
    return listing((f"{times} {op}" for op, times in Counter(each.place.op for each in group).most_common()), most)


@dataclass(frozen=True)
class Findings:
    target: Target
    placement: Placement
    nodes: list[Finding]
    converted: Placement | None  # after the default passes, if no node then has to stay FP32
    notices: list[str] = field(default_factory=list)
    buildable: bool = True  # no node is known to be misread or rejected by the target's TensorRT
    latency: Latency | None = None  # after the default passes if it has a `raw` estimate, or else as the model is
    is_converted: bool = False  # a manifest says how the model is built

    def causes(self) -> list[list[Finding]]:
        """Returns the nodes that fall back or have a caveat, grouped by cause and fix, the largest fallback first."""
        groups = defaultdict(list)
        for each in self.nodes:
            if each.why is not None and not each.place.folded:
                groups[each.place.device, each.why.limit or each.why.text, each.help].append(each)
        return sorted(groups.values(), key=lambda group: (not group[0].place.falls_back, -len(group)))

    def _latency_summary(self, latency: Latency) -> dict[str, Any]:
        """Like the rest of the findings, it is about the model as it is, and has a key for the converted one."""
        if latency.raw is None:
            return latency.summary()
        after = latency.result.summary() | ({"int8": latency.in_int8.summary()} if latency.in_int8 else {})
        return Latency(latency.raw, latency.gpu_only).summary() | {"converted": after}

    def summary(self) -> dict[str, Any]:
        whole = self.placement.summary() | {"notices": self.notices, "buildable": self.buildable}
        if (after := self.converted) is not None:
            whole["converted"] = {"segments": after.segments, "gpu_nodes": len(after.on("gpu"))}
        if (latency := self.latency) is not None:
            whole = {"latency": self._latency_summary(latency)} | whole
            if latency.dla_is_a_poor_choice:
                whole |= {"recommended_target": "gpu", "advice": why_the_dla_is_a_poor_choice(latency)}
        del whole["nodes"]
        return whole | {"nodes": [each.summary() for each in self.nodes]}
