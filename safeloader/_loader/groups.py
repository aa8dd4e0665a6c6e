"""A batch whose samples fall into groups, where nothing that its fetcher has seen shows which group is the usual one.

The fetcher describes the groups. The main process may know better from other workers' batches. Otherwise it gives
every group with its samples and files, and blames none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._checks.drift import Shapes
from .._checks.mismatch import mismatch_fault
from .._core.datasets import plain_key
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType
from .._core.findings import Finding, amend, location
from .._core.journal import with_source
from .._core.text import brief, clean
from .._workers.batch import LoadedBatch

_MOST_GROUPS = 4
_NAMED = 3  # The files of so many samples of each group are looked for.
_LISTED = 12


class FieldGroup(NamedTuple):
    """The samples of a batch that agree in one field."""

    path: FieldPath
    field_type: FieldType
    members: list[Any]  # Their indices, or else their positions.
    findings: list[Finding]  # Those of the first few, as they would be if this group were the odd one.


class Rivals:
    """In a fetcher: the largest few groups behind a fault whose odd samples are not known."""

    def __init__(self, fault: Fault) -> None:
        assert fault.rivals is not None
        self._path = fault.path
        entries_by_type: dict[FieldType, list[int]] = {}
        for entry, field_type in fault.rivals.items():
            entries_by_type.setdefault(field_type, []).append(entry)
        largest_first = sorted(entries_by_type.items(), key=lambda group: len(group[1]), reverse=True)
        self._entries = dict(largest_first[:_MOST_GROUPS])
        self._faults = {field_type: self._faults_if_odd(fault.finding, field_type) for field_type in self._entries}

    def _faults_if_odd(self, finding: Finding, field_type: FieldType) -> list[Fault]:
        other_type = next(each for each in self._entries if each != field_type)
        faults = []
        for entry in self._entries[field_type][:_NAMED]:
            fault = mismatch_fault(self._path, field_type, other_type)
            fault.entry = entry
            fault.amend(check=finding.check, level=finding.level, action=finding.action, worker=finding.worker)
            faults.append(fault)
        return faults

    def faults(self) -> list[Fault]:
        """Return the faults that the first samples of each group would have, if that group were the odd one."""
        return [fault for faults in self._faults.values() for fault in faults]

    def groups(self, batch: LoadedBatch) -> list[FieldGroup]:
        """Return the groups for the main process, once their faults have been diagnosed."""
        groups = []
        for field_type, entries in self._entries.items():
            members = [_index_or_position(batch, entry) for entry in entries]
            findings = [fault.finding for fault in self._faults[field_type]]
            groups.append(FieldGroup(self._path, field_type, members, findings))
        return groups


def _index_or_position(batch: LoadedBatch, entry: int) -> Any:
    if batch.keys is not None:
        return plain_key(batch.keys[entry])
    if batch.start is not None:
        return batch.start + entry
    return entry


def settled(
    finding: Finding, groups: Sequence[FieldGroup], earlier: Shapes, source: Callable[[Any], Any] | None
) -> Finding:
    """Return the finding of the odd sample if `earlier` shapes show which it is, and else one that lists the groups."""
    usual_shape = earlier.get(groups[0].path)
    odd = [group for group in groups if group.field_type.shape != usual_shape]
    if len(groups) == 2 and len(odd) == 1 and usual_shape is not None:
        return odd[0].findings[0]
    lines = [_description(group, source) for group in groups]
    return amend(finding, details=(*lines, *finding.details))


def _description(group: FieldGroup, source: Callable[[Any], Any] | None) -> str:
    """Return a line such as "float32[3] in samples 4 (a.npy), 7 (b.npy)"."""
    names = [brief(member) for member in group.members[:_LISTED]]
    for place, finding in enumerate(group.findings):
        files = _files_of(with_source(finding, source))
        if files:
            names[place] += f" ({files})"
    noun = "sample" if group.findings[0].index is not None else "position"
    if len(group.members) > 1:
        noun += "s"
    text = f"{group.field_type} in {noun} {', '.join(names)}"
    if len(group.members) > _LISTED:
        text += f" and {len(group.members) - _LISTED:,} more"
    return text


def _files_of(finding: Finding) -> str:
    file = location(finding)
    if file:
        return file
    return clean(", ".join(finding.files), 160)
