"""From a finished tally to a report, which holds nothing but plain data."""

from __future__ import annotations

import collections
import functools
import math
import os
from typing import Any

import numpy as np

from .._core.census import FieldCensus
from .._core.datasets import identity, listed_file
from .._core.fields import FieldPath, field_name
from .._core.findings import Finding, amend, headline, with_others
from .._core.journal import with_source
from .._core.text import brief, count, cut, error_text
from .._report.causes import cause_of, kind_of, kinds_that_all_have
from .._report.data import Chart, FieldSummary, Picture
from .._report.report import Report
from .._schema.api import Schema
from .._schema.infer import spec_of
from .folders import Folder
from .outliers import FieldValues
from .tally import NOWHERE, STREAM, Tally
from .target import Target
from .verdict import Verdict

_BARS = 24
_MOST_FIELDS = 40
_GOOD_PICTURES = 4


def compose(target: Target, tally: Tally, verdict: Verdict, seconds: float) -> Report:
    job, dataset = target.job, target.job.dataset
    pairs = [*((NOWHERE, finding) for finding in verdict.general), *tally.findings]
    if (first_retried := tally.first_retried) is not None:
        problem = f"{count(tally.retried, 'load')} succeeded only after a transient error"
        details = (f"the first: {headline(first_retried)}",)
        pairs.append((NOWHERE, amend(first_retried, problem=problem, index=None, files=(), details=details)))
    about, notes = identity(dataset), [*tally.notes, *verdict.notes]
    root: FieldPath = ()
    if isinstance(dataset, Folder):
        about |= {"folder": dataset.root, "real_folder": os.path.realpath(dataset.root)}
        notes += filter(None, [dataset.passed_over])
        pairs += [(NOWHERE, Finding("load", f"a folder cannot be listed: {error_text(e)}")) for e in dataset.unlisted]
        if dataset.mixed:
            root = (dataset.kinds.most_common(1)[0][0],)
            notes.append(f"Each kind of file is compared with its own kind. The schema is that of the {root[0]} files.")
    findings = _one_for_each_sample(pairs, target, tally.scanned)
    spec = spec_of(tally.census, root, verdict.free_axes(root) if job.stacks else None)
    fields = [(path, field) for path, field in tally.census.fields.items() if not _is_container(field)]
    return Report(
        findings=list(findings.values()),
        schema=Schema(spec) if tally.census.fields else None,
        dataset=about,
        total=target.total,
        scanned=tally.scanned,
        seconds=round(seconds, 3),
        stopped=tally.stopped or tally.cut_short,
        notes=notes,
        fields=[_summary(path, field, tally.outliers.fields.get(path)) for path, field in fields[:_MOST_FIELDS]],
        pictures=_pictures(tally, findings, target),
        remarks=tally.outliers.remarks(functools.partial(_name, target))[:_MOST_FIELDS],
        common_keys=_common_keys(tally, dataset),
    )


def _common_keys(tally: Tally, dataset: Any) -> frozenset[str] | None:
    """Return the keys that more than a few samples have, or None if no sample has any other."""
    few = min(max(5, tally.scanned / 10), tally.scanned / 2)
    common = set(dataset.kinds) if isinstance(dataset, Folder) else set()
    seen: set[Any] = set()
    for field in tally.census.fields.values():
        samples_with: collections.Counter[Any] = collections.Counter()
        for keys, number in field.keys.items():
            samples_with.update(dict.fromkeys(keys, number))
        seen.update(samples_with)
        common.update(key for key, number in samples_with.items() if number > few)
    if seen <= common:
        return None
    return frozenset(map(brief, common))


