"""Recognising a chain of transforms, such as a `Compose` or a `Sequential`, from its running frame."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._core.text import brief, clean

CALLS = ("__call__", "_wrapped_call_impl")  # the first frame in the call of an object, and of a module


class ChainEntry(NamedTuple):
    """A transform, and where it is in its chain. Both numbers are 0 for one that the dataset calls by itself."""

    transform: Any
    number: int  # counted from 1
    total: int


def chain_run_by(frame: FrameType) -> list[Any]:
    """Return the transforms of the chain that this frame runs. The list is empty if it runs none."""
    function = frame.f_code.co_name
    if function not in ("__call__", "forward"):
        return []

    owner = frame.f_locals.get("self")
    if isinstance(owner, torch.nn.Sequential):
        if function == "forward":
            return list(owner)
        return []

    attributes = getattr(owner, "__dict__", {})
    submodules = attributes.get("_modules", {})
    chain = attributes.get("transforms", submodules.get("transforms"))
    if isinstance(chain, (list, tuple, torch.nn.ModuleList)):
        return list(chain)
    return []


def is_chain(transform: Any) -> bool:
    """Return True for a transform that only runs others."""
    if isinstance(transform, torch.nn.Sequential):
        return True
    return isinstance(getattr(transform, "transforms", None), (list, tuple))


def _without_partials(transform: Any) -> Any:
    while isinstance(transform, functools.partial):
        transform = transform.func
    return transform


def is_call_of(frame: FrameType, transform: Any) -> bool:
    """Return True if `frame` is the first frame of a call of `transform`."""
    transform = _without_partials(transform)
    if hasattr(transform, "__code__"):
        return frame.f_code is transform.__code__
    return frame.f_code.co_name in CALLS and frame.f_locals.get("self") is transform


def current_entry(frame: FrameType, chain: Sequence[Any]) -> ChainEntry | None:
    """Return the transform that the loop variable in a chain's frame points to."""
    held = {id(value) for value in frame.f_locals.values()}
    for number, transform in enumerate(chain, 1):
        if id(transform) in held:
            return ChainEntry(transform, number, len(chain))
    return None


def entry_called_by(frame: FrameType, chain: Sequence[Any]) -> ChainEntry | None:
    """Return the transform of a chain whose call begins with `frame`, for a chain that has no loop of its own."""
    for number, transform in enumerate(chain, 1):
        if is_call_of(frame, transform):
            return ChainEntry(transform, number, len(chain))
    return None


def running_entries(frames: Sequence[FrameType]) -> list[ChainEntry]:
    """Return the transforms that were running in a traceback, outermost first. `frames` has the innermost first."""
    entries = []
    awaited: list[Any] = []  # a chain whose running transform shows only in a later frame
    for frame in reversed(frames):
        entry = entry_called_by(frame, awaited)
        if entry is not None:
            entries.append(entry)
            awaited = []

        chain = chain_run_by(frame)
        if not chain:
            continue
        entry = current_entry(frame, chain)
        if entry is None:
            awaited = chain
        else:
            entries.append(entry)
    return entries


def name_of(transform: Any) -> str:
    """Return the name of a transform's function or class."""
    transform = _without_partials(transform)
    name = getattr(transform, "__name__", None) or type(transform).__name__
    return clean(name, 80)


def describe(entries: Sequence[ChainEntry]) -> str:
    """Return words such as "Resize (step 1 of 2, inside step 3 of 4)". The outermost of `entries` comes first."""
    name = name_of(entries[-1].transform)
    positions = [f"step {entry.number} of {entry.total}" for entry in reversed(entries) if entry.total]
    if not positions:
        return name
    return f"{name} ({', inside '.join(positions)})"


def advice_on(transform: Any) -> str | None:
    """Return a help line for a transform whose settings are known to make shapes differ."""
    size = getattr(transform, "size", None)
    if isinstance(size, (list, tuple)) and len(size) == 1:
        size = size[0]
    if name_of(transform) == "Resize" and isinstance(size, int):
        return f"Resize({brief(size)}) keeps the aspect ratio: use Resize(({size}, {size})), or crop after it"
    return None
