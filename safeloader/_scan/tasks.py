"""Cuts a scan into tasks for a pool's workers, and decides what becomes of a task whose worker is lost."""

from __future__ import annotations

import collections
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from .._core.faults import Fault
from .._core.findings import Finding
from .._diagnose.advice import conclude
from .._diagnose.diagnoser import identify
from .._workers.status import DIAGNOSING, IDLE, LOADING, Activity
from .inputs import ScanInput
from .progress import Progress
from .results import STREAM, ScanResults
from .scanner import Scanner

# A call of one method of a worker's `Scanner`. It can be pickled.
Task = Callable[[Scanner], ScanResults]
ScannerMethod = Literal["try_collating", "diagnose"]
# Returns the finding for a worker that has died or hung. It is given keys that are known to load, and may take seconds.
DescribeLoss = Callable[[list[Any]], Finding]

_TASK_SECONDS = 0.2  # It is short, because a task is done again if its worker dies.
_FIRST_TASK = 8  # samples
_LARGEST_TASK = 8192
_FASTEST_GROWTH = 8  # times the last task's size
_ODD_SAMPLES_IN_A_TASK = 64
_HOPELESS_HANGS = 10


class Tasks:
    """What a pool runs. It gives each worker its next task, and is told how that has ended."""

    def __init__(self, scan_input: ScanInput, results: ScanResults, progress: Progress) -> None:
        self._input = scan_input
        self._settings = scan_input.settings
        self._results = results
        self._progress = progress
        self._size = _FIRST_TASK  # About so many samples take `_TASK_SECONDS`.
        self._began: dict[int, float] = {}  # by worker

    def next_task(self, worker: int) -> Task | None:
        """Return a task for an idle worker, or None if there is none for it now."""
        raise NotImplementedError

    def done(self, worker: int, results: ScanResults) -> None:
        """Take the result of the worker's task, and size the next ones by how long it took."""
        seconds = max(time.monotonic() - self._began[worker], 1e-6)
        fitting = results.scanned * _TASK_SECONDS / seconds
        self._size = int(max(1, min(fitting, _FASTEST_GROWTH * self._size, _LARGEST_TASK)))
        self._results.merge(results)
        self._progress.advance(results.scanned, {position for position, _ in results.findings})

    def lost(self, worker: int, activity: Activity, describe: DescribeLoss) -> None:
        """Deal with a worker that has died or hung during this `activity`. The pool replaces it."""

    def still_waiting(self) -> None:
        """Keep the progress display alive while no task ends."""
        self._progress.advance(0, set())

    def _begin_task(self, worker: int) -> int:
        """Start the clock for a worker's task, and return how many samples that should have."""
        self._began[worker] = time.monotonic()
        if not self._settings.keeps_batches:
            return self._size
        batches = max(1, self._size // self._settings.batch_size)
        return batches * self._settings.batch_size


class _Run(NamedTuple):
    """Some positions that are yet to be read, and how carefully, if a worker has been lost on them before."""

    positions: Sequence[int]
    singly: bool = False
    replays: bool = True

    @property
    def is_first_try(self) -> bool:
        return self.replays and not self.singly


class KeyTasks(Tasks):
    """Reads the samples of a map-style dataset."""

    def __init__(self, scan_input: ScanInput, results: ScanResults, progress: Progress) -> None:
        super().__init__(scan_input, results, progress)
        self._queue: collections.deque[_Run] = collections.deque()
        self._taken: dict[int, _Run] = {}  # by worker
        self._hangs = 0

    def add(self, runs: Iterable[Sequence[int]]) -> None:
        """Queue these runs of positions."""
        self._queue.extend(_Run(positions) for positions in runs if positions)

    def next_task(self, worker: int) -> Task | None:
        if not self._queue or self._results.stopped:
            return None
        size = self._begin_task(worker)
        if self._settings.own_batches:
            size = self._settings.batch_size  # Each run is then one batch, and no batch is larger.
        run = self._take(size)
        self._taken[worker] = run
        return operator.methodcaller("read", run.positions, self._keys_at(run.positions), run.singly, run.replays)

    def _take(self, size: int) -> _Run:
        """Take a run of at most `size` positions from the front of the queue."""
        run = self._queue.popleft()
        while self._is_worth_joining_the_next(run, size):
            run = _Run([*run.positions, *self._queue.popleft().positions])
        if len(run.positions) > size:
            self._queue.appendleft(run._replace(positions=run.positions[size:]))
        return run._replace(positions=run.positions[:size])

    def _is_worth_joining_the_next(self, run: _Run, size: int) -> bool:
        """Return True if both runs are short. The pilot leaves a hundred runs, and each task has a fixed cost."""
        if not self._queue or self._settings.keeps_batches:
            return False
        following = self._queue[0]
        if not run.is_first_try or not following.is_first_try:
            return False
        return len(run.positions) + len(following.positions) <= size // 4

    def _keys_at(self, positions: Sequence[int]) -> Sequence[Any]:
        keys = self._input.keys
        if isinstance(positions, range):
            return keys[positions.start : positions.stop]
        return [keys[position] for position in positions]

    def lost(self, worker: int, activity: Activity, describe: DescribeLoss) -> None:
        """Report the sample that the worker was lost on. If that is not certain, read its task more carefully."""
        run = self._taken[worker]
        if activity.stage == DIAGNOSING and run.replays:  # A replay loads other samples too.
            self._queue.appendleft(run._replace(replays=False))
            return
        if activity.stage != LOADING and not run.singly:
            self._queue.appendleft(run._replace(singly=True))
            return

        culprit = 0
        if activity.stage != IDLE:
            culprit = activity.offset + activity.entry
        # The results for the samples before it were lost with the worker.
        for positions in (run.positions[culprit + 1 :], run.positions[:culprit]):
            if positions:
                self._queue.appendleft(run._replace(positions=positions))
        self._report_loss(run.positions[culprit], describe)

    def _report_loss(self, position: int, describe: DescribeLoss) -> None:
        keys = self._input.keys
        fault = Fault(describe([keys[good] for good in self._results.good[:8]]))
        has_hung = fault.finding.check == "worker-stalled"
        if fault.finding.index is None:
            fault.amend(problem=f"was being collated or checked when its worker {'hung' if has_hung else 'died'}")
            identify(fault, self._settings.dataset, keys[position])
            conclude(fault, scan_advice=None)
        self._results.merge(ScanResults(scanned=1, findings=[(position, fault.finding)]))
        self._progress.advance(1, {position})

        if has_hung:
            self._hangs += 1
        all_have_hung = self._hangs == self._results.scanned
        if all_have_hung and self._hangs == _HOPELESS_HANGS and self._queue:
            self._results.stopped = (
                f"the first {_HOPELESS_HANGS} samples all hang; if they are just slow, raise timeout"
            )


class StreamTasks(Tasks):
    """Has each worker read its own stream, to its end or its first exception, until all have read `limit` samples."""

    def __init__(
        self, scan_input: ScanInput, results: ScanResults, progress: Progress, first_worker: int, limit: float
    ) -> None:
        super().__init__(scan_input, results, progress)
        self.ended: set[int] = set()  # The workers whose streams have no more.
        self._first_worker = first_worker
        self._samples_left = limit
        self._asked: dict[int, int] = {}  # The size of each worker's task.

    def next_task(self, worker: int) -> Task | None:
        if worker in self.ended or self._results.stopped or self._samples_left <= 0:
            return None
        size = int(min(self._begin_task(worker), self._samples_left))
        self._asked[worker] = size
        self._samples_left -= size
        return operator.methodcaller("read_stream", size)

    def done(self, worker: int, results: ScanResults) -> None:
        self._samples_left += self._asked[worker] - results.scanned
        if results.ended:
            self.ended.add(worker)
        super().done(worker, results)

    def lost(self, worker: int, activity: Activity, describe: DescribeLoss) -> None:
        self.ended.add(worker)
        position = (self._first_worker + worker) * STREAM + activity.entry
        cut_short = "a stream cannot go on after its worker is lost, so the rest of it was not read"
        self._results.merge(ScanResults(scanned=1, findings=[(position, describe([]))], cut_short=cut_short))


class OddSampleTasks(Tasks):
    """Gives the faults of odd samples to one method of `Scanner`, and collects the findings that it returns."""

    def __init__(
        self,
        scan_input: ScanInput,
        progress: Progress,
        method: ScannerMethod,
        faults: dict[int, Fault],
        good_keys: list[Any],
    ) -> None:
        super().__init__(scan_input, ScanResults(), progress)
        self.findings: list[tuple[int, Finding]] = []
        self.unseen = dict(faults)  # Those that no worker has finished with, as when it was lost on them.
        self._method = method
        self._good_keys = good_keys
        self._queue = collections.deque(faults)
        self._taken: dict[int, list[int]] = {}  # by worker

    def next_task(self, worker: int) -> Task | None:
        if not self._queue:
            return None
        size = min(_ODD_SAMPLES_IN_A_TASK, len(self._queue))
        positions = [self._queue.popleft() for _ in range(size)]
        self._taken[worker] = positions
        faults = [(position, self._input.keys[position], self.unseen[position]) for position in positions]
        return operator.methodcaller(self._method, faults, self._good_keys)

    def done(self, worker: int, results: ScanResults) -> None:
        self.findings += results.findings
        for position in self._taken[worker]:
            del self.unseen[position]
