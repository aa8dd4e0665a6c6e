"""The iterator of a loader with workers, which notices a worker that has died or stalled, and names its sample."""

from __future__ import annotations

import functools
import multiprocessing.connection
import os
import signal
import threading
import time
from typing import Any

from torch.utils.data import DataLoader

from .._checks.main_guard import missing_main_guard
from .._core.boundary import Boundary, not_checked
from .._core.errors import sample_error
from .._core.findings import Finding, amend, with_detail
from .._diagnose.workers import WorkerWatch
from .._workers import status
from .._workers.queues import make_direct
from .._workers.status import Activity
from .._workers.transport import Receiver
from . import compat
from .iterators import CheckedIterator
from .result import BatchResult, from_worker
from .settings import FetchSettings
from .setup_watch import start_method_of
from .state import LoaderState
from .trainers import EpochStart
from .worker_only import try_in_the_main_process

STALL_SECONDS = 60.0  # with no batch, before a warning
_POLL_SECONDS = 0.1  # between looks at the workers while no batch comes
_CHECK_SECONDS = 0.02  # between looks for a dead worker while batches keep coming
_DYING_SECONDS = 1.0  # from the first sign of a death until the process is gone
_LONGEST_DIAGNOSIS = 60.0  # seconds; a worker that takes longer to examine a fault counts as stalled
_STREAM = "only that worker knew its place in the stream, so a new one would repeat samples or skip them"
_CLEAN_EXITS = (status.STARTING, status.IDLE, status.INTERRUPTED)  # the stages in which exit code 0 is no death


