"""Class scores, which a model gives either as logits or as probabilities."""

from __future__ import annotations

import numpy as np

from surgery.graph.constants import Array

_LEAST = 1e-12
_DECIDED = 0.03  # the least that a sample counts, as others like it may be closer calls


def sigmoid(logits: Array) -> Array:
    result: Array = (1 + np.tanh(logits / 2)) / 2
    return result


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    result: Array = powers / powers.sum(axis, keepdims=True)
    return result


def as_logits(scores: Array, *, probabilities: bool) -> Array:
    return np.log(np.maximum(scores, _LEAST)) if probabilities else scores


def rivalry(scores: Array, axis: int, *, probabilities: bool, temperature: float = 1) -> Array:
    """Returns a weight for each score, the largest where classes compete for first place.

    As weights of the logits, their squares add up to 1, or to less if the winner is far ahead.
    """
    shares = softmax(as_logits(scores, probabilities=probabilities) / temperature, axis)
    total = (squares := shares * (1 - shares)).sum()
    weights: Array = np.sqrt(squares / max(total, _LEAST) * np.clip(2 * total, _DECIDED, 1))
    return np.where(scores > _LEAST, weights / np.maximum(scores, _LEAST), 0) if probabilities else weights
