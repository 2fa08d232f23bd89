"""Sets an estimate beside the alternatives that a user has: the raw export, the GPU alone and INT8."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from surgery.dla.latency import Estimate, rounded
from surgery.dla.target import Target

_MANY_TIMES = 2  # INT8 is recommended from this gain on
_SHORT_MS = 1  # a model that is whole on the DLA and faster than this is never called a poor fit


@dataclass(frozen=True)
class Latency:
    """The estimates for one model. None of them was measured."""

    result: Estimate  # of the model as it will be built
    gpu_only: Estimate  # of the same function with no DLA, at the same precision
    raw: Estimate | None = None  # of the export that the model was converted from, as trtexec would build it
    in_int8: Estimate | None = None  # of an FP16 result, with every layer in INT8 that can be
    export_gpu_ms: float | None = None  # the raw export's GPU time, which a manifest keeps without its layers

    @property
    def target(self) -> Target:
        return self.result.costs.target

    @property
    def int8_is_much_faster(self) -> bool:
        return self.in_int8 is not None and self.result.latency_ms >= _MANY_TIMES * self.in_int8.latency_ms > 0

    @property
    def cpu_dominates(self) -> bool:
        return self.result.cpu_ms > self.result.dla_ms

    @property
    def frees_little_gpu(self) -> bool:
        """If the export took less, then the goal has put layers on the GPU, and the model is not to blame."""
        least = min(self.result.gpu_ms, math.inf if self.export_gpu_ms is None else self.export_gpu_ms)
        return self.result.has_gpu_layers and least > self.gpu_only.latency_ms / 2

    @property
    def dla_is_a_poor_choice(self) -> bool:
        """Whether the DLA frees little GPU time, or even in INT8 adds more latency than that time is worth."""
        if self.target.dla is None or not self.target.dla.gpu_fallback:
            return False
        best = self.in_int8 or self.result
        freed = self.gpu_only.latency_ms - self.result.gpu_ms * self.result.has_gpu_layers  # else it can be standalone
        too_slow = best.latency_ms - self.gpu_only.latency_ms > self.target.rates.least_gpu_price * freed
        return self.frees_little_gpu or (too_slow and best.latency_ms > _SHORT_MS)

    def summary(self) -> dict[str, Any]:
        target, precision = self.target, self.result.precision
        conditions = {"module": target.module.name, "dla_mhz": target.module.dla_mhz, "precision": precision}
        alone = {"gpu_only_ms": rounded(self.gpu_only.latency_ms), "gpu_only_range": self.gpu_only.summary()["range"]}
        others = {key: each.summary() for key, each in (("raw", self.raw), ("int8", self.in_int8)) if each}
        uncounted = {"uncounted_nodes": list(self.result.uncounted)} if self.result.uncounted else {}
        labels = {"estimated": True, "fitted": target.rates.fitted}
        return self.result.summary() | alone | labels | conditions | others | uncounted
