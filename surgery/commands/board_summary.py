"""Describes what a board has shown of a conversion. Importing this does not import onnx."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from surgery.commands.milliseconds import ms
from surgery.errors import listing

if TYPE_CHECKING:
    from surgery.deploy.manifest import BoardRecord


def board_lines(board: BoardRecord) -> Iterator[str]:
    yield f"Measured on this board: {board.description}."
    if not board.placement_seen:
        yield "  Placement: its log does not show all of it, so the prediction is not confirmed."
    elif board.lost_nodes:
        yield f"  Placement: the GPU runs {listing(board.lost_nodes)} against the plan, and no cause was found."
    else:
        yield "  Placement: every node that was planned for the DLA is there."
    if board.error is None:
        yield "  Outputs: not compared with the simulation."
    else:
        yield f"  Outputs: on the golden inputs, within {board.error:.2g} of the simulation."
    if board.measured_ms is None:
        yield "  Time: not measured, as trtexec did not report one. The build's log says why."
    else:
        estimated = "" if board.estimated_ms is None else f", and {ms(board.estimated_ms)} estimated"
        yield f"  Time: {board.measured_ms:.4g} ms measured{estimated}, without any CPU part."
    if board.timed_as_engines:
        yield "  trtexec cannot run a loadable, so the outputs and the time are those of an engine of the same layers."
