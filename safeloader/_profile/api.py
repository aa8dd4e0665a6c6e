"""The public `profile`."""

from __future__ import annotations

import numbers
import time
from typing import Any

from .._core.text import brief, clean
from .._inspect.given import parts_of, read_loader
from .._inspect.untouched import untouched
from .measuring import measure
from .progress import Progress
from .result import Profile
from .trials import unrecorded

_MOST_SECONDS = 86_400


def profile(loader: Any, seconds: float = 10) -> Profile:
    """Measure where a loader's time goes, which samples are slowest, and its rate with a few numbers of workers.

    It loads samples for about `seconds`. One that fails is named in the result. The random states and the loader are
    afterwards as they were.

    Args:
        loader: Any `DataLoader`, or a trainer's wrapper around one.
        seconds: How long to measure. A load that is still running then is interrupted, as if by Ctrl-C.
    """
    began = time.perf_counter()
    seconds = read_seconds(seconds)
    given = read_loader(loader)
    if given is None:
        name = clean(type(loader).__name__, 80)
        raise TypeError(f"profile takes a DataLoader, not a {name}; for a dataset, pass DataLoader(dataset)")
    with untouched(*parts_of(given)), unrecorded(), Progress(began, seconds) as progress:
        return measure(given, began + seconds, progress)


def read_seconds(seconds: Any) -> float:
    """Return how long to measure."""
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {brief(seconds)}, but must be a number")
    if not 0 < float(seconds) <= _MOST_SECONDS:
        raise ValueError(f"seconds is {seconds}, but must be above 0 and at most {_MOST_SECONDS:,}")
    return float(seconds)
