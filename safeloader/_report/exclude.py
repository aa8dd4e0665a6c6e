"""`exclude` returns a dataset without the samples that a report or a log proves bad.

This file finds which of the report's indices, or which of a folder's files, are which samples of the dataset.
`proven.py` decides which of those are bad.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from .._core import datafiles
from .._core.datasets import is_table, spread
from .._core.findings import Finding, amend
from .._core.identity import identity
from .._core.listing import listed_file
from .._core.text import brief, clean
from .._core.unwrap import Layer, layers, without_subsets
from . import stored
from .proven import (
    OTHERS_COMPARED,
    decide,
    does_not_fit,
    has_crashes,
    say_what_was_kept,
    suspects_among,
    warn_not_checked,
)
from .recheck import Recheck, compare_with_others
from .reloading import run_on_each
from .report import Report
from .staleness import first_changed_file
from .stored import Identity

_T = TypeVar("_T")


class _DatasetFindings(NamedTuple):
    """The findings about one dataset. A report has one of these, and a log may have several."""

    about: Identity
    findings: list[Finding]


@overload
def exclude(dataset: Dataset[_T], report_or_path: Report | str | os.PathLike[str]) -> Subset[_T]: ...
@overload
def exclude(dataset: Any, report_or_path: Report | str | os.PathLike[str]) -> Any: ...
def exclude(dataset: Any, report_or_path: Report | str | os.PathLike[str]) -> Any:
    """Return the dataset without the samples that a report, a saved report or a `SAFELOADER_LOG` proves bad.

    The result is a `Subset`, or a `datasets.Dataset` if `dataset` is one. `dataset` may be a split of the one that was
    scanned. The named samples are loaded again, and `ValueError` is raised if the report no longer fits them.
    """
    _check_that_it_has_indices(dataset)
    parts, why_partial = _read_findings(report_or_path)
    if why_partial:
        warn_not_checked(f"the report is partial, so bad samples may remain: {why_partial}")

    if not parts:
        kept = list(range(len(dataset)))
    elif parts[0].about.get("folder"):
        kept = _indices_with_good_files(dataset, parts[0])
    else:
        kept = _good_indices(dataset, parts)

    if is_table(dataset):
        return dataset.select(kept)
    return Subset(dataset, kept)


def _check_that_it_has_indices(dataset: Any) -> None:
    refusal = f"exclude takes a dataset with indices, not a {type(dataset).__name__}"
    if isinstance(dataset, DataLoader):
        raise TypeError(f"{refusal}: pass loader.dataset")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f'{refusal}: for a stream, use on_error="drop"')


def _read_findings(given: object) -> tuple[list[_DatasetFindings], str | None]:
    """Return the findings that name an index, by dataset, and why the report is partial if it is."""
    if isinstance(given, Report):
        if given.scanned or given.path is None:
            findings = [finding for finding in given.findings if finding.index is not None]
            return [_DatasetFindings(given.dataset, findings)], given.stopped
        given = given.path  # It was loaded from a log, and only that says which dataset each finding is about.
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"exclude takes a Report, or the path of a JSON report or a log; got {brief(given)}")

    report, datasets = stored.read(given)
    parts: dict[str, _DatasetFindings] = {}
    if report.scanned:  # Even a report with no findings must fit the dataset.
        parts[repr(report.dataset)] = _DatasetFindings(report.dataset, [])
    for finding, about in zip(report.findings, datasets):
        has_recovered = finding.check == "worker-stalled" and finding.level == "warning"
        if about is None or finding.index is None or has_recovered:
            continue
        parts.setdefault(repr(about), _DatasetFindings(about, [])).findings.append(finding)
    return list(parts.values()), report.stopped


# A report on a dataset


def _good_indices(dataset: Any, parts: list[_DatasetFindings]) -> list[int]:
    """Return the indices of `dataset` that no part proves bad.

    A later run's part of a log is about what an earlier `exclude` returned, so the parts are applied one by one.
    """
    kept = list(range(len(dataset)))
    match = _pop_matching_part(parts, dataset, kept)
    if match is None:
        match = _pop_matching_part(parts, dataset, kept, loosely=True)
    if match is None:
        raise _about_another_dataset(parts[0].about, identity(dataset))

    while match is not None:
        part, layer = match
        bad = _bad_keys(part, layer)
        kept = [index for index, key in zip(kept, layer.keys) if key not in bad]
        match = _pop_matching_part(parts, dataset, kept)
    return kept


def _pop_matching_part(
    parts: list[_DatasetFindings], dataset: Any, kept: list[int], loosely: bool = False
) -> tuple[_DatasetFindings, Layer] | None:
    """Remove and return the first part that is about the `kept` samples, or about a dataset that holds them.

    `loosely` also takes a part that shows signs of being about another dataset of the same length.
    """
    if not parts:
        return None
    candidates = list(layers(Subset(dataset, kept)))
    if is_table(dataset):
        candidates.append(Layer(dataset.select(kept), range(len(kept))))
    for layer in candidates:
        present = identity(layer.dataset)
        for number, part in enumerate(parts):
            if not _may_be_the_same(part.about, present):
                continue
            if loosely or _sign_of_a_difference(part.about, present) is None:
                return parts.pop(number), layer
    return None


def _may_be_the_same(reported: Identity, present: Identity) -> bool:
    """Return False if the datasets surely differ: in length, in their split, or in the rows of their tables."""
    if reported.get("length") != present["length"] or reported.get("split") != present["split"]:
        return False
    both_are_tables = isinstance(reported.get("columns"), dict) and "columns" in present
    if not both_are_tables:
        return True
    shared = reported["columns"].keys() & present["columns"].keys()
    if not shared or reported.get("order") != present["order"]:
        return False
    return all(reported["columns"][name] == present["columns"][name] for name in shared)


def _sign_of_a_difference(reported: Identity, present: Identity) -> str | None:
    """Return a sign that the datasets differ. It is no proof: a class may wrap another, and a list may be edited."""
    if reported.get("name") != present["name"]:
        return f"it is about a {clean(str(reported.get('name')))}, and this is a {present['name']}"
    reported_rows = reported.get("rows")
    if not isinstance(reported_rows, dict):
        return None
    for name, digits in present.get("rows", {}).items():
        if reported_rows.get(name, digits) != digits:
            return f"{name} holds other rows, or has them in another order"
    return None


def _about_another_dataset(reported: Identity, present: Identity) -> ValueError:
    if reported.get("length") != present["length"]:
        reason = f"it is about {reported.get('length')} samples, and this dataset's length is {present['length']}"
    else:
        reason = "it is about another split, another order or other rows, with the same length"
    return does_not_fit(reason, "Scan the dataset again; a report on a whole dataset serves for any split of it")


def _bad_keys(part: _DatasetFindings, layer: Layer) -> set[Any]:
    """Return the keys of the layer's dataset that are proven bad. Raises `ValueError` if that has changed."""
    dataset = layer.dataset
    _check_key_types(part.findings, layer.keys)
    if is_table(without_subsets(dataset)) and "columns" not in part.about:
        problem = "the report does not record the order of this table's rows"
        warn_not_checked(problem, "scan again if you have shuffled it")

    suspects = suspects_among(part.findings, len(dataset))
    change = first_changed_file(dataset, suspects)
    if change is not None:
        raise does_not_fit(change)

    has_int_keys = all(type(finding.index) is int for finding in part.findings)
    decision = decide(dataset, part.findings, suspects, len(dataset), can_load_others=has_int_keys)
    difference = _sign_of_a_difference(part.about, identity(dataset))
    all_faults_show = all(result is Recheck.SHOWS for result in decision.rechecks)
    if difference is not None and not all_faults_show:
        raise does_not_fit(f"{difference}; not all of its faults show here")
    say_what_was_kept(decision, set(layer.keys))
    return decision.bad


