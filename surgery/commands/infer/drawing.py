"""Draws a prediction on the picture that it was made from."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence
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


def drawn(picture: Image.Image, overlay: Overlay, size: tuple[int, int], place: Place) -> bytes:
    """Returns a JPEG file. The overlay's coordinates are those of an input of this width and height."""
    (corner, fitted), canvas = place, picture.convert("RGBA")
    if overlay.mask is not None:
        mask = Image.fromarray(overlay.mask)
        extent = np.array([corner, np.add(corner, fitted)]) * mask.size / size
        canvas.alpha_composite(mask.transform(canvas.size, Image.Transform.EXTENT, extent.ravel().tolist()))

    def in_the_picture(points: Sequence[float]) -> list[float]:
        moved = (np.reshape(points, (-1, 2)) - corner) * canvas.size / fitted
        return list(np.nan_to_num(moved).clip(0, np.subtract(canvas.size, 1)).ravel())

    pen, line = ImageDraw.Draw(canvas), max(max(canvas.size) // _LINES, 1)
    font = ImageFont.load_default(max(_TEXT * line, _LEAST_TEXT))

    def write(text: str, left: float, top: float, colour: str) -> None:
        text = " ".join(text.split())
        pen.rectangle(pen.textbbox((left, top), text, font, stroke_width=line), colour)
        pen.text((left, top), text, "black", font)

    for box in reversed(overlay.boxes):  # the best is drawn last, on top
        left, top, right, bottom = in_the_picture(box.corners)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=box.colour, width=line)
        write(box.title, left + line, top, box.colour)
    for x, y in (in_the_picture(point[:2]) for point in overlay.points):
        pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), "yellow", "black")
    if overlay.caption and not overlay.boxes:
        write(overlay.caption, line, line, "white")
    file = io.BytesIO()
    canvas.convert("RGB").save(file, "JPEG", quality=92)
    return file.getvalue()
