"""What one of our iterators hands to its workers."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._checks.handles import Handle
from .buffers import Pool
from .slots import Board, Slot


@dataclasses.dataclass
class Link:
    token: str
    skips_empty: bool
    board: Board | None = None
    prefetch: int = 0
    handles: list[Handle] = dataclasses.field(default_factory=list)
    _end: tuple[Slot, Pool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "handles": []}  # only a fork inherits open files

    def worker_end(self, worker: int, workers: int) -> tuple[Slot, Pool]:
        """Made once in each worker, and kept from epoch to epoch."""
        if self._end is None:
            assert self.board is not None
            # All workers together get two buffers more than they have batches in flight.
            spare = 2 if workers == 1 else worker < 2
            self._end = self.board.take_up(worker), Pool(self.prefetch + spare, shared=True)
        return self._end
