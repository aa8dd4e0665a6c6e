"""What a report holds."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._core.findings import Finding
from .._schema.api import Schema


class Chart(NamedTuple):
    """How many samples fall in each of some equal steps from `low` to `high`."""

    title: str
    low: float
    high: float
    counts: list[int]


class FieldSummary(NamedTuple):
    name: str
    samples: int
    types: dict[str, int]
    charts: list[Chart]


class Picture(NamedTuple):
    label: str
    findings: list[int]  # places in the report's list; none for a good sample
    png: bytes


@dataclasses.dataclass(repr=False)
class ReportData:
    findings: list[Finding]
    schema: Schema | None
    dataset: dict[str, Any]
    total: int | None
    scanned: int
    seconds: float
    stopped: str | None
    notes: list[str]
    fields: list[FieldSummary]
    pictures: list[Picture]
    path: str | None = dataclasses.field(default=None, compare=False)  # of its JSON file, if it has one
    remarks: list[str] = dataclasses.field(default_factory=list)  # on outliers, which may well be right
    # The keys that many samples have, if there are also others. Those may be a sample's own words.
    common_keys: frozenset[str] | None = dataclasses.field(default=None, compare=False)

    @property
    def partial(self) -> bool:
        return self.stopped is not None

    @property
    def bad_indices(self) -> list[Any]:
        """The index of every sample that a finding names, each once. `exclude` keeps those not proven bad."""
        return indices_in(self.findings)


def indices_in(findings: Iterable[Finding]) -> list[Any]:
    indices = [finding.index for finding in findings if finding.index is not None]
    indices = [part for index in indices for part in (index if type(index) is list else [index])]
    with contextlib.suppress(TypeError):
        indices = list(dict.fromkeys(indices))
        indices = sorted(indices)
    return indices
