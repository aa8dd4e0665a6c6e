"""The `kind` warnings of a loader's first samples. Fetchers look at those, and the main process draws the conclusion.

A loader that does not shuffle may begin with samples that are alike, as sorted data does. So where most of them draw
one warning, one sample of each later batch gets a look too, for a while, and stands for its batch.
"""

from __future__ import annotations

import math
from typing import Any

from .._checks.checker import FIRST_SAMPLES
from .._checks.kind_tally import KindTally
from .._checks.kind_warnings import Look, faults_to_name, look_at
from .._core.boundary import Boundary
from .._core.findings import Finding, amend, headline, with_detail
from .._diagnose.advice import conclude
from .._diagnose.diagnoser import Diagnoser
from .._schema.specs import Spec, has_kinds
from .._workers.batch import MISSING, LoadedBatch

_LATER_BATCHES = 256
_FEWEST_WITHOUT_KINDS = 16  # After so many samples that have no field of a kind, no more are expected.
_FEWEST_OF_A_BROKEN_EPOCH = 32
_IN_ORDER = "the loader does not shuffle, so the rest may be unlike these: safeloader.scan(loader) looks at all"


class KindWatch:
    """Looks at one fetcher's share of the first samples."""

    def __init__(self, spec: Spec, workers: int, shuffles: bool, boundary: Boundary) -> None:
        self.has_declared_kinds = has_kinds(spec)
        self.done = False
        self._spec = spec
        self._shuffles = shuffles
        self._boundary = boundary
        self._share = math.ceil(FIRST_SAMPLES / workers)
        self._later_batches = math.ceil(_LATER_BATCHES / workers)
        self._seen = 0
        self._has_seen_a_kind = False
        self._first = KindTally()
        self._looks: list[Look] = []
        self._weight = 1

    def look(self, batch: LoadedBatch) -> None:
        """Look at a batch before its collate, which may change the samples."""
        samples = self._chosen(batch)
        self._looks = []
        self.done = True  # It stays so if the look raises.
        with self._boundary.around("the kind check"):
            for entry, sample in samples.items():
                self._looks.append(look_at(sample, entry, self._spec, self._boundary))
                self._has_seen_a_kind |= bool(self._looks[-1])
                if len(self._looks) + self._seen >= _FEWEST_WITHOUT_KINDS and not self._expects_kinds:
                    return
            if self._seen < self._share:
                for look in self._looks:
                    self._first.add(look)
            self._seen += len(batch.samples)
            self.done = self._seen >= self._share and not self._goes_on

    @property
    def _expects_kinds(self) -> bool:
        return self.has_declared_kinds or self._has_seen_a_kind

    @property
    def _goes_on(self) -> bool:
        return not self._shuffles and self._later_batches > 0 and self._first.has_a_common_warning

    def _chosen(self, batch: LoadedBatch) -> dict[int, Any]:
        """Return the samples to look at, by their entry, and note how many each stands for."""
        faulty = {fault.entry for fault in batch.faults if fault.finding.level == "error"}
        entries = [entry for entry, sample in enumerate(batch.samples) if sample is not MISSING and entry not in faulty]
        if self._seen >= self._share and entries:
            self._later_batches -= 1
            self._weight = len(entries)
            entries = [entries[self._later_batches % len(entries)]]  # The data may repeat with the size of a batch.
        step = math.ceil(len(entries) / FIRST_SAMPLES)
        return {entry: batch.samples[entry] for entry in entries[:: max(step, 1)]}

    def take_tally(self, batch: LoadedBatch, diagnoser: Diagnoser, worker: int | None) -> KindTally | None:
        """Return what the latest look has found, with each sample's index and file. Nothing is loaded again."""
        looks = self._looks
        self._looks = []
        if not any(looks):
            return None
        faults = [fault for look in looks for fault in faults_to_name(look)]
        if faults:
            batch.faults += faults
            diagnoser.diagnose(batch, faults, len(batch.samples), replays=False)
            batch.faults.clear()
        for fault in faults:
            fault.amend(worker=worker)
            conclude(fault, scan_advice=None)
        tally = KindTally()
        for look in looks:
            tally.add(look, weight=self._weight)
        return tally


class FirstSamples:
    """What the main process has heard of a loader's first samples, over all its workers and epochs."""

    def __init__(self) -> None:
        self.are_over = False
        self.shuffles = False
        self._seen = 0
        self._later_batches = 0
        self._tally = KindTally()

    def add(self, samples: int, tally: KindTally | None, batch: int) -> list[Finding]:
        """Count a batch of so many `samples`. Return the findings if it is the last one that they wait for."""
        if tally is not None:
            self._tally.merge(tally, batch)
        if self._seen >= FIRST_SAMPLES:
            self._later_batches += 1
        self._seen += samples
        if self._seen < FIRST_SAMPLES:
            return []
        if not self.shuffles and self._later_batches < _LATER_BATCHES and self._tally.has_a_common_warning:
            return []
        return self._findings()

    def at_the_end(self) -> list[Finding]:
        """Return the findings that are still held when an epoch has run to its end."""
        if self.are_over or not self._seen:
            return []
        return self._findings(is_whole_epoch=True)

    def at_a_break(self) -> list[Finding]:
        """Return the findings when the loop has left an epoch, unless it has taken too few samples to judge by."""
        if self.are_over or self._seen < _FEWEST_OF_A_BROKEN_EPOCH:
            return []
        if self._seen >= FIRST_SAMPLES:
            return self._findings()
        if not self.shuffles or not self._tally.has_a_common_warning:
            return []  # It may have been a glance at one batch, before the real epoch.
        return self._findings()

    def _findings(self, is_whole_epoch: bool = False) -> list[Finding]:
        self.are_over = True
        of_the_pipeline, of_samples = self._tally.verdicts()
        self._tally = KindTally()
        if not self.shuffles and not is_whole_epoch:
            of_the_pipeline = [with_detail(finding, _IN_ORDER) for finding in of_the_pipeline]
        distinct: dict[str, Finding] = {}  # An epoch that was begun twice shows its first samples twice.
        for batch, finding in sorted(of_samples, key=lambda placed: placed[0]):
            distinct.setdefault(f"{finding.field} {headline(finding)}", amend(finding, batch=batch))
        return [*of_the_pipeline, *distinct.values()]
