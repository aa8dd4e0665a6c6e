"""What a fetcher tells the history about a batch's samples, so that a failing step can be traced back to one."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .._checks.rows import RowFinder, columns_of
from .._core.fields import ARRAYS, children
from .._core.foreign import may_fail
from .._core.history import FetchNotes
from .._core.options import LEFT_OUT
from .._workers.batch import LoadedBatch
from .result import BatchResult

_MOST_FILES, _MOST_FIELDS = 3, 8
_shape = operator.attrgetter("shape")


class CollateWatch:
    """A custom collate may pad its samples, and sort them."""

    def __init__(self) -> None:
        self._rows = RowFinder()

    def notes(self, samples: list[Any], made: Any) -> FetchNotes:
        rows = samples if set(map(type, samples)) == {tuple} else map(_fields, samples)
        shapes = list(map(_shapes, itertools.islice(zip(*rows), _MOST_FIELDS)))
        return FetchNotes(order=self._rows.order(columns_of(samples), made), shapes=shapes)


def _fields(sample: Any) -> Iterable[Any]:
    if type(sample) is dict:
        return sample.values()
    return [sample] if isinstance(sample, ARRAYS) else (children(sample) or {0: sample}).values()


def _shapes(column: Sequence[Any]) -> list[tuple[int, ...]]:
    with may_fail():  # not all are arrays, or one is a nested tensor
        if isinstance(column[0], ARRAYS):
            return list(map(tuple, map(_shape, column)))
    if not any(issubclass(each, (list, *ARRAYS)) for each in set(map(type, column))):
        return [()] * len(column)
    return [
        (len(field),) if type(field) is list else tuple(field.shape) if _has_shape(field) else () for field in column
    ]


def _has_shape(field: Any) -> bool:
    return isinstance(field, ARRAYS) and not getattr(field, "is_nested", False)


def with_sources(result: BatchResult, batch: LoadedBatch) -> FetchNotes | None:
    """The result's notes, with each sample's files or its place in the stream."""
    start, files = batch.start, None
    if batch.opened is not None and (opened := batch.opened.by_entry()) and batch.keys and result.keys:
        users = collections.Counter(path for paths in opened.values() for path in paths)
        own = [tuple(path for path in opened.get(entry, ()) if users[path] == 1) for entry in range(len(batch.keys))]
        entries = range(len(own)) if result.keys is batch.keys else [_entry_of(key, batch.keys) for key in result.keys]
        files = [() if entry is None or len(own[entry]) > _MOST_FILES else own[entry] for entry in entries]
    if start is not None and any(finding.action in LEFT_OUT for finding in result.findings):
        start = None
    if start is None and files is None:
        return result.notes
    return (result.notes or FetchNotes())._replace(start=start, files=files)


def _entry_of(key: Any, keys: list[Any]) -> int | None:
    return next((entry for entry, other in enumerate(keys) if other is key), None)
