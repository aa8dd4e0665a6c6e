"""One line on a terminal that says what is being measured."""

from __future__ import annotations

import contextlib
import sys
import time

_SECONDS_BETWEEN_LINES = 0.25


class Progress:
    """Rewrites its line while a profile runs, and clears it at the end. It writes nothing to a file or a pipe."""

    def __init__(self, began: float, seconds: float) -> None:
        self._began = began
        self._seconds = seconds
        self._is_shown = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        self._doing = ""
        self._next_line_at = 0.0
        self._width = 0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._write(" " * self._width + "\r")

    def begin(self, doing: str) -> None:
        """Show that another measurement begins."""
        self._doing = doing
        self._next_line_at = 0.0
        self.update()

    def update(self) -> None:
        """Show the time that has passed, unless it has just been shown."""
        now = time.perf_counter()
        if not self._is_shown or now < self._next_line_at:
            return
        self._next_line_at = now + _SECONDS_BETWEEN_LINES
        line = f"profile: {now - self._began:.0f} of {self._seconds:g} s, {self._doing}"
        self._width = max(self._width, len(line))
        self._write(line.ljust(self._width))

    def _write(self, text: str) -> None:
        # The terminal may have gone, and a signal may call this in the middle of the user's own write.
        with contextlib.suppress(OSError, RuntimeError):
            print(f"\r{text}", end="", file=sys.stderr, flush=True)
