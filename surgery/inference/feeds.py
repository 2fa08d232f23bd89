"""Checks what the caller gives a session: its inputs, its states and its DLA cores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Mapping

import numpy as np

from ..errors import SurgeryError, brief, listing, suggest
from .deployment import Tensor, describe

if TYPE_CHECKING:
    from .packing import Array


def checked_feeds(
    feeds: Mapping[str, Any], inputs: Mapping[str, Tensor], optional: Collection[str]
) -> dict[str, Array]:
    """Returns the arrays. None is cast or reshaped to fit, because that would hide a mistake in the application."""
    if not isinstance(feeds, Mapping):
        example = ", ".join(f"{name!r}: array" for name in inputs if name not in optional)
        raise SurgeryError(f"The inputs are given by name, and not as {type(feeds).__name__}. Write {{{example}}}.")
    for name in feeds:
        if name not in inputs:
            raise SurgeryError(f"The model has no input {name!r}. {suggest(str(name), inputs)}")
    if missing := [f"'{name}' ({each})" for name, each in inputs.items() if name not in (*feeds, *optional)]:
        raise SurgeryError(f"The model also takes {listing(missing)}. Give every input.")
    return {name: _checked(given, inputs[name]) for name, given in feeds.items()}


def _checked(given: Any, tensor: Tensor) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as problem:
        raise SurgeryError(f"Input '{tensor.name}' is not an array: {brief(problem)}. Give {tensor}.") from None
    if tensor.fits(array.shape) and array.dtype == tensor.dtype:
        return array
    if tensor.fits((1, *array.shape)) and not tensor.fits(array.shape):
        fix = "Add the batch axis, with array[None]."
    elif not tensor.fits(array.shape):
        is_permuted = sorted(array.shape) == sorted(tensor.shape or ())
        fix = "Transpose it." if is_permuted else "Bring it to that shape, or convert the model with --shape."
    else:
        fix = f"Give it the values that the model expects, as numpy.{tensor.dtype}."
    raise SurgeryError(f"Input '{tensor.name}' must be {tensor}, but is {describe(array.dtype, array.shape)}. {fix}")


def check_states(states: Mapping[str, str], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    for state, source in states.items():
        if state not in inputs:
            raise SurgeryError(f"The state {state!r} is not an input of the model. {suggest(str(state), inputs)}")
        if source not in outputs:
            raise SurgeryError(f"A state cannot come from {source!r}: it is no output. {suggest(str(source), outputs)}")
        given, made = inputs[state], outputs[source]
        if given.static_shape is None or given.dtype != made.dtype or not made.fits(given.static_shape):
            raise SurgeryError(
                f"'{source}' ({made}) cannot be fed back as '{state}' ({given}): a state keeps one static shape and "
                "type. Leave it out of 'states', and give it with each frame."
            )


def checked_cores(given: Any) -> list[int]:
    cores = list(given) if isinstance(given, (list, tuple, range)) else [given]
    if not cores or any(type(core) is not int or core < 0 for core in cores) or len(set(cores)) < len(cores):
        raise SurgeryError(f"{given!r} does not name DLA cores. Give a number from 0, or several, such as (0, 1).")
    return cores
