"""The result of an audit, and how far the predicted placement agrees with it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from surgery.deploy.audit.verdict import Audit
from surgery.documents.syntax import quoted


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
class Audited:
    audit: Audit
    agreement: Agreement | None = None

    def summary(self) -> dict[str, Any]:
        return self.audit.summary() | ({} if self.agreement is None else {"prediction": asdict(self.agreement)})
