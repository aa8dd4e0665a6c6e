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

from .._core.datasets import innermost, length
from .._core.faults import Fault
from .._core.fields import ARRAYS, NUMBERS, FieldPath, bounded_leaves, field_name, is_numbers, type_of
from .._core.findings import Finding, Level
from .._schema.values import as_numpy
from .._workers.batch import MISSING, LoadedBatch

HUGE = 1 << 30
_CHECKED = 256  # values along each of the last two axes
_FIRST_BATCHES = 8
_MOST_RUNS = 4


def address(value: Any) -> int | None:
    """Return where a non-empty array starts in memory, and None for anything else."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    if not torch._C._has_storage(value):
        return None
    return value.data_ptr() or None


def _arrays_in(sample: Any) -> dict[FieldPath, Any]:
    return {path: value for path, value in bounded_leaves(sample) if address(value) is not None}


def _memory_of(array: Any) -> tuple[Any, ...]:
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    return address(array), tuple(array.shape), strides


def bytes_in(sample: Any) -> int:
    return sum(array.nbytes for array in _arrays_in(sample).values())


class _Seen:
    """What the check needs of one sample. It keeps the arrays alive, so that no new one gets their address."""

    def __init__(self, sample: Any, key: Any, is_stacked: bool) -> None:
        self.key = key
        self.arrays: dict[FieldPath, Any] = {}
        self.contents: list[Any] = []  # Samples that differ in these may well share a constant array.
        for path, value in bounded_leaves(sample):
            if address(value) is not None:
                self.arrays[path] = value
            elif isinstance(value, (str, bytes)) or is_numbers(value):
                self.contents.append(copy.copy(value))
            elif isinstance(value, NUMBERS) and not is_stacked:
                self.contents.append(value)  # It may tell a custom collate which part of the array to cut out.
        self.memory = {path: _memory_of(array) for path, array in self.arrays.items()}

    def is_the_memory_of(self, other: _Seen) -> bool:
        return bool(self.memory) and self.memory == other.memory


class _Run:
    """The samples of one dataset, for as long as they are all one memory."""

    def __init__(self, dataset: Any, first: _Seen) -> None:
        self.dataset, self.first = dataset, first
        self._lowest = self._highest = first.key
        self._other_keys = 0  # how many loads were for another key than the first
        self._checksum: int | None = None
        self._contents_differ = False

    def extend(self, seen: _Seen) -> None:
        first_key = self.first.key
        if type(seen.key) is not type(first_key) or seen.key != first_key:
            self._other_keys += 1
        if type(seen.key) is int and type(first_key) is int:
            self._lowest = min(self._lowest, seen.key)
            self._highest = max(self._highest, seen.key)
        self._contents_differ |= seen.contents != self.first.contents

    def is_evident(self) -> bool:
        """Neighbours may rightly share one cached array, so a run is a fault only with further evidence."""
        is_refilled = self._has_new_values()
        if not self._other_keys:
            return False
        return is_refilled or self._returns_the_whole_array() or self._spans_the_dataset()

    def _has_new_values(self) -> bool:
        earlier, self._checksum = self._checksum, _checksum(list(self.first.arrays.values()))
        return earlier is not None and earlier != self._checksum

    def _returns_the_whole_array(self) -> bool:
        """Return True if `__len__` counts the rows, or the elements, of the very array that is returned."""
        size, arrays = length(self.dataset), self.first.arrays.values()
        if not any(size in itertools.accumulate(array.shape, operator.mul) for array in arrays):
            return False
        attributes = getattr(self.dataset, "__dict__", {}).values()
        held = {address(value) for value in attributes if type(value) in ARRAYS}
        return any(address(array) in held or array.shape[:1] == (size,) for array in arrays)

    def _spans_the_dataset(self) -> bool:
        size = length(self.dataset)
        if size is None or self._contents_differ:
            return False
        reach = self._highest - self._lowest if type(self.first.key) is int else self._other_keys
        return bool(2 * reach > size)


class SameObject:
    """Watches for a dataset that ignores its index, or a stream that refills one buffer.

    Each part of a `ConcatDataset` is judged on its own. So that the cost does not grow with the parts, it compares
    neighbours only, and after the first batches just the two ends of a batch.
    """

    def __init__(self, dataset: Any, is_stacked: bool) -> None:
        """`is_stacked` means that the default collate copies each sample into the batch."""
        self._dataset, self._is_stacked = dataset, is_stacked
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        self._has_parts = isinstance(dataset, ConcatDataset)
        self._runs: dict[int, _Run] = {}  # by the id of a part
        self._settled: set[int] = set()
        self._previous: tuple[Any, Any, Any] = None, None, None  # a part, a key in it, and that sample
        self._batches = 0
        self.done = False

    def __call__(self, batch: LoadedBatch) -> list[Fault]:
        if self.done or (batch.keys is None and batch.start is None):
            return []  # Without keys, these may be draws of one index.
        self._batches += 1
        if batch.keys is None:
            return self._of_a_stream(batch)
        entries: Sequence[int] = range(len(batch.samples))
        if self._batches > _FIRST_BATCHES and len(entries) > 2:
            entries = 0, entries[-1]
        for entry in entries:
            if batch.samples[entry] is not MISSING and not self.done:
                self._see(batch.keys[entry], batch.samples[entry])
        return self._evident_fault(len(batch.samples))

    def _of_a_stream(self, batch: LoadedBatch) -> list[Fault]:
        self.done = self._batches >= _FIRST_BATCHES
        samples = [sample for sample in batch.samples if sample is not MISSING]
        if len(samples) < 2:
            return []
        first, last = _Seen(samples[0], None, self._is_stacked), _Seen(samples[-1], None, self._is_stacked)
        if not last.is_the_memory_of(first) or last.contents != first.contents:
            return []
        if not all(_Seen(sample, None, self._is_stacked).is_the_memory_of(first) for sample in samples):
            return []
        self.done = True
        advice = "yield a copy of a buffer that is filled anew: by now, every sample of a batch holds the last values"
        return [self._fault("__iter__ yields the same memory again and again", first, len(batch.samples), advice)]

    def _see(self, outer_key: Any, sample: Any) -> None:
        part, key = innermost(self._dataset, outer_key)
        if id(part) in self._settled:
            return
        previous_part, previous_key, previous_sample = self._previous
        self._previous = part, key, sample
        if id(part) not in self._runs:
            if part is not previous_part:
                return
            self._runs[id(part)] = _Run(part, _Seen(previous_sample, previous_key, self._is_stacked))
        run, seen = self._runs[id(part)], _Seen(sample, key, self._is_stacked)
        if not seen.is_the_memory_of(run.first):
            self._settle(part)
            return
        run.extend(seen)
        if len(self._runs) > _MOST_RUNS:
            del self._runs[next(iter(self._runs))]

    def _settle(self, part: Any) -> None:
        del self._runs[id(part)]
        self._settled.add(id(part))
        self._previous = None, None, None
        self.done = not self._has_parts

    def _evident_fault(self, batch_size: int) -> list[Fault]:
        run = next((run for run in self._runs.values() if run.is_evident()), None)
        if run is None:
            return []
        fault = self._fault(
            f"{type(run.dataset).__name__}.__getitem__ returns the same memory for different indices",
            run.first,
            batch_size,
            "if it returns the whole array, index it: return self.x[i], not self.x; __len__ is then len(self.x)",
            "if it fills one buffer each time, return a copy: otherwise every row of a batch is the last sample",
        )
        if fault.finding.level == "warning":
            self._settle(run.dataset)
        return [fault]

    def _fault(self, statement: str, seen: _Seen, batch_size: int, *advice: str) -> Fault:
        """It is an error only where the default collate is sure to make a huge batch of it."""
        fields = [f"{field_name(path)} {type_of(array)}" for path, array in seen.arrays.items()]
        problem = f"{statement} ({', '.join(fields[:3])})"
        level: Level = "warning"
        size = batch_size * sum(array.nbytes for array in seen.arrays.values())
        if self._is_stacked and size > HUGE:
            problem += f"; a batch of {batch_size} would take {size / HUGE:.1f} GiB"
            level = "error"
        return Fault(Finding("same-object", problem, level, help=advice))


def _checksum(arrays: Sequence[Any]) -> int:
    """Return a checksum of the first values of each array."""
    checksum = 0
    for array in arrays:
        outer_axes = max(array.ndim - 2, 0)
        corner = (slice(1),) * outer_axes + (slice(_CHECKED),) * (array.ndim - outer_axes)
        values = as_numpy(array[corner])
        if values is not None:
            checksum = zlib.crc32(values.tobytes(), checksum)
    return checksum
