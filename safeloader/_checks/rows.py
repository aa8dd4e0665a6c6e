"""Which sample each row of a custom collate's batch came from. A collate may sort its samples."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.code import usage_of
from .._core.fields import ARRAYS, FieldPath, is_numbers, leaves, named_fields, walk
from .._schema.values import as_numpy

Column = dict[int, Any]  # one field of the samples, by entry

_FIRST = 16
_REORDERING = re.compile(
    "sort|shuffle|perm(?!ute)|flip|revers|roll|choice|mix|bucket|topk|insert|appendleft|^pack_", re.IGNORECASE
)


def entries_of_rows(
    collate: Any, samples: Mapping[int, Any], given: Sequence[int | None], batch: Any
) -> Sequence[int | None] | None:
    """The entry behind each row, or None if that cannot be known. `given` is the order that the collate was given."""
    if len(given) == 1:
        return given
    if found := by_content(columns := columns_of(samples), batch, len(given)):
        return found
    pops_the_list = "pop" in usage_of(collate).names and not any(map(named_fields, samples.values()))
    return None if pops_the_list or may_reorder(collate) or _has_moved_labels(columns, given, batch) else given


def _has_moved_labels(columns: list[Column], given: Sequence[int | None], batch: Any) -> bool:
    """True if the batch has the samples' labels, though only in another order."""
    made = list(_label_columns(batch, len(given)))
    for column in columns:
        labels = [_label(column.get(entry)) for entry in given if entry is not None]
        if labels not in made and collections.Counter(labels) in map(collections.Counter, made):
            return True
    return False


def by_content(columns: list[Column], batch: Any, size: int) -> list[int | None] | None:
    return _by_a_label(columns, batch, size) or _by_first_values(columns, batch, size)


def columns_of(samples: Mapping[int, Any]) -> list[Column]:
    columns: dict[FieldPath, Column] = collections.defaultdict(dict)
    for entry, sample in samples.items():
        for path, value in leaves(sample):
            columns[path][entry] = value
    return list(columns.values())


def _label(value: Any) -> Any:
    """None unless it is a number or a string."""
    if isinstance(value, (int, float, str)):
        return value
    return value.item() if isinstance(value, (*ARRAYS, np.generic)) and not value.ndim else None


def _label_columns(batch: Any, size: int) -> Iterator[list[Any]]:
    for _, value, _ in walk(batch):
        is_column = value.ndim == 1 if isinstance(value, ARRAYS) else isinstance(value, (list, tuple))
        if is_column and len(value) == size:
            column = value.tolist() if isinstance(value, ARRAYS) else list(value)
            if all(isinstance(item, (int, float, str)) for item in column):
                yield column


def _by_a_label(columns: Iterable[Column], batch: Any, size: int) -> list[int | None] | None:
    """A number or a string that differs in every sample, and that the collate passes on, shows the order."""
    labels = [{_label(value): entry for entry, value in column.items()} for column in columns]
    labels = [entries for entries in labels if len(entries) == size]
    for column in _label_columns(batch, size) if labels else ():
        for entries in labels:
            # A column that counts 0, 1, 2 may be the collate's own.
            if entries.keys() == set(column) and column != list(range(size)):
                return [entries[item] for item in column]
    return None


def _by_first_values(columns: Iterable[Column], batch: Any, size: int) -> list[int | None] | None:
    """So does an array that the collate pads at its end. Samples that begin alike stay unknown."""
    made = [value for _, value in leaves(batch) if isinstance(value, ARRAYS) and value.ndim > 1]
    for column, value, axis in itertools.product(filter(None, map(_first_values, columns)), made, (0, 1)):
        if value.shape[axis] == size and (array := as_numpy(value)) is not None and array.size:
            rows = [tuple(row.flat[:_FIRST].tolist()) for row in np.moveaxis(array, axis, 0)]
            owners: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
            for entry, first in column.items():
                owners[tuple(first.astype(array.dtype).tolist())].append(entry)
            widths = sorted({len(first) for first in owners}, reverse=True)  # one may be the beginning of another
            found = [next(filter(None, (owners.get(row[:n]) for n in widths)), None) for row in rows]
            known = [entries[0] for entries in found if entries and len(entries) == 1]
            if all(found) and len(set(known)) == len(known) > size // 2:
                return [entries[0] if entries and len(entries) == 1 else None for entries in found]
    return None


def _first_values(column: Column) -> dict[int, Any]:
    arrays = {
        entry: as_numpy(value) for entry, value in column.items() if isinstance(value, ARRAYS) or is_numbers(value)
    }
    return {entry: array.flat[:_FIRST] for entry, array in arrays.items() if array is not None}


def may_reorder(collate: Any) -> bool:
    usage = usage_of(collate)
    return usage.strided_slice or any(map(_REORDERING.search, usage.names))
