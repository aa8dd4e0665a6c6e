"""What one fetcher remembers from batch to batch, for the checks that compare."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._checks import aliasing, drift
from .._checks.mismatch import Opinion, Referee
from .._datasets import plain_key
from .._diagnose import apart, patterns
from .._fields import Layout, Path, Trait
from .._findings import Fault
from .parcel import MISSING, Draft

Survey = list[tuple[Any, Layout]]


class Context:
    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset, self._workers = dataset, workers
        self.referee = Referee()
        self.first_keys: list[Any] = []
        self.last_keys: list[Any] = []
        self._survey: Survey = []
        self._aliasing = aliasing.SameObject(dataset)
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

    def ask_others(
        self, draft: Draft, path: Path, traits: Mapping[int, Trait], survey: Callable[[], Survey]
    ) -> Opinion | None:
        if draft.keys is None:
            return None
        self._survey = self._survey or survey()
        batch = [(plain_key(draft.keys[entry]), trait) for entry, trait in traits.items()]
        return patterns.opinion(self._dataset, self._survey, path, batch)

    def survey_apart(self, draft: Draft) -> Survey:
        like, known = plain_key((draft.keys or [None])[0]), self.known_keys(draft)
        return apart.apart(lambda: patterns.survey(self._dataset, like, known)) or []

    def same_object(self, draft: Draft, batch_size: int) -> Fault | None:
        if self._aliasing.done or (draft.keys is None and draft.start is None):
            return None  # without keys, these may be draws of one index
        entries = [entry for entry, sample in enumerate(draft.samples) if sample is not MISSING]
        keys = None if draft.keys is None else [draft.keys[entry] for entry in entries]
        return self._aliasing.look([draft.samples[entry] for entry in entries], keys, batch_size) if entries else None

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
