"""The iterator's part in naming dead and stalled workers."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import signal
import threading
import time
from typing import Any

from torch.utils.data import IterableDataset

from .._errors import sample_error
from .._findings import Finding, amend
from . import compat, slots
from .collate import Checked
from .delivery import Delivery
from .iterators import Delivering
from .link import EPOCH_OVER, Link
from .parcel import Parcel
from .transport import Receiver
from .watch import Watch

STALL_SECONDS = 60.0
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.02  # between looks for a dead worker while batches keep coming
_LONGEST_DIAGNOSIS = 60.0


class _Died(Exception):
    """Leaves torch's wait for a batch."""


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
        assert link.board is not None
        stream = isinstance(loader.dataset, IterableDataset)
        options, context = checked.settings.options, loader.multiprocessing_context
        replays = options.replays(raising=True) and (context is None or context.get_start_method() == "fork")
        self._watch = Watch(link.board, loader.dataset, stream, loader.num_workers, loader.worker_init_fn, replays)
        self._slots = [link.board.slot(number) for number in range(loader.num_workers)]
        self._ignore = options.ignore
        self._pid = os.getpid()
        self._lock = threading.RLock()  # torch's iterator is not made for threads
        self._checked_at = 0.0
        self._waiting_since: float | None = None
        self._warned = self._stalled = False
        self._progress: dict[int, tuple[Any, float]] = {}
        self.death: Finding | None = None
        super()._adopt(loader, checked, link)

    def _begin(self) -> None:
        super()._begin()
        self._set_turns(slots.NOT_YET if self._link.in_order else slots.NOW)

    def _end(self, finished: bool) -> None:
        if finished and self._link.persistent and self._delivery is not None:
            self._receiver.close()
            for process in self._workers if EPOCH_OVER is not None else ():
                if process.exitcode is None:
                    os.kill(process.pid, signal.SIGURG)
        super()._end(finished)

    def _set_turns(self, turn: int) -> None:
        for slot in self._slots:
            slot.words[slots.TURN] = turn

    @property
    def has_lost_workers(self) -> bool:
        """True after a death has been raised, or Ctrl-C has ended the workers."""
        return self.death is not None or any(map(self._was_interrupted, range(len(self._slots))))

    def _next_parcel(self) -> Parcel | None:
        with self._lock:
            if self.death is not None:
                raise sample_error(self.death)
            now = time.monotonic()
            due = now - self._checked_at > _CHECK_SECONDS and not self._shutdown and "worker-died" not in self._ignore
            if due:
                self._checked_at = now
            if not due or self._find_dead(0.0) is None:
                with contextlib.suppress(_Died):
                    return super()._next_parcel()
            raise self._died()

    def _reset(self, *arguments: Any, **options: Any) -> None:
        self._set_turns(slots.NEVER)
        with contextlib.suppress(_Died):
            return super()._reset(*arguments, **options)
        raise self._died()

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

    def _was_interrupted(self, worker: int) -> bool:
        """torch's worker answers Ctrl-C by exiting with status 0."""
        stage = self._slots[worker].activity().stage
        clean = self._workers[worker].exitcode == 0 and stage in (slots.IDLE, slots.INTERRUPTED)
        return clean and (self._workers_status[worker] or stage == slots.INTERRUPTED or self._link.persistent)

    def _find_dead(self, patience: float) -> int | None:
        deadline = time.monotonic() + patience
        while True:
            for number, process in enumerate(self._workers):
                # A worker also exits cleanly at the end of its stream, and at Ctrl-C.
                code = process.exitcode
                if code or (code == 0 and self._slots[number].activity().stage not in (slots.IDLE, slots.INTERRUPTED)):
                    return number
            if (left := deadline - time.monotonic()) <= 0:
                return None
            multiprocessing.connection.wait([p.sentinel for p in self._workers if p.exitcode is None], min(left, 0.05))

    def _died(self) -> Exception:
        worker = self._find_dead(1.0) or 0
        process = self._workers[worker]
        self._stop_workers()
        try:
            finding = self._watch.death(worker, process.exitcode or 0, self._known_good())
        except Exception:
            finding = Finding("worker-died", f"worker {worker} died", worker=worker, action="raised")
        finding = amend(finding, details=(*finding.details, _as_torch_says(process.pid, process.exitcode or 0)))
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
        activities = [slot.activity() for slot in self._slots]
        for number, activity in enumerate(activities):
            if self._progress.get(number, (None,))[0] != activity:
                self._progress[number] = activity, now if number in self._progress else self._waiting_since
        waited = now - self._waiting_since
        awaited = self._task_info.get(self._rcvd_idx, (0,))[0]
        if self._delivery is not None and activities[awaited].stage == slots.WAITING:
            self._slots[awaited].words[slots.TURN] = slots.NOW
        busy = [number for number, activity in enumerate(activities) if activity.stage != slots.IDLE]
        worker = awaited if awaited in busy or not busy else busy[0]
        since = now - self._progress[worker][1]
        if activities[worker].stage in (slots.DIAGNOSING, slots.WAITING) and since < _LONGEST_DIAGNOSIS:
            return False  # the user's own error is on its way
        if "worker-stalled" in self._ignore or self._delivery is None:
            return now - began >= timeout
        timed_out = 0 < self._timeout <= waited
        if timed_out or (waited >= STALL_SECONDS and not self._warned):
            self._warned, self._stalled = True, True
            limit = self._timeout if timed_out else STALL_SECONDS
            finding = self._watch.stall(worker, self._workers[worker].pid, limit, moving=since < limit / 2)
            if timed_out:
                self._waiting_since = None
                finding = amend(finding, action="raised", details=(f"DataLoader timed out after {limit} seconds",))
            else:
                finding = amend(finding, level="warning", action="delivered", details=("still waiting",))
            self._delivery.epoch.report([finding])
        return not self._timeout and now - began >= timeout

    def _shutdown_workers(self) -> None:
        if getattr(slots, "NEVER", None) is None or self._pid != os.getpid():  # at exit, a module may be emptied
            return
        self._set_turns(slots.NEVER)
        if not self._shutdown and (self._stalled or compat.cannot_tell_workers(self)):
            self._stop_workers()  # torch would wait five seconds for each one
        try:
            super()._shutdown_workers()  # type: ignore[misc]
        finally:
            self._receiver.close()


def _as_torch_says(pid: int, exit_code: int) -> str:
    """Retry code and log alerts look for these words."""
    if exit_code < 0:
        return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-exit_code)}."
    if exit_code:
        return f"DataLoader worker (pid {pid}) exited unexpectedly with exit code {exit_code}."
    return f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
