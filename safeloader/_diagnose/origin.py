"""File or transform: where a sample became what it is."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from .._core.faults import Fault
from . import chains
from .files import reads_of
from .proof import decoding_frames, is_odd_as_reported
from .sources import Source
from .summaries import ValueSummary, facts, is_odd
from .trace import Step, Trace


def _usual(looks: Sequence[ValueSummary | None]) -> str:
    texts = {str(look._replace(span=None)) for look in looks if look is not None}
    return f"; other samples are {texts.pop()}" if len(texts) == 1 else ""


def _as_read(
    source: Source | None, bad: Trace, goods: Sequence[Trace]
) -> tuple[ValueSummary | None, list[ValueSummary | None]]:
    peers = [reads_of(good) for good in goods]
    for place, read in enumerate(reads_of(bad)):
        if source is not None and read.source.path == source.path and source.member in (None, read.source.member):
            return read.look, [peer[place].look for peer in peers if place < len(peer)]
    return None, []


def was_odd_as_read(fault: Fault, source: Source, bad: Trace, goods: Sequence[Trace]) -> bool:
    return is_odd_as_reported(fault, *_as_read(source, bad, goods))


def _same_step(step: Step, goods: Sequence[Trace]) -> list[Step]:
    return [other for good in goods for other in good.steps if other.key == step.key]


def explain_exception(fault: Fault, source: Source | None, bad: Trace, goods: Sequence[Trace]) -> None:
    running = [step for step in bad.steps if not step.finished]
    step = next(reversed(running or bad.steps), None)
    look, theirs = _as_read(source, bad, goods)
    if running and fault.finding.origin is None and not decoding_frames(bad.error):
        fault.amend(transform=chains.step_name(running[-1].places[-1].step))
    if step is not None and fault.finding.transform == chains.step_name(step.places[-1].step):
        others = _usual([other.before for other in _same_step(step, goods)])
        given = f" on {step.before}{'' if others.endswith(str(step.before)) else others}" if step.before else ""
        fault.amend(origin=f"raised in {chains.label(step.places)}{given}")
    if is_odd(look, theirs, "raised"):
        already = f"already {look} when read from the file{_usual(theirs)}"
        if fault.finding.origin is None:
            fault.amend(origin=already)
        elif step is None or look != step.before:
            fault.add_detail(already)


def _chain_behind(fault: Fault, bad: Trace, goods: Sequence[Trace]) -> list[Step]:
    """The steps that made the field at fault, or none if no chain ends in something like it."""
    by_chain = collections.defaultdict(list)
    for step in bad.steps:
        by_chain[step.chain].append(step)
    for steps in reversed(by_chain.values()):
        end = steps[-1].after
        peers = [[step for step in good.steps if step.chain == steps[0].chain] for good in goods]
        ends = [peer[-1].after for peer in peers if peer]
        alike = end is not None and fault.got in end.field_types and (fault.aspect != "values" or any(end.violating))
        if is_odd(end, ends, fault.aspect) if ends else alike:
            earlier = [step for step in bad.steps if step.chain < steps[0].chain]
            # One chain may feed the next, as with a transform of its own that follows a Compose.
            while earlier and earlier[-1].after is not None and earlier[-1].after == steps[0].before:
                steps.insert(0, earlier.pop())
            return steps
    return []


def feeds_the_odd_chain(fault: Fault, source: Source, bad: Trace, goods: Sequence[Trace]) -> bool:
    """True if the transforms that made the field at fault began with what was read from this file."""
    look = _as_read(source, bad, goods)[0]
    steps = _chain_behind(fault, bad, goods)
    return look is not None and bool(steps) and steps[0].before == look


def _was_fine(step: Step, fault: Fault, usual: Sequence[ValueSummary | None]) -> bool:
    if step.before is None or step.after is None:
        return False
    if any(usual):
        return not is_odd(step.before, usual, fault.aspect)
    # With no good sample to compare, the last step that changed this property is the one to look at.
    return facts(step.before, fault.aspect) != facts(step.after, fault.aspect)


def explain_oddity(fault: Fault, source: Source | None, bad: Trace, goods: Sequence[Trace]) -> None:
    """Walk the transforms backwards while the sample differs in something that the good ones share."""
    steps = _chain_behind(fault, bad, goods)
    usual: list[ValueSummary | None] = []
    for step in reversed(steps):
        # A step under RandomApply may have no counterpart, and then the good samples were as at the next step.
        usual = [other.before for other in _same_step(step, goods)] or usual
        if _was_fine(step, fault, usual) and step.after is not None:
            transform = step.places[-1].step
            origin = f"became {step.after} in {chains.label(step.places)}, from {step.before}"
            fault.amend(origin=origin, transform=chains.step_name(transform))
            if fault.aspect == "shape" and (advice := chains.advice_on(transform)):
                fault.advise(advice)
            return
    look, theirs = _as_read(source, bad, goods)
    others = "" if fault.aspect == "values" else _usual(theirs)
    if is_odd_as_reported(fault, look, theirs):
        fault.amend(origin=f"already {look} when read from the file{others}")
    elif not goods:
        return  # every sample is like this one, so its file is no more the cause than any other
    elif steps and is_odd_as_reported(fault, steps[0].before, usual):
        was = f"; the file was read as {look}" if look is not None and look != steps[0].before else ""
        where = "when read from the file" if look == steps[0].before else "before the first transform"
        fault.amend(origin=f"already {steps[0].before} {where}{was}")
    elif look is not None and fault.got is not None and fault.got.shape:  # a label does not come out of an image
        changed = any(theirs) and fault.got not in look.field_types
        fault.amend(origin=f"read from the file as {look}" + ("; it became odd after that, in __getitem__" * changed))
