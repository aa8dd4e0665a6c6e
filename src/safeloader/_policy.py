"""What the main process does with findings: record, log, warn without flooding, and stop when there are too many."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from . import _log
from ._batches import Yielded
from ._errors import Cause, sample_error, warn
from ._findings import Finding, amend
from ._messages import count, headline
from ._options import LEFT_OUT, Options

SHOWN = 5
KEPT = 1000

# These describe the dataset or the loader, not one sample, so a second report would add nothing.
_ONCE = {"same-object", "drift", "transposed-list", "duplicate-stream", "shared-rng", "shared-handle", "not-checked"}


def with_source(finding: Finding, source: Callable[[Any], Any] | None) -> Finding:
    """The finding with the file that the user's `source` function gives for its index."""
    if source is None or finding.index is None:
        return finding
    try:
        path = source(finding.index)
        file = None if path is None else os.fsdecode(path) if isinstance(path, (bytes, os.PathLike)) else str(path)
    except Exception as error:
        return amend(finding, details=(*finding.details, f"source= raised {type(error).__name__} for this index"))
    if file is None:
        return finding
    files = tuple(dict.fromkeys((file, *finding.files)))[:3]
    # An exception that names the file it could not open knows best which of a sample's files is at fault.
    if finding.evidence == "exception" or finding.file == file:
        return amend(finding, files=files)
    return amend(finding, file=file, files=files, member=None, evidence="source")


class Ledger:
    """One loader's record, shared with the loaders that a trainer rebuilds from it."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.epochs = 0
        self.dataset: int | None = None  # the id of the one that it is about
        self.counted = False  # by `safeloader run`
        self.said: set[tuple[str, str | None]] = set()
        self.yielded = Yielded()


class Epoch:
    """The reports of one pass over the data."""

    def __init__(self, ledger: Ledger, options: Options, source: Callable[[Any], Any] | None) -> None:
        self.dataset: dict[str, Any] | None = None  # its identity, for the log
        self.number = ledger.epochs
        self.batches = 0
        self.seen = 0
        ledger.epochs += 1
        self._ledger, self._options, self._source = ledger, options, source
        self._left_out: collections.Counter[str | None] = collections.Counter()
        self._counts: collections.Counter[tuple[str, str | None]] = collections.Counter()
        self._causes: collections.Counter[tuple[str, str | None, str | None]] = collections.Counter()
        self._explained: set[Any] = set()
        self._examples: dict[tuple[str, str | None, str | None], Finding] = {}

    def record(self, findings: Sequence[Finding], batch: int | None = None) -> list[Finding]:
        """Complete, keep and log findings. Returns those that are news."""
        news = []
        for finding in findings:
            if finding.action == "delivered" and finding.check in _ONCE:
                if (finding.check, finding.field) in self._ledger.said:
                    continue
                self._ledger.said.add((finding.check, finding.field))
            news.append(with_source(amend(finding, epoch=self.number, batch=batch), self._source))
        kept = self._ledger.findings
        kept.extend(news)
        # The first findings have the fullest diagnosis, and the latest may be what stopped the run.
        del kept[KEPT // 2 : max(KEPT // 2, len(kept) - KEPT // 2)]
        failure = _log.append(self._options.log, news, self.dataset) if self._options.log and news else None
        if failure and "not-checked" not in self._options.ignore and ("not-checked", "log") not in self._ledger.said:
            self._ledger.said.add(("not-checked", "log"))
            kept.append(failure)
            warn(failure)
        return news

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
                    gist = (finding.check, finding.cause, finding.at, finding.origin, finding.help, finding.details)
                    warn(finding, briefly=gist in self._explained and not finding.files[1:] and not finding.inner)
                    self._explained.add(gist)
        if stuck:
            raise self._giving_up("no sample of this batch is good, and no replacement loads", batch, cause)
        for finding in news:
            if finding.action == "raised":
                raise sample_error(finding, cause)
        left_out = self._left_out.total()
        if left_out > self._options.allowed_errors(self.seen) and any(f.action != "delivered" for f in news):
            bound = f"max_errors={self._options.max_errors}"
            problem = f"too many bad samples: {left_out:,} of the {self.seen:,} seen in this epoch ({bound})"
            raise self._giving_up(problem, batch, None, "raise max_errors if so many are expected")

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

    def close_quietly(self) -> None:
        """`close` for a finalizer, where a warning that has been turned into an error has nobody to go to."""
        with contextlib.suppress(Exception):
            self.close()
