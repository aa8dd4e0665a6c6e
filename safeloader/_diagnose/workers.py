"""`worker-died` and `worker-stalled`: what a worker was doing, in words."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import signal
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from .._core.datasets import innermost
from .._core.exceptions import SHARED_MEMORY
from .._core.faults import Fault
from .._core.findings import Finding, names_a_sample
from .._core.text import brief
from .._workers.compat import pose_as_worker
from .._workers.status import COLLATING, IDLE, LOADING, LOADING_BULK, STARTING, StatusTable
from . import postmortem
from .advice import SCAN_DATASET, conclude
from .culprit import identify
from .exits import BUS_ERROR, KILLED, was_killed
from .files import is_label, name_files, reads_in_c
from .sources import Source, existing

_MEMORY = (
    "SIGKILL usually comes from the out-of-memory killer or a job's memory limit (see dmesg): "
    "lower num_workers, prefetch_factor or batch_size, or ask for more memory"
)
_FROM_OUTSIDE = "the worker was ended from outside, so the sample may well be fine"
_STUCK = "look at this line for an endless loop, a lock taken before the fork, or a read that never returns"


def ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        number = signal.Signals(-exit_code)
    except ValueError:
        return f"was killed by signal {-exit_code}"
    return f"was killed by {number.name} ({signal.strsignal(number)})"


def _signal_advice(exit_code: int) -> list[str]:
    if exit_code == KILLED:
        return [_MEMORY]
    if exit_code == BUS_ERROR:
        free = ""
        with contextlib.suppress(OSError):
            free = f" ({shutil.disk_usage('/dev/shm').free >> 20:,} MiB are free now)"
        return [f"SIGBUS often means that {SHARED_MEMORY}{free}", "it also comes from a memory-mapped file that shrank"]
    return []


@dataclasses.dataclass
class WorkerWatch:
    table: StatusTable
    dataset: Any
    workers: int
    init: Callable[[int], None] | None
    replays: bool

    @property
    def stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def death(self, worker: int, exit_code: int, known_good: Sequence[Any], in_a_scan: bool = False) -> Finding:
        at = self.table.status(worker).last_line()
        fault = Fault(Finding("worker-died", worker=worker, action="raised", at=at))
        fault.advise(*_signal_advice(exit_code))
        killed = was_killed(exit_code, left_a_stack=at is not None)
        # A sample can exit with 0, or use up the memory. Only a scan risks running out of memory a second time.
        is_worth_a_replay = not killed or exit_code == 0 or (in_a_scan and exit_code == KILLED)
        replays = self.replays and is_worth_a_replay
        self._describe(fault, worker, f"worker {worker} {ending(exit_code)}", known_good if replays else None)
        if killed and fault.finding.blame in (None, "nothing") and names_a_sample(fault.finding):
            fault.amend(blame="nothing")
            fault.advise(_FROM_OUTSIDE)
        conclude(fault, None if in_a_scan else SCAN_DATASET)
        return fault.finding

    def stall(self, worker: int, pid: int, waited: float, moving: bool) -> Finding:
        """If the worker is `moving` from sample to sample, the batch is just slow. A stall is never replayed."""
        status = self.table.status(worker)
        at = status.last_line(ask=pid) if status.activity().stage != STARTING else None
        fault = Fault(Finding("worker-stalled", worker=worker, at=at))
        event = f"worker {worker} had not answered for {waited:.3g} s"
        if moving:
            fault.amend(problem=f"{event}; it is still moving from sample to sample, so no one sample is at fault")
            fault.advise("loading is slow: allow a longer timeout, or use smaller batches or faster storage")
        else:
            fault.advise(_STUCK)
            self._describe(fault, worker, event, None)
            conclude(fault)
        return fault.finding

    def _describe(self, fault: Fault, worker: int, event: str, known_good: Sequence[Any] | None) -> None:
        status = self.table.status(worker)
        (stage, entry, *_), keys = status.activity(), status.keys()
        if stage == LOADING_BULK and keys and len(keys) == 1:
            stage = LOADING
        if stage == LOADING and (self.stream or (keys and entry < len(keys))):
            fault.amend(problem=f"was loading when {event}", position=entry if self.stream else None)
            if keys:
                self._find_file(fault, worker, keys, entry, known_good)
            return
        batch = f"samples {brief(keys)}" if keys else "a batch"
        doing = {
            STARTING: "while it was starting (importing, or in worker_init_fn)",
            IDLE: "while it was idle, so no sample is at fault",
            LOADING: f"while it was loading {batch}",
            LOADING_BULK: f"while __getitems__ was loading {batch}",
            COLLATING: f"while it was collating {batch}",
        }
        fault.amend(problem=f"{event} {doing.get(stage, f'while it was examining a fault in {batch}')}")
        if stage in (STARTING, IDLE):
            fault.amend(at=None)
        if stage == LOADING_BULK:
            fault.advise("safeloader.scan(loader) loads these one at a time, and names the one at fault")

    def _find_file(
        self, fault: Fault, worker: int, keys: list[Any], entry: int, known_good: Sequence[Any] | None
    ) -> None:
        key, status = keys[entry], self.table.status(worker)
        identify(fault, self.dataset, key)
        if known_good is not None:
            goods = [*keys[:entry][-1:], *known_good[:1], *keys[: max(entry - 1, 0)]]
            goods = [other for other in goods if other != key]
            if postmortem.examine(fault, self.dataset, key, goods, lambda: self._pose(worker)):
                return
        if fault.finding.file is None:
            opened = [Source(path) for path in status.opened() if existing(path)]
            # The first samples of a worker also open the files that all samples share.
            is_warm = entry or status.activity().serial > 1
            if is_warm and not any(map(is_label, opened)) and not reads_in_c(innermost(self.dataset, key)[0]):
                name_files(fault, opened, None, "opened")
            else:
                fault.amend(files=tuple(source.path for source in opened[:3]))

    def _pose(self, worker: int) -> None:
        pose_as_worker(self.dataset, worker, self.workers, seed=worker)
        if self.init is not None:
            self.init(worker)
