"""A report in words, for a terminal. The HTML page uses the same sentences."""

from __future__ import annotations

from typing import Any

from .._core.findings import headline, names_a_sample
from .._core.text import clean, count
from .._schema.specs import source_of
from .data import ReportData, indices_in
from .groups import FindingGroup, group_findings

LONGEST_SCHEMA = 20_000  # characters

_MOST_ITEMS = 12  # of groups, of outliers and of notes
_EXAMPLES = 5


def text(report: ReportData) -> str:
    """Return the summary that `scan` prints."""
    lines = [f"Scanned {dataset_name(report)} in {report.seconds:,.1f} s: {overview(report)}."]
    if report.partial:
        lines.append(partial_notice(report))

    groups = group_findings(report.findings)
    for group in groups[:_MOST_ITEMS]:
        lines += ["", *_lines_of_group(group)]
    if len(groups) > _MOST_ITEMS:
        lines += ["", f"{count(len(groups) - _MOST_ITEMS, 'more cause')}: save the report as .html or .json for all."]

    if report.remarks:
        lines += ["", "Outliers, which may be right:"]
        lines += [f"  {clean(remark)}" for remark in report.remarks[:_MOST_ITEMS]]
    if report.notes:
        lines.append("")
        lines += [f"Note: {clean(note)}" for note in report.notes[:_MOST_ITEMS]]

    schema = schema_line(report)
    if schema:
        lines += ["", "The schema that most samples fit:", f"  {schema}"]
    exclusion = exclude_line(report)
    if exclusion:
        lines += ["To train without the bad samples:", f"  {exclusion}"]
    return "\n".join(lines)


def _lines_of_group(group: FindingGroup) -> list[str]:
    lines = [group.title]
    lines += [f"  {headline(finding)}" for finding in group.findings[:_EXAMPLES]]
    if len(group.findings) > _EXAMPLES:
        lines.append(f"  and {len(group.findings) - _EXAMPLES:,} more")
    lines += [f"  {label + ':':7} {line}" for label, line in group.shared_lines()]
    return lines


def dataset_name(report: ReportData) -> str:
    """Return the path of the folder that was scanned, or else the name of the dataset's class."""
    name = report.dataset.get("folder") or report.dataset.get("name")
    return clean(str(name), 200)


def overview(report: ReportData) -> str:
    """Return the result in a few words, such as "2 of 100 samples are bad"."""
    in_streams = {(finding.worker, finding.position) for finding in report.findings if finding.position is not None}
    blamed = len(_blamed_indices(report))
    bad = blamed + len(in_streams)
    not_blamed = len(report.bad_indices) - blamed
    general = sum(not names_a_sample(finding) for finding in report.findings)
    scanned = count(report.scanned, "sample")

    parts = []
    if bad == 1:
        parts.append(f"1 of {scanned} is bad")
    elif bad:
        parts.append(f"{bad:,} of {scanned} are bad")
    if not_blamed:
        parts.append(f"{not_blamed:,} of {scanned} may be fine, but had a finding")
    if general:
        parts.append(f"{count(general, 'finding')} about the dataset as a whole")
    if not parts:
        parts.append(f"no findings in {scanned}")

    result = "; ".join(parts)
    if report.partial:
        result += " (partial)"
    return result


def _blamed_indices(report: ReportData) -> list[Any]:
    return indices_in(finding for finding in report.findings if finding.blame != "nothing")


def partial_notice(report: ReportData) -> str:
    """Return the sentence that says how far a partial scan came, and why."""
    assert report.stopped is not None
    scanned = f"{report.scanned:,}"
    if report.total:
        scanned += f" of {report.total:,}"
    return f"This report is partial ({scanned} samples): {clean(report.stopped)}."


def schema_source(report: ReportData) -> str | None:
    """Return the inferred schema as a Python literal, or None if no sample has loaded."""
    if report.schema is None:
        return None
    return source_of(report.schema._spec)


def schema_line(report: ReportData) -> str | None:
    """Return the `schema=` argument that the user can copy, or None if it would check nothing."""
    source = schema_source(report)
    if source is None or source == "None":
        return None
    return f"schema={clean(source, LONGEST_SCHEMA)}"


def exclude_line(report: ReportData) -> str | None:
    """Return the call of `exclude` that the user can copy, or None where it would be of no use."""
    indices = _blamed_indices(report)
    if len(indices) in (0, report.scanned):
        return None
    if any(type(index) is not int for index in indices):
        return None
    if report.path is not None:
        return f"dataset = safeloader.exclude(dataset, {report.path!r})"
    return 'dataset = safeloader.exclude(dataset, report)  # or the path of a saved report: "report.json"'
