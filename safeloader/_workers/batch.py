"""A batch as it comes from a reader, before it is checked and collated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._core.datasets import plain_key
from .._core.faults import Fault
from .._core.fields import WIDEST
from .._core.findings import Finding
from .._core.randomness import RandomState
from .._core.text import brief
from .opened import BatchFiles

MISSING: Any = object()  # stands where a sample did not load, or cannot be told apart from its batch


@dataclasses.dataclass(slots=True)
class LoadedBatch:
    samples: list[Any]
    keys: list[Any] | None = None  # None for a stream, or where nobody knows them
    faults: list[Fault] = dataclasses.field(default_factory=list)
    start: int | None = None  # a stream's position
    state: RandomState | None = None  # from before the keys in `since`, and then this batch, were loaded
    since: Sequence[Any] = ()
    opened: BatchFiles | None = None
    faulty: Collection[int | None] = ()  # the entries that had a fault, once those are reported
    seconds: Sequence[float] = ()  # that each load took, in a scan
    retried: Sequence[Finding] = ()  # loads that have succeeded, though not at once
    # Where `__getitems__` gives finished batches: the one for some keys.
    whole: Callable[[list[Any]], Any] | None = None

    def name(self, entry: int) -> str:
        """What a warning calls a substitute."""
        if self.keys is not None:
            return f"sample {brief(plain_key(self.keys[entry]))}"
        if self.start is not None:
            return f"the sample at position {self.start + entry} of the stream"
        return f"the sample at position {entry} of its batch"

    def only(self, entry: int) -> LoadedBatch:
        """Return a batch of just this sample."""
        keys = None if self.keys is None else [self.keys[entry]]
        start = None if self.start is None else self.start + entry
        return LoadedBatch([self.samples[entry]], keys, start=start)


def as_given(samples: list[Any]) -> list[Any]:
    """Note which samples a custom collate is given, and which fields each dict has, as it may sort or pop them.

    No field is copied, and the cost does not grow with what the samples hold.
    """
    if not samples or type(samples[0]) is not dict:
        return list(samples)
    return [sample.copy() if type(sample) is dict and len(sample) <= WIDEST else sample for sample in samples]
