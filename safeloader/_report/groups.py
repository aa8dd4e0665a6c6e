"""Groups a report's findings by what they have in common."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .._core.findings import Finding, names_a_sample
from .._core.text import clean, count

_SAMPLE_DID_NOT_LOAD = ("load", "worker-died", "worker-stalled")
# Quotations, paths, numbers and file names: the parts of a message that differ from sample to sample.
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[/\\]\S*|[\w.+-]*\d[\w.+-]*|\w+\.\w{2,4}\b")
_MOST_LINES_COMPARED = 100
_MOST_HELP_LINES = 3


class FaultKind(NamedTuple):
    """What the findings of one fault share, however each is worded."""

    check: str
    field: str | None = None
    cause: str | None = None


def kind_of(finding: Finding) -> FaultKind:
    """Return the kind of a finding's fault. A schema or a rule is one demand, whichever field it refuses."""
    if finding.check in ("schema", "validate"):
        return FaultKind(finding.check)
    return FaultKind(finding.check, finding.field, finding.cause)


def kinds_that_all_have(findings: Iterable[Finding], total: int) -> set[FaultKind]:
    """Return the faults that every sample has, out of `total`, if it loads at all.

    For such a fault the code or the schema is wrong, and no sample is to blame.
    """
    samples_by_kind = collections.defaultdict(set)
    not_loaded = set()
    for finding in filter(names_a_sample, findings):
        sample = _sample_name(finding)
        if finding.check != "split-overlap":
            samples_by_kind[kind_of(finding)].add(sample)
        if finding.check in _SAMPLE_DID_NOT_LOAD:
            not_loaded.add(sample)

    common = set()
    for kind, samples in samples_by_kind.items():
        if len(samples) <= max(1, total / 2):
            continue
        if kind.check not in _SAMPLE_DID_NOT_LOAD:
            samples = samples | not_loaded
        if len(samples) >= total:
            common.add(kind)
    return common


def _sample_name(finding: Finding) -> str:
    """Return a text that is equal for the findings of one sample. An index itself may not be hashable."""
    if finding.index is None:
        return repr((None, finding.position, finding.worker))
    return repr((finding.index, finding.position, None))


def group_key(finding: Finding) -> Hashable:
    """Return a key that is equal for findings that differ only in their numbers and names."""
    wording = ""
    if finding.check != "non-finite":  # NaN and infinity in one field are one group.
        wording = _PARTICULARS.sub("", finding.problem)
    return finding.check, finding.field, finding.cause, names_a_sample(finding), wording


class FindingGroup(NamedTuple):
    """Findings that a report shows under one heading. The report calls it a cause."""

    findings: list[Finding]

    @property
    def names_samples(self) -> bool:
        return names_a_sample(self.findings[0])

    @property
    def is_error(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    @property
    def title(self) -> str:
        """The heading, such as "3 samples: mismatch in sample[0]"."""
        first = self.findings[0]
        subject = "The dataset"
        if self.names_samples:
            subject = count(len(self.findings), "sample")
        title = f"{subject}: {first.check}"
        if first.cause:
            title += f" ({first.cause})"
        if first.field not in (None, "sample"):
            title += f" in {first.field}"
        return clean(title)

    def shared_lines(self) -> list[tuple[str, str]]:
        """Return the commonest origin, source line, detail and help lines, each with its label."""
        findings = self.findings
        lines_by_label = {
            "origin": _commonest((finding.origin for finding in findings if finding.origin), 1),
            "at": _commonest((finding.at for finding in findings if finding.at), 1),
            "detail": _commonest((line for finding in findings for line in finding.details), 1),
            "help": _commonest((line for finding in findings for line in finding.help), _MOST_HELP_LINES),
        }
        return [(label, line) for label, lines in lines_by_label.items() for line in lines]


def _commonest(lines: Iterable[str], most: int) -> list[str]:
    """Return the commonest lines. Those that differ only in numbers and names count as one."""
    by_wording: dict[str, str] = {}
    for line, _ in collections.Counter(lines).most_common(_MOST_LINES_COMPARED):
        by_wording.setdefault(_PARTICULARS.sub("", line), clean(line))
    return list(by_wording.values())[:most]


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Return the groups in the order in which a report shows them.

    Those about the whole dataset come first, as they may explain the rest. Then come errors, and then the largest.
    """
    groups: dict[Hashable, FindingGroup] = {}
    for finding in findings:
        groups.setdefault(group_key(finding), FindingGroup([])).findings.append(finding)
    return sorted(groups.values(), key=lambda group: (group.names_samples, not group.is_error, -len(group.findings)))
