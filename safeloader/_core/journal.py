"""What the main process does with findings: record, log, warn without flooding, and stop when there are too many."""

from __future__ import annotations

import collections
import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from . import log
from .errors import Cause, SafeLoaderError, sample_error, warn
from .findings import Finding, amend, headline, names_a_sample, with_listed_file
from .options import LEFT_OUT, Options
from .text import count

SHOWN = 5
KEPT = 1000

_logger = logging.getLogger("safeloader")


def with_source(finding: Finding, source: Callable[[Any], Any] | None) -> Finding:
    """The finding with the file that the user's `source` function gives for its index."""
    if source is None or finding.index is None:
        return finding
    try:
        path = source(finding.index)
        file = None if path is None else os.fsdecode(path) if isinstance(path, (bytes, os.PathLike)) else str(path)
    except Exception as error:
        return amend(finding, details=(*finding.details, f"source= raised {type(error).__name__} for this index"))
    return finding if file is None else with_listed_file(finding, file, "source")


def publish(findings: Iterable[Finding]) -> None:
    """Many scripts silence warnings, so every finding goes to the logger too."""
    for finding in findings:
        _logger.info("%s", finding, extra={"finding": finding})


class Journal:
    """The findings of one loader or guard, and what it has already said. They are also kept in the list `shared`."""

    def __init__(self, findings: list[Finding] | None = None, shared: list[Finding] | None = None) -> None:
        self.findings = [] if findings is None else findings
        self._lists = [self.findings] if shared is None or shared is self.findings else [self.findings, shared]
        self._said: set[Hashable] = set()

    def is_news(self, key: Hashable) -> bool:
        news = key not in self._said
        self._said.add(key)
        return news

    def record(
        self, findings: Sequence[Finding], options: Options, dataset: dict[str, Any] | None = None
    ) -> list[Finding]:
        """Keep and log findings. Returns them with their rank."""
        rank = log.rank()
        findings = [amend(finding, rank=rank) for finding in findings]
        for kept in self._lists:
            kept.extend(findings)
            # The first findings have the fullest diagnosis, and the latest may be what stopped the run.
            del kept[KEPT // 2 : max(KEPT // 2, len(kept) - KEPT // 2)]
        publish(findings)
        if options.log and findings and (failure := log.append(options.log, findings, dataset)):
            self.warn_once(failure, dataclasses.replace(options, log=None), key="log")
        return findings

    def warn_once(self, finding: Finding, options: Options, key: Hashable = None) -> None:
        if finding.check not in options.ignore and self.is_news(key or (finding.check, finding.problem)):
            (finding,) = self.record([options.enforced(finding)], options)
            if finding.action == "raised":
                raise SafeLoaderError(finding)
            warn(finding)


class EpochReport:
    """The warnings and the error budget of one pass over the data. The checks in `once` are said once by a loader."""

    def __init__(
        self, journal: Journal, options: Options, number: int, dataset: dict[str, Any] | None, once: Collection[str]
    ) -> None:
        self._journal, self._options, self._dataset, self._once = journal, options, dataset, once
        self.number, self.seen = number, 0
        self._left_out: collections.Counter[str | None] = collections.Counter()
        self._counts: collections.Counter[tuple[str, str | None]] = collections.Counter()
        self._causes: collections.Counter[tuple[str, str | None, str | None]] = collections.Counter()
        self._explained: set[Any] = set()
        self._examples: dict[tuple[str, str | None, str | None], Finding] = {}

    def record(self, findings: Sequence[Finding], batch: int | None = None) -> list[Finding]:
        """Complete, keep and log findings. Returns those that are news."""
        news = []
        for finding in findings:
            if finding.action == "delivered" and finding.check in self._options.ignore:
                continue
            # A field that varies is said once too, since it is no one sample's fault.
            general = finding.check in self._once or (
                finding.check == "mismatch" and finding.entry is None and not names_a_sample(finding)
            )
            key = finding.check, finding.problem if finding.check == "not-checked" else finding.field
            if finding.action != "delivered" or not general or self._journal.is_news(key):
                placed = amend(self._options.enforced(finding), epoch=self.number)
                if batch is not None:
                    placed = amend(placed, batch=batch)
                news.append(with_source(placed, self._options.source))
        return self._journal.record(news, self._options, self._dataset)

    def report(
        self, findings: Sequence[Finding], batch: int | None = None, cause: Cause | None = None, stuck: bool = False
    ) -> None:
        """Warn of or raise the findings of one batch. `stuck` means that it is empty and no replacement loads."""
        news = self.record(findings, batch)
        for finding in news:
            if finding.action in LEFT_OUT or (stuck and finding.action == "raised"):
                self._left_out[finding.action] += 1
                kind = (finding.check, finding.field, finding.cause)
                self._causes[kind] += 1
                self._examples.setdefault(kind, finding)
        for finding in news:
            if finding.action != "raised":
                self._counts[finding.check, finding.field] += 1
                if self._counts[finding.check, finding.field] <= SHOWN:
                    gist = (finding.check, finding.cause, finding.at, finding.origin, finding.help[:1], finding.details)
                    warn(finding, briefly=gist in self._explained and not finding.files[1:] and not finding.inner)
                    self._explained.add(gist)
        left_out = self._left_out.total()
        if stuck:
            error = self._giving_up("no sample of this batch is good, and no replacement loads", batch, cause)
        elif raised := [finding for finding in news if finding.action == "raised"]:
            error = sample_error(raised[0], cause)
        elif left_out > self._options.allowed_errors(self.seen) and any(f.action != "delivered" for f in news):
            bound = f"max_errors={self._options.max_errors}"
            problem = f"too many bad samples: {left_out:,} of the {self.seen:,} seen in this epoch ({bound})"
            error = self._giving_up(problem, batch, None, "raise max_errors if so many are expected")
        else:
            return
        self.close()  # the run may end here
        try:
            raise error
        finally:
            del error  # or it and this frame would keep each other alive

    def _giving_up(self, problem: str, batch: int | None, cause: Cause | None, *advice: str) -> Exception:
        ranked = self._causes.most_common(5)
        details = tuple(f"{number:,} like: {headline(self._examples[kind])}" for kind, number in ranked)
        first = self._examples[ranked[0][0]]
        lines = (*first.help[:1], "safeloader.scan(loader) lists every bad sample and groups them by cause", *advice)
        finding = Finding(first.check, problem, action="raised", details=details, help=lines)
        return sample_error(self.record([finding], batch)[0], cause)

    def close(self) -> None:
        """Give the total, if any warning was held back."""
        counts, self._counts = self._counts, collections.Counter()
        held_back = sum(max(0, number - SHOWN) for number in counts.values())
        if not held_back:
            return
        outcome = "".join(f", {count(number, 'sample')} {action}" for action, number in self._left_out.items())
        problem = f"epoch {self.number} had {count(counts.total(), 'finding')} in {count(self.seen, 'sample')}{outcome}"
        ranked = counts.most_common(8)
        details = tuple(f"{number:,} {check}{f' in {field}' if field else ''}" for (check, field), number in ranked)
        where = f"all are in {self._options.log}" if self._options.log else "set SAFELOADER_LOG=path to log them all"
        warn(Finding(ranked[0][0][0], problem, "warning", details=details, help=(f"{held_back:,} not shown; {where}",)))
