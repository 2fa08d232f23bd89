"""Finds a few conditions on traits that hold for the layers that a board rejects, and for none that it accepts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from surgery.dla.entries import Span, Traits, Where, meets
from surgery.dla.traits import CONTEXT

Condition = tuple[str, Span | str]
_LAST_RESORTS = ("after", "before"), ("name",)  # each is used only if nothing earlier tells the layers apart


def separating(seed: Traits, rejected: Sequence[Traits], accepted: Sequence[Traits]) -> Where:
    """Returns conditions that the `seed` meets. A value between a rejected and an accepted one counts as rejected."""
    chosen: list[Condition] = []
    own = tuple(key for key in seed if key not in CONTEXT)
    while left := _meeting(accepted, chosen):
        tiers = (list(_candidates(seed, keys, left)) for keys in (own, *_LAST_RESORTS))
        if not (candidates := next(filter(None, tiers), [])):
            break
        kept = _meeting([seed, *rejected], chosen)
        chosen.append(max(candidates, key=lambda each: _gain(each, kept, left)))
    for condition in chosen[::-1]:
        others = [each for each in chosen if each is not condition]
        chosen = others if len(_meeting(accepted, others)) == len(_meeting(accepted, chosen)) else chosen
    keys: dict[str, Span | str] = {}
    for key, each in chosen:
        other = keys.get(key)
        keys[key] = each.within(other) if isinstance(each, Span) and isinstance(other, Span) else each
    return Where.model_validate(keys)


def _meeting(layers: Iterable[Traits], conditions: Sequence[Condition]) -> list[Traits]:
    return [traits for traits in layers if all(meets(traits.get(key), each) for key, each in conditions)]


def _candidates(seed: Traits, keys: Iterable[str], accepted: Sequence[Traits]) -> Iterator[Condition]:
    """Yields the conditions that the seed meets, and that rule out at least one of the accepted layers."""
    for key in keys:
        value, others = seed[key], [traits.get(key) for traits in accepted]
        if isinstance(value, (str, tuple)):
            words = [value] if isinstance(value, str) else value
            yield from ((key, word) for word in words if not all(meets(other, word) for other in others))
            continue
        for other in sorted({each for each in others if isinstance(each, (int, float))} - {value}):
            yield key, Span(min=min(other + 1, value)) if other < value else Span(max=max(other - 1, value))


def _gain(condition: Condition, rejected: Sequence[Traits], accepted: Sequence[Traits]) -> float:
    """FOIL's information gain: how much purer the layers that remain are, times the rejected ones among them."""
    kept, left = (len(_meeting(layers, [condition])) for layers in (rejected, accepted))
    return kept * math.log(kept / (kept + left) * (len(rejected) + len(accepted)) / len(rejected))
