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

Table = np.ndarray[Any, Any]
AxisMap = dict[int, int]  # from the axes of a field to those of its copy, without the axes of size 1

_MOST_ORDERS = 24
_EXACT = 0.9999  # the correlation of values that were only rescaled or rounded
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
        self._tables: dict[Any, Table | None] = {}  # most of the fields that it meets are laid out alike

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
        """Return the tensor's values at the places that the sketch of the field holds."""
        dtype = torch.int64 if sketch.dtype in INDICES else torch.float32
        key = (*axes.values(), field.shape, field.strides, dtype)
        if key in self._tables:
            return self._tables[key]
        tensor = compat.plain(self._tensor)
        unit_axes = [axis for axis, size in enumerate(tensor.shape) if size == 1]
        aligned = tensor.permute([*axes.values(), *unit_axes]).reshape(field.shape)
        if aligned.is_complex() or aligned.is_quantized:
            values = None
        elif sketch.is_whole:
            values = aligned
        else:
            laid_out = torch.empty_strided(field.shape, field.strides, dtype=dtype, device=tensor.device)
            values = sketch_of(laid_out.copy_(aligned)).values
        self._tables[key] = None if values is None else as_table(values)
        return self._tables[key]


def _sketch_of_field(field: Field) -> Sketch | None:
    """A batch that was yielded before there was a guard has no sketch, but the loop may still hold it."""
    if field.sketch is not None:
        return field.sketch
    tensor = field.tensor()
    if tensor is None or not compat.is_readable(tensor):
        return None
    return sketch_of(tensor)


def _axis_maps(field: Sequence[int], copy: Sequence[int]) -> Iterator[AxisMap]:
    """Yield the ways to pair the axes of two shapes that have the same sizes."""
    sizes = sorted(set(field) - {1})
    own_axes = [axis for size in sizes for axis in axes_of_size(field, size)]
    choices = [itertools.islice(itertools.permutations(axes_of_size(copy, size)), _MOST_ORDERS) for size in sizes]
    for chosen in itertools.islice(itertools.product(*choices), _MOST_ORDERS):
        yield dict(sorted(zip(own_axes, itertools.chain(*chosen))))


def axes_of_size(shape: Sequence[int], size: int) -> list[int]:
    return [axis for axis, each in enumerate(shape) if each == size]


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
    free_values = (len(theirs) - 1) * int(varies.sum())
    if correlation > _EXACT and len(theirs) >= 4:  # fewer values may rise and fall together by chance
        return True
    return bool(correlation > _LEAST_CORRELATION and correlation * math.sqrt(free_values) >= _STANDARD_ERRORS)


def _standardised(table: Table) -> Table:
    with np.errstate(all="ignore"):
        return _finite((table - table.mean(axis=0)) / table.std(axis=0))


def _finite(table: Table) -> Table:
    return np.where(np.isfinite(table), table, 0)
