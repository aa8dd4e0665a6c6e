"""A scan's worker processes. Unlike a DataLoader's, one that dies or hangs is replaced, and the work goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np
import torch

from .._checks.events import ending
from .._checks.handles import open_handles
from .._checks.workers import WorkerProbe
from .._core.errors import OriginalError, sample_error
from .._core.faults import load_fault
from .._core.findings import Finding, amend
from .._core.text import error_text
from .._core.user_code import may_fail
from .._diagnose import child
from .._diagnose.isolation import own_positions, protect_files
from .._diagnose.workers import WorkerWatch
from .._workers.compat import pose_as_worker
from .._workers.status import DIAGNOSING, IDLE, STARTING, Activity, StatusTable, WorkerStatus
from .inputs import ScanSettings
from .results import ScanResults
from .scanner import Scanner
from .tasks import Tasks

_LONGEST_START = 300.0  # seconds
_LONGEST_EXIT = 5.0
_LOADS_IN_A_DIAGNOSIS = 4


class CannotStart(Exception):
    """The dataset cannot reach a worker, or does not work there."""


class InProcessPool:
    """Does each task in the calling process. `first_worker` is the number that it goes by among all ranks."""

    size = 1

    def __init__(self, settings: ScanSettings, first_worker: int) -> None:
        self._scanner = Scanner(settings, WorkerStatus.unwatched(), first_worker)
        self._restore_files = protect_files(settings.dataset)

    def run(self, tasks: Tasks) -> None:
        while (task := tasks.next_task(0)) is not None:
            tasks.done(0, task(self._scanner))

    def close(self) -> None:
        self._restore_files()


@dataclasses.dataclass
class _Worker:
    """What the main process knows of one worker."""

    process: BaseProcess
    pipe: Connection
    is_busy: bool = False
    activity: Activity | None = None  # What it was last seen to do.
    since: float = 0.0  # When it was first seen to do that.


class _WorkerSetup(NamedTuple):
    """What a new worker is told."""

    settings: ScanSettings
    statuses: StatusTable
    handles: list[tuple[Any, Any]] | None  # The dataset's open files with their positions. Only a fork shares them.
    number: int
    pool_size: int
    first_worker: int
    seed: int


class WorkerPool:
    """Up to `size` worker processes, each started when there is a task for it.

    `first_worker` is the number of the first one among the workers of all ranks. `context` is the loader's
    `multiprocessing_context`, if any. A worker counts as hung once one sample has taken `timeout` seconds.
    """

    def __init__(self, settings: ScanSettings, size: int, first_worker: int, context: Any, timeout: float) -> None:
        self.size = size
        self._settings = settings
        self._first_worker = first_worker
        self._timeout = timeout
        self._context = context or _default_context()
        self._forks = self._context.get_start_method() == "fork"
        self._statuses = StatusTable(size)
        self._watch = WorkerWatch(
            self._statuses, settings.dataset, size, settings.init, settings.replays and self._forks
        )
        self._workers: dict[int, _Worker] = {}
        self._times_started = 0
        self._timeouts_by_stage = {
            STARTING: _LONGEST_START,
            IDLE: _LONGEST_START,
            DIAGNOSING: _LOADS_IN_A_DIAGNOSIS * timeout + 2 * child.SECONDS,
        }

    def run(self, tasks: Tasks) -> None:
        """Keep the workers busy until there is no task left. Raises `CannotStart` if a worker fails to start."""
        while True:
            for number in range(self.size):
                self._give_a_task(number, tasks)
            busy = {number: worker for number, worker in self._workers.items() if worker.is_busy}
            if not busy:
                return
            pipes = [worker.pipe for worker in busy.values()]
            sentinels = [worker.process.sentinel for worker in busy.values()]
            multiprocessing.connection.wait([*pipes, *sentinels], min(0.25, self._timeout / 4))
            for number, worker in busy.items():
                self._look_after(number, worker, tasks)
            tasks.still_waiting()

    def close(self) -> None:
        for worker in self._workers.values():  # All at once, so that the waits for them overlap.
            worker.process.kill()
        for number in list(self._workers):
            self._dismiss(number)
        self._statuses.close()

    def _give_a_task(self, number: int, tasks: Tasks) -> None:
        """Send this worker a task, if it is idle and there is one. It is started if need be."""
        worker = self._workers.get(number)
        if worker is not None and worker.is_busy:
            return
        task = tasks.next_task(number)
        if task is None:
            return
        if worker is None:
            worker = self._start(number)
            self._workers[number] = worker
        worker.is_busy = True
        worker.activity = None
        with contextlib.suppress(OSError):  # It has died, which `_look_after` will notice.
            worker.pipe.send(task)

    def _start(self, number: int) -> _Worker:
        handles = None
        if self._forks:
            handles = [(handle, handle.position()) for handle in open_handles(self._settings.dataset)]
        self._statuses.status(number).set_stage(STARTING)
        self._times_started += 1
        seed = (torch.initial_seed() + self._first_worker * 1000 + self._times_started) % (1 << 32)
        setup = _WorkerSetup(self._settings, self._statuses, handles, number, self.size, self._first_worker, seed)

        our_end, workers_end = self._context.Pipe()
        process = self._context.Process(target=_run_worker, args=(setup, workers_end), daemon=True)
        try:
            process.start()
        except Exception as error:
            our_end.close()
            if "bootstrapping phase" in str(error):  # This is itself a worker, running a script with no main guard.
                raise
            raise CannotStart(error_text(error)) from error
        finally:
            workers_end.close()
        return _Worker(process, our_end)

    def _look_after(self, number: int, worker: _Worker, tasks: Tasks) -> None:
        """Take a busy worker's result if it has sent one, or replace it if it has died or hung."""
        is_alive = worker.process.is_alive()  # It is asked first, since a worker may send its result and then die.
        try:
            result = _receive(worker.pipe)
        except (EOFError, OSError):
            worker.process.join(_LONGEST_EXIT)
            result = None
            is_alive = False
        if isinstance(result, Exception):
            raise result
        if result is not None:
            worker.is_busy = False
            tasks.done(number, result)
            return

        activity = self._statuses.status(number).activity()
        now = time.monotonic()
        if activity != worker.activity:
            worker.activity = activity
            worker.since = now
        has_hung = is_alive and now - worker.since >= self._timeouts_by_stage.get(activity.stage, self._timeout)
        if has_hung or not is_alive:
            self._give_up_on(number, activity, has_hung, tasks)

    def _give_up_on(self, number: int, activity: Activity, has_hung: bool, tasks: Tasks) -> None:
        process = self._workers[number].process
        exit_code = process.exitcode or 0
        if activity.stage == STARTING:
            fate = "hung" if has_hung else ending(exit_code)
            raise CannotStart(f"a worker {fate} as it started")

        def describe(known_good: list[Any]) -> Finding:
            if has_hung:
                assert process.pid is not None
                return self._watch.stall(number, process.pid, self._timeout, moving=False)
            return self._watch.death(number, exit_code, known_good, in_a_scan=True)

        tasks.lost(number, activity, describe)
        self._dismiss(number)

    def _dismiss(self, number: int) -> None:
        worker = self._workers.pop(number)
        worker.process.kill()
        worker.process.join(_LONGEST_EXIT)
        worker.pipe.close()
        with contextlib.suppress(ValueError):  # It is stuck in the kernel, as on a dead mount.
            worker.process.close()


