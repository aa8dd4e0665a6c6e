"""Which sample each row of a custom collate's batch came from.

A collate may reorder its samples, so a row's place proves nothing. A row is tied to a sample only by a field that the
collate passed on, and in which no other sample of the batch is the same.

While a guard is on, this runs for every batch whose proof `deferred_rows.py` cannot put off. That is why whole columns
go through `map`, `zip` and NumPy here, and why next to nothing loops over the samples in Python.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import as_numpy
from .._core.fields import ARRAYS, FieldPath, children, is_wide, value_at, walk
from .columns import Column

Values = np.ndarray[Any, Any]
Order = list[int | None]  # For each row, its sample's place among those that the collate was given, or None.
_Labels = tuple[Sequence[Hashable], Sequence[Hashable]]  # Those of the samples, and those of the rows.

_MOST_COLUMNS = 12
_DEEPEST = 2  # The levels of a sample whose fields become columns.
_COMPARED = 16  # About so many values of each row are compared.
_MOST_SEARCHES = 3
_SEQUENCES = (*ARRAYS, list)
_SETTLED_AFTER = 8  # One padded field must match in so many batches in a row.
_SCALARS = frozenset({int, float, bool, str})


class Padding(NamedTuple):
    """One way in which a field of the batch may have been made from a column of the samples."""

    column: int
    field: FieldPath
    batch_axis: int
    direction: int  # It is 1 where the padding is at the end, and -1 where it is at the start.


class RowFinder:
    """Ties the rows of one collate's batches to their samples. It remembers which padded field gave the proof."""

    def __init__(self) -> None:
        self.padding: Padding | None = None
        self._failed_searches = 0
        self._matches_in_a_row = 0

    @property
    def is_settled(self) -> bool:
        """True once a padded field has matched for some batches in a row, or the search for one has been given up."""
        if self.padding is None:
            return self._failed_searches == _MOST_SEARCHES
        return self._matches_in_a_row >= _SETTLED_AFTER

    def order(self, columns: list[Column], batch: Any) -> Order:
        """Return the sample of each row of the batch, or None for a row that nothing proves.

        `columns` are the result of `columns_of` for the samples that the collate was given. A padded field is tried
        first, and labels, names and lengths fill in the rows that it leaves open.
        """
        size = len(columns[0])
        if size == 1:
            return [0]
        order: Order = []
        if self.padding is not None:
            order = order_by_padded_field(columns, batch, self.padding)
        if order:
            self._matches_in_a_row += 1
        else:
            self._matches_in_a_row = 0
        if order and None not in order:
            return order
        fields = {path: value for path, value, _ in walk(batch, bounded=True, samples=size)}
        if not order:
            order = self._search_for_a_padded_field(columns, batch, fields)
        return combined(order, order_by_labels(_labels_in_fields(columns, list(fields.values())), size))

    def _search_for_a_padded_field(self, columns: list[Column], batch: Any, fields: dict[FieldPath, Any]) -> Order:
        """Return the order that some padded field proves. After a few batches without one, the search is given up."""
        unknown: Order = [None] * len(columns[0])
        if self._failed_searches == _MOST_SEARCHES:
            return unknown
        paths = [path for path, field in fields.items() if isinstance(field, ARRAYS) and field.ndim > 1]
        for column, path in itertools.product(range(len(columns)), paths[:_MOST_COLUMNS]):
            match = find_padding(columns, batch, column, path)
            if match is not None:
                self.padding, order = match
                return order
        self._failed_searches += 1
        return unknown


def find_padding(columns: list[Column], batch: Any, column: int, path: FieldPath) -> tuple[Padding, Order] | None:
    """Return how the batch's field at `path` is this column padded, and the order that this proves, if any."""
    matches = []
    for batch_axis, direction in itertools.product((0, 1), (1, -1)):
        padding = Padding(column, path, batch_axis, direction)
        order = order_by_padded_field(columns, batch, padding)
        if order:
            matches.append((padding, order))
    if not matches:
        return None
    padding, order = matches[0]
    # Constant values match any field, and a few small numbers may match by chance in several ways.
    if set(order) == {None} or any(other != order for _, other in matches):
        return None
    return padding, order


