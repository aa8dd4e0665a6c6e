"""What one of our iterators hands to its fetchers, in the place of the collate function."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate, default_convert

from .._checks.forms import Forms, StackedForm
from .._checks.handles import Handle, take_own_position
from .._checks.nan_history import NanHistory
from .._core import history
from .._core.findings import Finding
from .._core.options import Options
from .._workers.buffers import BufferPool
from .._workers.recycling import Recycler
from .._workers.status import KEEPS_BUFFERS, NEVER, NOT_YET, TURN, StatusTable, WorkerStatus
from .._workers.stream_position import StreamStart
from .replacements import SamplerCopy


def _new_token() -> str:
    return os.urandom(16).hex()


@dataclasses.dataclass
class KeptForms:
    """The forms that one process has worked out under these options and the default collate, for its later epochs."""

    options: Options | None = None
    forms: Forms[StackedForm] | None = None


@dataclasses.dataclass
class FetchSettings:
    """All that the fetchers of one iterator need to know.

    torch passes an iterator's collate on to its fetchers, in the main process or in each worker, so this object poses
    as the collate. It is also the sign by which torch knows to make our fetcher.
    """

    collate: Any  # the user's own, or torch's
    options: Options
    batched: bool  # False under `batch_size=None`
    sampler: SamplerCopy | None = None  # to draw replacements from
    prepare: Callable[[Any], Any] | None = None  # what a trainer does to the samples before our collate gets them
    batch_size: int = 0  # 0 where it is not known
    shuffles: bool = False
    is_past_first_samples: bool = False  # Persistent workers learn of a change from their status.
    skips_empty: bool = False  # A batch whose samples have all been dropped may be skipped.
    stream_batches: tuple[int, ...] | None = ()  # as in `EpochStart`
    tracks_stream: bool = False  # The loader can save its state, and so needs the position of its stream.
    stream_start: StreamStart | None = None  # for the first epoch, if that is a resumed one
    token: str = dataclasses.field(default_factory=_new_token)  # names the `Receiver` of the workers' batches
    pid: int = dataclasses.field(default_factory=os.getpid)  # of the main process
    table: StatusTable | None = None
    prefetch: int = 0  # how many batches each worker has in flight; 0 for a loader with no workers
    persistent: bool = False
    handles: list[Handle] = dataclasses.field(default_factory=list)  # the dataset's open files, which forks share
    recycler: Recycler | None = None  # for a loader with no workers
    is_guarded: bool = dataclasses.field(
        default_factory=lambda: history.has_a_guard
    )  # A spawned worker cannot see that.
    tracks_samples: bool = dataclasses.field(default_factory=lambda: history.tracks_samples)  # nor that
    crashed_samples: Mapping[Hashable, Finding] = dataclasses.field(default_factory=dict)
    batches_to_load_singly: frozenset[Hashable] = frozenset()  # in which a worker was lost, on no known sample
    reopened: Sequence[int] = ()  # files that the main process has opened since the first workers were forked
    nans: NanHistory = dataclasses.field(default_factory=NanHistory)  # of the loader's earlier epochs
    kept: KeptForms = dataclasses.field(default_factory=KeptForms)
    first_checksums: Sequence[int] = ()  # of the dataset's attributes, as persistent workers were given them
    _status: WorkerStatus | None = None  # in a worker, its own
    _buffers: BufferPool | None = None  # likewise

    def __call__(self, samples: Any) -> Any:
        """Collate with no checks. Only a stock fetcher calls this, where ours could not be set up."""
        if self.prepare is not None:
            samples = self.prepare(samples)
        return self.collate(samples)

    @property
    def is_custom(self) -> bool:
        """True if the collate is not torch's."""
        return self.collate not in (default_collate, default_convert)

    def for_new_workers(self, singly: frozenset[Hashable]) -> FetchSettings:
        """Return a copy for workers that are restarted. They share no token and no status with the old ones."""
        assert self.table is not None
        return dataclasses.replace(
            self, token=_new_token(), table=StatusTable(self.table.workers), batches_to_load_singly=singly
        )

    def begin_epoch_in_worker(self, worker: int, workers: int) -> tuple[WorkerStatus, BufferPool]:
        """In a worker that begins an epoch, return its status, and its buffers for that epoch."""
        if self._status is None:
            self._status = self._set_up_worker(worker)
        elif self._status.words[TURN] == NEVER:  # The worker is persistent, and that was about the last epoch.
            self._status.words[TURN] = NOT_YET
        if self._buffers is None or not self._status.words[KEEPS_BUFFERS]:
            self._buffers = BufferPool(self.prefetch + _spare_buffers(worker, workers))
        return self._status, self._buffers

    def _set_up_worker(self, worker: int) -> WorkerStatus:
        """Do what a new worker needs just once, and return its status."""
        for descriptor in self.reopened:
            take_own_position(descriptor)  # The first workers did not share this file's position, so neither may these.
        if self.table is None:
            return WorkerStatus.unwatched()
        return self.table.claim(worker)


def _spare_buffers(worker: int, workers: int) -> int:
    """Return this worker's share of the two buffers that all workers together have beyond their batches in flight."""
    if workers == 1:
        return 2
    if worker < 2:
        return 1
    return 0


def or_torchs(collate: Any, batched: bool) -> Any:
    """Return `collate`, or for None the function that `DataLoader` would use."""
    if collate is not None:
        return collate
    if batched:
        return default_collate
    return default_convert
