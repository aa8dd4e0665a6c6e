"""The reader of an `IterableDataset`, which can look ahead in its stream to find a replacement for a bad sample."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from .._core.faults import load_fault
from .batch import MISSING, LoadedBatch
from .readers import Caught, is_a_workers_death
from .status import ENTRY, LOADING, WorkerStatus

_FARTHEST_LOOK_AHEAD = 1000
# The keys of a saved state that holds samples which were read ahead.
_AHEAD_KEY = "safeloader_ahead"
_ITERATOR_KEY = "iterator"

# What a stream has yielded or raised ahead of its turn. A sample is in a tuple, since it may itself be an exception.
Ahead = collections.deque[tuple[Any] | Exception]


class StreamReader:
    """Reads one pass over a stream. An exception of a `caught` class becomes the fault of the sample that was due."""

    def __init__(self, dataset: Any, status: WorkerStatus, caught: Caught = (Exception,)) -> None:
        self._status = status
        self._caught = caught
        self.ahead: Ahead = collections.deque()
        self.position = 0
        self.ended = False
        try:
            self.iterator = iter(dataset)
        except Exception as error:  # It is reported as the first sample's.
            self.iterator = iter(())
            self.ahead.append(error)

    def read(self, size: int) -> LoadedBatch:
        """Return the next `size` samples, or fewer. An exception ends the batch, with a fault for its last entry."""
        samples: list[Any] = []
        batch = LoadedBatch(samples, start=self.position)
        # The loop runs for every sample, so all that it needs is in local names.
        words = self._status.words
        iterator = self.iterator
        ahead = self.ahead
        keep = samples.append
        self._status.begin(None, LOADING)
        try:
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
        """Return the first sample that was read ahead, or raise what the stream raised in its place."""
        item = self.ahead.popleft()
        if isinstance(item, Exception):
            raise item
        return item[0]

    def look_ahead(self) -> Iterator[LoadedBatch]:
        """Yield the samples that come next, each as a batch of one. `read` still returns each of them in its turn."""
        for distance in range(_FARTHEST_LOOK_AHEAD):
            if distance == len(self.ahead):
                try:
                    self.ahead.append((next(self.iterator),))
                except Exception as error:  # It is raised when its turn comes, and so is the end of the stream.
                    self.ahead.append(error)
            item = self.ahead[distance]
            if isinstance(item, Exception):
                return
            yield LoadedBatch([item[0]], start=self.position + distance)


def is_stateful(value: Any) -> bool:
    """Return True if `StatefulDataLoader` would save and restore the state of this dataset, iterator or sampler."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class SavedIterator:
    """Stands for a stream's iterator before `StatefulDataLoader`, and adds the samples read ahead to its state.

    Without them a resumed run would skip those samples. The state is the iterator's own until there is a look ahead.
    """

    def __init__(self, iterator: Any, ahead: Ahead) -> None:
        self._iterator = iterator
        self._ahead = ahead
        # This stays True once it is set: torchdata sends changes, and takes a state of None for no change.
        self._has_looked_ahead = False

    def __next__(self) -> Any:
        return next(self._iterator)

    def state_dict(self) -> Any:
        state = None
        if is_stateful(self._iterator):
            state = self._iterator.state_dict()
        if self._ahead:
            self._has_looked_ahead = True
        if not self._has_looked_ahead:
            return state
        items = [item for item in self._ahead if not isinstance(item, StopIteration)]
        return {_AHEAD_KEY: items, _ITERATOR_KEY: state}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _AHEAD_KEY in state:
            self._has_looked_ahead = True
            self._ahead.extend(state[_AHEAD_KEY])
            state = state[_ITERATOR_KEY]
        if state is not None and is_stateful(self._iterator):
            self._iterator.load_state_dict(state)
