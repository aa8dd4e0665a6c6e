"""What one loader remembers of its dataset from epoch to epoch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch.utils.data import DataLoader

from .._checks.drift import Steadiness
from .._checks.nan_history import NanReports
from .._core.findings import Finding
from .._core.history import NOTHING, LoaderHistory
from .._core.journal import Journal
from .first_samples import FirstSamples
from .resume.streams import StreamProgress
from .settings import KeptForms
from .stats import Timing
from .trainers import EpochStart


class LoaderState:
    """All that outlasts an epoch of one loader. The loaders that a trainer rebuilds from that one share it."""

    def __init__(self, journal: Journal | None = None, dataset: Any = None) -> None:
        if journal is None:
            journal = Journal()
        self.journal = journal
        self.history = LoaderHistory()
        self.steadiness = Steadiness()
        self.nans = NanReports()
        self.first_samples = FirstSamples()
        self.kept = KeptForms()  # for epochs with no workers
        self.timing = Timing()
        # A trainer's copy of the loader is known by these. They are ids, so that the state keeps neither object alive.
        self.dataset_id = id(dataset)
        self.sampler_ids: set[int] = set()
        self.crashed_samples: dict[Hashable, Finding] = {}  # by key: those that have crashed or hung a worker
        self.own_attributes: dict[str, Any] = {}  # what the program has set under the name of an option
        self.has_delivered = False  # True once a loader that restarts its workers has yielded a batch
        self.has_finished_an_epoch = False  # True once an epoch with batches has run to its end
        self.counted = False  # True once `safeloader run` has counted this loader
        self.stream: StreamProgress | None = None  # of the epoch that is being started, for its iterator to take
        self.resuming_loader: Callable[[], Any] = NOTHING  # the one that has loaded a state, until its epoch begins
        self.is_in_epoch = False  # True from the start of a checked epoch until one has run to its end
        self.epochs_begun = 0
        self.latest_epoch = 0
        self.coming_epoch = 0
        self._last_set_epoch = 0

    def next_epoch(self, start: EpochStart) -> int:
        """Return the number of the epoch that begins. Epochs are counted, until `set_epoch` or a resume says otherwise.

        A sampler's epoch counts only when it changes, since one whose `set_epoch` is never called stays at 0.
        """
        if start.epoch is not None:
            if start.resumed:
                self.coming_epoch = start.epoch
            elif start.epoch != self._last_set_epoch:
                self.coming_epoch = self._last_set_epoch = start.epoch
        number = self.coming_epoch
        self.coming_epoch += 1
        self.epochs_begun += 1
        self.latest_epoch = number
        return number

    def go_on_from(self, number: int, set_epoch: int | None = None) -> None:
        """Give the next epoch this number, unless a sampler's epoch changes from `set_epoch` before it begins."""
        self.coming_epoch = number
        if set_epoch is not None:
            self._last_set_epoch = set_epoch

    def is_loaders_own(self, loader: DataLoader[Any]) -> bool:
        """Return True if the loader itself holds this state, and False for a stock one that only has our collate."""
        return getattr(loader, "_safe_state", None) is self
