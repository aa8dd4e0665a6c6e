"""Writes and reads JSON reports, and reads logs. docs/reference/formats.md describes both formats."""

from __future__ import annotations

import ast
import base64
import codecs
import contextlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from types import NoneType
from typing import Any, NamedTuple

from .._core import log
from .._core.findings import Finding, from_record, to_record
from .._core.text import brief, clean
from .._schema.api import Schema
from .contents import without_contents
from .data import Chart, FieldCharts, Picture, ReportData
from .summary import schema_source

FORMAT = "safeloader-report"
VERSION = 1

Identity = dict[str, Any]  # The record by which a report or a line of a log says which dataset it is about.


class StoredFile(NamedTuple):
    """What a report's file or a log holds."""

    report: ReportData
    datasets: list[Identity | None]  # The dataset that each finding is about. One log may serve several.


# Writing


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Write a file so that a reader, or a crash, finds either the old one or the whole new one."""
    data = text.encode("utf-8", "backslashreplace")
    real_path = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(real_path), f".safeloader-{uuid.uuid4().hex}.tmp")
    is_a_device = os.path.exists(real_path) and not os.path.isfile(real_path)
    try:
        if is_a_device:  # Such as /dev/stdout, which must not be replaced.
            with open(path, "wb") as file:
                file.write(data)
            return
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, real_path)
    except OSError as error:
        raise OSError(error.errno, f"the report cannot be written: {error.strerror}", os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def to_json(report: ReportData) -> str:
    """Return the text of a JSON report, without the contents of samples.

    The findings come last, one to a line, so that a file that is cut short loses only its last findings.
    """
    report = without_contents(report)
    head = {
        "format": FORMAT,
        "version": VERSION,
        "dataset": report.dataset,
        "total": report.total,
        "scanned": report.scanned,
        "seconds": report.seconds,
        "partial": report.partial,
        "stopped": report.stopped,
        "schema": schema_source(report),
        "notes": report.notes,
        "remarks": report.remarks,
        "fields": [_field_record(field) for field in report.fields],
        "pictures": [],  # Earlier releases cannot read a report without this key.
        "bad_indices": report.bad_indices,
        "finding_count": len(report.findings),
    }
    head_lines = [f'"{name}": {log.dumps(value)},' for name, value in head.items()]
    findings = ",\n".join(log.dumps(_finding_record(finding)) for finding in report.findings)
    return "\n".join(["{", *head_lines, '"findings": [', findings, "]}", ""])


def _field_record(field: FieldCharts) -> dict[str, Any]:
    return {**field._asdict(), "charts": [chart._asdict() for chart in field.charts]}


def _finding_record(finding: Finding) -> dict[str, Any]:
    """Return the fields of a finding that are known."""
    return {name: value for name, value in to_record(finding).items() if value is not None and value != ()}


# Telling a report from a log


def read(path: str | os.PathLike[str]) -> StoredFile:
    """Read a JSON report or a log. Anything else raises a `ValueError` that says what is wrong with it."""
    with open(path, "rb") as file:
        data = file.read()
    try:
        found = _parse(_decode(data))
    except RecursionError:
        raise _unreadable(path, "it is nested too deeply") from None
    except ValueError as error:
        raise _unreadable(path, clean(str(error))) from None

    # A run with no findings leaves an empty log, but no report is ever empty.
    is_empty = not found.report.dataset and not found.datasets
    if is_empty and os.fspath(path).lower().endswith(".json"):
        raise _unreadable(path, "it is empty, or cut off near its start")
    return found


def _unreadable(path: str | os.PathLike[str], reason: str) -> ValueError:
    return ValueError(f"{clean(os.fspath(path))} is not a readable safeloader report or log: {reason}")


def _decode(data: bytes) -> str:
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    decoder = codecs.getincrementaldecoder(encoding)()  # Unlike `bytes.decode`, it allows a last character that is cut.
    try:
        return decoder.decode(data)
    except UnicodeError as error:
        raise ValueError(f"it is not UTF-8 text (byte {getattr(error, 'start', 0)})") from None


def _parse(text: str) -> StoredFile:
    lines = _split_lines(text)
    first_line = next(filter(None, lines), "")
    if _begins_as_a_log(first_line):
        return _read_log(lines)
    if first_line.startswith("<"):
        raise ValueError("it is HTML, and only the .json form of a report can be read back")

    # A log may also have been through a tool that sorts its keys, or spreads its one record over several lines.
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if first_line.startswith("{") and f'"{log.FORMAT}"' in first_line:
            return _read_log(lines)
        document = _complete_a_cut_report(list(filter(None, lines)))
        if document is None:
            raise ValueError(f"it is not JSON, or is damaged at line {error.lineno}") from None
    if isinstance(document, dict) and document.get("format") == log.FORMAT:
        return _read_log([json.dumps(document)])
    return _read_report(document)


def _split_lines(text: str) -> list[str]:
    """Split at line ends only. `splitlines` also splits at characters that a file name may hold."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return [line.strip().lstrip("\ufeff") for line in text.split("\n")]


def _begins_as_a_log(first_line: str) -> bool:
    """Return True for the first line of a log as we write it, even if that is cut off or empty."""
    start = f'{{"format": "{log.FORMAT}"'
    if first_line.startswith(start):
        return True
    if first_line == "{":  # A report begins so.
        return False
    return start.startswith(first_line.removesuffix(log.CUT_OFF))


