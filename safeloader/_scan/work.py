"""Cutting a scan into tasks, and deciding what becomes of a task whose worker is lost."""

from __future__ import annotations

import collections
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._core.faults import Fault
from .._core.findings import Finding
from .._diagnose.advice import conclude
from .._diagnose.culprit import identify
from .._workers.status import DIAGNOSING, IDLE, LOADING, Activity
from .progress import Progress
from .scanner import Scanner
from .tally import STREAM, Tally
from .target import Target

Task = Callable[[Scanner], Tally]
Describe = Callable[[list[Any]], Finding]

_TASK_SECONDS = 0.2  # short, because a task is done again if its worker dies
_FIRST_TASK, _LARGEST_TASK = 8, 8192
_HOPELESS_HANGS = 10


class Work:
    """What a pool runs: it gives each worker its next task, and is told how that has ended."""

    def __init__(self, target: Target, tally: Tally, progress: Progress) -> None:
        self._target, self._tally, self._progress = target, tally, progress
        self._size = _FIRST_TASK
        self._began: dict[int, float] = {}

    def next_task(self, worker: int) -> Task | None:
        raise NotImplementedError

    def _next_size(self, worker: int) -> int:
        self._began[worker] = time.monotonic()
        job = self._target.job
        unit = job.batch_size if job.keeps_batches else 1
        return max(unit, self._size // unit * unit)

    def done(self, worker: int, tally: Tally) -> None:
        fitting = tally.scanned * _TASK_SECONDS / max(time.monotonic() - self._began[worker], 1e-6)
        self._size = int(max(1, min(fitting, 8 * self._size, _LARGEST_TASK)))
        self._tally.merge(tally)
        self._progress.advance(tally.scanned, {position for position, _ in tally.findings})

    def lost(self, worker: int, activity: Activity, describe: Describe) -> None:
        """The worker died or hung. `describe` takes keys that are known to load, and may take seconds."""

    def waiting(self) -> None:
        self._progress.advance(0, set())


class _Piece(NamedTuple):
    positions: Sequence[int]
    singly: bool = False
    replays: bool = True


class Reading(Work):
    """The samples of a map-style dataset."""

    def __init__(self, target: Target, tally: Tally, progress: Progress) -> None:
        super().__init__(target, tally, progress)
        self._queue: collections.deque[_Piece] = collections.deque()
        self._taken: dict[int, _Piece] = {}
        self._hangs = 0

    def add(self, runs: Iterable[Sequence[int]]) -> None:
        self._queue.extend(_Piece(run) for run in runs if run)

    def next_task(self, worker: int) -> Task | None:
        if not self._queue or self._tally.stopped:
            return None
        piece, all_keys = self._queue.popleft(), self._target.keys
        size = self._next_size(worker)
        if self._target.job.own_batches:
            size = self._target.job.batch_size
        while self._is_worth_joining(piece, size):
            piece = _Piece([*piece.positions, *self._queue.popleft().positions])
        if len(piece.positions) > size:
            self._queue.appendleft(piece._replace(positions=piece.positions[size:]))
        positions = piece.positions[:size]
        self._taken[worker] = piece._replace(positions=positions)
        if isinstance(positions, range):
            keys = all_keys[positions.start : positions.stop]
        else:
            keys = [all_keys[position] for position in positions]
        return operator.methodcaller("read", positions, keys, piece.singly, piece.replays)

    def _is_worth_joining(self, piece: _Piece, size: int) -> bool:
        """The pilot cuts a dataset into a hundred pieces, and each task has a fixed cost."""
        both = (piece, *itertools.islice(self._queue, 1))
        is_short = len(both) == 2 and sum(len(each.positions) for each in both) <= size // 4
        return is_short and not self._target.job.keeps_batches and all(e.replays and not e.singly for e in both)

    def lost(self, worker: int, activity: Activity, describe: Describe) -> None:
        piece = self._taken[worker]
        if activity.stage == DIAGNOSING and piece.replays:  # a replay loads other samples too
            self._queue.appendleft(piece._replace(replays=False))
        elif activity.stage != LOADING and not piece.singly:
            self._queue.appendleft(piece._replace(singly=True))
        else:
            entry = activity.offset + activity.entry if activity.stage != IDLE else 0
            rest = (piece.positions[entry + 1 :], piece.positions[:entry])
            self._queue.extendleft(piece._replace(positions=part) for part in rest if part)
            self._blame(piece.positions[entry], describe)

    def _blame(self, position: int, describe: Describe) -> None:
        keys, tally = self._target.keys, self._tally
        fault = Fault(describe([keys[good] for good in tally.good[:8]]))
        hung = fault.finding.check == "worker-stalled"
        if fault.finding.index is None:
            fault.amend(problem=f"was being collated or checked when its worker {'hung' if hung else 'died'}")
            identify(fault, self._target.job.dataset, keys[position])
            conclude(fault, scan_advice=None)
        self._hangs += hung
        tally.merge(Tally(1, [(position, fault.finding)]))
        self._progress.advance(1, {position})
        if self._hangs == tally.scanned == _HOPELESS_HANGS and self._queue:
            tally.stopped = f"the first {_HOPELESS_HANGS} samples all hang; if they are just slow, raise timeout"


class Streaming(Work):
    """Each worker reads its own stream, to its end or its first exception."""

    def __init__(self, target: Target, tally: Tally, progress: Progress, first: int, limit: float) -> None:
        super().__init__(target, tally, progress)
        self._first, self._left = first, limit
        self._asked: dict[int, int] = {}
        self.ended: set[int] = set()

    def next_task(self, worker: int) -> Task | None:
        if worker in self.ended or self._tally.stopped or self._left <= 0:
            return None
        self._asked[worker] = size = int(min(self._next_size(worker), self._left))
        self._left -= size
        return operator.methodcaller("read_stream", size)

    def done(self, worker: int, tally: Tally) -> None:
        self._left += self._asked[worker] - tally.scanned
        if tally.ended:
            self.ended.add(worker)
        super().done(worker, tally)

    def lost(self, worker: int, activity: Activity, describe: Describe) -> None:
        self.ended.add(worker)
        tally = Tally(1, [((self._first + worker) * STREAM + activity.entry, describe([]))])
        tally.cut_short = "a stream cannot go on after its worker is lost, so the rest of it was not read"
        self._tally.merge(tally)


class SecondLook(Work):
    """Gives the samples that turned out to be odd to a method of `Scanner`. `left` keeps those that it has not seen."""

    def __init__(
        self, target: Target, progress: Progress, method: str, faults: dict[int, Fault], good: list[Any]
    ) -> None:
        super().__init__(target, Tally(), progress)
        self._method, self._good = method, good
        self.left = dict(faults)
        self.findings: list[tuple[int, Finding]] = []
        self._queue = collections.deque(faults)
        self._taken: dict[int, list[int]] = {}

    def next_task(self, worker: int) -> Task | None:
        taken = self._taken[worker] = [self._queue.popleft() for _ in range(min(64, len(self._queue)))]
        faults = [(position, self._target.keys[position], self.left[position]) for position in taken]
        return operator.methodcaller(self._method, faults, self._good) if faults else None

    def done(self, worker: int, tally: Tally) -> None:
        self.findings += tally.findings
        for position in self._taken[worker]:
            del self.left[position]
