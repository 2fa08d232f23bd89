"""Draws a network as a map: its depth runs from left to right and wraps like text, and its branches are lanes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.commands.report.causes import Cause, key_of
from surgery.dla.placement import Place, Placement
from surgery.graph.nodes import label, reads

WIDTH = 1080
_LANES = 8  # a wider level of the graph takes several columns
_PITCHES = (8, 26)  # the least and the most pixels from one node to the next
_HEIGHT = 330  # the height limit, which is exceeded only if the nodes would get too small
_MOST_LABELS = 40
_MOST_NODES_WITH_EDGES = 1500  # past this, only the edges between devices are drawn, to keep the map readable


@dataclass(frozen=True)
class Cell:
    x: int
    y: int
    style: str
    title: str
    anchor: str | None


@dataclass(frozen=True)
class Map:
    width: int
    height: int
    size: int  # of a cell
    cells: list[Cell]
    edges: str  # SVG paths
    crossings: str
    marks: str  # before each node that reads from another device or DLA subgraph
    boundaries: int  # their number
    labels: list[tuple[int, int, int]]  # where each DLA subgraph begins, and its number


def draw(graph: ir.Graph, placement: Placement, causes: Sequence[Cause]) -> Map:
    by_name = {place.name: place for place in placement.nodes if not place.folded}
    places = {node: by_name[label(node)] for node in graph if label(node) in by_name}
    sources: dict[ir.Node, list[ir.Node]] = {}
    for node in graph:  # an edge leads through the nodes that TensorRT folds away, such as Q/DQ
        producers = [each for value in reads(node) if (each := value.producer()) is not None]
        found = (each for one in producers for each in ([one] if one in places else sources.get(one, ())))
        sources[node] = list(dict.fromkeys(found))
    sources = {node: sources[node] for node in places}
    subgraph = {name: number for number, names in enumerate(placement.loadables, 1) for name in names}
    pitch, spots, height = _wrap(_columns(sources))
    size, anchors = pitch - max(2, pitch // 3), {cause.key: cause.anchor for cause in reversed(causes)}

    def crosses(source: ir.Node, node: ir.Node) -> bool:
        one, other = places[source], places[node]
        return "io" not in (one.device, other.device) and subgraph.get(one.name) != subgraph.get(other.name)

    def lines(*, crossing: bool) -> str:
        pairs = (
            (spots[each], spots[node]) for node in places for each in sources[node] if crosses(each, node) == crossing
        )
        return "".join(_edge(start, end, size, pitch) for start, end in pairs if start[2] == end[2])

    entered = [spots[node] for node in places if any(crosses(each, node) for each in sources[node])]
    starts = {subgraph[places[node].name]: spots[node] for node in reversed(spots) if places[node].name in subgraph}
    return Map(
        WIDTH,
        height,
        size,
        [_cell(place, spots[node], subgraph.get(place.name), anchors) for node, place in places.items()],
        edges=lines(crossing=False) if len(places) <= _MOST_NODES_WITH_EDGES else "",
        crossings=lines(crossing=True),
        marks="".join(f"M{x - 1} {y - 2}v{size + 4}" for x, y, _ in entered),
        boundaries=len(entered),
        labels=[(x, row + 9, n) for n, (x, _, row) in starts.items()] if len(starts) <= _MOST_LABELS else [],
    )


def _cell(place: Place, spot: tuple[int, int, int], subgraph: int | None, anchors: Mapping[str, str]) -> Cell:
    where = f"DLA subgraph {subgraph}" if subgraph else {"io": "adapts an input or output"}.get(place.device)
    title = f"{place.name} ({place.op}): {where or f'{place.device.upper()}, because {place.reason}'}"
    style = place.device + " even" * (subgraph is not None and subgraph % 2 == 0)
    return Cell(spot[0], spot[1], style, title, anchors.get(key_of(place)))


def _columns(sources: Mapping[ir.Node, Sequence[ir.Node]]) -> list[dict[ir.Node, int]]:
    """Returns the columns, each with the lanes of its nodes. A node stays as near its producers' lane as it can."""
    depth: dict[ir.Node, int] = {}
    steps = defaultdict(list)
    for node, own in sources.items():
        depth[node] = max((depth[each] + 1 for each in own), default=0)
        steps[depth[node]].append(node)
    lanes: dict[ir.Node, int] = {}
    columns = []
    for nodes in (steps[step] for step in sorted(steps)):
        wanted = {node: min((lanes[each] for each in sources[node]), default=0) for node in nodes}
        for start in range(0, len(nodes), _LANES):
            free, column = list(range(_LANES)), {}
            for node in sorted(nodes[start : start + _LANES], key=wanted.__getitem__):
                column[node] = lanes[node] = min(free, key=lambda lane: abs(lane - wanted[node]))
                free.remove(column[node])
            columns.append(column)
    return columns


def _wrap(columns: Sequence[Mapping[ir.Node, int]]) -> tuple[int, dict[ir.Node, tuple[int, int, int]], int]:
    """Returns the largest pitch that fits, each node's corner with the top of its row, and the total height."""
    for pitch in range(_PITCHES[1], _PITCHES[0] - 1, -1):
        rows = list(_rows(columns, pitch))
        if (height := sum(tall for _, _, tall in rows)) <= _HEIGHT:
            break
    spots, top = dict[ir.Node, tuple[int, int, int]](), 0
    for row, lanes, tall in rows:
        for index, column in enumerate(row):
            spots |= {node: (4 + index * pitch, top + 14 + lanes[lane] * pitch, top) for node, lane in column.items()}
        top += tall
    return pitch, spots, max(height, 1)


def _rows(
    columns: Sequence[Mapping[ir.Node, int]], pitch: int
) -> Iterator[tuple[Sequence[Mapping[ir.Node, int]], dict[int, int], int]]:
    """Yields each row's columns, its lanes renumbered without the empty ones, and its height."""
    across = (WIDTH - 4) // pitch
    for start in range(0, len(columns), across):
        row = columns[start : start + across]
        used = sorted({lane for column in row for lane in column.values()})
        yield row, {lane: index for index, lane in enumerate(used)}, 14 + len(used) * pitch


def _edge(start: tuple[int, int, int], end: tuple[int, int, int], size: int, pitch: int) -> str:
    (x, y, _), (to_x, to_y, _) = start, end
    if y == to_y and to_x - x > pitch:  # it skips nodes of its own lane, so it arches over them
        rise = min(4 + math.isqrt(to_x - x), 16)
        return f"M{x + size // 2} {y}Q{(x + to_x + size) // 2} {y - rise} {to_x + size // 2} {y}"
    return f"M{x + size} {y + size // 2}L{to_x} {to_y + size // 2}"