def _complete_a_cut_report(lines: list[str]) -> dict[str, Any] | None:
    """Return the document, if all that is wrong with it is that its end is cut off."""
    for kept in (lines, lines[:-1]):
        text = "\n".join(kept).removesuffix(",")
        for ending in ("}", "]}"):
            try:
                document = json.loads(text + ending)
            except json.JSONDecodeError:
                continue
            if isinstance(document, dict) and "findings" in document:
                return document
    return None


# Reading a report


def _read_report(document: Any) -> StoredFile:
    _check_version(document, FORMAT, VERSION)
    findings = [from_record(record) for record in _get_list(document, "findings", dict)]
    stopped = _get(document, "stopped", str, NoneType)
    lost = _get(document, "finding_count", int) - len(findings)
    if lost > 0:
        stopped = f"its file has lost {lost:,} of its findings"
    schema = _read_schema(_get(document, "schema", str, NoneType))
    identity = _read_identity(document)
    report = ReportData(
        findings=findings,
        schema=schema,
        dataset=identity or {},
        total=_get(document, "total", int, NoneType),
        scanned=_get(document, "scanned", int),
        seconds=_get(document, "seconds", int, float),
        stopped=stopped,
        notes=_get_list(document, "notes", str),
        fields=[_read_field(record) for record in _get_list(document, "fields", dict)],
        pictures=[_read_picture(record) for record in _get_list(document, "pictures", dict)],
    )
    if "remarks" in document:  # Older files lack them.
        report.remarks = _get_list(document, "remarks", str)
    return StoredFile(report, [identity] * len(findings))


def _read_schema(source: str | None) -> Schema | None:
    if source is None:
        return None
    try:
        return Schema(ast.literal_eval(source))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise ValueError(f"'schema' holds {brief(source)}") from None


def _read_field(record: Any) -> FieldCharts:
    charts = [_read_chart(chart) for chart in _get_list(record, "charts", dict)]
    types = _get(record, "types", dict)
    for number in types.values():
        _check_type(number, "types", int)
    return FieldCharts(_get(record, "name", str), _get(record, "samples", int), types, charts)


def _read_chart(record: Any) -> Chart:
    return Chart(
        title=_get(record, "title", str),
        low=_get(record, "low", int, float),
        high=_get(record, "high", int, float),
        counts=_get_list(record, "counts", int),
    )


def _read_picture(record: Any) -> Picture:
    return Picture(
        label=_get(record, "label", str),
        findings=_get_list(record, "findings", int),
        png=base64.b64decode(_get(record, "png", str)),
    )


# Reading a log


def _read_log(lines: list[str]) -> StoredFile:
    """Return a log's findings as a report in which nothing has been scanned."""
    findings = []
    datasets = []
    for finding, identity in _log_entries(lines):
        findings.append(finding)
        datasets.append(identity)
    first_dataset = next(filter(None, datasets), {})
    report = ReportData(
        findings=findings,
        schema=None,
        dataset=first_dataset,
        total=first_dataset.get("length"),
        scanned=0,
        seconds=0.0,
        stopped=None,
        notes=[],
        fields=[],
        pictures=[],
    )
    return StoredFile(report, datasets)


def _log_entries(lines: list[str]) -> Iterator[tuple[Finding, Identity | None]]:
    """Yield each finding with its dataset. A line that a killed run has left unfinished is passed over."""
    last = max((number for number, line in enumerate(lines, 1) if line), default=0)
    for number, line in enumerate(lines, 1):
        if not line or line.endswith(log.CUT_OFF.strip()):
            continue
        try:
            yield _read_log_line(line)
        except json.JSONDecodeError as error:
            if number != last or not _is_unfinished(line, error):
                raise ValueError(f"line {number} is not JSON ({error.msg})") from None
        except ValueError as error:
            raise ValueError(f"in line {number}, {error}") from None


def _read_log_line(line: str) -> tuple[Finding, Identity | None]:
    record = json.loads(line)
    _check_version(record, log.FORMAT, log.VERSION)
    if not record.get("ranked") and not record.get("rank"):  # A run of one process is logged as rank 0.
        record["rank"] = None
    return from_record(record), _read_identity(record)


def _is_unfinished(line: str, error: json.JSONDecodeError) -> bool:
    """Return True if the line is the start of a record, and is not damaged in any other way."""
    if not line.startswith("{"):
        return False
    if not line.endswith("}"):
        return True
    return error.pos >= len(line) or error.msg.startswith("Unterminated")


# What both formats share. A file may hold anything, so each value is checked as it is taken.


def _check_version(record: Any, format_name: str, newest: int) -> None:
    if not isinstance(record, dict) or record.get("format") != format_name:
        raise ValueError(f'it has no "format": "{format_name}"')
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {brief(version)}")
    if version > newest:
        reason = f"its format version is {version}, and this safeloader reads up to {newest}"
        raise ValueError(f"{reason}: upgrade safeloader")


def _read_identity(record: dict[str, Any]) -> Identity | None:
    identity: Identity | None = _get(record, "dataset", dict, NoneType)
    if not identity:
        return None
    _get(identity, "length", int, NoneType)
    _get(identity, "split", int, NoneType)
    return identity


def _get(record: Any, name: str, *types: type) -> Any:
    """Return `record[name]`. Raises `ValueError` if it is missing, or is of none of the `types`."""
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing")
    _check_type(record[name], name, *types)
    return record[name]


def _get_list(record: Any, name: str, item_type: type) -> list[Any]:
    items: list[Any] = _get(record, name, list)
    for item in items:
        _check_type(item, name, item_type)
    return items


def _check_type(value: Any, name: str, *types: type) -> None:
    is_not_finite = type(value) is float and not math.isfinite(value)
    if type(value) not in types or is_not_finite:
        raise ValueError(f"{name!r} holds {brief(value)}")
