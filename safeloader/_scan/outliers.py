"""How values and load times are spread, and which samples stand apart. Those are remarks: any may be right."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._core.fields import FieldPath, field_name
from .._core.text import count
from .values import Numbers

Ranked = list[tuple[float, int]]  # values, each with its sample's position
Name = Callable[[int], str]

_NAMED = 5
_LEAST_SAMPLES = 20
_FAR = 10  # times the range of all the others
_MOST_LABELS = 2000
_SLOW, _LEAST_SECONDS = 5, 0.05


def _top(values: Numbers, positions: Numbers) -> Ranked:
    chosen: Any = np.argpartition(-values, min(_NAMED, len(values) - 1))[: _NAMED + 1] if len(values) else []
    return list(zip(values[chosen].tolist(), positions[chosen].tolist()))


def _rounded(values: Numbers) -> collections.Counter[float]:
    """Counts after cutting to 8 significant bits, which bounds their number and keeps integers up to 256."""
    narrow = values.clip(-3e38, 3e38).astype(np.float32)
    distinct, counts = np.unique((narrow.view(np.uint32) & 0xFFFF0000).view(np.float32), return_counts=True)
    return collections.Counter(dict(zip(distinct.tolist(), counts.tolist())))


@dataclass
class Few:
    """How many samples have something in common, and the first of them."""

    number: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, number: int, first: Sequence[int]) -> None:
        self.number, self.first = self.number + number, heapq.nsmallest(_NAMED, [*self.first, *first])

    def named(self, name: Name) -> str:
        more = f" and {self.number - len(self.first):,} more" if self.number > len(self.first) else ""
        return ", ".join(map(name, self.first)) + more


@dataclass
class FieldValues:
    """The lowest and the highest value that each sample has in one field, where both are finite."""

    lows: collections.Counter[float] = field(default_factory=collections.Counter)  # rounded
    highs: collections.Counter[float] = field(default_factory=collections.Counter)
    highest: Ranked = field(default_factory=list)
    lowest: Ranked = field(default_factory=list)  # negated
    constant: Few = field(default_factory=Few)
    empty: Few = field(default_factory=Few)
    labels: dict[float, Few] | None = field(default_factory=dict)  # None: they are no labels

    def see(self, lows: Numbers, highs: Numbers, sizes: Numbers, positions: Numbers) -> None:
        finite = np.isfinite(lows) & np.isfinite(highs)
        lows, highs, sizes, positions = (each[finite] for each in (lows, highs, sizes, positions))
        flat, labels = positions[(lows == highs) & (sizes > 1)], None
        if self.labels is not None and (sizes == 1).all() and (lows % 1 == 0).all():
            values, firsts, counts = (each.tolist() for each in np.unique(lows, True, False, True))
            labels = {value: Few(n, [int(positions[first])]) for value, first, n in zip(values, firsts, counts)}
            for value in (value for value, few in labels.items() if 1 < few.number <= _NAMED):
                labels[value].first = positions[lows == value].tolist()
        ranked = _top(highs, positions), _top(-lows, positions)
        constant = Few(len(flat), flat[:_NAMED].tolist())
        self.merge(FieldValues(_rounded(lows), _rounded(highs), *ranked, constant, labels=labels))

    def merge(self, other: FieldValues) -> None:
        self.lows.update(other.lows)
        self.highs.update(other.highs)
        self.highest = heapq.nlargest(_NAMED + 1, self.highest + other.highest)
        self.lowest = heapq.nlargest(_NAMED + 1, self.lowest + other.lowest)
        self.constant.add(other.constant.number, other.constant.first)
        self.empty.add(other.empty.number, other.empty.first)
        if self.labels is None or other.labels is None or len(self.labels) > _MOST_LABELS:
            self.labels = None
            return
        for value, few in other.labels.items():
            self.labels.setdefault(value, Few()).add(few.number, few.first)

    def remarks(self, subject: str, name: Name) -> list[str]:
        total, rare = self.lows.total() + self.empty.number, self._rare_labels()
        if total < _LEAST_SAMPLES:
            return []
        found = [
            f"{subject} has the label {value:g} in only {count(few.number, 'sample')} of {total:,}: {few.named(name)}"
            for value, few in rare[:_NAMED]
        ]
        named = {value for value, _ in rare}
        for ranked, others, sign in ((self.highest, self.lowest, 1), (self.lowest, self.highest, -1)):
            if (far := _far(ranked, others)) and not named.issuperset(sign * value for value, _ in ranked[:far]):
                shown = ", ".join(f"{sign * value:.4g} in {name(position)}" for value, position in ranked[:far])
                found.append(f"{subject} reaches {shown}; no other sample goes beyond {sign * ranked[far][0]:.4g}")
        for few, what in ((self.constant, "holds one value throughout"), (self.empty, "is empty")):
            if 0 < 10 * few.number <= total:
                found.append(f"{subject} {what} in {count(few.number, 'sample')}: {few.named(name)}")
        return found

    def _rare_labels(self) -> list[tuple[float, Few]]:
        """Those with under a twentieth of the usual class's samples."""
        counts = np.array([few.number for few in (self.labels or {}).values()])
        if self.labels is None or len(counts) < 2:
            return []
        usual = np.sort(counts)[len(counts) // 2]
        rare = [(value, few) for value, few in sorted(self.labels.items()) if few.number <= min(_NAMED, usual / 20)]
        return rare if len(rare) <= _NAMED else []  # a long tail of rare values is the field's nature


def _far(ranked: Ranked, others: Ranked) -> int:
    """How many of the greatest values lie far beyond the rest."""
    if len(ranked) <= _NAMED:
        return 0
    spans = {number: ranked[number][0] + others[-1][0] for number in range(_NAMED, 0, -1)}
    return next((n for n, span in spans.items() if span > 0 and ranked[n - 1][0] - ranked[n][0] > _FAR * span), 0)


@dataclass
class Outliers:
    fields: dict[FieldPath, FieldValues] = field(default_factory=lambda: collections.defaultdict(FieldValues))
    slowest: Ranked = field(default_factory=list)
    seconds: float = 0
    timed: int = 0

    def see_times(self, seconds: Sequence[float], positions: Sequence[int]) -> None:
        slow = list(zip(seconds, positions)) if max(seconds, default=0) > _LEAST_SECONDS else []
        self.merge(Outliers({}, slow, sum(seconds), len(seconds)))

    def merge(self, other: Outliers) -> None:
        for path, values in other.fields.items():
            self.fields[path].merge(values)
        self.slowest = heapq.nlargest(_NAMED, self.slowest + other.slowest)
        self.seconds, self.timed = self.seconds + other.seconds, self.timed + other.timed

    def remarks(self, name: Name) -> list[str]:
        found = [line for path, values in self.fields.items() for line in values.remarks(field_name(path), name)]
        if self.timed >= _LEAST_SAMPLES:
            others = self.timed - len(self.slowest)
            usual = max(self.seconds - sum(seconds for seconds, _ in self.slowest), 0) / others
            if slow := [pair for pair in self.slowest if pair[0] > max(_LEAST_SECONDS, _SLOW * usual)]:
                shown = ", ".join(f"{name(position)} ({seconds:.2f} s)" for seconds, position in slow)
                found.append(f"The slowest to load: {shown}; the others take {usual * 1000:.3g} ms on average")
        return found
