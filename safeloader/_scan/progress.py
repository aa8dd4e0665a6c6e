"""Rate, time left and bad count: a tqdm bar on a terminal or in a notebook, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from typing import Any

from .tally import NOWHERE

LINE_SECONDS = 10.0


def _bar(total: int | None) -> Any:
    if not (getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules):
        return None
    try:
        from tqdm import tqdm
    except ImportError:
        return None
    unmonitored = type("tqdm", (tqdm,), {"monitor_interval": 0})  # its thread would be there when workers are forked
    return unmonitored(total=total, desc="scan", unit=" samples", miniters=0, smoothing=0.05, leave=False)


class Progress:
    """If `wanted` is None, a scan that is over before the first line is due prints none."""

    def __init__(self, total: int | None, wanted: bool | None, label: str = "scan") -> None:
        self._total, self._wanted, self._label = total, wanted, label
        self._bar = _bar(total) if wanted is not False and label == "scan" else None
        self._began = self._said = time.monotonic()
        self._done = self._bad = 0
        self._has_spoken = False

    def advance(self, samples: int, bad: set[int]) -> None:
        self._done += samples
        self._bad += len(bad - {NOWHERE})
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self._bad:,} bad", refresh=False)
            self._bar.update(samples)
        elif self._wanted is not False and time.monotonic() - self._said >= LINE_SECONDS:
            self._say()

    def _say(self) -> None:
        self._said, self._has_spoken = time.monotonic(), True
        rate = self._done / max(self._said - self._began, 1e-9)
        parts = [f"{self._done:,}{'' if self._total is None else f' of {self._total:,}'} samples"]
        parts.append(f"{rate:,.{0 if rate >= 10 else 2}f}/s")
        if self._total is not None and rate:
            parts.append(f"{datetime.timedelta(seconds=round((self._total - self._done) / rate))} left")
        with contextlib.suppress(OSError):
            print(f"{self._label}: {', '.join(parts)}, {self._bad:,} bad", file=sys.stderr, flush=True)

    def close(self, bad: int) -> None:
        """Odd shapes are counted only now."""
        self._bad = bad
        if self._bar is not None:
            self._bar.close()
        elif self._wanted or self._has_spoken:
            self._say()
