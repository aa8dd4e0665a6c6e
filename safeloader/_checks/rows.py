"""Which sample each row of a custom collate's batch came from.

A collate may reorder its samples, so a row's place proves nothing. A row is tied to a sample only by a field that the
collate passed on, and in which no other sample of the batch is the same.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import ARRAYS, bounded_walk, children, is_wide
from .._schema.values import as_numpy

Column = Sequence[Any]  # one field of all the samples
Order = list[int | None]  # for each row, its sample's place among those that the collate was given, or None

_MOST_COLUMNS, _DEEPEST = 12, 2
_LONGEST_LINE = 2048  # values
_MOST_SEARCHES = 3
_SCALARS = frozenset({int, float, bool, str})


class _Padding(NamedTuple):
    """One way in which a field of the batch may have been made from a column of the samples."""

    column: int
    field: int
    batch_axis: int
    direction: int  # 1 where the padding is at the end, and -1 where it is at the start


class RowFinder:
    """Ties the rows of one collate's batches to their samples. It remembers which padded field gave the proof."""

    def __init__(self) -> None:
        self._padding: _Padding | None = None
        self._failed_searches = 0

    def order(self, columns: list[Column], batch: Any) -> Order:
        """`columns` are the result of `columns_of` for the samples that the collate was given."""
        size = len(columns[0])
        if size == 1:
            return [0]
        fields = [value for _, value, _ in bounded_walk(batch, size)]
        order = _order_by_labels(columns, fields)
        if None not in order:
            return order
        arrays = [field for field in fields if isinstance(field, ARRAYS) and field.ndim > 1]
        return _combined(order, self._order_by_values(columns, arrays[:_MOST_COLUMNS]))

    def _order_by_values(self, columns: list[Column], arrays: list[Any]) -> Order:
        paddings: list[_Padding] = []
        if self._padding is not None:
            paddings.append(self._padding)
        if self._failed_searches < _MOST_SEARCHES:
            choices = itertools.product(range(len(columns)), range(len(arrays)), (0, 1), (1, -1))
            paddings += itertools.starmap(_Padding, choices)
        for padding in paddings:
            order = _order_by_padded_field(columns, arrays, padding)
            if any(place is not None for place in order):
                self._padding = padding
                return order
        self._failed_searches += 1
        return [None] * len(columns[0])


def columns_of(samples: Sequence[Any]) -> list[Column]:
    """Return the samples themselves, and then the first few of their fields, each as a column."""
    columns: list[Column] = [tuple(samples)]
    level = columns[:]
    for _ in range(_DEEPEST):
        level = [field for column in level for field in _fields_of(column)]
        columns += level
    return columns[:_MOST_COLUMNS]


def _fields_of(column: Column) -> list[Column]:
    first = column[0]
    if type(first) in _SCALARS or isinstance(first, ARRAYS) or is_wide(first):
        return []
    if type(first) is list and len(first) > _MOST_COLUMNS:
        return []
    types = set(map(type, column))
    if types == {tuple}:
        return list(itertools.islice(zip(*column), _MOST_COLUMNS))
    if types == {dict}:
        rows = column
    elif children(first) and len(types) == 1:
        rows = [children(sample) or {} for sample in column]
    else:
        return []
    keys = itertools.islice(rows[0], _MOST_COLUMNS)
    return [[row.get(key) for row in rows] for key in keys]


def _labels(column: Column) -> list[Hashable]:
    """Return each number or string by its value. Any other object can be known again only as itself."""
    if set(map(type, column)) <= _SCALARS:
        return list(column)
    if all(isinstance(value, (*ARRAYS, np.generic)) and not value.ndim for value in column):
        return [value.item() for value in column]
    return list(map(id, column))


def _lengths(column: Column) -> list[Hashable]:
    if not isinstance(column[0], (*ARRAYS, list, str)):
        return []
    try:
        return [value.shape[0] if isinstance(value, ARRAYS) else len(value) for value in column]
    except (TypeError, IndexError, RuntimeError):  # One of them has no length.
        return []


