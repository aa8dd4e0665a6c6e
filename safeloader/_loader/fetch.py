"""Our fetchers, which take the place of torch's in whichever process loads the samples.

`Fetcher.fetch` is the path of a batch: keys, read, `assemble` (columns, checks, rescue, collate), send.
"""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Any

from torch.utils.data import IterableDataset, default_collate, get_worker_info

from .._checks.samplers import largest_integer
from .._checks.stale import changed_in_this_copy
from .._checks.workers import WorkerProbe, WorkerSnapshot
from .._core.boundary import Boundary
from .._core.copies import copy_of
from .._core.datasets import hashable_key, plain_key
from .._core.errors import warn
from .._core.findings import Finding, amend
from .._core.options import Options
from .._core.randomness import RandomState, random_state_kept
from .._core.unwrap import loads_in_bulk
from .._core.user_code import may_fail
from .._workers import hugging_face
from .._workers.attempts import Attempts
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.status import COLLATING, ENTRY, IDLE, INTERRUPTED, IS_ASKED, LOADING, STAGE, WorkerStatus
from .._workers.stream import SavedIterator, StreamReader, is_stateful
from .._workers.stream_position import PositionTracker, read_past, reader_at
from .._workers.transport import Sender
from .assemble import assemble, assemble_rows
from .context import FetchContext
from .gather import Gather, make_gather
from .notes import with_sources
from .replacements import Reader, Replacements
from .result import BatchResult, contents_of
from .settings import FetchSettings

_BETWEEN_STATES = 0.02  # Seconds of loading. That is enough to hide the cost of a snapshot of the random state.
_QUICK = 0.001  # Seconds. Batches that load in less have no real work to hide it, so their time counts for a tenth.


class _Running(threading.local):
    """The options of the fetcher that is running in this thread. A `safe_collate` in its collate has nothing to add."""

    options: Options | None = None


running = _Running()


def make_fetcher(settings: FetchSettings, dataset: Any, drop_last: bool) -> Fetcher | None:
    """Return our fetcher. None leaves the epoch to torch's, and the iterator then says that it is not checked."""
    is_a_thread_worker = settings.prefetch > 0 and settings.pid == os.getpid()
    if is_a_thread_worker:
        return None
    boundary = Boundary()
    with boundary.around("the set-up of the checks"):
        if isinstance(dataset, IterableDataset):
            return StreamFetcher(settings, dataset, drop_last)
        return MapFetcher(settings, dataset)
    warn(boundary.take()[0])
    return None


