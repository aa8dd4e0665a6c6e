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
from typing import Any

import numpy as np
import torch

from .._checks.handles import open_handles
from .._checks.workers import WorkerProbe
from .._core.errors import Cause, sample_error
from .._core.faults import load_fault
from .._core.findings import Finding, amend
from .._core.foreign import may_fail
from .._core.text import error_text
from .._diagnose import child
from .._diagnose.isolation import own_positions, protect_files
from .._diagnose.workers import WorkerWatch, ending
from .._workers.compat import pose_as_worker
from .._workers.status import DIAGNOSING, IDLE, STARTING, Activity, StatusTable, WorkerStatus
from .scanner import Scanner
from .target import Job
from .work import Work

_LONGEST_START = 300.0
_LOADS_IN_A_DIAGNOSIS = 4


class CannotStart(Exception):
    """The dataset cannot reach a worker."""


class InlinePool:
    """No workers: the caller's process does each task."""

    size = 1

    def __init__(self, job: Job, first: int) -> None:
        self._scanner = Scanner(job, WorkerStatus.unwatched(), first)
        self.close = protect_files(job.dataset)

    def run(self, work: Work) -> None:
        while (task := work.next_task(0)) is not None:
            work.done(0, task(self._scanner))


def _work(job: Job, pipe: Any, table: StatusTable, handles: Any, number: int, size: int, first: int, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process decides what Ctrl-C means
    for name in ("SIGTERM", "SIGCHLD"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    parent = os.getppid()
    torch.set_num_threads(1)
    for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_with(seed)
    pose_as_worker(job.dataset, number, size, seed)
    if handles is not None:
        own_positions(handles)
    try:
        if job.init is not None:
            job.init(number)
    except Exception as error:
        finding = load_fault(error).finding
        finding = amend(finding, problem=f"worker_init_fn raised {error_text(error)}", action="raised")
        pipe.send(sample_error(finding, Cause.of(error, keep_class=True)))
        return
    protect_files(job.dataset)
    compares = size > 1 and (job.loader_workers > 1 or (job.stream and not job.has_loader))
    probe = WorkerProbe(job.dataset, [handle for handle, _ in handles or ()], job.options.ignore) if compares else None
    status = table.take_up(number)
    scanner = Scanner(job, status, first + number, probe)
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            if not pipe.poll(1.0):
                continue
            try:
                tally = pipe.recv()(scanner)
            except SystemExit as error:
                status.note_exit(error)
                raise
            status.set_stage(IDLE)
            for output in (sys.stdout, sys.stderr):
                with may_fail():
                    output.flush()
            pipe.send(tally)


@dataclasses.dataclass
class _Worker:
    process: Any
    pipe: Any
    activity: Activity | None = None
    since: float = 0.0
    busy: bool = False


class ProcessPool:
    def __init__(self, job: Job, size: int, first: int, context: Any, timeout: float) -> None:
        self._job, self.size, self._first, self._timeout = job, size, first, timeout
        # Asking for the default context would fix it, and the user may yet call `set_start_method`.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        self._context: Any = context or multiprocessing.get_context(method)
        self._forks = self._context.get_start_method() == "fork"
        self._table = StatusTable(size)
        self._watch = WorkerWatch(self._table, job.dataset, size, job.init, job.replays and self._forks)
        self._workers: dict[int, _Worker] = {}
        self._started = 0
        diagnosis = _LOADS_IN_A_DIAGNOSIS * timeout + 2 * child.SECONDS
        self._patience = {STARTING: _LONGEST_START, IDLE: _LONGEST_START, DIAGNOSING: diagnosis}

    def _start(self, number: int) -> _Worker:
        handles = [(handle, handle.position()) for handle in open_handles(self._job.dataset)] if self._forks else None
        ours, theirs = self._context.Pipe()
        self._table.status(number).set_stage(STARTING)
        self._started += 1
        seed = (torch.initial_seed() + self._first * 1000 + self._started) % (1 << 32)
        arguments = (self._job, theirs, self._table, handles, number, self.size, self._first, seed)
        process = self._context.Process(target=_work, args=arguments, daemon=True)
        try:
            process.start()
        except Exception as error:
            ours.close()
            if "bootstrapping phase" in str(error):  # this is itself a worker, running a script with no main guard
                raise
            raise CannotStart(error_text(error)) from error
        finally:
            theirs.close()
        return _Worker(process, ours)

    def run(self, work: Work) -> None:
        while True:
            for number in range(self.size):
                worker = self._workers.get(number)
                if not (worker and worker.busy) and (task := work.next_task(number)) is not None:
                    worker = self._workers[number] = worker or self._start(number)
                    worker.busy, worker.activity = True, None
                    with contextlib.suppress(OSError):  # it has died, which is noticed below
                        worker.pipe.send(task)
            busy = {number: worker for number, worker in self._workers.items() if worker.busy}
            if not busy:
                return
            ends = [end for worker in busy.values() for end in (worker.pipe, worker.process.sentinel)]
            multiprocessing.connection.wait(ends, min(0.25, self._timeout / 4))
            for number, worker in busy.items():
                self._attend(number, worker, work)
            work.waiting()

    def _attend(self, number: int, worker: _Worker, work: Work) -> None:
        alive = worker.process.is_alive()
        try:
            result = worker.pipe.recv() if worker.pipe.poll() else None
        except (EOFError, OSError):
            worker.process.join(5.0)
            result, alive = None, False
        if isinstance(result, Exception):
            raise result
        if result is not None:
            worker.busy = False
            work.done(number, result)
            return
        activity, now = self._table.status(number).activity(), time.monotonic()
        if activity != worker.activity:
            worker.activity, worker.since = activity, now
        if alive and now - worker.since < self._patience.get(activity.stage, self._timeout):
            return
        code, pid = worker.process.exitcode or 0, worker.process.pid
        if activity.stage == STARTING:
            raise CannotStart(f"a worker {'hung' if alive else ending(code)} as it started")

        def describe(known_good: list[Any]) -> Finding:
            if alive:
                return self._watch.stall(number, pid, self._timeout, moving=False)
            return self._watch.death(number, code, known_good, in_a_scan=True)

        work.lost(number, activity, describe)
        self._dismiss(number)

    def _dismiss(self, number: int) -> None:
        worker = self._workers.pop(number)
        worker.process.kill()
        worker.process.join(5.0)
        worker.pipe.close()
        with contextlib.suppress(ValueError):  # it is stuck in the kernel, as on a dead mount
            worker.process.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.process.kill()
        for number in list(self._workers):
            self._dismiss(number)
        self._table.close()


Pool = InlinePool | ProcessPool
