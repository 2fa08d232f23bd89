"""Lays out a table to fit the terminal."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence

_NARROWEST = 30


def wrapped(rows: Sequence[Sequence[str]], flexible: int, widest: Mapping[int, int]) -> Iterator[str]:
    """Yields the rows in aligned columns. Column `flexible` wraps to the terminal, and others as `widest` says."""
    columns = list(zip(*rows, strict=True))
    widths = [max(1, *map(len, column)) for column in columns]
    for index, most in widest.items():
        longest_word = max(len(word) for cell in columns[index] for word in cell.split())
        widths[index] = min(widths[index], max(most, longest_word))
    room = shutil.get_terminal_size((120, 24)).columns - sum(widths) + widths[flexible] - 2 * len(widths)
    widths[flexible] = min(widths[flexible], max(room, _NARROWEST))
    for row in rows:
        cells = [
            textwrap.wrap(cell, width, break_on_hyphens=False, break_long_words=False)
            for cell, width in zip(row, widths, strict=True)
        ]
        for line in range(max(map(len, cells))):
            texts = (cell[line] if line < len(cell) else "" for cell in cells)
            yield "".join(f"  {text:<{width}}" for text, width in zip(texts, widths, strict=True)).rstrip()
