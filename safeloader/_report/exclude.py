"""`exclude`: a dataset without the samples that a report or a log proves bad."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from .._core.datasets import identity, is_table, plain_key, without_subsets
from .._core.findings import Finding
from .._core.text import brief, clean
from . import stored
from .folders import without_bad_files
from .proven import does_not_fit, judge, notice, say_what_was_kept, suspects_among
from .recheck import Result
from .report import Report
from .staleness import changed_file

_T = TypeVar("_T")


class _Part(NamedTuple):
    """The findings about one dataset. A log may have several parts."""

    about: dict[str, Any]
    findings: list[Finding]


class _Level(NamedTuple):
    """A dataset, or one inside it, with the keys there of the outermost one's samples."""

    dataset: Any
    keys: Sequence[Any]


@overload
def exclude(dataset: Dataset[_T], report_or_path: Report | str | os.PathLike[str]) -> Subset[_T]: ...
@overload
def exclude(dataset: Any, report_or_path: Report | str | os.PathLike[str]) -> Any: ...
def exclude(dataset: Any, report_or_path: Report | str | os.PathLike[str]) -> Any:
    """The dataset without the samples that a report, a saved report or a `SAFELOADER_LOG` proves bad.

    The result is a `Subset`, or a `datasets.Dataset` if `dataset` is one. `dataset` may be a split of the one that was
    scanned. The named samples are loaded again, and `ValueError` is raised if the report no longer fits them.
    """
    _check_that_it_has_indices(dataset)
    parts, stopped = _read(report_or_path)
    if stopped:
        notice(f"the report is partial, so bad samples may remain: {stopped}")
    kept = list(range(len(dataset)))
    if not parts:
        return _only(dataset, kept)
    if parts[0].about.get("folder"):
        return _only(dataset, without_bad_files(dataset, kept, *parts[0]))

    match = _take_match(parts, dataset, kept) or _take_match(parts, dataset, kept, loosely=True)
    if match is None:
        raise _misfit(parts[0].about, identity(dataset))
    while match is not None:
        part, level = match
        bad = _bad_keys(part, level)
        kept = [place for place, key in zip(kept, level.keys) if key not in bad]
        match = _take_match(parts, dataset, kept)
    return _only(dataset, kept)


def _check_that_it_has_indices(dataset: Any) -> None:
    refusal = f"exclude takes a dataset with indices, not a {type(dataset).__name__}"
    if isinstance(dataset, DataLoader):
        raise TypeError(f"{refusal}: pass loader.dataset")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f'{refusal}: for a stream, use on_error="drop"')


def _only(dataset: Any, places: list[int]) -> Any:
    return dataset.select(places) if is_table(dataset) else Subset(dataset, places)


def _read(given: Any) -> tuple[list[_Part], str | None]:
    """The parts of a report or a log, and why it is partial."""
    if isinstance(given, Report) and (given.scanned or given.path is None):
        return [_Part(given.dataset, [each for each in given.findings if each.index is not None])], given.stopped
    path = given.path if isinstance(given, Report) else given
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"exclude takes a Report, or the path of a JSON report or a log; got {brief(given)}")
    contents, datasets = stored.read(path)
    parts: dict[str, _Part] = {}
    if contents["scanned"]:
        parts[repr(contents["dataset"])] = _Part(contents["dataset"], [])
    for finding, about in zip(contents["findings"], datasets):
        has_recovered = finding.check == "worker-stalled" and finding.level == "warning"
        if about and finding.index is not None and not has_recovered:
            parts.setdefault(repr(about), _Part(about, [])).findings.append(finding)
    return list(parts.values()), contents["stopped"]


def _bad_keys(part: _Part, level: _Level) -> set[Any]:
    dataset, findings = level.dataset, part.findings
    _check_keys(findings, level.keys)
    if is_table(without_subsets(dataset)) and "columns" not in part.about:
        notice("the report does not record the order of this table's rows", "scan again if you have shuffled it")
    suspects = suspects_among(findings, len(dataset))
    change = changed_file(dataset, suspects)
    if change is not None:
        raise does_not_fit(change)
    has_positions = all(type(finding.index) is int for finding in findings)
    judgement = judge(dataset, findings, suspects, size=len(dataset) if has_positions else 0, total=len(dataset))
    difference = _difference(part.about, identity(dataset))
    if difference is not None and any(result is not Result.SHOWS for result in judgement.results):
        raise does_not_fit(f"{difference}; not all of its faults show here")
    say_what_was_kept(judgement, set(level.keys))
    return judgement.bad


def _check_keys(findings: list[Finding], keys: Sequence[Any]) -> None:
    kind = type(keys[0]) if keys else int
    for finding in findings:
        if type(finding.index) is not kind:
            raise ValueError(f"the report names the key {brief(finding.index)}, which is no position in this dataset")


def _levels(dataset: Any) -> Iterator[_Level]:
    keys: Sequence[Any] = range(len(dataset))
    while True:
        yield _Level(dataset, keys)
        if is_table(dataset) and dataset._indices is not None:  # a shuffle, a select or a split
            order = dataset._indices.column(0).to_numpy()
            keys = order[list(keys)].tolist()
            dataset = copy.copy(dataset)
            dataset._indices = None
            yield _Level(dataset, keys)
        if not isinstance(dataset, Subset):
            return
        inner = plain_key(dataset.indices)
        keys = [plain_key(inner[key]) for key in keys]
        dataset = dataset.dataset


def _take_match(
    parts: list[_Part], dataset: Any, kept: list[int], loosely: bool = False
) -> tuple[_Part, _Level] | None:
    """The first part that is about the `kept` samples, or about a dataset that holds them. It is taken out of `parts`.

    A later run's part of a log is about what an earlier `exclude` returned: for a table, a select or a `Subset`.
    """
    if not parts:
        return None
    levels = list(_levels(Subset(dataset, kept)))
    if is_table(dataset):
        levels.append(_Level(dataset.select(kept), range(len(kept))))
    for level in levels:
        ours = identity(level.dataset)
        for place, part in enumerate(parts):
            if _is_about(part.about, ours) and (loosely or _difference(part.about, ours) is None):
                return parts.pop(place), level
    return None


def _difference(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """A sign that the datasets are not the same. It is no proof: a class may wrap another, and a list be edited."""
    if theirs.get("name") != ours["name"]:
        return f"it is about a {clean(str(theirs.get('name')))}, and this is a {ours['name']}"
    rows = theirs.get("rows")
    for name, digits in ours.get("rows", {}).items():
        if isinstance(rows, dict) and rows.get(name, digits) != digits:
            return f"{name} holds other rows, or has them in another order"
    return None


def _is_about(theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    if (theirs.get("length"), theirs.get("split")) != (ours["length"], ours["split"]):
        return False
    if not isinstance(theirs.get("columns"), dict) or "columns" not in ours:
        return True
    common = theirs["columns"].keys() & ours["columns"].keys()
    same_rows = bool(common) and all(theirs["columns"][name] == ours["columns"][name] for name in common)
    return same_rows and theirs.get("order") == ours["order"]


def _misfit(theirs: dict[str, Any], ours: dict[str, Any]) -> ValueError:
    if theirs.get("length") != ours["length"]:
        why = f"it is about {theirs.get('length')} samples, and this dataset's length is {ours['length']}"
    else:
        why = "it is about another split, another order or other rows, with the same length"
    return does_not_fit(why, "Scan the dataset again; a report on a whole dataset serves for any split of it")
