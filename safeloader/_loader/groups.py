"""A batch whose samples fall into groups, where nothing that its fetcher has seen shows which group is the usual one.

The fetcher describes the groups. The main process may know better from other workers' batches. Otherwise it gives
every group with its samples and files, and blames none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._checks.drift import Shapes
from .._core.fields import FieldPath, FieldType
from .._core.findings import Finding, amend, location
from .._core.journal import with_source
from .._core.text import brief, clean

NAMED = 3  # samples of each group whose files are looked for
_LISTED = 12


class Group(NamedTuple):
    """The samples of a batch that agree in one field."""

    path: FieldPath
    field_type: FieldType
    members: list[Any]  # their indices, or else their positions
    findings: list[Finding]  # for the first few, as they would be if this group were the odd one


def settled(finding: Finding, groups: Sequence[Group], earlier: Shapes, source: Callable[[Any], Any] | None) -> Finding:
    """Return the finding of the odd sample if `earlier` shapes show which it is, and else one that lists the groups."""
    usual_shape = earlier.get(groups[0].path)
    odd = [group for group in groups if group.field_type.shape != usual_shape]
    if len(groups) == 2 and len(odd) == 1 and usual_shape is not None:
        return odd[0].findings[0]
    lines = [_description(group, source) for group in groups]
    return amend(finding, details=(*lines, *finding.details))


def _description(group: Group, source: Callable[[Any], Any] | None) -> str:
    names = [brief(member) for member in group.members[:_LISTED]]
    for place, finding in enumerate(group.findings):
        finding = with_source(finding, source)
        files = location(finding) or clean(", ".join(finding.files), 160)
        if files:
            names[place] += f" ({files})"
    noun = "sample" if group.findings[0].index is not None else "position"
    if len(group.members) > 1:
        noun += "s"
    text = f"{group.field_type} in {noun} {', '.join(names)}"
    if len(group.members) > _LISTED:
        text += f" and {len(group.members) - _LISTED:,} more"
    return text
