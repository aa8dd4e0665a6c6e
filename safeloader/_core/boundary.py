"""The one boundary for safeloader's own faults. None of them stops a run, and none turns a check off in silence."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from .errors import SafeLoaderError, SafeLoaderWarning
from .findings import Finding, amend
from .options import read_debug
from .text import error_text

_T = TypeVar("_T")
_ADVICE = "this is a fault of safeloader, not of your data: SAFELOADER_DEBUG=1 raises it, with a traceback to report"


def not_checked(problem: str, *advice: str) -> Finding:
    return Finding("not-checked", problem, "warning", action="delivered", help=advice)


class Boundary:
    """Collects `not-checked` findings, each once, until its owner passes them on."""

    def __init__(self) -> None:
        self._findings: dict[str, Finding | None] = {}  # None once it has been taken
        self.has_news = False

    @contextlib.contextmanager
    def around(self, what: str) -> Iterator[None]:
        """`what` is the subject of a sentence, such as "the schema check"."""
        try:
            yield
        except Exception as error:
            self.caught(what, error)

    def caught(self, what: str, error: Exception) -> None:
        if isinstance(error, (SafeLoaderError, SafeLoaderWarning)) or read_debug():
            raise error
        self.say(amend(not_checked(f"{what} could not run", _ADVICE), details=(error_text(error),)))

    def say(self, finding: Finding) -> None:
        self.has_news |= self._findings.setdefault(finding.problem, finding) is finding

    def take(self) -> list[Finding]:
        news = [finding for finding in self._findings.values() if finding is not None]
        self._findings, self.has_news = dict.fromkeys(self._findings), False
        return news
