"""Loading a bad sample again, beside a few good ones, to see where it goes wrong."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.datasets import innermost
from .._core.faults import Fault
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.randomness import RandomState
from .._core.text import error_text
from . import chains, child, fields, files, origin, patterns, proof, sources
from .chance import Judgement, Trial
from .excuses import DRAWN
from .files import reads_of
from .recurrence import can_be_checked, shows
from .sources import Source
from .summaries import summarize
from .trace import Trace, trace_of

GOODS = 3
_LOADS_FOR_AN_OWN_FILE = 12
_NOT_REPRODUCED = "not reproduced when loaded again, so it may be random or transient"
_RANDOM_STEP = "the sample is fine without {step}, which is random: change that step, or handle its result after it"


class Replayed(NamedTuple):
    finding: Finding
    has_files: bool  # the fault was reproduced, and its file was looked for
    random_step: str | None = None  # the name of the random transform that causes the fault
    comes_and_goes: bool = False  # a load of the sample was free of the fault


@dataclasses.dataclass(frozen=True)
class Rewind:
    """How to bring the global generators to where they stood: restore `state`, then load the `earlier` keys."""

    state: RandomState
    earlier: Sequence[Any]


def cause_of(fault: Fault) -> tuple[Any, ...]:
    return fault.finding.check, fault.finding.field, fault.finding.cause


class Replayer:
    """Replays some faults of one dataset. The `known` keys are likely to load."""

    def __init__(self, dataset: Any, known: Sequence[Any], random_steps: dict[Any, str], passing: set[Any]) -> None:
        self._passing = set(passing)  # the causes for which a sample has loaded on a retry
        self._dataset, self._known = dataset, known
        self._random_steps: dict[Any, str] = dict(random_steps)  # by cause
        self._goods: dict[Any, list[Trace]] = {}  # by cause and part of the dataset

    def replay(self, fault: Fault, key: Any, rewind: Rewind | None, blame_only: bool) -> Replayed:
        """The finding with its blame, and unless `blame_only` with its file and origin."""
        fault = dataclasses.replace(fault)
        traces = _load_twice(fault, self._dataset, key, rewind)
        failure = traces[0].error
        if failure is not None and not any(shows(fault, trace) for trace in traces) and traces[1].error is not None:
            fault.add_detail(f"it could not be loaded again in a confined child: {error_text(failure)}")
            return Replayed(fault.finding, has_files=False)
        get_goods = functools.partial(self._goods_for, fault, key)
        trial = Trial(fault, self._dataset, traces, get_goods)
        judgement = trial.judge(
            find_step=cause_of(fault) not in self._random_steps, comes_and_goes=cause_of(fault) in self._passing
        )
        if judgement.blame == "nothing":
            self._passing.add(cause_of(fault))
        fault.amend(blame=fault.finding.blame or judgement.blame)
        has_files = judgement.trace is not None and not blame_only
        if judgement.trace is not None and not blame_only:
            _explain(fault, self._dataset, judgement.trace, get_goods(), steady=judgement.blame != "nothing")
        step = self._name_the_random_step(fault, judgement, traces)
        if judgement.trace is None:
            fault.amend(origin=fault.finding.origin or _NOT_REPRODUCED)
        elif judgement.blame == "nothing":
            fault.add_detail("it does not happen at every load, so something in it is random")
        return Replayed(fault.finding, has_files, step, judgement.blame == "nothing")

    def _goods_for(self, fault: Fault, key: Any) -> list[Trace]:
        kind = cause_of(fault), id(innermost(self._dataset, key)[0])
        if kind not in self._goods:
            self._goods[kind] = _good_traces(self._dataset, key, self._known, fault)
        return self._goods[kind]

    def _name_the_random_step(self, fault: Fault, judgement: Judgement, traces: Sequence[Trace]) -> str | None:
        """A transform is looked for once for each cause, and stands for the later samples that are cleared alike."""
        if judgement.step is not None:
            self._random_steps[cause_of(fault)] = chains.step_name(judgement.step)
        steps = {chains.step_name(step): step for trace in traces for step in trace.random_steps}
        name = self._random_steps.get(cause_of(fault))
        if not judgement.needs_a_random_step or name is None or name not in steps:
            if judgement.blame == "nothing" and steps and fault.finding.transform is None:
                fault.add_detail(f"its random transforms are {', '.join(steps)}")
            return None
        # The step inside a RandomApply says more than the RandomApply does.
        if fault.finding.transform is None or not chains.is_chain(steps[name]):
            fault.amend(transform=name)
        fault.amend(origin=fault.finding.origin or f"made by {name}, at random", help=(_RANDOM_STEP.format(step=name),))
        return name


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
        if trace.error is None and not (can_be_checked(fault) and shows(fault, trace)):
            traces.append(trace)
    return traces


def _load_twice(fault: Fault, dataset: Any, key: Any, rewind: Rewind | None) -> list[Trace]:
    """Only the first load has the old random state."""
    if rewind is not None:
        rewind.state.restore()
        for earlier in rewind.earlier:
            with may_fail():
                child.load_again(dataset, earlier)
    return [trace_of(dataset, key, fault.violates) for _ in range(2)]


def _explain(fault: Fault, dataset: Any, bad: Trace, goods: list[Trace], steady: bool) -> None:
    """Add the file and the origin that a load which shows the fault gives."""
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
        _look_at_the_tail(fault, *innermost(dataset, bad.key))


def _drawn_files(dataset: Any, bad: Trace, goods: list[Trace]) -> list[Source]:
    """The files that this load has read by chance. A sample's own file may be in their folder, as in a mosaic."""
    folders = proof.drawn_at_random(dataset, goods)
    drawn = [read.source for read in reads_of(bad) if os.path.dirname(read.source.path) in folders]
    own = set(drawn)
    with child.failures_uncounted():
        for _ in range(_LOADS_FOR_AN_OWN_FILE):
            if own:
                own &= trace_of(dataset, bad.key).sources
    return [source for source in drawn if source not in own]


