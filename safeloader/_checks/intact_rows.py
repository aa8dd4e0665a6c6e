"""Which sample each row of a custom collate's batch is, for a guard that scores every row of every step.

`rows.py` proves what it can at next to no cost, which serves to name one bad sample. A ranking needs nearly all rows,
and must know of a collate that mixes them and leaves the labels in place. So here values from all over each sample are
looked for in the rows.
"""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any

import numpy as np

from .._core.arrays import as_numpy
from .._core.fields import ARRAYS, FieldPath
from .._core.history import IntactRows, named_tensors
from .columns import Column
from .rows import Order, Values, labels_in_both

_COMPARED = 256  # About so many values of each sample are compared.
_LEAST_RESCALED = 4  # Fewer rows fit some rescaling by chance.
_ROUNDING = 0.05  # A cast to bfloat16 may move a value by so many standard deviations.
_NO_COINCIDENCE = math.log(1000)


class IntactRowFinder:
    """Ties the rows of one collate's batches to their samples. It remembers if the labels have kept their order."""

    def __init__(self) -> None:
        self._log_of_orders = 0.0  # of how many orders the labels so far could have had; -inf once they have moved

    def find(self, columns: list[Column], batch: Any, order: Order) -> IntactRows:
        """Return what is proven of a batch. `columns` are those of its samples, and `order` is from `RowFinder`."""
        size = len(columns[0])
        sequences = [arrays for arrays in map(_as_arrays, columns) if arrays]
        found: Order = []
        batch_axis = 0
        changed: set[FieldPath] = set()
        for path, tensor in named_tensors(batch):
            field = as_numpy(tensor)
            if field is None or field.ndim < 2 or not field.size:
                continue
            alike = _that_may_fill(field, sequences)
            if not alike:
                continue
            its_order, its_axis = _order_in(field, alike)
            if not its_order and tensor.is_floating_point():
                changed.add(path)
            if not found and 2 * its_order.count(None) < len(its_order):
                found = its_order
                batch_axis = its_axis
            elif found and its_order and not _agree(found, its_order):  # such as negatives, or a second part
                changed.add(path)

        if not found and self._keeps_the_order_of_labels(columns, batch):
            found = list(range(size))
        return IntactRows(found or order, frozenset(changed), batch_axis == 1)

    def _keeps_the_order_of_labels(self, columns: list[Column], batch: Any) -> bool:
        """Return True once so many labels have stayed in their places that the collate cannot be one that reorders.

        That is all the proof there is for a collate that makes the inputs itself, as by tokenizing.
        """
        pairs = labels_in_both(columns, batch)
        if any(of_samples != of_rows for of_samples, of_rows in pairs):
            self._log_of_orders = -math.inf
        if not pairs:
            return False
        labels, _ = pairs[0]
        repeats = collections.Counter(labels).values()
        self._log_of_orders += math.lgamma(len(labels) + 1) - sum(math.lgamma(number + 1) for number in repeats)
        return self._log_of_orders >= _NO_COINCIDENCE


def _as_arrays(column: Column) -> list[Values]:
    """Return a column's values as arrays of numbers with the same number of axes, or an empty list if they are none."""
    arrays = []
    for value in column:
        array = None
        if isinstance(value, ARRAYS):
            array = as_numpy(value)
        elif type(value) is list and set(map(type, value)) <= {int, float}:
            array = np.array(value)
        if array is None or not array.ndim or array.dtype.kind not in "biuf":
            return []
        arrays.append(array)
    if len({array.ndim for array in arrays}) > 1:
        return []
    return arrays


def _that_may_fill(field: Values, columns: list[list[Values]]) -> list[list[Values]]:
    """Return the columns that a field may hold. Samples with as many values as a row are given the shape of a row.

    A field with fewer rows than samples must hold them whole. A longer row may hold several, as a packed one does.
    """
    row = field[0]
    alike = []
    for samples in columns:
        if len(field) <= len(samples) and all(sample.size == row.size for sample in samples):
            alike.append([_in_the_shape(sample, row.shape) for sample in samples])
        elif samples[0].ndim == row.ndim and len(samples) in field.shape[:2]:
            alike.append(samples)
    return alike


