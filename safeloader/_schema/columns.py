"""Holding one field of all a batch's samples to its spec at once. False means only that it takes `Match` to tell."""

from __future__ import annotations

import collections
import itertools
import marshal
from collections.abc import Callable, Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch import aminmax, cat  # a name in the torch module is slow to look up

from .._core.fields import NUMBERS
from .match import array_type
from .specs import Array, Dimension
from .values import offenders

Column = Sequence[Any]
Axes = Sequence[Sequence[int]]  # for each axis, its size in each sample
Reader = Callable[[Column], Axes | None]  # None if a rank, a dtype or a value may not fit

_JOINED = 16 * 1024  # bytes in a sample; a larger one is read where it is
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_INTS = (None, "int", "int64")
_RECORD = np.dtype([("code", "u1"), ("value", "<i4")])


class ColumnTest:
    """It is made from the fields of one sample that fits, by the places of their columns, which have the same types."""

    def __init__(self, declared: dict[int, tuple[Array, Any]]) -> None:
        types: dict[int, Any] = {place: array_type(value) for place, (_, value) in declared.items()}
        dimensions = {place: spec.spelled_out(len(types[place].shape)) for place, (spec, _) in declared.items()}
        uses = collections.Counter(each.name for own in dimensions.values() for each in own if each.name)
        self._readers: list[tuple[int, Reader]] = []
        sized: list[Dimension] = []  # for each axis that the readers give
        for place, (spec, value) in declared.items():
            is_sized = any(_is_bounded(each) or uses[each.name or ""] > 1 for each in dimensions[place])
            if spec.limits_values and not is_sized and _is_a_sequence_of_ids(value, spec):
                self._readers.append((place, _sequences(value.dtype, spec)))
            elif type(value) is not int or spec.limits_values:
                self._readers.append((place, _reader(value, types[place].dtype, len(dimensions[place]), spec)))
                sized += dimensions[place]
        self._bounded = [(axis, each.lo, each.hi) for axis, each in enumerate(sized) if _is_bounded(each)]
        named = ([axis for axis, each in enumerate(sized) if each.name == name] for name in uses)
        self._equal = [pair for axes in named for pair in itertools.pairwise(axes)]

    def __call__(self, columns: list[Column]) -> bool:
        axes: list[Sequence[int]] = []
        for place, read in self._readers:
            if (own := read(columns[place])) is None:
                return False
            axes += own
        for axis, least, most in self._bounded:
            sizes = axes[axis]
            if sizes.count(least) != len(sizes) and (min(sizes) < least or max(sizes) > most):
                return False
        return not self._equal or all(axes[one] == axes[other] for one, other in self._equal)


def _is_bounded(dimension: Dimension) -> bool:
    return dimension.lo > 0 or dimension.hi < np.inf


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _is_a_sequence_of_ids(value: Any, spec: Array) -> bool:
    is_short = _is_dense(value) and value.ndim == 1 and value.nbytes <= _JOINED
    return is_short and bool(spec.ranges) and value.dtype in (torch.int64, torch.int32)


def _sequences(dtype: torch.dtype, spec: Array) -> Reader:
    """Joining them also proves that each has one axis, so their shapes are not read."""
    low, high = spec.ranges[0]

    def sequences(column: Any) -> Axes | None:
        if countOf(map(_dtype, column), dtype) != len(column) or (joined := cat(column)).ndim != 1:
            return None
        least: Any
        most: Any
        least, most = aminmax(joined)
        return () if (low <= least.tolist() and most.tolist() <= high) or offenders(joined, spec) is None else None

    return sequences


def _reader(first: Any, dtype: str | None, rank: int, spec: Array) -> Reader:
    cls, is_limited = type(first), spec.limits_values
    low, high = spec.ranges[0] if spec.ranges else (-np.inf, np.inf)

    def arrays(column: Any) -> Axes | None:
        axes = list(zip(*map(_shape, column), strict=True))
        if len(axes) != rank or countOf(map(_dtype, column), first_dtype) != len(column):
            return None
        if not is_limited:
            return axes
        if column[0].nbytes > _JOINED:
            return axes if all(offenders(each, spec) is None for each in column) else None
        if cls is np.ndarray:
            joined: Any = np.concatenate(column, axis=None)
        elif all(sizes.count(sizes[0]) == len(sizes) for sizes in axes[1:]):
            joined = cat(column) if axes else torch.stack(column)
        else:
            joined = cat([each.reshape(-1) for each in column])
        return axes if offenders(joined, spec) is None else None

    def integers(column: Column) -> Axes | None:
        return () if (low <= min(column) and max(column) <= high) or offenders(list(column), spec) is None else None

    def numbers(column: Column) -> Axes | None:
        return () if not is_limited or offenders(np.array(column), spec) is None else None

    def lists_of_integers(column: Any) -> Axes | None:
        # One pass in C: marshal writes a list's head, and an int of 32 bits but no bool, each as a code and 4 bytes.
        sizes, data = tuple(map(len, column)), marshal.dumps(column, 2)
        if len(data) != _RECORD.itemsize * (1 + len(sizes) + (total := sum(sizes))):
            return one_by_one(column)
        if data[:: _RECORD.itemsize].count(b"i") != total:
            return one_by_one(column)
        if not is_limited or not total:
            return [sizes]
        records = np.frombuffer(data, _RECORD)
        values = records["value"][records["code"] == ord("i")]
        fits = low <= values[values.argmin()] and values[values.argmax()] <= high
        return [sizes] if fits or offenders(values, spec) is None else None

    def one_by_one(column: Column) -> Axes | None:
        types: list[Any] = list(map(array_type, column))
        if any(each is None or each.shape is None or each.dtype not in (dtype, None) for each in types):
            return None
        if is_limited and any(offenders(each, spec) is not None for each in column):
            return None
        return axes if len(axes := list(zip(*map(_shape, types), strict=True))) == rank else None

    if cls is np.ndarray or _is_dense(first):
        first_dtype = first.dtype
        return arrays
    if cls is list and rank == 1 and (type(first[0]) is int and dtype == "int64" if first else spec.dtype in _INTS):
        return lists_of_integers
    return integers if cls is int else numbers if isinstance(first, NUMBERS) else one_by_one
