"""`scan`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._checks.table import CHECKS
from .._core.datasets import load_one, spread
from .._core.foreign import may_fail
from .._core.journal import publish
from .._core.randomness import random_state_kept
from .._core.text import brief, count, printable
from .._diagnose.child import why_no_fork
from .._report.causes import cause_of
from .._report.report import Report
from . import probes, ranks
from .compose import compose
from .conclusion import Conclusion
from .overlap import add_overlaps, without_a_fingerprint
from .pool import CannotStart, InlinePool, Pool, ProcessPool
from .progress import Progress
from .tally import INTERRUPTED, NOWHERE, Tally
from .target import Target, join_ranks, read_target
from .verdict import Verdict
from .work import Reading, Streaming

PILOT = 100
_MOST_WORKERS = 8


def scan(
    dataset_or_loader: Any,
    *,
    schema: Any = None,
    num_workers: int | None = None,
    limit: int | None = None,
    timeout: float | None = 60,
    source: Callable[[Any], Any] | None = None,
    ignore: str | Iterable[str] = (),
    progress: bool | None = None,
    replay: bool | None = None,
    validate: Callable[[Any], Any] | None = None,
    retries: int | None = None,
    against: Any = None,
) -> Report:
    """Load every sample of a dataset, a loader or a folder, and report all that are bad.

    Under `torch.distributed` every rank must call it. They share the work, and each gets the whole report.

    Args:
        schema: What one sample should look like. By default the loader's, if it has one.
        num_workers: By default the loader's, else one for each core, up to 8. With 0, a crash or hang ends the scan.
        limit: Scan only the first so many samples.
        timeout: The seconds that one sample may take.
        source: A function from index to file path, where the file is not found without it.
        ignore: The id of a check to switch off, or several.
        progress: False prints nothing, neither progress nor the summary at the end.
        replay: False never loads a sample again. By default the loader's, or `SAFELOADER_REPLAY`, or True.
        validate: Your own rule for a sample. Returning False or a reason, or raising, makes the sample bad.
        retries: How many more times a load is tried after a transient error. By default the loader's, or 0.
        against: Another dataset, loader or folder. The samples that are also in it are reported as `split-overlap`.
    """
    with ranks.joined() as peers:
        options = {"schema": schema, "source": source, "replay": replay, "validate": validate, "retries": retries}
        target = read_target(dataset_or_loader, options, ignore, peers)
        report = run_scan(target, peers, num_workers, limit, timeout, progress, against)
    if progress is not False and peers.rank == 0:
        print(printable(str(report), sys.stdout))
    return report


def run_scan(
    target: Target,
    peers: ranks.Ranks,
    workers: int | None,
    limit: int | None,
    timeout: float | None,
    progress: Any,
    against: Any = None,
) -> Report:
    for name, value, least in (("num_workers", workers, 0), ("limit", limit, 1)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least):
            raise ValueError(f"{name} must be an int of at least {least}, or None; got {brief(value)}")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds, or None for no limit; got {brief(timeout)}")
    began, other = time.monotonic(), None
    if against is not None:
        other = read_target(against, {"replay": False, "retries": target.job.options.retries}, CHECKS, peers)
        other.job.options = dataclasses.replace(other.job.options, spec=None, validate=None)
        target.job.fingerprints = other.job.fingerprints = True
    with random_state_kept():
        end = _Scan(target, peers, limit, progress).run(workers, timeout or math.inf)
        if other is not None and end.tally.stopped != INTERRUPTED:
            others = _Scan(other, peers, None, progress).run(workers, timeout or math.inf).tally
            _compare(target, end.tally, other, others)
    report = compose(target, end.tally, end.verdict, time.monotonic() - began)
    publish(report.findings)
    return report


def _compare(target: Target, tally: Tally, other: Target, others: Tally) -> None:
    add_overlaps(target, tally, other, others)
    if not tally.stopped and (reason := others.stopped or others.cut_short):
        tally.stopped = reason if reason == INTERRUPTED else f"the other split was cut short: {reason}"
    if blind := without_a_fingerprint(tally) + without_a_fingerprint(others):
        tally.notes.append(f"{count(blind, 'sample')} of the two splits could not be compared: blank, or not loaded.")


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, min(cores // max(1, int(neighbours) if neighbours.isdecimal() else 1), _MOST_WORKERS))


class _Scan:
    def __init__(self, target: Target, peers: ranks.Ranks, limit: int | None, progress: bool | None) -> None:
        self._target, self._job, self._peers, self._limit = target, target.job, peers, limit
        if peers.size > 1:
            join_ranks(target, peers)
        self._unit = self._job.batch_size if self._job.keeps_batches and target.batches is None else 1
        self._share = peers.share(min(len(target.keys), limit or len(target.keys)), self._unit)
        expected = min(filter(None, (target.total, limit)), default=None) if self._job.stream else len(self._share)
        self._progress = Progress(expected, progress, "scan" if peers.size == 1 else f"scan, rank {peers.rank}")
        self._tally = Tally()

    def run(self, workers: int | None, timeout: float) -> Conclusion:
        if workers is None:
            workers = self._job.loader_workers or (1 if self._job.stream else _cores())
        first = self._peers.rank * max(1, *self._peers.gather(workers))
        if workers:
            try:
                return self._run_in(ProcessPool(self._job, workers, first, self._target.context, timeout), first)
            except CannotStart as error:
                note = f"The dataset cannot reach a worker ({error}), so it was scanned in-process."
                self._tally = Tally(notes=[note])
        return self._run_in(InlinePool(self._job, first), first)

    def _run_in(self, pool: Pool, first: int) -> Conclusion:
        with contextlib.closing(pool):
            if isinstance(pool, InlinePool) and self._share and self._peers.rank == 0:
                self._probe(self._share[0])  # before the pass has changed the data in this process
            try:
                if self._job.stream:
                    self._read_stream(pool, first)
                else:
                    self._read_keys(pool)
            except KeyboardInterrupt:
                self._tally.stopped = INTERRUPTED
            end = Conclusion(self._target, self._tally, pool, self._peers, self._progress)
            end.draw()
        self._progress.close(len({position for position, _ in end.tally.findings} - {NOWHERE}))
        return end

    def _read_stream(self, pool: Pool, first: int) -> None:
        work = Streaming(self._target, self._tally, self._progress, first, self._limit or math.inf)
        pool.run(work)
        if len(work.ended) < pool.size:
            self._tally.stopped = self._tally.stopped or f"the limit is {self._limit:,} samples"

    def _read_keys(self, pool: Pool) -> None:
        share, tally = self._share, self._tally
        first, rest = self._pilot_and_rest()
        pilot = [position for run in first for position in run]
        work = Reading(self._target, tally, self._progress)
        work.add(first)
        pool.run(work)
        if tally.needs_main and isinstance(pool, ProcessPool) and not self._job.loader_workers:
            raise CannotStart("it uses CUDA")
        if not tally.stopped and self._all_fail_alike(pilot):
            if isinstance(pool, ProcessPool) and self._loads_here(pilot[0]):
                raise CannotStart(f"there, each sample {tally.findings[0][1].problem}")
            if len(share) > len(pilot):
                tally.stopped = f"the first {len(pilot)} samples, spread over the dataset, all fail alike"
        work.add(rest)
        pool.run(work)
        if self._limit is not None and self._limit < len(self._target.keys):
            tally.stopped = tally.stopped or f"the limit is {self._limit:,} samples"
        if isinstance(pool, ProcessPool) and tally.good and self._peers.rank == 0 and tally.stopped != INTERRUPTED:
            self._probe(tally.good[0])

    def _pilot_and_rest(self) -> tuple[list[Sequence[int]], list[Sequence[int]]]:
        share = self._share
        if self._target.batches is None:
            unit = self._unit
            chosen = spread(math.ceil(len(share) / unit), max(2, math.ceil(PILOT / unit)))
            starts = [share[place * unit] for place in chosen]
            pilot = [position for start in starts for position in range(start, min(start + unit, share.stop))]
            return [pilot], [range(start + unit, stop) for start, stop in zip(starts, [*starts[1:], share.stop])]
        clipped = (range(max(batch.start, share.start), min(batch.stop, share.stop)) for batch in self._target.batches)
        batches = [batch for batch in clipped if batch]
        taken = set(spread(len(batches), max(2, PILOT // self._job.batch_size)))
        return [batches[n] for n in sorted(taken)], [batch for n, batch in enumerate(batches) if n not in taken]

    def _probe(self, position: int) -> None:
        dataset, key = self._job.dataset, self._target.keys[position]
        if "in-place" in self._job.options.ignore or not probes.may_change_in_place(dataset, key):
            return
        if reason := why_no_fork() if self._job.options.replay is not False else "replay is off":
            self._tally.notes.append(f"Changes in place were not looked for: {reason}.")
        elif finding := probes.in_place(dataset, key):
            self._tally.findings.append((NOWHERE, finding))

    def _all_fail_alike(self, pilot: list[int]) -> bool:
        odd = [(position, fault.finding) for position, fault in Verdict(self._target, self._tally).odd.items()]
        odd += [pair for _, findings in self._tally.unsure for pair in findings]
        failing = collections.defaultdict(set)
        for position, finding in (*self._tally.findings, *odd):
            if finding.level == "error":
                failing[cause_of(finding)[:3]].add(position)
        return bool(pilot) and any(positions >= set(pilot) for positions in failing.values())

    def _loads_here(self, position: int) -> bool:
        """Some things, such as a CUDA context or a database connection, do not survive a fork."""
        if self._job.loader_workers or {finding.check for _, finding in self._tally.findings} != {"load"}:
            return False
        with may_fail():
            load_one(self._job.dataset, self._target.keys[position], self._job.bulk)
            return True
        return False