Pool = InProcessPool | WorkerPool


def _default_context() -> Any:
    """Return the default multiprocessing context without fixing it, since the user may yet call `set_start_method`."""
    method = multiprocessing.get_start_method(allow_none=True)
    if method is None:
        method = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context(method)


def _receive(pipe: Connection) -> ScanResults | Exception | None:
    """Return a worker's result, or the error that ends the scan, or None if it has sent nothing yet."""
    if not pipe.poll():
        return None
    result: ScanResults | Exception = pipe.recv()
    return result


# The rest runs in a worker.


def _run_worker(setup: _WorkerSetup, pipe: Connection) -> None:
    """Do the tasks that come through the pipe, until the main process kills this one or is gone itself."""
    parent = os.getppid()
    _prepare_process(setup)
    settings = setup.settings
    try:
        if settings.init is not None:
            settings.init(setup.number)
    except Exception as error:
        finding = load_fault(error).finding
        finding = amend(finding, problem=f"worker_init_fn raised {error_text(error)}", action="raised")
        pipe.send(sample_error(finding, OriginalError.of(error, keep_class=True)))
        return

    protect_files(settings.dataset)
    probe = _worker_probe(setup)
    status = setup.statuses.claim(setup.number)
    scanner = Scanner(settings, status, setup.first_worker + setup.number, probe)
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            if pipe.poll(1.0):
                _do_one_task(pipe, scanner, status)


def _prepare_process(setup: _WorkerSetup) -> None:
    """Make this process what a loader's worker is to the dataset: its signals, threads, seeds and worker info."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The main process decides what Ctrl-C means.
    for name in ("SIGTERM", "SIGCHLD"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    torch.set_num_threads(1)
    random.seed(setup.seed)
    np.random.seed(setup.seed)
    torch.default_generator.manual_seed(setup.seed)
    pose_as_worker(setup.settings.dataset, setup.number, setup.pool_size, setup.seed)
    if setup.handles is not None:
        own_positions(setup.handles)


def _worker_probe(setup: _WorkerSetup) -> WorkerProbe | None:
    """Return the probe for the checks between workers, or None if training will not have several to compare."""
    settings = setup.settings
    is_a_bare_stream = settings.stream and not settings.has_loader
    may_train_with_several = settings.loader_workers > 1 or is_a_bare_stream
    if setup.pool_size < 2 or not may_train_with_several:
        return None
    handles = []
    if setup.handles is not None:
        handles = [handle for handle, _ in setup.handles]
    return WorkerProbe(settings.dataset, handles, settings.options.ignore)


def _do_one_task(pipe: Connection, scanner: Scanner, status: WorkerStatus) -> None:
    try:
        task = pipe.recv()
        results = task(scanner)
    except SystemExit as error:
        status.note_exit(error)
        raise
    status.set_stage(IDLE)
    for output in (sys.stdout, sys.stderr):  # A worker is killed at the end, and would lose what the dataset printed.
        with may_fail():  # The user's program may have closed or replaced the stream.
            output.flush()
    pipe.send(results)
