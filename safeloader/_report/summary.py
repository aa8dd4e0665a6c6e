"""A report in words, for a terminal. The HTML page uses the same sentences."""

from __future__ import annotations

from typing import Any

from .._core.findings import Finding, code_to_show, headline, names_a_sample
from .._core.text import clean, count
from .._schema.specs import source_of
from .data import ReportData, indices_in
from .groups import FindingGroup, Line, facts_of, group_findings, group_key, kind_of, kinds_that_all_have

LONGEST_SCHEMA = 20_000  # characters

_MOST_ITEMS = 12  # of groups, of outliers and of notes


def text(report: ReportData) -> str:
    """Return the summary that `scan` prints."""
    lines = [f"Scanned {dataset_name(report)} in {report.seconds:,.1f} s: {overview(report)}."]
    if report.partial:
        lines.append(partial_notice(report))

    groups = group_findings(report.findings, report.scanned)
    for group in groups[:_MOST_ITEMS]:
        lines += ["", *_lines_of_group(report, group)]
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


def _lines_of_group(report: ReportData, group: FindingGroup) -> list[str]:
    lines = [group.title]
    shared = group.shared_facts()
    for finding in group.examples:
        lines.append(f"  {headline(finding)}")
        lines += [f"    {_labelled(line)}" for line in facts_of(finding) if line not in shared]
    if len(group.findings) > len(group.examples):
        lines.append(f"  and {len(group.findings) - len(group.examples):,} more")
    lines += [f"  {_labelled(line)}" for line in closing_lines(report, group)]
    return lines


def closing_lines(report: ReportData, group: FindingGroup) -> list[Line]:
    """Return what a group's findings share, and then the call that shows its first sample."""
    lines = list(group.shared_lines())
    code = code_to_show(group.findings[0])
    if code and not report.dataset.get(
        "folder"
    ):  # The user has no dataset in which a folder's files have these indices.
        lines.append(("show", code))
    return lines


def _labelled(line: Line) -> str:
    label, words = line
    return f"{label + ':':7} {words}"


def dataset_name(report: ReportData) -> str:
    """Return the path of the folder that was scanned, or else the name of the dataset's class."""
    name = report.dataset.get("folder") or report.dataset.get("name")
    return clean(str(name), 200)


def overview(report: ReportData) -> str:
    """Return the result in a few words, such as "2 of 100 samples are bad"."""
    common = set()
    if report.scanned:  # A log does not say how many samples were good.
        common = kinds_that_all_have(report.findings, report.scanned)
    of_samples = [finding for finding in report.findings if names_a_sample(finding)]
    of_all = [finding for finding in of_samples if kind_of(finding) in common]
    of_some = [finding for finding in of_samples if kind_of(finding) not in common]

    in_streams = {(finding.worker, finding.position) for finding in of_some if finding.position is not None}
    blamed = len(indices_in(finding for finding in of_some if finding.blame != "nothing"))
    bad = blamed + len(in_streams)
    not_blamed = len(indices_in(of_some)) - blamed
    general = len(report.findings) - len(of_samples)
    scanned = count(report.scanned, "sample")

    parts = []
    if of_all:
        parts.append(_what_all_have(of_all, report.scanned))
    if bad == 1:
        parts.append(f"1 of {scanned} is bad")
    elif bad:
        parts.append(f"{bad:,} of {scanned} are bad")
    if not_blamed == 1:
        parts.append(f"1 of {scanned} needs a look")
    elif not_blamed:
        parts.append(f"{not_blamed:,} of {scanned} need a look")
    if general:
        parts.append(f"{count(general, 'finding')} about the dataset as a whole")
    if not parts:
        parts.append(f"no findings in {scanned}")

    result = "; ".join(parts)
    if report.partial:
        result += " (partial)"
    return result


def _what_all_have(findings: list[Finding], scanned: int) -> str:
    """Return the words for a fault that every sample has, if it loads at all."""
    subject = f"all {len(findings):,} samples"
    if len(findings) < scanned:
        subject += " that load"
    if all(finding.level == "warning" for finding in findings):
        return f"{subject} get the same warning"
    if len(set(map(group_key, findings))) > 1:
        return f"{subject} fail"
    return f"{subject} fail in the same way"


def _blamed_indices(report: ReportData) -> list[Any]:
    return indices_in(finding for finding in report.findings if finding.blame != "nothing")


def partial_notice(report: ReportData) -> str:
    """Return the sentence that says how far a partial scan came, and why."""
    assert report.stopped is not None
    scanned = count(report.scanned, "sample")
    if report.total:
        scanned = f"{report.scanned:,} of {count(report.total, 'sample')}"
    return f"This report is partial ({scanned}): {clean(report.stopped)}."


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
    if all(finding.check == "kind" for finding in report.findings):  # `exclude` keeps what only looks wrong.
        return None
    indices = _blamed_indices(report)
    if len(indices) in (0, report.scanned):
        return None
    if any(type(index) is not int for index in indices):
        return None
    if report.path is not None:
        return f"dataset = safeloader.exclude(dataset, {report.path!r})"
    return 'dataset = safeloader.exclude(dataset, report)  # or the path of a saved report: "report.json"'
