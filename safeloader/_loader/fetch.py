"""Our fetchers, which take the place of torch's in whichever process loads the samples."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Any

from torch.utils.data import IterableDataset, default_collate, get_worker_info

from .._checks.workers import WorkerProbe
from .._core.boundary import Boundary
from .._core.copies import copy_of
from .._core.datasets import hashable_key, loads_in_bulk, plain_key
from .._core.errors import warn
from .._core.findings import amend
from .._core.foreign import may_fail
from .._core.options import Options
from .._core.randomness import RandomState, random_state_kept
from .._workers.attempts import Attempts
from .._workers.batch import MISSING, LoadedBatch
from .._workers.buffers import Pool
from .._workers.lookahead import SavedIterator, is_stateful
from .._workers.readers import BulkReader, MapReader
from .._workers.recycling import Recycler
from .._workers.status import COLLATING, ENTRY, IDLE, INTERRUPTED, LOADING, STAGE, WorkerStatus
from .._workers.stream import StreamReader
from .._workers.transport import Sender
from .assemble import assemble, passed
from .context import FetchContext
from .gather import Gather
from .link import Link
from .notes import with_sources
from .plan import Unplanned
from .replacements import Replacements
from .result import BatchResult, contents_of

_BETWEEN_STATES = 0.02  # seconds of loading; enough to hide a snapshot of the random state, for a replay to start from
_QUICK = 0.001  # seconds; batches that load in less have no real work to hide it, so their time counts for a tenth


class _Running(threading.local):
    """The fetcher that is running in this thread. A `safe_collate` inside its collate has nothing to add."""

    options: Options | None = None


running = _Running()


def make_fetcher(link: Link, dataset: Any, drop_last: bool) -> Fetcher | None:
    """None leaves the epoch to torch's fetcher, and the iterator then says that it is not checked."""
    if link.prefetch and link.pid == os.getpid():
        return None  # a worker that is a thread
    boundary = Boundary()
    with boundary.around("the set-up of the checks"):
        return (
            StreamFetcher(link, dataset, drop_last)
            if isinstance(dataset, IterableDataset)
            else MapFetcher(link, dataset)
        )
    warn(boundary.take()[0])
    return None


class Fetcher:
    def __init__(self, link: Link, dataset: Any) -> None:
        self.dataset, self._link = dataset, link
        self._lock = threading.RLock()  # threads that share an iterator load side by side, and stack one at a time
        self._probe: WorkerProbe | None = None
        info = get_worker_info() if link.prefetch else None
        pool: Pool | Recycler | None
        if info is None:
            status, pool, sender = WorkerStatus.unwatched(), link.recycler, None
        else:
            status, pool = link.worker_end(info.id, info.num_workers)
            sender = Sender(link.token, info.id, pool)
        replacements = Replacements(self._make_reader(status), dataset, link.sampler, link.batched, link.prepare)
        self._context = FetchContext(
            link,
            dataset,
            status,
            replacements,
            pool,
            sender,
            info.id if info else None,
            info.num_workers if info else 1,
        )
        if info is not None and info.num_workers > 1:
            with self._context.boundary.around("the checks between workers"):
                self._probe = WorkerProbe(dataset, link.handles, link.options.ignore)

    def _make_reader(self, status: WorkerStatus) -> MapReader | BulkReader | StreamReader:
        raise NotImplementedError

    def _result(self, given: Any) -> BatchResult:
        raise NotImplementedError

    def fetch(self, keys: Any) -> Any:
        context, stage = self._context, IDLE
        outer, running.options = running.options, context.options
        try:
            result = self._result(keys)
            result.worker = context.worker
            if result.keys and type(result.keys[0]) is not int:
                result.keys = plain_key(result.keys)
            return result if context.sender is None else context.sender.send(contents_of(result))
        except SystemExit as error:
            context.status.note_exit(error)
            stage = context.status.activity().stage
            raise
        except KeyboardInterrupt:
            stage = INTERRUPTED
            raise
        finally:
            running.options, context.status.words[STAGE] = outer, stage

    def _assemble(self, batch: LoadedBatch) -> BatchResult:
        context, snapshot = self._context, None
        if self._link.prepare is not None:
            batch.samples = self._link.prepare(batch.samples)
        if (probe := self._probe) is not None:
            self._probe = None
            with context.boundary.around("the checks between workers"):
                snapshot = probe.snapshot(batch.samples)
                self._probe = None if probe.done else probe
        context.status.words[STAGE] = COLLATING
        with self._lock:
            result = assemble(context, batch)
        result.snapshot = snapshot
        if context.is_guarded:
            result.notes = with_sources(result, batch)
        return result


