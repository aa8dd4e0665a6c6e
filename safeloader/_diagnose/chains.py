"""Recognising a `Compose`, or anything shaped like one, from its running frame."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._core.text import brief, clean

CALLS = ("__call__", "_wrapped_call_impl")  # the first frame in the call of an object, and of a module


class Place(NamedTuple):
    """One step of a running chain."""

    step: Any
    number: int
    total: int


def steps_of(frame: FrameType) -> list[Any] | None:
    """The steps of the chain that this frame runs, if it runs one."""
    if frame.f_code.co_name not in ("__call__", "forward"):
        return None
    owner = frame.f_locals.get("self")
    if isinstance(owner, torch.nn.Sequential):
        return list(owner) if frame.f_code.co_name == "forward" else None
    attributes = getattr(owner, "__dict__", {})
    steps = attributes.get("transforms", attributes.get("_modules", {}).get("transforms"))
    return list(steps) if isinstance(steps, (list, tuple, torch.nn.ModuleList)) else None


def is_chain(step: Any) -> bool:
    return isinstance(step, torch.nn.Sequential) or isinstance(getattr(step, "transforms", None), (list, tuple))


def runs(frame: FrameType, step: Any) -> bool:
    """True if `frame` is a call of `step`."""
    while isinstance(step, functools.partial):
        step = step.func
    if hasattr(step, "__code__"):
        return frame.f_code is step.__code__
    return frame.f_code.co_name in CALLS and frame.f_locals.get("self") is step


def current_place(frame: FrameType, steps: Sequence[Any]) -> Place | None:
    """The step that a chain's loop variable points to."""
    held = {id(value) for value in frame.f_locals.values()}
    return next((Place(step, number, len(steps)) for number, step in enumerate(steps, 1) if id(step) in held), None)


def step_name(step: Any) -> str:
    while isinstance(step, functools.partial):
        step = step.func
    return clean(getattr(step, "__name__", None) or type(step).__name__, 80)


def label(places: Sequence[Place]) -> str:
    """As in "Resize (step 1 of 2, inside step 3 of 4)". `places` runs from the outermost chain inwards."""
    numbers = ", inside ".join(f"step {place.number} of {place.total}" for place in reversed(places) if place.total)
    return step_name(places[-1].step) + (f" ({numbers})" if numbers else "")


def advice_on(step: Any) -> str | None:
    """A help line for a transform whose settings are known to make shapes differ."""
    size = getattr(step, "size", None)
    size = size[0] if isinstance(size, (list, tuple)) and len(size) == 1 else size
    if step_name(step) == "Resize" and isinstance(size, int):
        return f"Resize({brief(size)}) keeps the aspect ratio: use Resize(({size}, {size})), or crop after it"
    return None


def failing_places(frames: Sequence[FrameType]) -> list[Place]:
    """The steps that were running in a traceback, whose `frames` run from the innermost outwards."""
    places = (current_place(frame, steps) for frame in reversed(frames) if (steps := steps_of(frame)))
    return [place for place in places if place is not None]