def _check_key_types(findings: list[Finding], keys: Sequence[Any]) -> None:
    key_type = type(keys[0]) if keys else int
    for finding in findings:
        if type(finding.index) is not key_type:
            raise ValueError(f"the report names the key {brief(finding.index)}, which is no position in this dataset")


# A report on a folder. It numbers the files in its own way, so they are matched with the dataset's by their paths.


class _ReportedFiles:
    """The files that a folder's report names, as a dataset. It takes the report's numbers, and reads as `scan` did."""

    def __init__(self, about: Identity, findings: Sequence[Finding]) -> None:
        self.root = str(about.get("real_folder"))
        self.paths: dict[int, str] = {}
        self._fields: dict[int, str] = {}
        for finding in findings:
            assert finding.file is not None
            inside = os.path.relpath(finding.file, str(about["folder"]))
            self.paths[finding.index] = os.path.join(self.root, inside)
            self._fields[finding.index] = finding.field or ""

    def __getitem__(self, number: int) -> Any:
        content = datafiles.read(self.paths[number])
        kind = datafiles.kind_of(self.paths[number])
        was_among_other_kinds = self._fields[number].startswith(f"sample[{kind!r}]")
        if was_among_other_kinds:
            return {kind: content}
        return content

    def numbers_of(self, paths: Sequence[str]) -> dict[int, int]:
        """Return the report's number for each of `paths` that it names, by the path's index."""
        names = {os.path.basename(path) for path in self.paths.values()}
        by_real_path = {os.path.realpath(path): number for number, path in self.paths.items()}
        numbers = {}
        for index, path in enumerate(paths):
            if os.path.basename(path) not in names:  # Resolving each path would be slow.
                continue
            number = by_real_path.get(os.path.realpath(path))
            if number is not None:
                numbers[index] = number
        return numbers


