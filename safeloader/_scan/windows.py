"""`scan(against=)`: finds sliding windows of one series that overlap between the splits.

A window is a view of a larger array, its series. Two windows of one layout share values if one starts a whole number of
steps after the other, and fewer than it has. A split by time shares some context at its border, and is right. So a
window counts only if it overlaps both an earlier and a later window of the other split. One shared step is no overlap:
a block of a language model ends with the first token of the next, as its last target.
"""

from __future__ import annotations

import array
import bisect
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import array_on
from .._core.datasets import holdings
from .._core.fields import ARRAYS
from .._core.findings import Finding
from .._core.unwrap import innermost_datasets
from .digests import digest

Numbers = np.ndarray[Any, Any]

# A series is known by so many of its bytes, since its address differs between processes and is used again once freed.
_BYTES_OF_A_SERIES = 512
_FEWEST_DISTINCT_BYTES = 8


class Layout(NamedTuple):
    """The shape of a window, and its strides in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


# For each layout, two numbers of each window, end to end: the fingerprint of its series, and where in that it starts.
Windows = dict[Layout, "array.array[int]"]


class _Series(NamedTuple):
    """The memory of an array that windows are cut from."""

    address: int
    size: int  # bytes
    fingerprint: int  # It is 0 for a series that is mostly blank, since another could pass for it.


class WindowFinder:
    """Tells where in its series the largest array of a sample lies, in one worker."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def add(self, value: Any, windows: Windows) -> None:
        """Add `value` to the `windows`, if it is a view of a larger array."""
        view = _as_view(value)
        if view is None or view.size < 2:
            return
        address = _address(view)
        series = self._held_around(address)
        if series is None:
            memory = _memory_of(value)
            if memory is None or memory.size <= view.nbytes:
                return
            series = _series_of(memory)
        if series.fingerprint:
            numbers = windows.setdefault(Layout(view.shape, view.strides), array.array("Q"))
            numbers.extend((series.fingerprint, address - series.address))

    def _held_around(self, address: int) -> _Series | None:
        """Return the dataset's array at this address. `torch.from_numpy` of a slice keeps no link to that."""
        number = bisect.bisect_right(self._held, address, key=operator.attrgetter("address")) - 1
        if number >= 0 and address < self._held[number].address + self._held[number].size:
            return self._held[number]
        return None

    @functools.cached_property
    def _held(self) -> list[_Series]:
        """The dataset's arrays, by address."""
        # They are kept alive, so that no other array gets their addresses.
        self._memories = [each for each in map(_memory_of, _arrays_of(self._dataset)) if each is not None]
        return sorted(map(_series_of, self._memories))


def _series_of(memory: Numbers) -> _Series:
    step = (memory.size // _BYTES_OF_A_SERIES) | 1  # An odd step does not stay in one byte of each number.
    some_bytes = memory[::step].tobytes()
    fingerprint = 0
    if len(set(some_bytes)) >= _FEWEST_DISTINCT_BYTES:
        fingerprint = digest([memory.size.to_bytes(8, "little"), some_bytes])
    return _Series(_address(memory), memory.size, fingerprint)


def _arrays_of(dataset: Any) -> Iterator[Any]:
    for inner in innermost_datasets(dataset):
        values = [value for _, _, value in holdings(inner)]
        values += vars(type(inner)).values()
        yield from (value for value in values if issubclass(type(value), ARRAYS))


def _address(values: Numbers) -> int:
    return int(values.__array_interface__["data"][0])


def _as_view(value: Any) -> Numbers | None:
    """Return an array on the very memory of `value`, or None if there can be none."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return None
        return value
    if type(value) is not torch.Tensor or not value.is_cpu or value.is_nested or value.layout is not torch.strided:
        return None
    try:
        return array_on(value)
    except TypeError:  # NumPy lacks this dtype.
        return None


def _memory_of(value: Any) -> Numbers | None:
    """Return all the bytes of the array that `value` is a view of, or else its own."""
    if _as_view(value) is None:
        return None
    owner = value
    # The base of a `sliding_window_view` is no array, but leads to one.
    while value is not None and not isinstance(owner, torch.Tensor):
        value = getattr(value, "base", None)
        if isinstance(value, ARRAYS):
            owner = value
    if isinstance(owner, torch.Tensor):
        return array_on(torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner.untyped_storage()))
    if not owner.flags.forc or owner.dtype.hasobject:
        return None
    return np.asarray(owner).ravel("K").view(np.uint8)


# Comparing two splits


def overlapping_windows(ours: Windows, theirs: Windows) -> Finding | None:
    """Return one finding about the dataset if the splits' windows are interleaved. No one window is to blame."""
    our_number = 0
    their_number = 0
    for layout in ours.keys() & theirs.keys():
        our_number += _count_enclosed(ours[layout], theirs[layout], layout)
        their_number += _count_enclosed(theirs[layout], ours[layout], layout)
    if not our_number and not their_number:
        return None
    return interleaved_splits(our_number, their_number)


def interleaved_splits(our_number: int, their_number: int) -> Finding:
    """Return the finding for splits in which so many windows lie between two of the opposite split."""
    problem = (
        f"the splits are windows of one series, and they overlap: at least {our_number:,} scanned windows and "
        f"{their_number:,} of the other split share steps with windows of the opposite split, before and after them"
    )
    advice = (
        "split the series by time, and cut each part into windows; a random split of windows trains on held-out steps"
    )
    return Finding("split-overlap", problem, "warning", help=(advice,))


def _count_enclosed(ours: array.array[int], theirs: array.array[int], layout: Layout) -> int:
    """Return how many of our windows overlap both an earlier and a later one of theirs, along any one axis."""
    series, starts = np.frombuffer(theirs + ours, np.int64).reshape(-1, 2).T
    is_theirs = np.arange(len(starts)) < len(theirs) // 2
    is_enclosed = np.zeros(len(starts), bool)
    for size, stride in zip(layout.shape, layout.strides):
        if size < 2 or stride == 0:
            continue
        steps, phases = np.divmod(starts, abs(stride))
        has_an_earlier = _follows_closely(series, phases, steps, is_theirs, size - 1)
        has_a_later = _follows_closely(series, phases, -steps, is_theirs, size - 1)
        is_enclosed |= has_an_earlier & has_a_later
    return int(np.count_nonzero(is_enclosed & ~is_theirs))


def _follows_closely(series: Numbers, phases: Numbers, steps: Numbers, is_theirs: Numbers, size: int) -> Numbers:
    """Return, for each of our windows, whether one of theirs starts before it, by fewer than `size` steps."""
    order = np.lexsort((is_theirs, steps, phases, series))  # Of two windows with one start, ours comes first.
    last_of_theirs = np.maximum.accumulate(np.where(is_theirs[order], np.arange(len(order)), -1))
    before = order[last_of_theirs]
    is_in_line = (series[before] == series[order]) & (phases[before] == phases[order])
    follows = np.zeros(len(order), bool)
    follows[order] = (last_of_theirs >= 0) & is_in_line & (steps[order] - steps[before] < size)
    return follows
