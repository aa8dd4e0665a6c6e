"""Which of the samples that a report or a log names are proven bad, and whether it still fits the data."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._checks.nan_history import IN_A_ROW
from .._core.boundary import not_checked
from .._core.datasets import spread
from .._core.findings import Finding, headline
from .._core.journal import Journal
from .._core.options import Options
from .._core.text import brief, count
from .causes import kind_of, kinds_that_all_have
from .recheck import ESTABLISHED, LOST_A_WORKER, Result, is_of_the_collate, recheck
from .reloading import rechecked

_NO_SAMPLES_FAULT = ("retried", "same-object")
_MAY_HAPPEN_ONCE = ("load", "non-finite", *LOST_A_WORKER)
# Earlier releases stored such a death as "unconfirmed". Loading the sample could exhaust the memory again.
_KILLED_FROM_OUTSIDE = re.compile("was killed by (?!SIGSEGV|SIGABRT|SIGFPE|SIGILL)")
_NOT_BLAMED = "that their findings do not blame"
_MAY_BE_MEANT = "with NaN or infinity in a field where so many samples have it that it may be meant"
_OTHERS = 8


class Judgement(NamedTuple):
    bad: set[Any]
    kept: dict[Any, str]  # for each other index that is named, the reason
    results: list[Result]


def does_not_fit(why: str, advice: str = "Scan the dataset again") -> ValueError:
    return ValueError(f"the report does not fit this dataset: {why}. {advice}")


def notice(problem: str, *advice: str) -> None:
    """Warn of something that `exclude` has not checked or done."""
    Journal().warn_once(not_checked(problem, *advice), Options())


def suspects_among(findings: Sequence[Finding], total: int) -> list[Finding]:
    """The findings that may be a sample's own fault, each once. A log has one for each epoch."""
    common = kinds_that_all_have(findings, total)
    suspects: dict[Any, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.blame not in ESTABLISHED):
        if finding.blame == "nothing" or finding.check in _NO_SAMPLES_FAULT or kind_of(finding) in common:
            continue
        if finding.blame in ESTABLISHED or not _was_killed(finding):
            suspects.setdefault((finding.index, finding.check, finding.field, finding.cause), finding)
    return list(suspects.values())


def _was_killed(finding: Finding) -> bool:
    return finding.check == "worker-died" and _KILLED_FROM_OUTSIDE.search(finding.problem) is not None


def has_crashes(findings: Sequence[Finding]) -> bool:
    return any(finding.check in LOST_A_WORKER for finding in findings)


def _with_nan_that_may_be_meant(findings: Sequence[Finding], total: int) -> list[Finding]:
    """Return the findings of NaN in a field where a third of the samples have it, as they have missing labels."""
    with_nan = [finding for finding in findings if finding.check == "non-finite"]
    indices = collections.defaultdict(set)
    for finding in with_nan:
        indices[finding.field].add(finding.index)
    return [finding for finding in with_nan if len(indices[finding.field]) >= max(IN_A_ROW, total / 3)]


def judge(dataset: Any, findings: Sequence[Finding], suspects: Sequence[Finding], size: int, total: int) -> Judgement:
    """Load the suspects again, beside a few of the first `size` samples. Raises `ValueError` for changed data."""
    named = {finding.index for finding in findings}
    others = [index for index in spread(size, _OTHERS) if index not in named]
    meant = _with_nan_that_may_be_meant(findings, total)
    kinds = set(map(kind_of, meant))
    suspects = [finding for finding in suspects if kind_of(finding) not in kinds]
    killers = [finding for finding in suspects if _was_killed(finding)]
    loadable = [finding for finding in suspects if not _was_killed(finding)]
    results = rechecked(dataset, loadable, functools.partial(recheck, others=others), has_crashes(findings))
    some_show = Result.SHOWS in results
    bad = {finding.index for finding in killers}
    kept = dict.fromkeys(named, _NOT_BLAMED) | {finding.index: _MAY_BE_MEANT for finding in meant}
    for finding, result in zip(loadable, results):
        if _shows_other_data(finding, result, some_show):
            raise does_not_fit(
                f"it says that {headline(finding)}, and that sample is no longer so",
                "If rows have been shuffled, edited or repaired, or the transforms differ, scan the dataset again",
            )
        if _is_bad(finding, result):
            bad.add(finding.index)
        else:
            kept[finding.index] = result.value
    return Judgement(bad, {index: reason for index, reason in kept.items() if index not in bad}, results)


def _shows_other_data(finding: Finding, result: Result, some_show: bool) -> bool:
    """`some_show` means that other samples still have their faults, so that a random crop may have hidden this one."""
    if finding.check in LOST_A_WORKER:
        return False
    if is_of_the_collate(finding) and finding.checksum is not None and finding.action is not None:
        return False  # In a loader, the collate may have changed the sample before its checksum was taken.
    if finding.blame in ESTABLISHED:
        return result is Result.CHANGED or (result is Result.GONE and not some_show)
    return result is Result.CHANGED and finding.check not in _MAY_HAPPEN_ONCE


def _is_bad(finding: Finding, result: Result) -> bool:
    if result in (Result.SHOWS, Result.STEADY):
        return True
    if result not in (Result.UNKNOWN, Result.NOT_LOADED):
        return False
    # Nothing speaks for or against the sample now, so the finding decides. A crash is the work of the load itself.
    return finding.blame != "unconfirmed" or finding.check == "worker-died"


def say_what_was_kept(judgement: Judgement, present: Collection[Any], names: dict[Any, str] | None = None) -> None:
    """`present` holds the indices that are in the dataset at hand, and `names` what to call them."""
    by_reason = collections.defaultdict(list)
    for index in sorted(judgement.kept.keys() & present):
        by_reason[judgement.kept[index]].append(names[index] if names else index)
    if by_reason:
        number = sum(map(len, by_reason.values()))
        reasons = "; ".join(f"those {reason}: {brief(indices)}" for reason, indices in by_reason.items())
        unproven = by_reason.keys() & {Result.UNKNOWN.value, Result.NO_PROOF.value, Result.NOT_LOADED.value}
        advice = ["safeloader.scan(loader), with replays on, establishes which are bad"] if unproven else []
        notice(f"exclude keeps {count(number, 'sample')} whose own fault is not established; {reasons}", *advice)
    if judgement.bad and Result.NOT_LOADED in judgement.results:
        notice(
            "exclude could not load every sample of the report again, to see that it still fits the data",
            "scan again if rows or files have changed",
        )
