"""What one fetcher works with, and remembers from batch to batch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.checker import FIRST_SAMPLES, Checker
from .._checks.drift import DriftWatch
from .._checks.finite import Collated
from .._checks.mismatch import ShapeCensus
from .._core import history
from .._core.boundary import Boundary
from .._core.faults import Fault
from .._core.fields import FieldPath, Layout, layout_of
from .._diagnose.diagnoser import Diagnoser
from .._diagnose.patterns import Survey
from .._workers.batch import LoadedBatch
from .._workers.status import IS_PAST_FIRST_SAMPLES, WorkerStatus
from .._workers.transport import Sender
from . import compat
from .first_samples import KindWatch
from .notes import CollateWatch
from .replacements import Replacements
from .result import BatchResult
from .settings import FetchSettings
from .stack import Memory, Stacker, holds_any_of

_COUNTED = 16  # Under a custom collate, so many of an epoch's first samples go into the census.
_COUNTED_FIELDS = 128  # In later epochs it ends sooner if the samples have had so many fields.


@dataclasses.dataclass
class FetchContext:
    """The state of one epoch in one process, which every stage of a batch is given."""

    settings: FetchSettings
    dataset: Any  # None where only the samples are known.
    status: WorkerStatus
    replacements: Replacements
    memory: Memory | None = None
    sender: Sender | None = None  # None in the main process.
    worker: int | None = None
    workers: int = 1

    def __post_init__(self) -> None:
        self.options = self.settings.options
        self.is_stacked = self.settings.batched and self.settings.collate is default_collate
        self.is_rescuing = self.options.action_for_a_bad_sample != "raised"
        self.enforces_values = "non-finite" in self.options.enforce
        self.handled_classes = compat.registered_types()  # Someone has changed what `default_collate` does with these.
        self.boundary = Boundary()
        self.nans = self.settings.nans.for_a_fetcher(self.enforces_values, is_a_worker=self.sender is not None)
        self._custom_collate = self.settings.collate if self.settings.is_custom else None
        most_samples = FIRST_SAMPLES
        if self.settings.is_past_first_samples or self.status.words[IS_PAST_FIRST_SAMPLES]:
            most_samples = 0
        self.checker = Checker(
            self.options, self.dataset, self.boundary, self.is_stacked, self.nans, self._custom_collate, most_samples
        )
        if self.is_stacked:
            self._share_forms_between_epochs()
        self.kind_watch: KindWatch | None = None
        if most_samples and "kind" not in self.options.ignore:
            self.kind_watch = KindWatch(self.checker.schema, self.workers, self.settings.shuffles, self.boundary)
        self.stacker = Stacker(self.memory)
        self.diagnoser = Diagnoser(self.dataset, self.boundary)
        self.census = ShapeCensus(trusts_majority=self.settings.shuffles)
        self.survey: Survey = []
        self.may_all_fail = True  # until a search has not shown that every sample fails
        self._drift = DriftWatch(self.workers)
        self._uncounted = _COUNTED
        self._fields_to_count = math.inf if most_samples else _COUNTED_FIELDS

    def _share_forms_between_epochs(self) -> None:
        kept = self.settings.kept
        if kept.forms is None:
            kept.forms = self.checker.forms
        self.checker.forms = kept.forms

    @property
    def is_guarded(self) -> bool:
        """Whether a guard will read the notes on a batch."""
        return self.settings.is_guarded or history.has_a_guard

    def may_replay(self, raising: bool) -> bool:
        """Return True if a bad sample may be loaded again.

        A worker runs ahead of the training loop, which may stop before it gets to this batch's error. So unless the
        user has asked for replays, the worker waits for the batch's turn.
        """
        if not self.options.replays(raising):
            return False
        if self.options.replay:
            return True
        return self.status.wait_for_turn()

    def notice_handlers(self, samples: list[Any]) -> None:
        """Treat the default collate as a custom one once a sample holds a class with a handler, which may pad it."""
        if self.is_stacked and samples and holds_any_of(samples[0], self.handled_classes):
            self.is_stacked = self.checker.is_stacked = False

    def collate(self, samples: list[Any]) -> Any:
        """Return what the loader's own collate makes of these samples."""
        if self.settings.batched:
            return self.settings.collate(samples)
        return self.settings.collate(samples[0])

    def collate_loaded(self, batch: LoadedBatch, samples: list[Any], keys: list[Any] | None) -> Any:
        """Collate some samples of `batch`. A dataset that gives finished batches is asked for that of their keys."""
        if batch.whole is None:
            return self.collate(samples)
        return self.settings.collate(batch.whole(keys or []))

    def collated(
        self, batch: LoadedBatch, made: Any, own: Mapping[int, Any], given: list[Any], entries: Sequence[int | None]
    ) -> Collated:
        """Return the argument of the `collated` checks. The collate was `given` the batch's `own` and substitutes."""
        is_short = self.full_size_if_short(batch) > 0
        return Collated(own, made, self._custom_collate, entries, is_short, given, self.nans)

    def serialize(self, batch: Any) -> Any:
        """Return the batch as it is to travel: pickled in a worker, and as it is in the main process."""
        if self.sender is None:
            return batch
        return self.sender.serialize(batch)

    def full_size_if_short(self, batch: LoadedBatch) -> int:
        """Return the size of the other batches if this one is shorter, and else 0."""
        if len(batch.samples) < self.settings.batch_size:
            return self.settings.batch_size
        return 0

    def first_layouts(self, samples: list[Any]) -> list[Layout]:
        """Return the layouts of an epoch's first few samples, before a custom collate can change them.

        If it takes them, they go into the census, to show later what is usual.
        """
        if self._uncounted <= 0:
            return []
        layouts = []
        for sample in samples[: self._uncounted]:
            layout = layout_of(sample, bounded=True)
            layouts.append(layout)
            self._uncounted -= 1
            self._fields_to_count -= len(layout)
            if self._fields_to_count <= 0:
                self._uncounted = 0
                break
        return layouts

    def count_layouts(self, layouts: Iterable[Layout]) -> None:
        """Add the layouts of samples that a collate has taken to the census."""
        for layout in layouts:
            self.census.add(tuple(layout.items()))

    def check_layout(self, result: BatchResult, layout: Layout, declared: Collection[FieldPath]) -> list[Fault]:
        """Return the faults of a layout that all the samples of a batch share, and note new shapes in `result`."""
        result.shapes, drifted = self._drift.see(result.seen, layout, declared)
        return self.checker.check_layout(layout) + drifted

    def take_notes(self, result: BatchResult, samples: list[Any], made: Any) -> None:
        """Note for the guard what a custom collate has made of these samples."""
        if self.settings.batched:
            with self.boundary.around("the record of batches that the guard reads"):
                tracks_samples = self.settings.tracks_samples or history.tracks_samples
                result.notes = self._collate_watch.notes(samples, made, tracks_samples)

    @functools.cached_property
    def _collate_watch(self) -> CollateWatch:
        return CollateWatch(is_in_a_worker=self.sender is not None)
