"""`loader.stats`: how an epoch's time is split between waiting for batches and working on them."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any

from .mixins import add_mixin


@dataclasses.dataclass(frozen=True, repr=False)
class LoaderStats:
    """The batches that an epoch has given so far, and the seconds that the loop has spent on either side of them.

    Attributes:
        batches: How many batches the loop has been given.
        waiting: The seconds in `iter` and `next`, which include the start of the workers.
        working: The seconds from getting a batch to asking for the next.
    """

    batches: int = 0
    waiting: float = 0.0
    working: float = 0.0

    def __repr__(self) -> str:
        batches = "1 batch" if self.batches == 1 else f"{self.batches:,} batches"
        seconds = self.waiting + self.working
        if not seconds:
            return batches
        share = self.waiting / seconds
        return f"{batches}: {_duration(self.waiting)} waiting ({share:.0%}), {_duration(self.working)} working"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.1f} ms"
    return f"{seconds:,.1f} s"


@dataclasses.dataclass(slots=True)
class _EpochClock:
    """The running totals of one epoch."""

    began: float
    is_asked: bool = False  # for its first batch
    batches: int = 0
    waiting: float = 0.0
    working: float = 0.0
    working_since: float | None = None  # None before the first batch and after the end

    def note_start(self) -> None:
        """Count all the time so far as waiting, since it has gone into setting the epoch up."""
        self.waiting = perf_counter() - self.began


class Timing:
    """Knows which of a loader's epochs was begun, or asked for a batch, last. Several may be open at once."""

    def __init__(self) -> None:
        self.clock = _EpochClock(0.0)

    def stats(self) -> LoaderStats:
        """Return that epoch's figures as they are now."""
        clock = self.clock
        return LoaderStats(clock.batches, clock.waiting, clock.working)


class TimedIterator:
    """A mixin in front of a loader's iterator, in every mode, that reads the time before and after each batch."""

    _timing: Timing
    _epoch_clock: _EpochClock

    def __next__(self) -> Any:
        clock = self._timing.clock = self._epoch_clock
        working_since = clock.working_since
        asked = perf_counter()
        if working_since is None:
            clock.is_asked = True
        else:
            clock.working += asked - working_since
        try:
            batch = super().__next__()  # type: ignore[misc]
        except BaseException as error:
            del self  # Otherwise a notebook, which keeps its last error, would keep the workers alive.
            clock.working_since = now = perf_counter()
            clock.waiting += now - asked
            if isinstance(error, StopIteration):
                clock.working_since = None
            raise
        clock.working_since = now = perf_counter()
        clock.waiting += now - asked
        clock.batches += 1
        return batch

    def _reset(self, loader: Any, first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        """Extend the method with which torch starts an epoch on workers. It is all that we see of a trainer's copy."""
        if not first_iter:
            self._epoch_clock = self._timing.clock = _EpochClock(perf_counter())
        super()._reset(loader, first_iter, *arguments, **options)  # type: ignore[misc]
        if not self._epoch_clock.is_asked:  # Otherwise the workers were restarted, which `__next__` is timing.
            self._epoch_clock.note_start()


def time_epoch(iterator: Any, timing: Timing, began: float) -> None:
    """Have an iterator of torch's kind time the epoch that the loop has asked for at `began`."""
    if not isinstance(iterator, TimedIterator):
        add_mixin(iterator, TimedIterator)
    iterator._timing = timing
    iterator._epoch_clock = timing.clock = _EpochClock(began)
    timing.clock.note_start()
