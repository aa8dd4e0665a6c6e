"""Opening results in the main process, where findings are counted and issued as their batch is delivered."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any, NoReturn

from .._checks import handles
from .._checks.table import ONCE
from .._checks.workers import Comparison
from .._core import history
from .._core.boundary import Boundary
from .._core.datasets import identity
from .._core.errors import Cause, SafeLoaderWarning, sample_error
from .._core.findings import Finding, amend
from .._core.journal import EpochReport
from .._core.log import is_distributed
from .._core.options import LEFT_OUT, Options
from . import groups
from .result import BatchResult
from .state import LoaderState
from .trainers import Start

_POSITIONS = (
    "this loader does not shuffle, and its batches no longer match the sampler's indices (Lightning's batch_indices): "
    "to pair predictions with samples, return the index in the sample, or use a SafeDataLoader's .indices"
)
_RANKS = (
    "the ranks' batches now differ in size, on which all_gather and gather_for_metrics abort or hang: "
    "use safeloader.exclude before the split, or gather objects"
)

_FOR_A_LATER_GUARD = 4  # batches of an epoch: people take one, and then try a guarded model on it
_NO_NOTES = history.FetchNotes()


class EpochRecorder:
    """One epoch of one loader."""

    def __init__(
        self, state: LoaderState, options: Options, dataset: Any, start: Start, in_order: bool = False
    ) -> None:
        """`in_order` means that the loop may take a batch's place for its samples' indices."""
        self._journal, self._history, self._in_order = state.journal, state.history, in_order
        self._options, self._steadiness, self._owes_a_total = options, state.steadiness, False
        self._stop = (
            history.started(state.history, self, dataset, options.source) if dataset is not None else lambda: None
        )
        self._facts = state.history.facts.epoch = start.facts or history.EpochFacts()
        self._facts.loader = state.history.token
        self._comparison, self._nans = Comparison(), state.nans
        self.boundary = Boundary()
        self.batches = start.batch
        about = identity(dataset) if options.log and dataset is not None else None
        self.epoch = EpochReport(state.journal, options, state.next_epoch(start), about, ONCE)

    def open(self, result: BatchResult) -> Any:
        self.batches += 1
        self.epoch.seen += result.seen
        if result.snapshot is not None and result.worker is not None:
            with self.boundary.around("the checks between workers"):
                self.warn(self._comparison.add(result.worker, result.snapshot))
        findings = self._settled(result) if result.findings else []
        released = self._nans.finish_batch(result.nan_fields)
        if released:
            self._report(released)
        if result.stacked and not self._steadiness.confirms(result.shapes, result.seen) and findings:
            findings = [finding for finding in findings if finding.check != "drift"]
        if result.retried:
            findings = [*result.retried, *findings]
        if findings:
            if self._comparison.shares_handle:
                advice = f"the sample may be fine, as the workers share an open file: {handles.ADVICE}"
                findings = [amend(finding, help=(advice,)) for finding in findings]
            findings = list(map(self._with_misalignment, findings))
            if findings[0].action == "raised" and findings[0].check in self._options.ignore and result.cause:
                self._raise_as_torch_would(result)
            self._report(findings, self.batches - 1, result.cause, result.stuck)
        if self.boundary.has_news:
            self.warn(self.boundary.take())
        return result.batch

    def _settled(self, result: BatchResult) -> list[Finding]:
        """Return the findings as they stand beside the batches of all workers and epochs."""
        findings = [amend(finding, batch=self.batches - 1) for finding in result.findings]
        for place, its_groups in (result.groups or {}).items():
            findings[place] = groups.settled(findings[place], its_groups, self._steadiness.shapes, self._options.source)
        return self._nans.sift(findings, result.nan_findings or {})

    def _report(
        self, findings: list[Finding], batch: int | None = None, cause: Cause | None = None, stuck: bool = False
    ) -> None:
        if not self._owes_a_total:  # an epoch with no findings leaves no finalizer
            self._owes_a_total = bool(weakref.finalize(self, _close_quietly, self.epoch, os.getpid()))
        self.epoch.report(findings, batch, cause, stuck)

    def remember(self, result: BatchResult, batched: bool, shuffled: bool) -> None:
        if not history.is_read and self.batches > _FOR_A_LATER_GUARD:
            return
        try:
            samples = None
            if history.is_read:
                loader, number, notes = self._history.facts, self.batches - 1, result.notes or _NO_NOTES
                samples = history.Samples(
                    loader, self._facts, result.keys, self.epoch.number, number, result.worker, notes
                )
            self._history.add(result.batch, result.size if batched else None, result.stacked, shuffled, samples)
        except Exception as error:
            self.boundary.caught("the record of batches that the guard reads", error)

    def _with_misalignment(self, finding: Finding) -> Finding:
        """Say once what else leaving a sample out changes."""
        lines = [_POSITIONS] * (finding.action in LEFT_OUT and self._in_order)
        lines += [_RANKS] * (finding.action == "dropped" and is_distributed())
        news = [line for line in lines if self._journal.is_news(line)]
        return amend(finding, help=(*finding.help, *news)) if news else finding

    def _raise_as_torch_would(self, result: BatchResult) -> NoReturn:
        live = result.cause.live if result.cause else None
        if live is not None and not isinstance(live, StopIteration):
            raise live
        raise sample_error(result.findings[0], result.cause)

    def warn(self, findings: list[Finding]) -> None:
        """Of findings that belong to no one batch."""
        if findings:
            self.epoch.report([amend(finding, action="delivered") for finding in findings])

    def finish(self) -> None:
        self._stop()
        history.note_end()
        self.epoch.record(self._nans.take_held())
        self.warn([*self._comparison.at_end(), *self.boundary.take()])
        self.epoch.close()

    def abandon(self) -> None:
        self._stop()
        self.epoch.record(self._nans.take_held())
        _close_quietly(self.epoch, os.getpid())


def _close_quietly(epoch: EpochReport, pid: int) -> None:
    """For a finalizer, where a warning that has been turned into an error has nobody to go to."""
    if pid == os.getpid():
        with contextlib.suppress(SafeLoaderWarning):
            epoch.close()