def _find_file(dataset: Any, fault: Fault, bad: Trace, goods: list[Trace], steady: bool) -> Source | None:
    """Record the sample's files, and return the one at fault. With none at fault, `file` is the sample's only one."""
    candidates, firm = files.particular(bad, goods)
    drawn = _drawn_files(dataset, bad, goods)
    if fault.finding.file is None and fault.listed is None and candidates and firm and not drawn:
        candidates, firm = _steady(dataset, fault, candidates, bad, goods)
    culprit, evidence = _at_fault(fault, sources.narrowest([*candidates, *drawn]) if firm or drawn else [], bad, goods)
    if drawn and (culprit in drawn or (culprit is None and not steady)):
        if culprit is None and len(drawn) == 1:
            culprit = drawn[0]
        evidence = "drawn"
        fault.amend(blame="nothing", help=(DRAWN.format(path=" or ".join(source.path for source in drawn[:3])),))
    candidates = [each for each in candidates if each not in drawn]
    if culprit is not None:
        files.name_files(fault, candidates, culprit, evidence)
    elif fault.finding.file is not None:
        return None
    elif firm and evidence != "drawn" and _is_the_samples_file(dataset, fault, candidates, bad, goods):
        files.name_files(fault, candidates, None, "replay")
    else:
        files.list_files(fault, [*candidates, *bad.in_threads])
    return culprit


def _is_the_samples_file(dataset: Any, fault: Fault, candidates: list[Source], bad: Trace, goods: list[Trace]) -> bool:
    """True if the sample reads one file of its own, and what is wrong with it has come from there."""
    if not files.is_one_file(candidates):
        return False
    # A load that has failed before its other files were opened does not show which of them is at fault.
    if bad.error is not None and goods and len(reads_of(bad)) < min(len(reads_of(good)) for good in goods):
        return False
    source = candidates[0] if len(candidates) == 1 else Source(candidates[0].path)
    if fault.got is not None and origin.feeds_the_odd_chain(fault, source, bad, goods):
        return not fields.is_another_fields(fault, source, bad.sample)
    sample = goods[0].sample if bad.error is not None and goods else bad.sample
    load = fields.Load(dataset, bad.key, sample, bad.error, bool(bad.in_threads), may_read_in_c=False)
    return fields.came_from(fault, source, load)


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
    odd = [source for source in odd if not fields.is_another_fields(fault, source, bad.sample)]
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
    if len(candidates) != 1 or (bad.error is not None and files.from_frames(bad.error)[1] is not None):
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
