"""From a batch's faults to the findings that are reported, each with its action and its culprit."""

from __future__ import annotations

from .._checks.nan_history import FieldKey
from .._core.datasets import plain_key
from .._core.faults import Fault
from .._core.findings import Action, with_detail, with_others
from .._core.options import LEFT_OUT, Options
from .._core.text import brief
from .._diagnose.advice import SCAN_DATASET, SCAN_LOADER, conclude
from .._diagnose.every_sample import CommonFailure, common_failure
from .._workers.batch import MISSING, LoadedBatch
from .context import FetchContext
from .groups import Rivals
from .result import BatchResult


def report_faults(context: FetchContext, batch: LoadedBatch, result: BatchResult) -> None:
    """Diagnose the batch's faults, put their findings into `result`, and clear the faults."""
    by_sample = _by_sample(_reportable(batch, context.options))
    faults = list(map(_gravest, by_sample))
    for fault in faults:
        _set_action(context, fault, result.stuck)
        if fault.finding.check == "validate-batch":
            fault.amend(batch_indices=tuple(map(plain_key, result.keys or ())))
        elif batch.keys and _is_about_the_batch(fault):
            fault.add_detail(f"the batch holds samples {brief(plain_key(batch.keys))}")
    is_raising = any(fault.finding.action == "raised" for fault in faults)
    if is_raising and _report_if_every_sample_fails(context, batch, faults, result):
        _clear_faults(batch, is_raising)
        return

    rivals = {place: Rivals(fault) for place, fault in enumerate(faults) if fault.rivals}
    rival_faults = [fault for its_rivals in rivals.values() for fault in its_rivals.faults()]

    _diagnose(context, batch, faults, rival_faults, is_raising)

    result.findings = [fault.finding for fault in faults]
    result.groups = {place: its_rivals.groups(batch) for place, its_rivals in rivals.items()}
    if not context.enforces_values:
        result.nan_findings = _nan_findings(by_sample)
    _clear_faults(batch, is_raising)


def _report_if_every_sample_fails(
    context: FetchContext, batch: LoadedBatch, faults: list[Fault], result: BatchResult
) -> bool:
    """If no sample loads at all, put the one finding that says so into `result`, and return True."""
    failure = None
    with context.boundary.around("the search for a sample that loads"):
        failure = _common_failure(context, batch, faults)
    if failure is None:
        return False

    finding = failure.finding
    if result.stuck:
        finding = with_detail(finding, "no replacement loads, so the epoch cannot go on")
    result.findings = [finding]
    result.stuck = False
    result.common_failure = failure
    return True


def _common_failure(context: FetchContext, batch: LoadedBatch, faults: list[Fault]) -> CommonFailure | None:
    """Return the failure that all samples share. Others are tried only while none has loaded in this epoch."""
    fault = faults[0]
    if not batch.keys or fault.entry is None or fault.aspect != "raised":
        return None
    if fault.finding.blame is not None or fault.finding.check in context.options.ignore:
        return None
    has_loaded = any(sample is not MISSING for sample in batch.samples)
    if has_loaded or context.diagnoser.has_seen_a_good_sample:
        return None
    if not context.may_all_fail or not context.may_replay(raising=True):
        return None
    failure = common_failure(fault, context.dataset, batch.keys[fault.entry], batch.keys)
    context.may_all_fail = failure is not None  # A loop that catches each error is spared further searches.
    return failure


def _reportable(batch: LoadedBatch, options: Options) -> list[Fault]:
    """Return the one fault that raises. If none does, return all, but just the first of a sample that is left out."""
    raised = [fault for fault in batch.faults if options.action(fault) == "raised"]
    if raised:
        return [_the_one_to_raise(batch, raised)]
    leaving_out: dict[int | None, Fault] = {}
    for fault in batch.faults:
        if options.action(fault) in LEFT_OUT:
            leaving_out.setdefault(fault.entry, fault)
    kept = [fault for fault in batch.faults if leaving_out.get(fault.entry, fault) is fault]
    return [fault for fault in kept if fault.finding.check not in options.ignore]


