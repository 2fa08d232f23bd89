"""Reads measurements.yaml, whose header explains the fields."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

TABLE = Path(__file__).with_name("measurements.yaml")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One published latency, and the conditions that it was measured under."""

    source: str
    network: str
    device: Literal["dla", "dla+gpu", "gpu"]
    precision: Literal["fp16", "int8"]
    module: str
    dla_mhz: float | None = None  # None for a run on the GPU alone
    assumed: bool = False  # whether the source leaves `dla_mhz` unstated
    ms: float
    micro: bool = False
    gpu: tuple[str, ...] = ()
    keep_fp16: tuple[str, ...] = ()


def load_rows() -> list[Row]:
    sources = yaml.safe_load(TABLE.read_text(encoding="utf-8"))["sources"]
    return [
        Row(source=key, **row | {patterns: tuple(row.get(patterns, ())) for patterns in ("gpu", "keep_fp16")})
        for key, source in sources.items()
        for row in source["rows"]
    ]
