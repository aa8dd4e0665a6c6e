"""The iterator's part in naming dead and stalled workers."""

from __future__ import annotations

import multiprocessing.connection
import os
import threading
import time
from typing import Any

from torch.utils.data import IterableDataset

from .._errors import sample_error
from .._findings import Finding, amend
from . import compat, signals
from .collate import Checked
from .delivery import Delivery
from .iterators import Delivering
from .link import Link
from .parcel import Parcel
from .slots import DIAGNOSING, IDLE
from .transport import Receiver
from .watch import Watch

STALL_SECONDS = 60.0
_POLL_SECONDS = 0.25
_LONGEST_DIAGNOSIS = 60.0


class _Died(BaseException):
    """Takes the main thread out of torch's queues, whose locks it may hold, before the death is looked into."""


class Supervising(Delivering):
    _workers: list[Any]
    _workers_status: list[bool]
    _workers_done_event: Any
    _task_info: dict[int, Any]
    _rcvd_idx: int
    _timeout: float
    _shutdown: bool
    _receiver: Receiver

    def _adopt(self, loader: Any, checked: Checked, link: Link) -> None:
        super()._adopt(loader, checked, link)
        assert link.board is not None
        link.board.workers_started()
        stream = isinstance(loader.dataset, IterableDataset)
        self._watch = Watch(link.board, loader.dataset, stream, loader.num_workers, loader.worker_init_fn)
        self._ignore = checked.settings.options.ignore
        self._pid = os.getpid()
        self._inside: int | None = None
        self._waiting_since: float | None = None
        self._warned = self._stalled = False
        self._progress: dict[int, tuple[Any, float]] = {}
        self.death: Finding | None = None
        if "worker-died" not in self._ignore:
            signals.watch(self)

    def worker_signalled(self, pid: int) -> bool:
        worker = next((number for number, process in enumerate(self._workers) if process.pid == pid), None)
        if worker is None or self._shutdown:
            return worker is not None
        if self._inside == threading.get_ident():
            raise _Died
        if self._inside is not None:
            return True  # the thread that is waiting for this iterator will find it
        raise self._died(worker)

    def _next_parcel(self) -> Parcel | None:
        if self.death is not None:
            raise sample_error(self.death)
        return self._guarded(super()._next_parcel)  # type: ignore[no-any-return]

    def _reset(self, *arguments: Any, **options: Any) -> None:
        reset = super()._reset
        self._guarded(lambda: reset(*arguments, **options))

    def _guarded(self, wait: Any) -> Any:
        try:
            self._inside = threading.get_ident()
            try:
                return wait()
            finally:
                self._inside = None
        except _Died:
            pass
        raise self._died(self._find_dead(1.0) or 0)

    def _try_get_data(self, timeout: float = 5.0) -> tuple[bool, Any]:
        began = time.monotonic()
        while True:
            try:
                received, data = super()._try_get_data(min(timeout, _POLL_SECONDS))  # type: ignore[misc]
            except Exception:
                # A death may first show as a broken connection, a moment before the process is gone.
                if "worker-died" in self._ignore or self._find_dead(1.0) is None:
                    raise
                raise _Died from None
            if received:
                self._waiting_since, self._stalled = None, False
                return received, data
            if self._waited(began, timeout):
                return False, None

    def _find_dead(self, patience: float) -> int | None:
        deadline = time.monotonic() + patience
        while True:
            for number, process in enumerate(self._workers):
                code = process.exitcode
                # A stream's worker that has reached its end exits cleanly, and while idle.
                retired = code == 0 and self._watch.stream and not self._workers_status[number]
                if code is not None and not (retired and self._watch.board.slot(number).activity().stage == IDLE):
                    return number
            if (left := deadline - time.monotonic()) <= 0:
                return None
            multiprocessing.connection.wait([p.sentinel for p in self._workers if p.exitcode is None], min(left, 0.05))

    def _died(self, worker: int) -> Exception:
        signals.unwatch(self)
        process = self._workers[worker]
        process.join(1.0)
        self._stop_workers()
        try:
            finding = self._watch.death(worker, process.exitcode or 0, self._known_good())
        except Exception:
            finding = Finding("worker-died", f"worker {worker} died", worker=worker, action="raised")
        self.death = (self._delivery or Delivery(self._checked)).epoch.record([finding])[0]
        self._shutdown_workers()
        self._end(finished=False)
        return sample_error(self.death)

    def _known_good(self) -> list[Any]:
        return self._checked.ledger.yielded.indices[-1] or []

    def _stop_workers(self) -> None:
        # A worker that dies at the wrong moment leaves the shared event locked for ever.
        self._workers_done_event = threading.Event()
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
        activities = [self._watch.board.slot(number).activity() for number in range(len(self._workers))]
        for number, activity in enumerate(activities):
            if self._progress.get(number, (None,))[0] != activity:
                self._progress[number] = activity, now if number in self._progress else self._waiting_since
        waited = now - self._waiting_since
        if "worker-stalled" in self._ignore or self._delivery is None:
            return now - began >= timeout
        busy = [number for number, activity in enumerate(activities) if activity.stage != IDLE]
        awaited = self._task_info.get(self._rcvd_idx, (0,))[0]
        worker = awaited if awaited in busy or not busy else busy[0]
        since = now - self._progress[worker][1]
        if activities[worker].stage == DIAGNOSING and since < _LONGEST_DIAGNOSIS:
            return False  # the user's own error is on its way
        timed_out = 0 < self._timeout <= waited
        if timed_out or (waited >= STALL_SECONDS and not self._warned):
            self._warned, self._stalled = True, True
            limit = self._timeout if timed_out else STALL_SECONDS
            moving = since < limit / 2
            finding = self._watch.stall(worker, self._workers[worker].pid, limit, moving, self._known_good())
            if timed_out:
                self._waiting_since = None
                finding = amend(finding, action="raised", details=(f"DataLoader timed out after {limit} seconds",))
            else:
                finding = amend(finding, level="warning", action="delivered", details=("still waiting",))
            self._delivery.epoch.report([finding])
        return not self._timeout and now - began >= timeout

    def _shutdown_workers(self) -> None:
        if self._pid != os.getpid() or signals is None:
            return
        if not self._shutdown and (self._stalled or compat.cannot_tell_workers(self)):
            self._stop_workers()  # torch would wait five seconds for each one
        try:
            super()._shutdown_workers()  # type: ignore[misc]
        finally:
            signals.unwatch(self)
            self._watch.board.close()
            self._receiver.close()
