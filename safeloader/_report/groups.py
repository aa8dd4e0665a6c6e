"""Groups a report's findings by what they have in common."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from .._core.findings import Finding, location, names_a_sample
from .._core.text import clean, count

_SAMPLE_DID_NOT_LOAD = ("load", "worker-died", "worker-stalled")
# Quotations, paths, numbers and file names: the parts of a message that differ from sample to sample.
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[/\\]\S*|[\w.+-]*\d[\w.+-]*|\w+\.\w{2,4}\b")
_MOST_LINES_COMPARED = 100
_MOST_HELP_LINES = 3
_EXAMPLES = 5

Line = tuple[str, str]  # a label, such as "origin", and its text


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
    is_of_every_sample: bool = False  # that loads

    @property
    def examples(self) -> list[Finding]:
        """The findings that a report shows in full. One is enough where every sample has the same fault."""
        if self.is_of_every_sample:
            return self.findings[:1]
        return self.findings[:_EXAMPLES]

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

    def shared_facts(self) -> dict[Line, int]:
        """Return the facts that are said once for the whole group, each with the number of findings that have it.

        Those are the ones that every example has. Where no example has an origin, the commonest origin is one too.
        """
        counts = collections.Counter(line for finding in self.findings for line in facts_of(finding))
        first, *others = map(facts_of, self.examples)
        least = min(2, len(self.findings))
        shared = [line for line in first if counts[line] >= least and all(line in other for other in others)]
        if not any(finding.origin for finding in self.examples):
            shared += [line for line, _ in counts.most_common() if line[0] == "origin"][:1]
        return {line: counts[line] for line in shared}

    def shared_lines(self) -> list[Line]:
        """Return the shared facts and the commonest help lines. A fact that only some have comes with their number."""
        total = len(self.findings)
        lines = []
        for (label, text), number in self.shared_facts().items():
            if number < total:
                text += f" (known for {number:,} of the {total:,})"
            lines.append((label, text))
        advice = _commonest((line for finding in self.findings for line in finding.help), _MOST_HELP_LINES)
        return lines + [("help", line) for line in advice]


def facts_of(finding: Finding) -> list[Line]:
    """Return what a finding knows beyond its headline and its help, with the labels that a loader's message has."""
    lines = [("inside", finding.inner)]
    if not names_a_sample(finding) and finding.check != "load":  # Any other has its file in its headline.
        lines.append(("file", location(finding)))
    other_file = "copies" if finding.check == "duplicate" else "reads"
    lines += [(other_file, file) for file in finding.files if file != finding.file]
    lines += [("origin", finding.origin), ("at", finding.at)]
    lines += [("detail", line) for line in finding.details]
    return list(dict.fromkeys((label, clean(text)) for label, text in lines if text))


def _commonest(lines: Iterable[str], most: int) -> list[str]:
    """Return the commonest lines. Those that differ only in numbers and names count as one."""
    by_wording: dict[str, str] = {}
    for line, _ in collections.Counter(lines).most_common(_MOST_LINES_COMPARED):
        by_wording.setdefault(_PARTICULARS.sub("", line), clean(line))
    return list(by_wording.values())[:most]


def group_findings(findings: Sequence[Finding], scanned: int) -> list[FindingGroup]:
    """Return the groups in the order in which a report shows them. `scanned` is 0 for the findings of a log.

    Those about the whole dataset come first, as they may explain the rest. Then come errors, and then the largest.
    """
    by_key = collections.defaultdict(list)
    for finding in findings:
        by_key[group_key(finding)].append(finding)
    groups = []
    for alike in by_key.values():
        groups.append(FindingGroup(alike, _is_of_every_sample(alike, findings, scanned)))
    return sorted(groups, key=lambda group: (group.names_samples, not group.is_error, -len(group.findings)))


def _is_of_every_sample(alike: list[Finding], findings: Sequence[Finding], scanned: int) -> bool:
    """Return True if every sample that loads has one of the findings that are `alike`."""
    if not scanned or 2 * len(alike) <= scanned:
        return False
    kind = kind_of(alike[0])
    others = [finding for finding in findings if kind_of(finding) != kind]
    return kind in kinds_that_all_have([*alike, *others], scanned)
