"""The checks that are raised where something happens: a worker is lost, a batch cannot be sent, a scan proves a fault.

The code that meets the event gathers the facts, and a function here words them.
"""

from __future__ import annotations

import contextlib
import shutil
import signal
from typing import Any

from .._core.faults import Fault
from .._core.findings import Finding
from .._core.outside_causes import SHARED_MEMORY

_OUT_OF_MEMORY = (
    "SIGKILL usually comes from the out-of-memory killer or a job's memory limit (see dmesg): "
    "lower num_workers, prefetch_factor or batch_size, or ask for more memory"
)
# Windows has no signals. A process that crashes there exits with the code of its exception.
_WINDOWS_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "abort, or stack buffer overrun",
}
_STUCK = "look at this line for an endless loop, a lock taken before the fork, or a read that never returns"
_SLOW = "loading is slow: allow a longer timeout, or use smaller batches or faster storage"


def worker_died(worker: int, exit_code: int, at: str | None = None) -> Fault:
    """Return the fault of a worker that has ended at the line `at`. Its diagnosis adds what the worker was doing."""
    problem = f"worker {worker} {ending(exit_code)}"
    advice = _advice_on_signal(exit_code)
    return Fault(Finding("worker-died", problem, worker=worker, action="raised", at=at, help=advice))


def ending(exit_code: int) -> str:
    """Return how a process ended, in words that follow its name. A negative exit code stands for a signal."""
    if exit_code in _WINDOWS_CRASHES:
        return f"crashed with status 0x{exit_code:X} ({_WINDOWS_CRASHES[exit_code]})"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        number = signal.Signals(-exit_code)
    except ValueError:
        return f"was killed by signal {-exit_code}"
    return f"was killed by {number.name} ({signal.strsignal(number)})"


def _advice_on_signal(exit_code: int) -> tuple[str, ...]:
    """Return the help lines for the signals that point to the machine. Windows has neither of them."""
    if -exit_code == getattr(signal, "SIGKILL", None):
        return (_OUT_OF_MEMORY,)
    if -exit_code != getattr(signal, "SIGBUS", None):
        return ()
    free = ""
    with contextlib.suppress(OSError):
        free = f" ({shutil.disk_usage('/dev/shm').free >> 20:,} MiB are free now)"
    return f"SIGBUS often means that {SHARED_MEMORY}{free}", "it also comes from a memory-mapped file that shrank"


def worker_stalled(worker: int, waited: float, is_moving: bool, at: str | None = None) -> Fault:
    """Return the fault of a worker that has sent nothing for `waited` seconds.

    If it `is_moving` from sample to sample, the batch is just slow. Otherwise its diagnosis adds what it is stuck in.
    """
    problem = f"worker {worker} had not answered for {waited:.3g} s"
    advice = _STUCK
    if is_moving:
        problem += "; it is still moving from sample to sample, so no one sample is at fault"
        advice = _SLOW
    return Fault(Finding("worker-stalled", problem, worker=worker, at=at, help=(advice,)))


def transfer_failed(problem: str, error: BaseException, *advice: str) -> Finding:
    """Return the finding for something that `error` has kept from passing between a worker and the main process."""
    return Finding("transfer", problem, cause=type(error).__name__, help=advice)


def changed_in_place(store_name: str) -> Finding:
    """Return the finding for a dataset whose loads change the data that it stores under this name."""
    problem = f"loading a sample changes the stored data ({store_name}) in place, so each visit returns other values"
    advice = "copy before you transform (x = x.clone() or x.copy()), or write x = x - mean for x -= mean"
    return Finding("in-place", problem, "warning", help=(advice,))


def in_both_splits(key: Any, twin: str, proof: str, checksum: str | None) -> Finding:
    """Return the finding for a scanned sample that the other split has too. `twin` says where it is in that split."""
    problem = f"is also in the other split, {twin}: {proof}"
    advice = "safeloader.exclude(dataset, report) leaves these out of the scanned side"
    return Finding("split-overlap", problem, "warning", key, help=(advice,), blame="sample", checksum=checksum)


def copy_in_one_split(key: Any, original: str, proof: str, differing: list[str], checksum: str | None) -> Finding:
    """Return the finding for a copy of the sample `original`. With `differing` labels, either may be the wrong one."""
    problem = f"is a copy of {original}: {proof}"
    if not differing:
        advice = "safeloader.exclude(dataset, report) leaves out the copies, and keeps the sample that they copy"
        return Finding("duplicate", problem, "warning", key, help=(advice,), blame="sample", checksum=checksum)
    problem += f"; the two differ in {', '.join(differing)}"
    advice = "unless a random transform makes them differ, see which label is right; exclude keeps both"
    return Finding("duplicate", problem, "warning", key, help=(advice,), blame="nothing")
