"""What the main process does with findings: record, log, warn without flooding, and stop when there are too many."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from . import log
from .errors import OriginalError, SafeLoaderError, sample_error, warn
from .evidence import with_listed_file
from .findings import Finding, amend, headline, names_a_sample, with_detail
from .options import LEFT_OUT, Options
from .text import count

SHOWN = 5  # warnings in an epoch, for each check and field
KEPT = 1000  # findings in a list

_logger = logging.getLogger("safeloader")


def with_source(finding: Finding, source: Callable[[Any], Any] | None) -> Finding:
    """Return the finding with the file that the user's `source` function gives for its index."""
    if source is None or finding.index is None:
        return finding
    try:
        path = source(finding.index)
        if path is None:
            return finding
        file = os.fsdecode(path) if isinstance(path, (bytes, os.PathLike)) else str(path)
    except Exception as error:
        return with_detail(finding, f"source= raised {type(error).__name__} for this index")
    return with_listed_file(finding, file, "source")


def publish(findings: Iterable[Finding]) -> None:
    """Send findings to the logger, since many scripts silence warnings."""
    for finding in findings:
        _logger.info("%s", finding, extra={"finding": finding})


class Journal:
    """The findings of one loader or guard, and what it has already said."""

    def __init__(self, findings: list[Finding] | None = None, shared: list[Finding] | None = None) -> None:
        """Findings are added to the list `findings`, and also to `shared`, which other journals may add to."""
        if findings is None:
            findings = []
        self.findings = findings
        self._lists = [findings]
        if shared is not None and shared is not findings:
            self._lists.append(shared)
        self._said: set[Hashable] = set()

    def add_if_absent(self, key: Hashable) -> bool:
        """Note that `key` is being said. Return True if it has not been said before."""
        if key in self._said:
            return False
        self._said.add(key)
        return True

    def record(
        self, findings: Sequence[Finding], options: Options, dataset: dict[str, Any] | None = None
    ) -> list[Finding]:
        """Keep and log findings, and return them with their rank. `dataset` is the result of `identity`."""
        rank = log.rank()
        findings = [amend(finding, rank=rank) for finding in findings]
        for kept in self._lists:
            kept.extend(findings)
            if len(kept) > KEPT:
                # The first findings have the fullest diagnosis, and the latest may be what stopped the run.
                del kept[KEPT // 2 : len(kept) - KEPT // 2]
        publish(findings)
        if options.log and findings:
            failure = log.append(options.log, findings, dataset)
            if failure is not None:
                self.warn_once(failure, dataclasses.replace(options, log=None), key="log")
        return findings

    def warn_once(self, finding: Finding, options: Options, key: Hashable = None) -> None:
        """Warn of a finding, or raise it under `enforce=`, unless its `key` has been said before.

        By default the key is the finding's check and problem.
        """
        if finding.check in options.ignore:
            return
        if not key:
            key = finding.check, finding.problem
        if not self.add_if_absent(key):
            return
        [finding] = self.record([options.enforced(finding)], options)
        if finding.action == "raised":
            raise SafeLoaderError(finding)
        warn(finding)


class _Kind(NamedTuple):
    """What the bad samples have in common that share a line when the loader gives up."""

    check: str
    field: str | None
    cause: str | None


class EpochReport:
    """The warnings and the error budget of one pass over the data."""

    def __init__(
        self, journal: Journal, options: Options, number: int, dataset: dict[str, Any] | None, once: Collection[str]
    ) -> None:
        """`number` is the epoch's. The checks in `once` are reported once for a field in the loader's whole life."""
        self.number = number
        self.seen = 0  # samples so far, which the owner counts
        self.left_out: Mapping[str, int] = {}  # by action; it is replaced and never changed, so a reader may keep it
        self._journal = journal
        self._options = options
        self._dataset = dataset
        self._once = once

        self._warnings: Counter[tuple[str, str | None]] = Counter()  # by check and field, whether shown or not
        self._explanations: set[Hashable] = set()  # those that a warning has given in full

        self._kinds: Counter[_Kind] = Counter()
        self._examples: dict[_Kind, Finding] = {}

    def record(self, findings: Sequence[Finding], batch: int | None = None) -> list[Finding]:
        """Complete, keep and log those findings that are news, and return them."""
        news = []
        for finding in findings:
            if not self._is_news(finding):
                continue
            finding = amend(self._options.enforced(finding), epoch=self.number)
            if batch is not None:
                finding = amend(finding, batch=batch)
            news.append(with_source(finding, self._options.source))
        return self._journal.record(news, self._options, self._dataset)

    def report(
        self,
        findings: Sequence[Finding],
        batch: int | None = None,
        cause: OriginalError | None = None,
        stuck: bool = False,
    ) -> None:
        """Warn of or raise the findings of one batch. `stuck` means that it is empty and no replacement loads."""
        news = self.record(findings, batch)
        for finding in news:
            if finding.action in LEFT_OUT or (stuck and finding.action == "raised"):
                self._count_left_out(finding)
        for finding in news:
            if finding.action != "raised":
                self._warn(finding)

        error = self._error_to_raise(news, batch, cause, stuck)
        if error is None:
            return
        self.close()  # The run may end here.
        try:
            raise error
        finally:
            del error  # Or else it and this frame would keep each other alive.

    def close(self) -> None:
        """Warn of the epoch's totals, if any warning was held back."""
        counts = self._warnings
        self._warnings = Counter()
        held_back = sum(max(0, number - SHOWN) for number in counts.values())
        if not held_back:
            return

        problem = f"epoch {self.number} had {count(counts.total(), 'finding')} in {count(self.seen, 'sample')}"
        for action, number in self.left_out.items():
            problem += f", {count(number, 'sample')} {action}"

        ranked = counts.most_common(8)
        details = []
        for (check, field), number in ranked:
            line = f"{number:,} {check}"
            if field:
                line += f" in {field}"
            details.append(line)

        if self._options.log:
            advice = f"{held_back:,} not shown; all are in {self._options.log}"
        else:
            advice = f"{held_back:,} not shown; set SAFELOADER_LOG=path to log them all"
        (commonest_check, _), _ = ranked[0]
        warn(Finding(commonest_check, problem, "warning", details=tuple(details), help=(advice,)))

    def _is_news(self, finding: Finding) -> bool:
        """Return False for a finding that is ignored or has been said. One that changes the run is always news."""
        if finding.action != "delivered":
            return True
        if finding.check in self._options.ignore:
            return False
        # A field that varies is said once too, since it is no one sample's fault.
        is_a_varying_field = finding.check == "mismatch" and finding.entry is None and not names_a_sample(finding)
        if finding.check not in self._once and not is_a_varying_field:
            return True
        if finding.check == "not-checked":
            return self._journal.add_if_absent((finding.check, finding.problem))
        if finding.check == "tokens":  # One field may have several faults.
            return self._journal.add_if_absent((finding.check, finding.field, finding.problem))
        return self._journal.add_if_absent((finding.check, finding.field))

    def _count_left_out(self, finding: Finding) -> None:
        action = str(finding.action)
        self.left_out = {**self.left_out, action: self.left_out.get(action, 0) + 1}
        kind = _Kind(finding.check, finding.field, finding.cause)
        self._kinds[kind] += 1
        self._examples.setdefault(kind, finding)

    def _warn(self, finding: Finding) -> None:
        """Warn of the first few findings of a check and field, in one line where the rest would be a repeat."""
        self._warnings[finding.check, finding.field] += 1
        if self._warnings[finding.check, finding.field] > SHOWN:
            return
        explanation = (finding.check, finding.cause, finding.at, finding.origin, finding.help[:1], finding.details)
        has_lines_of_its_own = len(finding.files) > 1 or bool(finding.inner)
        warn(finding, briefly=explanation in self._explanations and not has_lines_of_its_own)
        self._explanations.add(explanation)

    def _error_to_raise(
        self, news: list[Finding], batch: int | None, original: OriginalError | None, stuck: bool
    ) -> Exception | None:
        """Return the error with which this batch ends the epoch, or None if the epoch goes on."""
        if stuck:
            return self._giving_up("no sample of this batch is good, and no replacement loads", batch, original)
        for finding in news:
            if finding.action == "raised":
                return sample_error(finding, original)
        left_out = sum(self.left_out.values())
        if left_out <= self._options.allowed_errors(self.seen):
            return None
        if all(finding.action == "delivered" for finding in news):  # This batch has not added to them.
            return None
        bound = f"max_errors={self._options.max_errors}"
        problem = f"too many bad samples: {left_out:,} of the {self.seen:,} seen in this epoch ({bound})"
        if left_out >= self.seen:
            return self._giving_up(f"no sample so far is good; {problem}", batch, None)
        return self._giving_up(problem, batch, None, "raise max_errors if so many are expected")

    def _giving_up(self, problem: str, batch: int | None, original: OriginalError | None, *advice: str) -> Exception:
        """Record and return an error that sums up the epoch's bad samples by their commonest kinds."""
        ranked = self._kinds.most_common(5)
        details = tuple(f"{number:,} like: {headline(self._examples[kind])}" for kind, number in ranked)
        commonest_kind, _ = ranked[0]
        example = self._examples[commonest_kind]
        lines = (*example.help[:1], "safeloader.scan(loader) lists every bad sample and groups them by cause", *advice)
        [finding] = self.record([Finding(example.check, problem, action="raised", details=details, help=lines)], batch)
        return sample_error(finding, original)
