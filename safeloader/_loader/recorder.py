"""Recording an epoch in the main process: findings are counted and issued when their batch is delivered."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from .._checks import handles, table
from .._checks.workers import Comparison
from .._core import history
from .._core.boundary import Boundary
from .._core.errors import OriginalError, SafeLoaderError, SafeLoaderWarning, sample_error
from .._core.findings import Finding, amend
from .._core.identity import identity
from .._core.journal import EpochReport
from .._core.log import is_distributed
from .._core.options import LEFT_OUT, Options
from . import groups
from .first_samples import FirstSamples
from .result import BatchResult
from .setup_watch import SetupWatch
from .state import LoaderState
from .trainers import EpochStart

_POSITIONS = (
    "this loader does not shuffle, and its batches no longer match the sampler's indices (Lightning's batch_indices): "
    "to pair predictions with samples, return the index in the sample, or use a SafeDataLoader's .indices"
)
_RANKS = (
    "the ranks' batches now differ in size, on which all_gather and gather_for_metrics abort or hang: "
    "use safeloader.exclude before the split, or gather objects"
)

# While there is no guard, only an epoch's first batches go into the history. People take one, and then try a guarded
# model on it.
_BATCHES_FOR_A_LATER_GUARD = 4
_NO_NOTES = history.FetchNotes()


class EpochRecorder:
    """Passes the findings of one epoch of one loader to its journal, and the batches to its history.

    `dataset` and `setup` are None for a collate that is called directly. `in_order` means that the training loop may
    take a batch's place in the epoch for its samples' indices.
    """

    def __init__(
        self,
        state: LoaderState,
        options: Options,
        dataset: Any,
        start: EpochStart,
        in_order: bool = False,
        setup: SetupWatch | None = None,
    ) -> None:
        self._state = state
        self._journal = state.journal
        self._history = state.history
        self._steadiness = state.steadiness
        self._nans = state.nans
        self._first_samples = state.first_samples
        self._options = options
        self._in_order = in_order
        self._comparison = Comparison()
        self._has_finalizer = False
        self._batches = start.batch  # how many results the epoch has had
        self._is_resumed = start.resumed
        self._setup = setup
        self.boundary = Boundary() if setup is None else setup.boundary

        self._stop_being_live: Callable[[], object] = history.NOTHING
        if dataset is not None:
            self._stop_being_live = history.started(state.history, self, dataset, options.source)
        facts = start.facts
        if facts is None:
            facts = history.EpochFacts()
        facts.loader = state.history.token
        self._facts = state.history.facts.epoch = facts

        dataset_identity = None
        if options.log and dataset is not None:
            dataset_identity = identity(dataset)
        number = state.next_epoch(start)
        state.is_in_epoch = True
        self.epoch = EpochReport(state.journal, options, number, dataset_identity, table.reported_once())
        self.epoch.seen = start.seen
        self.epoch.left_out = start.left_out

    def add_to_journal(self, result: BatchResult) -> None:
        """Count a batch, and have the journal warn of its findings or raise one.

        A fetcher sees only its own batches. What can be told only from those of all workers is decided here.
        """
        self._batches += 1
        self.epoch.seen += result.seen
        if result.snapshot is not None and result.worker is not None:
            with self.boundary.around("the checks between workers"):
                self.warn(self._comparison.add(result.worker, result.snapshot))
        if result.own_changes is not None and self._setup is not None:
            self._setup.add_answer(result)
        findings = []
        if result.findings:
            findings = self._beside_other_batches(result)
        held_back = self._nans.finish_batch(result.nan_fields)
        if held_back:  # This batch shows that the NaN of earlier ones was not meant.
            self._report(held_back)
        if result.stacked:
            has_drifted = self._steadiness.confirms(result.shapes, result.seen)
            if findings and not has_drifted:
                findings = [finding for finding in findings if finding.check != "drift"]
        if findings or result.retried:
            self._report_batch([*result.retried, *findings], result)
        if not self._first_samples.are_over:
            self._count_among_the_first(result)
        if self.boundary.has_news:
            self.warn(self.boundary.take())

    def _count_among_the_first(self, result: BatchResult) -> None:
        """Count a batch of the loader's first samples, and give their `kind` warnings once there are enough."""
        if result.kind_tally is not None:
            self._close_when_dropped()
        self.warn(self._first_samples.add(result.seen, result.kind_tally, self._batches - 1))

    def add_to_history(self, result: BatchResult, batched: bool, shuffled: bool) -> None:
        """Add a batch that is about to be yielded to the history, where the guard looks for it."""
        if not history.has_a_guard and self._batches > _BATCHES_FOR_A_LATER_GUARD:
            return
        size = result.size if batched else None
        try:  # `Boundary.around` would cost more, at every step.
            self._history.add(result.batch, size, result.stacked, shuffled, self._samples_of(result))
        except Exception as error:
            self.boundary.caught("the record of batches that the guard reads", error)

    def _samples_of(self, result: BatchResult) -> history.Samples | None:
        """Return the record of which samples the latest batch holds. It is not worth making until there is a guard."""
        if not history.has_a_guard:
            return None
        notes = result.notes
        if notes is None:
            notes = _NO_NOTES
        number = self._batches - 1
        samples = history.Samples(
            self._history.facts, self._facts, result.keys, self.epoch.number, number, result.worker, notes
        )
        if result.findings:
            in_the_batch = [finding for finding in result.findings if finding.action not in LEFT_OUT]
            samples.mismatches = [finding for finding in in_the_batch if finding.check == "mismatch"]
        if result.nan_findings:
            samples.with_new_nan = self._nans.in_finite_fields(result.findings, result.nan_findings)
        return samples

    def _beside_other_batches(self, result: BatchResult) -> list[Finding]:
        """Return a result's findings as they stand beside the batches of all workers and epochs."""
        findings = [amend(finding, batch=self._batches - 1) for finding in result.findings]
        if result.groups is not None:
            usual_shapes = self._steadiness.shapes
            for position, its_groups in result.groups.items():
                findings[position] = groups.settled(findings[position], its_groups, usual_shapes, self._options.source)
        if self._setup is not None:
            findings = self._setup.explain(findings, result)
        return self._nans.sift(findings, result.nan_findings or {})

    def _report_batch(self, findings: list[Finding], result: BatchResult) -> None:
        """Report the findings of the latest batch, with the advice that only the main process can give."""
        if self._comparison.shares_handle:
            advice = f"the sample may be fine, as the workers share an open file: {handles.ADVICE}"
            findings = [amend(finding, help=(advice,)) for finding in findings]
        findings = [self._with_side_effects(finding) for finding in findings]
        first = findings[0]
        is_an_ignored_error = first.action == "raised" and first.check in self._options.ignore
        if is_an_ignored_error and result.cause is not None:
            _raise_as_torch_would(result.findings[0], result.cause)
        self._report(findings, self._batches - 1, result.cause, result.stuck)

    def _with_side_effects(self, finding: Finding) -> Finding:
        """Return the finding with help lines on what else leaving its sample out changes. A loader says each once."""
        lines = []
        if finding.action in LEFT_OUT and self._in_order:
            lines.append(_POSITIONS)
        if finding.action == "dropped" and is_distributed():
            lines.append(_RANKS)
        news = [line for line in lines if self._journal.add_if_absent(line)]
        if not news:
            return finding
        return amend(finding, help=(*finding.help, *news))

    def _report(
        self, findings: list[Finding], batch: int | None = None, cause: OriginalError | None = None, stuck: bool = False
    ) -> None:
        """Report findings, and see to it that their total is given even if the loop just drops its iterator."""
        self._close_when_dropped()
        self.epoch.report(findings, batch, cause, stuck)

    def _close_when_dropped(self) -> None:
        if not self._has_finalizer:  # An epoch with no findings needs none.
            weakref.finalize(self, _close_quietly, self.epoch, self._first_samples, os.getpid())
            self._has_finalizer = True

    def add_unchecked(self, reason: Finding) -> None:
        """Count a batch that has not come from our fetcher, and warn of that."""
        self._batches += 1
        self.warn([reason])

    def warn(self, findings: list[Finding]) -> None:
        """Warn of findings that belong to no one batch."""
        if findings:
            self.epoch.report([amend(finding, action="delivered") for finding in findings])

    def finish(self) -> None:
        """Close an epoch that has run to its end, and give the findings that need a whole epoch."""
        self._stop_being_live()
        self._state.is_in_epoch = False
        history.note_end()
        self.epoch.record(self._nans.take_held())
        if self._setup is not None:
            self._setup.end_epoch(was_empty=not self._batches and not self._is_resumed)
        self.warn([*self._first_samples.at_the_end(), *self._comparison.at_end(), *self.boundary.take()])
        self.epoch.close()

    def abandon(self) -> None:
        """Close an epoch that has been cut short, by a lost worker or by the start of the next one."""
        self._stop_being_live()
        self.epoch.record(self._nans.take_held())
        _close_quietly(self.epoch, self._first_samples, os.getpid())


def _raise_as_torch_would(finding: Finding, cause: OriginalError) -> NoReturn:
    """Raise the user's own exception, for a check that is ignored. One from a worker can only be raised as ours."""
    # A StopIteration would end the user's loop in silence.
    if cause.live is not None and not isinstance(cause.live, StopIteration):
        raise cause.live
    raise sample_error(finding, cause)


def _close_quietly(epoch: EpochReport, first_samples: FirstSamples, pid: int) -> None:
    """Give an epoch's total where no error can be raised, as in a finalizer. A filter may make a warning an error."""
    if pid != os.getpid():  # A forked child inherits the finalizer.
        return
    with contextlib.suppress(SafeLoaderWarning, SafeLoaderError):
        epoch.report(first_samples.at_a_break())
    with contextlib.suppress(SafeLoaderWarning):
        epoch.close()
