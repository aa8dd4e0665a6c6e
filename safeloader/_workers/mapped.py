"""The main process's hold on its workers' buffers, and how long they are kept.

Persistent workers keep their buffers for the next epoch, but only until another loader's workers are in use. So a
program holds the idle buffers of one loader at most, and none beside those of a loader whose workers are running.
"""

from __future__ import annotations

import collections
import os
import weakref

from .buffers import Buffer, BufferId

_MOST_KEPT = 512 << 20  # bytes of buffers that may wait for a loader's next epoch

# By id, the buffers that wait for a next epoch. Whichever thread pops them from here decides what becomes of them.
_idle: weakref.WeakValueDictionary[int, _Buffers] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # A child must not free what its parent may use again.


class _Buffers:
    """The buffers that a loader's workers have announced since they last began with none."""

    def __init__(self) -> None:
        self.by_worker: dict[int, dict[BufferId, Buffer]] = collections.defaultdict(dict)

    def size(self) -> int:
        return sum(buffer.size for buffers in self.by_worker.values() for buffer in buffers.values())

    def claim(self) -> bool:
        """Take these buffers out of the idle ones. Return False if they were not among them."""
        return _idle.pop(id(self), None) is not None

    def free(self) -> None:
        """Forget the buffers and free their memory, although idle workers and forked children still map them."""
        while self.by_worker:
            _, buffers = self.by_worker.popitem()
            for buffer in buffers.values():
                buffer.release_when_unused()


class MappedBuffers:
    """The buffers of one iterator's workers, through all of its epochs."""

    def __init__(self) -> None:
        self._buffers = _Buffers()
        self._is_in_epoch = True
        _free_idle_buffers()

    def of_worker(self, worker: int) -> dict[BufferId, Buffer]:
        """Return the buffers of a worker whose message has arrived."""
        if _idle and self._is_in_epoch:  # Another loader has run in the middle of this epoch, as a validation does.
            _free_idle_buffers()
        return self._buffers.by_worker[worker]

    def begin_epoch(self) -> bool:
        """Get ready for an epoch. Return True if the workers may go on with the buffers that they have."""
        are_kept = self._is_in_epoch or self._buffers.claim()
        if not are_kept:
            self._buffers = _Buffers()
        self._is_in_epoch = True
        _free_idle_buffers()
        return are_kept

    def end_epoch(self) -> None:
        """Keep the buffers of persistent workers whose last batch has arrived, unless they are too large."""
        if not self._is_in_epoch:
            return
        self._is_in_epoch = False
        _free_idle_buffers()
        if self._buffers.size() > _MOST_KEPT:
            self._buffers.free()
        else:
            _idle[id(self._buffers)] = self._buffers

    def close(self) -> None:
        """Free the buffers of workers that have ended. One that a batch is on stays until that batch is gone."""
        if self._is_in_epoch or self._buffers.claim():
            self._buffers.free()


def _free_idle_buffers() -> None:
    """Free the buffers that wait for a loader's next epoch. Its workers will make new ones."""
    for reference in _idle.valuerefs():
        buffers = reference()
        if buffers is not None and buffers.claim():
            buffers.free()
