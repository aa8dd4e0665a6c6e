"""Choosing the file that a finding names. An unknown file is better than a wrong one.

A finder looks at an exception, a replay or the disk, and returns `Evidence`. `choose_file` alone turns that into a
finding's `file`, `files`, `member` and `evidence`. docs/reference/replays.md describes each kind of evidence.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .findings import Finding, amend, with_detail
from .text import cut

EvidenceKind = Literal[
    "exception", "decoding", "odd", "drawn", "folder", "source", "frames", "opened", "replay", "sample"
]

# From the strongest to the weakest. The other kinds only show that the sample has come from a file.
_AGAINST_A_FILE = ("exception", "decoding", "odd", "drawn")
_LISTINGS = ("folder", "source")

MOST_FILES = 3
_MOST_MEMBERS = 4
_LONGEST_PATH = 4096


class Source(NamedTuple):
    """A file, and the member, key or offset inside it."""

    path: str
    member: str | None = None


class Evidence(NamedTuple):
    """What one finder has learned about the files of one sample."""

    kind: EvidenceKind | None = None  # None if it proves nothing about any one of the files that were read
    file: Source | None = None  # the one that it points to. None stands for the only one that was read.
    read: Sequence[Source] = ()  # the files that the sample was seen to read, in order
    alias: str | None = None  # for a listing: another path that leads to `file`


def choose_file(finding: Finding, evidence: Evidence, load_failed: bool = False) -> Finding:
    """Return the finding with the files that follow from one more piece of evidence. This does no I/O.

    Evidence against a file replaces any earlier choice. A listing replaces all but that. Any other evidence counts
    only while no file is named.
    """
    if evidence.kind in _LISTINGS:
        return _with_listing(finding, evidence)
    if finding.file is not None and evidence.kind not in _AGAINST_A_FILE:
        return finding

    chosen = evidence.file
    if chosen is None and evidence.kind is not None and is_one_file(evidence.read):
        chosen = evidence.read[0]
        if len(evidence.read) > 1:
            chosen = Source(chosen.path)
            finding = with_detail(finding, f"it reads {_member_names(evidence.read)}")

    if chosen is not None:
        member = chosen.member and cut(chosen.member)
        finding = amend(finding, file=cut(chosen.path, _LONGEST_PATH), member=member, evidence=evidence.kind)
    return _with_files(finding, chosen, evidence.read, load_failed)


def is_one_file(sources: Sequence[Source]) -> bool:
    """Return True if there are sources, and all are the same file or members of it."""
    return len({source.path for source in sources}) == 1


def _member_names(sources: Sequence[Source]) -> str:
    return ", ".join(source.member or "" for source in sources[:_MOST_MEMBERS])


def _with_files(finding: Finding, chosen: Source | None, read: Sequence[Source], load_failed: bool) -> Finding:
    """Return the finding with its list of files: the chosen one, and then the likeliest of the others."""
    first = []
    if chosen is not None:
        first.append(cut(chosen.path, _LONGEST_PATH))
    paths = dict.fromkeys(cut(source.path, _LONGEST_PATH) for source in read)
    others = [path for path in paths if path not in first]

    total = len(first) + len(others)
    if total > MOST_FILES:
        finding = with_detail(finding, f"it reads {total:,} files, of which the likeliest {MOST_FILES} are listed")
        if load_failed:
            others.reverse()  # a load most likely fails on what it has read last
    return amend(finding, files=(*first, *others)[:MOST_FILES])


def _with_listing(finding: Finding, listing: Evidence) -> Finding:
    """Return the finding with the file that stands for its sample, unless there is evidence against another."""
    assert listing.file is not None
    path = listing.file.path

    if finding.file is not None and finding.file in (path, listing.alias):
        if finding.evidence == "exception":
            return finding  # which says more than that the file is the sample's
        others = [file for file in finding.files if file != finding.file]
        return amend(finding, file=path, files=(path, *others)[:MOST_FILES], evidence=listing.kind)

    others = [file for file in finding.files if file != path]
    if finding.file is not None and finding.evidence in _AGAINST_A_FILE:
        files = tuple(dict.fromkeys((path, finding.file, *others)))
        return amend(finding, files=files[:MOST_FILES])

    if finding.blame == "file":
        finding = amend(finding, blame="sample")  # the proof was about another file
    return amend(finding, file=path, files=(path, *others)[:MOST_FILES], member=None, evidence=listing.kind)


def same_file(one: str, other: str) -> bool:
    """Return True if the two paths lead to one file, which need not exist."""
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def with_listed_file(finding: Finding, path: str, kind: Literal["folder", "source"]) -> Finding:
    """Return the finding with `path` as its sample's file, unless there is evidence against another of its files.

    The path comes from a folder's listing or from `source=`. The finding may already name that file in other words.
    """
    alias = None
    if finding.file is not None and same_file(finding.file, path):
        alias = finding.file
    return choose_file(finding, Evidence(kind, Source(path), alias=alias))
