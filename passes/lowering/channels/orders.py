"""Chooses the channel orders around each region of moves that leave the least to move, by estimated time."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import is_op, operand
from surgery.graph.rewrite import MatchFailure
from surgery.passes.lowering.builder import NodeTest, Scratch
from surgery.passes.lowering.channels.building import assembled, convolution_in_order, is_identity, keeps_groups
from surgery.passes.lowering.channels.moves import Pick, Region, regions
from surgery.passes.lowering.channels.webs import Web, web_of
from surgery.passes.lowering.shuffles import is_shuffle

Orders = dict[ir.Value, Array]  # a tensor x is to be held as x[:, order]
Price = tuple[int, float]  # unsupported nodes, and seconds


@dataclass(frozen=True)
class Step:
    """How to rebuild one node. For a move, `outputs` holds only the exits of its region."""

    reads: Array | None
    outputs: Mapping[int, Array | None]


def choose_orders(graph: ir.Graph, is_free: NodeTest, scratch: Scratch, *, copies_too: bool) -> dict[ir.Node, Step]:
    """Returns the steps that rebuild each region that can be made faster, and the layers around it."""
    orders, exits = Orders(), set[ir.Value]()
    for region in list(regions(graph, is_free, copies_too=copies_too)):
        if (chosen := _fastest(region, is_free, scratch)) is not None:
            orders |= chosen
            exits.update(region.exits)
    steps = {}
    for node in graph if exits else ():
        outputs = {
            index: orders.get(each) for index, each in enumerate(node.outputs) if each in exits or each in orders
        }
        reads = orders.get(operand(node)) if is_op(node, "Conv") else None
        if outputs or reads is not None:
            steps[node] = Step(reads, outputs)
    return steps


def _fastest(region: Region, is_free: NodeTest, scratch: Scratch) -> Orders | None:
    before: dict[ir.Value, Web] = {}
    for source in dict.fromkeys(x for picks in region.exits.values() for x, _ in picks):
        if source not in before and (web := web_of(source, region, is_free)) is not None:
            before |= dict.fromkeys(web.values, web)
    after = {value: web for value in region.exits if (web := web_of(value, region, is_free)) is not None}
    first = next(iter(region.nodes))
    with scratch(first) as b:
        unsupported, seconds = b.price(list(region.nodes))
    best, chosen = (unsupported, seconds * (1 - 1e-6)), None
    # A grouped Conv ties channels to their groups, unless it is made dense. That is tried on each side.
    sides = [set(before.values()), set(after.values())]
    for dense in [set(), *(side for side in sides if any(web.grouped for web in side))]:
        webs = _web_orders(region, before, after, dense)
        if not webs and len(region.nodes) == 1 and not is_shuffle(first):
            continue  # the rule for that op has the same choices
        orders = {value: order for web, order in webs.items() for value in web.values}
        with contextlib.suppress(MatchFailure):
            prices = list(_prices(region, webs, orders, scratch))
            price = sum(each[0] for each in prices), sum(each[1] for each in prices)
            if not price[0] and price < best:
                best, chosen = price, orders
    return chosen


def _web_orders(
    region: Region, before: Mapping[ir.Value, Web], after: Mapping[ir.Value, Web], dense: set[Web]
) -> dict[Web, Array]:
    """Sorts the channels that enter by where they go, and then those that leave by where they come from."""

    def groups(web: Web) -> list[tuple[int, ...]]:
        return [()] * web.channels if web in dense or not web.grouped else [*map(web.groups_of, range(web.channels))]

    uses = {web: [list[tuple[int, tuple[int, ...]]]() for _ in range(web.channels)] for web in before.values()}
    for number, (value, picks) in enumerate(region.exits.items()):
        places = groups(after[value]) if value in after else [(place,) for place in range(len(picks))]
        for (x, channel), place in zip(picks, places, strict=True):
            if x in before:
                uses[before[x]][channel].append((number, place))
    orders = {}
    for web, used in uses.items():
        ranks = _first_seen(tuple(number for number, _ in each) for each in used)
        orders[web] = _sorting(zip(groups(web), ranks, used, strict=True))
    entering = {x: orders[web] for x, web in before.items()}
    for value, web in after.items():
        picks = _in_orders(region.exits[value], entering)
        copies: dict[Pick, Iterator[int]] = defaultdict(itertools.count)  # copies side by side would break each run
        repeats = len(set(picks)) < len(picks)
        ranks = _first_seen((pick[0], next(copies[pick])) if repeats else pick[0] for pick in picks)
        orders[web] = _sorting(zip(groups(web), ranks, (channel for _, channel in picks), strict=True))
    return {web: order for web, order in orders.items() if not is_identity(order)}


def _first_seen(keys: Iterable[object]) -> list[int]:
    """Numbers the keys in the order of their first appearance, so that sorting leaves adjacent ones in place."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _sorting(keys: Iterable[tuple[object, ...]]) -> Array:
    listed = list(keys)
    return np.array(sorted(range(len(listed)), key=listed.__getitem__))


def _in_orders(picks: list[Pick], orders: Orders) -> list[Pick]:
    """Returns where these channels lie once their tensors are reordered."""
    places = {x: np.argsort(orders[x]).tolist() for x in {x for x, _ in picks} if x in orders}
    return [(x, places[x][channel] if x in places else channel) for x, channel in picks]


def _prices(region: Region, webs: Mapping[Web, Array], orders: Orders, scratch: Scratch) -> Iterator[Price]:
    """Yields the price of each exit, and what each Conv that becomes dense adds. Other layers keep their time."""
    for value, picks in region.exits.items():
        picks, node = _in_orders(picks, orders), value.producer()
        assert node is not None
        with scratch(node) as b:
            b.keep_only([assembled(b, [picks[each] for each in orders[value]] if value in orders else picks)])
            yield b.price(b.nodes)
    for conv in dict.fromkeys(c for web, order in webs.items() for c in web.grouped if not keeps_groups(c, order)):
        with scratch(conv) as b:
            convolution_in_order(b, conv, operand(conv), orders.get(operand(conv)), orders.get(conv.outputs[0]))
            unsupported, seconds = b.price(b.nodes)
            yield unsupported, seconds - b.costs.dla_seconds([conv])
