"""Telling from the borders in a mask of class numbers whether it was interpolated.

Along a row, interpolation puts a few pixels between two regions, with values between theirs: a step. A thin class makes
short runs too, but these lie above or below both neighbours at least as often, and have few different values.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .reading import Numbers

_LONGEST_STEP = 3  # pixels
_SHORTEST_ROW = 8
_MOST_PIXELS = 2**18  # for each axis
_FEWEST_STEPS = 8
_MANY_CLASSES = 6


class Interpolation(NamedTuple):
    """The signs that a mask was interpolated."""

    classes: int  # how many different values the steps have
    is_beyond_chance: bool  # Slivers of real classes can give weak signs in a few masks.


class _Runs(NamedTuple):
    """The runs of equal values along one axis."""

    steps: Numbers  # the value of each short run that lies between its neighbours' values
    single: int  # steps of one pixel
    consecutive: int  # steps such as the 4 in 3, 4, 5
    peaks: int  # the other short runs
    bands: int  # runs that would be steps, but are up to twice too long
    jumps: int  # borders between long runs that had room for a step, and have none


def interpolation_in(mask: Numbers) -> Interpolation | None:
    """Return the signs of interpolation in a mask of whole numbers, or None if they are too few."""
    axes = [_runs_along(mask, axis) for axis, size in enumerate(mask.shape) if size >= _SHORTEST_ROW]
    steps = sum(len(runs.steps) for runs in axes)
    peaks = sum(runs.peaks for runs in axes)
    jumps = sum(runs.jumps for runs in axes)
    if steps < max(_FEWEST_STEPS, 2 * peaks, 0.15 * jumps):
        return None
    _, counts = np.unique(np.concatenate([runs.steps for runs in axes]), return_counts=True)
    if _may_be_walls(axes, counts):
        return None
    are_in_order = sum(runs.consecutive for runs in axes) >= 0.7 * steps
    if are_in_order and _may_be_layers(axes, steps):
        return None
    is_strong = steps >= 5 * _FEWEST_STEPS + 6 * peaks + jumps
    return Interpolation(len(counts), is_strong and len(counts) >= _MANY_CLASSES and not are_in_order)


def _may_be_walls(axes: list[_Runs], counts: Numbers) -> bool:
    """Return True if the steps may be a real ring, such as the wall of a cell. `counts` are those of each class."""
    if len(counts) != 2:
        return len(counts) == 1
    steps = counts.sum()
    return bool(counts.min() < 0.2 * steps or sum(runs.single for runs in axes) < 0.8 * steps)


def _may_be_layers(axes: list[_Runs], steps: int) -> bool:
    """Return True for layers, as of a retina, which have one direction, and for grades, which vary in width."""
    has_one_direction = max(len(runs.steps) for runs in axes) >= 0.7 * steps
    skips_no_class = sum(runs.consecutive for runs in axes) >= 0.95 * steps
    varies_in_width = sum(runs.bands for runs in axes) >= 0.1 * steps
    return has_one_direction or (skips_no_class and varies_in_width)


def _runs_along(mask: Numbers, axis: int) -> _Runs:
    rows = np.moveaxis(mask, axis, -1)
    stride = int(np.ceil((mask.size / _MOST_PIXELS) ** (1 / (mask.ndim - 1))))
    rows = rows[(slice(None, None, stride),) * (mask.ndim - 1)].reshape(-1, mask.shape[axis])
    is_a_start = np.ones(rows.shape, bool)
    is_a_start[:, 1:] = rows[:, 1:] != rows[:, :-1]
    starts = np.flatnonzero(is_a_start)
    values = rows.reshape(-1)[starts].astype(np.float64)
    lengths = np.diff(starts, append=rows.size)
    is_short = lengths <= _LONGEST_STEP

    rises = np.diff(values)
    rises[starts[1:] % rows.shape[1] == 0] = 0  # The end of a row is no border.
    turns = rises[:-1] * rises[1:]  # above 0 for a run between its neighbours' values
    is_a_step = (turns > 0) & is_short[1:-1]
    is_a_jump = (np.abs(rises) > 1) & ~is_short[:-1] & ~is_short[1:]
    return _Runs(
        steps=values[1:-1][is_a_step],
        single=int((is_a_step & (lengths[1:-1] == 1)).sum()),
        consecutive=int((is_a_step & (turns == 1)).sum()),
        peaks=int(((turns < 0) & is_short[1:-1]).sum()),
        bands=int(((turns > 0) & ~is_a_step & (lengths[1:-1] <= 2 * _LONGEST_STEP)).sum()),
        jumps=int(is_a_jump.sum()),
    )
