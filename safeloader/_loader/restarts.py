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
from .._diagnose.exits import BUS_ERROR, was_killed
from .._workers.status import IDLE, LOADING, STARTING
from .state import LoaderState

_MOST_UNEXPLAINED = 4  # in a row: crashes and hangs that are no sample's
_MOST_AT_FIRST, _MOST_IN_A_ROW = 16, 128  # restarts with no batch between them, before and after a loader's first
_FIRST_SECONDS = 10.0
_LEFT_OUT = "the workers were restarted, and this loader does not load the sample again"
_KEPT = "the workers were restarted, and no sample is left out"


class Loss(NamedTuple):
    """A worker that has died, or hangs."""

    finding: Finding
    exit_code: int | None  # None for a hang
    stage: int
    keys: list[Any] | None

    @property
    def is_from_outside(self) -> bool:
        if self.exit_code is None or self.finding.blame in ("file", "sample"):
            return False
        if self.exit_code == BUS_ERROR:  # it also comes when shared memory is full
            return True
        return was_killed(self.exit_code, left_a_stack=self.finding.at is not None)


def _warning(finding: Finding, is_from_outside: bool) -> Finding:
    """The finding of a loss after which every sample is still delivered."""
    advice: tuple[str, ...] = ()
    if is_from_outside and finding.blame in (None, "nothing"):
        advice = tuple(line for line in finding.help[:1] if "scan" not in line)
    details = (*finding.details, _KEPT)
    return amend(finding, level="warning", action="delivered", blame="nothing", details=details, help=advice)


class Restarts:
    """Decides, for one epoch, which samples are left out after a worker is lost, and when to give up."""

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
        """Return the warning for a loss that leaves out no sample. One that does is reported with its batch."""
        if not self._in_a_row:
            self._since = time.monotonic()
        self._in_a_row.append(loss.finding)
        if loss.stage != LOADING or loss.finding.index is None:
            self._narrow_down(loss)
            unnamed = dict.fromkeys(("index", "inner", "file", "member", "evidence", "origin"))
            return _warning(amend(loss.finding, **unnamed, files=()), loss.is_from_outside)
        key = hashable_key(loss.finding.index)
        if loss.is_from_outside and key not in self._suspects:
            self._suspects.add(key)
            return _warning(loss.finding, is_from_outside=True)
        self._leave_out(key, loss)
        return None

    def _leave_out(self, key: Hashable, loss: Loss) -> None:
        """After two kills the sample is left out so that the epoch can go on, though it is not blamed."""
        details = list(loss.finding.details)
        if loss.is_from_outside:
            details.append("this is the second death on this sample")
        finding = amend(loss.finding, details=(*details, _LEFT_OUT), level="error")
        self._state.convicted[key] = self._unreported[key] = finding
        self._convictions += 1

    def _narrow_down(self, loss: Loss) -> None:
        """Have the batch loaded one sample at a time, so that the next loss names one."""
        has_a_batch = loss.keys and loss.stage not in (STARTING, IDLE)
        if not has_a_batch or self.loads_singly(loss.keys):
            if not loss.is_from_outside:
                self._unexplained += 1
            return
        batch = hashable_key(loss.keys)
        if loss.is_from_outside and batch not in self._suspects:
            self._suspects.add(batch)
        else:
            self.singly.add(batch)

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
