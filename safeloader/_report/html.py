"""A report as one self-contained page, with no script. Everything that a user made passes through `_text`."""

from __future__ import annotations

import base64
import html
import math
from importlib import resources

from .._core.findings import Finding, headline, location, names_a_sample
from .._core.text import brief, clean, count
from . import summary
from .causes import Cause, causes
from .data import Chart, FieldSummary, Picture, ReportData

_MOST_CAUSES = 50
_EXAMPLES = 5
_PICTURES = 4
_ROWS_IN_A_PAGE, _ROWS_IN_A_NOTEBOOK = 10_000, 200
_NOTHING_FROM_OUTSIDE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WIDTH, _HEIGHT = 168, 44


def _text(value: str, limit: int = 1200) -> str:
    return html.escape(clean(value, limit))


def page(report: ReportData) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_FROM_OUTSIDE}">'
        f"<title>safeloader: {_text(summary.subject(report))}</title></head>\n"
        f'<body style="margin:0">{fragment(report, _ROWS_IN_A_PAGE)}</body></html>\n'
    )


def fragment(report: ReportData, rows: int = _ROWS_IN_A_NOTEBOOK) -> str:
    grouped = causes(report.findings)
    state = "error" if any(cause.is_error for cause in grouped) else "warning" if grouped or report.partial else "clean"
    verdict = summary.verdict(report)
    parts = [
        f'<h1 class="{state}">{_text(verdict[0].upper() + verdict[1:])}</h1>',
        f'<p class="soft">{_text(summary.subject(report))}, scanned in {report.seconds:,.1f} s</p>',
    ]
    if notice := summary.partial_notice(report):
        parts.append(f'<p class="notice">{_text(notice)}</p>')
    good = [picture for picture in report.pictures if not picture.findings][:_PICTURES]
    shown = {id(report.findings[n]): p for p in report.pictures for n in p.findings if 0 <= n < len(report.findings)}
    parts += ["<h2>Causes</h2>"] if grouped else []
    for cause in grouped[:_MOST_CAUSES]:
        bad = [shown[id(finding)] for finding in cause.findings if id(finding) in shown][:_PICTURES]
        parts.append(_cause(cause, bad, good, max(rows * len(cause.findings) // len(report.findings), 50)))
    if rest := [finding for cause in grouped[_MOST_CAUSES:] for finding in cause.findings]:
        parts.append(
            f"<section><h3>{count(len(grouped) - _MOST_CAUSES, 'more cause')}</h3>{_listing(rest, rows)}</section>"
        )
    if report.remarks:
        items = "".join(f"<li>{_text(line)}</li>" for line in report.remarks)
        parts += [
            "<h2>Outliers</h2>",
            '<p class="soft">They may be right, and are not findings.</p>',
            f"<ul>{items}</ul>",
        ]
    parts += _next_steps(report)
    if report.fields:
        parts += ["<h2>Fields</h2>", '<p class="soft">Bars count samples, on a logarithmic scale.</p>']
        parts += map(_field, report.fields)
    if good and not any(picture.findings for picture in report.pictures):
        parts += ["<h2>Some good samples</h2>", f'<div class="row">{_figures(good, "good")}</div>']
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return f'<style>{style}</style>\n<div class="safeloader"><main>\n' + "\n".join(parts) + "\n</main></div>"


def _next_steps(report: ReportData) -> list[str]:
    parts = [f'<p class="note">{_text(note)}</p>' for note in report.notes]
    if schema := summary.schema_line(report):
        parts.append(f"<p>The schema that most samples fit:</p><pre>{_text(schema, 20_000)}</pre>")
    if line := summary.exclude_line(report):
        parts.append(f"<p>To train without the bad samples:</p><pre>{_text(line)}</pre>")
    return ["<h2>Next steps</h2>", *parts] if parts else []


def _cause(cause: Cause, bad: list[Picture], good: list[Picture], rows: int) -> str:
    first = cause.findings[0]
    parts = [f"<h3>{_text(cause.title)}</h3>"]
    parts.append(_listing(cause.findings, rows) if names_a_sample(first) else f"<p>{_text(headline(first))}</p>")
    parts.append(f"<dl>{''.join(f'<dt>{label}</dt><dd>{_text(line)}</dd>' for label, line in cause.remarks)}</dl>")
    if bad:
        parts.append(f'<div class="row">{_figures(bad, "bad")}{_figures(good, "good")}</div>')
    return f'<section class="{"error" if cause.is_error else "warning"}">{"".join(parts)}</section>'


def _listing(findings: list[Finding], rows: int) -> str:
    listing, rest = _table(findings[:_EXAMPLES]), findings[_EXAMPLES:]
    if rest:
        left = f'<p class="soft">{len(rest) - rows:,} more are in the JSON report.</p>' if len(rest) > rows else ""
        listing += f"<details><summary>{len(rest):,} more</summary>{_table(rest[:rows])}{left}</details>"
    return listing


def _table(findings: list[Finding]) -> str:
    has_files = any(finding.file or finding.files for finding in findings)
    rows = []
    for finding in findings:
        place = "" if finding.position is None else f"position {finding.position}"
        cells = [f'<td class="index">{_text(place if finding.index is None else brief(finding.index))}</td>']
        cells += [f'<td class="file">{_text(location(finding) or ", ".join(finding.files))}</td>'] * has_files
        rows.append(f"<tr>{''.join(cells)}<td>{_text(finding.problem)}</td></tr>\n")
    return f"<table>{''.join(rows)}</table>"


def _figures(pictures: list[Picture], quality: str) -> str:
    return "".join(
        f'<figure class="{quality}"><img alt="{_text(picture.label, 60)}" '
        f'src="data:image/png;base64,{base64.b64encode(picture.png).decode()}">'
        f"<figcaption>{quality}: {_text(picture.label, 60)}</figcaption></figure>"
        for picture in pictures
    )


def _field(field: FieldSummary) -> str:
    types = ", ".join(name + (f" ({number:,})" if len(field.types) > 1 else "") for name, number in field.types.items())
    about = f"{types}, in {count(field.samples, 'sample')}"
    title = f'<code>{_text(field.name)}</code> <span class="soft">{_text(about)}</span>'
    return f'<section><h3>{title}</h3><div class="row">{"".join(map(_chart, field.charts))}</div></section>'


def _number(value: float) -> str:
    return f"{int(value):,}" if abs(value) < 1e9 and float(value).is_integer() else f"{value:.3g}"


def _chart(chart: Chart) -> str:
    low, high = _number(chart.low), _number(chart.high)
    caption = f"<figcaption>{_text(chart.title)}</figcaption>"
    if len(chart.counts) < 2:
        return f'<figure>{caption}<div class="constant">{low if low == high else f"{low} to {high}"}</div></figure>'
    step, tallest = _WIDTH / len(chart.counts), max(chart.counts).bit_length() or 1
    bars = [
        f'<rect x="{place * step:.1f}" y="{_HEIGHT - height:.1f}" width="{step - 1:.1f}" height="{height:.1f}">'
        f"<title>{count(number, 'sample')}</title></rect>"
        for place, number in enumerate(chart.counts)
        if number > 0
        for height in [_HEIGHT * math.log2(2 * number) / (tallest + 1)]
    ]
    svg = f'<svg role="img" width="{_WIDTH}" height="{_HEIGHT}">{"".join(bars)}</svg>'
    return f'<figure>{caption}{svg}<div class="ends"><span>{low}</span><span>{high}</span></div></figure>'