def _indices_with_good_files(dataset: Any, part: _DatasetFindings) -> list[int]:
    """Return the indices of `dataset` whose file the folder's report does not prove bad."""
    findings = [finding for finding in part.findings if finding.file and not _is_the_last_copy(finding, part.about)]
    reported = _ReportedFiles(part.about, findings)
    numbers = reported.numbers_of(_listed_files(dataset, reported.root))
    total = part.about["length"] or 0

    suspects = suspects_among(findings, total)
    deleted = _deleted_files(reported, suspects, total)
    suspects = [finding for finding in suspects if finding.index not in deleted]
    decision = decide(reported, findings, suspects, total, can_load_others=False)
    for number in _converted_files(dataset, findings, numbers, decision.bad):
        decision.bad.remove(number)
        decision.kept[number] = Recheck.CONVERTED.value

    names = {number: os.path.relpath(path, reported.root) for number, path in reported.paths.items()}
    say_what_was_kept(decision, set(numbers.values()) - deleted, names)
    bad = decision.bad | deleted
    return [index for index in range(len(dataset)) if numbers.get(index) not in bad]


def _is_the_last_copy(finding: Finding, about: Identity) -> bool:
    """Return True for a duplicate whose original has been deleted since the scan."""
    if finding.check != "duplicate":
        return False
    original = os.path.relpath(finding.files[-1], str(about["folder"]))
    return not os.path.exists(os.path.join(str(about.get("real_folder")), original))


def _listed_files(dataset: Any, root: str) -> list[str]:
    """Return each sample's file. Raises `ValueError` if they are not known, or if none of them is under `root`."""
    paths = []
    for index in range(len(dataset)):
        path = listed_file(dataset, index)
        if path is None:
            raise ValueError("the report is about a folder, and this dataset does not show its files: scan the dataset")
        paths.append(path)
    folders = {os.path.realpath(folder) + os.sep for folder in set(map(os.path.dirname, paths))}
    if folders and not any(folder.startswith(root + os.sep) for folder in folders):
        raise does_not_fit(f"it is about {clean(root)}, and this dataset's files are elsewhere")
    return paths


def _deleted_files(reported: _ReportedFiles, suspects: Sequence[Finding], total: int) -> set[int]:
    """Return the numbers of the suspects that are gone. Raises `ValueError` if they may only have been renamed."""
    gone = {finding.index for finding in suspects if not os.path.lexists(reported.paths[finding.index])}
    if not gone:
        return gone
    # The scan may have passed over the files of these kinds.
    uncounted = datafiles.SOURCE_KINDS - {datafiles.kind_of(path) for path in reported.paths.values()}
    if _count_data_files(reported.root, uncounted) > total - len(gone):
        path = clean(reported.paths[min(gone)])
        raise does_not_fit(f"{path} is gone, and files have been renamed or added", "Scan the folder again")
    return gone


def _count_data_files(root: str, uncounted: frozenset[str]) -> int:
    names = datafiles.names_under(root, on_error=lambda error: None)
    kinds = (datafiles.kind_of(name) for name in names if not datafiles.is_hidden(name))
    return sum(kind is not None and kind not in uncounted for kind in kinds)


def _converted_files(dataset: Any, findings: Sequence[Finding], numbers: Mapping[int, int], bad: set[int]) -> set[int]:
    """Return the numbers of the odd files that `dataset` converts, as an `ImageFolder` does a grayscale one."""
    indices = {number: index for index, number in numbers.items() if number in bad}
    odd = [finding for finding in findings if finding.check == "mismatch" and finding.index in indices]
    in_the_dataset = [amend(finding, index=indices[finding.index]) for finding in odd]
    others = [index for index in spread(len(dataset), OTHERS_COMPARED) if index not in numbers]
    test = functools.partial(compare_with_others, others=others)
    results = run_on_each(test, dataset, in_the_dataset, has_crashes(findings))
    return {finding.index for finding, result in zip(odd, results) if result is Recheck.CONVERTED}
