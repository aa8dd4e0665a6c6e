"""Takes the contents of samples out of a report. Its JSON is committed and passed around, where the data may not be.

A finding holds nothing but text, also when it has been read from a log. So what it quotes is found by patterns.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Collection

from .._core.findings import Finding, amend
from .data import HIGHEST_VALUE, LOWEST_VALUE, VALUE, Chart, FieldCharts, ReportData

# A line of a finding's details that begins with one of these holds contents, and is left out.
SHARED_KEY = "its key is "
ERROR_OF_KEY = "the first error of key= is "
LABELS_OF_COPIES = "the labels differ: "
_LINES_WITH_CONTENTS = ("the row has ", SHARED_KEY, ERROR_OF_KEY, LABELS_OF_COPIES)

_HIDDEN = "..."
_HIDDEN_QUOTATION = f"'{_HIDDEN}'"
_EXCEPTION_NAME = r"\b[A-Z]\w*(?:Error|Exception)"
# What an exception quotes, or the repr of an array. A message may have been cut short inside a quotation.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?P<text>(?:\\.|(?!\1(?!\w)).)*)(?:\1|$)|\b(?:tensor|array)\(.*""")
# The repr of a text, as a key has it in a field's name or in a list of keys.
_KEY = re.compile(r"""(?<!\w)b?(?:'(?:\\.|[^'\\])*(?:'|$)|"(?:\\.|[^"\\])*(?:"|$))""")
_NUMBER = r"-?\d[\d.]*(?:e[-+]?\d+)?"
_ONE_VALUE = re.compile(rf"the value {_NUMBER}")
_RANGE_OF_VALUES = re.compile(rf"values from (?:{_NUMBER}|-?inf) to (?:{_NUMBER}|-?inf)")


def without_contents(report: ReportData) -> ReportData:
    """Return a copy with no picture, text of a row, value of a named sample, quotation of an exception or rare key."""
    stopped = report.stopped
    if stopped:
        stopped = _hide_quotations(stopped)
    report = dataclasses.replace(
        report,
        findings=[_hide_values(finding) for finding in report.findings],
        stopped=stopped,
        notes=[_hide_quotations(note) for note in report.notes],
        remarks=[report.remarks_without_values.get(remark, remark) for remark in report.remarks],
        fields=[_round_chart_ends(field) for field in report.fields],
        pictures=[],
    )
    if report.common_keys is None:
        return report
    return _hide_rare_keys(report, report.common_keys)


def as_saved(text: str, finding: Finding) -> str:
    """Return the name or description of a field as `finding` would have it, if its rare keys have been hidden."""
    keys = _KEY.findall(f"{finding.field} {finding.got} {finding.expected}")
    if _HIDDEN_QUOTATION not in keys:
        return text
    return _hide_keys(text, shown=keys)


def _rewrite(finding: Finding, names: Collection[str], hide: Callable[[str], str]) -> Finding:
    """Return the finding with `hide` applied to its details, and to its text fields with these `names`."""
    changes = {name: hide(getattr(finding, name)) for name in names if getattr(finding, name)}
    return amend(finding, details=tuple(map(hide, finding.details)), **changes)


def _files_of(finding: Finding) -> set[str | None]:
    return {finding.file, finding.member, *finding.files}


def _hide_values(finding: Finding) -> Finding:
    def hide(text: str) -> str:
        text = _hide_quotations(text, finding.cause, _files_of(finding))
        text = _ONE_VALUE.sub(f"the value {_HIDDEN}", text)
        return _RANGE_OF_VALUES.sub(f"the values {_HIDDEN}", text)

    details = tuple(line for line in finding.details if not line.startswith(_LINES_WITH_CONTENTS))
    return _rewrite(amend(finding, details=details, inputs=(), other_fields=()), ("problem", "got", "origin"), hide)


def _hide_quotations(text: str, exception_name: str | None = None, files: Collection[str | None] = ()) -> str:
    """Hide what is quoted after the name of an exception, which is often the data that it refuses. `files` stay."""
    names = _EXCEPTION_NAME
    if exception_name:
        names += f"|{re.escape(exception_name)}"
    exception = re.search(f"(?:{names}): ", text)
    if exception is None:
        return text

    def hide(quotation: re.Match[str]) -> str:
        if quotation["text"] is None:
            return _HIDDEN
        if quotation["text"].replace("\\\\", "\\") in files:
            return quotation[0]
        return _HIDDEN_QUOTATION

    return text[: exception.end()] + _QUOTED.sub(hide, text[exception.end() :])


def _hide_rare_keys(report: ReportData, common: frozenset[str]) -> ReportData:
    """Hide every key but the `common` ones. Where few samples have a key, it may be one of their own words."""
    return dataclasses.replace(
        report,
        findings=[_hide_keys_in_finding(finding, common) for finding in report.findings],
        notes=[_hide_keys(note, common) for note in report.notes],
        remarks=[_hide_keys(remark, common) for remark in report.remarks],
        fields=[field._replace(name=_hide_keys(field.name, common)) for field in report.fields],
    )


def _hide_keys_in_finding(finding: Finding, common: frozenset[str]) -> Finding:
    shown = common | set(map(repr, _files_of(finding)))
    return _rewrite(finding, ("problem", "field", "got", "expected", "origin"), lambda text: _hide_keys(text, shown))


def _hide_keys(text: str, shown: Collection[str]) -> str:
    """Hide each quoted key that is not among those `shown`, which have their quotes too."""

    def hide(key: re.Match[str]) -> str:
        if key[0] in shown:
            return key[0]
        return _HIDDEN_QUOTATION

    return _KEY.sub(hide, text)


def _round_chart_ends(field: FieldCharts) -> FieldCharts:
    """Round the ends of each chart of values outwards, since the exact ends are the values of two samples."""
    charts: list[Chart] = []
    for chart in field.charts:
        if chart.title in (VALUE, LOWEST_VALUE, HIGHEST_VALUE):
            chart = chart._replace(low=_two_digits(chart.low, math.floor), high=_two_digits(chart.high, math.ceil))
        charts.append(chart)
    return field._replace(charts=charts)


def _two_digits(value: float, rounding: Callable[[float], int]) -> float:
    """Round to two significant digits. It goes by the decimal form, in which 0.3 is not a little below 0.3."""
    mantissa, exponent = f"{value:.12e}".split("e")
    digits = rounding(round(float(mantissa) * 10, 9))
    rounded = float(f"{digits}e{int(exponent) - 1}")
    if not math.isfinite(rounded):
        return value
    return rounded
