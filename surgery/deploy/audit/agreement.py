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
    reason: str  # for the GPU, from whichever side has it there


@dataclass(frozen=True)
class Agreement:
    target: str
    compared: int  # nodes for which both the prediction and the build give a device
    predicted_loadables: int
    misses: list[Miss]
    place_layers: dict[str, list[str]]  # that pass's options, after which the prediction follows the build

    def lines(self) -> list[str]:
        """For the pipeline file."""
        options = ([f"      {key}:", *(f"        - {quoted(name)}" for name in names)] for key, names in self._given())
        return ["  - place-layers:", *(line for lines in options for line in lines)] if any(self._given()) else []

    def _given(self) -> list[tuple[str, list[str]]]:
        return [(key, names) for key, names in self.place_layers.items() if names]


@dataclass(frozen=True)
class Audited:
    audit: Audit
    agreement: Agreement | None = None

    def summary(self) -> dict[str, Any]:
        return self.audit.summary() | ({} if self.agreement is None else {"prediction": asdict(self.agreement)})
