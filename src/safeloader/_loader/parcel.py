"""A batch on its way: a `Draft` before it is checked and collated, and a `Parcel` after."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._checks.drift import Shapes
from .._checks.workers import Signs
from .._datasets import plain_key
from .._diagnose.opened import BatchFiles
from .._diagnose.replay import Rewind
from .._diagnose.streams import Snapshot
from .._errors import Cause
from .._findings import Fault, Finding
from .._messages import brief
from .._randomness import RandomState
from . import compat

MISSING: Any = object()  # stands where a sample did not load, or cannot be told apart from its batch


@dataclasses.dataclass(slots=True)
class Draft:
    samples: list[Any]
    keys: list[Any] | None = None  # None for a stream, or where nobody knows them
    faults: list[Fault] = dataclasses.field(default_factory=list)
    start: int | None = None  # a stream's position
    variables: Sequence[Snapshot | None] = ()  # those of a stream's generator as it yielded each sample
    state: RandomState | None = None  # from before the first sample was loaded
    opened: BatchFiles | None = None
    faulty: Collection[int | None] = ()  # the entries that had a fault, once those are reported
    # Where `__getitems__` gives finished batches: the one for some keys.
    whole: Callable[[list[Any]], Any] | None = None

    def rewind(self, entry: int) -> Rewind | None:
        return Rewind(self.state, self.keys[:entry]) if self.state and self.keys else None

    def name(self, entry: int) -> str:
        """What a warning calls a substitute."""
        if self.keys is not None:
            return f"sample {brief(plain_key(self.keys[entry]))}"
        if self.start is not None:
            return f"the sample at position {self.start + entry} of the stream"
        return f"the sample at position {entry} of its batch"


@dataclasses.dataclass(slots=True)
class Parcel:
    batch: Any
    keys: list[Any] | None
    size: int  # samples in the batch; 0 when there is no batch to deliver
    seen: int  # samples that the sampler asked for
    stacked: bool = False  # by the default collate
    findings: Sequence[Finding] = ()
    cause: Cause | None = None
    stuck: bool = False  # no sample is good, and no replacement loads
    shapes: Shapes | None = None
    signs: Signs | None = None
    worker: int | None = None
    first_of: dict[str, Any] | None = None  # on a fetcher's first parcel: its dataset's identity, if there is a log
    device: str | None = None

    def pin_memory(self) -> Parcel:
        """Called by torch's pinning, which would otherwise pass an unknown object through unpinned."""
        if self.size:
            self.batch = compat.pin(self.batch, self.device)
        return self
