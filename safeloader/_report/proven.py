"""Decides which of the samples that a report or a log names are proven bad. docs/reference/scan.md has the rules."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from .._checks.nan_history import IN_A_ROW
from .._core.boundary import not_checked
from .._core.datasets import spread
from .._core.findings import Finding, headline
from .._core.journal import Journal
from .._core.options import Options
from .._core.text import brief, count
from .groups import FaultKind, kind_of, kinds_that_all_have
from .recheck import LOST_A_WORKER, Recheck, is_established, is_of_the_collate, recheck
from .reloading import run_on_each

OTHERS_COMPARED = 8  # samples that no finding names

_NO_SAMPLES_FAULT = ("retried", "same-object", "kind", "hard-sample", "loss-spike")
_MAY_HAPPEN_ONCE = ("load", "non-finite", *LOST_A_WORKER)
# Older files tell a kill from a crash only in the message. They store both as "unconfirmed".
_KILLED_FROM_OUTSIDE = re.compile("was killed by (?!SIGSEGV|SIGABRT|SIGFPE|SIGILL)")

# Like the values of `Recheck`, these complete the word "those".
_NOT_BLAMED = "whose finding may have another cause"
_MAY_BE_MEANT = "with NaN or infinity in a field where so many samples have it that it may be meant"
_FOR_A_SCAN_TO_DECIDE = {Recheck.UNKNOWN.value, Recheck.NO_PROOF.value, Recheck.NOT_LOADED.value}


class Decision(NamedTuple):
    """What becomes of the samples that a report names."""

    bad: set[Any]  # The indices to leave out.
    kept: dict[Any, str]  # For each other index, why it stays.
    rechecks: list[Recheck]  # One for each suspect.


def does_not_fit(reason: str, advice: str = "Scan the dataset again") -> ValueError:
    """Return the error for a report that is about other data than the dataset at hand."""
    return ValueError(f"the report does not fit this dataset: {reason}. {advice}")


def warn_not_checked(problem: str, *advice: str) -> None:
    """Warn of something that `exclude` has not checked or done."""
    Journal().warn_once(not_checked(problem, *advice), Options())


def has_crashes(findings: Sequence[Finding]) -> bool:
    return any(finding.check in LOST_A_WORKER for finding in findings)


def suspects_among(findings: Sequence[Finding], total: int) -> list[Finding]:
    """Return the findings that may be their sample's own fault, in a dataset of `total` samples.

    A log repeats a finding in each epoch. Only one is returned, and an established one if there is any.
    """
    common = kinds_that_all_have(findings, total)
    suspects: dict[Hashable, Finding] = {}
    for finding in sorted(findings, key=is_established, reverse=True):
        if _may_be_the_samples_fault(finding) and kind_of(finding) not in common:
            suspects.setdefault((finding.index, finding.check, finding.field, finding.cause), finding)
    return list(suspects.values())


def _may_be_the_samples_fault(finding: Finding) -> bool:
    if finding.blame == "nothing" or finding.check in _NO_SAMPLES_FAULT:
        return False
    return is_established(finding) or not _was_killed(finding)


def _was_killed(finding: Finding) -> bool:
    """Return True if the sample's worker was killed from outside, as when the memory runs out."""
    return finding.check == "worker-died" and _KILLED_FROM_OUTSIDE.search(finding.problem) is not None