def _the_one_to_raise(batch: LoadedBatch, raised: list[Fault]) -> Fault:
    """Return the first fault of a sample, with what the batch's other faults say of its cause."""
    first = next((fault for fault in raised if fault.finding.check != "same-object"), raised[0])
    for fault in batch.faults:
        if fault.finding.check == "same-object" and fault is not first:
            first.amend(details=(fault.finding.problem,), help=fault.finding.help[:1])
            first.aspect = "other"
    symptom = (first.finding.problem, first.path)
    alike = {fault.entry for fault in raised if (fault.finding.problem, fault.path) == symptom}
    if len(alike) == len(batch.samples) > 1 and not first.finding.details:
        first.amend(details=(f"all {len(alike)} samples of this batch fail alike, so no one file is the cause",))
    return first


def _by_sample(faults: list[Fault]) -> list[list[Fault]]:
    """Group the faults of each sample. A `drift` stays apart, as the main process may yet refute it."""
    groups: list[list[Fault]] = []
    by_entry: dict[int, list[Fault]] = {}
    for fault in faults:
        if fault.entry is None or fault.finding.check == "drift":
            groups.append([fault])
        elif fault.entry in by_entry:
            by_entry[fault.entry].append(fault)
        else:
            by_entry[fault.entry] = [fault]
            groups.append(by_entry[fault.entry])
    return groups


def _gravest(faults: list[Fault]) -> Fault:
    """Return a sample's gravest fault, which speaks for its others."""
    first, *others = sorted(faults, key=lambda fault: fault.finding.level != "error")
    first.finding = with_others(first.finding, [other.finding for other in others])
    return first


def _set_action(context: FetchContext, fault: Fault, is_stuck: bool) -> None:
    """Write into a finding what has become of its sample, and in which worker."""
    action = _action_taken(context.options, fault, is_stuck)
    fault.amend(action=action)
    if action != "replaced":
        fault.amend(substitute=None)
    if fault.finding.check in context.options.enforce:
        fault.amend(level="error")
    if not fault.is_settled:
        fault.amend(worker=context.worker)


def _action_taken(options: Options, fault: Fault, is_stuck: bool) -> Action:
    """Return what was done about a fault. That is not what the policy asks if no substitute was found or allowed."""
    action = options.action(fault)
    if action not in LEFT_OUT:
        return action
    if is_stuck:
        return "raised"
    if fault.finding.substitute:
        return "replaced"
    return "dropped"


def _is_about_the_batch(fault: Fault) -> bool:
    """Return True for a fault that names no sample, though the user may find one among the batch's."""
    if fault.entry is not None:
        return False
    if fault.finding.check == "non-finite":
        return True
    return fault.finding.level == "error" and fault.finding.check not in ("mismatch", "same-object")


def _diagnose(
    context: FetchContext, batch: LoadedBatch, faults: list[Fault], rival_faults: list[Fault], is_raising: bool
) -> None:
    """Find each fault's file and origin, and give it its advice."""
    unsettled = [fault for fault in faults if not fault.is_settled]
    replays = False
    if batch.keys and any(fault.entry is not None for fault in unsettled):
        replays = context.may_replay(is_raising)
    batch.faults += rival_faults
    context.diagnoser.diagnose(batch, [*unsettled, *rival_faults], len(batch.samples), replays=replays)
    offers_a_replay = bool(batch.keys) and not replays and context.options.replay is None
    scan_advice = SCAN_LOADER if context.settings.is_custom else SCAN_DATASET
    for fault in unsettled:
        conclude(fault, scan_advice, offers_a_replay)
    for fault in rival_faults:
        conclude(fault)


def _nan_findings(by_sample: list[list[Fault]]) -> dict[int, list[FieldKey]]:
    """Return the fields of each finding that is about NaN and nothing else, by the finding's place."""
    found = {}
    for place, faults in enumerate(by_sample):
        keys = [fault.nan_key for fault in faults if fault.nan_key is not None]
        if len(keys) == len(faults):
            found[place] = keys
    return found


def _clear_faults(batch: LoadedBatch, is_raising: bool) -> None:
    """Let go of the faults. An error's traceback leads back to the batch, and would keep it until a collection."""
    for fault in batch.faults:
        if fault.error is not None and not is_raising:
            fault.error.__traceback__ = None
        fault.error = None
    batch.faults.clear()
