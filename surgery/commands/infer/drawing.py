"""Draws a prediction on the picture that it was made from."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surgery.commands.overlays import Overlay

SUFFIX = ".drawn.jpg"
Place = tuple[tuple[int, int], tuple[int, int]]  # the picture's corner in the model's input, and its size there
_LINES = 300  # a picture's longer side is this many lines wide
_TEXT = 7  # lines
_LEAST_TEXT = 11  # pixels


def drawing_paths(files: Sequence[Path], root: Path, folder: Path) -> dict[Path, Path]:
    """Returns where each picture under `root` is drawn. Of two that differ only in their suffix, each keeps it."""
    relative = {file: file.relative_to(root if root.is_dir() else root.parent) for file in files}
    stems = Counter(str(each.with_suffix("")).casefold() for each in relative.values())
    return {
        file: folder / f"{own if stems[str(own.with_suffix('')).casefold()] > 1 else own.with_suffix('')}{SUFFIX}"
        for file, own in relative.items()
    }


def on_the_picture(overlay: Overlay, picture: tuple[int, int], size: tuple[int, int], place: Place) -> Overlay:
    """Moves an overlay from the model's input, of this width and height, to the picture's own pixels."""
    corner, fitted = place

    def moved(points: Sequence[float]) -> list[float]:
        own = (np.reshape(points, (-1, 2)) - corner) * picture / fitted
        return list(np.nan_to_num(own).clip(0, picture).round(1).ravel().tolist())

    mask = None
    if overlay.mask is not None:
        whole = Image.fromarray(overlay.mask)
        extent = np.array([corner, np.add(corner, fitted)]) * whole.size / size
        mask = np.asarray(whole.transform(picture, Image.Transform.EXTENT, extent.ravel().tolist()))
    boxes = [replace(box, corners=moved(box.corners)) for box in overlay.boxes]
    return Overlay(overlay.caption, boxes, [moved(point[:2]) for point in overlay.points], mask)


def drawn(picture: Image.Image, overlay: Overlay) -> bytes:
    """Returns a JPEG file."""
    canvas = picture.convert("RGBA")
    if overlay.mask is not None:
        canvas.alpha_composite(Image.fromarray(overlay.mask))
    pen, line = ImageDraw.Draw(canvas), max(max(canvas.size) // _LINES, 1)
    font = ImageFont.load_default(max(_TEXT * line, _LEAST_TEXT))

    def write(text: str, left: float, top: float, colour: str) -> None:
        text = " ".join(text.split())
        pen.rectangle(pen.textbbox((left, top), text, font, stroke_width=line), colour)
        pen.text((left, top), text, "black", font)

    for box in reversed(overlay.boxes):  # the best is drawn last, on top
        left, top, right, bottom = box.corners
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=box.colour, width=line)
        write(box.title, left + line, top, box.colour)
    for x, y in overlay.points:
        pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), "yellow", "black")
    if overlay.caption and not overlay.boxes:
        write(overlay.caption, line, line, "white")
    file = io.BytesIO()
    canvas.convert("RGB").save(file, "JPEG", quality=92)
    return file.getvalue()
