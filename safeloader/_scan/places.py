"""Which samples have which type. What is odd is known only at the end, so this must stay small all the way there."""

from __future__ import annotations

import array
from collections.abc import Sequence

import numpy as np

from .._core.census import ANY, Census
from .._core.fields import FieldPath, FieldType

_ROOM = 100_000  # numbers
_COST_OF_A_TYPE = 50
_VARIED = 0.2


def _joined(runs: Sequence[int]) -> array.array[int]:
    starts, stops = np.sort(np.array(runs, np.int64).reshape(-1, 2), axis=0).T
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    return array.array("q", np.stack([starts[np.r_[0, gaps + 1]], stops[np.r_[gaps, -1]]], axis=1).tobytes())


class Places:
    """For each field and type, runs of positions as a flat array of starts and stops."""

    def __init__(self) -> None:
        self.fields: dict[FieldPath, dict[FieldType, array.array[int]]] = {}
        self.untracked: set[tuple[FieldPath, int, int]] = set()  # path, rank and axis
        self._size, self._room = 0, _ROOM

    @staticmethod
    def runs_of(positions: list[int]) -> Sequence[int]:
        """`positions` ascend."""
        if positions[-1] - positions[0] + 1 == len(positions):
            return positions[0], positions[-1] + 1
        runs = [edge for position in positions for edge in (position, position + 1)]
        return _joined(runs) if len(positions) > 32 else runs

    def add(self, path: FieldPath, field_type: FieldType, runs: Sequence[int]) -> None:
        field_types = self.fields.setdefault(path, {})
        if field_type not in field_types:
            field_types[field_type] = array.array("q")
            self._size += _COST_OF_A_TYPE
        field_types[field_type].extend(runs)
        self._size += len(runs)

    def merge(self, other: Places, census: Census) -> None:
        self.untracked |= other.untracked
        for path, field_types in other.fields.items():
            for field_type, runs in field_types.items() if path in census.fields else ():
                self.add(path, field_type, runs)
        if self._size > self._room:
            self._compact(census)

    def _compact(self, census: Census) -> None:
        """Stop telling sizes apart on the axes where none is common, so that neighbouring runs join."""
        fields, self.fields, self._size = self.fields, {}, 0
        for path, field_types in fields.items():
            for (rank, axis), sizes in census.fields[path].sizes.items():
                if sizes and sizes.total() > 1000 and max(sizes.values()) < _VARIED * sizes.total():
                    self.untracked.add((path, rank, axis))
            groups: dict[FieldType, array.array[int]] = {}
            for field_type, runs in field_types.items():
                groups.setdefault(self.loosened(path, field_type), array.array("q")).extend(runs)
            for field_type, runs in groups.items():
                self.add(path, field_type, _joined(runs))
        self._room = 2 * self._size + _ROOM

    def loosened(self, path: FieldPath, field_type: FieldType, free: Sequence[int] = ()) -> FieldType:
        """The type with `ANY` for the size of each axis that is `free`, or is no longer tracked."""
        if not (shape := field_type.shape):
            return field_type
        loose = [axis in free or (path, len(shape), axis) in self.untracked for axis in range(len(shape))]
        return field_type._replace(shape=tuple(ANY if is_loose else size for is_loose, size in zip(loose, shape)))

    def positions(self, path: FieldPath, field_type: FieldType) -> list[int]:
        runs = self.fields[path][field_type]
        return [position for start, stop in zip(runs[::2], runs[1::2]) for position in range(start, stop)]