class MapFetcher(Fetcher):
    def __init__(self, link: Link, dataset: Any) -> None:
        super().__init__(link, dataset)
        context = self._context
        self._goes_on = context.is_rescuing and "load" not in link.options.ignore
        self._rewinds = link.options.replays(raising=not context.is_rescuing)
        self._state: RandomState | None = None
        self._since: list[Any] = []
        self._spent = math.inf
        self._gather = self._make_gather()

    def _make_gather(self) -> Gather | None:
        context = self._context
        if not context.default or context.pool is None or context.inspector.needs_samples:
            return None
        parts = Gather.parts(self.dataset)
        if parts is None or context.stacker.has_a_handler([parts[1][0]]):
            return None
        try:
            return Gather(*parts, context.stacker.make_plan(parts[1][0]), context.pool)
        except Unplanned:
            return None

    def _make_reader(self, status: WorkerStatus) -> MapReader | BulkReader:
        link = self._link
        attempts = Attempts(status, link.options.retries, link.convicted)
        self._reader: MapReader | BulkReader
        if link.batched and loads_in_bulk(self.dataset):
            self._reader = BulkReader(
                self.dataset, status, link.collate is default_collate, link.options.replay, attempts
            )
        else:
            self._reader = MapReader(self.dataset, status, attempts=attempts)
        return self._reader

    def _result(self, given: Any) -> BatchResult:
        batched = self._link.batched
        keys = (given if type(given) is list else list(given)) if batched else [given]
        singly = bool(self._link.singly) and hashable_key(keys) in self._link.singly
        if (
            self._gather is not None
            and not self._link.convicted
            and (result := self._gathered(self._gather, keys)) is not None
        ):
            return result
        if self._rewinds and self._spent > _BETWEEN_STATES:
            self._state, self._since, self._spent = RandomState(), [], 0.0
        began = time.perf_counter()
        if singly and isinstance(self._reader, BulkReader):
            batch = self._reader.read_singly(keys)
        else:
            batch = self._reader.read(keys, self._goes_on, given)
        if singly and batch.whole is None:
            self._collate_singly(batch)
        batch.state, batch.since = self._state, self._since
        result = self._assemble(batch)
        if self._gather is not None:  # NaN in one of its fields may have turned out to be meant.
            self._gather = self._make_gather()
        if batch.retried:
            result.retried = [amend(finding, worker=self._context.worker) for finding in batch.retried]
        if self._rewinds:
            self._since += keys
            self._spent += seconds if (seconds := time.perf_counter() - began) > _QUICK else seconds / 10
        if not batched and result.keys and type(plain_key(result.keys[0])) is list:
            result.keys = result.keys[0]  # a batch sampler given as the sampler
        return result

    def _collate_singly(self, batch: LoadedBatch) -> None:
        """A collate may decode, and crash. While it has one sample, that counts as loading it."""
        status = self._context.status
        status.begin(batch.keys, LOADING)
        for status.words[ENTRY], sample in enumerate(batch.samples):
            with may_fail(), random_state_kept():
                if sample is not MISSING:
                    copies = [copy_of(sample, exactly=False) for _ in batch.samples[:2]]
                    self._context.collate(self._link.prepare(copies) if self._link.prepare else copies)

    def _gathered(self, gather: Gather, keys: list[Any]) -> BatchResult | None:
        context, serialized = self._context, None
        with self._lock:
            with may_fail():  # the ordinary path finds out why
                serialized = context.serialize(gather(keys))
            if serialized is None or context.boundary.has_news:
                return None
            if context.is_rescuing:
                context.replacements.last_good = LoadedBatch([self.dataset[keys[0]]], keys[:1])
            result = passed(context, LoadedBatch(keys, keys), serialized, gather.plan)
            result.nan_fields = context.nans.finish_batch()
            return result


class StreamFetcher(Fetcher):
    """`dataset`, `dataset_iter` and `ended` are named as in torch's fetcher: `StatefulDataLoader` saves them."""

    def __init__(self, link: Link, dataset: Any, drop_last: bool) -> None:
        super().__init__(link, dataset)
        self._drop_last, self.ended = drop_last, False
        self.dataset_iter: Any = self._reader.iterator
        stateful = is_stateful(dataset) or is_stateful(self.dataset_iter)
        # A stream that has no state resumes by being read again from its start.
        shares, link.stream_batches = link.stream_batches if stateful else (), ()
        self._skipped = shares and shares[self._context.worker or 0]
        if stateful and self._context.is_rescuing:
            self.dataset_iter = SavedIterator(self._reader.iterator, self._reader.ahead)
            self.dataset = self.dataset_iter if self._reader.iterator is dataset else dataset

    def _make_reader(self, status: WorkerStatus) -> StreamReader:
        self._reader = StreamReader(self.dataset, status)
        return self._reader

    def _result(self, given: Any) -> BatchResult:
        size = len(given) if self._link.batched else 1
        with self._lock:
            if self.ended:
                raise StopIteration
            if self._skipped:
                self._reader.position, self._skipped = self._skipped * size, 0
            batch = self._reader.read(size)
            self.ended, self._reader.ended = self._reader.ended and self._link.batched, False
        if not batch.faults and (not batch.samples or (self._drop_last and len(batch.samples) < size)):
            raise StopIteration
        if self._skipped is None:
            batch.start = None
        return self._assemble(batch)
