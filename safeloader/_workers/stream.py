"""The reader of an `IterableDataset`."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from .._core.faults import load_fault
from .batch import MISSING, LoadedBatch
from .lookahead import Ahead
from .readers import Caught, is_a_workers_death
from .status import ENTRY, LOADING, WorkerStatus

_FARTHEST_LOOK_AHEAD = 1000


class StreamReader:
    """Reads one pass over a stream."""

    def __init__(self, dataset: Any, status: WorkerStatus, caught: Caught = (Exception,)) -> None:
        self._status, self._caught = status, caught
        self.ahead: Ahead = collections.deque()
        self.position = 0
        self.ended = False
        try:
            self.iterator = iter(dataset)
        except Exception as error:  # it is reported as the first sample's
            self.iterator = iter(())
            self.ahead.append(error)

    def read(self, size: int) -> LoadedBatch:
        """Up to `size` samples. An exception ends the batch, with a fault in the last place."""
        batch = LoadedBatch([], start=self.position)
        samples, words = batch.samples, self._status.words
        self._status.begin(None, LOADING)
        try:
            iterator, ahead, keep = self.iterator, self.ahead, samples.append
            for words[ENTRY] in range(self.position, self.position + size):
                if ahead:
                    keep(self._take_from_ahead())
                else:
                    keep(next(iterator))
        except StopIteration:
            self.ended = True
        except self._caught as error:
            if is_a_workers_death(error):
                raise
            batch.faults.append(load_fault(error, len(samples), stream=True))
            samples.append(MISSING)
        self.position += len(samples)
        return batch

    def _take_from_ahead(self) -> Any:
        item = self.ahead.popleft()
        if isinstance(item, Exception):
            raise item
        return item[0]

    def look_ahead(self) -> Iterator[LoadedBatch]:
        """The samples that come next, one by one. Each is still read in its turn."""
        for step in range(_FARTHEST_LOOK_AHEAD):
            if step == len(self.ahead):
                try:
                    self.ahead.append((next(self.iterator),))
                except Exception as error:  # it is raised when its turn comes
                    self.ahead.append(error)
            if isinstance(item := self.ahead[step], Exception):
                return
            yield LoadedBatch([item[0]], start=self.position + step)
