"""`same-object`: samples for different indices that are one and the same memory."""

from __future__ import annotations

import copy
import itertools
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from .._core.copies import copy_containers
from .._core.datasets import innermost, length
from .._core.faults import Fault
from .._core.fields import ARRAYS, FieldPath, TooDeep, field_name, is_numbers, leaves, type_of
from .._core.findings import Finding
from .._schema.values import as_numpy
from .._workers.batch import MISSING, LoadedBatch

HUGE = 1 << 30
_CHECKED = 256
_WATCHED_BATCHES = 8  # of a stream


def address(value: Any) -> int | None:
    """Where a non-empty array starts in memory."""
    if isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value)
        return (value.data_ptr() or None) if dense else None
    return value.ctypes.data if isinstance(value, np.ndarray) and value.size else None


def memory_of(sample: Any) -> dict[FieldPath, Any]:
    """The memory of each array field. Comparable only while the samples are alive."""
    try:
        return {
            path: (start, tuple(value.shape), value.strides if isinstance(value, np.ndarray) else value.stride())
            for path, value in leaves(sample)
            if (start := address(value)) is not None
        }
    except TooDeep:
        return {}


def all_alike(samples: Sequence[Any]) -> bool:
    first = memory_of(samples[0])
    return bool(first) and all(memory_of(sample) == first for sample in samples[1:])


def bytes_in(sample: Any) -> int:
    try:
        return sum(value.nbytes for _, value in leaves(sample) if address(value) is not None)
    except TooDeep:
        return 0


def same_object(sample: Any, batch_size: int, stream: bool) -> Fault:
    arrays = [(path, value) for path, value in leaves(sample) if address(value) is not None]
    fields = ", ".join(f"{field_name(path)} {type_of(value)}" for path, value in arrays[:3])
    size = bytes_in(sample) * batch_size
    if stream:
        problem = f"__iter__ yields the same memory again and again ({fields})"
        advice = ["yield a copy of a buffer that is filled anew: by now, every sample of a batch holds the last values"]
    else:
        problem = f"__getitem__ returns the same memory for different indices ({fields})"
        advice = [
            "if it returns the whole array, index it: return self.x[i], not self.x; __len__ is then len(self.x)",
            "if it fills one buffer each time, return a copy: otherwise every row of a batch is the last sample",
        ]
    if size > HUGE:
        problem += f"; a batch of {batch_size} would take {size / HUGE:.1f} GiB"
    return Fault(Finding("same-object", problem, "error" if size > HUGE else "warning", help=tuple(advice)))


class SameObject:
    """Watches for a dataset that ignores its index. Neighbours may rightly share one cached array, so samples that are
    alike prove it only with further evidence."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._runs: dict[int, _Run | None] = {}  # for each part of the dataset; None once it is settled
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        self._single = not isinstance(dataset, ConcatDataset)
        self._batches = 0
        self.done = False

    def __call__(self, batch: LoadedBatch) -> list[Fault]:
        if self.done or (batch.keys is None and batch.start is None):
            return []  # without keys, these may be draws of one index
        entries = [entry for entry, sample in enumerate(batch.samples) if sample is not MISSING]
        keys = None if batch.keys is None else [batch.keys[entry] for entry in entries]
        fault = self._look([batch.samples[entry] for entry in entries], keys, len(batch.samples)) if entries else None
        return [fault] if fault else []

    def _look(self, samples: Sequence[Any], keys: Sequence[Any] | None, batch_size: int) -> Fault | None:
        """`keys` is None for a stream."""
        self._batches += 1
        if keys is None:
            alike = (
                len(samples) > 1
                and all_alike([samples[0], samples[-1]])
                and all_alike(samples)
                and _contents(samples[0]) == _contents(samples[-1])
            )
            self.done = alike or self._batches >= _WATCHED_BATCHES
            return same_object(samples[0], batch_size, stream=True) if alike else None
        ends = [(keys[0], samples[0]), (keys[-1], samples[-1])]
        settled = all(self._runs.get(id(innermost(self._dataset, key)[0]), True) is None for key, _ in ends)
        for key, sample in () if settled else zip(keys, samples):
            part, place = innermost(self._dataset, key)
            if id(part) not in self._runs:
                self._runs[id(part)] = _Run(part, sample, place)
            if (run := self._runs[id(part)]) is not None and not run.extend(sample, place):
                self._runs[id(part)] = None
            if self._runs[id(part)] is None and self._single:
                self.done = True
                return None
        for name, run in self._runs.items():
            if run is not None and run.is_evident():
                fault = same_object(run.sample, batch_size, stream=False)
                fault.amend(problem=f"{type(run.dataset).__name__}.{fault.finding.problem}")
                if fault.finding.level == "warning":
                    self._runs[name], self.done = None, self._single
                return fault
        return None


class _Run:
    """The samples of one dataset, for as long as they are all one memory."""

    def __init__(self, dataset: Any, sample: Any, key: Any) -> None:
        # The sample is kept alive, so that a new one cannot be at its address by chance.
        self.dataset, self.sample, self._memory = dataset, copy_containers(sample), memory_of(sample)
        self._first = self._lowest = self._highest = key
        self._others = 0  # how many loads were for another key than the first
        self._checksum: int | None = None
        self._contents, self._rows_differ = _contents(sample) if self._memory else [], False

    def extend(self, sample: Any, key: Any) -> bool:
        self._others += type(key) is not type(self._first) or key != self._first
        if type(key) is int and type(self._first) is int:
            self._lowest, self._highest = min(self._lowest, key), max(self._highest, key)
        if not self._memory or memory_of(sample) != self._memory:
            return False
        self._rows_differ = self._rows_differ or _contents(sample) != self._contents
        return True

    def is_evident(self) -> bool:
        size = length(self.dataset)
        arrays = [value for _, value in leaves(self.sample) if address(value) is not None]
        earlier, self._checksum = self._checksum, _checksum(arrays)
        if not self._others:
            return False
        reach = self._highest - self._lowest if type(self._first) is int else self._others
        refilled = earlier is not None and earlier != self._checksum
        # `__len__` counts the rows, or the elements, of the very array that is returned whole.
        whole = any(size in itertools.accumulate(array.shape, operator.mul) for array in arrays)
        held = {address(value) for value in getattr(self.dataset, "__dict__", {}).values() if type(value) in ARRAYS}
        whole = whole and any(address(array) in held or array.shape[:1] == (size,) for array in arrays)
        return refilled or whole or (size is not None and 2 * reach > size and not self._rows_differ)


def _contents(sample: Any) -> list[Any]:
    """The texts and lists of numbers. Rows that differ in these may well share a constant array."""
    return [copy.copy(value) for _, value in leaves(sample) if isinstance(value, (str, bytes)) or is_numbers(value)]


def _checksum(arrays: Sequence[Any]) -> int:
    """Of the first values of each array."""
    heads = [
        array[tuple(slice(_CHECKED) if n >= array.ndim - 2 else slice(1) for n in range(array.ndim))]
        for array in arrays
    ]
    return zlib.crc32(b"".join(values.tobytes() for head in heads if (values := as_numpy(head)) is not None))
