"""Interrupting a load that outlasts the profile.

Loads run in the caller's thread, since a dataset may hold a connection that works in no other, and since a thread
that was left behind would go on drawing random numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_TRIES = 0.5  # The user's code may catch every exception.


class _OutOfTime(BaseException):
    """Raised in the user's code. Like `KeyboardInterrupt`, it passes an `except Exception`."""


def run_until(deadline: float, work: Callable[[], object]) -> bool:
    """Call `work`, and interrupt it at `deadline`, a time of `perf_counter`. Return True if it has ended by itself."""
    is_over = threading.Event()

    def watch(interrupt: Callable[[], None]) -> None:
        wait = deadline - time.perf_counter()
        while not is_over.wait(wait):
            interrupt()
            wait = _SECONDS_BETWEEN_TRIES

    with _interrupter(is_over) as interrupt:
        watcher = threading.Thread(target=watch, args=(interrupt,), name="safeloader time limit", daemon=True)
        try:
            try:
                watcher.start()
                work()
            finally:
                is_over.set()
                watcher.join()
        except _OutOfTime:
            is_over.set()  # The exception may have arrived in the `finally`.
            return False
    return True


@contextlib.contextmanager
def _interrupter(is_over: threading.Event) -> Iterator[Callable[[], None]]:
    """Give a function with which another thread raises `_OutOfTime` in this one.

    Only a signal ends a sleep or a blocked read, and only the main thread handles signals. Elsewhere the exception is
    raised once the present call into C has returned.
    """
    thread = threading.get_ident()

    def set_exception() -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_OutOfTime))

    def on_signal(number: int, frame: object) -> None:
        if not is_over.is_set():
            raise _OutOfTime

    is_main_thread = threading.current_thread() is threading.main_thread()
    if sys.platform == "win32":
        if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield set_exception
            return
        with _own_ctrl_c(on_signal) as send:
            yield send
        return

    # SIGURG is ignored by default, so one that comes late does no harm.
    if not is_main_thread or signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        yield set_exception
        return
    signal.signal(signal.SIGURG, on_signal)
    try:
        yield lambda: signal.pthread_kill(thread, signal.SIGURG)
    finally:
        signal.signal(signal.SIGURG, signal.SIG_DFL)


@contextlib.contextmanager
def _own_ctrl_c(on_signal: Callable[[int, object], None]) -> Iterator[Callable[[], None]]:
    """Give a function that sends SIGINT to `on_signal`. On Windows no other signal ends a sleep.

    The user's Ctrl-C still raises `KeyboardInterrupt`.
    """
    is_ours = False

    def send() -> None:
        nonlocal is_ours
        is_ours = True
        signal.raise_signal(signal.SIGINT)

    def handle(number: int, frame: object) -> None:
        nonlocal is_ours
        if not is_ours:
            raise KeyboardInterrupt
        is_ours = False
        on_signal(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield send
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
