"""Taking what samples hold out of a report. Its JSON is committed and passed around, where the data may not be."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Collection

from .._core.findings import Finding, amend
from .data import Chart, ReportData

_HIDDEN = "..."
_EXCERPT = "the row has "
_EXCEPTION = r"\b[A-Z]\w*(?:Error|Exception)"
# A message may have been cut short inside a quotation.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?P<text>(?:\\.|(?!\1(?!\w)).)*)(?:\1|$)|\b(?:tensor|array)\(.*""")
_KEY = re.compile(r"""(?<!\w)b?(?:'(?:\\.|[^'\\])*(?:'|$)|"(?:\\.|[^"\\])*(?:"|$))""")
_NUMBER = r"-?\d[\d.]*(?:e[-+]?\d+)?"
_VALUES = (
    (re.compile(rf"the value {_NUMBER}"), f"the value {_HIDDEN}"),
    (re.compile(rf"values from (?:{_NUMBER}|-?inf) to (?:{_NUMBER}|-?inf)"), f"the values {_HIDDEN}"),
)
_IN_REMARKS = (
    (re.compile(rf"has the label {_NUMBER} in"), "has a rare label in"),
    (re.compile(rf"(?<=reaches ){_NUMBER}(?= in )|(?<=, ){_NUMBER}(?= in (?:sample|position) )"), "a far value"),
    (re.compile(rf"; no other sample goes beyond {_NUMBER}$"), ""),
)


def without_contents(report: ReportData) -> ReportData:
    """A copy with no picture, no text of a row, no value of a named sample, and nothing that an exception quotes."""
    fields = [field._replace(charts=list(map(_with_rough_ends, field.charts))) for field in report.fields]
    report = dataclasses.replace(
        report,
        findings=list(map(_finding, report.findings)),
        stopped=report.stopped and _without_quotations(report.stopped),
        notes=list(map(_without_quotations, report.notes)),
        remarks=[_replaced(remark, _IN_REMARKS) for remark in report.remarks],
        fields=fields,
        pictures=[],
    )
    if report.common_keys is None:
        return report
    return _without_rare_keys(report, report.common_keys)


def _without_rare_keys(report: ReportData, common: frozenset[str]) -> ReportData:
    findings = []
    for finding in report.findings:
        shown = common | {repr(file) for file in (finding.file, finding.member, *finding.files)}
        changes: dict[str, object] = {}
        for name in ("problem", "field", "got", "expected", "origin"):
            if getattr(finding, name):
                changes[name] = hide_keys(getattr(finding, name), shown)
        changes["details"] = tuple(hide_keys(line, shown) for line in finding.details)
        findings.append(amend(finding, **changes))
    return dataclasses.replace(
        report,
        findings=findings,
        notes=[hide_keys(note, common) for note in report.notes],
        remarks=[hide_keys(remark, common) for remark in report.remarks],
        fields=[field._replace(name=hide_keys(field.name, common)) for field in report.fields],
    )


def hide_keys(text: str, shown: Collection[str]) -> str:
    """Return `text` with each quoted key hidden, unless it is among those `shown`, quotes included."""
    return _KEY.sub(lambda key: key[0] if key[0] in shown else f"'{_HIDDEN}'", text)


def as_saved(text: str, finding: Finding) -> str:
    """Return a field's name or description as `finding` would have it, if that has had its rare keys hidden."""
    keys = _KEY.findall(f"{finding.field} {finding.got} {finding.expected}")
    if f"'{_HIDDEN}'" not in keys:
        return text
    return hide_keys(text, keys)


def _finding(finding: Finding) -> Finding:
    def cleared(text: str) -> str:
        return _replaced(_without_quotations(text, finding), _VALUES)

    return amend(
        finding,
        problem=cleared(finding.problem),
        got=finding.got and cleared(finding.got),
        origin=finding.origin and cleared(finding.origin),
        details=tuple(cleared(line) for line in finding.details if not line.startswith(_EXCERPT)),
    )


def _replaced(text: str, table: tuple[tuple[re.Pattern[str], str], ...]) -> str:
    for pattern, replacement in table:
        text = pattern.sub(replacement, text)
    return text


def _without_quotations(text: str, finding: Finding | None = None) -> str:
    """An exception quotes the data that it refuses. The names of the finding's own files stay."""
    names, files = _EXCEPTION, set[str | None]()
    if finding is not None:
        files = {finding.file, finding.member, *finding.files}
        if finding.cause:
            names += f"|{re.escape(finding.cause)}"
    exception = re.search(f"(?:{names}): ", text)
    if exception is None:
        return text

    def hidden(quotation: re.Match[str]) -> str:
        if quotation["text"] is None:
            return _HIDDEN
        if quotation["text"].replace("\\\\", "\\") in files:
            return quotation[0]
        return f"'{_HIDDEN}'"

    return text[: exception.end()] + _QUOTED.sub(hidden, text[exception.end() :])


def _with_rough_ends(chart: Chart) -> Chart:
    """The exact ends of a chart of values are the values of two samples."""
    if not chart.title.endswith("value"):
        return chart
    return chart._replace(low=_two_digits(chart.low, math.floor), high=_two_digits(chart.high, math.ceil))


def _two_digits(value: float, rounding: Callable[[float], int]) -> float:
    mantissa, exponent = f"{value:.12e}".split("e")
    digits = rounding(round(float(mantissa) * 10, 9))
    rough = float(f"{digits}e{int(exponent) - 1}")
    return rough if math.isfinite(rough) else value
