"""Remembers which samples have which type in each field.

Which type is odd is known only at the end of a scan, so this must stay small for millions of samples. Positions are
kept as runs: a flat array of starts and stops.
"""

from __future__ import annotations

import array
from collections.abc import Sequence

import numpy as np

from .._core.census import ANY, Census, FieldCensus
from .._core.fields import FieldPath, FieldType

_ROOM = 100_000  # So many more numbers may be stored before the runs are compacted.
_COST_OF_A_TYPE = 50  # numbers
_FEW_POSITIONS = 32  # Joining the runs of so few costs more than it saves.
# An axis varies freely if it has been seen in so many samples, and no size has this share of them.
_SAMPLES_TO_JUDGE_AN_AXIS = 1000
_COMMON_SHARE = 0.2


class PositionsByType:
    """For each field and type, the positions of the samples that have it."""

    def __init__(self) -> None:
        self.fields: dict[FieldPath, dict[FieldType, array.array[int]]] = {}
        self._free_axes: set[tuple[FieldPath, int, int]] = set()  # Each is a path, a number of axes, and one of those.
        self._size = 0
        self._room = _ROOM

    @staticmethod
    def runs_of(positions: list[int]) -> Sequence[int]:
        """Return ascending `positions` as starts and stops."""
        are_consecutive = positions[-1] - positions[0] + 1 == len(positions)
        if are_consecutive:
            return positions[0], positions[-1] + 1
        runs = [edge for position in positions for edge in (position, position + 1)]
        if len(positions) <= _FEW_POSITIONS:
            return runs
        return _join_neighbours(runs)

    def add(self, path: FieldPath, field_type: FieldType, runs: Sequence[int]) -> None:
        """Note that the samples in these runs have this type."""
        runs_by_type = self.fields.setdefault(path, {})
        if field_type not in runs_by_type:
            runs_by_type[field_type] = array.array("q")
            self._size += _COST_OF_A_TYPE
        runs_by_type[field_type].extend(runs)
        self._size += len(runs)

    def merge(self, other: PositionsByType, census: Census) -> None:
        """Add the positions of other samples, for the fields that the census of all samples has room for."""
        self._free_axes |= other._free_axes
        for path, runs_by_type in other.fields.items():
            if path not in census.fields:
                continue
            for field_type, runs in runs_by_type.items():
                self.add(path, field_type, runs)
        if self._size > self._room:
            self._compact(census)

    def positions(self, path: FieldPath, field_type: FieldType) -> list[int]:
        """Return the positions of the samples that have this type."""
        runs = self.fields[path][field_type]
        return [position for start, stop in zip(runs[::2], runs[1::2]) for position in range(start, stop)]

    def loosened(self, path: FieldPath, field_type: FieldType, free: Sequence[int] = ()) -> FieldType:
        """Return the type with `ANY` for the size of each axis that is `free`, or whose sizes are no longer kept."""
        if not field_type.shape:
            return field_type
        shape = list(field_type.shape)
        for axis in range(len(shape)):
            if axis in free or (path, len(shape), axis) in self._free_axes:
                shape[axis] = ANY
        return field_type._replace(shape=tuple(shape))

    def _compact(self, census: Census) -> None:
        """Stop telling sizes apart on the axes where none is common, so that neighbouring runs join."""
        fields = self.fields
        self.fields = {}
        self._size = 0
        for path, runs_by_type in fields.items():
            self._note_free_axes(path, census.fields[path])
            merged: dict[FieldType, array.array[int]] = {}
            for field_type, runs in runs_by_type.items():
                merged.setdefault(self.loosened(path, field_type), array.array("q")).extend(runs)
            for field_type, runs in merged.items():
                self.add(path, field_type, _join_neighbours(runs))
        self._room = 2 * self._size + _ROOM

    def _note_free_axes(self, path: FieldPath, field: FieldCensus) -> None:
        for (rank, axis), sizes in field.sizes.items():
            samples = sizes.total()
            if samples > _SAMPLES_TO_JUDGE_AN_AXIS and max(sizes.values()) < _COMMON_SHARE * samples:
                self._free_axes.add((path, rank, axis))


def _join_neighbours(runs: Sequence[int]) -> array.array[int]:
    """Return the runs in order, with each that ends where the next begins joined to that."""
    starts, stops = np.sort(np.array(runs, np.int64).reshape(-1, 2), axis=0).T
    before_gaps = np.flatnonzero(starts[1:] != stops[:-1])
    joined_starts = starts[np.r_[0, before_gaps + 1]]
    joined_stops = stops[np.r_[before_gaps, -1]]
    return array.array("q", np.stack([joined_starts, joined_stops], axis=1).tobytes())
