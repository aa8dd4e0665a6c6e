"""A report as one self-contained page, with no script. Everything that a user made passes through `_escape`."""

from __future__ import annotations

import base64
import html
import math
from collections.abc import Collection, Iterable
from importlib import resources

from .._core.findings import Finding, headline, location
from .._core.text import brief, clean, count
from . import summary
from .data import Chart, FieldCharts, Picture, ReportData
from .groups import FindingGroup, Line, facts_of, group_findings

_MOST_GROUPS = 50
_PICTURES = 4
_ROWS_IN_A_PAGE = 10_000
_ROWS_IN_A_NOTEBOOK = 200
_LEAST_ROWS_OF_A_GROUP = 50
_NOTHING_FROM_OUTSIDE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CHART_WIDTH = 168
_CHART_HEIGHT = 44


def page(report: ReportData) -> str:
    """Return the whole document, as it is saved."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_FROM_OUTSIDE}">'
        f"<title>safeloader: {_escape(summary.dataset_name(report))}</title></head>\n"
        f'<body style="margin:0">{fragment(report, _ROWS_IN_A_PAGE)}</body></html>\n'
    )


def fragment(report: ReportData, most_rows: int = _ROWS_IN_A_NOTEBOOK) -> str:
    """Return the style and the body of the page, as a notebook shows them. About `most_rows` findings are listed."""
    groups = group_findings(report.findings, report.scanned)
    parts = [
        *_heading(report, groups),
        *_causes(report, groups, most_rows),
        *_outliers(report),
        *_next_steps(report),
        *_fields(report),
        *_good_samples(report),
    ]
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    body = "\n".join(parts)
    return f'<style>{style}</style>\n<div class="safeloader"><main>\n{body}\n</main></div>'


def _escape(text: str, limit: int = 1200) -> str:
    return html.escape(clean(text, limit))


def _heading(report: ReportData, groups: list[FindingGroup]) -> list[str]:
    if any(group.is_error for group in groups):
        state = "error"
    elif groups or report.partial:
        state = "warning"
    else:
        state = "clean"
    overview = summary.overview(report)
    parts = [
        f'<h1 class="{state}">{_escape(overview[0].upper() + overview[1:])}</h1>',
        f'<p class="soft">{_escape(summary.dataset_name(report))}, scanned in {report.seconds:,.1f} s</p>',
    ]
    if report.partial:
        parts.append(f'<p class="notice">{_escape(summary.partial_notice(report))}</p>')
    return parts


def _causes(report: ReportData, groups: list[FindingGroup], most_rows: int) -> list[str]:
    """Return a section for each group of findings. The groups share `most_rows` by their sizes."""
    if not groups:
        return []
    good = _good_pictures(report)
    pictures = _pictures_by_finding(report)
    parts = ["<h2>Causes</h2>"]
    for group in groups[:_MOST_GROUPS]:
        bad = [pictures[id(finding)] for finding in group.findings if id(finding) in pictures]
        share = most_rows * len(group.findings) // len(report.findings)
        parts.append(_section_of_group(report, group, bad[:_PICTURES], good, max(share, _LEAST_ROWS_OF_A_GROUP)))

    other_groups = groups[_MOST_GROUPS:]
    if other_groups:
        findings = [finding for group in other_groups for finding in group.findings]
        title = count(len(other_groups), "more cause")
        parts.append(f"<section><h3>{title}</h3>{_folded_table(FindingGroup(findings), (), most_rows)}</section>")
    return parts


def _good_pictures(report: ReportData) -> list[Picture]:
    return [picture for picture in report.pictures if not picture.findings][:_PICTURES]


def _pictures_by_finding(report: ReportData) -> dict[int, Picture]:
    """Return the picture of each finding that has one, by the finding's `id`."""
    pictures = {}
    for picture in report.pictures:
        for number in picture.findings:
            if 0 <= number < len(report.findings):  # A file that was cut off has lost its last findings.
                pictures[id(report.findings[number])] = picture
    return pictures


def _section_of_group(
    report: ReportData, group: FindingGroup, bad: list[Picture], good: list[Picture], most_rows: int
) -> str:
    parts = [f"<h3>{_escape(group.title)}</h3>"]
    shared = group.shared_facts()
    if group.names_samples:
        parts.append(_folded_table(group, shared, most_rows))
    else:
        for finding in group.findings[:most_rows]:
            parts.append(f"<p>{_escape(headline(finding))}</p>{_own_facts(finding, shared)}")
    parts.append(_labelled(summary.closing_lines(report, group)))
    if bad:
        parts.append(f'<div class="row">{_figures(bad, "bad")}{_figures(good, "good")}</div>')
    level = "error" if group.is_error else "warning"
    return f'<section class="{level}">{"".join(parts)}</section>'


def _labelled(lines: Iterable[Line]) -> str:
    items = "".join(f"<dt>{label}</dt><dd>{_escape(text)}</dd>" for label, text in lines)
    if not items:
        return ""
    return f"<dl>{items}</dl>"


def _own_facts(finding: Finding, shared: Collection[Line]) -> str:
    return _labelled(line for line in facts_of(finding) if line not in shared)


