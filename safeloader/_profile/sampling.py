"""Adding up the time of each stage, from looks at the loading thread's stack."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .stages import PROFILER, Stage, StageNamer
from .ticks import ticking
from .time_limit import run_until

_SECONDS_OF_A_HOOK = 2e-7
_MOST_OVERHEAD = 0.1

StageSeconds = dict[Stage, float]


class StackSampler:
    """Adds up the seconds that the calling thread spends in each stage, inside `run_until`."""

    def __init__(self, namer: StageNamer, on_sample: Callable[[], None]) -> None:
        self.seconds: StageSeconds = defaultdict(float)
        self._namer = namer
        self._on_sample = on_sample
        self._unconfirmed: list[tuple[Stage, float]] = []

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the stack is sampled."""
        return ticking(self._sample)

    def keep(self) -> None:
        """Count what has been seen since the last call of this or of `discard`."""
        while self._unconfirmed:
            stage, seconds = self._unconfirmed.pop()
            self.seconds[stage] += seconds

    def discard(self) -> None:
        """Forget what has been seen since then, as it was of a load that failed or that only warmed up."""
        self._unconfirmed.clear()

    def _sample(self, frame: FrameType | None, seconds: float) -> None:
        """Credit a stack with all the time since the last one, as a long call into C delays the look."""
        stage = self._namer.stage_of(_frames_of_the_load(frame))
        if stage is not PROFILER:
            self._unconfirmed.append((stage, seconds))
        self._on_sample()


def _frames_of_the_load(frame: FrameType | None) -> list[FrameType]:
    """Return the frames that `run_until` has called, outermost first."""
    frames: list[FrameType] = []
    while frame is not None:
        if frame.f_code is run_until.__code__:
            return frames[::-1]
        frames.append(frame)
        frame = frame.f_back
    return []


class ReturnHook:
    """Lets the sampler look at each function before it returns, where that costs little.

    Python handles signals and offers the GIL at calls and in loops. So the time of an operator, as in `return a * b`,
    would be seen in the next function that is called. A profile hook is itself a call, and is made while the frame is
    still on the stack. It would inflate code that makes very many cheap calls, so they are first counted.
    """

    def __init__(self) -> None:
        self._events = 0
        self._is_cheap = False

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Find out from the block how much the hook costs."""
        began = time.perf_counter()
        with _hooked(self._count):
            yield
        self._is_cheap = self._events * _SECONDS_OF_A_HOOK < _MOST_OVERHEAD * (time.perf_counter() - began)

    def if_cheap(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the hook is set, unless it would distort the shares."""
        if self._is_cheap:
            return _hooked(_do_nothing)
        return contextlib.nullcontext()

    def _count(self, frame: FrameType, event: str, value: Any) -> None:
        self._events += 1


def _do_nothing(frame: FrameType, event: str, value: Any) -> None:
    pass


@contextlib.contextmanager
def _hooked(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    if sys.getprofile() is not None:  # Another profiler is running.
        yield
        return
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(None)
