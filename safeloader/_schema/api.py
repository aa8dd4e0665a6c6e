"""`Schema`, the public face of this package."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._core.census import Census
from .._core.datasets import spread
from .._core.fields import layout_of, read_out
from .._core.findings import Finding, amend
from .._core.randomness import random_state_kept
from .._core.text import error_text
from .._workers.batch import LoadedBatch
from .._workers.readers import MapReader
from .._workers.status import WorkerStatus
from .._workers.stream import StreamReader
from .infer import spec_of
from .match import Match
from .parse import parse
from .specs import source_of

_INFERRED_FROM = 256


class Schema:
    """What one sample should look like, without the batch axis.

    Args:
        spec: What `schema=` takes, such as `"3×H×W"` or `{"image": "3×H×W", "label": "int[] in 0..9"}`.

    Raises:
        SchemaError: The schema is malformed.
    """

    def __init__(self, spec: Any) -> None:
        self._spec = parse(spec)

    @classmethod
    def infer(cls, dataset: Any) -> Schema:
        """Return the schema that most of 256 samples, spread over the dataset or leading a stream, agree on.

        They are loaded in this process, and any that fail to load are passed over. `scan` reads every sample.
        """
        if isinstance(dataset, (DataLoader, str, os.PathLike)):
            raise TypeError("Schema.infer takes a dataset; for a loader or a folder, use scan(...).schema")
        with random_state_kept():
            census = _census_of(dataset)
        return cls(spec_of(census))

    def check(self, sample: Any) -> list[Finding]:
        """Return one finding for each field of `sample` that does not fit."""
        match = Match(self._spec, sample)
        findings = [amend(fault.finding, problem=f"the sample {fault.finding.problem}") for fault in match.faults]
        return findings + match.unchecked

    def __repr__(self) -> str:
        return f"Schema({source_of(self._spec)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)


def _census_of(dataset: Any) -> Census:
    """Return the census of the samples that load. Raise `ValueError` if there are none."""
    census = Census()
    first_error = None
    for batch in _batches_of_one(dataset):
        if not batch.faults:
            for sample in batch.samples:
                census.add(tuple(layout_of(read_out(sample)).items()))
        elif first_error is None:
            first_error = batch.faults[0].error
        is_a_stream = batch.keys is None
        if is_a_stream and first_error is not None:  # A stream cannot go on after an exception.
            raise first_error
    if census.fields:
        return census
    if first_error is None:
        raise ValueError("cannot infer a schema: the dataset is empty")
    problem = f"no sample loads; the first raised {error_text(first_error)}"
    raise ValueError(f"cannot infer a schema: {problem}") from first_error


def _batches_of_one(dataset: Any) -> Iterator[LoadedBatch]:
    """Load samples one at a time, spread over a dataset or from the start of a stream."""
    status = WorkerStatus.unwatched()
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        stream = StreamReader(dataset, status)
        for _ in range(_INFERRED_FROM):
            if stream.ended:
                return
            yield stream.read(1)
    else:
        reader = MapReader(dataset, status, files=False)
        for index in spread(len(dataset), _INFERRED_FROM):
            yield reader.read([index], go_on=True)
