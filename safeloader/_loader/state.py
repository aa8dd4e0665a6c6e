"""What one loader remembers of its dataset from epoch to epoch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from .._checks.drift import Steadiness
from .._checks.nan_history import NanReports
from .._core.findings import Finding
from .._core.history import LoaderHistory
from .._core.journal import Journal
from .trainers import Start


class LoaderState:
    """It is shared with the loaders that a trainer rebuilds from this one."""

    def __init__(self, journal: Journal | None = None, dataset: Any = None) -> None:
        self.journal = journal or Journal()
        self.history = LoaderHistory()
        self.steadiness = Steadiness()
        self.nans = NanReports()
        self.dataset_id = id(dataset)
        self.sampler_ids: set[int] = set()
        self.convicted: dict[Hashable, Finding] = {}  # the samples that have brought a worker down
        self.own_attributes: dict[str, Any] = {}  # what the program has set under the name of an option
        self.has_delivered = False
        self.counted = False  # by `safeloader run`
        self._next_epoch = self._declared = 0

    def next_epoch(self, start: Start) -> int:
        """Epochs are counted, until a `set_epoch` or a resume says otherwise."""
        if start.epoch is not None and (start.resumed or start.epoch != self._declared):
            self._next_epoch = start.epoch
            self._declared = self._declared if start.resumed else start.epoch
        self._next_epoch += 1
        return self._next_epoch - 1

    def is_loaders_own(self, loader: DataLoader[Any]) -> bool:
        """False for a stock loader that merely has our collate."""
        return getattr(loader, "_safe_state", None) is self
