"""Our part of a loader's iterator: a mixin in front of whichever class the loader uses.

`CheckedIterator.__next__` is the path of a batch through the main process. `supervise.py` extends the mixin for a
loader with workers, and `restarting.py` extends that for one that goes on after it has lost a worker.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._core.boundary import not_checked
from .._core.history import NOTHING
from .._workers.batch import MISSING
from . import compat
from .recorder import EpochRecorder
from .result import BatchResult
from .resume.streams import NOT_FOLLOWED
from .settings import FetchSettings
from .setup_watch import SetupWatch
from .state import LoaderState
from .trainers import EPOCH_KEY, EpochStart, ahead_test, sampler_id, start_of

_BYPASSED = "the samples are not checked: torch has not used safeloader's fetcher"


class CheckedIterator:
    """Turns the `BatchResult`s that torch's iterator gets from our fetchers into batches for the training loop.

    It holds no strong reference to its loader: with persistent workers the loader holds the iterator, and a cycle
    would keep the workers alive after the loader is dropped.
    """

    _stock_class: Any  # the class of torch's that this mixin is in front of
    _dataset: Any
    _setup: SetupWatch
    _resuming_loader: weakref.ref[DataLoader[Any]] | None  # set until the first batch after a resume
    _recorder: EpochRecorder | None  # None between two epochs

    def __next__(self) -> Any:
        """Return the next batch: get its result, give the findings to the journal, and add the batch to the history."""
        if self._resuming_loader is not None and self._is_skipping_to_resume():
            return self._stock_class.__next__(self)
        while True:
            recorder = self._recorder  # Another thread may end the epoch while this one is loading its last batch.
            result = self._next_result()  # After the epoch has ended with a worker's death, this raises that again.
            if recorder is None or result is MISSING:
                self._end(finished=True)
                raise StopIteration
            try:
                with self._delivery_lock:
                    if type(result) is not BatchResult:
                        recorder.add_unchecked(not_checked(_BYPASSED, "a newer safeloader may know this torch"))
                        if self._stream is not None:
                            self._stream.problem = NOT_FOLLOWED
                        return result
                    recorder.add_to_journal(result)
                    if self._stream is not None:
                        self._stream.add(result.worker, result.stream_position)
                    if not result.size:  # All its samples have been dropped.
                        continue
                    self._state.history.note_keys(self._sampler_id, result.keys, self._is_ahead)
                    recorder.add_to_history(result, self._settings.batched, self._settings.shuffles)
                    return result.batch
            except Exception:
                del self, recorder  # Otherwise a notebook, which keeps its last error, would keep the workers alive.
                raise

    def _next_result(self) -> Any:
        """Return what the fetcher has made of the next keys, or `MISSING` at the end of the epoch."""
        return compat.next_result(self, self._stock_class, self._is_plain)

    def _is_skipping_to_resume(self) -> bool:
        """Return True while torchdata's constructor skips to its saved place. Those batches have been reported."""
        assert self._resuming_loader is not None
        if getattr(self._resuming_loader(), "next_iter_state", None) is not None:
            return True
        self._resuming_loader = None
        return False

    def _adopt(
        self, loader: DataLoader[Any], state: LoaderState, settings: FetchSettings, start: EpochStart, is_plain: bool
    ) -> None:
        """Set the mixin up. This is its constructor, and is called in the middle of the stock `__init__`."""
        self._state = state
        self._settings = settings
        self._is_plain = is_plain
        self._delivery_lock = threading.RLock()  # Several threads may take batches from one iterator.
        self._sampler_id = sampler_id(loader)
        self._is_ahead: Callable[[], bool | None] = NOTHING
        if state.is_loaders_own(loader):
            self._is_ahead = ahead_test(loader)
        self._resuming_loader = None
        if start.resumed:
            self._resuming_loader = weakref.ref(loader)
        self._setup = SetupWatch(loader, state, settings.options.ignore)
        self._recorder = None
        self._begin(start)

    def _begin(self, start: EpochStart) -> None:
        """Begin an epoch. With persistent workers one iterator runs many."""
        in_order = not self._settings.shuffles and not isinstance(self._dataset, IterableDataset)
        self._recorder = EpochRecorder(self._state, self._settings.options, self._dataset, start, in_order, self._setup)
        self._stream = self._state.stream
        self._state.stream = None
        self._setup.begin_epoch()
        self._epoch = self._recorder.epoch.number

    def _end(self, finished: bool) -> None:
        """End the epoch, unless it has ended. It is `finished` if the loop has had all of its batches."""
        with self._delivery_lock:
            recorder = self._recorder
            self._recorder = None
        if recorder is None:
            return
        if self._settings.recycler is not None:
            self._settings.recycler.clear()
        if finished:
            recorder.finish()
        else:
            recorder.abandon()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        """Extend the method with which torch begins each epoch. `_adopt` has begun the first one for us."""
        if not first_iter:
            self._end(finished=False)
        super()._reset(loader, first_iter, *arguments, **options)  # type: ignore[misc]
        if not first_iter:
            self._begin(start_of(loader))


class SavesItsEpoch:
    """A further mixin for torchdata's iterators. It adds the epoch's number to their state, which does not have it."""

    _epoch: int

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        if not self._epoch:
            return state
        return {**state, EPOCH_KEY: self._epoch}
