"""Timing samples one by one, to find the slowest and their files."""

from __future__ import annotations

import functools
import heapq
import itertools
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .._core.datasets import hashable_key, load_one, plain_key
from .._core.listing import listed_file
from .._core.text import brief, error_text
from .._core.unwrap import loads_in_bulk
from .._core.user_code import may_fail
from .._diagnose.sources import existing, keyed_source
from .._inspect.given import Given
from .._workers.opened import BatchFiles, OpenedFiles
from .._workers.status import WorkerStatus
from .keys import Keys
from .result import SlowSample
from .sampling import StackSampler

_MOST_LOADS = 20_000
_MOST_FAILURES_IN_A_ROW = 20
_SLOWEST = 5
_FEWEST_FIRST_LOADS = 5
_END = object()


class Singles:
    """Loads samples with no collate and no checks, and keeps the time of each."""

    def __init__(self, given: Given, keys: Keys | None, sampler: StackSampler) -> None:
        """`keys` is None for a stream."""
        self.failures: list[str] = []
        self.stream_length: int | None = None  # known once the stream has ended
        self._given = given
        self._sampler = sampler
        self._is_bulk = given.is_batched and loads_in_bulk(given.dataset)
        self._loads = self._stream_loads()
        if keys is not None:
            self._loads = self._keyed_loads(keys)
        self._opened = OpenedFiles(WorkerStatus.unwatched())
        self._times: list[float] = []
        self._first_times: list[float] = []  # of each sample's first load
        self._samples: dict[Hashable, SlowSample] = {}
        self._candidates: list[Hashable] = []  # the keys of the slowest, once they have been chosen
        self._loading: tuple[Any, float, BatchFiles] | None = None  # the key, when its load began, and its files

    @property
    def count(self) -> int:
        """How many loads have succeeded."""
        return len(self._times)

    @property
    def mean_seconds(self) -> float | None:
        """The mean time of a load. The first may import modules or fill a buffer, and counts only if it is alone."""
        if not self._times:
            return None
        return statistics.fmean(self._times[1:] or self._times)

    @property
    def usual_seconds(self) -> float:
        """The time that a sample can be expected to add to a batch, or 0 if that is not known."""
        if not self._times or self._is_bulk:
            return 0.0
        return statistics.median_low(self._times)

    @property
    def first_load_seconds(self) -> float:
        """The usual time of a sample that has not been loaded before, or 0 if that is not known."""
        if len(self._first_times) < _FEWEST_FIRST_LOADS or self._is_bulk:
            return 0.0
        return statistics.median_low(self._first_times)

    def run(self, until: float) -> None:
        """Load at least one sample, and go on until that time."""
        failures_in_a_row = 0
        try:
            for key, load in self._loads:
                failures_in_a_row += 1
                if self._time(key, load):
                    failures_in_a_row = 0
                is_enough = self.count >= _MOST_LOADS or failures_in_a_row == _MOST_FAILURES_IN_A_ROW
                if is_enough or time.perf_counter() >= until:
                    return
        except Exception as error:
            self.failures.append(f"no samples could be drawn: {error_text(error)}")

    def confirm_slowest(self, until: float) -> None:
        """Load the slowest samples again, as far as the time allows, and rule out all others."""
        if self._given.is_stream:
            return
        self._candidates = heapq.nlargest(2 * _SLOWEST, self._samples, key=self._seconds_of)
        first_loads = self.count
        for key in self._candidates:
            sample = self._samples[key]
            if time.perf_counter() + sample.seconds < until:
                self._time(sample.index, self._load_of(sample.index))
        del self._times[first_loads:]  # They would raise the mean.

    def _seconds_of(self, key: Hashable) -> float:
        return self._samples[key].seconds

    def _load_of(self, key: Any) -> Callable[[], Any]:
        return functools.partial(load_one, self._given.dataset, key, self._is_bulk)

    def note_interruption(self) -> str:
        """Count the load that has been interrupted among the slowest, and return a note on it."""
        self._sampler.keep()
        if self._loading is None:
            return "the time ran out while the sampler was drawing"
        key, began, files = self._loading
        seconds = time.perf_counter() - began
        self._samples[hashable_key(key)] = SlowSample(key, seconds, tuple(files.own(0)))
        return f"{self._name(key)} was still loading after {seconds:.1f} s, and was interrupted"

    def slowest(self) -> tuple[SlowSample, ...]:
        """Return the slowest samples, slowest first."""
        keys = heapq.nlargest(_SLOWEST, self._candidates or self._samples, key=self._seconds_of)
        slowest = [self._samples[key] for key in keys]
        return tuple(sample._replace(files=self._files_of(sample)) for sample in slowest)

    def _keyed_loads(self, keys: Keys) -> Iterator[tuple[Any, Callable[[], Any]]]:
        drawn: Iterator[Any] = iter(keys)
        if self._given.is_batched:
            drawn = itertools.chain.from_iterable(drawn)
        for key in drawn:
            yield plain_key(key), self._load_of(key)

    def _stream_loads(self) -> Iterator[tuple[Any, Callable[[], Any]]]:
        samples = iter(self._given.dataset)
        for position in itertools.count():
            if self.stream_length is not None or self.failures:
                return
            yield position, functools.partial(next, samples, _END)

    def _time(self, key: Any, load: Callable[[], Any]) -> bool:
        """Load one sample, and return False if that fails."""
        files = BatchFiles(self._opened, ())
        began = time.perf_counter()
        self._loading = key, began, files
        try:
            sample = load()
            seconds = time.perf_counter() - began
        except Exception as error:
            self.failures.append(f"{self._name(key)} failed to load: {error_text(error)}")
            self._sampler.discard()
            self._loading = None
            return False
        finally:
            files.stop()
        self._loading = None
        if sample is _END:
            self.stream_length = key
        else:
            self._add(SlowSample(key, seconds, self._files_read(sample, files)))
        return True

    def _files_read(self, sample: Any, files: BatchFiles) -> tuple[str, ...]:
        """Return the files that this load has opened. A stream may read ahead, so its sample must name one."""
        if self._given.is_stream:
            shard = keyed_source(sample)
            return () if shard is None else (shard.path,)
        return tuple(files.own(0))

    def _add(self, sample: SlowSample) -> None:
        """Keep a sample's time. Of several loads the fastest counts, since the machine may have been busy."""
        self._sampler.keep()
        self._times.append(sample.seconds)
        key = hashable_key(sample.index)
        if key not in self._samples:
            self._first_times.append(sample.seconds)
        earlier = self._samples.get(key, sample)
        files = tuple(path for path in earlier.files if path in sample.files)  # A first load also opens shared ones.
        self._samples[key] = SlowSample(sample.index, min(earlier.seconds, sample.seconds), files)

    def _files_of(self, sample: SlowSample) -> tuple[str, ...]:
        """Return the file that `source=` or the dataset's listing gives, or else those that only this sample opened."""
        if self._given.is_stream:
            return sample.files
        listed = None
        with may_fail():  # The user's function may raise, or return no path.
            listed = listed_file(self._given.dataset, sample.index)
            if self._given.source is not None:
                listed = os.fsdecode(self._given.source(sample.index))
        if listed is not None:
            return (listed,)
        others = {path for other in self._samples.values() if other.index != sample.index for path in other.files}
        return tuple(path for path in sample.files if path not in others and existing(path))

    def _name(self, key: Any) -> str:
        if self._given.is_stream:
            return f"position {key} of the stream"
        return f"sample {brief(key)}"
