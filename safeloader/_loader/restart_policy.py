"""What a lost worker means for the sample that it was on, and when restarting is to be given up."""

from __future__ import annotations

import collections
import time
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from .._core.datasets import hashable_key
from .._core.findings import Finding, amend, headline
from .._core.options import Options
from .._core.text import count
from .._diagnose.workers import BUS_ERROR, was_killed
from .._workers.status import IDLE, LOADING, STARTING
from .state import LoaderState

# Bounds on the workers that are lost in a row, with no batch in between.
_MOST_UNEXPLAINED = 4  # of crashes and hangs that are no sample's
_MOST_IN_A_ROW = 128
_MOST_AT_FIRST = 16  # before the loader's first batch, when the whole program may be broken
_LONGEST_AT_FIRST = 10.0  # seconds

_SHOWN_CAUSES = 5
_LEFT_OUT = "the workers were restarted, and this loader does not load the sample again"
_KEPT = "the workers were restarted, and no sample is left out"


class LostWorker(NamedTuple):
    """A worker that has died or hangs, and what it was doing."""

    finding: Finding
    exit_code: int | None  # None for a hang
    stage: int
    keys: list[Any] | None  # of its batch

    @property
    def has_external_cause(self) -> bool:
        """True if something other than its sample may have ended the worker, such as the out-of-memory killer."""
        if self.exit_code is None or self.finding.blame in ("file", "sample"):
            return False
        if self.exit_code == BUS_ERROR:  # It also comes when shared memory is full.
            return True
        return was_killed(self.exit_code, left_a_stack=self.finding.at is not None)


