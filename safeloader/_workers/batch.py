"""A batch as it comes from a reader, before it is checked and collated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._core.copies import copy_containers
from .._core.datasets import plain_key
from .._core.faults import Fault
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

    def only(self, entry: int, arrays: bool) -> LoadedBatch:
        """A batch of a copy of one sample, since a collate or the training loop may change the original."""
        start = None if self.start is None else self.start + entry
        return LoadedBatch(
            [copy_containers(self.samples[entry], arrays)], self.keys and [self.keys[entry]], start=start
        )
