"""Finding evidence about a sample's files in a replay, and deciding whether it proves a file to be at fault.

A file is at fault only when reading or decoding it fails, or it is already odd in the respect reported, and it does so
again in a replay. Only then may a finding advise its removal.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.datasets import length
from .._core.evidence import Evidence, Source, is_one_file
from .._core.faults import Fault
from .._core.outside_causes import causes_of
from .._core.text import error_text
from . import child, field_match, files, origin, patterns, sources
from .outlines import outline_of
from .trace import Read, Trace, trace_of

_LOADS_FOR_AN_OWN_FILE = 12
# A decoder's error with one of these words comes from its settings as much as from the file.
_ABOUT_SETTINGS = (
    "UnicodeDecodeError",
    "DecompressionBomb",
    "Weights only load failed",
    "Object arrays cannot",
    "Unpickler",
)


class Candidates(NamedTuple):
    """The files that may be a bad sample's own."""

    files: list[Source]
    may_be_named: bool  # if not, they are only listed, since the sample's real file may not be among them


def own_files(bad: Trace, good_traces: Sequence[Trace]) -> Candidates:
    """Return the files of the bad sample that the good ones do not all share."""
    ours = bad.distinct_sources()
    theirs = [set(good.distinct_sources()) for good in good_traces]
    common = _in_all(theirs)
    named = _named_but_not_read(bad, good_traces)

    own = [source for source in ours if source not in common]
    if own:
        # If only labels were seen to be read, the array may have come from a file that was read in C.
        read_only_labels = all(read.output is None or files.is_label(read.source) for read in bad.reads)
        if bad.error is None and read_only_labels:
            own += named
        return Candidates(own, may_be_named=True)

    others_have_own_files = any(read != common for read in theirs)
    if named and not others_have_own_files:
        return Candidates(named, may_be_named=True)
    if not is_one_file(ours):
        return Candidates([], may_be_named=False)
    # Where good samples go on to read files of their own, this one may have failed after the label table, not in it.
    return Candidates(ours, may_be_named=not others_have_own_files)


def _in_all(groups: Sequence[set[Source]]) -> set[Source]:
    if not groups:
        return set()
    return set.intersection(*groups)


def _named_but_not_read(bad: Trace, good_traces: Sequence[Trace]) -> list[Source]:
    """Return the files that the bad sample's variables named, and that a library may have read unseen."""
    if bad.lists_a_folder:
        return []
    named_by_all = _in_all([set(good.seen) for good in good_traces])
    read = {os.path.abspath(source.path) for source in bad.distinct_sources()}
    named = [source for source in sources.narrowest(bad.seen) if source not in named_by_all]
    return [source for source in named if os.path.abspath(source.path) not in read]


class FoundFiles(NamedTuple):
    """What a replay shows about a sample's files."""

    evidence: Evidence | None  # its `file`, if it has one, is the file at fault
    drawn: Sequence[Source] = ()  # files that the load drew at random, if the fault is theirs and not the sample's


