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
    """The samples of one batch, and what their reader knows about them. An entry is a position in `samples`."""

    samples: list[Any]
    keys: list[Any] | None = None  # None for a stream, or where nobody knows them
    faults: list[Fault] = dataclasses.field(default_factory=list)
    start: int | None = None  # the position of the first sample in its stream
    # A replay starts from the random `state`, loads the keys in `since`, and has then come to this batch.
    state: RandomState | None = None
    since: Sequence[Any] = ()
    opened: BatchFiles | None = None  # the files that each sample has opened
    faulty: Collection[int | None] = ()  # the entries that had a fault, once those are reported
    seconds: Sequence[float] = ()  # how long each load took, in a scan
    retried: Sequence[Finding] = ()  # warnings of loads that have succeeded, though not at once
    # Where `__getitems__` returns finished batches, this function returns the one for some keys.
    whole: Callable[[list[Any]], Any] | None = None

    def name(self, entry: int) -> str:
        """Return the words by which a warning refers to this sample when it replaces another."""
        if self.keys is not None:
            return f"sample {brief(plain_key(self.keys[entry]))}"
        if self.start is not None:
            return f"the sample at position {self.start + entry} of the stream"
        return f"the sample at position {entry} of its batch"

    def only(self, entry: int) -> LoadedBatch:
        """Return a batch of just this sample."""
        single = LoadedBatch([self.samples[entry]])
        if self.keys is not None:
            single.keys = [self.keys[entry]]
        if self.start is not None:
            single.start = self.start + entry
        return single


def as_given(samples: list[Any]) -> list[Any]:
    """Return a shallow copy of the samples for a custom collate, which may sort the list or pop fields from a dict.

    No field is copied, and the cost does not grow with what the samples hold.
    """
    if not samples or type(samples[0]) is not dict:
        return list(samples)
    # This is one expression because it runs for every sample of a good batch.
    return [sample.copy() if type(sample) is dict and len(sample) <= WIDEST else sample for sample in samples]
