"""What a lost worker means for the sample that it was on, and when restarting is to be given up."""

from __future__ import annotations

import collections
import signal
import time
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from .._core.datasets import hashable_key
from .._core.findings import Finding, amend, headline
from .._core.options import Options
from .._core.text import brief, count
from .._workers.status import IDLE, LOADING, STARTING
from .state import LoaderState

# A sample's own code raises these, or exits. Any other signal comes from outside, as does SIGBUS when memory is full.
_CRASHES = {-getattr(signal, name) for name in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL")}
_MOST_UNEXPLAINED = 4  # in a row: crashes and hangs that are no sample's
_MOST_AT_FIRST, _MOST_IN_A_ROW = 16, 128  # restarts with no batch between them, before and after a loader's first
_FIRST_SECONDS = 10.0
_CONVICTED = "the workers were restarted, and this loader does not load the sample again"


class Loss(NamedTuple):
    """A worker that has died, or hangs."""

    finding: Finding
    exit_code: int | None  # None for a hang
    stage: int
    keys: list[Any] | None

    @property
    def is_from_outside(self) -> bool:
        return self.exit_code is not None and self.exit_code < 0 and self.exit_code not in _CRASHES


class Restarts:
    """Those of one epoch."""

    def __init__(self, state: LoaderState, options: Options) -> None:
        self._state, self._options = state, options
        self.singly: set[Hashable] = set()  # the batches whose samples are to be loaded and collated one by one
        self._suspects: set[Hashable] = set()
        self._unreported: dict[Hashable, Finding] = {}  # convictions, until their batch is delivered
        self._in_a_row: list[Finding] = []
        self._unexplained = self._convictions = 0
        self._since = 0.0

    def loads_singly(self, keys: list[Any] | None) -> bool:
        return hashable_key(keys) in self.singly

    def judge(self, loss: Loss) -> Finding | None:
        """Returns the warning for a loss that convicts no sample. A conviction is reported with the sample's batch."""
        finding, key = loss.finding, hashable_key(loss.finding.index)
        self._since = self._since if self._in_a_row else time.monotonic()
        self._in_a_row.append(finding)
        names_a_sample = loss.stage == LOADING and finding.index is not None
        if names_a_sample and (not loss.is_from_outside or key in self._suspects):
            twice = ("this is the second death on this sample",) * loss.is_from_outside
            blame = "unconfirmed" if loss.is_from_outside else finding.blame
            finding = amend(finding, details=(*finding.details, *twice, _CONVICTED), blame=blame, level="error")
            self._state.convicted[key] = self._unreported[key] = finding
            self._convictions += 1
            return None
        if names_a_sample:
            self._suspects.add(key)
            event = finding.problem.removeprefix("was loading when ")
            finding = amend(finding, problem=f"{event} while sample {brief(finding.index)} was loading", at=None)
        elif loss.keys and loss.stage not in (STARTING, IDLE) and not self.loads_singly(loss.keys):
            batch = hashable_key(loss.keys)
            (self._suspects if loss.is_from_outside and batch not in self._suspects else self.singly).add(batch)
        elif not loss.is_from_outside:
            self._unexplained += 1
        details = (*finding.details, "the workers were restarted, and no sample is left out")
        cleared = dict.fromkeys(("index", "inner", "file", "member", "evidence", "origin"))
        advice = finding.help[:1] if loss.is_from_outside and finding.blame in (None, "nothing") else ()
        advice = tuple(line for line in advice if "scan" not in line)
        finding = amend(finding, **cleared, files=(), blame="nothing")
        return amend(finding, level="warning", action="delivered", details=details, help=advice)

    def giving_up(self, seen: int) -> Finding | None:
        """`seen` counts the samples that have been sent to workers in this epoch."""
        restarts, has_delivered = len(self._in_a_row), self._state.has_delivered
        is_slow = restarts >= _MOST_UNEXPLAINED and time.monotonic() - self._since > _FIRST_SECONDS
        too_many = restarts >= _MOST_IN_A_ROW if has_delivered else restarts >= _MOST_AT_FIRST or is_slow
        if self._convictions > self._options.allowed_errors(seen):
            problem = f"too many samples bring their worker down: {self._convictions:,} in this epoch"
            problem += f" (max_errors={self._options.max_errors})"
        elif too_many or self._unexplained >= _MOST_UNEXPLAINED:
            problem = f"the workers were lost {count(restarts, 'time')} in a row, with no batch in between"
        else:
            return None
        others = [each for each in self._in_a_row if each.index is None or not self._unreported]
        groups: dict[Any, list[Finding]] = collections.defaultdict(list)
        for each in (*self._unreported.values(), *others):
            groups[each.check, each.at, "".join(c for c in each.problem if not c.isdigit())].append(each)
        ranked = sorted(groups.values(), key=len, reverse=True)[:5]
        last = self._in_a_row[-1]
        details = (*(f"{len(group):,} like: {headline(group[0])}" for group in ranked), *last.details[-1:])
        return Finding(last.check, problem, action="raised", at=last.at, details=details, help=last.help[:1])

    def delivered(self, findings: Iterable[Finding], size: int) -> None:
        for finding in findings if self._unreported else ():
            self._unreported.pop(hashable_key(finding.index), None)
        if size:
            self._in_a_row, self._unexplained = [], 0

    def take_unreported(self) -> list[Finding]:
        """For an epoch that ends before it has come to a convicted sample."""
        findings, self._unreported = list(self._unreported.values()), {}
        return findings
