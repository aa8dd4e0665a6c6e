"""`exclude`: a dataset without the samples that a report or a log names."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from .._core.datasets import identity, is_table, listed_file, plain_key, without_subsets
from .._core.findings import Finding
from .._core.text import brief, clean, count
from . import stored
from .data import indices_in
from .report import Report
from .staleness import changed_file, cleared, notice

Group = tuple[dict[str, Any], list[Finding]]  # a dataset's identity, and the findings about it

_T = TypeVar("_T")
_RESCAN = "Scan the dataset again"


def exclude(dataset: Dataset[_T], report_or_path: Report | str | os.PathLike[str]) -> Subset[_T]:
    """A `Subset` without the bad samples of a report, a saved report or a `SAFELOADER_LOG`.

    `dataset` may be a split of the one that was scanned. Raises `ValueError` if the report no longer fits it.
    """
    if isinstance(dataset, (IterableDataset, DataLoader)) or not hasattr(dataset, "__len__"):
        advice = "pass loader.dataset" if isinstance(dataset, DataLoader) else 'for a stream, use on_error="drop"'
        raise TypeError(f"exclude takes a dataset with indices, not a {type(dataset).__name__}: {advice}")
    groups, stopped = _groups(report_or_path)
    if stopped:
        notice(f"the report is partial, so bad samples may remain: {stopped}")
    kept = list(range(len(dataset)))
    remaining = [group for group in groups if not group[0].get("folder")]
    for about, findings in groups:
        if about.get("folder"):
            kept = _without_files(dataset, kept, about, findings)
    # A later run's part of a log is about the dataset that an earlier `exclude` returned.
    while match := _first_match(remaining, Subset(dataset, kept)):
        group, level, keys = match
        remaining.remove(group)
        if is_table(without_subsets(level)) and "columns" not in group[0]:
            notice("the report does not record the order of this table's rows", "scan again if you have shuffled it")
        condemned = [finding for finding in group[1] if finding.blame != "nothing"]
        if change := changed_file(level, condemned):
            raise ValueError(f"the report does not fit this dataset: {change}. {_RESCAN}")
        bad = set(_indices(condemned, keys)) - cleared(level, condemned)
        if spared := sorted({finding.index for finding in group[1] if type(finding.index) is int} - bad):
            notice(f"exclude keeps {count(len(spared), 'sample')} whose own fault is not established: {brief(spared)}")
        kept = [place for place, key in zip(kept, keys) if key not in bad]
    if remaining and len(remaining) == len(groups):
        raise ValueError(_misfit(remaining[0][0], identity(dataset)))
    return Subset(dataset, kept)


def _groups(given: Any) -> tuple[list[Group], str | None]:
    if isinstance(given, Report) and (given.scanned or given.path is None):
        return [(given.dataset, given.findings)], given.stopped
    path = given.path if isinstance(given, Report) else given
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"exclude takes a Report, or the path of a JSON report or a log; got {brief(given)}")
    contents, datasets = stored.read(path)
    groups: dict[str, Group] = {}
    if contents["scanned"]:
        groups[repr(contents["dataset"])] = contents["dataset"], []
    for finding, about in zip(contents["findings"], datasets):
        recovered = finding.check == "worker-stalled" and finding.level == "warning"
        if about and finding.index is not None and not recovered:
            groups.setdefault(repr(about), (about, []))[1].append(finding)
    return list(groups.values()), contents["stopped"]


def _levels(dataset: Any) -> Iterator[tuple[Any, Sequence[Any]]]:
    """The dataset and each one inside it, with the keys there of the outermost one's samples."""
    keys: Sequence[Any] = range(len(dataset))
    while True:
        yield dataset, keys
        if is_table(dataset) and dataset._indices is not None:  # a shuffle, a select or a split
            order, dataset = dataset._indices.column(0).to_numpy(), copy.copy(dataset)
            keys, dataset._indices = order[list(keys)].tolist(), None
            yield dataset, keys
        if not isinstance(dataset, Subset):
            return
        inner = plain_key(dataset.indices)
        keys, dataset = [plain_key(inner[key]) for key in keys], dataset.dataset


def _first_match(groups: list[Group], dataset: Any) -> tuple[Group, Any, Sequence[Any]] | None:
    for level, keys in _levels(dataset) if groups else ():
        ours = identity(level)
        fitting = [group for group in groups if _is_about(group[0], ours)]
        if fitting:
            group = next((group for group in fitting if group[0].get("name") == ours["name"]), fitting[0])
            groups[:] = [other for other in groups if other is group or other not in fitting]
            return group, level, keys
    return None


def _is_about(theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    if (theirs.get("length"), theirs.get("split")) != (ours["length"], ours["split"]):
        return False
    if not isinstance(theirs.get("columns"), dict) or "columns" not in ours:
        return True
    common = theirs["columns"].keys() & ours["columns"].keys()
    same_rows = bool(common) and all(theirs["columns"][name] == ours["columns"][name] for name in common)
    return same_rows and theirs.get("order") == ours["order"]


def _indices(findings: list[Finding], keys: Sequence[Any]) -> list[Any]:
    indices = indices_in(findings)
    if keys and (others := [index for index in indices if type(index) is not type(keys[0])]):
        raise ValueError(f"the report names the key {brief(others[0])}, which is no position in this dataset")
    return indices


def _misfit(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    if theirs.get("length") != ours["length"]:
        why = f"it is about {theirs.get('length')} samples, and this dataset's length is {ours['length']}"
    else:
        why = "it is about another split, or another order, with the same length"
    advice = f"{_RESCAN}; a report on a whole dataset serves for any split of it"
    return f"the report does not fit this dataset: {why}. {advice}"


def _without_files(dataset: Any, kept: list[int], about: dict[str, Any], findings: list[Finding]) -> list[int]:
    """A folder's report has indices of its own, but its files are those of an `ImageFolder` on that folder."""
    real = str(about.get("real_folder"))
    inside = [os.path.relpath(finding.file, str(about["folder"])) for finding in findings if finding.file]
    bad = {os.path.realpath(os.path.join(real, file)) for file in inside}
    paths = [path for place in kept if (path := listed_file(dataset, place))]
    if len(paths) < len(kept):
        raise ValueError("the report is about a folder, and this dataset does not show its files: scan the dataset")
    folders = {os.path.realpath(folder) + os.sep for folder in set(map(os.path.dirname, paths))}
    if folders and not any(folder.startswith(real + os.sep) for folder in folders):
        raise ValueError(f"the report is about {clean(real)}, and this dataset's files are elsewhere. {_RESCAN}")
    names = set(map(os.path.basename, inside))
    return [
        n for n, path in zip(kept, paths) if os.path.basename(path) not in names or os.path.realpath(path) not in bad
    ]
