"""The reader of an `IterableDataset`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .._core.faults import load_fault
from .batch import MISSING, LoadedBatch, Variables
from .lookahead import Ahead
from .readers import Caught, is_a_workers_death
from .status import ENTRY, LOADING, WorkerStatus

_FARTHEST_LOOK_AHEAD = 1000


class GeneratorWatch(Protocol):
    """Reads the variables of a stream's generator. It is false if they show no file."""

    def __bool__(self) -> bool: ...

    def snapshot(self) -> Variables | None: ...


class StreamReader:
    """Reads one pass over a stream. `watch` is given the stream's iterator after its first sample."""

    def __init__(
        self,
        dataset: Any,
        status: WorkerStatus,
        watch: Callable[[Any], GeneratorWatch] | None = None,
        caught: Caught = (Exception,),
    ) -> None:
        self._status, self._make_watch, self._caught = status, watch, caught
        self._watch: GeneratorWatch | None = None
        self.ahead: Ahead = collections.deque()
        self.position = 0
        self.ended = False
        try:
            self.iterator = iter(dataset)
        except Exception as error:  # it is reported as the first sample's
            self.iterator = iter(())
            self.ahead.append(error)

    def _next(self) -> tuple[Any, Variables | None]:
        sample = next(self.iterator)
        if self._make_watch is not None:
            self._watch, self._make_watch = self._make_watch(self.iterator), None
        return sample, self._watch.snapshot() if self._watch else None

    def read(self, size: int) -> LoadedBatch:
        """Up to `size` samples. An exception ends the batch, with a fault in the last place."""
        variables: list[Variables | None] = []
        batch = LoadedBatch([], start=self.position, variables=variables)
        samples, words = batch.samples, self._status.words
        plain = not (self._watch or self._make_watch or self.ahead)
        self._status.begin(None, LOADING)
        try:
            iterator, keep = self.iterator, samples.append
            for words[ENTRY] in range(self.position, self.position + size):
                if plain:
                    keep(next(iterator))
                    continue
                item = self.ahead.popleft() if self.ahead else self._next()
                if isinstance(item, Exception):
                    raise item
                samples.append(item[0])
                variables.append(item[1])
        except StopIteration:
            self.ended = True
        except self._caught as error:
            if is_a_workers_death(error):
                raise
            batch.faults.append(load_fault(error, len(samples), stream=True))
            samples.append(MISSING)
        self.position += len(samples)
        return batch

    def look_ahead(self) -> Iterator[LoadedBatch]:
        """The samples that come next, one by one. Each is still read in its turn."""
        for step in range(_FARTHEST_LOOK_AHEAD):
            if step == len(self.ahead):
                try:
                    self.ahead.append(self._next())
                except Exception as error:  # it is raised when its turn comes
                    self.ahead.append(error)
            if isinstance(item := self.ahead[step], Exception):
                return
            yield LoadedBatch([item[0]], start=self.position + step)
