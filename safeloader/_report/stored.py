"""Writing and reading reports, and reading logs. docs/formats.md describes both formats."""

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
from typing import Any, NamedTuple

from .._core import log
from .._core.findings import Finding, from_record, to_record
from .._core.text import brief, clean
from .._schema.api import Schema
from .._schema.specs import source_of
from .contents import without_contents
from .data import Chart, FieldSummary, Picture, ReportData

FORMAT = "safeloader-report"
VERSION = 1

_FINDINGS = '"findings": ['


class Stored(NamedTuple):
    contents: dict[str, Any]  # the arguments of `Report`
    datasets: list[dict[str, Any] | None]  # the one that each finding is about


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    data = text.encode("utf-8", "backslashreplace")
    real = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(real), f".safeloader-{uuid.uuid4().hex}.tmp")
    try:
        if os.path.exists(real) and not os.path.isfile(real):  # such as /dev/stdout, which must not be replaced
            with open(path, "wb") as file:
                file.write(data)
            return
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, real)
    except OSError as error:
        raise OSError(error.errno, f"the report cannot be written: {error.strerror}", os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def to_json(report: ReportData) -> str:
    """One finding to a line, and the findings last, so that a file that is cut short loses only its end."""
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
        "schema": report.schema and source_of(report.schema._spec),
        "notes": report.notes,
        "remarks": report.remarks,
        "fields": [{**field._asdict(), "charts": [c._asdict() for c in field.charts]} for field in report.fields],
        "pictures": [],
        "bad_indices": report.bad_indices,
        "finding_count": len(report.findings),
    }
    records = (
        {name: v for name, v in to_record(finding).items() if v is not None and v != ()} for finding in report.findings
    )
    lines = ["{", *(f'"{name}": {log.dumps(value)},' for name, value in head.items()), _FINDINGS]
    return "\n".join([*lines, ",\n".join(map(log.dumps, records)), "]}", ""])


def read(path: str | os.PathLike[str]) -> Stored:
    with open(path, "rb") as file:
        data = file.read()
    try:
        found = _parse(_decode(data))
        # A run with no findings leaves an empty log, but no report is ever empty.
        if not (found.contents["dataset"] or found.datasets) and os.fspath(path).lower().endswith(".json"):
            raise ValueError("it is empty, or cut off near its start")
        return found
    except (ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else clean(str(error))
        raise ValueError(f"{clean(os.fspath(path))} is not a readable safeloader report or log: {why}") from None


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)  # which allows a last character that is cut
    except UnicodeError as error:
        raise ValueError(f"it is not UTF-8 text (byte {getattr(error, 'start', 0)})") from None


def _parse(text: str) -> Stored:
    # Not `splitlines`, which also splits at characters that a file name may hold.
    lines = [line.strip().lstrip("\ufeff") for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]
    first = next((line for line in lines if line), "")
    log_start = f'{{"format": "{log.FORMAT}"'
    if first.startswith(log_start) or (first != "{" and log_start.startswith(first.removesuffix(log.CUT_OFF))):
        return _from_log(lines)
    if first.startswith("<"):
        raise ValueError("it is HTML, and only the .json form of a report can be read back")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if first.startswith("{") and f'"{log.FORMAT}"' in first:
            return _from_log(lines)
        document = _mended([line for line in lines if line])
        if document is None:
            raise ValueError(f"it is not JSON, or is damaged at line {error.lineno}") from None
    if isinstance(document, dict) and document.get("format") == log.FORMAT:
        return _from_log([json.dumps(document)])
    return _from_report(document)


def _mended(lines: list[str]) -> Any:
    """The document, if all that is wrong is that its last line is cut off."""
    for kept in (lines, lines[:-1]):
        for ending in ("}", "]}"):
            with contextlib.suppress(json.JSONDecodeError):
                document = json.loads("\n".join(kept).removesuffix(",") + ending)
                if isinstance(document, dict) and "findings" in document:
                    return document
    return None


