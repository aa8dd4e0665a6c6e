"""What a fetcher tells the history about a batch's samples, so that a failing step can be traced back to one."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from .._checks.columns import Column
from .._checks.deferred_rows import deferred_order
from .._checks.intact_rows import IntactRowFinder
from .._checks.rows import RowFinder, columns_of
from .._core.fields import ARRAYS, children
from .._core.history import FetchNotes
from .._core.options import LEFT_OUT
from .._workers.batch import LoadedBatch
from .result import BatchResult

_MOST_FILES = 3
_MOST_FIELDS = 8
_PLAIN_ARRAYS = frozenset(ARRAYS)
_shape = operator.attrgetter("shape")


class CollateWatch:
    """Notes what a custom collate does to its samples. It may pad them, and sort them."""

    def __init__(self, is_in_a_worker: bool) -> None:
        self._is_in_a_worker = is_in_a_worker  # There the proof costs the loop nothing, and its evidence would travel.
        self._rows = RowFinder()
        self._intact_rows = IntactRowFinder()

    def notes(self, samples: list[Any], made: Any, tracks_samples: bool) -> FetchNotes:
        """Return which sample each row of `made` is, and the lengths of the samples' first few fields."""
        lengths = []
        for column in itertools.islice(zip(*_fields_of_each(samples)), _MOST_FIELDS):
            lengths += _lengths(column)
        columns = columns_of(samples)
        if self._rows.is_settled and not tracks_samples and not self._is_in_a_worker:
            deferred = deferred_order(columns, made, self._rows.padding)
            if deferred is not None:
                return FetchNotes(order=deferred, lengths=lengths)
        order = self._rows.order(columns, made)
        intact = None
        if tracks_samples and len(samples) > 1:
            intact = self._intact_rows.find(columns, made, order)
        return FetchNotes(order=order, lengths=lengths, intact=intact)


def _fields_of_each(samples: list[Any]) -> Iterable[Iterable[Any]]:
    """Return the outermost fields of each sample. Tuples and dicts are read without a Python call for each."""
    types = set(map(type, samples))
    if types == {tuple}:
        return samples
    if types == {dict}:
        return map(dict.values, samples)
    return map(_fields, samples)


def _fields(sample: Any) -> Iterable[Any]:
    """Return a sample's outermost fields. One that has none is its own only field."""
    inside = children(sample)
    if not inside:
        return [sample]
    return inside.values()


def _lengths(column: Column) -> list[tuple[int, ...]]:
    """Return, for each axis of a field, its length in each sample. There are none unless all have the same axes."""
    types = set(map(type, column))
    if types == {list}:
        return [tuple(map(len, column))]
    if not issubclass(type(column[0]), (list, *ARRAYS)):
        return []
    shapes = map(_shape, column) if types <= _PLAIN_ARRAYS else map(_shape_of, column)
    try:
        return list(zip(*shapes, strict=True))
    except (ValueError, RuntimeError):  # Their ranks differ, or one is a nested tensor.
        return []


def _shape_of(value: Any) -> tuple[int, ...]:
    if type(value) is list:
        return (len(value),)
    if isinstance(value, ARRAYS) and not getattr(value, "is_nested", False):
        return tuple(value.shape)
    return ()


def with_sources(result: BatchResult, batch: LoadedBatch) -> FetchNotes | None:
    """Return the result's notes, with each sample's files or its place in the stream."""
    files = None
    if batch.opened is not None:
        files = _files_by_row(result, batch, batch.opened.by_entry())
    start = batch.start
    if start is not None and any(finding.action in LEFT_OUT for finding in result.findings):
        start = None  # The rows no longer follow the stream.
    if start is None and files is None:
        return result.notes
    notes = FetchNotes() if result.notes is None else result.notes
    return notes._replace(start=start, files=files)


def _files_by_row(result: BatchResult, batch: LoadedBatch, opened: dict[int, Any]) -> list[tuple[str, ...]] | None:
    """Return the files that each delivered sample alone has opened, or None if that is not known."""
    if not opened or not batch.keys or not result.keys:
        return None
    readers = collections.Counter(path for paths in opened.values() for path in paths)
    by_entry = []
    for entry in range(len(batch.keys)):
        own_files = tuple(path for path in opened.get(entry, ()) if readers[path] == 1)
        by_entry.append(own_files if len(own_files) <= _MOST_FILES else ())
    if result.keys is batch.keys:
        return by_entry
    by_key: dict[int, tuple[str, ...]] = {}
    for key, own_files in zip(batch.keys, by_entry):
        by_key.setdefault(id(key), own_files)
    return [by_key.get(id(key), ()) for key in result.keys]
