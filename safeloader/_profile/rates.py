"""The rate of loading with a few numbers of workers, and the advice that follows from it."""

from __future__ import annotations

import itertools
import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._core.text import count
from . import compat
from .time_limit import run_until
from .trials import Batches, Trials

_MOST_WORKERS_UNASKED = 8
_PARTS = 4  # A trial is cut into so many, whose rates show its noise.
_QUEUED_ROUNDS = 2  # torch's default `prefetch_factor`
_LEAST_GAIN = 1.15
_PATIENCE = 0.5  # Seconds that a worker has to finish its batch, once the profile's time is up.


class Rate(NamedTuple):
    """What one trial has measured. Rates are in samples per second, after the start-up."""

    steady: float
    of_parts: tuple[float, ...]
    startup: float  # seconds until the first batch


def pooled(earlier: Rate | None, later: Rate) -> Rate:
    """Return what two trials of one number of workers show together."""
    if earlier is None:
        return later
    steady = (earlier.steady + later.steady) / 2
    return Rate(steady, earlier.of_parts + later.of_parts, min(earlier.startup, later.startup))


def worker_counts(own: int) -> list[int]:
    """Return the numbers of workers to try, with the loader's own first."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    more = min(max(2 * own, 2), max(cores, 2))
    fewer = max(own // 2, 1)
    return list(dict.fromkeys([own, 0, more, min(cores, _MOST_WORKERS_UNASKED), fewer]))


class Trial:
    """Takes batches as fast as a loader with so many workers gives them."""

    def __init__(self, trials: Trials, workers: int, on_batch: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self.was_interrupted = False
        self._trials = trials
        self._workers = workers
        self._on_batch = on_batch
        self._round = max(workers, 1)  # Workers deliver at about the same time, so only whole rounds are counted.
        self._began = 0.0
        self._arrivals: list[float] = []

    def run(self, seconds: float, deadline: float, grace: float) -> None:
        """Take batches for so many seconds after the start-up, or until `deadline`. A load has `grace` to end then."""
        self._began = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a number of workers that the user has not chosen.
                timeout = max(deadline + grace - self._began, 0) + 0.1
                batches = Batches(self._trials.loader(self._workers, timeout))
                if self._workers:
                    batches.start()  # Workers are forked before the thread of the time limit exists.
        except Exception as error:
            self.error = error
            return
        try:
            self.was_interrupted = not run_until(deadline + grace, lambda: self._take(batches, seconds, deadline))
        finally:
            compat.stop_workers(batches.iterator, max(deadline + grace - time.perf_counter(), _PATIENCE))
        self.error = batches.error

    def _take(self, batches: Batches, seconds: float, deadline: float) -> None:
        until = deadline
        lost = 0.0  # on batches that failed
        now = time.perf_counter()
        while batches.has_more and (now < until or len(self._arrivals) < 2 * self._round):
            before = now
            has_arrived = batches.take()
            now = time.perf_counter()
            if has_arrived:
                self._arrivals.append(now - lost)
                if len(self._arrivals) == self._round:  # Each worker has started.
                    until = min(now + seconds, deadline)
            elif not self._workers:  # Other workers go on loading meanwhile.
                lost += now - before
            self._on_batch()

    def rate(self, samples_per_batch: float) -> Rate | None:
        """Return what has been measured, or None if too few batches came."""
        ends = self._arrivals[self._round - 1 :: self._round]  # of each round
        if len(ends) < 2:
            return None
        # While one worker is slow to start, the others fill their queues, and those batches come at once.
        left_out = max(len(ends) // 5, _QUEUED_ROUNDS)
        ends = ends[min(left_out, len(ends) - 2) :]
        samples_per_round = samples_per_batch * self._round

        def between(first: int, last: int) -> float:
            return samples_per_round * (last - first) / (ends[last] - ends[first])

        rounds = len(ends) - 1
        cuts = sorted({rounds * part // _PARTS for part in range(_PARTS + 1)})
        of_parts = tuple(itertools.starmap(between, itertools.pairwise(cuts)))
        return Rate(between(0, rounds), of_parts, self._arrivals[0] - self._began)


def advice_on_workers(rates: Mapping[int, Rate], own: int, epoch_samples: int | None) -> list[str]:
    """Return advice to use another number of workers, if that was faster beyond the noise of both trials.

    `epoch_samples` is the length of an epoch, if each one starts its workers anew. No workers are never advised: a
    profile has no training step, and so cannot measure what is lost when loading no longer overlaps with it.
    """
    if own not in rates:
        return []
    faster = [workers for workers in rates if workers and _is_faster(rates[workers], rates[own], epoch_samples)]
    if not faster:
        return []
    best = max(rates[workers].steady for workers in faster)
    workers = min(workers for workers in faster if rates[workers].steady * _LEAST_GAIN >= best)
    gain = rates[workers].steady / rates[own].steady
    return [f"num_workers={workers} loaded {gain:.1f} times as fast as {count(own, 'worker')}"]


def _is_faster(other: Rate, own: Rate, epoch_samples: int | None) -> bool:
    if min(len(other.of_parts), len(own.of_parts)) < _PARTS:
        return False
    if min(other.of_parts) < _LEAST_GAIN * max(own.of_parts):
        return False
    if epoch_samples is None:
        return True
    return other.startup + epoch_samples / other.steady < own.startup + epoch_samples / own.steady
