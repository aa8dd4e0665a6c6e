"""The sample rates of a folder's recordings, and which of them are odd beside the rest."""

from __future__ import annotations

import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.census import USUAL_SHARE
from .._core.faults import Fault
from .._core.fields import FieldPath, field_name
from .._core.findings import Finding
from .._core.text import count

_MOST_RATES_NAMED = 6


@dataclass
class SampleRates:
    """The positions of the recordings that have each sample rate."""

    path: FieldPath | None = None  # of the rate in a sample, once there has been a recording
    positions: dict[int, array.array[int]] = field(default_factory=dict)

    def see(self, path: FieldPath | None, samples: Sequence[Any], positions: Sequence[int]) -> None:
        """Count those of a folder's samples that have a rate at `path`, which is None if it holds no audio."""
        if path is None:
            return
        self.path = path
        for sample, position in zip(samples, positions):
            rate = _value_at(path, sample)
            if rate is not None:
                self.positions.setdefault(rate, array.array("q")).append(position)

    def merge(self, other: SampleRates) -> None:
        if other.path is not None:
            self.path = other.path
        for rate, positions in other.positions.items():
            self.positions.setdefault(rate, array.array("q")).extend(positions)

    def _commonest_first(self) -> list[int]:
        return sorted(self.positions, key=lambda rate: (-len(self.positions[rate]), rate))

    def _usual(self) -> int | None:
        """Return the rate that most recordings have, if there is one."""
        total = sum(map(len, self.positions.values()))
        for rate, positions in self.positions.items():
            if len(positions) >= USUAL_SHARE * total:
                return rate
        return None

    def odd(self) -> list[tuple[Fault, list[int]]]:
        """Return a fault for each rate other than the usual one, with the positions of its recordings."""
        usual = self._usual()
        if usual is None or self.path is None:
            return []
        faults = []
        for rate in self._commonest_first()[1:]:
            finding = Finding(
                "mismatch",
                f"has a sample rate of {rate} Hz, but most recordings have {usual} Hz",
                "warning",
                field=field_name(self.path),
                help=(f"resample it to {usual} Hz, unless your dataset resamples each file as it loads it",),
            )
            faults.append((Fault(finding, path=self.path), sorted(self.positions[rate])))
        return faults

    def notes(self) -> list[str]:
        """Return a sentence on the rates if there are several, and none is the usual one."""
        if not self.positions or self._usual() is not None:
            return []
        rates = self._commonest_first()
        named = [f"{rate} Hz in {count(len(self.positions[rate]), 'file')}" for rate in rates[:_MOST_RATES_NAMED]]
        if len(rates) > len(named):
            named.append("...")
        return [f"The sample rate varies ({', '.join(named)}). Resample the recordings to one rate."]


def _value_at(path: FieldPath, sample: Any) -> Any:
    """Return a field of nested dicts, or None for a file of another kind or one that has not loaded."""
    for key in path:
        if not isinstance(sample, dict):
            return None
        sample = sample.get(key)
    return sample
