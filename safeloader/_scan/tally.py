"""What has been learned from some samples. Tallies merge: those of tasks into a rank's, and those of ranks into one."""

from __future__ import annotations

import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._checks.nan_history import CollateNanCount
from .._checks.workers import WorkerSnapshot
from .._core.census import Census
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType
from .._core.findings import Finding
from .._diagnose.sources import Source
from .outliers import Outliers
from .places import Places

NOWHERE = -1  # the position of a finding that names no sample
STREAM = 1 << 40  # a stream's position is `reader * STREAM + place`

INTERRUPTED = "it was interrupted"
MACHINE_FAULT = "the machine or the installation is at fault"

_GOOD_KEPT = 256


@dataclass
class Tally:
    scanned: int = 0
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    census: Census = field(default_factory=Census)
    places: Places = field(default_factory=Places)
    declared: set[FieldPath] = field(default_factory=set)  # the fields whose shape the schema describes
    # By the default collate. The type has no shape.
    refused: dict[tuple[FieldPath, FieldType], Fault] = field(default_factory=dict)
    pictures: dict[int, bytes] = field(default_factory=dict)
    # Of a stream's unusual samples, since it cannot be read again.
    sources: dict[int, Source] = field(default_factory=dict)
    good: list[int] = field(default_factory=list)  # a few positions with no fault of their own
    unsure: list[tuple[Sequence[int], list[tuple[int, Finding]]]] = field(default_factory=list)  # by failed batch
    uneven: set[FieldPath] = field(default_factory=set)  # the fields that differ within a batch of `__getitems__`
    snapshots: list[tuple[int, WorkerSnapshot]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    collate_nans: CollateNanCount = field(default_factory=CollateNanCount)
    outliers: Outliers = field(default_factory=Outliers)
    fingerprints: array.array[int] = field(default_factory=lambda: array.array("Q"))
    retried: int = 0  # loads that have succeeded after a transient error
    first_retried: Finding | None = None
    stopped: str | None = None  # why the scan is not whole
    cut_short: str | None = None  # why one stream was not read to its end, while others went on
    needs_main: bool = False  # the dataset uses CUDA, which a forked worker cannot
    ended: bool = False  # this task's stream has no more

    def merge(self, other: Tally) -> None:
        self.scanned += other.scanned
        self.findings += other.findings
        self.collate_nans.merge(other.collate_nans)
        self.outliers.merge(other.outliers)
        self.fingerprints += other.fingerprints
        self.retried += other.retried
        self.first_retried = self.first_retried or other.first_retried
        self.census.merge(other.census)
        self.places.merge(other.places, self.census)
        self.declared |= other.declared
        self.refused |= other.refused
        self.pictures |= other.pictures
        self.sources |= other.sources
        self.good += other.good[: _GOOD_KEPT - len(self.good)]
        self.unsure += other.unsure
        self.snapshots += other.snapshots
        self.uneven |= other.uneven
        self.needs_main |= other.needs_main
        self.cut_short = self.cut_short or other.cut_short
        self.notes += [note for note in other.notes if note not in self.notes]
        self.stopped = self.stopped or other.stopped
