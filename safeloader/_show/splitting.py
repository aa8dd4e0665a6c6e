"""Taking a batch apart into its rows. A field that cannot be split by sample is in none of them.

A row's field has the path that it has in the batch, without the row's number: `batch[1][3]["boxes"]` is at
`(1, "boxes")` in row 3.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from .._core.arrays import as_numpy, without_subclass
from .._core.fields import ARRAYS, FieldPath, children, family, is_a_graph, is_numbers, value_at
from .._core.user_code import may_fail
from .copies import fields_of

_DEEPEST = 8


def rows_of(batch: Any, samples: Sequence[Any], is_stacked: bool) -> list[dict[FieldPath, Any]]:
    """Return the fields of each row. There are no rows if no field can be split.

    `samples` are what the collate was given. The batch `is_stacked` if it was made as the default collate does.
    """
    rows = _Splitter(samples, len(samples), is_stacked).split(batch)
    if any(rows):
        return rows
    # The collate has dropped, repeated or packed samples.
    arrays = [field for field in fields_of(batch).values() if isinstance(field, ARRAYS) and field.ndim > 1]
    for size, _ in collections.Counter(array.shape[0] for array in arrays).most_common(1):
        rows = _Splitter(samples, size, is_stacked).split(batch)
    if any(rows):
        return rows
    return []


class _Splitter:
    """Splits one batch into a given number of rows."""

    def __init__(self, samples: Sequence[Any], size: int, is_stacked: bool) -> None:
        self._samples = samples
        self._size = size
        self._is_stacked = is_stacked
        self._rows: list[dict[FieldPath, Any]] = [{} for _ in range(size)]

    def split(self, batch: Any) -> list[dict[FieldPath, Any]]:
        self._add((), batch)
        return self._rows

    def _add(self, path: FieldPath, value: Any) -> None:
        if len(path) > _DEEPEST or isinstance(value, PackedSequence):
            return
        with may_fail():  # The user's container or tensor may refuse to be read.
            parts = self._parts_of(path, value)
            if parts is None:
                for key, child in (children(value) or {}).items():
                    self._add((*path, key), child)
                return
            for row, part in zip(self._rows, parts):
                for inner_path, leaf in fields_of(part).items():
                    row[(*path, *inner_path)] = leaf

    def _parts_of(self, path: FieldPath, value: Any) -> Sequence[Any] | None:
        """Return each row's part of a value, or None if it does not hold one for each."""
        if isinstance(value, ARRAYS):
            return self._parts_of_array(path, value)
        if is_a_graph(value) and hasattr(value, "to_data_list"):
            graphs: list[Any] = value.to_data_list()
            return graphs
        if family(value) != "sequence" or not value:
            return None
        if self._is_stacked and is_numbers(self._column(path)[0]):  # It has become one tensor for each position.
            return [[position[row].item() for position in value] for row in range(self._size)]
        if len(value) == self._size and self._lists_rows(path, value):
            return list(value)
        return None

    def _column(self, path: FieldPath) -> list[Any]:
        """Return what each sample has at a path, or a None for each."""
        with may_fail():  # The collate may have made this path up.
            return [_held_at(sample, path) for sample in self._samples]
        return [None] * len(self._samples)

    # Sequences

    def _lists_rows(self, path: FieldPath, items: Sequence[Any]) -> bool:
        """Return True for a sequence with an item for each row, and False for one of just as many fields."""
        if self._is_stacked:
            return isinstance(items[0], (str, bytes))
        column = self._column(path)
        if {id(item) for item in items} == {id(value) for value in column}:
            return True
        if _is_transposed(items, column):
            return False
        forms = [_form(item) for item in items]
        if forms[0] == _form(column[0]):
            return True
        return forms.count(forms[0]) == len(forms) and not all(map(self._could_be_split, items))

    def _could_be_split(self, value: Any) -> bool:
        if isinstance(value, ARRAYS):
            return self._size in value.shape[:2]
        if isinstance(value, (list, tuple)):
            return len(value) == self._size
        inside = children(value)
        return inside is not None and all(map(self._could_be_split, inside.values()))

    # Arrays

    def _parts_of_array(self, path: FieldPath, array: Any) -> Sequence[Any] | None:
        if isinstance(array, torch.Tensor):
            if array.is_nested:
                return list(array.unbind())
            array = without_subclass(array)
        axis = self._batch_axis(path, array)
        if axis is None:
            return None
        if axis == 1:
            array = array.swapaxes(0, 1)
        return [array[row] for row in range(self._size)]

    def _batch_axis(self, path: FieldPath, array: Any) -> int | None:
        axes = [axis for axis, size in enumerate(array.shape[:2]) if size == self._size]
        if not axes:
            return None
        if self._is_stacked:
            return axes[0]
        column = self._column(path)
        if _is_concatenated(array, column):
            return None
        if axes == [1] and not _may_be_time_first(array, column):
            return None
        if axes == [0, 1] and self._pads_a_field(array.swapaxes(0, 1)) and not self._pads_a_field(array):
            return 1
        return axes[0]

    def _pads_a_field(self, array: Any) -> bool:
        """Return True if the rows of an array are some field of the samples, padded at its end."""
        return any(_begins_a_row(self._column(path), array) for path in fields_of(self._samples[0]))


def _held_at(sample: Any, path: FieldPath) -> Any:
    """Return a sample's field. Unlike `value_at`, it neither indexes an array nor adds a key to a `defaultdict`."""
    for key in path:
        if is_numbers(sample):
            sample = value_at(sample, (key,))
        else:
            sample = (children(sample) or {})[key]
    return sample


def _form(value: Any) -> list[tuple[FieldPath, Any]]:
    """Return what the parts of different rows have in common: their fields, and how many axes each has."""
    return [(path, getattr(leaf, "ndim", family(leaf))) for path, leaf in fields_of(value).items()]


def _is_transposed(items: Sequence[Any], column: Sequence[Any]) -> bool:
    """Return True for the result of `zip(*column)`, in any order of the samples."""
    if not all(isinstance(each, (list, tuple)) and len(each) for each in (*items, *column)):
        return False
    return {id(item) for item in items[0]} == {id(value[0]) for value in column}


def _is_concatenated(array: Any, column: Sequence[Any]) -> bool:
    """Return True if the samples' arrays were joined along an axis that they had, such as that of their boxes."""
    if not all(isinstance(value, ARRAYS) and value.ndim == array.ndim for value in column):
        return False
    lengths = [value.shape[0] for value in column]
    return sum(lengths) == array.shape[0] and set(lengths) != {1}


def _may_be_time_first(array: Any, column: Sequence[Any]) -> bool:
    """Return False for a batch of more or fewer rows whose second axis has the number of samples by chance."""
    first = column[0]
    if not isinstance(first, ARRAYS):
        return bool(array.ndim <= 3)
    if first.ndim != array.ndim - 1:
        return False
    is_stacked_first = all(tuple(np.shape(value)) == tuple(array.shape[1:]) for value in column)
    return not is_stacked_first


def _begins_a_row(column: Sequence[Any], array: Any) -> bool:
    """Return True if each sample's sequence is the start of some row of a padded array."""
    with may_fail():  # The samples may hold anything at this path.
        rows = as_numpy(array)
        sequences = [as_numpy(value) for value in column]
        assert rows is not None
        return all(
            sequence is not None and any(np.array_equal(row[: len(sequence)], sequence) for row in rows)
            for sequence in sequences
        )
    return False
