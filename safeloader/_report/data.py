"""The plain data that a report holds. `Report` adds the methods that print, save and load it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._core.findings import Finding
from .._schema.api import Schema

# The titles of the charts that count values of samples. The others count shapes.
VALUE = "value"
LOWEST_VALUE = "lowest value"
HIGHEST_VALUE = "highest value"


class Chart(NamedTuple):
    """A histogram: how many samples fall in each of some equal steps from `low` to `high`."""

    title: str
    low: float
    high: float
    counts: list[int]


class FieldCharts(NamedTuple):
    """One field over the whole dataset: how many samples have it, how many have each dtype, and its charts."""

    name: str
    samples: int
    types: dict[str, int]
    charts: list[Chart]


class Picture(NamedTuple):
    """A thumbnail of one sample."""

    label: str
    findings: list[int]  # Where the sample's findings are in the report's list. A good sample has none.
    png: bytes


@dataclasses.dataclass(repr=False)
class ReportData:
    """The fields of a report, which docs/reference/formats.md describes."""

    findings: list[Finding]
    schema: Schema | None
    dataset: dict[str, Any]
    total: int | None
    scanned: int
    seconds: float
    stopped: str | None
    notes: list[str]
    fields: list[FieldCharts]
    pictures: list[Picture]
    # The path of the report's JSON file, if it has one.
    path: str | None = dataclasses.field(default=None, compare=False)
    # Sentences on outliers, which may well be right.
    remarks: list[str] = dataclasses.field(default_factory=list)

    # The last two say how to leave the samples' contents out of the JSON, and are not saved themselves.
    # For each remark, its wording without the values of samples.
    remarks_without_values: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    # The keys that many samples have, in quotes. It is None if no sample has any other key.
    common_keys: frozenset[str] | None = dataclasses.field(default=None, compare=False)

    @property
    def partial(self) -> bool:
        """True if some samples were not scanned. `stopped` says why."""
        return self.stopped is not None

    @property
    def bad_indices(self) -> list[Any]:
        """The index of every sample that a finding names, each once. `exclude` keeps those not proven bad."""
        return indices_in(self.findings)


def indices_in(findings: Iterable[Finding]) -> list[Any]:
    """Return the indices that the findings name, each once and in order, as far as their type allows."""
    indices = []
    for finding in findings:
        if type(finding.index) is list:  # The sampler yields whole batches of keys.
            indices += finding.index
        elif finding.index is not None:
            indices.append(finding.index)
    with contextlib.suppress(TypeError):
        indices = list(dict.fromkeys(indices))
        indices = sorted(indices)
    return indices
