"""The one boundary for safeloader's own faults. None of them stops a run, and none turns a check off in silence.

A failure of the user's code, where that failure is itself the answer, is a matter for `may_fail` instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .errors import SafeLoaderError, SafeLoaderWarning
from .findings import Finding, amend
from .options import read_debug
from .text import error_text

_ADVICE = "this is a fault of safeloader, not of your data: SAFELOADER_DEBUG=1 raises it, with a traceback to report"


def not_checked(problem: str, *advice: str) -> Finding:
    """Return the warning that puts on record that a check has not run."""
    return Finding("not-checked", problem, "warning", action="delivered", help=advice)


class Boundary:
    """Turns exceptions in our own code into `not-checked` findings, and holds them until its owner takes them."""

    def __init__(self) -> None:
        self._problems: set[str] = set()  # of every finding so far, since each is said once
        self._waiting: list[Finding] = []
        self.has_news = False  # It is read for every batch or step, and so is no property.

    @contextlib.contextmanager
    def around(self, what: str) -> Iterator[None]:
        """Run a block of our own code. `what` is the subject of a sentence, such as "the schema check"."""
        try:
            yield
        except Exception as error:
            self.caught(what, error)

    def caught(self, what: str, error: Exception) -> None:
        """Do what `around` does with an exception, for code that is too hot for a `with`.

        An error or a warning that we raised on purpose goes on to the user, as does any under `SAFELOADER_DEBUG`.
        """
        if isinstance(error, (SafeLoaderError, SafeLoaderWarning)) or read_debug():
            raise error
        finding = not_checked(f"{what} could not run", _ADVICE)
        self.say(amend(finding, details=(error_text(error),)))

    def say(self, finding: Finding) -> None:
        """Hold a finding for the owner, unless one with the same problem has been held before."""
        if finding.problem in self._problems:
            return
        self._problems.add(finding.problem)
        self._waiting.append(finding)
        self.has_news = True

    def take(self) -> list[Finding]:
        """Return the findings that have not been taken yet."""
        news = self._waiting
        self._waiting = []
        self.has_news = False
        return news
