"""Counting the `kind` warnings of many samples, to tell a fault of the pipeline from faults of single samples."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from .._core.findings import Finding
from .kind_warnings import Look

_FEWEST_ALIKE = 4  # Fewer samples may draw the same warning by chance.


@dataclasses.dataclass
class _Count:
    samples: int = 0
    weight: int = 0  # the samples that those stand for

    def add(self, samples: int, weight: int) -> None:
        self.samples += samples
        self.weight += weight


@dataclasses.dataclass
class _Topic:
    """One warning about one field, and the samples that have drawn it."""

    example: Finding
    count: _Count = dataclasses.field(default_factory=_Count)
    named: list[tuple[int, Finding]] = dataclasses.field(default_factory=list)  # each with its sample's position


class Verdicts(NamedTuple):
    of_the_pipeline: list[Finding]
    of_samples: list[tuple[int, Finding]]


class KindTally:
    """The warnings of some samples. It holds none of their values, and travels from a worker as it is."""

    def __init__(self) -> None:
        self._looked_at: dict[str, _Count] = {}
        self._topics: dict[tuple[str, str], _Topic] = {}

    def add(self, look: Look, position: int = 0, weight: int = 1) -> None:
        """Count a sample that stands for `weight` samples. A loader gives no `position`, and goes by batches."""
        for field, warnings in look.items():
            self._looked_at.setdefault(field, _Count()).add(1, weight)
            for name, warning in warnings.items():
                topic = self._topics.setdefault((field, name), _Topic(warning.fault.finding))
                topic.count.add(1, weight)
                if not warning.needs_most:
                    topic.named.append((position, warning.fault.finding))

    def merge(self, other: KindTally, start: int = 0) -> None:
        """Add the samples that another tally has counted, whose positions count from `start`."""
        for field, count in other._looked_at.items():
            self._looked_at.setdefault(field, _Count()).add(count.samples, count.weight)
        for key, others in other._topics.items():
            topic = self._topics.setdefault(key, _Topic(others.example))
            topic.count.add(others.count.samples, others.count.weight)
            topic.named += [(start + position, finding) for position, finding in others.named]

    @property
    def has_a_common_warning(self) -> bool:
        """Whether most samples so far have drawn the same warning."""
        return any(self._is_common(field, topic) for (field, _), topic in self._topics.items())

    def verdicts(self) -> Verdicts:
        """Return one finding for each warning that most samples have drawn, and the findings of any other."""
        verdicts = Verdicts([], [])
        for (field, _), topic in self._topics.items():
            if self._is_common(field, topic):
                verdicts.of_the_pipeline.append(self._of_the_pipeline(field, topic))
            else:
                verdicts.of_samples.extend(topic.named)
        return verdicts

    def _is_common(self, field: str, topic: _Topic) -> bool:
        return topic.count.samples >= _FEWEST_ALIKE and 2 * topic.count.weight > self._looked_at[field].weight

    def _of_the_pipeline(self, field: str, topic: _Topic) -> Finding:
        share = f"{topic.count.samples:,} of the {self._looked_at[field].samples:,} samples that were looked at"
        problem = f"the pipeline looks wrong: a typical sample {topic.example.problem}"
        advice = topic.example.help[:1]
        return Finding(
            "kind",
            problem,
            "warning",
            field=field,
            details=(f"it shows in {share}",),
            action="delivered",
            help=advice,
            blame="nothing",
        )
