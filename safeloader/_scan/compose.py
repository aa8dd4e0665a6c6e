"""Makes the report from the results of a finished scan. The report holds nothing but plain data."""

from __future__ import annotations

import collections
import functools
import math
import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from .._checks.finite import ENFORCE
from .._core.census import FieldCensus
from .._core.fields import FieldPath, field_name
from .._core.findings import Finding, amend, headline, with_others
from .._core.identity import identity
from .._core.journal import with_source
from .._core.listing import listed_file
from .._core.text import brief, count, cut, error_text
from .._diagnose.advice import ADVICE_TO_LEAVE_OUT
from .._report.data import HIGHEST_VALUE, LOWEST_VALUE, VALUE, Chart, FieldCharts, Picture
from .._report.groups import group_key, kind_of, kinds_that_all_have
from .._report.report import Report
from .._schema.api import Schema
from .._schema.infer import spec_of
from .folders import Folder
from .inputs import ScanInput
from .oddities import Oddities
from .outliers import FieldValues
from .results import NOWHERE, STREAM, ScanResults

_MOST_FIELDS = 40
_MOST_REMARKS = 40
_MOST_TYPES = 6
_MOST_AXES = 6
_BARS = 24
_GOOD_PICTURES = 4
_FEW_SAMPLES = 5


def compose_report(scan_input: ScanInput, results: ScanResults, oddities: Oddities, seconds: float) -> Report:
    """Return the report of a scan that has taken so many `seconds`."""
    dataset = scan_input.settings.dataset
    placed = _one_finding_for_each_sample(_all_findings(dataset, results, oddities), scan_input)
    findings = [_complete(finding, position, scan_input) for position, finding in placed]
    remarks = results.outliers.remarks(functools.partial(_name_sample, scan_input))[:_MOST_REMARKS]
    return Report(
        findings=_without_blame_for_common_faults(findings, results.scanned),
        schema=_usual_schema(scan_input, results, oddities),
        dataset=_describe_dataset(dataset),
        total=scan_input.total,
        scanned=results.scanned,
        seconds=round(seconds, 3),
        stopped=results.stopped or results.cut_short,
        notes=[*results.notes, *oddities.notes, *_notes_on_a_folder(dataset)],
        fields=_summarise_fields(results),
        pictures=_pictures(scan_input, results, [position for position, _ in placed]),
        remarks=[remark.text for remark in remarks],
        remarks_without_values={remark.text: remark.without_values for remark in remarks},
        common_keys=_common_keys(dataset, results),
    )


# The findings


def _all_findings(dataset: Any, results: ScanResults, oddities: Oddities) -> list[tuple[int, Finding]]:
    """Return every finding of the scan with its position, which is `NOWHERE` if it is about the whole dataset."""
    placed = [(NOWHERE, finding) for finding in oddities.general]
    placed += _with_shared_nan_as_one(results)
    if results.first_retried is not None:
        problem = f"{count(results.retried, 'load')} succeeded only after a transient error"
        details = (f"the first: {headline(results.first_retried)}",)
        placed.append((NOWHERE, amend(results.first_retried, problem=problem, index=None, files=(), details=details)))
    if isinstance(dataset, Folder):
        for error in dataset.listing_errors:
            placed.append((NOWHERE, Finding("load", f"a folder cannot be listed: {error_text(error)}")))
    return placed


def _with_shared_nan_as_one(results: ScanResults) -> list[tuple[int, Finding]]:
    """Return the results' findings, with one about the dataset for NaN that all samples have in the same place."""
    general = []
    explained: dict[str | None, set[int]] = {}  # The positions of the samples that have no other NaN, by field.
    for path, shared in results.shared_nans.items():
        positions = shared.samples_with_no_other()
        if positions and shared.samples == results.census.fields[()].count > 1:
            general.append((NOWHERE, shared.fault("every sample has", path).finding))
            explained[field_name(path)] = positions

    others = []
    for position, finding in results.findings:
        if finding.check != "non-finite" or position not in explained.get(finding.field, ()):
            others.append((position, finding))
    return general + others


