"""A model whose outputs are the right answers, and the comparison of other models with it."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.outline import Outline
from surgery.graph.scratch import Spool
from surgery.graph.shapes import infer_shapes, pin_shapes
from surgery.runtime.ranges import Gauge
from surgery.runtime.runner import Runner, open_runner, outputs, runnable
from surgery.runtime.session import RunError
from surgery.runtime.standins import StandIns, plugin_nodes
from surgery.verify.metric import Difference

Samples = Callable[[], Iterator[Mapping[str, Array]]]
Progress = Callable[[int, int | None], None]
Amend = Callable[[int, str, Any, Any], Any]  # from a sample's index, a key, the answer and a result, what to compare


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
        self._accepted.clear()
        self._answers.clear()
        with open_runner(self.outline, self.stand_ins, busy=True, few=not self._real_data) as runner:
            for index, answer in (self._on_data if self._real_data else self._on_noise)(runner):
                self._progress(index, None)
                self._answers.append(answer)
                self._accepted.append(index)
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

    def _on_data(self, runner: Runner) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            yield from enumerate(runner.run_each(self._all_samples()))
        except RunError as problem:
            raise RunError(f"on sample {len(self)}: {problem}") from None

    def _on_noise(self, runner: Runner) -> Iterator[tuple[int, dict[str, Any]]]:
        refused = None
        for index, started in enumerate(runner.start_each(self._all_samples())):
            try:
                yield index, started.result()
            except RunError as problem:
                refused = problem  # noise may be no valid input, and a "dynamic" batch may only work at 1
        if refused is not None and not self._accepted:
            raise refused

    def answer(self, index: int) -> dict[str, Any]:
        return self._answers[index]

    def compare(self, *chain: Outline, amend: Amend | None = None, gauge: Gauge | None = None) -> Comparison:
        """Compare one model, or several of which each reads the outputs of those before it by name.

        A `gauge` measures one model on the same runs.
        """
        found = Comparison()
        differences: dict[str, Difference] = defaultdict(Difference)
        try:
            with contextlib.ExitStack() as stack:
                busy, probe = len(chain) == 1, outputs if gauge is None else gauge.beside(outputs)
                opened = (
                    open_runner(each, self.stand_ins, probe, busy=busy, few=not self._real_data) for each in chain
                )
                runners = list(map(stack.enter_context, opened))
                if altered := [name for name in runners[0].cut.altered if all(name in r.cut.altered for r in runners)]:
                    return Comparison(broken=f"the plugin node {listing(altered)} is changed or gone")
                left_out = {key for runner in runners for key in runner.left_out}
                run = runners[0].run if len(chain) == 1 else functools.partial(_run_chain, runners, chain)
                results = runners[0].run_each(self.samples()) if busy else map(run, self.samples())
                for index, actual in enumerate(results if gauge is None else map(gauge.take, results)):
                    self._progress(index, len(self))
                    expected = self._answers[index]
                    for key in expected.keys() & actual.keys():
                        got = actual[key] if amend is None else amend(index, key, expected[key], actual[key])
                        differences[key].add(expected[key], got)
                    left_out |= expected.keys() ^ actual.keys() if len(chain) == 1 else expected.keys() - actual.keys()
        except RunError as problem:
            return Comparison(broken=f"ONNX Runtime cannot run the result: {problem}")
        if left_out and len(chain) > 1 and not self.stand_ins.plugins:
            return Comparison(broken=f"no part can compute {listing(map(repr, sorted(left_out)))}")
        found.differences, found.left_out = dict(sorted(differences.items())), sorted(left_out)
        return found


def _run_chain(runners: Sequence[Runner], chain: Sequence[Outline], feeds: Mapping[str, Array]) -> dict[str, Any]:
    """The sample, with the outputs of every part whose inputs are there."""
    known = dict[str, Any](feeds)
    for runner, outline in zip(runners, chain, strict=True):
        if all(value.name in known for value in outline.proto.graph.input):
            known |= runner.run(known)
    return known
