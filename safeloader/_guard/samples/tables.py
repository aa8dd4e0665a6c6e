"""The scores of one dataset's samples, or of one stream's. Each holds a few numbers for a sample."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..._core.datasets import hashable_key, plain_key
from ..._core.history import Samples
from .scored import Floats

MOST_OF_A_STREAM = 4096
_MOST_WITH_FILES = 4096
_FREE_SLOTS = 2**20  # an index below this is its own slot, however short the dataset is
_RECORD = np.dtype([("total", np.float32), ("weight", np.float32), ("seen", np.int32)])

Slots = npt.NDArray[np.int64]


class Scores(NamedTuple):
    """The scores of the proven rows of one step."""

    samples: Samples
    entries: list[int]
    values: Floats
    weight: float  # how much they count, which is 0 for a row that has nothing to be compared with
    is_new: list[bool]  # False where an earlier pass of the same step has seen the sample


class Ranked(NamedTuple):
    """One of the hardest samples."""

    score: float
    seen: int
    key: Any = None
    files: tuple[str, ...] = ()
    position: int | None = None
    worker: int | None = None
    epoch: int | None = None


class KeyTable:
    """The mean score of each key. Indices are slots of one array, and any other key is given a slot by a dict."""

    def __init__(self, size: int | None) -> None:
        """`size` is the length of the dataset, if it has one."""
        self._most_slots = max(_FREE_SLOTS, size or 0)
        self._records = np.zeros(0, _RECORD)
        self._slots: dict[Hashable, int] | None = None  # None while all keys are indices
        self._keys: list[Any] = []  # of those slots
        self._files: dict[int, tuple[str, ...]] = {}  # that the hardest samples have opened, by slot

    def add(self, scores: Scores) -> None:
        assert scores.samples.keys is not None
        slots = self._slots_of([scores.samples.keys[entry] for entry in scores.entries])
        self._make_room(int(slots.max()) + 1)
        np.add.at(self._records["total"], slots, (scores.values * scores.weight).astype(np.float32))
        np.add.at(self._records["weight"], slots, np.float32(scores.weight))
        np.add.at(self._records["seen"], slots, np.array(scores.is_new, np.int32))

        files = scores.samples.notes.files
        if files:
            self._files.update(zip(slots.tolist(), (files[entry] for entry in scores.entries)))
            if len(self._files) > 2 * _MOST_WITH_FILES:
                kept = self._hardest_among(np.array(list(self._files)), _MOST_WITH_FILES)
                self._files = {slot: self._files[slot] for slot in kept.tolist()}

    def _slots_of(self, keys: list[Any]) -> Slots:
        if set(map(type, keys)) != {int}:
            keys = list(map(plain_key, keys))
        if self._slots is None:
            if self._are_indices(keys):
                return np.array(keys, np.int64)
            self._slots = self._give_up_indices()
        slots = []
        for key in keys:
            slot = self._slots.setdefault(hashable_key(key), len(self._keys))
            if slot == len(self._keys):
                self._keys.append(key)
            slots.append(slot)
        return np.array(slots, np.int64)

    def _are_indices(self, keys: Sequence[Any]) -> bool:
        """Return True for integers that count the samples. Those that are ids may be far too large for an array."""
        if set(map(type, keys)) != {int}:
            return False
        return bool(min(keys) >= 0 and max(keys) < self._most_slots)

    def _give_up_indices(self) -> dict[Hashable, int]:
        """Move the records of the indices so far to the first slots, and return the slot of each index."""
        self._keys = np.flatnonzero(self._records["seen"]).tolist()
        self._records = self._records[self._keys]
        slots: dict[Hashable, int] = {key: slot for slot, key in enumerate(self._keys)}
        self._files = {slots[key]: files for key, files in self._files.items()}
        return slots

    def _make_room(self, length: int) -> None:
        if length > len(self._records):
            records = np.zeros(length + length // 4, _RECORD)
            records[: len(self._records)] = self._records
            self._records = records

    def _hardest_among(self, slots: Slots, n: int) -> Slots:
        slots = slots[self._records["weight"][slots] > 0]
        records = self._records[slots]
        return slots[np.argsort(-records["total"] / records["weight"], kind="stable")[:n]]

    def hardest(self, n: int) -> list[Ranked]:
        ranked = []
        for slot in self._hardest_among(np.flatnonzero(self._records["seen"]), n).tolist():
            total, weight, seen = self._records[slot]
            key = slot if self._slots is None else self._keys[slot]
            ranked.append(Ranked(float(total / weight), int(seen), key, self._files.get(slot, ())))
        return ranked


class _Pass:
    """The hardest samples of one pass over a stream, each by its worker and position."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.rows = 0
        self.scores: dict[tuple[int | None, int], float] = {}

    def hardest(self, n: int) -> list[tuple[tuple[int | None, int], float]]:
        return heapq.nlargest(n, self.scores.items(), key=lambda item: item[1])


class StreamTable:
    """The hardest samples of a stream. A position may hold another sample in each pass, so passes are kept apart."""

    def __init__(self) -> None:
        self._present = _Pass(-1)
        self._longest = self._present  # of those that are over, and the latest among equals
        self._facts: object = None  # of the present pass

    def add(self, scores: Scores) -> None:
        samples = scores.samples
        assert samples.notes.start is not None
        if samples.of_epoch is not self._facts:
            self._longest = self._best_pass()
            self._present = _Pass(samples.epoch)
            self._facts = samples.of_epoch
        present = self._present
        present.rows += sum(scores.is_new)
        if scores.weight:
            for entry, score in zip(scores.entries, scores.values.tolist()):
                present.scores.setdefault((samples.worker, samples.notes.start + entry), score)
        if len(present.scores) > 2 * MOST_OF_A_STREAM:
            present.scores = dict(present.hardest(MOST_OF_A_STREAM))

    def _best_pass(self) -> _Pass:
        """Return the latest pass, unless it is still far from whole. The model has learnt most by then."""
        if self._present.rows >= 0.9 * self._longest.rows:
            return self._present
        return self._longest

    def hardest(self, n: int) -> list[Ranked]:
        best = self._best_pass()
        hardest = best.hardest(min(n, MOST_OF_A_STREAM))
        return [Ranked(score, 1, None, (), position, worker, best.epoch) for (worker, position), score in hardest]
