"""What a fetcher tells the history about a batch's samples, so that a failing step can be traced back to one."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from .._checks.columns import Column
from .._checks.intact_rows import IntactRowFinder
from .._checks.rows import RowFinder, columns_of
from .._core.fields import ARRAYS, children
from .._core.history import FetchNotes
from .._core.options import LEFT_OUT
from .._workers.batch import LoadedBatch
from .result import BatchResult

_MOST_FILES = 3
_MOST_FIELDS = 8
_shape = operator.attrgetter("shape")


class CollateWatch:
    """Notes what a custom collate does to its samples. It may pad them, and sort them."""

    def __init__(self) -> None:
        self._rows = RowFinder()
        self._intact_rows = IntactRowFinder()

    def notes(self, samples: list[Any], made: Any, tracks_samples: bool) -> FetchNotes:
        """Return which sample each row of `made` is, and the shapes of the samples' first few fields."""
        rows: Iterable[Any] = samples
        if set(map(type, samples)) != {tuple}:
            rows = map(_fields, samples)
        shapes = list(map(_shapes, itertools.islice(zip(*rows), _MOST_FIELDS)))
        columns = columns_of(samples)
        order = self._rows.order(columns, made)
        intact = None
        if tracks_samples and len(samples) > 1:
            intact = self._intact_rows.find(columns, made, order)
        return FetchNotes(order=order, shapes=shapes, intact=intact)


def _fields(sample: Any) -> Iterable[Any]:
    """Return a sample's outermost fields. One that has none is its own only field."""
    # This runs for every sample of a guarded run, and on a dict `children` takes 15 times as long.
    if type(sample) is dict:
        return sample.values()
    inside = children(sample)
    if not inside:
        return [sample]
    return inside.values()


def _shapes(column: Column) -> list[tuple[int, ...]]:
    """Return the shape of each value. A list has its length, and anything else has no axes."""
    if isinstance(column[0], ARRAYS):
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # One is no array, or is a nested tensor.
            return list(map(tuple, map(_shape, column)))
    if not any(issubclass(cls, (list, *ARRAYS)) for cls in set(map(type, column))):
        return [()] * len(column)
    return list(map(_shape_of, column))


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
