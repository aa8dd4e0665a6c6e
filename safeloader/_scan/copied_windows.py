"""`scan(against=)`: finds overlapping windows by their values, where they are copies and no views of their series.

Each window gives an anchor: the run of a few steps that begins at its step with the lowest hash. Windows that overlap
widely often choose the same run, and its place in each tells which of them is the earlier.
"""

from __future__ import annotations

import array
from typing import Any

import numpy as np

from .._core.arrays import as_numpy, without_masked
from .._core.findings import Finding
from .digests import digest
from .windows import interleaved_splits

Numbers = np.ndarray[Any, Any]

_STEPS_OF_AN_ANCHOR = 8
_FEWEST_DISTINCT_STEPS = 6
_MOST_VALUES = 1 << 18
_ODD_MULTIPLIER = np.uint32(0x9E3779B1)  # It makes the lowest hash independent of a trend in the series.
# Unrelated samples may share a run now and then, so it takes this many windows, and this share of one split.
_FEWEST_ENCLOSED = 3
_LEAST_SHARE = 0.05


def add_anchors(value: Any, anchors: array.array[int]) -> None:
    """Add two numbers for each axis of `value` that may be time: its anchor's fingerprint, and where that begins."""
    if value is None:
        return
    values = as_numpy(without_masked(value))
    # Whole numbers may be tokens, and unrelated texts share phrases.
    if values is None or values.dtype.kind != "f" or values.size > _MOST_VALUES:
        return
    values = np.atleast_2d(values.squeeze())
    if values.ndim > 2 or max(values.shape) < _STEPS_OF_AN_ANCHOR + 2:
        return
    with np.errstate(all="ignore"):
        bits = values.astype(np.float32).view(np.uint32)
    hashes = (bits ^ (bits >> 15)) * _ODD_MULTIPLIER
    for axis in (0, 1):
        if values.shape[axis] < _STEPS_OF_AN_ANCHOR + 2:
            continue
        steps = hashes.sum(axis=1 - axis, dtype=np.uint32)
        place = int(steps[: len(steps) - _STEPS_OF_AN_ANCHOR + 1].argmin())
        run = steps[place : place + _STEPS_OF_AN_ANCHOR]
        if len(set(run.tolist())) >= _FEWEST_DISTINCT_STEPS:
            anchors.extend((digest([bytes([axis]), run.tobytes()]), place))


def overlapping_copies(ours: array.array[int], theirs: array.array[int]) -> Finding | None:
    """Return one finding about the dataset if the anchors show that the splits' windows are interleaved."""
    table = np.frombuffer(ours + theirs, np.uint64).reshape(-1, 2)
    is_ours = np.arange(len(table)) < len(ours) // 2
    _, runs = np.unique(table[:, 0], return_inverse=True)
    places = table[:, 1].astype(np.int64)

    # A run that two samples have in the same place recurs in the data, as in a periodic signal, and marks no moment.
    pairs, counts = np.unique(np.stack([runs, places], axis=1), axis=0, return_counts=True)
    is_telling = ~np.isin(runs, pairs[counts > 1, 0])

    our_number = _count_enclosed(runs, places, is_ours & is_telling, ~is_ours)
    their_number = _count_enclosed(runs, places, ~is_ours & is_telling, is_ours)
    for number, is_in_split in ((our_number, is_ours), (their_number, ~is_ours)):
        if number >= max(_FEWEST_ENCLOSED, _LEAST_SHARE * np.count_nonzero(is_in_split)):
            return interleaved_splits(our_number, their_number)
    return None


def _count_enclosed(runs: Numbers, places: Numbers, is_counted: Numbers, is_opposite: Numbers) -> int:
    """Return how many counted windows have a run that the opposite split has at both a lower and a higher place."""
    lowest = np.full(len(runs), _MOST_VALUES)
    highest = np.full(len(runs), -1)
    np.minimum.at(lowest, runs[is_opposite], places[is_opposite])
    np.maximum.at(highest, runs[is_opposite], places[is_opposite])
    return int(np.count_nonzero(is_counted & (lowest[runs] < places) & (places < highest[runs])))