def _one_finding_for_each_sample(placed: list[tuple[int, Finding]], scan_input: ScanInput) -> list[tuple[int, Finding]]:
    """Return the distinct findings about the whole dataset, and then one for each sample, by position.

    A sample's first error stands for it, and mentions the sample's other faults.
    """
    by_position: dict[int, dict[Hashable, Finding]] = collections.defaultdict(dict)
    for position, finding in sorted(placed, key=_reporting_order):
        if finding.check not in scan_input.settings.options.ignore:
            file = finding.file if position == NOWHERE else None  # The streams of two workers may each fail.
            by_position[position].setdefault((group_key(finding), file), finding)

    merged = [(NOWHERE, finding) for finding in by_position.pop(NOWHERE, {}).values()]
    for position, findings in by_position.items():
        first, *others = findings.values()
        merged.append((position, with_others(first, others)))

    distinct = []
    named: set[str] = set()
    for position, finding in merged:
        if finding.index is None or repr(finding.index) not in named:  # A sampler may draw a key twice.
            named.add(repr(finding.index))
            distinct.append((position, finding))
    return distinct


def _reporting_order(placed: tuple[int, Finding]) -> tuple[int, bool]:
    position, finding = placed
    is_a_samples_warning = position != NOWHERE and finding.level != "error"
    return position, is_a_samples_warning


def _complete(finding: Finding, position: int, scan_input: ScanInput) -> Finding:
    """Return a finding as a report has it: enforced, with no loader's action, and with its file or stream position."""
    settings = scan_input.settings
    finding = settings.options.enforced(amend(finding, action=None))
    if not settings.stream or position == NOWHERE:
        return with_source(amend(finding, worker=None), scan_input.source)
    worker, place_in_stream = divmod(position, STREAM)
    if worker == 0 and settings.loader_workers <= 1:
        return amend(finding, position=place_in_stream, worker=None)
    return amend(finding, position=place_in_stream, worker=worker)


def _without_blame_for_common_faults(findings: list[Finding], scanned: int) -> list[Finding]:
    """Blame no sample for a fault that every sample has, and give no advice to leave one out."""
    common = kinds_that_all_have(findings, scanned)
    cleared = []
    for finding in findings:
        if kind_of(finding) in common:
            advice = tuple(line for line in finding.help if line not in ADVICE_TO_LEAVE_OUT and line != ENFORCE)
            finding = amend(finding, blame="nothing", help=advice)
        cleared.append(finding)
    return cleared


# The dataset


def _describe_dataset(dataset: Any) -> dict[str, Any]:
    about = identity(dataset)
    if isinstance(dataset, Folder):
        about["folder"] = dataset.root
        about["real_folder"] = os.path.realpath(dataset.root)
    return about


def _main_kind(folder: Folder) -> str:
    kind, _ = folder.kinds.most_common(1)[0]
    return kind


def _notes_on_a_folder(dataset: Any) -> list[str]:
    if not isinstance(dataset, Folder):
        return []
    notes = []
    unread = dataset.note_on_unread_files()
    if unread:
        notes.append(unread)
    if dataset.mixed:
        kind = _main_kind(dataset)
        notes.append(f"Each kind of file is compared with its own kind. The schema is that of the {kind} files.")
    return notes


def _usual_schema(scan_input: ScanInput, results: ScanResults, oddities: Oddities) -> Schema | None:
    """Return the schema that most samples fit, or None if no sample has loaded."""
    if not results.census.fields:
        return None
    dataset = scan_input.settings.dataset
    root: FieldPath = ()
    if isinstance(dataset, Folder) and dataset.mixed:
        root = (_main_kind(dataset),)
    if not scan_input.settings.stacks:  # A custom collate may take every size that occurs.
        return Schema(spec_of(results.census, root, None))
    return Schema(spec_of(results.census, root, oddities.free_axes(root)))


def _common_keys(dataset: Any, results: ScanResults) -> frozenset[str] | None:
    """Return the keys that more than a few samples have, in quotes, or None if no sample has any other key."""
    few = min(max(_FEW_SAMPLES, results.scanned / 10), results.scanned / 2)
    seen: set[Any] = set()
    common: set[Any] = set()
    if isinstance(dataset, Folder):
        common.update(dataset.kinds)
    # The census has room for only so many fields, and so many sets of keys. Either may show that a key is common.
    for path, field in results.census.fields.items():
        if path and field.count > few:
            common.add(path[-1])
        samples_by_key: collections.Counter[Any] = collections.Counter()
        for keys, number in field.keys.items():
            samples_by_key.update(dict.fromkeys(keys, number))
        seen.update(samples_by_key)
        common.update(key for key, number in samples_by_key.items() if number > few)
    if seen <= common:
        return None
    return frozenset(map(brief, common))


