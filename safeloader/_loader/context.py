"""What one fetcher works with, and remembers from batch to batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from torch.utils.data import default_collate

from .._checks.drift import DriftWatch
from .._checks.inspector import Inspector
from .._checks.mismatch import ShapeCensus
from .._core import history
from .._core.boundary import Boundary
from .._core.faults import Fault
from .._core.fields import FieldPath, Layout, bounded_layout_of
from .._diagnose.culprit import Diagnoser
from .._diagnose.patterns import Survey
from .._workers.batch import LoadedBatch
from .._workers.buffers import Pool
from .._workers.recycling import Recycler
from .._workers.status import WorkerStatus
from .._workers.transport import Sender
from .link import Link
from .notes import CollateWatch
from .replacements import Replacements
from .result import BatchResult
from .screen import Screen
from .stacker import Stacker

_COUNTED = 16  # of the first samples under a custom collate, for the census


@dataclasses.dataclass
class FetchContext:
    link: Link
    dataset: Any  # None where only the samples are known
    status: WorkerStatus
    replacements: Replacements
    pool: Pool | Recycler | None = None
    sender: Sender | None = None  # None in the main process
    worker: int | None = None
    workers: int = 1

    def __post_init__(self) -> None:
        self.options = self.link.options
        self.boundary = Boundary()
        self.default = self.link.batched and self.link.collate is default_collate
        self.inspector = Inspector(self.options, self.dataset, self.boundary, is_stacked=self.default)
        self.diagnoser = Diagnoser(self.dataset, self.boundary)
        self.census = ShapeCensus(trusts_majority=self.link.shuffles)
        self.drift = DriftWatch(self.workers)
        self.enforces_values = "non-finite" in self.options.enforce
        self.nans = self.link.nans.for_a_fetcher(self.enforces_values, is_a_worker=self.sender is not None)
        self.stacker = Stacker(self.options, self.pool, self.nans)
        self.screen = Screen(self.options.schema)
        self.checks_values = "non-finite" not in self.options.ignore
        self.is_rescuing = self.options.rescue != "raised"
        self.survey: Survey = []
        self._uncounted = _COUNTED

    @property
    def is_guarded(self) -> bool:
        return self.link.is_guarded or history.is_read

    @functools.cached_property
    def collate_watch(self) -> CollateWatch:
        return CollateWatch()

    def take_notes(self, result: BatchResult, samples: list[Any], made: Any) -> None:
        """For the guard, on what a custom collate has made of these samples."""
        if self.link.batched:
            with self.boundary.around("the record of batches that the guard reads"):
                result.notes = self.collate_watch.notes(samples, made)

    def may_replay(self, raising: bool) -> bool:
        """A worker runs ahead of the training loop, which may stop before it gets to this batch's error."""
        return self.options.replays(raising) and (self.options.replay or self.status.wait_for_turn())

    def collate(self, samples: list[Any]) -> Any:
        return self.link.collate(samples if self.link.batched else samples[0])

    def full_size_if_short(self, batch: LoadedBatch) -> int:
        """Return the size of the other batches if this one is shorter, and else 0."""
        if len(batch.samples) < self.link.batch_size:
            return self.link.batch_size
        return 0

    def first_layouts(self, samples: list[Any]) -> list[Layout]:
        """Return the layouts of an epoch's first few samples, before a custom collate can change them.

        If it takes them, they go into the census, to show later what is usual.
        """
        if self._uncounted <= 0:
            return []
        first = samples[: self._uncounted]
        self._uncounted -= len(first)
        return list(map(bounded_layout_of, first))

    def serialize(self, batch: Any) -> Any:
        return batch if self.sender is None else self.sender.serialize(batch)

    def inspect_layout(self, result: BatchResult, layout: Layout, declared: Collection[FieldPath]) -> list[Fault]:
        """The checks of a layout that all the samples of a batch share."""
        result.shapes, drifted = self.drift.see(result.seen, layout, declared)
        return self.inspector.of_layout(layout) + drifted
