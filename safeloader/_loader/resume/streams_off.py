"""Following a stream in off mode, where the fetcher is torch's own."""

from __future__ import annotations

from typing import Any

from ..._core.errors import warn
from ..._workers import hugging_face
from ..._workers.status import WorkerStatus
from ..._workers.stream_position import PositionTracker, read_past, reader_at
from .streams import NOT_FOLLOWED, StreamProgress


def follow_unchecked(iterator: Any, progress: StreamProgress) -> None:
    """Have an iterator that has none of our fetchers keep the progress, if it reads the stream in this process."""
    stock = getattr(iterator, "_dataset_fetcher", None)
    if not hasattr(stock, "dataset_iter"):
        progress.problem = NOT_FOLLOWED
        return
    iterator._dataset_fetcher = _FollowedFetcher(stock, progress)


class _FollowedFetcher:
    """Stands for torch's fetcher of a stream, and notes the stream's position after each batch."""

    def __init__(self, stock: Any, progress: StreamProgress) -> None:
        self._stock = stock
        self._progress = progress
        self._samples = 0
        self._error: Exception | None = None  # what has ended the stream while it was read past
        hugging_face.forget_loaded_state(stock.dataset)
        if progress.start is not None:
            reader, position = reader_at(stock.dataset, WorkerStatus.unwatched(), progress.start, 0, warn)
            read_past(reader, position)
            stock.dataset_iter = reader.iterator
            self._samples = reader.position
            if reader.ahead and isinstance(reader.ahead[0], Exception):
                self._error = reader.ahead[0]
        self._tracker = PositionTracker(stock.dataset, stock.dataset_iter)
        self._collate = _CountingCollate(stock.collate_fn, stock.auto_collation)
        stock.collate_fn = self._collate

    def fetch(self, keys: Any) -> Any:
        if self._error is not None:
            error, self._error = self._error, StopIteration()
            raise error
        batch = self._stock.fetch(keys)
        samples = self._samples + self._collate.samples
        self._progress.add(0, self._tracker.position(samples, may_ask=not self._stock.ended))
        return batch


class _CountingCollate:
    """Counts the samples that torch's fetcher collates. It tells nobody how many its last batch has."""

    def __init__(self, collate: Any, batched: bool) -> None:
        self._collate = collate
        self._batched = batched
        self.samples = 0

    def __call__(self, samples: Any) -> Any:
        self.samples += len(samples) if self._batched else 1
        return self._collate(samples)
