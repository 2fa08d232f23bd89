"""The result of an audit, and how far the predicted placement and the estimated time agree with it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from surgery.deploy.audit.verdict import Audit
from surgery.documents.syntax import quoted

if TYPE_CHECKING:
    from surgery.dla.latency import Estimate


@dataclass(frozen=True)
class Miss:
    name: str
    op: str
    predicted: str
    actual: str
    reason: str  # why it is on the GPU, according to the build or else the prediction


@dataclass(frozen=True)
class Agreement:
    target: str
    compared: int  # nodes for which both the prediction and the build give a device
    predicted_loadables: int
    misses: list[Miss]
    place_layers: dict[str, list[str]]  # that pass's options, with which the prediction matches the build

    def lines(self) -> list[str]:
        """Returns the `place-layers` entry to add to the pipeline file."""
        lines = []
        for key, names in self.place_layers.items():
            if names:
                lines += [f"      {key}:", *(f"        - {quoted(name)}" for name in names)]
        return ["  - place-layers:", *lines] if lines else []


@dataclass(frozen=True)
class Timed:
    """trtexec's median GPU Compute Time, which includes the DLA's, and the estimate for the same build."""

    measured_ms: float
    estimate: Estimate
    conditions: str  # the module, the device and the precision of the estimate, in words
    causes: list[str] = field(default_factory=list)  # of a time outside the range, the likeliest first

    @property
    def ratio(self) -> float | None:
        return self.measured_ms / self.estimate.latency_ms if self.estimate.latency_ms else None

    @property
    def in_range(self) -> bool:
        return self.estimate.range[0] <= self.measured_ms <= self.estimate.range[1]

    def summary(self) -> dict[str, Any]:
        module = self.estimate.costs.target.module
        assumed = {"module": module.name, "dla_mhz": module.dla_mhz, "precision": self.estimate.precision}
        return {
            "measured_ms": self.measured_ms,
            "estimate": self.estimate.summary() | assumed,
            "ratio": self.ratio and round(self.ratio, 3),
            "in_range": self.in_range,
            "causes": self.causes,
        }


@dataclass(frozen=True)
class Audited:
    audit: Audit
    agreement: Agreement | None = None
    timed: Timed | None = None

    def summary(self) -> dict[str, Any]:
        prediction = {} if self.agreement is None else {"prediction": asdict(self.agreement)}
        return self.audit.summary() | prediction | ({} if self.timed is None else {"latency": self.timed.summary()})
