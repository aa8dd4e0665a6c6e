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
    if sys.platform != "win32" and is_main_thread and signal.getsignal(signal.SIGALRM) is not None:
        return _by_signal(on_tick)
    return _by_thread(on_tick)


def _next_interval(jitter: random.Random) -> float:
    return _INTERVAL * jitter.uniform(0.5, 1.5)  # A fixed one could keep step with the loads.


@contextlib.contextmanager
def _by_signal(on_tick: OnTick) -> Iterator[None]:
    """Tick by SIGALRM. An alarm that the program has set is held back until the block ends."""
    jitter = random.Random(0)
    began = last = time.perf_counter()
    is_over = False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if is_over:
            return
        on_tick(frame, time.perf_counter() - last)
        last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _next_interval(jitter))

    own_delay, own_interval = signal.setitimer(signal.ITIMER_REAL, 0)
    own_handler = signal.signal(signal.SIGALRM, on_signal)
    try:
        signal.siginterrupt(signal.SIGALRM, False)  # A read in a C library goes on, and does not fail with EINTR.
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL)
        yield
    finally:
        is_over = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        time.sleep(_INTERVAL)  # By default the signal ends the process, so one that is on its way must arrive first.
        signal.signal(signal.SIGALRM, own_handler)
        if own_delay:
            delay = max(own_delay - (time.perf_counter() - began), _INTERVAL)
            signal.setitimer(signal.ITIMER_REAL, delay, own_interval)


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