def _check_version(record: Any, name: str, known: int) -> None:
    if not isinstance(record, dict) or record.get("format") != name:
        raise ValueError(f'it has no "format": "{name}"')
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {brief(version)}")
    if version > known:
        raise ValueError(
            f"its format version is {version}, and this safeloader reads up to {known}: upgrade safeloader"
        )


def _get(record: Any, name: str, *types: type | None) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing")
    return _typed(record[name], name, *types)


def _typed(value: Any, name: str, *types: type | None) -> Any:
    if (None if value is None else type(value)) not in types or (type(value) is float and not math.isfinite(value)):
        raise ValueError(f"{name!r} holds {brief(value)}")
    return value


def _items(record: Any, name: str, cls: type) -> list[Any]:
    return [_typed(item, name, cls) for item in _get(record, name, list)]


def _dataset(record: dict[str, Any]) -> dict[str, Any] | None:
    about = _get(record, "dataset", dict, None)
    for name in ("length", "split") if about else ():
        _get(about, name, int, None)
    return about or None


def _field(record: Any) -> FieldSummary:
    charts = [
        Chart(_get(c, "title", str), _get(c, "low", int, float), _get(c, "high", int, float), _items(c, "counts", int))
        for c in _items(record, "charts", dict)
    ]
    types = {name: _typed(number, "types", int) for name, number in _get(record, "types", dict).items()}
    return FieldSummary(_get(record, "name", str), _get(record, "samples", int), types, charts)


def _schema(source: str | None) -> Schema | None:
    try:
        return None if source is None else Schema(ast.literal_eval(source))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise ValueError(f"'schema' holds {brief(source)}") from None


def _from_report(document: Any) -> Stored:
    _check_version(document, FORMAT, VERSION)
    findings = [from_record(record) for record in _items(document, "findings", dict)]
    stopped, lost = _get(document, "stopped", str, None), _get(document, "finding_count", int) - len(findings)
    contents = {
        "findings": findings,
        "schema": _schema(_get(document, "schema", str, None)),
        "dataset": _dataset(document) or {},
        "total": _get(document, "total", int, None),
        "scanned": _get(document, "scanned", int),
        "seconds": _get(document, "seconds", int, float),
        "stopped": f"its file has lost {lost:,} of its findings" if lost > 0 else stopped,
        "notes": _items(document, "notes", str),
        "remarks": _items(document, "remarks", str) if "remarks" in document else [],
        "fields": [_field(record) for record in _items(document, "fields", dict)],
        "pictures": [
            Picture(_get(each, "label", str), _items(each, "findings", int), base64.b64decode(_get(each, "png", str)))
            for each in _items(document, "pictures", dict)
        ],
    }
    return Stored(contents, [contents["dataset"] or None] * len(findings))


def _records(lines: list[str]) -> Iterator[tuple[Finding, dict[str, Any] | None]]:
    last = max((number for number, line in enumerate(lines, 1) if line), default=0)
    for number, line in enumerate(lines, 1):
        if not line or line.endswith(log.CUT_OFF.strip()):
            continue
        try:
            record = json.loads(line)
            _check_version(record, log.FORMAT, log.VERSION)
            ranked = record.get("ranked") or record.get("rank")  # a run of one process is logged as rank 0
            yield from_record(record if ranked else {**record, "rank": None}), _dataset(record)
        except json.JSONDecodeError as error:
            unfinished = not line.endswith("}") or error.pos >= len(line) or error.msg.startswith("Unterminated")
            if not (number == last and line.startswith("{") and unfinished):
                raise ValueError(f"line {number} is not JSON ({error.msg})") from None
        except ValueError as error:
            raise ValueError(f"in line {number}, {error}") from None


def _from_log(lines: list[str]) -> Stored:
    records = list(_records(lines))
    findings, datasets = [finding for finding, _ in records], [dataset for _, dataset in records]
    about = next(filter(None, datasets), {})
    contents: dict[str, Any] = {"findings": findings, "schema": None, "dataset": about, "total": about.get("length")}
    contents |= {"scanned": 0, "seconds": 0.0, "stopped": None, "notes": [], "fields": [], "pictures": []}
    return Stored(contents, datasets)
