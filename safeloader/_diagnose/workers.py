"""Diagnosing a worker that has died, has stalled or cannot be started: what it was doing, and with which sample."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from .._checks.events import transfer_failed, worker_died, worker_stalled
from .._core.datasets import holdings
from .._core.evidence import MOST_FILES, Evidence, Source
from .._core.faults import Fault
from .._core.fields import ARRAYS
from .._core.findings import Finding, amend, names_a_sample
from .._core.frames import line_text
from .._core.text import brief, error_text
from .._core.unwrap import innermost
from .._workers.compat import pose_as_worker
from .._workers.status import COLLATING, IDLE, LOADING, LOADING_BULK, STARTING, StatusTable
from . import files, sources
from .advice import SCAN_DATASET, conclude
from .crash_replay import CrashReplay, replay_crash
from .diagnoser import identify

# Exit codes. Windows has no name for either signal.
KILLED = -9
BUS_ERROR = -getattr(signal, "SIGBUS", 7)

_CRASH_NAMES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS", "SIGTRAP", "SIGSYS")
_CRASH_SIGNALS = {getattr(signal, name) for name in _CRASH_NAMES if hasattr(signal, name)}
_WINDOWS_ABORTS = (3, 0x40000015)  # abort(), and STATUS_FATAL_APP_EXIT
_WINDOWS_KILLS = (0xC000013A, 0xFFFFFFFF)  # Ctrl-C or a closed console, and PowerShell's Stop-Process
_FIRST_WINDOWS_EXCEPTION = 0x80000000

_ACTIVITIES = {
    STARTING: "while it was starting (importing, or in worker_init_fn)",
    IDLE: "while it was idle, so no sample is at fault",
    LOADING: "while it was loading {batch}",
    LOADING_BULK: "while __getitems__ was loading {batch}",
    COLLATING: "while it was collating {batch}",
}
_ANY_OTHER_ACTIVITY = "while it was examining a fault in {batch}"
_FROM_OUTSIDE = "the worker was ended from outside, so the sample may well be fine"


def was_killed(exit_code: int, left_a_stack: bool, platform: str = sys.platform) -> bool:
    """Return True if a worker was ended from outside, and neither crashed nor exited. `sys.exit` leaves a stack."""
    if -signal.NSIG < exit_code < 0:
        return -exit_code not in _CRASH_SIGNALS
    if left_a_stack:
        return False
    if platform != "win32":
        return exit_code == 0  # torch's worker answers a SIGTERM from its parent in this way

    # Whoever calls TerminateProcess chooses the code, so only the codes of crashes are known.
    code = exit_code & 0xFFFFFFFF
    if code in _WINDOWS_KILLS:
        return True
    return code < _FIRST_WINDOWS_EXCEPTION and code not in _WINDOWS_ABORTS


@dataclasses.dataclass
class WorkerWatch:
    """Makes the finding for a lost worker from the status that it has left in shared memory."""

    table: StatusTable
    dataset: Any
    workers: int
    init: Callable[[int], None] | None  # the user's worker_init_fn
    replays: bool

    @property
    def stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def death(self, worker: int, exit_code: int, known_good: Sequence[Any], in_a_scan: bool = False) -> Finding:
        """Return the finding for a worker that has ended. A replay compares its sample with those `known_good`."""
        at = self.table.status(worker).last_line()
        fault = worker_died(worker, exit_code, at)
        killed = was_killed(exit_code, left_a_stack=at is not None)

        # A sample can exit with 0, or use up the memory. Only a scan risks running out of memory a second time.
        may_be_the_sample = not killed or exit_code == 0 or (in_a_scan and exit_code == KILLED)
        if self.replays and may_be_the_sample:
            self._add_activity(fault, worker, known_good)
        else:
            self._add_activity(fault, worker, known_good=None)

        if killed and fault.finding.blame in (None, "nothing") and names_a_sample(fault.finding):
            fault.amend(blame="nothing")
            fault.advise(_FROM_OUTSIDE)
        conclude(fault, None if in_a_scan else SCAN_DATASET)
        return fault.finding

    def stall(self, worker: int, pid: int, waited: float, moving: bool) -> Finding:
        """Return the finding for a silent worker, which is just slow if it is `moving` from sample to sample.

        A stall is never replayed.
        """
        status = self.table.status(worker)
        at = None
        if status.activity().stage != STARTING:
            at = status.last_line(ask=pid)

        fault = worker_stalled(worker, waited, moving, at)
        if not moving:
            self._add_activity(fault, worker, known_good=None)
            conclude(fault)
        return fault.finding

    def _add_activity(self, fault: Fault, worker: int, known_good: Sequence[Any] | None) -> None:
        """Say what the worker was doing, and name its sample if it had one. With no `known_good` there is no replay."""
        status = self.table.status(worker)
        stage, entry, *_ = status.activity()
        keys = status.keys() or []
        event = fault.finding.problem
        if stage == LOADING_BULK and len(keys) == 1:
            stage = LOADING

        if stage == LOADING and (self.stream or entry < len(keys)):
            fault.amend(problem=f"was loading when {event}")
            if self.stream:
                fault.amend(position=entry)
            if keys:
                self._add_sample(fault, worker, keys, entry, known_good)
            return

        batch = "a batch"
        if keys:
            batch = f"samples {brief(keys)}"
        activity = _ACTIVITIES.get(stage, _ANY_OTHER_ACTIVITY).format(batch=batch)
        fault.amend(problem=f"{event} {activity}")
        if stage in (STARTING, IDLE):
            fault.amend(at=None)
        if stage == LOADING_BULK:
            fault.advise("safeloader.scan(loader) loads these one at a time, and names the one at fault")

    def _add_sample(
        self, fault: Fault, worker: int, keys: list[Any], entry: int, known_good: Sequence[Any] | None
    ) -> None:
        """Name the sample at `entry` of the worker's batch, and its file: by a replay, or else by what it opened."""
        key = keys[entry]
        identify(fault, self.dataset, key)

        if known_good is not None:
            loaded = keys[:entry]
            good_keys = [other for other in (*loaded[-1:], *known_good[:1], *loaded[:-1]) if other != key]
            replay = replay_crash(self.dataset, key, good_keys, functools.partial(self._pose_as_worker, worker))
            if replay is not None:
                _add_replay(fault, replay)
                return
        files.add_evidence(fault, self._evidence_of_opened_files(worker, key, entry))

    def _evidence_of_opened_files(self, worker: int, key: Any, entry: int) -> Evidence:
        """Return what follows from the files that the worker had opened for its last sample."""
        status = self.table.status(worker)
        opened = [Source(path) for path in status.opened() if sources.existing(path)]

        # The first sample of a worker also opens the files that all samples share.
        is_the_first = entry == 0 and status.activity().serial <= 1
        inner, _ = innermost(self.dataset, key)
        if is_the_first or any(map(files.is_label, opened)) or files.reads_in_c(inner):
            return Evidence(read=opened[:MOST_FILES])
        return Evidence("opened", read=opened)

    def _pose_as_worker(self, worker: int) -> None:
        pose_as_worker(self.dataset, worker, self.workers, seed=worker)
        if self.init is not None:
            self.init(worker)