def _labels_of_rows(fields: list[Any], size: int) -> Iterator[list[Hashable]]:
    """Yield each field of the batch that has one item for each row."""
    for field in fields:
        if isinstance(field, ARRAYS) and field.ndim and field.shape[0] == size and _has_one_value_a_row(field):
            yield field.reshape(size).tolist()
        elif isinstance(field, (list, tuple)) and len(field) == size:
            yield from map(_labels, columns_of(field))


def _has_one_value_a_row(array: Any) -> bool:
    return all(length == 1 for length in array.shape[1:])


def _order_by_labels(columns: list[Column], fields: list[Any]) -> Order:
    """Find the labels, names and lengths that the batch has from its samples, and match the rows by all of them."""
    size = len(columns[0])
    counting = list(range(size))  # Such a field may be the collate's own numbering.
    row_labels = [labels for labels in _labels_of_rows(fields, size) if labels != counting]
    if not row_labels:
        return [None] * size
    tallies = list(map(collections.Counter, row_labels))
    of_samples, of_rows = [], []
    for labels in (*map(_labels, columns), *map(_lengths, columns)):
        if labels and labels[0] in itertools.chain(*tallies):
            tally = collections.Counter(labels)
            if tally in tallies:
                of_samples.append(labels)
                of_rows.append(row_labels[tallies.index(tally)])
    return _matched(list(zip(*of_samples)), list(zip(*of_rows))) or [None] * size


def _matched(of_samples: Sequence[Hashable], of_rows: Sequence[Hashable]) -> Order:
    """Tie each row to the sample with its key, where just one sample and one row have that key."""
    places = {key: place for place, key in enumerate(of_samples)}
    sample_counts = collections.Counter(of_samples)
    row_counts = collections.Counter(of_rows)
    return [places[key] if sample_counts[key] == row_counts[key] == 1 else None for key in of_rows]


def _order_by_padded_field(columns: list[Column], arrays: list[Any], padding: _Padding) -> Order:
    """Match each row to the sample whose values it begins with. The result is empty unless every row has a match."""
    if padding.column >= len(columns) or padding.field >= len(arrays):
        return []
    column, field = columns[padding.column], arrays[padding.field]
    if not isinstance(column[0], (*ARRAYS, list)) or field.shape[padding.batch_axis] != len(column):
        return []
    array = as_numpy(field)
    if array is None or not array.size:
        return []
    rows = np.moveaxis(array, padding.batch_axis, 0)
    outer_place = (0 if padding.direction == 1 else -1,) * (rows.ndim - 2)
    for place in outer_place:
        rows = rows[:, place]
    row_lines = rows[:, :: padding.direction][:, :_LONGEST_LINE]
    try:
        sample_lines = [_line(value, outer_place, padding.direction, row_lines) for value in column]
    except (TypeError, ValueError, IndexError, OverflowError, RuntimeError):  # This column is no source of the field.
        return []
    ranked = sorted(sample_lines)
    beginnings = []
    for row in row_lines:
        line = row.tobytes()
        longest = ranked[bisect.bisect_right(ranked, line) - 1]
        if not longest or not line.startswith(longest):
            return []
        beginnings.append(longest)
    return _matched(sample_lines, beginnings)


def _line(value: Any, outer_place: tuple[int, ...], direction: int, row_lines: np.ndarray[Any, Any]) -> bytes:
    """Return a sample's values along its last axis, as a row of `row_lines` would hold them."""
    for place in outer_place:
        value = value[place]
    width = row_lines.shape[1]
    values = value[:width] if direction == 1 else value[-width:]
    if isinstance(values, ARRAYS):
        values = values.tolist()
    return np.array(values[::direction], row_lines.dtype).tobytes()


def _combined(one: Order, other: Order) -> Order:
    """Take each row from whichever order knows it. If they disagree, the collate has moved its fields apart."""
    order = [theirs if ours is None else ours for ours, theirs in zip(one, other)]
    known = [place for place in order if place is not None]
    disagree = any(theirs not in (None, place) for place, theirs in zip(order, other))
    if disagree or len(set(known)) < len(known):
        return [None] * len(order)
    return order