def columns_of(samples: Sequence[Any]) -> list[Column]:
    """Return the samples themselves, and then the first few of their fields, each as a column."""
    columns: list[Column] = [tuple(samples)]
    level = columns[:]
    for _ in range(_DEEPEST):
        level = [field for column in level for field in _fields_of(column)]
        columns += level
    return columns[:_MOST_COLUMNS]


def _fields_of(column: Column) -> list[Column]:
    """Return a column for each of the first few fields inside this one. There are none if its values are leaves.

    Plain tuples and dicts do not go through `children`, which for 64 samples takes 70 to 90 µs where this takes 5 to 9.
    """
    first = column[0]
    if type(first) in _SCALARS or isinstance(first, ARRAYS):
        return []
    if type(first) is list and len(first) > _MOST_COLUMNS:
        return []
    types = set(map(type, column))
    if types == {tuple}:
        return list(itertools.islice(zip(*column), _MOST_COLUMNS))
    if is_wide(first):
        return []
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


def lengths_of(column: Column) -> list[int]:
    """Return the length of each value along its first axis, or an empty list if one has none."""
    try:
        if isinstance(column[0], ARRAYS):
            return [value.shape[0] for value in column]
        if isinstance(column[0], (list, str)):
            return list(map(len, column))
    except (AttributeError, TypeError, IndexError, RuntimeError):
        return []
    return []


def _labels_of_rows(fields: list[Any], size: int) -> Iterator[list[Hashable]]:
    """Yield each field of the batch that has one item for each row."""
    for field in fields:
        if isinstance(field, ARRAYS) and has_one_value_a_row(field, size):
            yield field.reshape(size).tolist()
        elif isinstance(field, (list, tuple)) and len(field) == size:
            yield from map(_labels, columns_of(field))


def has_one_value_a_row(array: torch.Tensor | Values, size: int) -> bool:
    if array.ndim == 0 or array.shape[0] != size:
        return False
    return all(length == 1 for length in array.shape[1:])


def order_by_labels(pairs: list[_Labels], size: int) -> Order:
    """Match the rows by all of the labels, names and lengths that the batch has from its samples."""
    if not pairs:
        return [None] * size
    of_samples, of_rows = zip(*pairs)
    return _matched(list(zip(*of_samples)), list(zip(*of_rows)))


def labels_in_both(columns: list[Column], batch: Any) -> list[_Labels]:
    """Return the labels, names and lengths that the batch has from its samples, in the order of each."""
    fields = [value for _, value, _ in walk(batch, bounded=True, samples=len(columns[0]))]
    return _labels_in_fields(columns, fields)


def _labels_in_fields(columns: list[Column], fields: list[Any]) -> list[_Labels]:
    candidates: Iterable[Sequence[Hashable]] = itertools.chain(map(_labels, columns), map(lengths_of, columns))
    return paired_labels(candidates, _labels_of_rows(fields, len(columns[0])))


def paired_labels(candidates: Iterable[Sequence[Hashable]], of_fields: Iterable[list[Hashable]]) -> list[_Labels]:
    """Return each of the samples' `candidates` that a field of the batch holds in some order, with that field."""
    # A field that counts from 0 may be the collate's own numbering.
    row_labels = [labels for labels in of_fields if labels != list(range(len(labels)))]
    if not row_labels:
        return []
    tallies = list(map(collections.Counter, row_labels))
    pairs: list[_Labels] = []
    for labels in candidates:
        if not labels or labels[0] not in itertools.chain(*tallies):
            continue  # Most columns are ruled out by their first label, which spares counting them.
        tally = collections.Counter(labels)
        fields_alike = [of_a_field for of_a_field, its_tally in zip(row_labels, tallies) if its_tally == tally]
        # A second field with these labels in another order, such as negatives, leaves it open which is the rows'.
        if fields_alike and fields_alike.count(fields_alike[0]) == len(fields_alike):
            pairs.append((labels, fields_alike[0]))
    return pairs


