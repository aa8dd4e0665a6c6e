"""A batch after it has been checked and collated, on its way to the training loop."""

from __future__ import annotations

import dataclasses
import operator
import pickle
from collections.abc import Collection, Sequence
from typing import Any

from .._checks.drift import Shapes
from .._checks.nan_history import FieldKey
from .._checks.workers import WorkerSnapshot
from .._core.errors import Cause
from .._core.findings import Finding
from .._core.history import FetchNotes
from .._core.text import error_text
from . import compat
from .groups import Group


@dataclasses.dataclass(slots=True)
class BatchResult:
    batch: Any  # pickled, on its way out of a worker
    keys: list[Any] | None
    size: int  # samples in the batch; 0 when there is no batch to deliver
    seen: int  # samples that the sampler asked for
    stacked: bool = False  # by the default collate
    findings: Sequence[Finding] = ()
    cause: Cause | None = None
    stuck: bool = False  # no sample is good, and no replacement loads
    shapes: Shapes | None = None
    snapshot: WorkerSnapshot | None = None
    worker: int | None = None
    device: str | None = None
    notes: FetchNotes | None = None
    retried: Sequence[Finding] = ()  # loads that have succeeded, though not at once
    nan_fields: Collection[FieldKey] = ()  # in which this batch holds NaN or infinity, or is taken to
    nan_findings: dict[int, list[FieldKey]] | None = None  # by its place in `findings`: the fields that each is about
    groups: dict[int, list[Group]] | None = None  # by its place in `findings`, where the odd samples are not known

    def pin_memory(self) -> BatchResult:
        """Called by torch's pinning, which would otherwise pass an unknown object through unpinned."""
        if self.size:
            self.batch = compat.pin(self.batch, self.device)
        return self


contents_of = operator.attrgetter(*BatchResult.__slots__)


def from_worker(contents: tuple[Any, ...], device: str | None) -> BatchResult:
    result = BatchResult(*contents)
    result.device = device
    try:
        result.batch = pickle.loads(result.batch) if result.size else None
    except (OSError, EOFError):
        raise  # the worker has died, or descriptors have run out, and torch's iterator looks for both
    except Exception as error:
        problem = f"a batch from worker {result.worker} cannot be unpickled in the main process: {error_text(error)}"
        finding = Finding("transfer", problem, cause=type(error).__name__, worker=result.worker, action="raised")
        result.batch, result.size, result.findings = None, 0, [finding]
        result.nan_findings = result.groups = None
        result.cause = Cause.of(error, keep_class=False)
    return result