class RestartPolicy:
    """Decides, for one epoch, which samples are left out after a worker is lost, and when to give up.

    A sample that crashes or hangs its worker is left out at once. Where the cause may be external, it gets a second
    try. Where the sample is not known, its batch is loaded one sample at a time, so that the next crash names one.
    """

    def __init__(self, state: LoaderState, options: Options) -> None:
        self._state = state
        self._options = options
        self.batches_to_load_singly: set[Hashable] = set()
        self._killed_once: set[Hashable] = set()  # the samples and batches that are on their second try
        self._left_out_count = 0
        self._unreported: dict[Hashable, Finding] = {}  # of samples that are left out, until their batch is delivered
        # These three are about the workers that have been lost since the last batch.
        self._in_a_row: list[Finding] = []
        self._unexplained_count = 0
        self._first_lost_at = 0.0

    def loads_singly(self, keys: list[Any] | None) -> bool:
        """Return True if the samples of this batch are loaded and collated one at a time."""
        return hashable_key(keys) in self.batches_to_load_singly

    def decide(self, lost_workers: list[LostWorker]) -> list[Finding]:
        """Decide what new workers do with the samples that these were on. Return the warnings to give now.

        A sample that is left out has no warning here, since it is reported with its batch.
        """
        if not self._in_a_row:
            self._first_lost_at = time.monotonic()
        warnings = []
        for lost in lost_workers:
            self._in_a_row.append(lost.finding)
            if lost.stage != LOADING or lost.finding.index is None:
                self._narrow_down(lost)
                warnings.append(_as_warning(_without_sample(lost.finding), lost.has_external_cause))
            elif self._grants_second_try(lost, hashable_key(lost.finding.index)):
                warnings.append(_as_warning(lost.finding, has_external_cause=True))
            else:
                self._leave_out(lost)
        return warnings

    def _grants_second_try(self, lost: LostWorker, key: Hashable) -> bool:
        """Return True the first time that a worker is lost on this sample or batch to what may be an external cause."""
        if not lost.has_external_cause or key in self._killed_once:
            return False
        self._killed_once.add(key)
        return True

    def _leave_out(self, lost: LostWorker) -> None:
        """Never load this worker's sample again. After two kills it is not blamed, but the epoch must go on."""
        details = list(lost.finding.details)
        if lost.has_external_cause:
            details.append("this is the second death on this sample")
        finding = amend(lost.finding, details=(*details, _LEFT_OUT), level="error")
        key = hashable_key(lost.finding.index)
        self._state.crashed_samples[key] = finding
        self._unreported[key] = finding
        self._left_out_count += 1

    def _narrow_down(self, lost: LostWorker) -> None:
        """Have the batch of a worker that was on no known sample loaded singly, unless that cannot help."""
        was_on_a_batch = bool(lost.keys) and lost.stage not in (STARTING, IDLE)
        if was_on_a_batch and not self.loads_singly(lost.keys):
            batch = hashable_key(lost.keys)
            if not self._grants_second_try(lost, batch):
                self.batches_to_load_singly.add(batch)
        elif not lost.has_external_cause:
            self._unexplained_count += 1

    def reason_to_give_up(self, seen: int) -> Finding | None:
        """Return the finding that ends the epoch, or None to restart. `seen` counts the samples sent to workers."""
        if self._left_out_count > self._options.allowed_errors(seen):
            problem = f"too many samples bring their worker down: {self._left_out_count:,} in this epoch"
            problem += f" (max_errors={self._options.max_errors})"
        elif self._has_lost_too_many_in_a_row():
            problem = f"the workers were lost {count(len(self._in_a_row), 'time')} in a row, with no batch in between"
        else:
            return None
        last = self._in_a_row[-1]
        details = (*self._commonest_causes(), *last.details[-1:])
        return Finding(last.check, problem, action="raised", at=last.at, details=details, help=last.help[:1])

    def _has_lost_too_many_in_a_row(self) -> bool:
        if self._unexplained_count >= _MOST_UNEXPLAINED:
            return True
        lost = len(self._in_a_row)
        if self._state.has_delivered:
            return lost >= _MOST_IN_A_ROW
        if lost >= _MOST_AT_FIRST:
            return True
        return lost >= _MOST_UNEXPLAINED and time.monotonic() - self._first_lost_at > _LONGEST_AT_FIRST

    def _commonest_causes(self) -> list[str]:
        """Return a line for each of the commonest ways in which workers were lost, with its count and an example."""
        findings = list(self._unreported.values())
        for finding in self._in_a_row:
            if finding.index is None or not self._unreported:  # Otherwise its sample would count twice.
                findings.append(finding)
        groups: dict[Hashable, list[Finding]] = collections.defaultdict(list)
        for finding in findings:
            without_numbers = "".join(character for character in finding.problem if not character.isdigit())
            groups[finding.check, finding.at, without_numbers].append(finding)
        largest = sorted(groups.values(), key=len, reverse=True)[:_SHOWN_CAUSES]
        return [f"{len(group):,} like: {headline(group[0])}" for group in largest]

    def note_delivery(self, findings: Iterable[Finding], size: int) -> None:
        """Note that the turn of a batch of `size` samples has come, whose `findings` are about to be reported."""
        if self._unreported:
            for finding in findings:
                self._unreported.pop(hashable_key(finding.index), None)
        if size:
            self._state.has_delivered = True
            self._in_a_row = []
            self._unexplained_count = 0

    def take_unreported(self) -> list[Finding]:
        """Return the findings of the samples that are left out and whose batches have not been delivered."""
        findings = list(self._unreported.values())
        self._unreported = {}
        return findings


def _without_sample(finding: Finding) -> Finding:
    """Return the finding with all that names a sample or a file taken out."""
    return amend(finding, index=None, inner=None, file=None, files=(), member=None, evidence=None, origin=None)


def _as_warning(finding: Finding, has_external_cause: bool) -> Finding:
    """Return the finding of a lost worker as a warning that blames nothing, since every sample is still delivered."""
    advice: tuple[str, ...] = ()
    if has_external_cause and finding.blame in (None, "nothing"):
        # The first line is about the signal, if there is advice on that. A scan would find nothing.
        advice = tuple(line for line in finding.help[:1] if "scan" not in line)
    details = (*finding.details, _KEPT)
    return amend(finding, level="warning", action="delivered", blame="nothing", details=details, help=advice)
