"""Loading a bad sample again, beside a few good ones, to see where it goes wrong."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.datasets import innermost
from .._core.exceptions import causes_of
from .._core.faults import Fault
from .._core.fields import read_out, type_of, value_at
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.randomness import RandomState
from .._core.text import error_text
from . import child, files, origin, patterns, proof, sources
from .excuses import DRAWN
from .files import reads_of
from .sources import Source
from .summaries import summarize
from .trace import Trace, trace_of

GOODS = 3

GoodTraces = dict[tuple[Any, ...], list[Trace]]  # by a fault's cause and its part of the dataset


class Replayed(NamedTuple):
    finding: Finding
    reproduced: bool


@dataclasses.dataclass(frozen=True)
class Rewind:
    """How to bring the global generators to where they stood: restore `state`, then load the `earlier` keys."""

    state: RandomState
    earlier: Sequence[Any]


def shows(fault: Fault, trace: Trace) -> bool:
    """True if this load went wrong in the way that `fault` did."""
    if fault.aspect == "raised" or trace.error is not None:
        same = trace.error is not None and type(causes_of(trace.error)[-1]).__name__ == fault.finding.cause
        # In a confined child, an inherited pipe or socket raises an OSError of its own.
        same = same and getattr(trace.error, "errno", None) == getattr(fault.error or trace.error, "errno", None)
        return fault.aspect == "raised" and same
    if fault.got is None:
        return fault.recurs is None or fault.recurs(trace.sample)
    with may_fail():  # this time the sample may lack the field
        value = value_at(trace.sample, fault.path)
        alike = type_of(read_out(value) if fault.got.kind in ("mapping", "sequence", "numbers") else value)
        same = alike == fault.got or (fault.got.kind == "numbers" and alike.kind == "sequence")
        return same and (fault.violates is None or fault.violates(value))
    return False


def _good_traces(dataset: Any, key: Any, known: Sequence[Any], fault: Fault) -> list[Trace]:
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
        if trace.error is None and ((fault.got is None and fault.recurs is None) or not shows(fault, trace)):
            traces.append(trace)
    return traces


def _reproduce(fault: Fault, dataset: Any, key: Any, rewind: Rewind | None) -> tuple[Trace, bool]:
    """A load that shows the fault if one does, and whether both tries did. Only the first has the old random state."""
    if rewind is not None:
        rewind.state.restore()
        for earlier in rewind.earlier:
            with may_fail():
                child.load_again(dataset, earlier)
    traces = [trace_of(dataset, key, fault.violates) for _ in range(2)]
    showing = [trace for trace in traces if shows(fault, trace)]
    return (showing or traces)[0], len(showing) == len(traces)


def replay(
    dataset: Any, key: Any, fault: Fault, rewind: Rewind | None, known: Sequence[Any], cache: GoodTraces
) -> Replayed:
    """The finding with its file and origin. The `known` keys are likely to load."""
    fault = dataclasses.replace(fault)
    bad, steady = _reproduce(fault, dataset, key, rewind)
    if not shows(fault, bad):
        if bad.error is None:
            origin_text = "not reproduced when loaded again, so it may be random or transient"
            fault.amend(origin=fault.finding.origin or origin_text, blame="nothing")
        else:
            fault.add_detail(f"it could not be loaded again in a confined child: {error_text(bad.error)}")
        return Replayed(fault.finding, reproduced=False)
    kind = fault.finding.check, fault.finding.field, fault.finding.cause, id(innermost(dataset, key)[0])
    if kind not in cache:
        cache[kind] = _good_traces(dataset, key, known, fault)
    goods = cache[kind]
    fault.amend(blame=fault.finding.blame or ("sample" if steady else "nothing"))
    if not steady:
        fault.add_detail("it does not happen at every load, so something in it is random")
    culprit = _find_file(dataset, fault, bad, goods, steady)
    source = Source(fault.listed) if fault.listed else None
    if fault.finding.file is not None:
        source = Source(fault.finding.file, fault.finding.member)
    if fault.aspect == "raised":
        origin.explain_exception(fault, source, bad, goods)
    elif fault.aspect != "other":
        origin.explain_oddity(fault, source, bad, goods)
    may_be_the_file = fault.finding.blame == "sample" and not fault.finding.transform
    if culprit and may_be_the_file and proof.is_proof(fault, culprit, dataset, bad, goods):
        fault.amend(blame="file")
    if fault.finding.blame != "nothing" and (source is None or any(source.path in good.paths for good in goods)):
        _look_at_the_tail(fault, *innermost(dataset, key))
    return Replayed(fault.finding, reproduced=True)


def _find_file(dataset: Any, fault: Fault, bad: Trace, goods: list[Trace], steady: bool) -> Source | None:
    """Record the sample's files, and return the one at fault. With none at fault, `file` is the sample's only one."""
    drawn_folders = proof.drawn_at_random(dataset, goods)
    candidates, firm = files.particular(bad, goods)
    drawn = [read.source for read in reads_of(bad) if os.path.dirname(read.source.path) in drawn_folders]
    if fault.finding.file is None and fault.listed is None and candidates and firm and not drawn:
        candidates, firm = _steady(dataset, fault, candidates, bad, goods)
    culprit, evidence = _at_fault(fault, sources.narrowest([*candidates, *drawn]) if firm or drawn else [], bad, goods)
    if drawn and (culprit in drawn or (culprit is None and not steady)):
        culprit, evidence = culprit or (drawn[0] if len(drawn) == 1 else None), "drawn"
        fault.amend(blame="nothing", help=(DRAWN.format(path=" or ".join(source.path for source in drawn[:3])),))
    candidates = [each for each in candidates if each not in drawn]
    # A load that has failed before its other files were opened does not show which of them is at fault.
    cut_short = bad.error is not None and goods and len(reads_of(bad)) < min(len(reads_of(good)) for good in goods)
    if culprit is not None:
        files.name_files(fault, candidates, culprit, evidence)
    elif fault.finding.file is None and firm and not cut_short and evidence != "drawn":
        files.name_files(fault, candidates, None, "replay")
    elif fault.finding.file is None:
        files.list_files(fault, candidates)
    return culprit


def _at_fault(fault: Fault, candidates: list[Source], bad: Trace, goods: list[Trace]) -> tuple[Source | None, str]:
    """The file whose reading failed, or that was odd as it was read, and the evidence for that."""
    reads = [read for read in reads_of(bad) if read.source in candidates]
    named = files.from_exception(bad.error)
    if named or proof.decoding_frames(bad.error):
        held = named or proof.undecodable(bad.error, [read.source for read in reads])
        inside = [read.source for read in reversed(reads) if held and sources.same_file(read.source.path, held.path)]
        return inside[0] if inside else named, "exception" if named else "decoding"
    missing = [read.source for read in reads if not read.exists]
    if len(missing) == 1 and all(read.exists for good in goods for read in good.reads):
        return missing[0], "odd"
    odd = [read.source for read in reads if origin.was_odd_as_read(fault, read.source, bad, goods)]
    sure = len(odd) == 1 and len(goods) > 1 and (len(candidates) == 1 or set(candidates) <= {r.source for r in reads})
    return odd[0] if sure else None, "odd"


def _kind(source: Source) -> tuple[str, str]:
    return os.path.dirname(source.path), os.path.splitext(source.path)[1]


def _is_too_small(source: Source, good: Trace) -> bool:
    """A file that holds no more than one sample does, such as a mean, is not where all the samples come from."""
    held = next((read.look for read in good.reads if read.source == source), None)
    looks = [look for look in (held, summarize(good.sample, None)) if look]
    sizes = [sum(math.prod(each.shape or ()) for each in look.field_types) for look in looks]
    return len(sizes) == 2 and sizes[0] <= sizes[1]


def _steady(
    dataset: Any, fault: Fault, candidates: list[Source], bad: Trace, goods: list[Trace]
) -> tuple[list[Source], bool]:
    """The candidates that are not temporary or drawn at random, and False if a cache may hide a better one."""
    gone = {read.source for read in bad.reads if read.exists and not os.path.exists(read.source.path)}
    candidates = [source for source in candidates if source not in gone]
    if len(candidates) != 1 or (bad.error is not None and files.from_frames(bad.error, stream=False)[1] is not None):
        return candidates, True
    (lone,) = candidates
    is_common = any(lone in good.sources for good in goods)
    was_odd = origin.was_odd_as_read(fault, lone, bad, goods)
    if is_common and bad.error is None and not was_odd and _is_too_small(lone, goods[0]):
        return candidates, False
    if is_common or files.is_label(lone):
        others = [other for other in patterns.keys_across(dataset, bad.key, 3) if other != bad.key][-1:]
        once = (trace_of(dataset, other).sources - trace_of(dataset, other).sources for other in others)
        cached = {_kind(source) for read_once in once for source in read_once}
        return candidates, not cached or (not is_common and cached <= set(map(_kind, bad.sources)))
    if lone not in bad.sources or was_odd:
        return candidates, True
    again = trace_of(dataset, bad.key).sources
    return candidates if lone in again or again <= bad.sources else [], True


def _look_at_the_tail(fault: Fault, dataset: Any, key: Any) -> None:
    past_the_end = fault.finding.cause == "IndexError"
    if type(key) is int and (past_the_end or fault.aspect == "shape"):
        with may_fail():
            if tail := patterns.bad_tail(dataset, key, None if past_the_end else fault.path):
                fault.amend(help=(tail.advice(dataset),))