def _in_the_shape(sample: Values, shape: tuple[int, ...]) -> Values:
    """Return a sample in a shape of the same size: with its channels moved to the front if that fits, else reshaped."""
    if sample.shape != shape and (sample.shape[-1], *sample.shape[:-1]) == shape:
        return np.moveaxis(sample, -1, 0)
    return sample.reshape(shape)


def _agree(one: Order, other: Order) -> bool:
    """Return True if two orders have the same sample in each row that both have proven."""
    return len(one) == len(other) and all(None in pair or pair[0] == pair[1] for pair in zip(one, other))


def _order_in(field: Values, columns: list[list[Values]]) -> tuple[Order, int]:
    """Return the order and the axis of the samples in a field that holds one of the columns, padded, cut or rescaled.

    The order is empty if it holds none of them.
    """
    for samples, batch_axis, direction in itertools.product(columns, (0, 1), (1, -1)):
        may_leave_some_out = batch_axis == 0 and all(sample.shape == field.shape[1:] for sample in samples)
        if field.shape[batch_axis] != len(samples) and not may_leave_some_out:
            continue
        rows = field.swapaxes(0, batch_axis)[..., ::direction]  # Padding at the start is then at the end.
        corner = _corner(rows.shape[1:])
        order = _order_by_values(rows, [sample[..., ::direction][corner] for sample in samples])
        if order:
            return order, batch_axis
    if any(_is_rescaled(field, samples) for samples in columns):
        return list(range(len(field))), 0
    return [], 0


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _some_values(array: Values) -> Values:
    """Return values from all over an array. Their step has no factor in common with an image's width."""
    step = array.size // _COMPARED + 1
    while step > 1 and math.gcd(step, array.size) > 1:
        step += 1
    values: Values = array.flat[::step]
    return values


def _order_by_values(rows: Values, samples: list[Values]) -> Order:
    """Return the order if each sample is at the start of some row, or, with fewer rows, if each row is a sample.

    A row that could be several samples has None.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        keys = [_some_values(sample).astype(rows.dtype).tobytes() for sample in samples]

    def key_of(row: Values, shape: tuple[int, ...]) -> bytes:
        return _some_values(row[_corner(shape)]).tobytes()

    has_all = len(rows) == len(samples)
    if has_all and all(key_of(row, sample.shape) == key for row, sample, key in zip(rows, samples, keys)):
        is_a_mask = rows.dtype.kind != "f" and rows.ndim == 2 and rows.min(initial=0) >= 0 and rows.max(initial=0) <= 1
        if is_a_mask or 2 * len(set(keys)) <= len(keys):  # Such values would be in order after a sort too.
            return [None] * len(rows)
        return list(range(len(rows)))

    rows_by_key: dict[tuple[int, ...], dict[bytes, list[int]]] = {}  # for each shape of a sample
    claims: list[list[int]] = [[] for _ in rows]
    for entry, (sample, key) in enumerate(zip(samples, keys)):
        if sample.shape not in rows_by_key:
            rows_by_key[sample.shape] = collections.defaultdict(list)
            for number, row in enumerate(rows):
                rows_by_key[sample.shape][key_of(row, sample.shape)].append(number)
        numbers = rows_by_key[sample.shape][key]
        if has_all and not numbers:
            return []
        for number in numbers:
            claims[number].append(entry)
    if not has_all and not all(claims):
        return []
    return [entries[0] if len(entries) == 1 else None for entries in claims]


def _is_rescaled(field: Values, samples: list[Values]) -> bool:
    """Return True if the rows are the samples in their order, with a scale and a shift for each place in a row."""
    if len(field) != len(samples) or len(field) < _LEAST_RESCALED:
        return False
    if any(sample.shape != field.shape[1:] for sample in samples):
        return False
    given = np.array([_some_values(sample) for sample in samples], np.float64)
    made = np.array([_some_values(row) for row in field], np.float64)
    with np.errstate(invalid="ignore"):
        varies = (given.std(0) > 0) & (made.std(0) > 0)
        if not varies.any():
            return False
        return np.allclose(_standardised(given[:, varies]), _standardised(made[:, varies]), atol=_ROUNDING)


def _standardised(columns: Values) -> Values:
    standardised: Values = (columns - columns.mean(0)) / columns.std(0)
    return standardised
