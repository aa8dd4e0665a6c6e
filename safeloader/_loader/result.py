"""A batch after it has been checked and collated, on its way to the training loop."""

from __future__ import annotations

import dataclasses
import operator
import pickle
from collections.abc import Collection, Sequence
from typing import Any

from .._checks.drift import Shapes
from .._checks.events import transfer_failed
from .._checks.kind_tally import KindTally
from .._checks.nan_history import FieldKey
from .._checks.workers import WorkerSnapshot
from .._core.errors import OriginalError
from .._core.findings import Finding, amend
from .._core.history import FetchNotes
from .._core.text import error_text
from .._diagnose.every_sample import CommonFailure
from .._workers.stream_position import StreamPosition
from . import compat
from .groups import FieldGroup


@dataclasses.dataclass(slots=True)
class BatchResult:
    """One batch, and all that its fetcher has to tell the main process about it."""

    batch: Any  # It is pickled while it is on its way out of a worker.
    keys: list[Any] | None
    size: int  # The samples in the batch. It is 0 when there is no batch to deliver.
    seen: int  # The samples that the sampler asked for.
    stacked: bool = False  # The default collate has made it.
    findings: Sequence[Finding] = ()
    cause: OriginalError | None = None
    stuck: bool = False  # No sample is good, and no replacement loads.
    shapes: Shapes | None = None  # The shapes of its samples, if they are news.
    snapshot: WorkerSnapshot | None = None
    worker: int | None = None
    device: str | None = None  # The device that it is to be pinned for.
    notes: FetchNotes | None = None
    retried: Sequence[Finding] = ()  # Loads that have succeeded, though not at once.
    nan_fields: Collection[FieldKey] = ()  # The fields in which this batch holds NaN or infinity, or is taken to.
    common_failure: CommonFailure | None = None  # Every sample that was tried fails to load.
    largest_loaded: int | None = None  # Where there are findings: the largest key that has loaded, or -1.
    own_changes: Collection[int] | None = None  # If it was asked: what has changed in the worker's copy of the dataset.
    kind_tally: KindTally | None = None  # What the kinds make of its samples, if those are among the first.
    stream_position: StreamPosition | None = None  # Where a stream that has a `state_dict` is after this batch.
    # These two are by a finding's place in `findings`.
    nan_findings: dict[int, list[FieldKey]] | None = None  # The fields of each finding that is about NaN alone.
    groups: dict[int, list[FieldGroup]] | None = None  # The groups of each finding whose odd samples are not known.

    def pin_memory(self) -> BatchResult:
        """Pin the batch. torch's pinning calls this, and would otherwise pass an unknown object through unpinned."""
        if self.size:
            self.batch = compat.pin(self.batch, self.device)
        return self


contents_of = operator.attrgetter(*BatchResult.__slots__)


def from_worker(contents: tuple[Any, ...], device: str | None) -> BatchResult:
    """Return the result whose `contents_of` a worker has sent, with its batch unpickled."""
    result = BatchResult(*contents)
    result.device = device
    if not result.size:
        result.batch = None
        return result
    try:
        result.batch = pickle.loads(result.batch)
    except (OSError, EOFError):
        raise  # The worker has died, or descriptors have run out, and torch's iterator looks for both.
    except Exception as error:
        _replace_by_error(result, error)
    return result


def _replace_by_error(result: BatchResult, error: Exception) -> None:
    problem = f"a batch from worker {result.worker} cannot be unpickled in the main process: {error_text(error)}"
    result.findings = [amend(transfer_failed(problem, error), worker=result.worker, action="raised")]
    result.cause = OriginalError.of(error, keep_class=False)
    result.batch = None
    result.size = 0
    result.nan_findings = None
    result.groups = None
