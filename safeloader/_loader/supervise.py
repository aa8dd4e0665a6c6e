"""The iterator's part in naming dead and stalled workers."""

from __future__ import annotations

import functools
import multiprocessing.connection
import os
import signal
import threading
import time
from typing import Any

from torch.utils.data import DataLoader

from .._core.boundary import Boundary, not_checked
from .._core.errors import sample_error
from .._core.findings import Finding, amend
from .._diagnose.workers import WorkerWatch
from .._workers import status
from .._workers.status import Activity
from .._workers.transport import Receiver
from . import compat
from .iterators import CheckedIterator
from .link import Link
from .result import from_worker
from .state import LoaderState
from .trainers import Start

STALL_SECONDS = 60.0
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.02  # between looks for a dead worker while batches keep coming
_LONGEST_DIAGNOSIS = 60.0
_STREAM = "only that worker knew its place in the stream, so a new one would repeat samples or skip them"
_CLEAN_EXITS = (status.STARTING, status.IDLE, status.INTERRUPTED)


class SupervisedIterator(CheckedIterator):
    _workers: list[Any]
    _workers_status: list[bool]
    _workers_done_event: Any
    _task_info: dict[int, Any]
    _rcvd_idx: int
    _timeout: float
    _shutdown: bool
    _restarts_workers = False

    def _adopt(self, loader: DataLoader[Any], state: LoaderState, link: Link, start: Start, plain: bool) -> None:
        assert link.table is not None
        context = loader.multiprocessing_context
        replays = link.options.replays(raising=True) and (context is None or context.get_start_method() == "fork")
        self._watch = WorkerWatch(link.table, loader.dataset, loader.num_workers, loader.worker_init_fn, replays)
        self._device = loader.pin_memory_device or None
        self._connect(link)
        self._ignore, self._waits_for_turns = link.options.ignore, getattr(loader, "in_order", True)
        self._lock = threading.RLock()  # torch's iterator is not made for threads
        self._checked_at = 0.0
        self._watching = False
        self._death: Finding | None = None
        if "worker-died" not in self._ignore:
            compat.never_signal(self)
        super()._adopt(loader, state, link, start, plain)

    def _connect(self, link: Link) -> None:
        """To the workers that are about to be started with this link."""
        assert link.table is not None
        self._watch.table = link.table
        self._statuses = [link.table.status(number) for number in range(self._watch.workers)]
        self._receiver = Receiver(link.token, functools.partial(from_worker, device=self._device))
        self._waiting_since: float | None = None
        self._warned = self._stalled = False
        self._progress: dict[int, tuple[Activity, float]] = {}

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        """torch first calls this when the workers have started, and before they get their first keys."""
        if not first_iter or self._recorder is None:
            self._set_turns(status.NEVER)
            return super()._reset(loader, first_iter, *arguments, **options)
        self._reset_for_new_workers(loader, *arguments, **options)

    def _reset_for_new_workers(self, loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
        assert self._recorder is not None
        boundary = self._recorder.boundary
        self._set_turns(status.NOT_YET if self._waits_for_turns else status.NOW)
        self._watch.table.workers_started()
        if "worker-died" not in self._ignore:
            with boundary.around("the worker-died check"):
                compat.stop_signalling(self)
        super()._reset(loader, True, *arguments, **options)
        if reason := compat.why_not_watchable(self):
            boundary.say(not_checked(f"dead and stalled workers are not named: {reason}"))
            self._waits_for_turns = False
            self._set_turns(status.NOW)
        self._watching = not reason

    def _begin(self, start: Start) -> None:
        super()._begin(start)
        self._set_turns(status.NOT_YET if self._waits_for_turns else status.NOW)

    def _set_turns(self, turn: int) -> None:
        for each in self._statuses:
            each.words[status.TURN] = turn

    @property
    def has_lost_workers(self) -> bool:
        """True after a death has been raised, or Ctrl-C has ended the workers."""
        workers = range(len(self._workers)) if self._watching else ()
        return self._death is not None or any(map(self._was_interrupted, workers))

    def _next_result(self) -> Any:
        with self._lock:
            if self._death is not None:
                raise sample_error(self._death)
            if (now := time.monotonic()) - self._checked_at > _CHECK_SECONDS and self._names_deaths:
                self._checked_at = now
                if not self._shutdown and (worker := self._find_dead(0.0)) is not None:
                    raise self._died(worker)
            try:
                result = super()._next_result()
            except RuntimeError:
                # The thread that pins batches ends when it reads from a worker that is dying.
                is_a_death = self._death is None and self._names_deaths and compat.has_lost_its_pinning_thread(self)
                if not is_a_death or (worker := self._find_dead(1.0)) is None:
                    raise
                raise self._died(worker) from None
            if self._link.persistent and self._watching and not self._task_info and self._recorder is not None:
                # A trainer may stop at `len(loader)`, so this does not wait for the end of the iterator.
                self._receiver.release_buffers()
            return result

    @property
    def _names_deaths(self) -> bool:
        return self._watching and "worker-died" not in self._ignore

    def _try_get_data(self, timeout: float = 5.0) -> tuple[bool, Any]:
        began = time.monotonic()
        while True:
            try:
                received, data = super()._try_get_data(min(timeout, _POLL_SECONDS) if self._watching else timeout)  # type: ignore[misc]
            except Exception:
                # A death may first show as a broken connection, a moment before the process is gone.
                if not self._names_deaths or (worker := self._find_dead(1.0)) is None:
                    raise
                raise self._died(worker) from None
            if received or not self._watching:
                self._waiting_since, self._stalled = None, False
                return received, data
            if self._waited(began, timeout):
                return False, None

    def _mark_worker_as_unavailable(self, *arguments: Any, **options: Any) -> None:
        if not self._shutdown and self._names_deaths and self._find_dead(0.0) is not None:
            self._workers_done_event = threading.Event()  # torch reads it here, and the dead worker may hold its lock
        super()._mark_worker_as_unavailable(*arguments, **options)  # type: ignore[misc]

    def _was_interrupted(self, worker: int) -> bool:
        """torch's worker answers Ctrl-C by exiting with status 0."""
        stage = self._statuses[worker].activity().stage
        clean = self._workers[worker].exitcode == 0 and stage in _CLEAN_EXITS
        return clean and (self._workers_status[worker] or stage == status.INTERRUPTED or self._link.persistent)

    def _dead(self) -> list[int]:
        """A worker also exits cleanly at the end of its stream, and at Ctrl-C."""
        codes = enumerate(process.exitcode for process in self._workers)
        return [
            n for n, code in codes if code or (code == 0 and self._statuses[n].activity().stage not in _CLEAN_EXITS)
        ]

    def _find_dead(self, patience: float) -> int | None:
        deadline = time.monotonic() + patience
        while True:
            if dead := self._dead():
                return dead[0]
            if (left := deadline - time.monotonic()) <= 0:
                return None
            multiprocessing.connection.wait([p.sentinel for p in self._workers if p.exitcode is None], min(left, 0.05))

    def _died(self, worker: int) -> Exception:
        """What to raise."""
        self._stop_workers()
        return self._end_with(self._with_why_it_ends(self._diagnosis(worker)))

    def _diagnosis(self, worker: int) -> Finding:
        process, boundary = self._workers[worker], Boundary()
        finding = Finding("worker-died", f"worker {worker} died", worker=worker, action="raised")
        with boundary.around("the diagnosis of a dead worker"):
            known_good = self._state.history.fetched(self._sampler_id).last or []
            finding = self._watch.death(worker, process.exitcode or 0, known_good)
        if self._recorder is not None:
            self._recorder.epoch.record(boundary.take())
        return amend(finding, details=(*finding.details, _as_torch_says(process.pid, process.exitcode or 0)))

    def _with_why_it_ends(self, finding: Finding) -> Finding:
        if self._link.options.rescue == "raised":
            advice = () if self._watch.stream else ('to restart the workers and train on, pass on_error="replace"',)
            return amend(finding, help=(*finding.help, *advice))
        reason = _STREAM if self._watch.stream else f"safeloader cannot restart this loader's {type(self).__name__}"
        return amend(finding, details=(*finding.details, f"the epoch cannot go on: {reason}"))

    def _end_with(self, finding: Finding) -> Exception:
        if self._recorder is not None:
            self._death = self._recorder.epoch.record([finding])[0]
        else:
            self._death = self._state.journal.record([finding], self._link.options)[0]
        compat.release_queues(self)
        self._shutdown_workers()
        self._end(finished=False)
        return sample_error(self._death)

    def _stop_workers(self) -> None:
        self._workers_done_event = threading.Event()  # a worker may die holding the shared one's lock
        compat.stop_signalling(self)
        for process in self._workers:
            process.kill()
        for process in self._workers:
            process.join(5.0)

    def _waited(self, began: float, timeout: float) -> bool:
        """Called while no batch comes. True hands control back to torch."""
        now = time.monotonic()
        if self._waiting_since is None:
            self._waiting_since, self._warned = began, False
            self._progress.clear()
        activities = [each.activity() for each in self._statuses]
        for number, activity in enumerate(activities):
            if self._progress.get(number, (None,))[0] != activity:
                self._progress[number] = activity, now if number in self._progress else self._waiting_since
        waited = now - self._waiting_since
        awaited = self._task_info.get(self._rcvd_idx, (0,))[0]
        if self._recorder is not None and activities[awaited].stage == status.WAITING:
            self._statuses[awaited].words[status.TURN] = status.NOW
        busy = [number for number, activity in enumerate(activities) if activity.stage != status.IDLE]
        worker = awaited if awaited in busy or not busy else busy[0]
        since = now - self._progress[worker][1]
        if activities[worker].stage in (status.DIAGNOSING, status.WAITING) and since < _LONGEST_DIAGNOSIS:
            return False  # the user's own error is on its way
        if "worker-stalled" in self._ignore or (self._recorder is None and not self._restarts_workers):
            return now - began >= timeout
        if 0 < self._timeout <= waited:
            self._timed_out(worker, since)
        elif waited >= STALL_SECONDS and not self._warned:
            self._warn_of_a_stall(worker, STALL_SECONDS, since)
        return not self._timeout and now - began >= timeout

    def _stall(self, worker: int, limit: float, since: float) -> Finding:
        """`since` is how long the worker has been at what it is doing now."""
        self._warned = self._stalled = True
        finding = self._watch.stall(worker, self._workers[worker].pid, limit, moving=since < limit / 2)
        return amend(finding, details=(f"DataLoader timed out after {limit} seconds",) * (limit == self._timeout))

    def _timed_out(self, worker: int, since: float) -> None:
        assert self._recorder is not None
        self._waiting_since, finding = None, amend(self._stall(worker, self._timeout, since), action="raised")
        self._recorder.epoch.report(
            [self._with_why_it_ends(finding) if finding.index is not None or self._watch.stream else finding]
        )

    def _warn_of_a_stall(self, worker: int, limit: float, since: float) -> None:
        if self._recorder is None:  # between two epochs
            return
        finding = self._stall(worker, limit, since)
        details, blame = ("still waiting",), finding.blame and "nothing"
        self._recorder.epoch.report([amend(finding, level="warning", action="delivered", details=details, blame=blame)])

    def _shutdown_workers(self) -> None:
        if getattr(status, "NEVER", None) is None or self._link.pid != os.getpid():  # at exit, a module may be emptied
            return
        self._set_turns(status.NEVER)
        is_running = self._watching and not self._shutdown and self._death is None
        if is_running and (self._stalled or compat.cannot_tell_workers(self)):
            self._stop_workers()  # torch would wait five seconds for each one
        try:
            super()._shutdown_workers()  # type: ignore[misc]
        finally:
            self._receiver.close()
            self._watch.table.workers_started()


def _as_torch_says(pid: int, exit_code: int) -> str:
    """Retry code and log alerts look for these words."""
    if exit_code < 0:
        return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-exit_code)}."
    if exit_code:
        return f"DataLoader worker (pid {pid}) exited unexpectedly with exit code {exit_code}."
    return f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