class FileSearch:
    """Compares the files in `bad`, a load that shows the fault, with those of good samples. It may load further."""

    def __init__(self, fault: Fault, dataset: Any, bad: Trace, good_traces: Sequence[Trace]) -> None:
        self._fault = fault
        self._dataset = dataset
        self._bad = bad
        self._good_traces = good_traces

    def find(self, always_fails: bool) -> FoundFiles:
        """Return the evidence against one file, or else for the sample's only file, or else a list of its files."""
        candidates = own_files(self._bad, self._good_traces)
        drawn = self._drawn_files()
        has_no_file_yet = self._fault.finding.file is None and self._fault.listed is None
        if has_no_file_yet and candidates.files and candidates.may_be_named and not drawn:
            candidates = self._lasting(candidates.files)

        suspects = []
        if candidates.may_be_named or drawn:
            suspects = sources.narrowest([*candidates.files, *drawn])
        against = self._evidence_against_one_of(suspects)
        own = [source for source in candidates.files if source not in drawn]

        if against is not None:
            if against.file in drawn:
                return FoundFiles(Evidence("drawn", against.file, own), drawn)
            return FoundFiles(against._replace(read=own))

        only_a_list = Evidence(read=[*own, *self._bad.in_threads])
        if drawn and not always_fails:
            if len(drawn) == 1:
                return FoundFiles(Evidence("drawn", drawn[0], own), drawn)
            return FoundFiles(only_a_list, drawn)

        if self._fault.finding.file is not None:
            return FoundFiles(None)
        if candidates.may_be_named and self._is_the_samples_file(own):
            return FoundFiles(Evidence("replay", read=own))
        return FoundFiles(only_a_list)

    def _trace(self, key: Any) -> Trace:
        return trace_of(self._dataset, key)

    def _drawn_files(self) -> list[Source]:
        """Return the files that the load has read by chance. Its own file may be in their folder, as in a mosaic."""
        folders = self._folders_drawn_from()
        in_those_folders = [read for read in self._bad.distinct_sources() if os.path.dirname(read.path) in folders]

        read_every_time = set(in_those_folders)
        with child.failures_uncounted():
            for _ in range(_LOADS_FOR_AN_OWN_FILE):
                if not read_every_time:
                    break
                read_every_time &= self._trace(self._bad.key).sources
        return [source for source in in_those_folders if source not in read_every_time]

    def _folders_drawn_from(self) -> set[str]:
        """Return the folders from which one and the same good sample reads other files when it is loaded again."""
        folders: set[str] = set()
        for good in self._good_traces:
            if len(good.paths) < 2:
                continue
            for _ in range(2):
                again = self._trace(good.key).paths
                left = {os.path.dirname(path) for path in good.paths - again}
                entered = {os.path.dirname(path) for path in again - good.paths}
                folders |= left & entered
        return folders

    def _lasting(self, own: list[Source]) -> Candidates:
        """Return those of the sample's files that are neither temporary nor picked anew at each load."""
        bad = self._bad
        deleted = {read.source for read in bad.reads if read.exists and not os.path.exists(read.source.path)}
        own = [source for source in own if source not in deleted]
        if len(own) != 1 or files.from_frames(bad.error).given is not None:
            return Candidates(own, may_be_named=True)

        source = own[0]
        is_common = any(source in good.sources for good in self._good_traces)
        was_odd = self._was_odd_as_read(source)
        if is_common and bad.error is None and not was_odd and _is_too_small(source, self._good_traces[0]):
            return Candidates(own, may_be_named=False)
        if is_common or files.is_label(source):
            return Candidates(own, may_be_named=not self._a_cache_may_hide_the_file(is_common))

        if source in bad.sources and not was_odd:
            again = self._trace(bad.key).sources
            reads_another_instead = source not in again and not again <= bad.sources
            if reads_another_instead:
                return Candidates([], may_be_named=True)
        return Candidates(own, may_be_named=True)

    def _a_cache_may_hide_the_file(self, is_common: bool) -> bool:
        """Return True if another sample reads a kind of file at its first load only, which the bad one is past."""
        others = [key for key in patterns.keys_across(self._dataset, self._bad.key, 3) if key != self._bad.key]
        if not others:
            return False
        first_load = self._trace(others[-1])
        second_load = self._trace(others[-1])
        cached_kinds = set(map(_kind, first_load.sources - second_load.sources))
        if is_common:
            return bool(cached_kinds)
        return not cached_kinds <= set(map(_kind, self._bad.sources))

    def _was_odd_as_read(self, source: Source) -> bool:
        return origin.was_odd_as_read(self._fault, source, self._bad, self._good_traces)

    def _evidence_against_one_of(self, suspects: list[Source]) -> Evidence | None:
        """Return the evidence against the file whose reading failed, or that was odd as it was read."""
        error = self._bad.error
        reads = [read for read in self._bad.distinct_reads() if read.source in suspects]
        read_sources = [read.source for read in reads]

        # The load's last read of that file may say which member of it is meant.
        named = files.from_exception(error)
        if named is not None:
            return Evidence("exception", _last_within(read_sources, named) or named)
        if files.failed_in_a_decoder(error):
            decoded = _last_within(read_sources, files.being_decoded(error, read_sources))
            if decoded is None:
                return None
            return Evidence("decoding", decoded)

        odd = self._odd_file(suspects, reads)
        if odd is None:
            return None
        return Evidence("odd", odd)

    def _odd_file(self, suspects: list[Source], reads: list[Read]) -> Source | None:
        """Return the one file that is missing, or whose array was odd, where those of the good samples are not."""
        missing = [read.source for read in reads if not read.exists]
        others_miss_none = all(read.exists for good in self._good_traces for read in good.reads)
        if len(missing) == 1 and others_miss_none:
            return missing[0]

        if len(self._good_traces) < 2:
            return None  # one sample does not show what is usual
        all_were_read = set(suspects) <= {read.source for read in reads}
        if len(suspects) > 1 and not all_were_read:
            return None  # one that was read unseen may be odd as well

        odd = [read.source for read in reads if self._was_odd_as_read(read.source)]
        return sources.only([source for source in odd if not self._belongs_to_another_field(source)])

    def _belongs_to_another_field(self, source: Source) -> bool:
        return field_match.belongs_to_another_field(self._fault, source, self._bad.sample)

    def _is_the_samples_file(self, own: list[Source]) -> bool:
        """Return True if the sample reads one file of its own, and what is wrong with it has come from there."""
        if not is_one_file(own):
            return False
        fault, bad, good_traces = self._fault, self._bad, self._good_traces

        sample = bad.sample
        if bad.error is not None and good_traces:
            # A load that has failed before its other files were opened does not show which of them is at fault.
            usual_count = min(len(good.distinct_reads()) for good in good_traces)
            if len(bad.distinct_reads()) < usual_count:
                return False
            sample = good_traces[0].sample

        source = own[0]
        if len(own) > 1:
            source = Source(source.path)
        if fault.got is not None and origin.feeds_the_odd_chain(fault, source, bad, good_traces):
            return not self._belongs_to_another_field(source)

        load = field_match.Load(self._dataset, bad.key, sample, bad.error, bool(bad.in_threads), may_read_in_c=False)
        return field_match.came_from(fault, source, load)

    def is_proven_bad(self, source: Source) -> bool:
        """Return True if the file that the evidence is against is itself damaged, and no good sample needs it."""
        return self._lies_in_the_file(source) and not self._serves_good_samples(source)

    def _lies_in_the_file(self, source: Source) -> bool:
        """Return False where the way in which a sound file is read explains the fault as well."""
        fault, bad = self._fault, self._bad
        if bad.error is not None and files.failed_in_a_decoder(bad.error):
            texts = [error_text(link) for link in causes_of(bad.error)]
            return not any(word in text for word in _ABOUT_SETTINGS for text in texts)

        if any(read.windowed for read in bad.reads if read.source.path == source.path):
            return False
        if fault.aspect != "values":
            return not files.is_label(source)  # a text file's shape depends on its parser
        # If a single number is at fault, a NaN in the file may lie in a part that the sample does not use.
        return fault.got is None or bool(fault.got.shape)

    def _serves_good_samples(self, source: Source) -> bool:
        """Return True if a sample that loads reads the same file or member, as the neighbours in a shard do."""
        traces = list(self._good_traces)
        key = self._bad.key
        if type(key) is int:
            size = length(self._dataset) or 0
            traces += [self._trace(neighbour) for neighbour in (key - 1, key + 1) if 0 <= neighbour < size]

        for trace in traces:
            if trace.error is None:
                same_file = sources.within(trace.distinct_sources(), source.path)
                if any(source.member in (None, other.member) for other in same_file):
                    return True
        return False


def _last_within(read: Sequence[Source], file: Source | None) -> Source | None:
    """Return the last of the sources in `read` that is `file`, or a member of it."""
    if file is None:
        return None
    return next(reversed(sources.within(read, file.path)), None)


def _kind(source: Source) -> tuple[str, str]:
    """Return a file's folder and extension, which the corresponding files of all samples share."""
    return os.path.dirname(source.path), os.path.splitext(source.path)[1]


def _is_too_small(source: Source, good: Trace) -> bool:
    """Return True for a file that holds no more than one sample does, such as a mean, and so cannot hold them all."""
    stored = next((read.output for read in good.reads if read.source == source), None)
    sample = outline_of(good.sample)
    if stored is None or sample is None:
        return False
    return stored.size <= sample.size