def decide(
    dataset: Any, findings: Sequence[Finding], suspects: Sequence[Finding], total: int, can_load_others: bool
) -> Decision:
    """Load the suspects again, and decide on each sample that `findings` name. Raises `ValueError` for changed data.

    `can_load_others` means that `dataset` takes any index below `total`, so that a suspect can be compared with others.
    """
    kept = {finding.index: _NOT_BLAMED for finding in findings}
    others = []
    if can_load_others:
        others = [index for index in spread(total, OTHERS_COMPARED) if index not in kept]

    meant = _nan_that_may_be_meant(findings, total)
    for finding in findings:
        if kind_of(finding) in meant:
            kept[finding.index] = _MAY_BE_MEANT
    suspects = [finding for finding in suspects if kind_of(finding) not in meant]

    # A sample that has been proven to exhaust the memory would do so again.
    bad = {finding.index for finding in suspects if _was_killed(finding)}
    loadable = [finding for finding in suspects if not _was_killed(finding)]
    rechecks = run_on_each(functools.partial(recheck, others=others), dataset, loadable, has_crashes(findings))
    some_fault_shows = Recheck.SHOWS in rechecks
    for finding, result in zip(loadable, rechecks):
        if _data_has_changed(finding, result, some_fault_shows):
            raise does_not_fit(
                f"it says that {headline(finding)}, and that sample is no longer so",
                "If rows have been shuffled, edited or repaired, or the transforms differ, scan the dataset again",
            )
        if _is_bad(finding, result):
            bad.add(finding.index)
        else:
            kept[finding.index] = result.value

    kept = {index: reason for index, reason in kept.items() if index not in bad}
    return Decision(bad, kept, rechecks)


def _nan_that_may_be_meant(findings: Sequence[Finding], total: int) -> set[FaultKind]:
    """Return the `non-finite` faults that a third of the samples have, as they have missing labels.

    Nearly every batch then holds one, which the loader takes as meant.
    """
    indices_by_kind = collections.defaultdict(set)
    for finding in findings:
        if finding.check == "non-finite":
            indices_by_kind[kind_of(finding)].add(finding.index)
    many = max(IN_A_ROW, total / 3)
    return {kind for kind, indices in indices_by_kind.items() if len(indices) >= many}


def _data_has_changed(finding: Finding, result: Recheck, some_fault_shows: bool) -> bool:
    """Return True if this sample proves that the report is about other data."""
    if finding.check in LOST_A_WORKER:
        return False
    is_from_a_loader = finding.action is not None
    if is_from_a_loader and is_of_the_collate(finding) and finding.checksum is not None:
        return False  # The collate may have changed the sample before its checksum was taken.
    if not is_established(finding):
        return result is Recheck.CHANGED and finding.check not in _MAY_HAPPEN_ONCE
    if result is Recheck.GONE:
        return not some_fault_shows  # While other samples still have their faults, a random crop may hide this one.
    return result is Recheck.CHANGED


def _is_bad(finding: Finding, result: Recheck) -> bool:
    if result in (Recheck.SHOWS, Recheck.STEADY):
        return True
    if result not in (Recheck.UNKNOWN, Recheck.NOT_LOADED):
        return False
    # Nothing speaks for or against the sample now, so the finding decides. A crash is the work of the load itself.
    return finding.blame != "unconfirmed" or finding.check == "worker-died"


def say_what_was_kept(decision: Decision, present: Collection[Any], names: Mapping[Any, str] | None = None) -> None:
    """Warn of the named samples that stay, with the reasons, and of those that go without having been loaded again.

    `present` holds the indices that are in the dataset at hand. With `names`, the warning has those in their place.
    """
    indices = sorted(decision.kept.keys() & present)
    by_reason = collections.defaultdict(list)
    for index in indices:
        name = names[index] if names else index
        by_reason[decision.kept[index]].append(name)

    if indices:
        reasons = "; ".join(f"those {reason}: {brief(samples)}" for reason, samples in by_reason.items())
        problem = f"exclude keeps {count(len(indices), 'sample')} that it cannot prove bad; {reasons}"
        advice = []
        if by_reason.keys() & _FOR_A_SCAN_TO_DECIDE:
            advice.append("safeloader.scan(loader), with replays on, establishes which are bad")
        warn_not_checked(problem, *advice)
    if decision.bad and Recheck.NOT_LOADED in decision.rechecks:
        warn_not_checked(
            "exclude could not load every sample of the report again, to see that it still fits the data",
            "scan again if rows or files have changed",
        )
