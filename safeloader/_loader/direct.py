"""The checks for a collate function that is called directly, and not by our fetcher."""

from __future__ import annotations

import os
import threading
from typing import Any

from torch.utils.data import get_worker_info

from .._core.options import Options
from .._workers.batch import LoadedBatch
from .._workers.status import WorkerStatus
from .assemble import assemble
from .context import FetchContext
from .recorder import EpochRecorder
from .replacements import Replacements
from .settings import FetchSettings, or_torchs
from .state import LoaderState
from .trainers import EpochStart


class DirectCollate:
    """Checks and collates samples that come without a dataset or keys. They are named by their place in the batch."""

    def __init__(self, collate: Any, options: Options, state: LoaderState, batched: bool) -> None:
        self.pid = os.getpid()
        self.settings = FetchSettings(or_torchs(collate, batched), options, batched)
        self._context = FetchContext(
            self.settings, None, WorkerStatus.unwatched(), Replacements(None, None, None, batched)
        )
        self._context.worker = getattr(get_worker_info(), "id", None)
        self._state = state
        self._recorder: EpochRecorder | None = None
        self._lock = threading.RLock()

    def run(self, samples: Any) -> Any:
        """Return the collated batch, after its findings have been raised or warned of."""
        with self._lock:
            if self._recorder is None:
                self._recorder = EpochRecorder(self._state, self.settings.options, None, EpochStart())
            batch = LoadedBatch(list(samples) if self.settings.batched else [samples])
            result = assemble(self._context, batch)
            self._recorder.add_to_journal(result)
            self._recorder.add_to_history(result, self.settings.batched, shuffled=False)
            return result.batch
