"""Does each sample that a report names still read the file that it names?"""

from __future__ import annotations

import functools
import os
from typing import Any

from .._core.datasets import length, listed_file, spread
from .._core.findings import Finding
from .._core.options import read_replay
from .._core.text import clean
from .._diagnose import child, files
from .._diagnose.isolation import protect_files
from .._diagnose.sources import Source, same_file
from .._diagnose.trace import trace_of
from .recheck import LOST_A_WORKER

_SECONDS = 15.0
_COMPARED_BYTES = 1 << 20


def _same_path(old: str, new: str) -> bool:
    """True also if the data has been moved or copied as a whole."""
    if same_file(old, new):
        return True
    if os.path.basename(old) != os.path.basename(new):
        return False
    if not os.path.exists(os.path.dirname(old) or os.curdir):
        return True
    try:
        with open(old, "rb") as one, open(new, "rb") as other:
            return one.read(_COMPARED_BYTES) == other.read(_COMPARED_BYTES)
    except OSError:
        return not os.path.exists(new)  # it is missing in both places


def _is_among(finding: Finding, sources: list[Source]) -> bool:
    members = {source.member for source in sources if _same_path(finding.file or "", source.path)}
    return bool(members) and (finding.member is None or finding.member in members or members == {None})


def _change(finding: Finding, now: Source) -> str:
    was, becomes = (", ".join(filter(None, parts)) for parts in ((finding.file, finding.member), now))
    return f"sample {finding.index} was {clean(was)}, and is now {clean(becomes)}"


def changed_file(dataset: Any, findings: list[Finding]) -> str | None:
    """The first change, in words. Where only a replay shows the file, as many are tried as fit in a few seconds."""
    named = {finding.index: finding for finding in findings if finding.file and type(finding.index) is int}
    hidden = []
    for index, finding in named.items():
        if finding.evidence == "source" and not os.path.exists(finding.file or ""):
            continue  # it may be any label
        path = listed_file(dataset, index)
        if path is None or finding.evidence == "exception":
            hidden.append(finding)
        elif not _is_among(finding, [Source(path)]):
            return _change(finding, Source(path))
    hidden = [finding for finding in hidden if finding.check not in LOST_A_WORKER]
    if not hidden or read_replay(None) is False:
        return None
    early = set(spread(len(hidden), 16))
    order = sorted(range(len(hidden)), key=lambda place: place not in early)
    job = functools.partial(_replay, dataset, [hidden[place] for place in order], set(named))
    return next(iter(child.stream_from_child(job, _SECONDS).messages), None)


def _replay(dataset: Any, findings: list[Finding], bad: set[int], send: child.Send) -> None:
    def reads(index: int) -> list[Source]:
        trace = trace_of(dataset, index)
        failed_on = files.from_exception(trace.error)
        return [*filter(None, [failed_on]), *(read.source for read in trace.reads), *trace.seen]

    protect_files(dataset)
    for finding in findings:
        if _is_among(finding, now := reads(finding.index)) or _is_among(finding, again := reads(finding.index)):
            continue
        others = [index for index in spread(length(dataset) or 0, 8) if index not in bad][:1]
        common = [source for index in others for source in reads(index)]
        # What another sample reads too is not this one's file, and one that draws files at random proves nothing.
        if set(again) <= set(now) and (own := [source for source in now if source not in common]):
            send(_change(finding, own[0]))
            return