class Fetcher:
    """Turns the sampler's keys into checked batches, for one epoch in one process. A subclass reads the samples."""

    def __init__(self, settings: FetchSettings, dataset: Any) -> None:
        self.dataset = dataset
        self._settings = settings
        self._lock = threading.RLock()  # Threads that share an iterator load side by side, and collate one at a time.
        self._context = self._make_context()
        self._gather: Gather | None = None
        self._probe: WorkerProbe | None = None
        if self._context.workers > 1:
            with self._context.boundary.around("the checks between workers"):
                self._probe = WorkerProbe(dataset, settings.handles, settings.options.ignore)
        self._own_changes: set[int] | None = None  # None unless the main process is waiting for them
        if self._context.status.words[IS_ASKED]:
            self._own_changes = self._changes_of_the_dataset()

    def _changes_of_the_dataset(self) -> set[int]:
        """Return what has changed in this worker's copy. If that cannot be told, everything may have."""
        with self._context.boundary.around("the stale-workers check"):
            return changed_in_this_copy(self.dataset, self._settings.first_checksums)
        return set(self._settings.first_checksums)

    def _make_context(self) -> FetchContext:
        """Return this fetcher's state. In a worker it has a watched status, shared buffers and a sender."""
        settings = self._settings
        info = get_worker_info()
        if info is None or not settings.prefetch:  # A loader with no workers may itself be in another loader's worker.
            status = WorkerStatus.unwatched()
            return FetchContext(settings, self.dataset, status, self._make_replacements(status), settings.recycler)
        status, buffers = settings.begin_epoch_in_worker(info.id, info.num_workers)
        sender = Sender(settings.token, info.id, buffers)
        replacements = self._make_replacements(status)
        return FetchContext(settings, self.dataset, status, replacements, buffers, sender, info.id, info.num_workers)

    def _make_replacements(self, status: WorkerStatus) -> Replacements:
        settings = self._settings
        return Replacements(
            self._make_reader(status), self.dataset, settings.sampler, settings.batched, settings.prepare
        )

    def fetch(self, given: Any) -> Any:
        """Return the result for what the sampler has `given`, as torch's worker loop or iterator is to pass it on."""
        context = self._context
        outer_options = running.options
        running.options = context.options
        last_stage = IDLE
        try:
            keys = self._keys(given)
            result = None
            if self._gather is not None:
                result = self._gathered(self._gather, keys)
            if result is None:
                batch = self._read(keys, given)
                result = self._assemble(batch)
                self._add_to_result(batch, keys, result)
                del batch  # The sender takes a storage that is still alive for the dataset's own.
            return self._send(result)
        except SystemExit as error:
            context.status.note_exit(error)
            last_stage = context.status.activity().stage
            raise
        except KeyboardInterrupt:
            last_stage = INTERRUPTED
            raise
        finally:
            running.options = outer_options
            context.status.words[STAGE] = last_stage

    def _make_reader(self, status: WorkerStatus) -> Reader:
        """Make the reader that `_read` uses, and return it."""
        raise NotImplementedError

    def _keys(self, given: Any) -> list[Any]:
        """Return a key for each sample of the batch. For a stream, only their number means anything."""
        if not self._settings.batched:
            return [given]
        if type(given) is list:
            return given
        return list(given)

    def _gathered(self, gather: Gather, keys: list[Any]) -> BatchResult | None:
        """Return the result for rows of a `TensorDataset`, or None if they have to be read one by one."""
        if self._settings.crashed_samples:  # Only the reader leaves out the samples that have brought a worker down.
            return None
        with self._lock:
            return assemble_rows(self._context, gather, keys)

    def _read(self, keys: list[Any], given: Any) -> LoadedBatch:
        """Load the samples for these keys. `given` is the keys as the sampler has yielded them."""
        raise NotImplementedError

    def _assemble(self, batch: LoadedBatch) -> BatchResult:
        """Return the result of a loaded batch, with what the checks between workers and the guard need of it."""
        context = self._context
        if self._settings.prepare is not None:
            batch.samples = self._settings.prepare(batch.samples)
        snapshot = None
        if self._probe is not None:
            snapshot = self._snapshot(self._probe, batch)
        context.status.words[STAGE] = COLLATING
        with self._lock:
            result = assemble(context, batch)
        result.snapshot = snapshot
        if context.is_guarded:
            result.notes = with_sources(result, batch)
        return result

    def _snapshot(self, probe: WorkerProbe, batch: LoadedBatch) -> WorkerSnapshot | None:
        """Return what the main process compares between workers. A probe that is done, or has failed, is dropped."""
        self._probe = None
        with self._context.boundary.around("the checks between workers"):
            snapshot = probe.snapshot(batch.samples)
            if not probe.done:
                self._probe = probe
            return snapshot
        return None

    def _add_to_result(self, batch: LoadedBatch, keys: list[Any], result: BatchResult) -> None:
        """Add to the result what only the subclass knows."""

    def _send(self, result: BatchResult) -> Any:
        """Return what torch is to hand to the main process. A worker's result travels as plain values."""
        context = self._context
        result.worker = context.worker
        if result.keys and type(result.keys[0]) is not int:
            result.keys = plain_key(result.keys)
        if context.sender is None:
            return result
        if self._own_changes is not None:  # At one look alone, a value that loading changes may happen to be as it was.
            result.own_changes = self._own_changes | self._changes_of_the_dataset()
            self._own_changes = None
        return context.sender.send(contents_of(result))


class MapFetcher(Fetcher):
    """The fetcher of a dataset that is indexed by keys."""

    def __init__(self, settings: FetchSettings, dataset: Any) -> None:
        super().__init__(settings, dataset)
        is_rescuing = self._context.is_rescuing
        self._goes_on = is_rescuing and "load" not in settings.options.ignore
        self._gather = make_gather(self._context)
        # A replay starts from a snapshot of the random state, and loads the keys since then again.
        self._takes_states = settings.options.replays(raising=not is_rescuing)
        self._state: RandomState | None = None
        self._keys_since_state: list[Any] = []
        self._seconds_since_state = math.inf
        self._began = 0.0

    def _make_reader(self, status: WorkerStatus) -> Reader:
        settings = self._settings
        attempts = Attempts(status, settings.options.retries, settings.crashed_samples)
        self._reader: MapReader | BulkReader
        if settings.batched and loads_in_bulk(self.dataset):
            is_stacked = settings.collate is default_collate
            self._reader = BulkReader(self.dataset, status, is_stacked, settings.options.replay, attempts)
        else:
            self._reader = MapReader(self.dataset, status, attempts=attempts)
        return self._reader

    def _read(self, keys: list[Any], given: Any) -> LoadedBatch:
        if self._takes_states and self._seconds_since_state > _BETWEEN_STATES:
            self._state = RandomState()
            self._keys_since_state = []
            self._seconds_since_state = 0.0
        self._began = time.perf_counter()
        if self._settings.batches_to_load_singly and hashable_key(keys) in self._settings.batches_to_load_singly:
            batch = self._read_singly(keys, given)
        else:
            batch = self._reader.read(keys, self._goes_on, given)
        batch.state = self._state
        batch.since = self._keys_since_state
        return batch

    def _read_singly(self, keys: list[Any], given: Any) -> LoadedBatch:
        """Read a batch in which a worker was lost, so that another crash is one sample's."""
        if isinstance(self._reader, BulkReader):
            batch = self._reader.read_singly(keys)
        else:
            batch = self._reader.read(keys, self._goes_on, given)
        if batch.whole is None:
            self._collate_singly(batch)
        return batch

    def _collate_singly(self, batch: LoadedBatch) -> None:
        """Try the collate on each sample, since it may decode and crash. Meanwhile the sample counts as loading."""
        status = self._context.status
        status.begin(batch.keys, LOADING)
        for entry, sample in enumerate(batch.samples):
            status.words[ENTRY] = entry
            if sample is MISSING:
                continue
            with may_fail(), random_state_kept():  # Only a crash of the user's collate matters here.
                copies = [copy_of(sample, for_a_trial=False) for _ in batch.samples[:2]]
                if self._settings.prepare is not None:
                    copies = self._settings.prepare(copies)
                self._context.collate(copies)

    def _add_to_result(self, batch: LoadedBatch, keys: list[Any], result: BatchResult) -> None:
        """Add the retries and a batch sampler's keys, and note how far loading has come since the random state."""
        if self._gather is not None:  # It has declined this batch, and the dataset may have new tensors.
            with self._lock:
                self._gather = make_gather(self._context)
        if result.findings and batch.keys:
            loaded = [key for key, sample in zip(batch.keys, batch.samples) if sample is not MISSING]
            result.largest_loaded = largest_integer(plain_key(loaded))
        if batch.retried:
            result.retried = [amend(finding, worker=self._context.worker) for finding in batch.retried]
        if self._takes_states:
            self._keys_since_state += keys
            seconds = time.perf_counter() - self._began
            self._seconds_since_state += seconds if seconds > _QUICK else seconds / 10
        if not self._settings.batched and result.keys and type(plain_key(result.keys[0])) is list:
            result.keys = result.keys[0]  # A batch sampler was given as the sampler.


