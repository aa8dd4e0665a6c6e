"""After the pass: merge the ranks' tallies, judge what is odd, and have the workers look at that again."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

from .._checks.workers import Comparison
from .._core.boundary import Boundary
from .._core.faults import Fault
from .._core.findings import Finding
from .._diagnose import files
from .._diagnose.advice import conclude
from .._diagnose.culprit import Diagnoser
from . import probes
from .pool import CannotStart, Pool
from .progress import Progress
from .ranks import Ranks
from .tally import INTERRUPTED, NOWHERE, Tally
from .target import Target
from .verdict import Verdict
from .work import SecondLook


class Conclusion:
    def __init__(self, target: Target, tally: Tally, pool: Pool, peers: Ranks, progress: Progress) -> None:
        self._target, self._job, self._pool, self._peers, self._progress = target, target.job, pool, peers, progress
        comparison = Comparison()
        found = [finding for worker, snapshot in tally.snapshots for finding in comparison.add(worker, snapshot)]
        tally.findings += [(NOWHERE, finding) for finding in (*found, *comparison.at_end())]
        self.tally, *others = peers.gather(tally)
        for other in others:
            self.tally.merge(other)
        is_meant = self.tally.collate_nans.is_meant
        self.tally.findings = [(place, finding) for place, finding in self.tally.findings if not is_meant(finding)]
        self.verdict = Verdict(target, self.tally)
        good = sorted(set(self.tally.good) - set(self.verdict.odd))
        self._good = [] if self._job.stream else [target.keys[position] for position in good]

    def draw(self) -> None:
        tally, odd = self.tally, self.verdict.odd
        if self._job.collate is not None:
            odd = self._refused_by_the_collate(odd)
        for batch, findings in tally.unsure:
            explained = not odd.keys().isdisjoint(batch)  # the usual samples of such a batch are innocent
            tally.findings += [(p, f) for p, f in findings if not explained or (p in self.verdict.odd and p not in odd)]
        share = sorted(odd)[self._peers.rank :: self._peers.size]
        found = self._explained({position: odd[position] for position in share})
        may_probe = self._peers.rank == 0 and self._job.options.replay is not False
        is_whole = not (self._job.stream or tally.stopped)
        if may_probe and is_whole and (finding := probes.windows_off_the_end(self._job.dataset, self.verdict.variable)):
            found.append((NOWHERE, finding))
        tally.findings += [pair for part in self._peers.gather(found) for pair in part]

    def _look_again(self, method: str, faults: dict[int, Fault], good: list[Any]) -> SecondLook:
        work = SecondLook(self._target, self._progress, method, faults, good)
        if not self._job.stream and self.tally.stopped != INTERRUPTED:
            with contextlib.suppress(KeyboardInterrupt, CannotStart):
                self._pool.run(work)
        return work

    def _refused_by_the_collate(self, odd: dict[int, Fault]) -> dict[int, Fault]:
        """Of the samples that are odd in one way, the smallest, a middling one and the largest speak for the rest."""
        kinds = collections.defaultdict(list)
        for position, fault in sorted(odd.items(), key=lambda item: (_size(item[1]), item[0])):
            kinds[_way_of_being_odd(fault)].append(position)
        chosen = {kind: {each[0], each[len(each) // 2], each[-1]} for kind, each in kinds.items()}
        examples = {position: odd[position] for positions in chosen.values() for position in positions}
        tried = self._look_again("try_collating", examples if self._peers.rank == 0 else {}, self._good)
        refusals, refused = dict(self._peers.gather(tried.findings)[0]), {}
        for position, fault in odd.items():
            usual = self.tally.census.fields[fault.path].usual()
            keys = fault.got.keys if fault.got is not None else None
            lacks = keys is not None and usual is not None and not (usual.keys or frozenset()) <= keys
            if lacks and "mismatch" not in self._job.options.ignore:  # the collate may pass it on to the model
                advice = "if the model needs these keys, add them, or name them in a schema to make this an error"
                refused[position] = dataclasses.replace(fault)
                refused[position].amend(level="warning", help=(advice,), blame="nothing")
        for kind, positions in kinds.items():
            everywhere = chosen[kind] <= refusals.keys()
            for position in positions if everywhere else refusals.keys() & positions:
                like = refusals.get(position) or refusals[positions[0]]
                fault = refused[position] = odd[position]
                fault.amend(check=like.check, level=like.level, cause=like.cause, details=like.details, at=like.at)
        return refused

    def _explained(self, faults: dict[int, Fault]) -> list[tuple[int, Finding]]:
        diagnoser = Diagnoser(self._job.dataset, boundary := Boundary())
        for position, fault in faults.items():
            diagnoser.note(fault, None if self._job.stream else self._target.keys[position], None, self._job.batch_size)
            if position in self.tally.sources:
                files.name_files(fault, [], self.tally.sources[position], "sample")
        work = self._look_again("explain", faults, self._good[:: len(self._good) // 8 or 1])
        for position, fault in work.left.items():
            conclude(fault, scan_advice=None)
            work.findings.append((position, fault.finding))
        return work.findings + [(NOWHERE, finding) for finding in boundary.take()]


def _size(fault: Fault) -> int:
    return sum(size for size in (fault.got and fault.got.shape) or () if type(size) is int)


def _way_of_being_odd(fault: Fault) -> tuple[Any, ...]:
    got, wanted = fault.got, fault.wanted_shape or ()
    assert got is not None
    sizes = [
        (size > want) - (size < want) for size, want in zip(got.shape or (), wanted) if type(size) is type(want) is int
    ]
    return fault.path, got._replace(shape=None), len(got.shape or ()), *sizes
