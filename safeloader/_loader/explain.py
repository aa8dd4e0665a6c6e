"""From a batch's faults to the findings that are reported, each with its action and its culprit."""

from __future__ import annotations

from .._checks.mismatch import difference
from .._checks.nan_history import FieldKey
from .._core.datasets import plain_key
from .._core.faults import Fault
from .._core.fields import FieldType
from .._core.findings import with_others
from .._core.options import LEFT_OUT, Options
from .._core.text import brief
from .._diagnose.advice import SCAN_DATASET, SCAN_LOADER, conclude
from .._workers.batch import LoadedBatch
from .context import FetchContext
from .groups import NAMED, Group
from .result import BatchResult

_MOST_GROUPS = 4


def explain(context: FetchContext, batch: LoadedBatch, result: BatchResult) -> None:
    """Put the findings for the batch's faults in `result`."""
    options, stuck = context.options, result.stuck
    by_sample = _by_sample(_reportable(batch, options))
    faults = list(map(_gravest, by_sample))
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
    rivals = {place: _rival_faults(fault) for place, fault in enumerate(faults) if fault.rivals}
    members = [member for groups in rivals.values() for group in groups.values() for member in group]
    unsettled = [fault for fault in faults if not fault.is_settled]
    replays = any(fault.entry is not None for fault in unsettled) and batch.keys and context.may_replay(raises)
    batch.faults += members
    context.diagnoser.diagnose(batch, [*unsettled, *members], len(batch.samples), replays=bool(replays))
    offer_replay = bool(batch.keys) and not replays and options.replay is None
    for fault in unsettled:
        conclude(fault, SCAN_LOADER if context.link.is_custom else SCAN_DATASET, offer_replay)
    for fault in members:
        conclude(fault)
    result.findings = [fault.finding for fault in faults]
    result.groups = {place: _groups(batch, faults[place], groups) for place, groups in rivals.items()}
    if not context.enforces_values:
        result.nan_findings = _nan_findings(by_sample)
    for fault in batch.faults:
        if fault.error is not None and not raises:
            # It leads back to the batch, and would keep the samples until a collection.
            fault.error.__traceback__ = None
        fault.error = None
    batch.faults.clear()


def _by_sample(faults: list[Fault]) -> list[list[Fault]]:
    """Group the faults of each sample. A `drift` stays apart, as the main process may yet refute it."""
    groups: dict[int | None, list[Fault]] = {}
    for fault in faults:
        alone = fault.entry is None or fault.finding.check == "drift"
        groups.setdefault(-id(fault) if alone else fault.entry, []).append(fault)
    return list(groups.values())


def _gravest(faults: list[Fault]) -> Fault:
    """Return a sample's gravest fault, which speaks for its others."""
    first, *others = sorted(faults, key=lambda fault: fault.finding.level != "error")
    first.finding = with_others(first.finding, [other.finding for other in others])
    return first


def _nan_findings(by_sample: list[list[Fault]]) -> dict[int, list[FieldKey]]:
    """Return the fields of each finding that is about NaN and nothing else, by the finding's place."""
    found = {}
    for place, faults in enumerate(by_sample):
        keys = [fault.nan_key for fault in faults if fault.nan_key is not None]
        if len(keys) == len(faults):
            found[place] = keys
    return found


def _entries_by_type(fault: Fault) -> dict[FieldType, list[int]]:
    """Return the entries of the largest few groups, for a fault whose odd samples are not known."""
    groups: dict[FieldType, list[int]] = {}
    for entry, field_type in (fault.rivals or {}).items():
        groups.setdefault(field_type, []).append(entry)
    ranked = sorted(groups.items(), key=lambda group: len(group[1]), reverse=True)
    return dict(ranked[:_MOST_GROUPS])


def _rival_faults(fault: Fault) -> dict[FieldType, list[Fault]]:
    """Return the faults that the first samples of each group would have, if that group were the odd one."""
    groups, finding = _entries_by_type(fault), fault.finding
    rivals: dict[FieldType, list[Fault]] = {}
    for field_type, entries in groups.items():
        other_type = next(each for each in groups if each != field_type)
        rivals[field_type] = []
        for entry in entries[:NAMED]:
            rival = difference(fault.path, field_type, other_type)
            rival.entry = entry
            rival.amend(check=finding.check, level=finding.level, action=finding.action, worker=finding.worker)
            rivals[field_type].append(rival)
    return rivals


def _groups(batch: LoadedBatch, fault: Fault, rivals: dict[FieldType, list[Fault]]) -> list[Group]:
    groups = []
    for field_type, entries in _entries_by_type(fault).items():
        if batch.keys is None:
            members = [(batch.start or 0) + entry for entry in entries]
        else:
            members = [plain_key(batch.keys[entry]) for entry in entries]
        groups.append(Group(fault.path, field_type, members, [rival.finding for rival in rivals[field_type]]))
    return groups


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
