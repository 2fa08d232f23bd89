"""Tells the application, in the manifest and in sentences, what to do with a camera's frame."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from surgery.dla.target import Target
from surgery.dla.work import BYTES
from surgery.graph.shapes import show
from surgery.inference.packing import padded
from surgery.inference.pixels import CENTRE, FOURTH_BYTE, PIXEL_SCALE

if TYPE_CHECKING:
    from surgery.data.frames import CameraInput

_FITS = {
    "stretch": "stretches each frame to that size",
    "resize": "resizes each frame's shorter side to {resize} and crops its centre",
    "crop": "resizes each frame until it just covers {cover[0]}x{cover[1]} and crops its centre",
    "letterbox": "letterboxes each frame to that size, with bars of grey {fill}",
}


def camera_record(camera: CameraInput, target: Target) -> dict[str, Any]:
    keys = {"input": camera.name, "order": camera.order, "shape": list(camera.shape), "resize": camera.resizing()}
    keys |= {"folded": camera.folded(), "packing_nodes": list(camera.packing_nodes)}
    return keys | ({} if camera.binding is None else {"packed": _packed(camera, target)})


def _packed(camera: CameraInput, target: Target) -> dict[str, Any]:
    dtype, _, word = (camera.binding or "").partition(":")
    keys = {"tensor": camera.tensor, "dtype": dtype, "format": word}
    numbers: dict[str, Any] = {"subtract": CENTRE, "fourth": FOURTH_BYTE, "scale": PIXEL_SCALE}
    if word == "dla_hwc4" and target.dla is not None:
        row = camera.format.width * 4 * BYTES["int8" if dtype == "int8" else "fp16"]
        numbers["row_bytes"] = padded(row, target.dla.hwc4_row_bytes)
    return keys | numbers


def camera_lines(camera: CameraInput, target: Target) -> Iterator[str]:
    resizing, colours, dtype = camera.resizing(), ", ".join(camera.order.upper()), camera.dtype.numpy().name
    yield (
        f"Input '{camera.name}' takes {camera.order.upper()} frames as {dtype} {show(camera.shape)}. "
        f"The application only {_FITS['resize' if 'resize' in resizing else resizing['fit']].format(**resizing)}."
    )
    if camera.binding is None:
        return
    found = _packed(camera, target)
    values = f"{colours}, each as (byte - {CENTRE}) / {CENTRE}, and then {FOURTH_BYTE} / {CENTRE}"
    if found["dtype"] == "int8":
        values = f"{colours}, each XOR 0x80, and then the byte 0x{FOURTH_BYTE:02X}"
    rows = f" Each row takes {found['row_bytes']} bytes, padded with zeros." if "row_bytes" in found else ""
    yield f"The parts take it as '{camera.tensor}', in {camera.binding}. For each pixel, write {values}.{rows}"
