"""Running the checks of a loader's set-up, in the main process. Their findings name a setting, and no sample."""

from __future__ import annotations

import multiprocessing
import traceback
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from .._checks import table
from .._checks.empty import empty_dataset, no_batches
from .._checks.samplers import LoaderSetup, as_the_samplers_fault, largest_integer
from .._checks.stale import DatasetChanges
from .._core.boundary import Boundary
from .._core.datasets import length
from .._core.findings import Finding, amend, with_detail
from .._core.text import error_text
from .result import BatchResult
from .settings import FetchSettings
from .state import LoaderState
from .trainers import sampler_id, samplers_of


class SetupWatch:
    """Checks the set-up for one iterator. Its warnings wait in its `boundary` for the next batch, or the epoch's end.

    They cannot be issued at once: one that is turned into an error would leave torch's iterator half built.
    """

    def __init__(self, loader: DataLoader[Any], state: LoaderState, ignore: frozenset[str]) -> None:
        self._setup = LoaderSetup(loader.dataset, samplers_of(loader), loader.num_workers)
        self._sampler_id = sampler_id(loader)
        self._state = state
        self._ignore = ignore
        self._changes: DatasetChanges | None = None  # only for persistent workers
        self._largest_loaded = -1
        self.boundary = Boundary()

    def begin_epoch(self) -> None:
        """Run the rows of the scope "setup"."""
        for check in table.TABLE:
            if check.scope != "setup" or check.id in self._ignore:
                continue
            with self.boundary.around(f"the {check.id} check"):
                for fault in check.function(self._setup):
                    self.boundary.say(amend(fault.finding, check=check.id, level=check.level))

    def end_epoch(self, was_empty: bool) -> None:
        """Check an epoch that has run to its end."""
        if self._changes is not None:
            self._warn_of_stale_workers(self._changes.findings())
        if not was_empty:
            self._state.has_finished_an_epoch = True
            return
        with self.boundary.around("the no-batches check"):
            finding = no_batches(self._setup, self._state.has_finished_an_epoch)
            if finding is not None:
                self.boundary.say(finding)

    def explain(self, findings: list[Finding], result: BatchResult) -> list[Finding]:
        """Return a batch's findings, with what the sampler or a stale worker has to do with a failed load."""
        if result.largest_loaded is None:
            return findings
        with self.boundary.around("the search for a cause in the set-up"):
            if self._changes is not None:
                findings = list(map(self._changes.with_possible_cause, findings))
            fetched = self._state.history.fetched(self._sampler_id)
            recent = largest_integer([fetched.before, fetched.last])
            self._largest_loaded = max(self._largest_loaded, result.largest_loaded, recent)
            return [as_the_samplers_fault(finding, self._setup, self._largest_loaded) for finding in findings]
        return findings

    # Persistent workers

    def before_workers_start(self, settings: FetchSettings) -> None:
        """Note how the dataset is, if the workers that are about to start will keep their copies of it."""
        self._changes = None
        if not settings.persistent or "stale-workers" in self._ignore:
            return
        with self.boundary.around("the stale-workers check"):
            self._changes = DatasetChanges(self._setup.dataset, self._setup.workers)
            settings.first_checksums = self._changes.first_checksums

    def after_workers_start(self) -> None:
        if self._changes is not None:
            with self.boundary.around("the stale-workers check"):
                self._changes.note_start()

    def has_changes_to_ask_about(self) -> bool:
        """Before a further epoch, return True if the workers are to say what has changed in their copies."""
        if self._changes is None:
            return False
        with self.boundary.around("the stale-workers check"):
            return self._changes.begin_epoch()
        return False

    def add_answer(self, result: BatchResult) -> None:
        """Take note of what has changed in the copy of the worker that has sent this result."""
        if self._changes is None or result.worker is None or result.own_changes is None:
            return
        self._warn_of_stale_workers(self._changes.add_answer(result.worker, result.own_changes))

    def _warn_of_stale_workers(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.boundary.say(finding)
            self._changes = None  # It is said once, so no later epoch need pay for it.


def start_method_of(loader: DataLoader[Any]) -> str:
    """Return how a loader starts its workers. Asking fixes the default method, as starting them does anyway."""
    if loader.multiprocessing_context is None:
        return str(multiprocessing.get_start_method())
    method: str = loader.multiprocessing_context.get_start_method()
    return method


def refused_as_empty(dataset: Any, error: ValueError) -> Finding | None:
    """Return the finding for an error of `DataLoader`'s constructor, if it comes of shuffling an empty dataset."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    if frame.f_code is not RandomSampler.__init__.__code__ or length(dataset) != 0:
        return None
    finding = amend(empty_dataset(dataset), level="error", action="raised", cause=type(error).__name__)
    return with_detail(finding, f"so shuffle=True fails with {error_text(error)}")
