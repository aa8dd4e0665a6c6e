"""Holding one field of all a batch's samples to its spec at once. False means only that it takes `Match` to tell."""

from __future__ import annotations

import collections
import itertools
import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._core.fields import FieldPath
from .match import array_type
from .specs import REST, Array, Dimension
from .values import offenders, surely_fits

Column = Sequence[Any]
Axes = Sequence[Sequence[int]]  # for each axis, its size in each sample
Reader = Callable[[Column], Axes | None]  # None if a dtype or a value may not fit

_JOINED = 16 * 1024  # bytes in a sample; a larger one is read where it is
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
_RECORD = np.dtype([("code", "u1"), ("value", "<i4")])


class ColumnTest:
    """It is made from the fields of one sample that fits, and is given columns of the same types."""

    def __init__(self, declared: dict[FieldPath, Array], fields: dict[FieldPath, Any]) -> None:
        self._bounded: list[tuple[int, Dimension]] = []
        named: dict[str, list[int]] = collections.defaultdict(list)
        types: dict[FieldPath, Any] = {path: array_type(fields[path]) for path in declared}
        dimensions = [
            (path, each)
            for path, spec in declared.items()
            for each in _spelled_out(spec.dimensions, len(types[path].shape))
        ]
        for axis, (_, dimension) in enumerate(dimensions):
            self._bounded += [(axis, dimension)] * (dimension.lo > 0 or dimension.hi < np.inf)
            named[dimension.name or ""].append(axis)
        self._equal = [pair for name, places in named.items() if name for pair in itertools.pairwise(places)]
        sized = {dimensions[axis][0] for axis in (*(axis for axis, _ in self._bounded), *itertools.chain(*self._equal))}
        self._readers = [
            (path, _reader(fields[path], types[path].dtype, spec, path in sized), len(types[path].shape))
            for path, spec in declared.items()
        ]

    def __call__(self, columns: dict[FieldPath, Column]) -> bool:
        axes: list[Sequence[int]] = []
        for path, read, rank in self._readers:
            if (own := read(columns[path])) is None or len(own) != rank:
                return False
            axes += own
        for axis, dimension in self._bounded:
            sizes = axes[axis]
            if sizes.count(dimension.lo) != len(sizes) and (min(sizes) < dimension.lo or max(sizes) > dimension.hi):
                return False
        return not self._equal or all(axes[one] == axes[other] for one, other in self._equal)


def _spelled_out(dimensions: tuple[Dimension, ...], rank: int) -> tuple[Dimension, ...]:
    if REST not in dimensions:
        return dimensions
    place = dimensions.index(REST)
    return (*dimensions[:place], *[Dimension()] * (rank - len(dimensions) + 1), *dimensions[place + 1 :])


def _reader(first: Any, dtype: str | None, spec: Array, is_sized: bool) -> Reader:
    """`is_sized` means that the schema says something of its sizes."""
    cls, is_limited = type(first), spec.limits_values
    low, high = spec.ranges[0] if spec.ranges else (-np.inf, np.inf)

    def arrays(column: Column) -> Axes | None:
        if list(map(_dtype, column)).count(first_dtype) != len(column):
            return None
        if is_a_sequence and len(column[0]) < _JOINED // 8:  # joining them also proves that each has one axis
            joined: Any = torch.cat(column)  # type: ignore[arg-type]
            return (
                [()] if joined.dim() == 1 and (surely_fits(joined, spec) or offenders(joined, spec) is None) else None
            )
        axes = list(zip(*map(_shape, column), strict=True))
        if not is_limited:
            return axes
        if column[0].nbytes > _JOINED:
            return axes if all(offenders(each, spec) is None for each in column) else None
        if cls is np.ndarray:
            joined = np.concatenate(column, axis=None)
        elif all(sizes.count(sizes[0]) == len(sizes) for sizes in axes[1:]):
            joined = torch.cat(column) if axes else torch.stack(column)  # type: ignore[arg-type]
        else:
            joined = torch.cat([each.reshape(-1) for each in column])
        return axes if offenders(joined, spec) is None else None

    def integers(column: Column) -> Axes | None:
        fits = not is_limited or low <= min(column) <= max(column) <= high or offenders(list(column), spec) is None
        return () if fits else None

    def lists_of_integers(column: Column) -> Axes | None:
        # One pass in C: marshal writes a list's head, and an int of 32 bits but no bool, each as a code and 4 bytes.
        sizes, data = tuple(map(len, column)), marshal.dumps(list(column), 2)
        if 0 in sizes or len(data) != _RECORD.itemsize * (1 + len(sizes) + (total := sum(sizes))):
            return one_by_one(column)
        records = np.frombuffer(data, _RECORD)
        if np.count_nonzero(is_integer := records["code"] == ord("i")) != total:
            return one_by_one(column)
        if not is_limited:
            return [sizes]
        values = records["value"][is_integer]
        return [sizes] if low <= values.min() <= values.max() <= high or offenders(values, spec) is None else None

    def one_by_one(column: Column) -> Axes | None:
        types: list[Any] = list(map(array_type, column))
        if any(each is None or each.shape is None or each.dtype not in (dtype, None) for each in types):
            return None
        if is_limited and any(offenders(each, spec) is not None for each in column):
            return None
        return list(zip(*map(_shape, types), strict=True))

    if cls is np.ndarray or (cls is torch.Tensor and first.layout is torch.strided and not first.is_nested):
        first_dtype = first.dtype
        is_a_sequence = cls is torch.Tensor and first.ndim == 1 and is_limited and not is_sized
        return arrays
    if cls is list and dtype == "int64" and type(first[0]) is int:
        return lists_of_integers
    return integers if cls is int else one_by_one
