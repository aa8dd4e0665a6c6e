"""What one of our iterators hands to its fetchers."""

from __future__ import annotations

import dataclasses
import signal
from typing import Any

from .._checks.handles import Handle
from .buffers import Pool
from .slots import IDLE, Board, Slot

# Tells a persistent worker that its epoch is over. A process that has no handler for this signal ignores it.
EPOCH_OVER = getattr(signal, "SIGURG", None)


@dataclasses.dataclass
class Link:
    token: str
    skips_empty: bool
    board: Board | None = None
    prefetch: int = 0
    persistent: bool = False
    in_order: bool = True
    handles: list[Handle] = dataclasses.field(default_factory=list)
    pool: Pool | None = None
    _slot: Slot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "handles": []}  # only a fork inherits open files

    def worker_end(self, worker: int, workers: int) -> tuple[Slot, Pool]:
        """The worker's slot, and its buffers for one epoch."""
        if self._slot is None:
            assert self.board is not None
            self._slot = self.board.take_up(worker)
            if self.persistent and EPOCH_OVER is not None and signal.getsignal(EPOCH_OVER) == signal.SIG_DFL:
                signal.signal(EPOCH_OVER, self._drop_buffers)
        # All workers together get two buffers more than they have batches in flight.
        self.pool = Pool(self.prefetch + (2 if workers == 1 else worker < 2), shared=True)
        return self._slot, self.pool

    def _drop_buffers(self, *details: object) -> None:
        if self.pool is not None and self._slot is not None and self._slot.activity().stage == IDLE:
            self.pool.clear()
