"""Checks that each sample that a report names still reads the file that the report names."""

from __future__ import annotations

import functools
import os
from typing import Any

from .._core.datasets import length, spread
from .._core.evidence import Source, same_file
from .._core.findings import Finding
from .._core.listing import listed_file
from .._core.options import read_replay
from .._core.text import clean
from .._diagnose import child, files
from .._diagnose.isolation import protect_files
from .._diagnose.trace import trace_of
from .recheck import LOST_A_WORKER

_REPLAY_SECONDS = 15.0
_REPLAYED_FIRST = 16
_COMPARED_BYTES = 1 << 20


def first_changed_file(dataset: Any, findings: list[Finding]) -> str | None:
    """Return a sentence on the first sample that now reads another file, or None if none is found.

    Where only a replay shows a sample's file, as many are tried as fit in a few seconds.
    """
    named = {finding.index: finding for finding in findings if finding.file and type(finding.index) is int}
    to_replay = []
    for index, finding in named.items():
        if finding.evidence == "source" and not os.path.exists(_file_of(finding)):
            continue  # The user's `source=` may return any label.
        path = listed_file(dataset, index)
        if path is not None and finding.evidence != "exception":
            if not _file_is_among(finding, [Source(path)]):
                return _describe_change(finding, Source(path))
        elif finding.check not in LOST_A_WORKER:
            to_replay.append(finding)

    if not to_replay or read_replay(None) is False:
        return None
    task = functools.partial(_replay, dataset, _spread_first(to_replay), set(named))
    changes = child.stream_from_child(task, _REPLAY_SECONDS).messages
    return next(iter(changes), None)


def _spread_first(findings: list[Finding]) -> list[Finding]:
    """Return the findings with a few from all over the list first, since there may be no time for the rest."""
    early = set(spread(len(findings), _REPLAYED_FIRST))
    order = sorted(range(len(findings)), key=lambda number: number not in early)
    return [findings[number] for number in order]


def _replay(dataset: Any, findings: list[Finding], named: set[int], send: child.Send) -> None:
    """Send a sentence on the first sample that reads another file. It runs in a child."""
    protect_files(dataset)
    for finding in findings:
        new_file = _new_file(dataset, finding, named)
        if new_file is not None:
            send(_describe_change(finding, new_file))
            return


def _new_file(dataset: Any, finding: Finding, named: set[int]) -> Source | None:
    """Return the file that the sample now reads in place of the finding's, if a replay proves that it does."""
    first_reads = _files_read_by(dataset, finding.index)
    if _file_is_among(finding, first_reads):
        return None
    second_reads = _files_read_by(dataset, finding.index)
    if _file_is_among(finding, second_reads):
        return None
    if not set(second_reads) <= set(first_reads):
        return None  # A sample that draws its files at random proves nothing.

    # What another sample reads too is not this one's file.
    others = [index for index in spread(length(dataset) or 0, 8) if index not in named]
    shared = []
    if others:
        shared = _files_read_by(dataset, others[0])
    return next((source for source in first_reads if source not in shared), None)


def _files_read_by(dataset: Any, index: int) -> list[Source]:
    """Load a sample, and return the files that it reads. The one that it fails on comes first."""
    trace = trace_of(dataset, index)
    sources = [read.source for read in trace.reads]
    sources += trace.seen
    failed_on = files.from_exception(trace.error)
    if failed_on is not None:
        sources.insert(0, failed_on)
    return sources


def _file_of(finding: Finding) -> str:
    assert finding.file is not None
    return finding.file


def _file_is_among(finding: Finding, sources: list[Source]) -> bool:
    """Return True if `sources` have the finding's file, and its member too where both sides know of members."""
    members = {source.member for source in sources if _is_same_or_moved(_file_of(finding), source.path)}
    if not members:
        return False
    if finding.member is None or members == {None}:
        return True
    return finding.member in members


def _is_same_or_moved(old: str, new: str) -> bool:
    """Return True if two paths are one file, or if the data has been moved or copied as a whole."""
    if same_file(old, new):
        return True
    if os.path.basename(old) != os.path.basename(new):
        return False
    old_folder = os.path.dirname(old) or os.curdir
    if not os.path.exists(old_folder):
        return True
    try:
        with open(old, "rb") as old_file, open(new, "rb") as new_file:
            return old_file.read(_COMPARED_BYTES) == new_file.read(_COMPARED_BYTES)
    except OSError:
        return not os.path.exists(new)  # A file that was missing is missing from the copy too.


def _describe_change(finding: Finding, new_file: Source) -> str:
    was = ", ".join(filter(None, (finding.file, finding.member)))
    now = ", ".join(filter(None, new_file))
    return f"sample {finding.index} was {clean(was)}, and is now {clean(now)}"
