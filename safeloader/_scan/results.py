"""What a scan has learned from some of its samples.

A scan knows a sample by its position, which is its place in the list of keys that are scanned.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._checks.kind_tally import KindTally
from .._checks.nan_history import CollateNanCount
from .._checks.nan_places import SharedNan
from .._checks.workers import WorkerSnapshot
from .._core.census import Census
from .._core.evidence import Source
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType
from .._core.findings import Finding
from .fingerprints import Fingerprints
from .outliers import Outliers
from .positions import PositionsByType

NOWHERE = -1  # The position of a finding that names no sample.
STREAM = 1 << 40  # A stream has no keys. Its samples have the position `worker * STREAM + place in the stream`.

# Two of the reasons why a scan has stopped. The command line has an exit status for them.
INTERRUPTED = "it was interrupted"
MACHINE_FAULT = "the machine or the installation is at fault"

_MOST_GOOD_POSITIONS = 256


@dataclass
class ScanResults:
    """The results for some samples. Those of tasks are merged into a rank's, and those of the ranks into one."""

    scanned: int = 0
    findings: list[tuple[int, Finding]] = field(default_factory=list)  # each with its sample's position
    notes: list[str] = field(default_factory=list)
    good: list[int] = field(default_factory=list)  # The positions of a few samples with no fault of their own.
    retried: int = 0  # The loads that have succeeded only after a transient error.
    first_retried: Finding | None = None

    # What it takes to tell, at the end, which samples are odd.
    census: Census = field(default_factory=Census)
    positions_by_type: PositionsByType = field(default_factory=PositionsByType)
    # The fields whose shape the schema describes.
    declared: set[FieldPath] = field(default_factory=set)
    # The fields that differ within one batch of `__getitems__`.
    uneven: set[FieldPath] = field(default_factory=set)
    # The types, without their shapes, that the default collate refuses in each field.
    refused: dict[tuple[FieldPath, FieldType], Fault] = field(default_factory=dict)
    # For each batch that the collate raised on: its positions, and the findings that the batch alone suggests.
    failed_batches: list[tuple[Sequence[int], list[tuple[int, Finding]]]] = field(default_factory=list)

    # What is kept of unusual samples, by position. Only a stream's have sources, since it cannot be read again.
    pictures: dict[int, bytes] = field(default_factory=dict)
    sources: dict[int, Source] = field(default_factory=dict)

    # For the checks between workers, NaN that the collate makes or all samples have, the outliers, and copies.
    snapshots: list[tuple[int, WorkerSnapshot]] = field(default_factory=list)
    collate_nans: CollateNanCount = field(default_factory=CollateNanCount)
    shared_nans: dict[FieldPath, SharedNan] = field(default_factory=dict)  # It knows samples by their positions.
    kind_tally: KindTally = field(default_factory=KindTally)
    outliers: Outliers = field(default_factory=Outliers)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)

    stopped: str | None = None  # Why the scan has ended early.
    cut_short: str | None = None  # Why one worker's stream was not read to its end, while the others went on.
    needs_main: bool = False  # The dataset uses CUDA, which a forked worker cannot.
    ended: bool = False  # The stream that this task has read has no more. It is not merged.

    def merge(self, other: ScanResults) -> None:
        """Add other results to these. Where there is room for only one value, the earlier one stays."""
        self.scanned += other.scanned
        self.findings += other.findings
        self.notes += [note for note in other.notes if note not in self.notes]
        self.good += other.good[: _MOST_GOOD_POSITIONS - len(self.good)]
        self.retried += other.retried
        if self.first_retried is None:
            self.first_retried = other.first_retried

        self.census.merge(other.census)
        self.positions_by_type.merge(other.positions_by_type, self.census)
        self.declared |= other.declared
        self.uneven |= other.uneven
        self.refused |= other.refused
        self.failed_batches += other.failed_batches

        self.pictures |= other.pictures
        self.sources |= other.sources

        self.snapshots += other.snapshots
        self.collate_nans.merge(other.collate_nans)
        for path, shared in other.shared_nans.items():
            self.shared_nans.setdefault(path, SharedNan()).merge(shared)
        self.kind_tally.merge(other.kind_tally)
        self.outliers.merge(other.outliers)
        self.fingerprints += other.fingerprints

        if self.stopped is None:
            self.stopped = other.stopped
        if self.cut_short is None:
            self.cut_short = other.cut_short
        self.needs_main |= other.needs_main
