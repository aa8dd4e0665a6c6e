"""Sharing a profile's time among its measurements, and putting their results together."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict

from .._core.datasets import length
from .._core.frames import is_users
from .._core.text import count, error_text
from .._core.user_code import may_fail
from .._inspect.given import Given
from .._inspect.untouched import untouched
from .keys import Keys
from .progress import Progress
from .rates import Rate, Trial, advice_on_workers, pooled, worker_counts
from .result import Profile, duration
from .sampling import ReturnHook, StackSampler, StageSeconds
from .singles import Singles
from .stages import StageNamer
from .time_limit import run_until
from .trials import Batches, Trials

# Each is a share of the time that is left when the measurement begins. The rates get the rest.
_FOR_SINGLES = 0.15
_FOR_SLOWEST = 0.15  # at most
_FOR_STAGES = 0.35
_LEAST_GAIN_OF_A_CACHE = 3
_LEAST_SECONDS_OF_A_CACHED_LOAD = 0.001
_GRACE = 0.25  # Seconds past the deadline in which a load may end by itself.


def measure(given: Given, deadline: float, progress: Progress) -> Profile:
    """Return the profile of a loader. `deadline` is a time of `perf_counter`."""
    return _Measurement(given, deadline, progress).run()


class _Measurement:
    def __init__(self, given: Given, deadline: float, progress: Progress) -> None:
        self._given = given
        self._deadline = deadline
        self._progress = progress
        self._notes = list(given.notes)
        if is_users(type(given.loader).__iter__.__code__.co_filename):
            self._notes.append(f"what {type(given.loader).__name__}.__iter__ does itself was not measured")
        self._keys = None
        if not given.is_stream:
            self._keys = Keys(given)
            self._notes += self._keys.notes
        namer = StageNamer(given)
        self._of_singles = StackSampler(namer, progress.update)
        self._of_batches = StackSampler(namer, progress.update)
        self._singles = Singles(given, self._keys, self._of_singles)
        self._trials = Trials(given, self._keys)
        self._batches_sampled = 0
        self._rates: dict[int, Rate] = {}
        self._failed_counts: set[int] = set()  # of workers

    def run(self) -> Profile:
        with self._kept_from_workers():
            self._measure_stages()
        if self._given.loader.num_workers or not self._is_empty():  # A stream may give samples only in a worker.
            self._measure_rates()
        if self._is_empty():
            self._notes.append("the loader gives no batches")
        return self._result()

    def _kept_from_workers(self) -> contextlib.AbstractContextManager[object]:
        """Return a context for loads in this process. Workers must not inherit a file or a pool that one opens."""
        return untouched(self._given.dataset, self._given.collate)

    def _measure_stages(self) -> None:
        self._time_singles(self._after(_FOR_SINGLES))
        if self._batch_seconds() > self._seconds_left():
            self._time_singles(self._deadline - self._singles.usual_seconds)
        elif self._seconds_left() > 0:
            self._confirm_slowest(self._after(_FOR_SLOWEST))
            self._sample_batches(self._after(_FOR_STAGES))

    def _seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    def _after(self, share: float) -> float:
        return time.perf_counter() + share * self._seconds_left()

    def _is_empty(self) -> bool:
        has_seen_anything = self._singles.count or self._singles.failures or self._rates
        return not has_seen_anything and self._seconds_left() > 0

    def _samples_per_batch(self) -> float:
        if self._keys is not None:
            return self._keys.samples_per_batch
        size = self._given.batch_size or 1
        stream_length = self._singles.stream_length
        if not stream_length or self._given.loader.drop_last:
            return size
        return stream_length / math.ceil(stream_length / size)

    def _batch_seconds(self) -> float:
        """Return about how long one process takes for a batch."""
        if not self._given.is_batched:
            return self._singles.usual_seconds
        return self._singles.usual_seconds * self._samples_per_batch()

    def _time_singles(self, until: float) -> None:
        if time.perf_counter() > until and self._singles.count:
            return
        self._progress.begin("single samples")
        with self._of_singles.running():
            has_ended = run_until(self._deadline + _GRACE, lambda: self._singles.run(until))
        if not has_ended:
            self._notes.append(self._singles.note_interruption())

    def _confirm_slowest(self, until: float) -> None:
        if not run_until(self._deadline + _GRACE, lambda: self._singles.confirm_slowest(until)):
            self._notes.append(self._singles.note_interruption())

    def _sample_batches(self, until: float) -> None:
        self._progress.begin("stages")
        batches = Batches(self._trials.loader(workers=0))
        with self._of_batches.running():
            has_ended = run_until(self._deadline + _GRACE, lambda: self._take_batches(batches, until))
        if not has_ended:
            self._of_batches.keep()
            self._notes.append("a batch was still loading when the time ran out, and was interrupted")
        if batches.error is not None and not self._singles.failures:
            self._notes.append(f"a batch failed: {error_text(batches.error)}")

    def _take_batches(self, batches: Batches, until: float) -> None:
        """Sample the loading of batches. The first two count only if there is no time for another."""
        last_start = until - self._batch_seconds()

        def has_time() -> bool:
            return batches.has_more and time.perf_counter() < last_start

        hook = ReturnHook()
        has_loaded = batches.take()
        if has_time():
            self._of_batches.discard()
            with hook.counting():
                has_loaded = batches.take()
        if not has_time():
            self._count_batch(has_loaded)
            return
        self._of_batches.discard()
        with hook.if_cheap():
            self._count_batch(batches.take())
            while has_time():
                self._count_batch(batches.take())

    def _count_batch(self, has_loaded: bool) -> None:
        if has_loaded:
            self._of_batches.keep()
            self._batches_sampled += 1
        else:
            self._of_batches.discard()

    def _measure_rates(self) -> None:
        own = self._given.loader.num_workers
        counts = worker_counts(own)
        if not own and self._trials.start_method != "fork":
            counts = [0]
            self._notes.append("no workers were tried, as spawning one runs the script again: set num_workers first")
        if len(counts) > 1:
            counts.append(own)  # A second trial shows if the machine has become faster or slower meanwhile.
        for number, workers in enumerate(counts):
            if workers not in self._failed_counts and self._seconds_left() > 2 * self._batch_seconds():
                self._run_trial(workers, self._seconds_left() / (len(counts) - number))
        unmeasured = set(counts) - set(self._rates) - self._failed_counts
        if unmeasured:
            listed = ", ".join(map(str, sorted(unmeasured)))
            self._notes.append(f"there was no time for the rate with num_workers={listed}: allow more seconds")

    def _run_trial(self, workers: int, seconds: float) -> None:
        self._progress.begin(count(workers, "worker"))
        trial = Trial(self._trials, workers, self._progress.update)
        with contextlib.nullcontext() if workers else self._kept_from_workers():
            trial.run(seconds, self._deadline, _GRACE)
        rate = trial.rate(self._samples_per_batch())
        if rate is not None:
            self._rates[workers] = pooled(self._rates.get(workers), rate)
            return
        if trial.error is not None and self._batches_sampled:
            self._notes.append(f"with {count(workers, 'worker')} it failed: {error_text(trial.error)}")
        elif trial.was_interrupted and workers not in self._rates:
            self._notes.append(
                f"with {count(workers, 'worker')} it was still waiting for a batch when the time ran out"
            )
        self._failed_counts.add(workers)

    def _note_a_cache(self, sample_seconds: float) -> None:
        first = self._singles.first_load_seconds
        if first > max(_LEAST_GAIN_OF_A_CACHE * sample_seconds, _LEAST_SECONDS_OF_A_CACHED_LOAD):
            self._notes.append(
                f"the first load of a sample took {duration(first)}, and these figures are of later, faster ones. "
                "If the dataset has a cache, workers lose it after each epoch unless they are persistent"
            )

    def _advice(self) -> list[str]:
        loader = self._given.loader
        if self._given.is_stream:
            if any(self._rates):
                self._notes.append("each worker reads the whole stream unless it is sharded, so no number is advised")
            return []
        epoch_samples = None
        if not loader.persistent_workers:
            with may_fail():  # The user's sampler may have no length.
                epoch_samples = round((length(loader) or 0) * self._samples_per_batch()) or None
        return advice_on_workers(self._rates, loader.num_workers, epoch_samples)

    def _result(self) -> Profile:
        stage_seconds = self._of_batches.seconds
        sample_seconds = self._singles.mean_seconds
        if 0 in self._rates:
            sample_seconds = 1 / self._rates[0].steady
        if sample_seconds is not None:
            self._note_a_cache(sample_seconds)
        if not stage_seconds and self._of_singles.seconds:
            stage_seconds = self._of_singles.seconds
            self._notes.append("no whole batch was loaded, so the shares leave out the collate and the checks")
        failures = list(dict.fromkeys(self._singles.failures))
        self._notes += failures[:1]
        if len(failures) > 1:
            self._notes.append(f"{count(len(failures) - 1, 'other sample')} failed too: safeloader.scan lists them all")
        if failures and not self._singles.count and self._given.loader.worker_init_fn:
            self._notes.append("stages are measured in this process, where the loader's worker_init_fn has not run")

        advice = self._advice()
        rates = sorted(self._rates.items())
        stages, places = _shares_and_places(stage_seconds)
        return Profile(
            stages=stages,
            places=places,
            sample_seconds=sample_seconds,
            slowest=self._singles.slowest(),
            workers=self._given.loader.num_workers,
            rates={workers: rate.steady for workers, rate in rates},
            startup={workers: rate.startup for workers, rate in rates},
            advice=tuple(advice),
            notes=tuple(dict.fromkeys(self._notes)),
            is_stream=self._given.is_stream,
        )


def _shares_and_places(stage_seconds: StageSeconds) -> tuple[dict[str, float], dict[str, str]]:
    """Return the share of each name, largest first, and the place where it has spent the most time."""
    total = sum(stage_seconds.values())
    shares: dict[str, float] = defaultdict(float)
    places = {}
    for stage, seconds in sorted(stage_seconds.items(), key=lambda item: item[1]):
        shares[stage.name] += seconds / total
        places[stage.name] = stage.place
    return dict(sorted(shares.items(), key=lambda item: -item[1])), places
