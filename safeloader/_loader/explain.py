"""From a batch's faults to the findings that are reported, each with its action and its culprit."""

from __future__ import annotations

from .._core.datasets import plain_key
from .._core.faults import Fault
from .._core.findings import Finding, with_others
from .._core.options import LEFT_OUT, Options
from .._core.text import brief
from .._diagnose.advice import SCAN_DATASET, SCAN_LOADER, conclude
from .._workers.batch import LoadedBatch
from .context import FetchContext


def explain(context: FetchContext, batch: LoadedBatch, stuck: bool = False) -> list[Finding]:
    options = context.options
    faults = _one_for_each_sample(_reportable(batch, options))
    for fault in faults:
        action = options.action(fault)
        if action in LEFT_OUT:
            action = "raised" if stuck else "replaced" if fault.finding.substitute else "dropped"
        substitute = fault.finding.substitute if action == "replaced" else None
        if fault.finding.check in options.enforce:
            fault.amend(level="error")
        worker = fault.finding.worker if fault.is_settled else context.worker
        fault.amend(action=action, worker=worker, substitute=substitute)
        check, is_an_error = fault.finding.check, fault.finding.level == "error"
        about_the_batch = check == "non-finite" or (is_an_error and check not in ("mismatch", "same-object"))
        if fault.entry is None and batch.keys and about_the_batch:
            fault.add_detail(f"the batch holds samples {brief(plain_key(batch.keys))}")
    raises = any(fault.finding.action == "raised" for fault in faults)
    unsettled = [fault for fault in faults if not fault.is_settled]
    replays = any(fault.entry is not None for fault in unsettled) and batch.keys and context.may_replay(raises)
    context.diagnoser.diagnose(batch, unsettled, len(batch.samples), replays=bool(replays))
    offer_replay = bool(batch.keys) and not replays and options.replay is None
    for fault in unsettled:
        conclude(fault, SCAN_LOADER if context.link.is_custom else SCAN_DATASET, offer_replay)
    for fault in batch.faults:
        if fault.error is not None and not raises:
            # It leads back to the batch, and would keep the samples until a collection.
            fault.error.__traceback__ = None
        fault.error = None
    batch.faults.clear()
    return [fault.finding for fault in faults]


def _one_for_each_sample(faults: list[Fault]) -> list[Fault]:
    """A sample's gravest fault speaks for its others. A `drift` stays apart, as the main process may yet refute it."""
    groups: dict[int | None, list[Fault]] = {}
    for fault in faults:
        alone = fault.entry is None or fault.finding.check == "drift"
        groups.setdefault(-id(fault) if alone else fault.entry, []).append(fault)
    chosen = []
    for group in groups.values():
        first, *others = sorted(group, key=lambda fault: fault.finding.level != "error")
        first.finding = with_others(first.finding, [other.finding for other in others])
        chosen.append(first)
    return chosen


def _reportable(batch: LoadedBatch, options: Options) -> list[Fault]:
    """The one fault that raises; or else all, with just one for a sample that is left out."""
    raised = [fault for fault in batch.faults if options.action(fault) == "raised"]
    if not raised:
        left_out = {fault.entry: fault for fault in reversed(batch.faults) if options.action(fault) in LEFT_OUT}
        kept = (fault for fault in batch.faults if left_out.get(fault.entry, fault) is fault)
        return [fault for fault in kept if fault.finding.check not in options.ignore]
    first = next((fault for fault in raised if fault.finding.check != "same-object"), raised[0])
    for alias in (fault for fault in batch.faults if fault.finding.check == "same-object" and fault is not first):
        first.amend(details=(alias.finding.problem,), help=alias.finding.help[:1])
        first.aspect = "other"
    alike = {f.entry for f in raised if (f.finding.problem, f.path) == (first.finding.problem, first.path)}
    if len(alike) == len(batch.samples) > 1 and not first.finding.details:
        first.amend(details=(f"all {len(alike)} samples of this batch fail alike, so no one file is the cause",))
    return [first]
