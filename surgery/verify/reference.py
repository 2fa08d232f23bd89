"""Runs the reference model, whose outputs are the expected values, and compares other models with it."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from surgery.data.samples import Samples
from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.scratch import DiskList
from surgery.graph.shapes import infer_shapes, pin_shapes, show
from surgery.graph.snapshot import Snapshot
from surgery.runtime.ranges import RangeCollector
from surgery.runtime.runner import Runner, open_runner, outputs, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs, plugin_nodes
from surgery.verify.comparison import Comparison, open_chain
from surgery.verify.evidence import Evidence
from surgery.verify.metric import Difference

Progress = Callable[[int, int | None], None]


def describe_shapes(feeds: Mapping[str, Array]) -> str:
    return listing(f"'{name}' as {show(array.shape)}" for name, array in feeds.items())


class Reference:
    """Runs a model once on every sample, and keeps its outputs in a temporary file.

    `ends` are extra samples, at the smallest and largest shapes of a profile. The model must be able to run them.
    """

    def __init__(
        self, snapshot: Snapshot, samples: Samples, *, real_data: bool, progress: Progress, ends: Samples | None = None
    ) -> None:
        self.snapshot = snapshot
        self._all_samples, self._real_data, self._progress = samples, real_data, progress
        self._ends: Samples = ends or (lambda: iter(()))
        self._accepted: list[int] = []
        self.notes: list[str] = []
        self._expected = DiskList[dict[str, Any]]()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._expected.close()

    def __len__(self) -> int:
        return len(self._expected)

    def given(self) -> Iterator[Mapping[str, Array]]:
        """Yields the samples that the model could run, without those of the shape profile."""
        accepted = set(self._accepted)
        return (feeds for index, feeds in enumerate(self._all_samples()) if index in accepted)

    def samples(self) -> Iterator[Mapping[str, Array]]:
        return itertools.chain(self.given(), self._ends())

    def numbered(self, only: Collection[int] | None = None) -> Iterator[tuple[int, Mapping[str, Array]]]:
        return (pair for pair in enumerate(self.samples()) if only is None or pair[0] in only)

    def _start(self) -> None:
        model = runnable(self.snapshot)
        attempts = [Stubs.of(model, noise=False)]
        if plugin_nodes(model):
            with contextlib.suppress(SurgeryError):
                pin_shapes(model, {name: array.shape for name, array in next(self._all_samples()).items()})
                infer_shapes(model)
                attempts.insert(0, Stubs.of(model, noise=True))
        for self.stubs in attempts:
            try:
                return self._record(Evidence(model.graph))
            except RunError as problem:
                failure = problem
        if isinstance(failure, _ProfileError):
            raise SurgeryError(f"{failure}. Narrow the profile, or export the model again with those sizes dynamic.")
        fix = "Check the samples" if self._real_data else "Pin its shapes with --shape, give real samples with --data"
        raise SurgeryError(
            f"ONNX Runtime cannot run the original model, so nothing can be verified: {failure}. "
            f"{fix}, or use --no-verify."
        )

    def _record(self, evidence: Evidence) -> None:
        self._accepted.clear()
        self._expected.clear()
        self.notes.clear()
        with open_runner(self.snapshot, self.stubs, busy=True, few=not self._real_data) as runner:
            for index, result in (self._on_data if self._real_data else self._on_noise)(runner):
                self._progress(index, None)
                self._expected.append(result)
                self._accepted.append(index)
                evidence.add(result)
            for feeds in self._ends():
                try:
                    self._expected.append(runner.run(feeds))
                except RunError as problem:
                    shapes = describe_shapes(feeds)
                    raise _ProfileError(f"The profile allows {shapes}, which the model cannot run: {problem}") from None
        self.provider, self.unproven = runner.provider, evidence.unproven(self.given())
        if runner.cut.plugins:
            stubbed = any(known.noise for known in self.stubs.plugins)
            after = "noise replaced their outputs" if stubbed else "nothing after them was"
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
        """Yields the results of the noise samples that the model can run. Notes a shape at which none of them runs."""
        failed: dict[int, RunError] = {}
        for index, started in enumerate(runner.start_each(self._all_samples())):
            try:
                yield index, started.result()
            except RunError as problem:
                failed[index] = problem
        if failed and not self._accepted:
            raise failed[max(failed)]
        shapes = list(map(describe_shapes, self._all_samples())) if failed else []
        accepted = {shapes[index] for index in self._accepted} if failed else set()
        if (index := next((index for index in failed if shapes[index] not in accepted), -1)) >= 0:
            self.notes.append(
                f"The original cannot run {shapes[index]}, although it declares that size, so that size was not "
                f"verified: {failed[index]}. Pin the shapes with --shape."
            )

    def compare(
        self, *chain: Snapshot, collector: RangeCollector | None = None, only: Collection[int] | None = None
    ) -> Comparison:
        """Compares one model, or a chain of parts, on all the samples or `only` on some.

        A `collector` measures the ranges of one model in the same runs.
        """
        found = Comparison(outputs=frozenset(value.name for value in self.snapshot.proto.graph.output))
        differences: dict[str, Difference] = defaultdict(Difference)
        probe = outputs if collector is None else collector.beside(outputs)
        try:
            few, singly = only is not None or not self._real_data, only is not None and len(only) == 1
            with open_chain(chain, self.stubs, probe, few=few, singly=singly) as model:
                if model.altered:
                    return Comparison(broken=f"the plugin node {listing(model.altered)} is changed or gone")
                left_out, samples = model.left_out, (feeds for _, feeds in self.numbered(only))
                runs = model.run_each(samples) if collector is None else collector.run_each(model.runners[0], samples)
                indices: Sequence[int] = range(len(self)) if only is None else sorted(only)
                for actual, index in zip(runs, indices, strict=True):
                    self._progress(index, len(self))
                    expected = self._expected[index]
                    errors = [differences[key].add(expected[key], actual[key]) for key in expected if key in actual]
                    found.by_sample[index] = max(errors, default=0.0)
                    left_out |= expected.keys() ^ actual.keys() if len(chain) == 1 else expected.keys() - actual.keys()
        except RunError as problem:
            return Comparison(broken=f"ONNX Runtime cannot run the result: {problem}")
        if left_out and len(chain) > 1 and not self.stubs.plugins:
            return Comparison(broken=f"no part can compute {listing(map(repr, sorted(left_out)))}")
        found.differences, found.left_out = dict(sorted(differences.items())), sorted(left_out)
        return found


class _ProfileError(RunError):
    """The model cannot run the smallest or the largest shapes of the profile."""
