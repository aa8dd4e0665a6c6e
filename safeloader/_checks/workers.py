"""Faults that show only between workers. Each sends a snapshot with its first batches; the main process compares."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._core.findings import Finding
from . import generators, handles, streams

_WATCHED_BATCHES = 8


class WorkerSnapshot(NamedTuple):
    digests: list[int | None]
    drawn: list[generators.Drawn]
    handle: Finding | None


class WorkerProbe:
    """The worker's half. `inherited` are the files that the dataset held open when the worker was forked."""

    def __init__(self, dataset: Any, inherited: Sequence[handles.Handle], ignore: frozenset[str]) -> None:
        self._dataset, self._stream = dataset, isinstance(dataset, IterableDataset)
        self._generators: generators.HeldGenerators | None = None
        # A stream's workers may rightly draw the same numbers, to make one order of which each keeps its part.
        if not self._stream and "shared-rng" not in ignore:
            self._generators = generators.HeldGenerators(dataset)
        self._positions = [(handle, handle.position()) for handle in inherited]
        self._undigested = streams.COMPARED if self._stream and "duplicate-stream" not in ignore else 0
        self._batches = 0

    @property
    def done(self) -> bool:
        return self._batches >= _WATCHED_BATCHES and not self._undigested

    def snapshot(self, samples: Sequence[Any]) -> WorkerSnapshot:
        self._batches += 1
        digests = [streams.digest(sample) for sample in samples[: self._undigested]]
        self._undigested -= len(digests)
        drawn = self._generators.drawn() if self._generators and self._batches <= _WATCHED_BATCHES else []
        if self._generators and self._batches == 1:
            self._generators.look()
        return WorkerSnapshot(digests, drawn, self._moved_handle())

    def _moved_handle(self) -> Finding | None:
        moved = [handle for handle, position in self._positions if handle.position() not in (position, None)]
        # The main process may have moved a file that this worker has since replaced with its own.
        held = {id(handle.file) for handle in handles.open_handles(self._dataset)} if moved else ()
        return next((handles.moved(handle) for handle in moved if id(handle.file) in held), None)


class Comparison:
    """The main process's half."""

    def __init__(self) -> None:
        self._digests: dict[int, list[int | None]] = collections.defaultdict(list)
        self._drawn: dict[int, list[generators.Drawn]] = collections.defaultdict(list)
        self.shares_handle = False

    def add(self, worker: int, snapshot: WorkerSnapshot) -> list[Finding]:
        self._digests[worker] += snapshot.digests
        self._drawn[worker] += snapshot.drawn
        self.shares_handle |= snapshot.handle is not None
        found = [
            streams.duplicates(self._digests, ended=False) if snapshot.digests else None,
            generators.shared(self._drawn) if snapshot.drawn else None,
            snapshot.handle,
        ]
        return [finding for finding in found if finding is not None]

    def at_end(self) -> list[Finding]:
        finding = streams.duplicates(self._digests, ended=True)
        return [finding] if finding else []
