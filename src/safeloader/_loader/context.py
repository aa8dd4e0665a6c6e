"""What one fetcher remembers from batch to batch, for the checks that compare."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._checks import aliasing, drift
from .._checks.mismatch import Opinion, Referee
from .._datasets import innermost, plain_key
from .._diagnose import apart, patterns
from .._fields import Layout, Path, Trait, value_at
from .._findings import Fault
from .parcel import MISSING, Draft


class Context:
    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset, self._workers = dataset, workers
        self.referee = Referee()
        self.first_keys: list[Any] = []
        self.last_keys: list[Any] = []
        self._survey: list[tuple[Any, Layout]] | None = None
        self._array: Path | None = None
        self._previous: tuple[Any, Any] | None = None
        self._settled: set[int] = set()
        self._steady: Layout | None = None
        self._steady_for = 0
        self._drifting = True

    def delivered(self, keys: list[Any] | None) -> None:
        if keys:
            self.last_keys = keys
            self.first_keys = self.first_keys or keys

    def known_keys(self, draft: Draft) -> list[Any]:
        """Keys that are likely to load, from places far apart where there are any."""
        faulty = {fault.entry for fault in draft.faults}
        here = [key for entry, key in enumerate(draft.keys or ()) if entry not in faulty]
        return [plain_key(key) for key in (*self.first_keys[:1], *self.last_keys[:1], *here[:8], *self.last_keys[1:8])]

    def ask_others(self, draft: Draft, path: Path, traits: Mapping[int, Trait]) -> Opinion | None:
        if draft.keys is None:
            return None
        if self._survey is None:
            like, known = plain_key(draft.keys[0]), self.known_keys(draft)
            self._survey = (
                apart.apart(lambda: patterns.survey(self._dataset, like, known), self._dataset, or_here=True) or []
            )
        batch = [(plain_key(draft.keys[entry]), trait) for entry, trait in traits.items()]
        return patterns.opinion(self._dataset, self._survey, path, batch)

    def same_object(self, draft: Draft, batch_size: int) -> Fault | None:
        samples, keys = draft.samples, draft.keys
        if len(samples) == 1 and keys is not None:
            # The previous sample is kept alive, so that a new one cannot be at its address by chance.
            previous, self._previous = self._previous, (keys[0], samples[0])
            if previous is not None:
                keys, samples = [previous[0], keys[0]], [previous[1], samples[0]]
        if keys is None and draft.start is None:
            return None  # without keys, these may be draws of one index
        if len(samples) < 2 or not self._may_be_alike(samples[0], samples[-1]) or not aliasing.all_alike(samples):
            return None
        places = [innermost(self._dataset, key) for key in keys or ()]
        inner = places[0][0] if places else self._dataset
        if id(inner) in self._settled or (places and all(key == places[0][1] for _, key in places)):
            return None
        fault = aliasing.same_object(samples[0], batch_size, stream=draft.start is not None)
        if fault.finding.level == "warning":
            self._settled.add(id(inner))
        if places and apart.apart(lambda: patterns.ignores_index(inner), inner, or_here=False) is False:
            self._settled.add(id(inner))
            return None
        if places:
            fault.amend(problem=f"{type(inner).__name__}.{fault.finding.problem}")
        return fault

    def _may_be_alike(self, one: Any, other: Any) -> bool:
        """The quick test: one array of two samples."""
        if one is MISSING or other is MISSING:
            return False
        if self._array is not None:
            with contextlib.suppress(Exception):
                first, second = value_at(one, self._array), value_at(other, self._array)
                if type(first) is np.ndarray and first.size and not np.may_share_memory(first, second):
                    return False
                if (start := aliasing.address(first)) is not None:
                    return start == aliasing.address(second)
        self._array = next(iter(aliasing.memory_of(one)), None)
        return self._array is not None

    def drift(self, size: int, layout: Layout, declared: Collection[Path]) -> tuple[drift.Shapes | None, Fault | None]:
        """The shapes to tell the main process, if they are news, and the fault that it may confirm."""
        self._drifting &= size == 1
        if not self._drifting:
            return None, None
        self._steady_for += 1
        if self._steady is None:
            self._steady = layout
            return drift.shapes_of(layout, declared), None
        fault = None if layout is self._steady else drift.drifted(self._steady, layout, declared)
        if fault is None:
            return None, None
        self._drifting = False
        # Data that varies from the start is not worth a diagnosis, as the main process would not confirm it.
        return drift.shapes_of(layout, declared), fault if self._steady_for > drift.STEADY // self._workers else None
