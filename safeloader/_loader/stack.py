"""The default collate, for samples that have been split into columns and found to be alike.

It returns exactly what `default_collate` would, in less time. Large fields go into reused memory, and small ones skip
torch's loop over the samples. No tensor's `.numpy()` is called, since that would forbid the loop to resize it.
"""

from __future__ import annotations

import array
import copy
import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .._checks.columns import CollateRun, Column, Field, Splitter
from .._core.arrays import array_on
from .._core.fields import TooDeep, walk
from .._workers.buffers import LARGE, BufferPool
from .._workers.recycling import Recycler

Memory = BufferPool | Recycler  # Where large fields go: in a worker, and in a loader that has none.
Values = np.ndarray[Any, Any]
StackFunction = Callable[[Any, CollateRun], Any]

_strides = operator.attrgetter("strides")
_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
}


class Stacker:
    """Stacks the batches of one fetcher. Without `memory`, torch stacks the arrays.

    How a column is stacked is chosen once for each run of batches that one splitter has split. So its columns must
    keep their class and dtype, and the first sample its shapes. NumPy arrays must all have that shape.
    """

    def __init__(self, memory: Memory | None) -> None:
        self._memory = memory
        self._splitter: Splitter | None = None
        self._functions: list[tuple[int, StackFunction]] = []  # For the place of each leaf.

    def stack(self, splitter: Splitter, columns: list[Column]) -> CollateRun:
        """Stack each leaf's column, and put the results into containers like the samples'."""
        if self._memory is not None:
            self._memory.begin()
        stacked: list[Any] = list(columns)
        run = CollateRun(None, None, stacked, {})
        try:
            if splitter is not self._splitter:
                self._functions = [(leaf.place, self._function_for(leaf, columns)) for leaf in splitter.leaves]
                self._splitter = splitter
            for place, function in self._functions:
                stacked[place] = function(columns[place], run)
            for field in reversed(splitter.containers):
                items = stacked[field.inside]
                if field.kind != "sequence":  # A tuple or a list becomes a list.
                    items = _named_container(field, columns[field.place][0], items)
                stacked[field.place] = items
        except Exception as error:  # The samples do not stack. The rescue finds out why.
            run.error = error
            return run
        run.batch = stacked[0]
        return run

    def _function_for(self, leaf: Field, columns: list[Column]) -> StackFunction:
        """Return the fastest function that stacks a leaf's column exactly as torch would."""
        example = columns[leaf.place][0]
        if leaf.kind == "tensor":
            return _Tensors(example, self._memory).stack
        if leaf.cls is int:
            return _stack_integers
        if self._memory is not None and _is_an_ordinary_array(example):
            return _Arrays(example, leaf.place, self._memory).stack
        return _stack_as_torch_does


def holds_any_of(sample: Any, classes: tuple[type, ...]) -> bool:
    """Return True if the sample, or anything in it, is of one of these classes."""
    try:
        return any(isinstance(value, classes) for _, value, _ in walk(sample))
    except TooDeep:
        return False


def standard_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, that `torch.empty` gives a tensor of this shape."""
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _named_container(field: Field, first: Any, items: list[Any]) -> Any:
    """Return the stacked `items` in the mapping or named tuple that `default_collate` makes of the `first` sample's."""
    if field.kind == "namedtuple":
        return field.cls(*items)
    assert field.keys is not None
    by_key = dict(zip(field.keys, items))
    if field.cls is dict:
        return by_key
    clone = copy.copy(first)
    clone.update(by_key)
    return clone


def _stack_as_torch_does(column: Any, run: CollateRun) -> Any:
    return default_collate(column)


def _stack_integers(column: Any, run: CollateRun) -> Any:
    """Stack labels by their bytes, which is faster than `torch.tensor` on a list."""
    batch = torch.empty(len(column), dtype=torch.int64)
    if not batch.is_cpu:  # The program has chosen another default device.
        return default_collate(column)
    data = array.array("q", column).tobytes()
    ctypes.memmove(batch.data_ptr(), data, len(data))
    return batch


class _Tensors:
    """Stacks tensors of one class, shape and dtype."""

    def __init__(self, example: torch.Tensor, memory: Memory | None) -> None:
        self._shape = example.shape
        self._dtype = example.dtype
        self._size = example.nbytes
        is_plain = type(example) is torch.Tensor and not example.is_quantized and self._size > 0
        self._memory = memory if is_plain else None
        # With more axes and other strides, the batch may be channels-last, or not, depending on the process.
        self._needed_strides = standard_strides(example.shape) if example.ndim > 2 else None

    def stack(self, column: Any, run: CollateRun) -> torch.Tensor:
        first = column[0]
        size = self._size * len(column)
        has_odd_strides = self._needed_strides is not None and first.stride() != self._needed_strides
        batch: torch.Tensor
        if self._memory is None or has_odd_strides or not first.is_cpu:
            batch = default_collate(column)
        elif size < LARGE:
            batch = torch.stack(column)
        else:
            batch = torch.stack(column, out=self._memory.empty((len(column), *self._shape), self._dtype, size))
        if batch.requires_grad:
            raise ValueError("a batch with a graph is left to default_collate, which treats it otherwise in a worker")
        return batch


class _Arrays:
    """Stacks ordinary NumPy arrays of one shape and dtype. It leaves a view of a float32 batch in the run."""

    def __init__(self, example: Values, place: int, memory: Memory) -> None:
        self._place = place
        self._memory = memory
        self._shape = example.shape
        self._strides = example.strides
        self._size = example.nbytes
        self._numpy_dtype = example.dtype
        self._dtype = _TORCH_DTYPES[example.dtype]
        self._are_joined = example.ndim <= 2 and example.flags.c_contiguous
        # Such a view is read with BLAS, which is kept out of workers because they may be forks.
        self._leaves_a_view = self._dtype is torch.float32 and isinstance(memory, Recycler)

    def stack(self, column: Any, run: CollateRun) -> Any:
        size = self._size * len(column)
        if self._are_joined and size < LARGE:
            batch = self._from_bytes(column, run)
            if batch is not None:
                return batch
        have_the_same_strides = operator.countOf(map(_strides, column), self._strides) == len(column)
        if not have_the_same_strides or not torch.empty(0).is_cpu:  # torch puts arrays on the default device.
            return default_collate(column)
        batch = self._memory.empty((len(column), *self._shape), self._dtype, size)
        values = np.concatenate(column, out=array_on(batch).reshape(-1, *self._shape[1:]))
        if self._leaves_a_view:
            run.float_views[self._place] = values
        return batch

    def _from_bytes(self, column: Any, run: CollateRun) -> torch.Tensor | None:
        """Join the arrays' bytes, which on small arrays takes a third of the time of NumPy's own loop."""
        try:
            data = b"".join(column)
        except TypeError:  # One of them is not contiguous.
            return None
        batch = torch.empty(len(column), *self._shape, dtype=self._dtype)
        if not batch.is_cpu:
            return None
        ctypes.memmove(batch.data_ptr(), data, len(data))
        if self._leaves_a_view:
            run.float_views[self._place] = np.frombuffer(data, self._numpy_dtype)
        return batch


def _is_an_ordinary_array(value: Any) -> bool:
    """Return True if `default_collate` stacks such values into a contiguous tensor that is not empty."""
    if type(value) is not np.ndarray or value.dtype not in _TORCH_DTYPES or not value.ndim or not value.size:
        return False
    if any(stride < 0 or stride % value.itemsize for stride in value.strides):  # torch refuses these.
        return False
    if value.ndim <= 2:
        return True
    return tuple(stride // value.itemsize for stride in value.strides) == standard_strides(value.shape)
