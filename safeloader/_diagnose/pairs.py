"""Comparing the files of one sample with each other, such as an image and its mask."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from .._core.evidence import MOST_FILES
from .._core.faults import Fault
from .trace import Read, Trace

_MOST_CHANNELS = 4
_FEWEST_TO_COMPARE = 2


def add_sizes_of_files(fault: Fault, bad: Trace, good_traces: Sequence[Trace]) -> None:
    """Say what each file of a failed load was read as, if two of them differ in size where good samples' agree.

    Neither file is named as the culprit, since either may be the wrong one.
    """
    ours = _reads_of_arrays(bad)
    theirs = [_reads_of_arrays(good) for good in good_traces]
    if len(theirs) < _FEWEST_TO_COMPARE or any(len(reads) < len(ours) for reads in theirs):
        return

    for first, second in itertools.combinations(range(min(len(ours), MOST_FILES)), 2):
        usually_agree = all(_sides(reads[first]) == _sides(reads[second]) for reads in theirs)
        if usually_agree and _sides(ours[first]) != _sides(ours[second]):
            fault.add_detail(f"{_as_read(ours[first])} and {_as_read(ours[second])}; in other samples the sizes agree")
            fault.advise("check that the two belong together, and if they do, make one anew at the size of the other")
            return


def _reads_of_arrays(trace: Trace) -> list[Read]:
    return [read for read in trace.distinct_reads() if read.output is not None]


def _sides(read: Read) -> list[int]:
    """Return the sizes of a file's array, without any that may count its channels."""
    assert read.output is not None
    shape = read.output.field_types[0].shape or ()
    return [size for size in shape if size > _MOST_CHANNELS]


def _as_read(read: Read) -> str:
    """Return a file's name and array. Its folder is shown too, as an image and its mask often have the same name."""
    folder, name = os.path.split(read.source.path)
    short_path = os.path.join(os.path.basename(folder), name)
    if read.source.member:
        short_path += f", {read.source.member},"
    return f"{short_path} is {read.output}"