def _add_replay(fault: Fault, replay: CrashReplay) -> None:
    """Add the file, the line and the blame that the replay of a crash gives."""
    files.add_evidence(fault, replay.evidence())
    fault.amend(blame=replay.blame(fault.finding.file))
    if replay.has_loaded:
        fault.amend(origin="not reproduced when loaded again, so the sample may be innocent")
    elif fault.finding.at is None and replay.last_line is not None:
        fault.amend(at=line_text(*replay.last_line))


def unpicklable(error: Exception, **parts: Any) -> Finding | None:
    """Return the finding that names what has kept a spawned worker from starting, by pickling each thing alone.

    `parts` are the dataset, the collate and the options, under the names by which the user knows them.
    """
    held = []
    for root, part in parts.items():
        for expression, holder, value in holdings(part):
            held.append((root + expression.removeprefix("dataset"), holder, value))

    for expression, holder, value in reversed(held):  # the innermost comes last
        if isinstance(value, (*ARRAYS, list, tuple, dict)) or not _fails_to_pickle_with(error, value):
            continue
        if holder is not value:
            expression += f", in {type(holder).__name__},"
        problem = f"{expression} cannot be pickled for a worker that is not forked: {error_text(error)}"
        advice = "use a function or class that is defined at the top of a module, and open files in the worker"
        return amend(transfer_failed(problem, error, advice), action="raised")
    return None


def _fails_to_pickle_with(error: Exception, value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception as failure:
        return error_text(failure) == error_text(error)
    return False
