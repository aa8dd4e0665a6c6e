"""`Schema`, the public face of this package."""

from __future__ import annotations

import os
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._core.census import Census
from .._core.datasets import spread
from .._core.fields import layout_of, read_out
from .._core.findings import Finding, amend
from .._core.randomness import random_state_kept
from .._core.text import error_text
from .._workers.readers import MapReader
from .._workers.status import WorkerStatus
from .._workers.stream import StreamReader
from .infer import spec_of
from .match import Match
from .parse import parse
from .specs import source_of

_INFERRED_FROM = 256


class Schema:
    """What one sample should look like, without the batch axis. docs/schemas.md describes the language."""

    def __init__(self, spec: Any) -> None:
        self._spec = parse(spec)

    @classmethod
    def infer(cls, dataset: Any) -> Schema:
        """The schema that most of 256 samples, spread over the dataset or leading a stream, agree on.

        They are loaded in this process, and any that fail to load are passed over. `scan` reads every sample.
        """
        if isinstance(dataset, (DataLoader, str, os.PathLike)):
            raise TypeError("Schema.infer takes a dataset; for a loader or a folder, use scan(...).schema")
        census, failure, status = Census(), None, WorkerStatus.unwatched()
        with random_state_kept():
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
                stream = StreamReader(dataset, status)
                batches = (stream.read(1) for _ in range(_INFERRED_FROM) if not stream.ended)
            else:
                reader = MapReader(dataset, status, files=False)
                batches = (reader.read([index], go_on=True) for index in spread(len(dataset), _INFERRED_FROM))
            for batch in batches:
                failure = failure or next((fault.error for fault in batch.faults), None)
                if failure and batch.keys is None:
                    raise failure
                for sample in () if batch.faults else batch.samples:
                    census.add(tuple(layout_of(read_out(sample)).items()))
        if not census.fields:
            why = f"no sample loads; the first raised {error_text(failure)}" if failure else "the dataset is empty"
            raise ValueError(f"cannot infer a schema: {why}") from failure
        return cls(spec_of(census))

    def check(self, sample: Any) -> list[Finding]:
        """One finding for each field of `sample` that does not fit."""
        findings = [fault.finding for fault in Match(self._spec, sample).faults]
        return [amend(finding, problem=f"the sample {finding.problem}") for finding in findings]

    def __repr__(self) -> str:
        return f"Schema({source_of(self._spec)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)
