"""Loading a bad sample again, beside a few good ones, to see where it goes wrong."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.datasets import innermost
from .._core.faults import Fault
from .._core.fields import read_out, type_of, value_at
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.randomness import RandomState
from .._core.text import error_text
from . import child, files, origin, patterns, sources
from .summaries import summarize
from .trace import Trace, trace_of

GOODS = 3
_TRIES = 2  # `_steady` may need a third


class Replayed(NamedTuple):
    finding: Finding
    reproduced: bool
    in_the_file: bool = False


@dataclasses.dataclass(frozen=True)
class Rewind:
    """How to bring the global generators to where they stood: restore `state`, then load the `earlier` keys."""

    state: RandomState
    earlier: Sequence[Any]


def shows(fault: Fault, trace: Trace) -> bool:
    """True if this load went wrong in the way that `fault` did."""
    if fault.aspect == "raised" or trace.error is not None:
        same = type(trace.error).__name__ == fault.finding.cause
        # In a confined child, an inherited pipe or socket raises an OSError of its own.
        same = same and getattr(trace.error, "errno", None) == getattr(fault.error or trace.error, "errno", None)
        return fault.aspect == "raised" and same
    if fault.got is None:
        return True
    with may_fail():  # this time the sample may lack the field
        value = value_at(trace.sample, fault.path)
        alike = type_of(read_out(value) if fault.got.kind in ("mapping", "sequence", "numbers") else value)
        same = alike == fault.got or (fault.got.kind == "numbers" and alike.kind == "sequence")
        return same and (fault.violates is None or fault.violates(value))
    return False


def good_traces(dataset: Any, key: Any, known: Sequence[Any], fault: Fault) -> list[Trace]:
    """Traces of samples that do not share the fault, from the same part of a `ConcatDataset` if there are any."""
    part = innermost(dataset, key)[0]
    candidates = [*known, *patterns.keys_across(dataset, key, 8)]
    candidates = [other for place, other in enumerate(candidates) if other != key and other not in candidates[:place]]
    candidates.sort(key=lambda other: innermost(dataset, other)[0] is not part)
    traces: list[Trace] = []
    for other in candidates[: 3 * GOODS]:
        if len(traces) == GOODS or (traces and innermost(dataset, other)[0] is not part):
            break
        trace = trace_of(dataset, other, fault.violates)
        if trace.error is None and (fault.got is None or not shows(fault, trace)):
            traces.append(trace)
    return traces


def _reproduce(fault: Fault, dataset: Any, key: Any, rewind: Rewind | None) -> Trace:
    if rewind is not None:
        rewind.state.restore()
        for earlier in rewind.earlier:
            with may_fail():
                child.load_again(dataset, earlier)
    for _ in range(_TRIES):
        if shows(fault, trace := trace_of(dataset, key, fault.violates)) or trace.error is not None:
            break
    return trace


def replay(dataset: Any, key: Any, fault: Fault, goods: Callable[[], list[Trace]], rewind: Rewind | None) -> Replayed:
    """The finding with its file and origin."""
    fault = dataclasses.replace(fault)
    bad = _reproduce(fault, dataset, key, rewind)
    if not shows(fault, bad):
        if bad.error is None:
            origin_text = "not reproduced when loaded again, so it may be random or transient"
            fault.amend(origin=fault.finding.origin or origin_text)
        else:
            detail = f"it could not be loaded again in a confined child: {error_text(bad.error)}"
            fault.amend(details=(*fault.finding.details, detail))
        return Replayed(fault.finding, reproduced=False)
    others = goods()
    candidates, firm = files.particular(bad, others)
    if fault.finding.file is None and candidates and firm:
        candidates, firm = _steady(dataset, key, fault, candidates, bad, others)
    source = _settle_file(fault, candidates, firm, bad, others)
    if fault.aspect == "raised":
        origin.explain_exception(fault, source, bad, others)
    elif fault.aspect != "other":
        origin.explain_oddity(fault, source, bad, others)
    has_own_file = source is not None and not any(read.source.path == source.path for t in others for read in t.reads)
    if not has_own_file:
        _look_at_the_tail(fault, *innermost(dataset, key))
    return Replayed(fault.finding, True, fault.in_the_file)


def _kind(source: sources.Source) -> tuple[str, str]:
    return os.path.dirname(source.path), os.path.splitext(source.path)[1]


def _is_too_small(source: sources.Source, good: Trace) -> bool:
    """A file that holds no more than one sample does, such as a mean, is not where all the samples come from."""
    held = next((read.look for read in good.reads if read.source == source), None)
    sizes = [
        sum(math.prod(t.shape or ()) for t in look.field_types) for look in (held, summarize(good.sample, None)) if look
    ]
    return len(sizes) == 2 and sizes[0] <= sizes[1]


def _steady(
    dataset: Any, key: Any, fault: Fault, candidates: list[sources.Source], bad: Trace, goods: list[Trace]
) -> tuple[list[sources.Source], bool]:
    """The candidates that are not temporary or drawn at random, and False if a cache may hide a better one."""

    def reads(which: Any) -> set[sources.Source]:
        return {read.source for read in trace_of(dataset, which).reads}

    gone = {read.source for read in bad.reads if read.exists and not os.path.exists(read.source.path)}
    candidates = [source for source in candidates if source not in gone]
    if len(candidates) != 1 or (bad.error is not None and files.from_frames(bad.error, stream=False)[1] is not None):
        return candidates, True
    (lone,), first = candidates, {read.source for read in bad.reads}
    is_common = any(read.source == lone for good in goods for read in good.reads)
    if (
        is_common
        and bad.error is None
        and not origin.was_odd_as_read(fault, lone, bad, goods)
        and _is_too_small(lone, goods[0])
    ):
        return candidates, False
    if is_common or files.is_label(lone):
        others = [other for other in patterns.keys_across(dataset, key, 3) if other != key][-1:]
        cached = {_kind(source) for other in others for source in reads(other) - reads(other)}
        return candidates, not cached or (not is_common and cached <= set(map(_kind, first)))
    if lone not in first or origin.was_odd_as_read(fault, lone, bad, goods):
        return candidates, True
    again = reads(key)
    return candidates if lone in again or again <= first else [], True


def _settle_file(
    fault: Fault, candidates: list[sources.Source], firm: bool, bad: Trace, goods: list[Trace]
) -> sources.Source | None:
    known = fault.finding.file
    if known is not None:
        inside = [source for source in candidates if sources.same_file(source.path, known)]
        return inside[0] if len(inside) == 1 else sources.Source(known)
    if candidates and not firm:
        fault.amend(files=(candidates[0].path,))
    elif candidates:
        files.name_files(fault, candidates, files.single_out(fault, candidates, bad, goods), "replay")
    return sources.Source(fault.finding.file, fault.finding.member) if fault.finding.file else None


def _look_at_the_tail(fault: Fault, dataset: Any, key: Any) -> None:
    past_the_end = fault.finding.cause == "IndexError"
    if type(key) is int and (past_the_end or fault.aspect == "shape"):
        with may_fail():
            if tail := patterns.bad_tail(dataset, key, None if past_the_end else fault.path):
                fault.amend(help=(tail.advice(dataset),))