def _matched(of_samples: Sequence[Hashable], of_rows: Sequence[Hashable]) -> Order:
    """Tie each row to the sample with its key, where just one sample and one row have that key."""
    places = {key: place for place, key in enumerate(of_samples)}
    sample_counts = collections.Counter(of_samples)
    row_counts = collections.Counter(of_rows)
    return [places[key] if sample_counts[key] == row_counts[key] == 1 else None for key in of_rows]


def order_by_padded_field(columns: list[Column], batch: Any, padding: Padding) -> Order:
    """Match the rows by a few values at places that all the samples have. The result is empty unless all match."""
    try:
        column = columns[padding.column]
        rows = as_numpy(value_at(batch, padding.field))
        if rows is None or rows.shape[padding.batch_axis] != len(column) or not isinstance(column[0], _SEQUENCES):
            return []
        of_samples, of_rows = _values_to_compare(column, rows.swapaxes(0, padding.batch_axis), padding.direction)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):  # The field is not made in this way.
        return []
    if of_samples == of_rows and len(set(of_rows)) == len(of_rows):  # Most collates keep the order.
        return list(range(len(of_rows)))
    without_a_row = set(of_samples).difference(of_rows)
    if without_a_row <= {None}:
        return _matched(of_samples, of_rows)
    return []


def _values_to_compare(column: Column, rows: Values, direction: int) -> tuple[list[bytes | None], list[bytes]]:
    """Return the values at the same places of each sample and each row, along one line of the last axis.

    The places are spread over the shortest sample, since texts often begin alike. An empty sample has None.
    """
    edge = 0 if direction == 1 else -1  # The line that has no padding.
    while rows.ndim > 2:
        rows = rows[:, edge]
        column = [value[edge] for value in column]
    joined, lengths = _joined(column)
    common_length = min(min(filter(None, lengths)), rows.shape[1])
    places = np.arange(common_length - 1, -1, -1 - common_length // _COMPARED)
    # The samples are joined end to end, so that one `take` reads from all of them.
    bounds = np.fromiter(itertools.accumulate(lengths, initial=0), np.intp)[:, None]
    if direction == 1:
        places_in_all = bounds[:-1] + places
    else:
        places_in_all = bounds[1:] - 1 - places
        rows = rows[:, ::-1]
    values = joined.take(places_in_all, mode="clip")
    if values.dtype != rows.dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            values = values.astype(rows.dtype)
    of_samples: list[Any] = _bytes_of_rows(values)
    if 0 in lengths:
        of_samples = [key if length else None for key, length in zip(of_samples, lengths)]
    return of_samples, _bytes_of_rows(rows.take(places, axis=1))


def _joined(column: Column) -> tuple[Values, list[int]]:
    """Return the sequences of a column end to end, and their lengths. It raises unless all are flat and of numbers."""
    joined: Values
    if isinstance(column[0], torch.Tensor):
        joined = torch.cat(tuple(column)).numpy()
        lengths = list(map(torch.Tensor.numel, column))
    else:
        joined = np.concatenate(column)
        lengths = list(map(len, column))
    if joined.ndim != 1 or joined.dtype.kind not in "biuf":
        raise TypeError("the values are no sequences of numbers")
    return joined, lengths


def _bytes_of_rows(values: Values) -> list[bytes]:
    """Return each row of a table as one bytes object, which can be a key of a dict."""
    row_type = f"V{values.shape[1] * values.itemsize}"
    rows: list[bytes] = np.frombuffer(values.tobytes(), row_type).tolist()
    return rows


def combined(one: Order, other: Order) -> Order:
    """Take each row from whichever order knows it. If they disagree, the collate has moved its fields apart."""
    order = [theirs if ours is None else ours for ours, theirs in zip(one, other)]
    known = [place for place in order if place is not None]
    disagree = any(theirs not in (None, place) for place, theirs in zip(order, other))
    if disagree or len(set(known)) < len(known):
        return [None] * len(order)
    return order
