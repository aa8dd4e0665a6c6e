"""A report in words, for a terminal."""

from __future__ import annotations

from typing import Any

from .._core.findings import headline, names_a_sample
from .._core.text import clean, count
from .._schema.specs import source_of
from .causes import causes
from .data import ReportData, indices_in

_MOST_CAUSES = 12
_EXAMPLES = 5


def subject(report: ReportData) -> str:
    return clean(str(report.dataset.get("folder") or report.dataset.get("name")), 200)


def _blamed(report: ReportData) -> list[Any]:
    return indices_in(finding for finding in report.findings if finding.blame != "nothing")


def verdict(report: ReportData) -> str:
    places = {(finding.worker, finding.position) for finding in report.findings if finding.position is not None}
    blamed = len(_blamed(report))
    bad, unproven = blamed + len(places), len(report.bad_indices) - blamed
    general = sum(not names_a_sample(finding) for finding in report.findings)
    scanned = count(report.scanned, "sample")
    parts = [f"{bad:,} of {scanned} {'is' if bad == 1 else 'are'} bad"] if bad else []
    parts += [f"{unproven:,} of {scanned} may be fine, but had a finding"] if unproven else []
    parts += [f"{count(general, 'finding')} about the dataset as a whole"] if general else []
    return ("; ".join(parts) or f"no findings in {scanned}") + (" (partial)" if report.partial else "")


def partial_notice(report: ReportData) -> str | None:
    if report.stopped is None:
        return None
    of = f" of {report.total:,}" if report.total else ""
    return f"This report is partial ({report.scanned:,}{of} samples): {clean(report.stopped)}."


def schema_line(report: ReportData) -> str | None:
    if report.schema is None or (source := source_of(report.schema._spec)) == "None":
        return None
    return f"schema={clean(source, 20_000)}"


def exclude_line(report: ReportData) -> str | None:
    indices = _blamed(report)
    if not indices or len(indices) == report.scanned or any(type(index) is not int for index in indices):
        return None
    if report.path is not None:
        return f"dataset = safeloader.exclude(dataset, {report.path!r})"
    return 'dataset = safeloader.exclude(dataset, report)  # or the path of a saved report: "report.json"'


def text(report: ReportData) -> str:
    lines = [f"Scanned {subject(report)} in {report.seconds:,.1f} s: {verdict(report)}."]
    lines += filter(None, [partial_notice(report)])
    grouped = causes(report.findings)
    for cause in grouped[:_MOST_CAUSES]:
        lines += ["", cause.title, *(f"  {headline(finding)}" for finding in cause.findings[:_EXAMPLES])]
        if len(cause.findings) > _EXAMPLES:
            lines.append(f"  and {len(cause.findings) - _EXAMPLES:,} more")
        lines += [f"  {label + ':':7} {line}" for label, line in cause.remarks]
    if len(grouped) > _MOST_CAUSES:
        lines += ["", f"{count(len(grouped) - _MOST_CAUSES, 'more cause')}: save the report as .html or .json for all."]
    if report.remarks:
        lines += ["", "Outliers, which may be right:", *(f"  {clean(line)}" for line in report.remarks[:_MOST_CAUSES])]
    if report.notes:
        lines += ["", *(f"Note: {clean(note)}" for note in report.notes[:_MOST_CAUSES])]
    if schema := schema_line(report):
        lines += ["", "The schema that most samples fit:", f"  {schema}"]
    if excluding := exclude_line(report):
        lines += ["To train without the bad samples:", f"  {excluding}"]
    return "\n".join(lines)
