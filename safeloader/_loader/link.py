"""What one of our iterators hands to its fetchers, in the place of the collate function."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate, default_convert

from .._checks.handles import Handle, own_position
from .._checks.nan_history import NanHistory
from .._core import history
from .._core.findings import Finding
from .._core.options import Options
from .._workers.buffers import Pool
from .._workers.recycling import Recycler
from .._workers.status import NEVER, NOT_YET, TURN, StatusTable, WorkerStatus
from .replacements import SamplerCopy


@dataclasses.dataclass
class Link:
    collate: Any
    options: Options
    batched: bool
    sampler: SamplerCopy | None = None
    prepare: Callable[[Any], Any] | None = None  # what a trainer does to the samples before our collate gets them
    batch_size: int = 0  # 0 where it is not known
    shuffles: bool = False
    skips_empty: bool = False
    stream_batches: tuple[int, ...] | None = ()
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = dataclasses.field(default_factory=os.getpid)
    table: StatusTable | None = None
    prefetch: int = 0
    persistent: bool = False
    handles: list[Handle] = dataclasses.field(default_factory=list)
    recycler: Recycler | None = None  # for a loader with no workers
    is_guarded: bool = dataclasses.field(default_factory=lambda: history.is_read)  # a spawned worker cannot see that
    convicted: Mapping[Hashable, Finding] = dataclasses.field(default_factory=dict)  # of bringing a worker down
    singly: frozenset[Hashable] = frozenset()  # batches in which a worker was lost, on no known sample
    reopened: Sequence[int] = ()  # files that the main process has opened since the first workers were forked
    nans: NanHistory = dataclasses.field(default_factory=NanHistory)  # of the loader's earlier epochs
    _status: WorkerStatus | None = None

    def __call__(self, samples: Any) -> Any:
        """Only a stock fetcher calls this."""
        return self.collate(self.prepare(samples) if self.prepare else samples)

    @property
    def is_custom(self) -> bool:
        return self.collate not in (default_collate, default_convert)

    def for_new_workers(self, singly: frozenset[Hashable]) -> Link:
        assert self.table is not None
        return dataclasses.replace(self, token=uuid.uuid4().hex, table=StatusTable(self.table.workers), singly=singly)

    def worker_end(self, worker: int, workers: int) -> tuple[WorkerStatus, Pool]:
        """The worker's status, and its buffers for one epoch."""
        if self._status is None:
            for descriptor in self.reopened:
                own_position(descriptor)
            self._status = self.table.take_up(worker) if self.table else WorkerStatus.unwatched()
        elif self._status.words[TURN] == NEVER:  # that was about the last epoch
            self._status.words[TURN] = NOT_YET
        # All workers together get two buffers more than they have batches in flight.
        return self._status, Pool(self.prefetch + (2 if workers == 1 else worker < 2))


def or_torchs(collate: Any, batched: bool) -> Any:
    return collate if collate is not None else default_collate if batched else default_convert
