"""Getting the calling thread's present frame about once a millisecond, by a timer's signal or from another thread."""

from __future__ import annotations

import contextlib
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from .signal_timer import SignalTimer

_INTERVAL = 0.001
# A thread gets the GIL only so long after it has asked. At Python's 5 ms, it would mostly see the calls that release
# the GIL by themselves, and would credit them with the Python code that ran before.
_SWITCH_INTERVAL = 0.00002

OnTick = Callable[[FrameType | None, float], None]


def ticking(on_tick: OnTick) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `on_tick` is called with this thread's frame, and the seconds since the last call.

    A signal is handled wherever the thread is. Another thread favours the places where the GIL is released, the more
    so on a busy machine, and so serves only where there can be no signal.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if sys.platform != "win32" and is_main_thread and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        with contextlib.suppress(OSError):
            return _by_signal(on_tick, SignalTimer(signal.SIGPROF))
    return _by_thread(on_tick)


def _next_interval(jitter: random.Random) -> float:
    return _INTERVAL * jitter.uniform(0.5, 1.5)  # A fixed one could keep step with the loads.


@contextlib.contextmanager
def _by_signal(on_tick: OnTick, timer: SignalTimer) -> Iterator[None]:
    jitter = random.Random(0)
    last = time.perf_counter()
    is_over = False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if is_over:
            return
        on_tick(frame, time.perf_counter() - last)
        last = time.perf_counter()
        timer.send_after(_next_interval(jitter))

    signal.signal(signal.SIGPROF, on_signal)
    try:
        signal.siginterrupt(signal.SIGPROF, False)  # A read in a C library goes on, and does not fail with EINTR.
        timer.send_after(_INTERVAL)
        yield
    finally:
        is_over = True
        timer.close()
        time.sleep(_INTERVAL)  # By default the signal ends the process, so one that is on its way must arrive first.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)


@contextlib.contextmanager
def _by_thread(on_tick: OnTick) -> Iterator[None]:
    watched = threading.get_ident()
    is_over = threading.Event()

    def tick_until_over() -> None:
        jitter = random.Random(0)
        while not is_over.is_set():
            last = time.perf_counter()
            time.sleep(_next_interval(jitter))
            on_tick(sys._current_frames().get(watched), time.perf_counter() - last)

    switch_interval = sys.getswitchinterval()
    thread = threading.Thread(target=tick_until_over, name="safeloader sampler", daemon=True)
    thread.start()
    try:
        sys.setswitchinterval(_SWITCH_INTERVAL)
        yield
    finally:
        is_over.set()
        sys.setswitchinterval(switch_interval + 1e-7)  # Python rounds it down to microseconds.
        thread.join()
