"""From a batch's faults to the findings that are reported, each with its action and its culprit."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from .._datasets import plain_key
from .._diagnose import streams
from .._diagnose.culprit import Suspect, conclude
from .._findings import Fault, Finding, with_others
from .._messages import brief
from .._options import LEFT_OUT, Options
from .parcel import Draft

if TYPE_CHECKING:
    from .assemble import Assembler


def explain(assembler: Assembler, draft: Draft, stuck: bool = False) -> list[Finding]:
    faults = _one_for_each_sample(_reportable(draft, assembler.options))
    draft.faulty = {fault.entry for fault in draft.faults}
    if draft.opened is not None:
        draft.opened.settle(draft.faulty)
    for fault in faults:
        action = assembler.options.action(fault)
        if action in LEFT_OUT:
            action = "raised" if stuck else "replaced" if fault.finding.substitute else "dropped"
        substitute = fault.finding.substitute if action == "replaced" else None
        fault.amend(action=action, worker=assembler.worker, substitute=substitute)
        if fault.entry is not None:
            _diagnose(fault, fault.entry, draft, assembler)
            continue
        assembler.diagnoser.note(fault)
        finding = fault.finding
        if draft.keys and finding.check in ("collate", "transfer", "load") and finding.level == "error":
            fault.amend(details=(*finding.details, f"the batch holds samples {brief(plain_key(draft.keys))}"))
    raises = any(fault.finding.action == "raised" for fault in faults)
    for fault in draft.faults:
        if fault.error is not None and not raises:
            # It leads back to the draft, and would keep the samples until a collection.
            fault.error.__traceback__ = None
        fault.error = None
    draft.faults.clear()
    return [fault.finding for fault in faults]


def _diagnose(fault: Fault, entry: int, draft: Draft, assembler: Assembler) -> None:
    diagnoser, key = assembler.diagnoser, draft.keys[entry] if draft.keys is not None else None
    if key is None:
        fault.amend(**({"entry": entry} if draft.start is None else {"position": draft.start + entry}))
    diagnoser.note(fault, key, draft.samples[entry], len(draft.samples))
    replays = key is None or assembler.may_replay(raising=fault.finding.action == "raised")
    if key is not None:
        known_good = functools.partial(assembler.context.known_keys, draft) if replays else None
        diagnoser.investigate([Suspect(fault, key, draft.opened, draft.rewind(entry) if replays else None)], known_good)
    elif entry < len(draft.variables):
        diagnoser.note_sources(fault, streams.sources_of(draft.variables[entry]))
    conclude(fault, offer_replay=not replays and assembler.options.replay is None)


def _one_for_each_sample(faults: list[Fault]) -> list[Fault]:
    """A sample's gravest fault speaks for its others. A `drift` stays apart, as the main process may yet refute it."""
    groups: dict[Any, list[Fault]] = {}
    for fault in faults:
        alone = fault.entry is None or fault.finding.check == "drift"
        groups.setdefault(-id(fault) if alone else fault.entry, []).append(fault)
    chosen = []
    for group in groups.values():
        first, *others = sorted(group, key=lambda fault: fault.finding.level != "error")
        first.finding = with_others(first.finding, [other.finding for other in others])
        chosen.append(first)
    return chosen


def _reportable(draft: Draft, options: Options) -> list[Fault]:
    """The one fault that raises; or else all, with just one for a sample that is left out."""
    raised = [fault for fault in draft.faults if options.action(fault) == "raised"]
    if not raised:
        left_out = {fault.entry: fault for fault in reversed(draft.faults) if options.action(fault) in LEFT_OUT}
        kept = (fault for fault in draft.faults if left_out.get(fault.entry, fault) is fault)
        return [fault for fault in kept if fault.finding.check not in options.ignore]
    first = next((fault for fault in raised if fault.finding.check != "same-object"), raised[0])
    for alias in (
        fault.finding for fault in draft.faults if fault.finding.check == "same-object" and fault is not first
    ):
        first.amend(details=(alias.problem,), help=alias.help[:1])
        first.aspect = "other"
    alike = {
        fault.entry for fault in raised if (fault.finding.problem, fault.path) == (first.finding.problem, first.path)
    }
    if len(alike) == len(draft.samples) > 1 and not first.finding.details:
        first.amend(details=(f"all {len(alike)} samples of this batch fail alike, so no one file is the cause",))
    return [first]
