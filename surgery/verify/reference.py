"""A model whose outputs are the right answers, and the comparison of other models with it."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.outline import Outline
from surgery.graph.scratch import Spool
from surgery.graph.shapes import infer_shapes, pin_shapes
from surgery.runtime.runner import open_runner, runnable
from surgery.runtime.session import RunError
from surgery.runtime.standins import StandIns, plugin_nodes
from surgery.verify.metric import Difference

Samples = Callable[[], Iterator[Mapping[str, Array]]]
Progress = Callable[[int, int | None], None]


@dataclass
class Comparison:
    differences: dict[str, Difference] = field(default_factory=dict)  # by output, or by a plugin's input
    broken: str = ""  # why the model could not be compared at all
    left_out: list[str] = field(default_factory=list)

    @property
    def error(self) -> float:
        return float("inf") if self.broken else max((each.worst()[0] for each in self.differences.values()), default=0)

    def describe(self) -> str:
        if self.broken:
            return self.broken
        name, worst = max(self.differences.items(), key=lambda item: item[1].worst()[0])
        return f"{name if name.startswith('input ') else f'output {name!r}'} {worst.describe()}"


class Reference:
    """Runs a model once on every sample, and keeps the answers in a temporary file."""

    def __init__(self, outline: Outline, samples: Samples, *, real_data: bool, progress: Progress) -> None:
        self.outline = outline
        self._all_samples, self._real_data, self._progress = samples, real_data, progress
        self._accepted: list[int] = []
        self.notes: list[str] = []
        self._answers = Spool[dict[str, Any]]()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._answers.close()

    def __len__(self) -> int:
        return len(self._accepted)

    def samples(self) -> Iterator[Mapping[str, Array]]:
        """The samples that the model accepted."""
        accepted = set(self._accepted)
        return (feeds for index, feeds in enumerate(self._all_samples()) if index in accepted)

    def _start(self) -> None:
        model = runnable(self.outline)
        attempts = [StandIns.of(model, noise=False)]
        if plugin_nodes(model):
            with contextlib.suppress(SurgeryError):
                pin_shapes(model, {name: array.shape for name, array in next(self._all_samples()).items()})
                infer_shapes(model)
                attempts.insert(0, StandIns.of(model, noise=True))
        for self.stand_ins in attempts:
            try:
                return self._record()
            except RunError as problem:
                failure = problem
        cure = "Check the samples" if self._real_data else "Pin its shapes with --shape, give real samples with --data"
        raise SurgeryError(
            f"ONNX Runtime cannot run the original model, so nothing can be verified: {failure}. "
            f"{cure}, or use --no-verify."
        )

    def _record(self) -> None:
        self._accepted, refused = [], None
        self._answers.clear()
        with open_runner(self.outline, self.stand_ins) as runner:
            for index, feeds in enumerate(self._all_samples()):
                self._progress(index, None)
                try:
                    answer = runner.run(feeds)
                except RunError as problem:
                    if self._real_data:
                        raise RunError(f"on sample {index}: {problem}") from None
                    refused = problem  # noise may be no valid input, and a "dynamic" batch may only work at 1
                    continue
                self._answers.append(answer)
                self._accepted.append(index)
        if refused is not None and not self._accepted:
            raise refused
        self.provider = runner.provider
        if runner.cut.plugins:
            after = (
                "noise stood in for their outputs"
                if any(known.noise for known in self.stand_ins.plugins)
                else "no more"
            )
            self.notes.append(
                f"Plugin ops were left out of verification ({listing(runner.cut.plugins)}): "
                f"their inputs were compared, and {after}."
            )
        if runner.cut.random:
            self.notes.append(
                f"Random ops were left out of verification ({listing(runner.cut.random)}): "
                "both models drew from the same seed."
            )
        if runner.doubles_narrowed:
            self.notes.append("ONNX Runtime lacks DOUBLE kernels for this model, so it was verified in FP32.")

    def compare(self, *chain: Outline) -> Comparison:
        """Compare one model, or several of which each reads the outputs of those before it by name."""
        found = Comparison()
        differences: dict[str, Difference] = defaultdict(Difference)
        try:
            with contextlib.ExitStack() as stack:
                runners = [stack.enter_context(open_runner(outline, self.stand_ins)) for outline in chain]
                if altered := [name for name in runners[0].cut.altered if all(name in r.cut.altered for r in runners)]:
                    return Comparison(broken=f"the plugin node {listing(altered)} is changed or gone")
                left_out = {key for runner in runners for key in runner.left_out}
                for index, feeds in enumerate(self.samples()):
                    self._progress(index, len(self))
                    expected, actual = self._answers[index], dict[str, Any]()
                    for runner, outline in zip(runners, chain, strict=True):
                        given = {**feeds, **actual}
                        if len(chain) == 1 or all(value.name in given for value in outline.proto.graph.input):
                            actual |= runner.run(given)
                    if len(chain) > 1:
                        actual = {key: value for key, value in {**feeds, **actual}.items() if key in expected}
                    for key in expected.keys() & actual.keys():
                        differences[key].add(expected[key], actual[key])
                    left_out |= expected.keys() ^ actual.keys()
        except RunError as problem:
            return Comparison(broken=f"ONNX Runtime cannot run the result: {problem}")
        if left_out and len(chain) > 1 and not self.stand_ins.plugins:
            return Comparison(broken=f"no part can compute {listing(map(repr, sorted(left_out)))}")
        found.differences, found.left_out = dict(sorted(differences.items())), sorted(left_out)
        return found
