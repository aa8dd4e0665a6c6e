"""How values and load times are spread, and which samples stand apart. Those get remarks, since any may be right."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import FieldPath, field_name
from .._core.text import count
from .sample_rates import SampleRates

Numbers = np.ndarray[Any, Any]
Ranking = list[tuple[float, int]]  # The greatest values first, each with its sample's position.
NameSample = Callable[[int], str]  # It returns the words for the sample at a position.

_MOST_NAMED = 5  # samples in one remark
_LEAST_SAMPLES = 20  # With fewer, nothing is usual yet.
_FAR = 10  # times the range of all the other values
_RARE_LABEL = 20  # times fewer samples than the median class has
_MOST_LABELS = 2000
_SLOW = 5  # times the average of the other loads
_LEAST_SLOW_SECONDS = 0.05


class Remark(NamedTuple):
    """A sentence on an outlier, and the same without the values of samples, which a saved report must not hold."""

    text: str
    without_values: str


@dataclass
class SampleCount:
    """How many samples have something in common, and the positions of the first few."""

    number: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, number: int, first: Sequence[int]) -> None:
        self.number += number
        self.first = heapq.nsmallest(_MOST_NAMED, [*self.first, *first])

    def names(self, name_sample: NameSample) -> str:
        """Return the samples in words, such as "sample 3, sample 8 and 12 more"."""
        names = ", ".join(map(name_sample, self.first))
        if self.number > len(self.first):
            names += f" and {self.number - len(self.first):,} more"
        return names


@dataclass
class FieldValues:
    """The lowest and the highest value that each sample has in one field, where both are finite."""

    # How many samples have each lowest and each highest value. The values are rounded.
    lows: collections.Counter[float] = field(default_factory=collections.Counter)
    highs: collections.Counter[float] = field(default_factory=collections.Counter)
    # The extremes, exactly. Each has one more than can be named, to show where the rest end.
    highest: Ranking = field(default_factory=list)
    lowest_negated: Ranking = field(default_factory=list)
    constant: SampleCount = field(default_factory=SampleCount)
    blank: SampleCount = field(default_factory=SampleCount)  # Images whose channels each have their own constant.
    empty: SampleCount = field(default_factory=SampleCount)
    # The samples with each label. It is None once the field is known to hold something else.
    labels: dict[float, SampleCount] | None = field(default_factory=dict)

    def see(self, lows: Numbers, highs: Numbers, sizes: Numbers, positions: Numbers) -> None:
        """Count some samples. The arguments have each one's lowest value, highest value, size and position."""
        is_finite = np.isfinite(lows) & np.isfinite(highs)
        lows, highs, sizes, positions = (each[is_finite] for each in (lows, highs, sizes, positions))
        constant = positions[(lows == highs) & (sizes > 1)]
        labels = None
        if self.labels is not None and (sizes == 1).all() and (lows % 1 == 0).all():
            labels = _count_labels(lows, positions)
        seen = FieldValues(
            lows=_count_rounded(lows),
            highs=_count_rounded(highs),
            highest=_greatest(highs, positions),
            lowest_negated=_greatest(-lows, positions),
            constant=SampleCount(len(constant), constant[:_MOST_NAMED].tolist()),
            labels=labels,
        )
        self.merge(seen)

    def merge(self, other: FieldValues) -> None:
        self.lows.update(other.lows)
        self.highs.update(other.highs)
        self.highest = heapq.nlargest(_MOST_NAMED + 1, self.highest + other.highest)
        self.lowest_negated = heapq.nlargest(_MOST_NAMED + 1, self.lowest_negated + other.lowest_negated)
        self.constant.add(other.constant.number, other.constant.first)
        self.blank.add(other.blank.number, other.blank.first)
        self.empty.add(other.empty.number, other.empty.first)
        if self.labels is None or other.labels is None or len(self.labels) > _MOST_LABELS:
            self.labels = None
            return
        for label, samples in other.labels.items():
            self.labels.setdefault(label, SampleCount()).add(samples.number, samples.first)

    def extremes(self) -> tuple[float, float]:
        """Return the lowest and the highest value of all samples."""
        lowest_negated, _ = self.lowest_negated[0]
        highest, _ = self.highest[0]
        return -lowest_negated, highest

    def remarks(self, subject: str, name_sample: NameSample) -> list[Remark]:
        """Return the remarks on this field, whose name is `subject`."""
        total = self.lows.total() + self.empty.number
        if total < _LEAST_SAMPLES:
            return []
        remarks = []
        rare_labels = self._rare_labels()
        for label, samples in rare_labels.items():
            rest = f"in only {count(samples.number, 'sample')} of {total:,}: {samples.names(name_sample)}"
            remarks.append(Remark(f"{subject} has the label {label:g} {rest}", f"{subject} has a rare label {rest}"))

        for far, bound in self._far_values():
            if all(value in rare_labels for value, _ in far):
                continue  # They have their remark already.
            exactly = ", ".join(f"{value:.4g} in {name_sample(position)}" for value, position in far)
            vaguely = ", ".join(f"a far value in {name_sample(position)}" for _, position in far)
            text = f"{subject} reaches {exactly}; no other sample goes beyond {bound:.4g}"
            remarks.append(Remark(text, f"{subject} reaches {vaguely}"))

        without_content = (
            (self.constant, "holds one value throughout"),
            (self.blank, "is blank, with one value throughout each channel,"),
            (self.empty, "is empty"),
        )
        for samples, what in without_content:
            if 0 < 10 * samples.number <= total:
                text = f"{subject} {what} in {count(samples.number, 'sample')}: {samples.names(name_sample)}"
                remarks.append(Remark(text, text))
        return remarks

    def _rare_labels(self) -> dict[float, SampleCount]:
        """Return the labels that a few samples have, and far fewer than the median class."""
        if self.labels is None or len(self.labels) < 2:
            return {}
        class_sizes = sorted(samples.number for samples in self.labels.values())
        most = min(_MOST_NAMED, class_sizes[len(class_sizes) // 2] / _RARE_LABEL)
        rare = {label: samples for label, samples in sorted(self.labels.items()) if samples.number <= most}
        if len(rare) > _MOST_NAMED:
            return {}  # A long tail of rare values is the field's nature.
        return rare

    def _far_values(self) -> list[tuple[Ranking, float]]:
        """Return the values far above the rest, and those far below, each with the value at which the rest end."""
        found = []
        sides = ((self.highest, self.lowest_negated, 1), (self.lowest_negated, self.highest, -1))
        for ranking, opposite, sign in sides:
            number = _count_far(ranking, opposite)
            if number:
                far = [(sign * value, position) for value, position in ranking[:number]]
                bound, _ = ranking[number]
                found.append((far, sign * bound))
        return found


def _count_far(ranking: Ranking, opposite: Ranking) -> int:
    """Return how many of the greatest values lie far beyond the rest. `opposite` has the smallest, negated."""
    if len(ranking) <= _MOST_NAMED:
        return 0
    values = [value for value, _ in ranking]
    bottom_of_the_rest = -opposite[-1][0]
    for number in range(_MOST_NAMED, 0, -1):
        span_of_the_rest = values[number] - bottom_of_the_rest
        gap = values[number - 1] - values[number]
        if span_of_the_rest > 0 and gap > _FAR * span_of_the_rest:
            return number
    return 0


def _greatest(values: Numbers, positions: Numbers) -> Ranking:
    """Return the few greatest values with their positions, in no order yet."""
    if not len(values):
        return []
    chosen = np.argpartition(-values, min(_MOST_NAMED, len(values) - 1))[: _MOST_NAMED + 1]
    return list(zip(values[chosen].tolist(), positions[chosen].tolist()))


def _count_rounded(values: Numbers) -> collections.Counter[float]:
    """Count the values after cutting them to 8 significant bits. That bounds their number, and keeps 0 to 256 exact."""
    narrow = values.clip(-3e38, 3e38).astype(np.float32)
    rounded = (narrow.view(np.uint32) & 0xFFFF0000).view(np.float32)
    distinct, counts = np.unique(rounded, return_counts=True)
    return collections.Counter(dict(zip(distinct.tolist(), counts.tolist())))


def _count_labels(labels: Numbers, positions: Numbers) -> dict[float, SampleCount]:
    """Return the samples with each label. Only a label that may yet be rare has more than its first position."""
    distinct, first_rows, counts = np.unique(labels, return_index=True, return_counts=True)
    counted = {}
    for label, first_row, number in zip(distinct.tolist(), first_rows.tolist(), counts.tolist()):
        if 1 < number <= _MOST_NAMED:
            counted[label] = SampleCount(number, positions[labels == label].tolist())
        else:
            counted[label] = SampleCount(number, [int(positions[first_row])])
    return counted


@dataclass
class Outliers:
    """The values of every field, and the times of the loads."""

    fields: dict[FieldPath, FieldValues] = field(default_factory=lambda: collections.defaultdict(FieldValues))
    slowest: Ranking = field(default_factory=list)
    seconds: float = 0  # of all the loads that were timed
    timed: int = 0
    sample_rates: SampleRates = field(default_factory=SampleRates)  # of a folder's recordings

    def see_times(self, seconds: Sequence[float], positions: Sequence[int]) -> None:
        """Count how long the samples at these positions took to load."""
        self.seconds += sum(seconds)
        self.timed += len(seconds)
        if max(seconds, default=0) > _LEAST_SLOW_SECONDS:
            self.slowest = heapq.nlargest(_MOST_NAMED, [*self.slowest, *zip(seconds, positions)])

    def merge(self, other: Outliers) -> None:
        for path, values in other.fields.items():
            self.fields[path].merge(values)
        self.slowest = heapq.nlargest(_MOST_NAMED, self.slowest + other.slowest)
        self.seconds += other.seconds
        self.timed += other.timed
        self.sample_rates.merge(other.sample_rates)

    def remarks(self, name_sample: NameSample) -> list[Remark]:
        remarks = []
        for path, values in self.fields.items():
            if path != self.sample_rates.path:  # An odd rate has its finding, and is no rare label.
                remarks += values.remarks(field_name(path), name_sample)
        return remarks + self._remarks_on_slow_loads(name_sample)

    def _remarks_on_slow_loads(self, name_sample: NameSample) -> list[Remark]:
        if self.timed < _LEAST_SAMPLES:
            return []
        seconds_of_the_rest = max(self.seconds - sum(seconds for seconds, _ in self.slowest), 0)
        average = seconds_of_the_rest / (self.timed - len(self.slowest))
        threshold = max(_LEAST_SLOW_SECONDS, _SLOW * average)
        slow = [f"{name_sample(place)} ({seconds:.2f} s)" for seconds, place in self.slowest if seconds > threshold]
        if not slow:
            return []
        text = f"The slowest to load: {', '.join(slow)}; the others take {average * 1000:.3g} ms on average"
        return [Remark(text, text)]
