"""One pass over one dataset: read every sample, merge what the ranks have found, and review the odd samples."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Sequence

from .._checks.workers import Comparison
from .._core.datasets import load_one, spread
from .._core.user_code import may_fail
from .._diagnose.child import why_no_fork
from . import probes
from .inputs import ScanInput, pool_keys_of_ranks
from .oddities import Oddities
from .pool import CannotStart, InProcessPool, Pool, WorkerPool
from .progress import Progress
from .ranks import Ranks
from .results import INTERRUPTED, NOWHERE, ScanResults
from .review import OddSampleReview
from .tasks import KeyTasks, StreamTasks

_PILOT_SAMPLES = 100
_MOST_WORKERS = 8

_Runs = list[Sequence[int]]  # of positions


class ScanPass:
    """This rank's share of a pass. Every rank must run one, and each gets the results of all.

    A pass begins with a pilot: some samples spread over the dataset. If they all fail alike, the fault is in the code,
    and reading the rest would take hours and tell nothing more.
    """

    def __init__(self, scan_input: ScanInput, ranks: Ranks, limit: int | None, progress: bool | None) -> None:
        self._input = scan_input
        self._settings = scan_input.settings
        self._ranks = ranks
        self._limit = limit
        self._results = ScanResults()
        if ranks.size > 1:
            pool_keys_of_ranks(scan_input, ranks)

        self._unit = 1  # So many neighbouring positions are read together.
        if self._settings.keeps_batches and scan_input.batches is None:
            self._unit = self._settings.batch_size
        total = len(scan_input.keys)
        if limit is not None:
            total = min(total, limit)
        self._share = ranks.share(total, self._unit)
        self._progress = Progress(self._expected_samples(), progress, ranks)

    def _expected_samples(self) -> int | None:
        if not self._settings.stream:
            return len(self._share)
        return min(filter(None, (self._input.total, self._limit)), default=None)

    def run(self, workers: int | None, timeout: float) -> tuple[ScanResults, Oddities]:
        """Scan in worker processes, or else in this one. `timeout` is the seconds that one sample may take."""
        if workers is None:
            workers = self._default_workers()
        first_worker = self._ranks.rank * max(1, *self._ranks.gather(workers))  # Workers are numbered over all ranks.
        if workers:
            try:
                pool = WorkerPool(self._settings, workers, first_worker, self._input.context, timeout)
                return self._run_in(pool, first_worker)
            except CannotStart as error:
                note = f"The dataset cannot reach a worker ({error}), so it was scanned in-process."
                self._results = ScanResults(notes=[note])
        return self._run_in(InProcessPool(self._settings, first_worker), first_worker)

    def _default_workers(self) -> int:
        if self._settings.loader_workers:
            return self._settings.loader_workers
        if self._settings.stream:
            return 1  # A stream that does not share itself out would be read once by each.
        return max(1, min(_cores_of_this_rank(), _MOST_WORKERS))

    def _run_in(self, pool: Pool, first_worker: int) -> tuple[ScanResults, Oddities]:
        with contextlib.closing(pool):
            if isinstance(pool, InProcessPool) and self._share:
                self._look_for_changes_in_place(self._share[0])  # The pass itself will change the data in this process.
            try:
                if self._settings.stream:
                    self._read_stream(pool, first_worker)
                else:
                    self._read_keys(pool)
            except KeyboardInterrupt:
                self._results.stopped = INTERRUPTED
            self._compare_workers()
            results = self._tally_of_all_ranks()
            oddities = Oddities(self._input, results)
            OddSampleReview(self._input, results, oddities, pool, self._ranks, self._progress).run()
        bad_positions = {position for position, _ in results.findings} - {NOWHERE}
        self._progress.close(len(bad_positions))
        return results, oddities

    def _read_stream(self, pool: Pool, first_worker: int) -> None:
        tasks = StreamTasks(self._input, self._results, self._progress, first_worker, self._limit or math.inf)
        pool.run(tasks)
        if len(tasks.ended) < pool.size:
            self._stop_at_the_limit()

    def _read_keys(self, pool: Pool) -> None:
        results = self._results
        tasks = KeyTasks(self._input, results, self._progress)
        pilot, rest = self._pilot_and_rest()
        tasks.add(pilot)
        pool.run(tasks)
        self._judge_pilot(pool, [position for run in pilot for position in run])

        tasks.add(rest)
        pool.run(tasks)
        if self._limit is not None and self._limit < len(self._input.keys):
            self._stop_at_the_limit()
        if isinstance(pool, WorkerPool) and results.good and results.stopped != INTERRUPTED:
            self._look_for_changes_in_place(results.good[0])

    def _stop_at_the_limit(self) -> None:
        if not self._results.stopped:
            self._results.stopped = f"the limit is {self._limit:,} samples"

    def _pilot_and_rest(self) -> tuple[_Runs, _Runs]:
        """Cut this rank's share into the pilot and the rest. Samples that the loader batches stay together."""
        if self._input.batches is not None:
            return self._pilot_and_rest_of_batches(self._input.batches)
        share = self._share
        unit = self._unit
        chosen = spread(math.ceil(len(share) / unit), max(2, math.ceil(_PILOT_SAMPLES / unit)))
        starts = [share[number * unit] for number in chosen]
        pilot: list[int] = []
        rest: _Runs = []
        for start, next_start in zip(starts, [*starts[1:], share.stop]):
            pilot += range(start, min(start + unit, share.stop))
            rest.append(range(start + unit, next_start))
        return [pilot], rest

    def _pilot_and_rest_of_batches(self, all_batches: list[range]) -> tuple[_Runs, _Runs]:
        share = self._share
        clipped = (range(max(batch.start, share.start), min(batch.stop, share.stop)) for batch in all_batches)
        batches = [batch for batch in clipped if batch]
        chosen = set(spread(len(batches), max(2, _PILOT_SAMPLES // self._settings.batch_size)))
        pilot: _Runs = [batch for number, batch in enumerate(batches) if number in chosen]
        rest: _Runs = [batch for number, batch in enumerate(batches) if number not in chosen]
        return pilot, rest

    def _judge_pilot(self, pool: Pool, pilot: list[int]) -> None:
        """Stop the pass if the pilot's samples all fail alike. Raises `CannotStart` if that is the workers' doing."""
        results = self._results
        # If the user's loader has workers, a failure in a worker is one that training will meet too.
        may_do_without_workers = isinstance(pool, WorkerPool) and not self._settings.loader_workers
        if results.needs_main and may_do_without_workers:
            raise CannotStart("it uses CUDA")
        if results.stopped or not self._all_fail_alike(pilot):
            return
        if may_do_without_workers and self._fails_only_in_workers(pilot[0]):
            _, first_finding = results.findings[0]
            raise CannotStart(f"there, each sample {first_finding.problem}")
        if len(self._share) > len(pilot):
            results.stopped = f"the first {len(pilot)} samples, spread over the dataset, all fail alike"

    def _all_fail_alike(self, pilot: list[int]) -> bool:
        if not pilot:
            return False
        findings = list(self._results.findings)
        findings += [(position, fault.finding) for position, fault in Oddities(self._input, self._results).odd.items()]
        for _, findings_of_a_batch in self._results.failed_batches:
            findings += findings_of_a_batch
        failing = collections.defaultdict(set)
        for position, finding in findings:
            if finding.level == "error":
                failing[finding.check, finding.field, finding.cause].add(position)
        return any(positions.issuperset(pilot) for positions in failing.values())

    def _fails_only_in_workers(self, position: int) -> bool:
        """Return True if a sample loads here. A CUDA context or a database connection does not survive a fork."""
        if {finding.check for _, finding in self._results.findings} != {"load"}:
            return False
        with may_fail():  # Whether the user's dataset raises is the answer.
            load_one(self._settings.dataset, self._input.keys[position], self._settings.bulk)
            return True
        return False

    def _look_for_changes_in_place(self, position: int) -> None:
        """Run the `in-place` check on one sample. The first rank does so for all."""
        if self._ranks.rank != 0 or "in-place" in self._settings.options.ignore:
            return
        key = self._input.keys[position]
        if not probes.may_change_in_place(self._settings.dataset, key):
            return
        obstacle = "replay is off" if self._settings.options.replay is False else why_no_fork()
        if obstacle:
            self._results.notes.append(f"Changes in place were not looked for: {obstacle}.")
            return
        finding = probes.in_place(self._settings.dataset, key)
        if finding is not None:
            self._results.findings.append((NOWHERE, finding))

    def _compare_workers(self) -> None:
        """Run the checks between this rank's workers, on the snapshots that they have sent."""
        comparison = Comparison()
        findings = []
        for worker, snapshot in self._results.snapshots:
            findings += comparison.add(worker, snapshot)
        findings += comparison.at_end()
        self._results.findings += [(NOWHERE, finding) for finding in findings]

    def _tally_of_all_ranks(self) -> ScanResults:
        results, *others = self._ranks.gather(self._results)
        for other in others:
            results.merge(other)
        # Only the count over all batches shows which NaN the collate makes on purpose.
        is_meant = results.collate_nans.is_meant
        results.findings = [(position, finding) for position, finding in results.findings if not is_meant(finding)]
        return results


def _cores_of_this_rank() -> int:
    """Return the cores that this process may use, shared out among the ranks that torchrun has started here."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if not local_ranks.isdecimal():
        return cores
    return cores // max(1, int(local_ranks))
