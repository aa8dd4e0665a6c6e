"""An exception of a stream that is no one sample's fault."""

from __future__ import annotations

import traceback

from .faults import Fault
from .findings import location
from .outside_causes import causes_of
from .text import count, error_text

# These parse many rows before they give the first, so the row that is due is seldom the one that they refuse.
_READERS_OF_CHUNKS = ("datasets.packaged_modules.", "pandas.io.", "pyarrow.")
_ADVICE = "a reader may parse many rows at once, so the fault can lie anywhere in what it was reading"


def blame_the_stream(fault: Fault, samples_read: int) -> bool:
    """Word a stream's exception as that of the stream, unless it is the due sample's. Return True if it was not.

    Before its first sample a stream opens its files, and may read all of them. The fault's file must be known by now.
    """
    finding = fault.finding
    if fault.error is None or finding.check != "load" or fault.aspect != "raised":
        return False
    causes = causes_of(fault.error)
    is_of_a_chunk = any(map(_has_left_a_reader_of_chunks, causes))
    if samples_read and not is_of_a_chunk:
        return False

    problem = "the stream failed before its first sample"
    if samples_read:
        problem = f"the stream failed after {count(samples_read, 'sample')}"
    if finding.file is not None:
        problem += f", in {location(finding)}"
    fault.amend(problem=f"{problem}: {error_text(causes[-1])}", position=None, blame="nothing")
    if is_of_a_chunk:
        fault.advise(_ADVICE)
    return True


def _has_left_a_reader_of_chunks(error: BaseException) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_READERS_OF_CHUNKS) for module in modules)