# Samples


def _name_sample(scan_input: ScanInput, position: int) -> str:
    """Return the words for a sample in a remark, such as "sample 7 (cats/7.png)"."""
    settings = scan_input.settings
    if settings.stream:
        worker, place_in_stream = divmod(position, STREAM)
        if settings.loader_workers > 1:
            return f"position {place_in_stream} of worker {worker}"
        return f"position {place_in_stream}"
    key = scan_input.keys[position]
    listed = Finding("", index=key, file=listed_file(settings.dataset, key))
    file = with_source(listed, scan_input.source).file
    if file:
        return f"sample {brief(key)} ({cut(file, 100)})"
    return f"sample {brief(key)}"


def _pictures(scan_input: ScanInput, results: ScanResults, positions_of_findings: list[int]) -> list[Picture]:
    """Return the pictures of the samples that have a finding, and of the first few that have none."""
    numbers_by_position = collections.defaultdict(list)
    for number, position in enumerate(positions_of_findings):
        numbers_by_position[position].append(number)
    good = [position for position in sorted(results.pictures) if position not in numbers_by_position]
    left_out = set(good[_GOOD_PICTURES:])

    pictures = []
    for position, png in sorted(results.pictures.items()):
        if position in left_out:
            continue
        if scan_input.settings.stream:
            label = f"position {position % STREAM}"
        else:
            label = f"sample {scan_input.keys[position]}"
        pictures.append(Picture(label, numbers_by_position[position], png))
    return pictures


# Fields and their charts


def _summarise_fields(results: ScanResults) -> list[FieldCharts]:
    leaves = [(path, field) for path, field in results.census.fields.items() if not _is_container(field)]
    summaries = []
    for path, field in leaves[:_MOST_FIELDS]:
        charts = _charts_of_shapes(field) + _charts_of_values(results.outliers.fields.get(path))
        types = field.dtypes or field.kinds
        summaries.append(FieldCharts(field_name(path), field.count, dict(types.most_common(_MOST_TYPES)), charts))
    return summaries


def _is_container(field: FieldCensus) -> bool:
    commonest_kind, _ = field.kinds.most_common(1)[0]
    return bool(field.keys) or commonest_kind == "sequence"


def _charts_of_shapes(field: FieldCensus) -> list[Chart]:
    """Return a chart for each axis of the samples that have the commonest number of axes."""
    if not field.ranks:
        return []
    charts = []
    if len(field.ranks) > 1:
        charts.append(_chart("number of axes", field.ranks))
    rank, _ = field.ranks.most_common(1)[0]
    for axis in range(min(rank, _MOST_AXES)):
        charts.append(_chart(f"size of axis {axis}", field.axis(rank, axis)))
    return charts


def _charts_of_values(values: FieldValues | None) -> list[Chart]:
    if values is None or not values.lows:
        return []
    lowest, highest = values.extremes()
    if values.lows == values.highs:  # Each sample has a single value.
        return [_chart(VALUE, values.lows, lowest, highest)]
    return [_chart(LOWEST_VALUE, values.lows, low=lowest), _chart(HIGHEST_VALUE, values.highs, high=highest)]


def _chart(title: str, counts: collections.Counter[Any], low: float | None = None, high: float | None = None) -> Chart:
    """Return the histogram of `counts`. Its values may have been rounded, and `low` and `high` are the exact ends."""
    first = min(counts)
    last = max(counts)
    if first == last:
        known_ends = [end for end in (low, high) if end is not None] or [first]
        return Chart(title, known_ends[0], known_ends[-1], [counts.total()])

    bars = _BARS
    if all(float(value).is_integer() for value in counts):
        bars = min(_BARS, math.floor(last - first) + 1)
    heights, _ = np.histogram(list(counts), bars, (first, last), weights=list(counts.values()))
    if low is None:
        low = first
    if high is None:
        high = last
    return Chart(title, low, high, heights.astype(int).tolist())
