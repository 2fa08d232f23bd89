"""The weights in a run: each followed from pass to pass, and the frozen ones held to their bytes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from surgery.dla import cost
from surgery.dla.placement import Place
from surgery.errors import SurgeryError
from surgery.graph.provenance import blames_freezing
from surgery.graph.weights import weights
from surgery.passes.base import Context, Pass
from surgery.passes.catalog import Extract, Simplify, is_builtin
from surgery.passes.weight_passes import LoadWeights, RenameInitializers
from surgery.report import Observer, PassReport
from surgery.weights.aliases import part_all
from surgery.weights.freezing import Freezer, Freezing
from surgery.weights.tracking import ProvenanceTracker


class Custody:
    """The weights of one model on its way through the passes."""

    def __init__(self, model: ir.Model, passes: Sequence[Pass], frozen: Sequence[str], context: Context) -> None:
        self.tracker, self.freezer = ProvenanceTracker(model), Freezer(frozen)
        self._model, self._ahead, self._context = model, list(passes), context
        self._choose()

    def _choose(self) -> None:
        if self.freezer.patterns:
            self.freezer.choose(self._model, self._later_names())

    def _later_names(self) -> Mapping[str, Sequence[str]]:
        """By present name. A weight must be spared before the pass that gives it the name by which it is frozen."""
        renames = [step for step in self._ahead if isinstance(step, RenameInitializers)]
        names: dict[str, list[str]] = defaultdict(list)
        if renames:
            part_all(trial := self._model.clone())
            present = {value: value.name or "" for value in weights(trial.graph)}
            for step in renames:
                with contextlib.suppress(SurgeryError):  # the pass will say so itself, if it still holds then
                    step.run(trial, Context(self._context.target, PassReport("")))
                for value, name in present.items():
                    names[name].append(value.name or "")
        return names

    def before(self, step: Pass) -> None:
        self._ahead = self._ahead[next(i for i, each in enumerate(self._ahead) if each is step) + 1 :]
        if not is_builtin(step):
            self.tracker.remember(self._model)

    def after(self, step: Pass) -> None:
        self.tracker.close(self._model, step.title(), trusted=is_builtin(step))
        self.freezer.check(self._model, f"Pass '{step.title()}'", may_drop=type(step) in (Extract, Simplify))
        if isinstance(step, LoadWeights) or not is_builtin(step):
            self._choose()

    def finish(
        self,
        reports: Sequence[PassReport],
        int8: Mapping[str, str],
        places: Mapping[ir.Node, Place],
        observer: Observer,
    ) -> Freezing | None:
        """Check the frozen bytes a last time. `int8` are the reasons why layers stay out of it."""
        if not self.freezer.patterns:
            return None
        self.freezer.check(self._model, "The run", thorough=True)
        for sentence in self.freezer.warnings():
            observer.notice(sentence)
        declines = [(report.name, report.declines) for report in reports]
        declines.append(("INT8", {name: f"stays FP16 because {why}" for name, why in int8.items()}))
        costs: dict[str, dict[str, str]] = defaultdict(dict)
        for name, sentences in declines:
            for node, sentence in sentences.items():
                if blames_freezing(sentence):
                    costs[name][node] = sentence
        blamed = {node for nodes in costs.values() for node in nodes}
        has_dla = self._context.target.dla is not None
        off = [node for node, place in places.items() if has_dla and place.device == "gpu" and place.name in blamed]
        share = sum(map(cost.multiply_adds, off)) / max(sum(map(cost.multiply_adds, places)), 1)
        return Freezing(self.freezer.hashes(), dict(costs), tuple(places[node].name for node in off), round(share, 4))
