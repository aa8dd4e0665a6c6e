"""`exclude` with a folder's report. It has indices of its own, but its files are those of an `ImageFolder` there."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

from .._core import datafiles
from .._core.datasets import listed_file, spread
from .._core.findings import Finding, amend
from .._core.text import clean
from .proven import does_not_fit, has_crashes, judge, say_what_was_kept, suspects_among
from .recheck import Result, compare_with_others
from .reloading import rechecked


class _NamedFiles:
    """The files that a folder's report names, by its indices, as the scan read them."""

    def __init__(self, about: dict[str, Any], findings: Sequence[Finding]) -> None:
        self.paths: dict[Any, str] = {}
        self._fields = {finding.index: finding.field or "" for finding in findings}
        for finding in findings:
            inside = os.path.relpath(finding.file or "", str(about["folder"]))
            self.paths[finding.index] = os.path.join(str(about.get("real_folder")), inside)

    def __getitem__(self, index: int) -> Any:
        content = datafiles.read(self.paths[index])
        kind = datafiles.kind_of(self.paths[index])
        is_among_other_kinds = self._fields[index].startswith(f"sample[{kind!r}]")
        return {kind: content} if is_among_other_kinds else content


def without_bad_files(dataset: Any, kept: list[int], about: dict[str, Any], findings: Sequence[Finding]) -> list[int]:
    """Those of the places in `kept` whose file is not proven bad."""
    root, total = str(about.get("real_folder")), about["length"] or 0
    paths = _files_of(dataset, kept, root)
    findings = [finding for finding in findings if finding.file and finding.index is not None]
    named = _NamedFiles(about, findings)
    suspects = suspects_among(findings, total)
    gone = {finding.index for finding in suspects if not os.path.lexists(named.paths[finding.index])}
    if gone and _count_files(root) > total - len(gone):
        path = clean(named.paths[min(gone)])
        raise does_not_fit(f"{path} is gone, and files have been renamed or added", "Scan the folder again")
    judgement = judge(named, findings, [each for each in suspects if each.index not in gone], size=0, total=total)

    # Resolving a path is slow, so it is done only for those with a name that the report has.
    names = {os.path.basename(path) for path in named.paths.values()}
    index_of = {os.path.realpath(path): index for index, path in named.paths.items()}
    indices = {
        place: index_of.get(os.path.realpath(path)) for place, path in paths.items() if os.path.basename(path) in names
    }
    for index in _converted(dataset, findings, indices, judgement.bad):
        judgement.bad.remove(index)
        judgement.kept[index] = Result.CONVERTED.value
    shown = {index: os.path.relpath(path, root) for index, path in named.paths.items()}
    say_what_was_kept(judgement, set(indices.values()) - gone, shown)
    bad = judgement.bad | gone
    return [place for place in kept if indices.get(place) not in bad]


def _converted(dataset: Any, findings: Sequence[Finding], indices: dict[int, Any], bad: set[Any]) -> set[Any]:
    """Return the indices of the odd files that `dataset` converts, as an `ImageFolder` does a grayscale one."""
    places = {index: place for place, index in indices.items() if index in bad}
    odd = [finding for finding in findings if finding.check == "mismatch" and finding.index in places]
    others = [place for place in spread(len(dataset), 8) if indices.get(place) is None]
    here = [amend(finding, index=places[finding.index]) for finding in odd]
    results = rechecked(dataset, here, functools.partial(compare_with_others, others=others), has_crashes(findings))
    return {finding.index for finding, result in zip(odd, results) if result is Result.CONVERTED}


def _files_of(dataset: Any, places: list[int], root: str) -> dict[int, str]:
    paths = {}
    for place in places:
        path = listed_file(dataset, place)
        if path is None:
            raise ValueError("the report is about a folder, and this dataset does not show its files: scan the dataset")
        paths[place] = path
    folders = {os.path.realpath(folder) + os.sep for folder in set(map(os.path.dirname, paths.values()))}
    if folders and not any(folder.startswith(root + os.sep) for folder in folders):
        raise does_not_fit(f"it is about {clean(root)}, and this dataset's files are elsewhere")
    return paths


def _count_files(root: str) -> int:
    names = datafiles.names_under(root, on_error=lambda error: None)
    return sum(datafiles.kind_of(name) is not None and not datafiles.is_hidden(name) for name in names)