def _one_for_each_sample(pairs: list[tuple[int, Finding]], target: Target, scanned: int) -> dict[Any, Finding]:
    """And one for each cause that names no sample. The keys begin with the position."""
    groups: dict[Any, dict[Any, Finding]] = collections.defaultdict(dict)
    for position, finding in sorted(pairs, key=lambda pair: (pair[0], pair[0] != NOWHERE and pair[1].level != "error")):
        if finding.check not in target.job.options.ignore:
            groups[position, position == NOWHERE and cause_of(finding)].setdefault(cause_of(finding), finding)
    findings: dict[Any, Finding] = {}
    named: set[str] = set()  # a sampler may draw a key twice
    for (position, cause), group in groups.items():
        first, *others = group.values()
        if first.index is None or repr(first.index) not in named:
            named.add(repr(first.index))
            findings[position, cause] = _completed(with_others(first, others), position, target)
    common = kinds_that_all_have(findings.values(), scanned)
    for place, finding in findings.items():
        if kind_of(finding) in common:
            findings[place] = amend(finding, blame="nothing")
    return findings


def _name(target: Target, position: int) -> str:
    if target.job.stream:
        return f"position {position % STREAM}" + f" of worker {position // STREAM}" * (target.job.loader_workers > 1)
    key = target.keys[position]
    file = with_source(Finding("", index=key, file=listed_file(target.job.dataset, key)), target.source).file
    return f"sample {brief(key)}" + (f" ({cut(file, 100)})" if file else "")


def _completed(finding: Finding, position: int, target: Target) -> Finding:
    finding = amend(target.job.options.enforced(amend(finding, action=None)), worker=None)
    if target.job.stream and position != NOWHERE:
        several = target.job.loader_workers > 1 or position >= STREAM
        return amend(finding, position=position % STREAM, worker=position // STREAM if several else None)
    return with_source(finding, target.source)


def _is_container(field: FieldCensus) -> bool:
    return bool(field.keys) or field.kinds.most_common(1)[0][0] == "sequence"


def _pictures(tally: Tally, findings: dict[Any, Finding], target: Target) -> list[Picture]:
    named = collections.defaultdict(list)
    for number, (position, _) in enumerate(findings):
        named[position].append(number)
    pictures, good = [], 0
    for position, png in sorted(tally.pictures.items()):
        good += position not in named
        if position in named or good <= _GOOD_PICTURES:
            label = f"position {position % STREAM}" if target.job.stream else f"sample {target.keys[position]}"
            pictures.append(Picture(label, named.get(position, []), png))
    return pictures


def _summary(path: FieldPath, field: FieldCensus, values: FieldValues | None) -> FieldSummary:
    charts = []
    if field.ranks:
        rank = field.ranks.most_common(1)[0][0]
        charts += [_chart("number of axes", field.ranks)] if len(field.ranks) > 1 else []
        charts += [_chart(f"size of axis {axis}", field.axis(rank, axis)) for axis in range(min(rank, 6))]
    if values is not None and values.lows:
        lowest, highest = -values.lowest[0][0], values.highest[0][0]
        if values.lows == values.highs:
            charts.append(_chart("value", values.lows, lowest, highest))
        else:
            charts.append(_chart("lowest value", values.lows, low=lowest))
            charts.append(_chart("highest value", values.highs, high=highest))
    types = field.dtypes or field.kinds
    return FieldSummary(field_name(path), field.count, dict(types.most_common(6)), charts)


def _chart(title: str, counts: collections.Counter[Any], low: float | None = None, high: float | None = None) -> Chart:
    """`low` and `high` are the exact ends of `counts`, whose values may have been rounded."""
    first, last = min(counts), max(counts)
    if first == last:
        exact = next((end for end in (low, high) if end is not None), first)
        return Chart(title, exact, exact if high is None else high, [counts.total()])
    whole = all(float(value).is_integer() for value in counts)
    bars = min(_BARS, math.floor(last - first) + 1) if whole else _BARS
    heights, _ = np.histogram(list(counts), bars, (first, last), weights=list(counts.values()))
    return Chart(title, first if low is None else low, last if high is None else high, heights.astype(int).tolist())
