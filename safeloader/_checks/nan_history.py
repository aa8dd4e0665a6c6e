"""The one rule that tells NaN that is meant from a fault. Here "NaN" stands for infinity too.

Padding, masks and missing labels show in nearly every batch from the first. So:

- Once several batches in a row have held NaN in a field, it is meant, and the field is not searched again.
- NaN in the samples is reported from the first batch, but only once if it goes on like that.
- NaN that a collate makes is a fault only in a field that has been finite before.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .._core.faults import Fault
from .._core.fields import FieldPath
from .._core.findings import Finding, names_a_sample, with_detail
from .._core.text import count

IN_A_ROW = 4  # NaN in so many batches in a row is taken as meant.
_MOST_FIELDS = 1000

FieldKey = tuple[Any, ...]  # It is "sample" or "batch", and then a path in which any item of a list is None.


def field_key(root: str, path: FieldPath, batch: Any = None, size: int = 0) -> FieldKey:
    """Return what a field has in common with its like in other samples and batches.

    The items of an inner list, such as boxes or rows, count as one field. The outermost list holds the fields
    themselves, unless it is a `batch` with an item for each of its `size` samples.
    """
    is_list_of_rows = type(batch) is list and len(batch) == size
    steps = []
    for depth, step in enumerate(path):
        lists_hold_items = depth > 0 or is_list_of_rows
        if type(step) is int and lists_hold_items:
            step = None
        steps.append(step)
    return (root, *steps)


def _is_of_a_sample(key: FieldKey) -> bool:
    """Return True for a field of the samples, and False for one that a custom collate has made."""
    return bool(key[0] == "sample")


@dataclasses.dataclass
class _BatchesWithNan:
    """Counts the batches in which one field has held NaN."""

    total: int = 0
    in_a_row: int = 0

    def count(self, has_nan: bool) -> None:
        """Count one more batch."""
        if has_nan:
            self.total += 1
            self.in_a_row += 1
        else:
            self.in_a_row = 0


class NanHistory:
    """Knows which fields have held NaN, batch after batch. Each fetcher has one, and the loader has one for all."""

    def __init__(self, searches_always: bool = False, is_final: bool = True) -> None:
        """A history that is not final has seen only some of the batches, and leaves the decision to its owner."""
        self._searches_always = searches_always
        self._is_final = is_final
        self._counts: dict[FieldKey, _BatchesWithNan] = {}
        self._noted: set[FieldKey] = set()  # The fields that hold NaN in the present batch.
        self._batches = 0
        self.meant: set[FieldKey] = set()  # The fields whose NaN is taken to be meant.

    def for_a_fetcher(self, is_enforced: bool, is_a_worker: bool) -> NanHistory:
        """Return a copy. A worker sees only some batches, so it leaves to the loader what it need not decide."""
        history = NanHistory(searches_always=is_enforced, is_final=is_enforced or not is_a_worker)
        history._counts = {key: copy.copy(batches) for key, batches in self._counts.items()}
        history._noted = set(self._noted)
        history._batches = self._batches
        history.meant = set(self.meant)
        return history

    @property
    def skipped(self) -> Collection[FieldKey]:
        """The fields that are no longer searched."""
        if self._searches_always:
            return ()
        return self.meant

    def may_speak_for_a_batch(self, key: FieldKey) -> bool:
        """Return True if one finding may stand for all samples of a batch, since the field has never been finite.

        A scan and `enforce=` need a finding for each sample.
        """
        if self._searches_always:
            return False
        return self._counts.get(key, _BatchesWithNan()).total == self._batches

    def note(self, key: FieldKey) -> None:
        """Note that the present batch holds NaN in this field."""
        self._noted.add(key)

    def finish_batch(self) -> Collection[FieldKey]:
        """Count the present batch. Return the fields in which it held NaN, or was taken to."""
        self._batches += 1
        if not self._noted and not self._counts:
            return self.meant
        noted = self._noted
        self._noted = set()
        for key in noted - self._counts.keys():
            if len(self._counts) < _MOST_FIELDS:
                self._counts[key] = _BatchesWithNan()
        for key, batches in self._counts.items():
            batches.count(has_nan=key in noted)
            if batches.in_a_row >= IN_A_ROW:
                self.meant.add(key)
        return noted | self.meant

    def has_been_finite(self, key: FieldKey) -> bool:
        """Return True if the field was finite in an earlier batch, and in at least half of them."""
        if key in self.meant or self._batches == 0:
            return False
        batches_with_nan = self._counts.get(key, _BatchesWithNan()).total
        return 2 * batches_with_nan <= self._batches

    def may_be_a_fault(self, key: FieldKey) -> bool:
        """Return True if NaN that the collate has made in this field is to be reported."""
        if self._is_final:
            return self.has_been_finite(key)
        return key not in self.meant


@dataclasses.dataclass
class CollateNanCount:
    """Counts the batches in which a custom collate has made NaN. It is for a scan, whose batches come in no order."""

    batches: int = 0
    with_nan: collections.Counter[FieldKey] = dataclasses.field(default_factory=collections.Counter)
    keys: dict[str | None, FieldKey] = dataclasses.field(default_factory=dict)  # By a finding's `field`.

    def add(self, keys: Collection[FieldKey], faults: Iterable[Fault]) -> None:
        """Count a batch that held NaN in these fields, and has these faults."""
        self.batches += 1
        self.with_nan.update(keys)
        for fault in faults:
            if fault.nan_key is not None and not _is_of_a_sample(fault.nan_key):
                self.keys[fault.finding.field] = fault.nan_key

    def merge(self, other: CollateNanCount) -> None:
        """Add the counts of another worker or rank."""
        self.batches += other.batches
        self.with_nan += other.with_nan
        self.keys |= other.keys

    def is_meant(self, finding: Finding) -> bool:
        """Return True for a finding of NaN that the collate makes in that field of most batches."""
        if finding.check != "non-finite" or finding.field not in self.keys:
            return False
        return 2 * self.with_nan[self.keys[finding.field]] > self.batches


class NanReports:
    """Decides in the main process, which alone sees every worker's batches, which NaN findings the user gets."""

    def __init__(self) -> None:
        self.history = NanHistory()
        self._warned: set[FieldKey] = set()  # The fields whose first finding has been reported.
        self._held: dict[FieldKey, list[Finding]] = collections.defaultdict(list)

    def sift(self, findings: Sequence[Finding], nan_fields: Mapping[int, list[FieldKey]]) -> list[Finding]:
        """Return those of a batch's findings that are to be reported now.

        `nan_fields` has the fields of each NaN finding, by its place in `findings`. Any other finding is reported, and
        so is NaN in a field that has been finite. NaN that is meant, or is the collate's padding, is dropped. In the
        other fields it is not yet known whether NaN is meant, so all their findings but the first are held back.
        """
        reported = []
        for place, finding in enumerate(findings):
            fields = nan_fields.get(place)
            if fields is None or any(map(self.history.has_been_finite, fields)):
                reported.append(finding)
                continue
            undecided = [field for field in fields if _is_of_a_sample(field) and field not in self.history.meant]
            if not undecided:
                continue
            if self._warned.issuperset(undecided):
                self._held[undecided[0]].append(finding)
                continue
            self._warned.update(undecided)
            findings_of_the_field = sum(undecided[0] in its_fields for its_fields in nan_fields.values())
            reported.append(_as_the_first(finding, others=findings_of_the_field - 1))
        return reported

    def in_finite_fields(self, findings: Sequence[Finding], nan_fields: Mapping[int, list[FieldKey]]) -> list[Finding]:
        """Return those of a batch's findings that are about NaN in a field that has been finite."""
        has_been_finite = self.history.has_been_finite
        return [findings[place] for place, fields in nan_fields.items() if any(map(has_been_finite, fields))]

    def finish_batch(self, keys: Collection[FieldKey]) -> list[Finding]:
        """Count a batch that held NaN in these fields. Return the held findings of the fields that it had finite."""
        for key in keys:
            self.history.note(key)
        self.history.finish_batch()
        if not self._held:
            return []
        released = []
        for key in list(self._held):
            if key in self.history.meant:
                del self._held[key]
            elif key not in keys:
                released += self._held.pop(key)
        return released

    def take_held(self) -> list[Finding]:
        """Return the samples' findings that are still held back at the end of an epoch.

        One about a whole batch would only repeat the first, since no batch in between has been finite.
        """
        held = [finding for findings in self._held.values() for finding in findings]
        self._held.clear()
        return [finding for finding in held if names_a_sample(finding) or finding.entry is not None]


def _as_the_first(finding: Finding, others: int) -> Finding:
    """Return a field's first finding, with a word on the `others` of its batch that are held back."""
    if not others:
        return finding
    detail = (
        f"this batch has {count(others, 'more sample')} like it; if {IN_A_ROW} batches in a row have one, "
        "that is taken as meant and not reported again"
    )
    return with_detail(finding, detail)