def _folded_table(group: FindingGroup, shared: Collection[Line], most_rows: int) -> str:
    """Return a table of the examples, with up to `most_rows` more folded away below it. No row has a `shared` fact."""
    examples = _table(group.examples, shared)
    rest = group.findings[len(group.examples) :]
    if not rest:
        return examples
    folded = _table(rest[:most_rows], shared)
    if len(rest) > most_rows:
        folded += f'<p class="soft">{len(rest) - most_rows:,} more are in the JSON report.</p>'
    return f"{examples}<details><summary>{len(rest):,} more</summary>{folded}</details>"


def _table(findings: list[Finding], shared: Collection[Line]) -> str:
    has_files = any(finding.file for finding in findings)
    rows = []
    for finding in findings:
        cells = f'<td class="index">{_escape(_sample_label(finding))}</td>'
        if has_files:
            file = location(finding) or ""
            cells += f'<td class="file">{_escape(file)}</td>'
        rows.append(f"<tr>{cells}<td>{_escape(finding.problem)}{_own_facts(finding, shared)}</td></tr>\n")
    return f"<table>{''.join(rows)}</table>"


def _sample_label(finding: Finding) -> str:
    if finding.index is not None:
        return brief(finding.index)
    if finding.position is not None:
        return f"position {finding.position}"
    return ""


def _figures(pictures: list[Picture], quality: str) -> str:
    """Return the pictures with their captions. `quality` is "good" or "bad"."""
    figures = []
    for picture in pictures:
        label = _escape(picture.label, 60)
        image = f'<img alt="{label}" src="data:image/png;base64,{base64.b64encode(picture.png).decode()}">'
        figures.append(f'<figure class="{quality}">{image}<figcaption>{quality}: {label}</figcaption></figure>')
    return "".join(figures)


def _outliers(report: ReportData) -> list[str]:
    if not report.remarks:
        return []
    items = "".join(f"<li>{_escape(remark)}</li>" for remark in report.remarks)
    return ["<h2>Outliers</h2>", '<p class="soft">They may be right, and are not findings.</p>', f"<ul>{items}</ul>"]


def _next_steps(report: ReportData) -> list[str]:
    parts = [f'<p class="note">{_escape(note)}</p>' for note in report.notes]
    schema = summary.schema_line(report)
    if schema:
        parts.append(f"<p>The schema that most samples fit:</p><pre>{_escape(schema, summary.LONGEST_SCHEMA)}</pre>")
    exclusion = summary.exclude_line(report)
    if exclusion:
        parts.append(f"<p>To train without the bad samples:</p><pre>{_escape(exclusion)}</pre>")
    if not parts:
        return []
    return ["<h2>Next steps</h2>", *parts]


def _fields(report: ReportData) -> list[str]:
    if not report.fields:
        return []
    heading = ["<h2>Fields</h2>", '<p class="soft">Bars count samples, on a logarithmic scale.</p>']
    return heading + [_section_of_field(field) for field in report.fields]


def _section_of_field(field: FieldCharts) -> str:
    if len(field.types) > 1:
        types = ", ".join(f"{name} ({number:,})" for name, number in field.types.items())
    else:
        types = "".join(field.types)
    about = f"{types}, in {count(field.samples, 'sample')}"
    title = f'<code>{_escape(field.name)}</code> <span class="soft">{_escape(about)}</span>'
    charts = "".join(map(_chart, field.charts))
    return f'<section><h3>{title}</h3><div class="row">{charts}</div></section>'


def _chart(chart: Chart) -> str:
    low = _number(chart.low)
    high = _number(chart.high)
    caption = f"<figcaption>{_escape(chart.title)}</figcaption>"
    if len(chart.counts) < 2:
        span = low if low == high else f"{low} to {high}"
        return f'<figure>{caption}<div class="constant">{span}</div></figure>'
    svg = f'<svg role="img" width="{_CHART_WIDTH}" height="{_CHART_HEIGHT}">{_bars(chart.counts)}</svg>'
    return f'<figure>{caption}{svg}<div class="ends"><span>{low}</span><span>{high}</span></div></figure>'


def _bars(counts: list[int]) -> str:
    """Return the bars of a chart. The scale is logarithmic, so that a single sample shows beside a million."""
    width = _CHART_WIDTH / len(counts)
    tallest = max(max(counts).bit_length(), 1)
    bars = []
    for step, number in enumerate(counts):
        if number <= 0:
            continue
        height = _CHART_HEIGHT * math.log2(2 * number) / (tallest + 1)
        box = f'x="{step * width:.1f}" y="{_CHART_HEIGHT - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}"'
        bars.append(f"<rect {box}><title>{count(number, 'sample')}</title></rect>")
    return "".join(bars)


def _number(value: float) -> str:
    if abs(value) < 1e9 and float(value).is_integer():
        return f"{int(value):,}"
    return f"{value:.3g}"


def _good_samples(report: ReportData) -> list[str]:
    """Return a section of good samples, unless they are already shown beside bad ones."""
    good = _good_pictures(report)
    if not good or any(picture.findings for picture in report.pictures):
        return []
    return ["<h2>Some good samples</h2>", f'<div class="row">{_figures(good, "good")}</div>']
