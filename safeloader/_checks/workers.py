"""The runner of the checks that compare workers.

Each worker has a `WorkerProbe`, and sends its snapshots along with its first batches. The main process hands them to a
`Comparison`, which runs the table's rows of the scope "workers".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._core.boundary import Boundary
from .._core.findings import Finding, amend
from . import handles, streams, table
from .evidence import MovedFile, UsedGenerator, WorkerEvidence
from .generators import HeldGenerators

_WATCHED_BATCHES = 8


class WorkerSnapshot(NamedTuple):
    """What one worker has noticed while it loaded one batch."""

    digests: list[int | None]
    used_generators: list[UsedGenerator]
    moved_file: MovedFile | None


class WorkerProbe:
    """Takes a snapshot after each of a worker's first batches."""

    def __init__(self, dataset: Any, inherited: Sequence[handles.Handle], ignore: frozenset[str]) -> None:
        """`inherited` are the files that the dataset held open when the worker was forked."""
        is_a_stream = isinstance(dataset, IterableDataset)
        self._dataset = dataset
        self._batches = 0
        self._generators: HeldGenerators | None = None
        # A stream's workers may rightly draw the same numbers, to make one order of which each keeps its part.
        if not is_a_stream and "shared-rng" not in ignore:
            self._generators = HeldGenerators(dataset)
        self._first_positions = [(handle, handle.position()) for handle in inherited]
        self._digests_owed = 0
        if is_a_stream and "duplicate-stream" not in ignore:
            self._digests_owed = streams.COMPARED_SAMPLES

    @property
    def done(self) -> bool:
        """Whether the worker has sent all that the checks need."""
        return self._batches >= _WATCHED_BATCHES and self._digests_owed == 0

    def snapshot(self, samples: Sequence[Any]) -> WorkerSnapshot:
        """Return the snapshot for the batch whose samples the worker has just loaded."""
        self._batches += 1
        digests = [streams.digest(sample) for sample in samples[: self._digests_owed]]
        self._digests_owed -= len(digests)
        return WorkerSnapshot(digests, self._used_generators(), self._moved_file())

    def _used_generators(self) -> list[UsedGenerator]:
        """Return the generators that this batch has drawn from."""
        if self._generators is None or self._batches > _WATCHED_BATCHES:
            return []
        used = self._generators.used_since_last_call()
        if self._batches == 1:
            self._generators.find_new()  # A dataset may make its generator on first use.
        return used

    def _moved_file(self) -> MovedFile | None:
        """Return the first inherited file that has moved, and that the dataset still reads from."""
        moved = [handle for handle, position in self._first_positions if handle.position() not in (position, None)]
        if not moved:
            return None
        # The main process may have moved a file that this worker has since replaced with its own.
        still_held = {id(handle.file) for handle in handles.open_handles(self._dataset)}
        for handle in moved:
            if id(handle.file) in still_held:
                return MovedFile(handle.name, handle.path())
        return None


class Comparison:
    """Gathers the snapshots of all workers in the main process, and runs the checks on them."""

    def __init__(self) -> None:
        self._evidence = WorkerEvidence()
        self._boundary = Boundary()
        self._reported: list[Finding] = []
        self._has_snapshots = False

    @property
    def shares_handle(self) -> bool:
        """Whether the workers share a position in an open file, so that a sound sample may fail to load."""
        return bool(self._evidence.moved_files)

    def add(self, worker: int, snapshot: WorkerSnapshot) -> list[Finding]:
        """Add one worker's snapshot, and return the findings that are new."""
        self._has_snapshots = True
        evidence = self._evidence
        if snapshot.digests:
            evidence.digests.setdefault(worker, []).extend(snapshot.digests)
        if snapshot.used_generators:
            evidence.used_generators.setdefault(worker, []).extend(snapshot.used_generators)
        if snapshot.moved_file is not None and snapshot.moved_file not in evidence.moved_files:
            evidence.moved_files.append(snapshot.moved_file)
        return self._new_findings()

    def at_end(self) -> list[Finding]:
        """Return the findings that can be made only when it is known that no more samples will come."""
        if not self._has_snapshots:
            return []
        self._evidence.has_ended = True
        return self._new_findings()

    def _new_findings(self) -> list[Finding]:
        """Run the checks on all the evidence so far, and return what they have not found before."""
        findings = []
        for check in table.TABLE:
            if check.scope != "workers":
                continue
            with self._boundary.around(f"the {check.id} check"):
                for fault in check.function(self._evidence):
                    findings.append(amend(fault.finding, check=check.id, level=check.level))
        news = [finding for finding in findings if finding not in self._reported]
        self._reported += news
        return news + self._boundary.take()
