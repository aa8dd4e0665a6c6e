"""Shows a scan's rate, time left and count of bad samples."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from typing import Any

from .ranks import Ranks
from .results import NOWHERE

LINE_SECONDS = 10.0


class Progress:
    """A tqdm bar on a terminal or in a notebook, and a plain line every few seconds anywhere else.

    `wanted` is the `progress` option of `scan`. If it is None, a scan that ends before the first line prints none.
    """

    def __init__(self, total: int | None, wanted: bool | None, ranks: Ranks) -> None:
        self._total = total
        self._wanted = wanted
        self._label = "scan"
        self._bar = None
        if ranks.size > 1:  # Their bars would write over each other.
            self._label = f"scan, rank {ranks.rank}"
        elif wanted is not False:
            self._bar = _open_bar(total)
        self._began = time.monotonic()
        self._last_printed = self._began
        self._has_printed = False
        self._done = 0
        self._bad = 0

    def advance(self, samples: int, bad_positions: set[int]) -> None:
        """Count so many more samples, of which these have a finding."""
        self._done += samples
        self._bad += len(bad_positions - {NOWHERE})
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self._bad:,} bad", refresh=False)
            self._bar.update(samples)
        elif self._wanted is not False and time.monotonic() - self._last_printed >= LINE_SECONDS:
            self._print_line()

    def close(self, bad: int) -> None:
        """End the display. `bad` is the final count, which is the first to include the samples of odd shapes."""
        self._bad = bad
        if self._bar is not None:
            self._bar.close()
        elif self._wanted or self._has_printed:
            self._print_line()

    def _print_line(self) -> None:
        self._last_printed = time.monotonic()
        self._has_printed = True
        rate = self._done / max(self._last_printed - self._began, 1e-9)
        done = f"{self._done:,}"
        if self._total is not None:
            done += f" of {self._total:,}"
        decimals = 0 if rate >= 10 else 2
        parts = [f"{done} samples", f"{rate:,.{decimals}f}/s"]
        if self._total is not None and rate:
            time_left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
            parts.append(f"{time_left} left")
        parts.append(f"{self._bad:,} bad")
        with contextlib.suppress(OSError):  # A closed pipe must not end the scan.
            print(f"{self._label}: {', '.join(parts)}", file=sys.stderr, flush=True)


def _open_bar(total: int | None) -> Any:
    """Return a tqdm bar, or None if tqdm is not installed or nobody is watching."""
    is_a_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not is_a_terminal and "ipykernel" not in sys.modules:
        return None
    try:
        from tqdm import tqdm
    except ImportError:
        return None
    # The thread with which tqdm monitors its bars would be running when workers are forked.
    unmonitored = type("tqdm", (tqdm,), {"monitor_interval": 0})
    return unmonitored(total=total, desc="scan", unit=" samples", miniters=0, smoothing=0.05, leave=False)
