"""`same-object`: samples for different indices that are one and the same memory."""

from __future__ import annotations

import copy
import itertools
import operator
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from .._core.arrays import as_numpy
from .._core.datasets import length
from .._core.faults import Fault, new_fault
from .._core.fields import ARRAYS, NUMBERS, FieldPath, field_name, is_numbers, leaves, type_of
from .._core.unwrap import has_parts, innermost
from .._workers.batch import MISSING, LoadedBatch

HUGE = 1 << 30  # A batch of more bytes than this may exhaust the memory, so it is not stacked from faulty samples.

_CORNER = 256  # A checksum reads so many values along each of an array's last two axes.
_FIRST_BATCHES = 8
_MOST_RUNS = 4

_ADVICE_FOR_A_STREAM = (
    "yield a copy of a buffer that is filled anew: by now, every sample of a batch holds the last values",
)
_ADVICE = (
    "if it returns the whole array, index it: return self.x[i], not self.x; __len__ is then len(self.x)",
    "if it fills one buffer each time, return a copy: otherwise every row of a batch is the last sample",
)

_Array = torch.Tensor | np.ndarray[Any, Any]


def address(value: Any) -> int | None:
    """Return where a non-empty array starts in memory, and None for anything else."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    if not torch._C._has_storage(value):
        return None
    return value.data_ptr() or None


def bytes_in(sample: Any) -> int:
    """Return the size of all the arrays of a sample."""
    return sum(value.nbytes for _, value in leaves(sample, bounded=True) if address(value) is not None)


def _memory_of(array: _Array) -> tuple[int | None, tuple[int, ...], tuple[int, ...]]:
    """Return what two arrays have in common if they are the same view of the same memory."""
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    return address(array), tuple(array.shape), strides


def _checksum_of_corners(arrays: Iterable[_Array]) -> int:
    """Return a checksum of the first values of each array, in a time that does not grow with its size."""
    checksum = 0
    for array in arrays:
        outer_axes = max(array.ndim - 2, 0)
        corner = (slice(1),) * outer_axes + (slice(_CORNER),) * (array.ndim - outer_axes)
        values = as_numpy(array[corner])
        if values is not None:
            checksum = zlib.crc32(values.tobytes(), checksum)
    return checksum


class _SampleMemory:
    """Where the arrays of one sample lie. It keeps them alive, so that no new array gets their address."""

    def __init__(self, sample: Any, is_stacked: bool) -> None:
        self.arrays: dict[FieldPath, _Array] = {}
        self.other_values: list[Any] = []  # Samples that differ in these may well share a constant array.
        for path, value in leaves(sample, bounded=True):
            if address(value) is not None:
                self.arrays[path] = value
            elif isinstance(value, (str, bytes)) or is_numbers(value):
                self.other_values.append(copy.copy(value))
            elif isinstance(value, NUMBERS) and not is_stacked:
                self.other_values.append(value)  # It may tell a custom collate which part of the array to cut out.
        self._views = {path: _memory_of(array) for path, array in self.arrays.items()}

    def is_same_as(self, other: _SampleMemory) -> bool:
        """Return True if the two samples have arrays, and all of them are the same memory."""
        return bool(self._views) and self._views == other._views


class _Run:
    """The samples of one dataset, for as long as they are all one memory."""

    def __init__(self, dataset: Dataset[Any], key: Any, first: _SampleMemory) -> None:
        self.dataset = dataset
        self.first = first
        self._first_key = key
        self._lowest_key = key
        self._highest_key = key
        self._loads_of_other_keys = 0
        self._checksum: int | None = None
        self._other_values_differ = False

    def extend(self, key: Any, memory: _SampleMemory) -> None:
        """Add a sample that is the same memory as the first."""
        if type(key) is not type(self._first_key) or key != self._first_key:
            self._loads_of_other_keys += 1
        if type(key) is int and type(self._first_key) is int:
            self._lowest_key = min(self._lowest_key, key)
            self._highest_key = max(self._highest_key, key)
        if memory.other_values != self.first.other_values:
            self._other_values_differ = True

    def is_a_fault(self) -> bool:
        """Return True if something shows the run to be a fault, since neighbours may rightly share a cached array."""
        is_refilled = self._has_new_values()
        if not self._loads_of_other_keys:
            return False
        return is_refilled or self._returns_the_whole_array() or self._spans_the_dataset()

    def _has_new_values(self) -> bool:
        """Return True if the values in the shared memory have changed since the last call."""
        earlier = self._checksum
        self._checksum = _checksum_of_corners(self.first.arrays.values())
        return earlier is not None and earlier != self._checksum

    def _returns_the_whole_array(self) -> bool:
        """Return True if `__len__` counts the rows, or the elements, of the very array that is returned."""
        size = length(self.dataset)
        arrays = self.first.arrays.values()
        if not any(size in itertools.accumulate(array.shape, operator.mul) for array in arrays):
            return False
        attributes = getattr(self.dataset, "__dict__", {}).values()
        stored = {address(value) for value in attributes if type(value) in ARRAYS}
        return any(address(array) in stored or array.shape[:1] == (size,) for array in arrays)

    def _spans_the_dataset(self) -> bool:
        """Return True if samples that are equal in every way reach over more than half of the dataset."""
        size = length(self.dataset)
        if size is None or self._other_values_differ:
            return False
        reach = self._loads_of_other_keys
        if type(self._first_key) is int:
            reach = self._highest_key - self._lowest_key
        return 2 * reach > size


class _Load(NamedTuple):
    """A sample, with the innermost dataset that it has come from and its key there."""

    part: Dataset[Any]
    key: Any
    sample: Any


class SameObject:
    """Watches for a dataset that ignores its index, or a stream that refills one buffer.

    Each part of a `ConcatDataset` is judged on its own. So that the cost does not grow with the parts, it compares
    neighbours only, and after the first batches just the two ends of a batch.
    """

    def __init__(self, dataset: Dataset[Any], is_stacked: bool) -> None:
        """`is_stacked` means that the default collate copies each sample into the batch."""
        self._dataset = dataset
        self._is_stacked = is_stacked
        self._has_parts = has_parts(dataset)
        self._runs: dict[int, _Run] = {}  # By the id of a part.
        self._decided_parts: set[int] = set()
        self._previous: _Load | None = None
        self._batches = 0
        self.done = False  # No later batch can show a fault.

    def __call__(self, batch: LoadedBatch) -> list[Fault]:
        """Look at one more batch, and return the fault if it is now plain."""
        if self.done:
            return []
        if batch.keys is None and batch.start is None:
            return []  # Without keys, these may be draws of one index.
        self._batches += 1
        if batch.keys is None:
            return self._faults_of_a_stream(batch)
        entries: Sequence[int] = range(len(batch.samples))
        if self._batches > _FIRST_BATCHES and len(entries) > 2:
            entries = (0, entries[-1])
        for entry in entries:
            if batch.samples[entry] is not MISSING and not self.done:
                self._add(batch.keys[entry], batch.samples[entry])
        return self._faults_of_the_runs(len(batch.samples))

    def _faults_of_a_stream(self, batch: LoadedBatch) -> list[Fault]:
        """Return a fault if all the samples of this batch are one memory, and nothing else tells its ends apart."""
        self.done = self._batches >= _FIRST_BATCHES
        samples = [sample for sample in batch.samples if sample is not MISSING]
        if len(samples) < 2:
            return []
        first = _SampleMemory(samples[0], self._is_stacked)
        last = _SampleMemory(samples[-1], self._is_stacked)
        if not last.is_same_as(first) or last.other_values != first.other_values:
            return []
        if not all(_SampleMemory(sample, self._is_stacked).is_same_as(first) for sample in samples):
            return []
        self.done = True
        statement = "__iter__ yields the same memory again and again"
        return [self._fault(statement, first, len(batch.samples), _ADVICE_FOR_A_STREAM)]

    def _add(self, outer_key: Any, sample: Any) -> None:
        """Add a sample to its part's run, which two neighbours from that part begin. Other memory clears the part."""
        part, key = innermost(self._dataset, outer_key)
        if id(part) in self._decided_parts:
            return
        previous = self._previous
        self._previous = _Load(part, key, sample)
        if id(part) not in self._runs:
            if previous is None or previous.part is not part:
                return
            self._runs[id(part)] = _Run(part, previous.key, _SampleMemory(previous.sample, self._is_stacked))
        run = self._runs[id(part)]
        memory = _SampleMemory(sample, self._is_stacked)
        if not memory.is_same_as(run.first):
            self._stop_watching(part)
            return
        run.extend(key, memory)
        if len(self._runs) > _MOST_RUNS:  # Each run keeps a sample alive.
            oldest = next(iter(self._runs))
            del self._runs[oldest]

    def _stop_watching(self, part: Dataset[Any]) -> None:
        """Leave a part alone from now on, as it has been cleared or reported."""
        del self._runs[id(part)]
        self._decided_parts.add(id(part))
        self._previous = None
        self.done = not self._has_parts

    def _faults_of_the_runs(self, batch_size: int) -> list[Fault]:
        """Return the fault of the first run that is one. A warning is given once, and an error for every batch."""
        run = next((run for run in self._runs.values() if run.is_a_fault()), None)
        if run is None:
            return []
        statement = f"{type(run.dataset).__name__}.__getitem__ returns the same memory for different indices"
        fault = self._fault(statement, run.first, batch_size, _ADVICE)
        if fault.finding.level == "warning":
            self._stop_watching(run.dataset)
        return [fault]

    def _fault(self, statement: str, memory: _SampleMemory, batch_size: int, advice: Sequence[str]) -> Fault:
        """Return the fault. It has a level of its own: an error, where the default collate would make a huge batch."""
        fields = [f"{field_name(path)} {type_of(array)}" for path, array in memory.arrays.items()]
        problem = f"{statement} ({', '.join(fields[:3])})"
        fault = new_fault(problem, *advice)
        fault.amend(check="same-object", level="warning")
        size = batch_size * sum(array.nbytes for array in memory.arrays.values())
        if self._is_stacked and size > HUGE:
            fault.amend(level="error", problem=f"{problem}; a batch of {batch_size} would take {size / HUGE:.1f} GiB")
        return fault
