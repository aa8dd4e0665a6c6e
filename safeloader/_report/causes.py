"""Grouping findings by what they have in common."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._core.findings import Finding, names_a_sample
from .._core.text import clean, count

_NO_SAMPLE_LOADED = ("load", "worker-died", "worker-stalled")
_PARTICULAR = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[/\\]\S*|[\w.+-]*\d[\w.+-]*|\w+\.\w{2,4}\b")


def cause_of(finding: Finding) -> tuple[Any, ...]:
    """Equal for findings that differ only in numbers and names."""
    wording = _PARTICULAR.sub("", finding.problem) if finding.check != "non-finite" else ""
    return finding.check, finding.field, finding.cause, names_a_sample(finding), wording


def kind_of(finding: Finding) -> tuple[Any, ...]:
    """Equal for findings of one fault. A schema or a rule is one demand, whichever field it refuses."""
    if finding.check in ("schema", "validate"):
        return (finding.check,)
    return finding.check, finding.field, finding.cause


def kinds_that_all_have(findings: Iterable[Finding], total: int) -> set[tuple[Any, ...]]:
    """The faults of every sample that loads, out of `total`. There the code or the schema is wrong, and no sample."""
    samples = collections.defaultdict(set)
    unloaded = set()
    for finding in filter(names_a_sample, findings):
        sample = repr((finding.index, finding.position, finding.worker if finding.index is None else None))
        if finding.check != "split-overlap":
            samples[kind_of(finding)].add(sample)
        if finding.check in _NO_SAMPLE_LOADED:
            unloaded.add(sample)
    common = set()
    for kind, named in samples.items():
        excused = set() if kind[0] in _NO_SAMPLE_LOADED else unloaded
        if len(named) > max(1, total / 2) and len(named | excused) >= total:
            common.add(kind)
    return common


class Cause(NamedTuple):
    findings: list[Finding]

    @property
    def title(self) -> str:
        first = self.findings[0]
        what = first.check + (f" ({first.cause})" if first.cause else "")
        what += f" in {first.field}" if first.field not in (None, "sample") else ""
        return clean(f"{count(len(self.findings), 'sample') if names_a_sample(first) else 'The dataset'}: {what}")

    @property
    def is_error(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    def commonest(self, name: str, most: int) -> list[str]:
        """The values of one of `Finding`'s text fields."""
        values = (getattr(finding, name) for finding in self.findings)
        lines = (line for value in values if value for line in ([value] if isinstance(value, str) else value))
        wordings: dict[str, str] = {}
        for line, _ in collections.Counter(lines).most_common(100):
            wordings.setdefault(_PARTICULAR.sub("", line), clean(line))
        return list(wordings.values())[:most]

    @property
    def remarks(self) -> list[tuple[str, str]]:
        rows = (("origin", "origin", 1), ("at", "at", 1), ("detail", "details", 1), ("help", "help", 3))
        return [(label, line) for label, name, most in rows for line in self.commonest(name, most)]


def causes(findings: Iterable[Finding]) -> list[Cause]:
    """Those of the whole dataset first, as they may explain the rest; then errors; then the largest."""
    groups: dict[Any, Cause] = {}
    for finding in findings:
        groups.setdefault(cause_of(finding), Cause([])).findings.append(finding)
    return sorted(groups.values(), key=lambda c: (names_a_sample(c.findings[0]), not c.is_error, -len(c.findings)))
