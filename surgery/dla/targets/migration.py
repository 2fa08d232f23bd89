"""Reads a target file of version 1, which had no module and only six rates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from surgery.dla.target import Target
from surgery.options import key_of

_PACKAGED_RATES = {
    "dla_macs_per_second": 0.30e12,
    "gpu_macs_per_second": 4.0e12,
    "dla_bytes_per_second": 49.7e9,
    "round_trip_seconds": 0.21e-3,
    "transfer_bytes_per_second": 12.5e9,
    "dla_efficiency": 3,
}


def from_version_1(keys: dict[str, Any], packaged: Callable[[str], Target]) -> dict[str, Any]:
    """Returns the keys of the same target in version 2.

    A file with no base, such as the copy in a manifest, lists every rate. Those that it took from a packaged target
    follow that target, and its own stay as they are.
    """
    if not isinstance(rates := keys.get("rates"), Mapping):
        return keys
    whole = "base" not in keys and "module" not in keys
    own = {key_of(key): rate for key, rate in rates.items() if not whole or rate != _PACKAGED_RATES.get(key_of(key))}
    if "dla_efficiency" not in own and not whole:
        return keys
    if "dla_efficiency" in own:
        own.setdefault("least_gpu_price", own.pop("dla_efficiency"))
    if not whole:
        return keys | {"rates": own}
    is_spark = isinstance(dla := keys.get("dla"), Mapping) and dla.get("ops_known") is False
    like = packaged("spark" if is_spark else "xavier" if keys.get("chip") == "Xavier" else "orin-jp6")
    return keys | {"rates": like.rates.model_dump() | own, "module": like.module.model_dump()}
