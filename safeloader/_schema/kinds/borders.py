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
_FEWEST_CLASSES = 3  # One or two may be real rings, such as the wall of a cell.


class Interpolation(NamedTuple):
    """The signs that a mask was interpolated."""

    classes: int  # how many different values the steps have
    is_beyond_chance: bool  # Slivers of real classes can give weak signs in a few masks.


class _Runs(NamedTuple):
    """The runs of equal values along one axis."""

    steps: Numbers  # the value of each short run that lies between its neighbours' values
    consecutive: int  # steps such as the 4 in 3, 4, 5
    peaks: int  # the other short runs
    jumps: int  # borders between long runs that had room for a step, and have none


def interpolation_in(mask: Numbers) -> Interpolation | None:
    """Return the signs of interpolation in a mask of whole numbers, or None if they are too few."""
    axes = [_runs_along(mask, axis) for axis, size in enumerate(mask.shape) if size >= _SHORTEST_ROW]
    steps = sum(len(runs.steps) for runs in axes)
    peaks = sum(runs.peaks for runs in axes)
    jumps = sum(runs.jumps for runs in axes)
    if steps < max(_FEWEST_STEPS, 2 * peaks, 0.15 * jumps):
        return None
    classes = len(np.unique(np.concatenate([runs.steps for runs in axes])))
    if classes < _FEWEST_CLASSES:
        return None
    consecutive = sum(runs.consecutive for runs in axes)
    has_one_direction = max(len(runs.steps) for runs in axes) >= 0.7 * steps
    if has_one_direction and consecutive >= 0.7 * steps:  # Layers, as of a retina, are numbered in their order.
        return None
    is_strong = steps >= 5 * _FEWEST_STEPS + 6 * peaks + jumps
    return Interpolation(classes, is_strong and classes >= 2 * _FEWEST_CLASSES and consecutive < 0.7 * steps)


def _runs_along(mask: Numbers, axis: int) -> _Runs:
    rows = np.moveaxis(mask, axis, -1)
    stride = int(np.ceil((mask.size / _MOST_PIXELS) ** (1 / (mask.ndim - 1))))
    rows = rows[(slice(None, None, stride),) * (mask.ndim - 1)].reshape(-1, mask.shape[axis])
    is_a_start = np.ones(rows.shape, bool)
    is_a_start[:, 1:] = rows[:, 1:] != rows[:, :-1]
    starts = np.flatnonzero(is_a_start)
    values = rows.reshape(-1)[starts].astype(np.float64)
    is_short = np.diff(starts, append=rows.size) <= _LONGEST_STEP

    rises = np.diff(values)
    rises[starts[1:] % rows.shape[1] == 0] = 0  # The end of a row is no border.
    turns = (rises[:-1] * rises[1:]) * is_short[1:-1]
    is_a_jump = (np.abs(rises) > 1) & ~is_short[:-1] & ~is_short[1:]
    return _Runs(values[1:-1][turns > 0], int((turns == 1).sum()), int((turns < 0).sum()), int(is_a_jump.sum()))