class _Wait:
    """One wait for a batch: when it began, and when each worker was last seen to move on."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.moved_at: dict[int, float] = {}
        self._activities: dict[int, Activity] = {}

    def note(self, activities: list[Activity], now: float) -> None:
        """Compare what the workers are doing with what they were doing at the last look."""
        for worker, activity in enumerate(activities):
            if worker not in self._activities:
                self.moved_at[worker] = self.began
            elif activity != self._activities[worker]:
                self.moved_at[worker] = now
            self._activities[worker] = activity


class SupervisedIterator(CheckedIterator):
    """Watches the workers while it waits for their batches. A death ends the epoch, and so does the loader's `timeout`.

    `_reset`, `_try_get_data`, `_mark_worker_as_unavailable` and `_shutdown_workers` are called by torch's iterator.
    """

    # These attributes are torch's.
    _workers: list[Any]
    _workers_status: list[bool]  # False for a worker whose stream has ended
    _workers_done_event: Any
    _task_info: dict[int, Any]  # by number, the batches that are still to come; each begins with its worker
    _rcvd_idx: int  # the number of the next batch
    _timeout: float
    _shutdown: bool

    _restarts_workers = False

    # Setting up

    @property
    def _worker_result_queue(self) -> Any:
        """The queue of the workers' results. torch sets this before it starts them, so they get the direct one."""
        return self._result_queue

    @_worker_result_queue.setter
    def _worker_result_queue(self, queue: Any) -> None:
        make_direct(queue, has_other_writers=True)
        self._result_queue = queue

    def _adopt(
        self, loader: DataLoader[Any], state: LoaderState, settings: FetchSettings, start: EpochStart, is_plain: bool
    ) -> None:
        assert settings.table is not None
        # A replay forks, so it is not for a program that has asked for another way to start its workers.
        context = loader.multiprocessing_context
        may_fork = context is None or context.get_start_method() == "fork"
        replays = may_fork and settings.options.replays(raising=True)
        self._watch = WorkerWatch(settings.table, loader.dataset, loader.num_workers, loader.worker_init_fn, replays)
        self._start_method = start_method_of(loader)
        self._device = loader.pin_memory_device or None
        self._connect(settings)
        self._ignore = settings.options.ignore
        # Only where batches come in order is it known which worker the loop is waiting for.
        self._waits_for_turns = getattr(loader, "in_order", True)
        self._lock = threading.RLock()  # torch's iterator is not made for threads.
        self._checked_at = 0.0
        self._watching = False  # True once the workers have started, if they can be watched
        self._death: Finding | None = None  # the one that has ended the epoch
        if "worker-died" not in self._ignore:
            compat.never_signal(self)
        super()._adopt(loader, state, settings, start, is_plain)
        self._setup.before_workers_start(settings)

    def _connect(self, settings: FetchSettings) -> None:
        """Get ready for the statuses and the batches of the workers that are about to start with these settings."""
        assert settings.table is not None
        self._watch.table = settings.table
        self._statuses = [settings.table.status(worker) for worker in range(self._watch.workers)]
        self._receiver = Receiver(settings.token, functools.partial(from_worker, device=self._device))
        self._wait: _Wait | None = None
        self._has_reported_the_wait = False
        self._is_stalled = False

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        """Begin an epoch. torch first calls this when the workers have started, before they get their first keys."""
        if first_iter and self._recorder is not None:
            self._reset_for_new_workers(loader, *arguments, **options)
            return
        self._set_turns(status.NEVER)  # A persistent worker may be waiting with a fault of the last epoch.
        is_asked = self._setup.has_changes_to_ask_about()
        keeps_buffers = self._receiver.buffers.begin_epoch()
        for worker_status in self._statuses:
            worker_status.words[status.KEEPS_BUFFERS] = keeps_buffers
            worker_status.words[status.IS_ASKED] = is_asked
            worker_status.words[status.IS_PAST_FIRST_SAMPLES] = self._state.first_samples.are_over
        super()._reset(loader, first_iter, *arguments, **options)

    def _reset_for_new_workers(self, loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
        """Have torch send the first keys to workers that have just started, and begin to watch them."""
        assert self._recorder is not None
        boundary = self._recorder.boundary
        self._set_first_turns()
        self._watch.table.close_descriptor()
        for queue in getattr(self, "_index_queues", ()):
            make_direct(queue, has_other_writers=False)
        if "worker-died" not in self._ignore:
            with boundary.around("the worker-died check"):
                compat.stop_signalling(self)
        if self._settings.stream_start is not None:
            compat.begin_with_worker(self, self._settings.stream_start.first_worker)
        super()._reset(loader, True, *arguments, **options)
        self._setup.after_workers_start()
        reason = compat.why_not_watchable(self)
        self._watching = reason is None
        if reason is not None:
            boundary.say(not_checked(f"dead and stalled workers are not named: {reason}"))
            self._waits_for_turns = False  # Nobody would ever tell a worker that its turn has come.
            self._set_turns(status.NOW)

    def _begin(self, start: EpochStart) -> None:
        super()._begin(start)
        self._set_first_turns()

    def _set_first_turns(self) -> None:
        """Tell the workers whether to wait for the training loop before they load a bad sample a second time."""
        if self._waits_for_turns:
            self._set_turns(status.NOT_YET)
        else:
            self._set_turns(status.NOW)

    def _set_turns(self, turn: int) -> None:
        for worker_status in self._statuses:
            worker_status.words[status.TURN] = turn

    # Getting a batch

    def _next_result(self) -> Any:
        """Return the next result, or `MISSING` at the end of the epoch. Raise if a worker has died."""
        with self._lock:
            if self._death is not None:
                raise sample_error(self._death)
            now = time.monotonic()
            if now - self._checked_at > _CHECK_SECONDS and self._names_deaths:
                self._checked_at = now
                if not self._shutdown:
                    self._raise_if_one_is_dead()
            try:
                result = compat.next_result(self, self._stock_class, self._is_plain)
            except RuntimeError:
                # The thread that pins batches ends when it reads from a worker that is dying.
                if self._death is None and self._names_deaths and compat.has_lost_its_pinning_thread(self):
                    self._raise_if_one_is_dying()
                raise
            # A trainer may stop at `len(loader)`, so this does not wait for the end of the iterator.
            if self._settings.persistent and self._watching and not self._task_info and self._recorder is not None:
                self._receiver.buffers.end_epoch()
            if type(result) is BatchResult and result.common_failure is not None:
                try_in_the_main_process(result, self._dataset)
            return result

    def _try_get_data(self, timeout: float = 5.0) -> tuple[bool, Any]:
        """Wait for a worker's message as torch does, but in short stretches, with a look at the workers after each."""
        began = time.monotonic()
        stretch = timeout
        if self._watching:
            stretch = min(timeout, _POLL_SECONDS)
        while True:
            try:
                received, data = super()._try_get_data(stretch)  # type: ignore[misc]
            except Exception:
                # A death may first show as a broken connection, a moment before the process is gone.
                if self._names_deaths:
                    self._raise_if_one_is_dying()
                raise
            if received or not self._watching:
                self._wait = None
                self._is_stalled = False
                return received, data
            if self._look_while_waiting(began, timeout):
                return False, None

    # Dead workers

    @property
    def _names_deaths(self) -> bool:
        """True if a dead worker is ours to report. Otherwise torch raises its own error."""
        return self._watching and "worker-died" not in self._ignore

    @property
    def has_lost_workers(self) -> bool:
        """True after a death has been raised, or Ctrl-C has ended the workers. The loader then needs a new iterator."""
        if self._death is not None:
            return True
        return self._watching and any(map(self._was_interrupted, range(len(self._workers))))

    def _stage_of(self, worker: int) -> int:
        return self._statuses[worker].activity().stage

    def _was_interrupted(self, worker: int) -> bool:
        """Return True if Ctrl-C has ended this worker. torch's worker answers that by exiting with status 0."""
        stage = self._stage_of(worker)
        if self._workers[worker].exitcode != 0 or stage not in _CLEAN_EXITS:
            return False
        # Otherwise a worker exits cleanly only at the end of its stream, and a persistent one not even then.
        return stage == status.INTERRUPTED or self._workers_status[worker] or self._settings.persistent

    def _dead_workers(self) -> list[int]:
        """Return the workers that have died. One also exits cleanly at the end of its stream, and at Ctrl-C."""
        dead = []
        for worker, process in enumerate(self._workers):
            exit_code = process.exitcode
            if exit_code is None:
                continue
            if exit_code != 0 or self._stage_of(worker) not in _CLEAN_EXITS:
                dead.append(worker)
        return dead

    def _raise_if_one_is_dead(self) -> None:
        dead = self._dead_workers()
        if dead:
            raise self._handle_death(dead[0])

    def _raise_if_one_is_dying(self) -> None:
        """After an error of torch's, wait a moment for a worker to die. If one does, raise its death instead."""
        deadline = time.monotonic() + _DYING_SECONDS
        while True:
            dead = self._dead_workers()
            if dead:
                raise self._handle_death(dead[0]) from None
            left = deadline - time.monotonic()
            if left <= 0:
                return
            running = [process.sentinel for process in self._workers if process.exitcode is None]
            multiprocessing.connection.wait(running, min(left, 0.05))

    def _handle_death(self, worker: int) -> Exception:
        """Stop the other workers, end the epoch, and return the exception to raise.

        The caller raises it without naming it: in a local variable it would form a cycle with that frame.
        """
        self._kill_workers()
        finding = self._missing_main_guard(worker)
        if finding is None:
            finding = self._with_why_it_ends(self._diagnose_death(worker))
        return self._end_with(finding)

    def _missing_main_guard(self, worker: int) -> Finding | None:
        """Return the finding for a worker that has died of running the script again, if this one has."""
        process = self._workers[worker]
        if process.exitcode != 1 or self._stage_of(worker) != status.STARTING:
            return None
        with self._setup.boundary.around("the diagnosis of a dead worker"):
            finding = missing_main_guard(self._start_method)
            if finding is not None:
                return with_detail(finding, _as_torch_says(process.pid, process.exitcode))
        return None

    def _diagnose_death(self, worker: int) -> Finding:
        """Return the finding that says what a dead worker was doing."""
        process = self._workers[worker]
        exit_code = process.exitcode or 0
        finding = Finding("worker-died", f"worker {worker} died", worker=worker, action="raised")
        boundary = Boundary()
        with boundary.around("the diagnosis of a dead worker"):
            known_good = self._state.history.fetched(self._sampler_id).last or []
            finding = self._watch.death(worker, exit_code, known_good)
        if self._recorder is not None:
            self._recorder.epoch.record(boundary.take())
        return with_detail(finding, _as_torch_says(process.pid, exit_code))

    def _with_why_it_ends(self, finding: Finding) -> Finding:
        """Return the finding with a line on how the epoch could have gone on, or on why it cannot."""
        if self._settings.options.action_for_a_bad_sample == "raised":
            if self._watch.stream:
                return finding
            advice = 'to restart the workers and train on, pass on_error="replace"'
            return amend(finding, help=(*finding.help, advice))
        if self._watch.stream:
            reason = _STREAM
        else:
            reason = f"safeloader cannot restart this loader's {type(self).__name__}"
        return with_detail(finding, f"the epoch cannot go on: {reason}")

    def _end_with(self, finding: Finding) -> Exception:
        """End the epoch, whose workers have been killed, with this finding. Return the exception to raise."""
        if self._recorder is not None:
            recorded = self._recorder.epoch.record([finding])
        else:
            recorded = self._state.journal.record([finding], self._settings.options)
        self._death = recorded[0]
        compat.release_queues(self)
        self._shutdown_workers()
        self._end(finished=False)
        return sample_error(self._death)

    # Stalled workers

    def _look_while_waiting(self, began: float, timeout: float) -> bool:
        """Look at the workers while no batch comes, and report a stall. Return True to hand control back to torch.

        torch has asked to wait for `timeout` seconds from `began`. Unless the loader has a `timeout`, it then asks
        again, so one `_Wait` may span many of its calls.
        """
        now = time.monotonic()
        if self._wait is None:
            self._wait = _Wait(began)
            self._has_reported_the_wait = False
        activities = [worker_status.activity() for worker_status in self._statuses]
        self._wait.note(activities, now)
        awaited = self._awaited_worker()
        if self._recorder is not None and activities[awaited].stage == status.WAITING:
            self._statuses[awaited].words[status.TURN] = status.NOW

        worker = _worker_that_holds_up(awaited, activities)
        waited = now - self._wait.began
        stuck_for = now - self._wait.moved_at[worker]
        if activities[worker].stage in (status.DIAGNOSING, status.WAITING) and stuck_for < _LONGEST_DIAGNOSIS:
            return False  # The user's own error is on its way.
        if self._is_reading_past(worker, activities[worker]) and stuck_for < (self._timeout or STALL_SECONDS):
            self._wait.began = now  # The wait for the batch has yet to begin.
            return False
        is_time_up = now - began >= timeout
        if not self._names_stalls:
            return is_time_up
        if 0 < self._timeout <= waited:
            self._handle_timeout(worker, stuck_for)
        elif waited >= STALL_SECONDS and not self._has_reported_the_wait:
            self._warn_of_a_stall(worker, STALL_SECONDS, stuck_for)
        return is_time_up and not self._timeout  # Under a `timeout`, torch would raise an error that names no sample.

    def _is_reading_past(self, worker: int, activity: Activity) -> bool:
        """Return True while a worker reads its stream up to the place from which the epoch is resumed."""
        if self._stream is None or self._stream.start is None or activity.stage != status.LOADING:
            return False
        return activity.entry < self._stream.start.positions[worker].samples

    @property
    def _names_stalls(self) -> bool:
        """True if a stall is ours to handle. Between two epochs it is only for an iterator that restarts workers."""
        if "worker-stalled" in self._ignore:
            return False
        return self._recorder is not None or self._restarts_workers

    def _awaited_worker(self) -> int:
        """Return the worker whose batch comes next, or the first one if no batch is due."""
        task = self._task_info.get(self._rcvd_idx)
        if task is None:
            return 0
        worker: int = task[0]
        return worker

    def _diagnose_stall(self, worker: int, limit: float, stuck_for: float) -> Finding:
        """Return the finding for a wait of `limit` seconds. The worker has been on one thing for `stuck_for`."""
        self._has_reported_the_wait = True
        self._is_stalled = True
        finding = self._watch.stall(worker, self._workers[worker].pid, limit, moving=stuck_for < limit / 2)
        if limit != self._timeout:
            return amend(finding, details=())
        return amend(finding, details=(f"DataLoader timed out after {limit} seconds",))  # These are torch's words.

    def _handle_timeout(self, worker: int, stuck_for: float) -> None:
        """Raise the error for the loader's `timeout`. As under torch, a loop that catches it may wait again."""
        assert self._recorder is not None
        finding = amend(self._diagnose_stall(worker, self._timeout, stuck_for), action="raised")
        self._wait = None
        if finding.index is not None or self._watch.stream:
            finding = self._with_why_it_ends(finding)
        self._recorder.epoch.report([finding])

    def _warn_of_a_stall(self, worker: int, limit: float, stuck_for: float) -> None:
        """Say what a worker is stuck on, and go on waiting. Nothing is blamed, since the batch may yet come."""
        if self._recorder is None:  # It is between two epochs.
            return
        finding = self._diagnose_stall(worker, limit, stuck_for)
        finding = amend(finding, level="warning", action="delivered", details=("still waiting",))
        if finding.blame is not None:
            finding = amend(finding, blame="nothing")
        self._recorder.epoch.report([finding])

    # Ending the workers

    def _mark_worker_as_unavailable(self, *arguments: Any, **options: Any) -> None:
        """Keep torch from hanging as it writes a worker off. It reads an event whose lock a dead worker may hold."""
        if not self._shutdown and self._names_deaths and self._dead_workers():
            self._workers_done_event = threading.Event()
        super()._mark_worker_as_unavailable(*arguments, **options)  # type: ignore[misc]

    def _kill_workers(self) -> None:
        """End all workers at once. torch's own shutdown must still follow, for its queues and threads."""
        self._workers_done_event = threading.Event()  # A worker may die holding the shared one's lock.
        compat.stop_signalling(self)
        for process in self._workers:
            process.kill()
        for process in self._workers:
            process.join(5.0)

    def _shutdown_workers(self) -> None:
        """End the workers, and free their buffers. torch also calls this from the iterator's `__del__`."""
        if getattr(status, "NEVER", None) is None:  # At exit, a module may have been emptied.
            return
        if self._settings.pid != os.getpid():  # This is a forked child's copy, and the workers are not its own.
            return
        self._set_turns(status.NEVER)
        are_running = self._watching and not self._shutdown and self._death is None
        if are_running and (self._is_stalled or compat.cannot_tell_workers(self)):
            self._kill_workers()  # torch would wait five seconds for each one.
        try:
            super()._shutdown_workers()  # type: ignore[misc]
        finally:
            self._receiver.buffers.close()
            self._watch.table.close_descriptor()  # It is still open if the workers have failed to start.


def _worker_that_holds_up(awaited: int, activities: list[Activity]) -> int:
    """Return the worker that keeps the loop waiting: the awaited one, unless that is idle and another is not."""
    busy = [worker for worker, activity in enumerate(activities) if activity.stage != status.IDLE]
    if busy and awaited not in busy:
        return busy[0]
    return awaited


def _as_torch_says(pid: int, exit_code: int) -> str:
    """Return torch's own sentence for a dead worker. Retry code and log alerts look for these words."""
    if exit_code < 0:
        return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-exit_code)}."
    if exit_code > 0:
        return f"DataLoader worker (pid {pid}) exited unexpectedly with exit code {exit_code}."
    return f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
