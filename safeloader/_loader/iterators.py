"""Our part of a loader's iterator: a mixin in front of whichever class the loader uses."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._core.boundary import not_checked
from .._core.history import NOTHING
from .._workers.batch import MISSING
from . import compat
from .link import Link
from .recorder import EpochRecorder
from .result import BatchResult
from .state import LoaderState
from .trainers import EPOCH_KEY, Start, ahead_test, sampler_id, start_of

_BYPASSED = "the samples are not checked: torch has not used safeloader's fetcher"


class CheckedIterator:
    """Opens the results that the stock iterator hands on."""

    _dataset: Any

    def _adopt(self, loader: DataLoader[Any], state: LoaderState, link: Link, start: Start, plain: bool) -> None:
        """It is called in the middle of the stock `__init__`."""
        self._state, self._link, self._plain = state, link, plain
        self._delivering, self._sampler_id = threading.RLock(), sampler_id(loader)
        self._is_ahead = ahead_test(loader) if state.is_loaders_own(loader) else NOTHING
        self._recorder: EpochRecorder | None = None
        self._resuming = weakref.ref(loader) if start.resumed else None
        self._begin(start)

    def _begin(self, start: Start) -> None:
        in_order = not self._link.shuffles and not isinstance(self._dataset, IterableDataset)
        self._recorder = EpochRecorder(self._state, self._link.options, self._dataset, start, in_order)
        self._epoch = self._recorder.epoch.number

    def _end(self, finished: bool) -> None:
        with self._delivering:
            recorder, self._recorder = self._recorder, None
        if recorder is not None:
            if self._link.recycler is not None:
                self._link.recycler.clear()
            recorder.finish() if finished else recorder.abandon()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        if not first_iter:
            self._end(finished=False)
        super()._reset(loader, first_iter, *arguments, **options)  # type: ignore[misc]
        if not first_iter:
            self._begin(start_of(loader))

    def _next_result(self) -> Any:
        """`MISSING` at the end of the epoch."""
        try:
            if self._plain and (result := compat.next_unlabelled(self, MISSING)) is not MISSING:
                return result
            return super().__next__()  # type: ignore[misc]
        except StopIteration:
            return MISSING

    def __next__(self) -> Any:
        if self._resuming is not None:
            # torchdata skips to its place from inside its constructor, and those batches have been reported.
            if getattr(self._resuming(), "next_iter_state", None) is not None:
                return super().__next__()  # type: ignore[misc]
            self._resuming = None
        # Another thread may end the epoch while this one is still loading its last batch.
        while (recorder := self._recorder) is not None and (result := self._next_result()) is not MISSING:
            try:
                with self._delivering:
                    if type(result) is not BatchResult:
                        recorder.warn([not_checked(_BYPASSED, "a newer safeloader may know this torch")])
                        return result
                    batch = recorder.open(result)
                    if result.size:
                        self._state.history.note_keys(self._sampler_id, result.keys, self._is_ahead)
                        recorder.remember(result, self._link.batched, self._link.shuffles)
                        return batch
            except Exception:
                del self, recorder  # or a notebook, which keeps its last error, would keep the workers alive
                raise
        if recorder is None:
            self._next_result()  # a death is raised again
        self._end(finished=True)
        raise StopIteration


class SavesItsEpoch:
    """For torchdata's iterators, whose own state does not count epochs."""

    _epoch: int

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        return {**state, EPOCH_KEY: self._epoch} if self._epoch else state