class StreamFetcher(Fetcher):
    """The fetcher of an `IterableDataset`.

    `dataset`, `dataset_iter` and `ended` are named as in torch's fetcher, because `StatefulDataLoader` saves them.
    """

    def __init__(self, settings: FetchSettings, dataset: Any, drop_last: bool) -> None:
        self._warnings: list[Finding] = []
        self._resumes_at = 0  # The samples before this position are read past.
        super().__init__(settings, dataset)
        for warning in self._warnings:
            self._context.boundary.say(warning)
        self._tracker: PositionTracker | None = None
        if settings.tracks_stream:
            self._tracker = PositionTracker(dataset, self._reader.iterator)
        self._is_at_the_end = False
        self.ended = False
        self.dataset_iter: Any = self._reader.iterator
        self._drop_last = drop_last
        has_a_state = is_stateful(dataset) or is_stateful(self.dataset_iter)
        # A stream that has no state resumes by being read again from its start.
        self._resumed_batches = self._batches_before_resuming() if has_a_state else 0
        settings.stream_batches = ()
        if has_a_state and self._context.is_rescuing:
            self.dataset_iter = SavedIterator(self._reader.iterator, self._reader.ahead)
            if self._reader.iterator is dataset:
                self.dataset = self.dataset_iter

    def _batches_before_resuming(self) -> int | None:
        """Return how many batches this worker had given before a resume, or None if that is not known."""
        by_worker = self._settings.stream_batches
        if by_worker is None:
            return None
        if not by_worker:
            return 0
        return by_worker[self._context.worker or 0]

    def _make_reader(self, status: WorkerStatus) -> Reader:
        hugging_face.forget_loaded_state(self.dataset)
        start = self._settings.stream_start
        self._settings.stream_start = None  # A persistent worker has these settings in later epochs too.
        if start is None:
            self._reader = StreamReader(self.dataset, status)
            return self._reader
        info = get_worker_info()
        worker = 0
        if info is not None and self._settings.prefetch:
            worker = info.id
        self._reader, self._resumes_at = reader_at(self.dataset, status, start, worker, self._warnings.append)
        return self._reader

    def _read(self, keys: list[Any], given: Any) -> LoadedBatch:
        size = len(keys)
        with self._lock:
            if self.ended:
                raise StopIteration
            if self._resumed_batches:
                self._reader.position = self._resumed_batches * size
                self._resumed_batches = 0
            if self._resumes_at:
                read_past(self._reader, self._resumes_at)
                self._resumes_at = 0
            batch = self._reader.read(size)
            self._is_at_the_end = self._reader.ended or bool(batch.faults)  # An exception ends a generator.
            self.ended = self._reader.ended and self._settings.batched
            self._reader.ended = False
        is_dropped = self._drop_last and len(batch.samples) < size
        if not batch.faults and (is_dropped or not batch.samples):
            raise StopIteration
        if self._resumed_batches is None:
            batch.start = None
        return batch

    def _add_to_result(self, batch: LoadedBatch, keys: list[Any], result: BatchResult) -> None:
        """Add the stream's position, which counts for the loader's state once the loop has been given this batch."""
        if self._tracker is None:
            return
        with self._lock:
            # A state lacks the samples that were read ahead, and many streams go back to their start when they end.
            may_ask = not self._reader.ahead and not self._is_at_the_end
            result.stream_position = self._tracker.position(self._reader.position, may_ask)
