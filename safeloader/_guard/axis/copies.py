"""Whether a tensor is a copy of a field of a batch. Its values must show that: equal sizes prove nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..._core.history import Field
from ..._core.sketch import INDICES, Sketch, sketch_of
from .. import compat
from .batch_axis import axes_of_size

Table = np.ndarray[Any, Any]
AxisMap = dict[int, int]  # from the axes of a field to those of its copy, without the axes of size 1

_MOST_ORDERS = 24
_EXACT = 0.9999  # the correlation of values that were only rescaled or rounded
_LEAST_ROWS = 4  # for that to count: fewer values may rise and fall together by chance
_LEAST_CORRELATION = 0.5
_STANDARD_ERRORS = 4


def has_the_sizes_of(tensor: torch.Tensor, field: Field) -> bool:
    """Return True if the two have the same sizes in any order, apart from axes of size 1."""
    return _sizes(tensor.shape) == _sizes(field.shape)


def _sizes(shape: Sequence[int]) -> list[int]:
    return sorted(size for size in shape if size != 1)


class CopyTest:
    """Compares one tensor with fields that have its sizes. On a device, that waits for the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._tables: dict[tuple[object, ...], Table | None] = {}  # most of the fields that it meets are laid out alike

    def matching_axes(self, field: Field) -> list[AxisMap] | None:
        """Return each order of the axes in which the tensor holds the field's values, or None if they cannot tell."""
        sketch = _sketch_of_field(field)
        if sketch is None or sketch.values is None or not compat.is_readable(self._tensor):
            return None
        theirs = as_table(sketch.values)
        matches = []
        for axes in _axis_maps(field.shape, self._tensor.shape):
            ours = self._table(axes, field, sketch)
            if ours is None or ours.shape != theirs.shape:
                return None
            if is_rescaled(ours, theirs):
                matches.append(axes)
        if not matches and (theirs == theirs[0]).all():
            return None  # all that was kept is padding or background
        return matches

    def _table(self, axes: AxisMap, field: Field, sketch: Sketch) -> Table | None:
        """Return the tensor's values at the places that the sketch of the field holds, or None if it has none."""
        dtype = torch.int64 if sketch.dtype in INDICES else torch.float32
        key = (*axes.values(), field.shape, field.strides, dtype)
        if key not in self._tables:
            self._tables[key] = self._read(axes, field, sketch, dtype)
        return self._tables[key]

    def _read(self, axes: AxisMap, field: Field, sketch: Sketch, dtype: torch.dtype) -> Table | None:
        """Put the tensor's axes in the order of the field's, and sketch it as the field was sketched."""
        tensor = compat.plain(self._tensor)
        aligned = tensor.permute([*axes.values(), *axes_of_size(tensor.shape, 1)]).reshape(field.shape)
        if aligned.is_complex() or aligned.is_quantized:
            return None
        if sketch.is_whole:
            return as_table(aligned)
        # Which values a sketch holds depends on the strides.
        laid_out = torch.empty_strided(field.shape, field.strides, dtype=dtype, device=tensor.device)
        values = sketch_of(laid_out.copy_(aligned)).values
        if values is None:
            return None
        return as_table(values)


def _sketch_of_field(field: Field) -> Sketch | None:
    """Return the field's sketch. One from before there was a guard has none, but the loop may still hold the tensor."""
    if field.sketch is not None:
        return field.sketch
    tensor = field.tensor()
    if tensor is None or not compat.is_readable(tensor):
        return None
    return sketch_of(tensor)


def _axis_maps(field: Sequence[int], copy: Sequence[int]) -> Iterator[AxisMap]:
    """Yield the ways to pair the axes of two shapes that have the same sizes. Axes of equal size may be swapped."""
    field_axes = []
    orders_by_size = []
    for size in sorted(set(field) - {1}):
        field_axes += axes_of_size(field, size)
        orders = itertools.permutations(axes_of_size(copy, size))
        orders_by_size.append(itertools.islice(orders, _MOST_ORDERS))
    for chosen in itertools.islice(itertools.product(*orders_by_size), _MOST_ORDERS):
        copy_axes = itertools.chain(*chosen)
        yield dict(sorted(zip(field_axes, copy_axes)))


def as_table(values: torch.Tensor) -> Table:
    """Return the values with a row for each place along their first axis."""
    rows = values.cpu().double().reshape(len(values), -1)
    return _finite(rows.numpy())


def is_rescaled(ours: Table, theirs: Table) -> bool:
    """Return True if each column holds the other's values, perhaps normalised or, if there are many, noised."""
    if np.array_equal(ours, theirs):
        return True
    varies = (theirs != theirs[0]).any(axis=0)
    if not varies.any():
        return False
    correlation = (_standardised(ours[:, varies]) * _standardised(theirs[:, varies])).mean()
    if correlation > _EXACT and len(theirs) >= _LEAST_ROWS:
        return True
    # Between unrelated values, the correlation has a standard error of 1 / sqrt(free_values).
    free_values = (len(theirs) - 1) * int(varies.sum())
    return bool(correlation > _LEAST_CORRELATION and correlation * math.sqrt(free_values) >= _STANDARD_ERRORS)


def _standardised(table: Table) -> Table:
    """Return the table with a mean of 0 and a deviation of 1 in each column."""
    with np.errstate(all="ignore"):
        return _finite((table - table.mean(axis=0)) / table.std(axis=0))


def _finite(table: Table) -> Table:
    """Return the table with 0 for each NaN and infinity."""
    return np.where(np.isfinite(table), table, 0)
