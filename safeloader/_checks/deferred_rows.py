"""Putting off the proof of which sample each row is, since only a step that fails asks for it.

What `rows.py` would read is copied while the batch is made: the padded field and its column, the labels and the
lengths. The copies are small, and nothing that the program does to its samples or its batch later can change them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, cat  # A name in the torch module is slow to look up.

from .._core.fields import ARRAYS, value_at
from .columns import Column
from .rows import (
    Order,
    Padding,
    combined,
    find_padding,
    has_one_value_a_row,
    lengths_of,
    order_by_labels,
    order_by_padded_field,
    paired_labels,
)

_MOST_VALUES = 32768  # Of a padded field, and of its column. The history keeps the copies of 66 batches.
_MOST_FIELDS = 24
_NUMBERS = frozenset({int, float, bool})


class _PaddedCopy(NamedTuple):
    """A copy of a padded field, and of the column that it has been made from in earlier batches."""

    padding: Padding
    field: Tensor
    column: Tensor | Column  # Tensors are joined end to end, which copies them all in one call.
    lengths: list[int]

    def order(self) -> Order:
        """Return the order that the copies prove. It is empty if they do not match in any way."""
        column = self.column
        if isinstance(column, Tensor):
            column = column.split_with_sizes(self.lengths)
        order = order_by_padded_field([column], self.field, self.padding._replace(column=0, field=()))
        if order:
            return order
        # The earlier batches may have had no padding, and so have not shown on which side it goes.
        match = find_padding([column], self.field, 0, ())
        if match is None:
            return []
        return match[1]


@dataclasses.dataclass(eq=False)
class DeferredOrder(Sequence[int | None]):
    """The sample in each row of a batch, which is proven when it is first read."""

    size: int
    padded: _PaddedCopy | None
    labels_of_samples: list[Sequence[Hashable]]
    labels_of_rows: list[list[Hashable]]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: Any) -> Any:
        return self._order[rows]

    @functools.cached_property
    def _order(self) -> Order:
        order: Order = []
        if self.padded is not None:
            order = self.padded.order()
        if not order:
            order = [None] * self.size
        if None not in order:
            return order
        pairs = paired_labels(self.labels_of_samples, self.labels_of_rows)
        return combined(order, order_by_labels(pairs, self.size))


def deferred_order(columns: list[Column], batch: Any, padding: Padding | None) -> DeferredOrder | None:
    """Return what stands for `RowFinder.order`, or None if the evidence is not small and plain enough to copy."""
    size = len(columns[0])
    fields = _tensors_of(batch, size)
    if size == 1 or fields is None:
        return None
    padded = None
    if padding is not None:
        padded = _copy_of_padded_field(columns, batch, padding)
        if padded is None:
            return None

    labels_of_rows = [_values_of(field) for field in fields if has_one_value_a_row(field, size)]
    labels_of_samples: list[Sequence[Hashable]] = []
    if labels_of_rows:
        for number, column in enumerate(columns):
            if padded is not None and number == padded.padding.column:
                labels_of_samples.append(padded.lengths)
            else:
                labels_of_samples.append(_numbers_in(column) or lengths_of(column))
    return DeferredOrder(size, padded, labels_of_samples, labels_of_rows)


def _tensors_of(batch: Any, size: int) -> list[Tensor] | None:
    """Return the fields of a batch that holds a few tensors and nothing else. Its rows' labels are then all numbers."""
    if isinstance(batch, (tuple, list)) and len(batch) != size:  # Otherwise each item may be one sample's.
        fields = list(batch)
    elif isinstance(batch, (dict, collections.UserDict)):
        fields = list(batch.values())
    else:
        fields = [batch]
    if len(fields) > _MOST_FIELDS:
        return None
    for field in fields:
        if type(field) is not Tensor or field.is_nested:
            return None
    return fields


def _copy_of_padded_field(columns: list[Column], batch: Any, padding: Padding) -> _PaddedCopy | None:
    """Return a copy of the field and its column, or None unless each is a small table of plain sequences."""
    try:
        field = value_at(batch, padding.field)
        column = columns[padding.column]
        if field.ndim != 2 or field.numel() > _MOST_VALUES or field.requires_grad:
            return None
        cls = type(column[0])
        if cls not in (Tensor, list, np.ndarray):
            return None
        if cls is list and type(next(itertools.chain(*column), 0)) not in _NUMBERS:
            return None  # Its items may be views of the dataset's memory.
        lengths = list(map(Tensor.numel if cls is Tensor else len, column))
        if sum(lengths) > _MOST_VALUES:
            return None
        if cls is not Tensor:
            return _PaddedCopy(padding, field.clone(), list(map(cls.copy, column)), lengths)
        joined = cat(tuple(column))
        if joined.ndim != 1 or joined.requires_grad:
            return None
        return _PaddedCopy(padding, field.clone(), joined, lengths)
    except (TypeError, LookupError, AttributeError, RuntimeError):  # This batch is not made as the earlier ones were.
        return None


def _values_of(field: Tensor) -> list[Hashable]:
    if field.ndim > 1:
        field = field.reshape(-1)
    return field.tolist()


def _numbers_in(column: Column) -> list[Hashable]:
    """Return the values of a column that has one number for each sample, and an empty list for any other."""
    first = column[0]
    if type(first) in _NUMBERS and _NUMBERS.issuperset(map(type, column)):
        return list(column)
    if not isinstance(first, (*ARRAYS, np.generic)):
        return []
    if all(isinstance(value, (*ARRAYS, np.generic)) and not value.ndim for value in column):
        return [value.item() for value in column]
    return []
