"""Reusing the memory of the large batches that workers make: fresh pages cost more than the copy into them.

A buffer is reused only after the storage that was made on it has been freed, so every tensor, view, NumPy array and
DLPack export of it is gone. Its first byte holds its state, which the main process and a worker can both see.
"""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from . import shared

LARGE = 256 * 1024
CPU = torch.device("cpu")
_HEADER = 64  # keeps the data aligned as torch's allocator would
_MOST_ROOM = 4 << 20  # for a longer padded batch; until it is written it takes addresses, and no memory
FREE, LEASED, RETIRED = 0, 1, 2

Place = tuple[Hashable, int]

# The state that each leased buffer returns to. A forked child may keep a batch after its parent has let go of it, so a
# fork empties this table, and those buffers are retired.
_after_lease: dict[int, int] = {}
# Each of these references frees a buffer's pages when its last batch is gone. A fork cancels them for the same reason.
_pending_releases: list[weakref.ref[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_after_lease.clear)
    os.register_at_fork(before=_pending_releases.clear)


class Buffer:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.size = storage.nbytes() - _HEADER
        self.address = storage.data_ptr() + _HEADER
        self.bytes = shared.bytes_of(storage)

    @property
    def state(self) -> int:
        return self.bytes[0]

    @state.setter
    def state(self, state: int) -> None:
        self.bytes[0] = state

    def data(self, size: int) -> memoryview:
        return self.bytes[_HEADER : _HEADER + size]

    def tensor(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat tensor whose storage is exactly the first `size` bytes."""
        return torch.frombuffer(self.data(size), dtype=dtype)

    def lease_to(self, storage: torch.UntypedStorage) -> None:
        # Watch the storage, not the memory under it: sending a tensor to another process moves the storage elsewhere
        # while NumPy arrays made from it still point here.
        self.state, _after_lease[self.address] = LEASED, FREE
        # This is `self.state = _after_lease.pop(self.address, RETIRED)`, put together from builtins. In a callback
        # that runs Python code, a Ctrl-C would be raised and then ignored.
        release = map(self.bytes.__setitem__, [0], map(_after_lease.pop, [self.address], [RETIRED]))
        vars(storage)["_lease"] = weakref.ref(storage, functools.partial(next, release))

    def release_when_unused(self) -> None:
        """Free the pages once no batch is on them, although an idle worker still has them mapped."""
        if self.state != FREE and self.address not in _after_lease:
            return  # A forked child may hold its batch.
        release = shared.page_releaser(self.address - _HEADER, self.size + _HEADER)
        _pending_releases[:] = [reference for reference in _pending_releases if reference() is not None]
        _pending_releases.append(weakref.ref(self.bytes.obj, release))


class Pool:
    """A worker's shared buffers: up to `depth` for each large field of a batch."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._shelves: dict[Hashable, dict[int, Buffer]] = {}
        self._field, self._are_kept = 0, False
        self.taken: dict[int, tuple[Place, Buffer]] = {}  # by address, for this batch
        self.unannounced: list[tuple[Place, Any]] = []  # the handles of new shared buffers

    def begin(self) -> None:
        self._field = 0
        self.taken.clear()

    def take(self, size: int, shelf: Hashable = None) -> Buffer | None:
        """A free buffer, or None if none can be made. When all are leased, the oldest is left to its holder."""
        most = 2 * size if self._are_kept else math.inf  # a batch that is kept holds on to all of its buffer
        if shelf is None:
            shelf = self._field = self._field + 1
        buffers = self._shelves.setdefault(shelf, {})
        idle = [place for place, buffer in buffers.items() if buffer.state != LEASED]
        fitting = [place for place in idle if buffers[place].state == FREE and size <= buffers[place].size <= most]
        if fitting:
            place = fitting[-1]  # the latest is likeliest to be in the cache
            buffer = buffers.pop(place)
        else:
            self._are_kept |= not idle and len(buffers) == self._depth
            place = idle[0] if idle else len(buffers) if len(buffers) < self._depth else next(iter(buffers))
            if (storage := self._allocate(size + _HEADER, (shelf, place))) is None:
                return None
            buffer = Buffer(storage)
            buffer.state = FREE
            buffers.pop(place, None)
        buffers[place] = buffer
        self.taken[buffer.address] = (shelf, place), buffer
        return buffer

    def _allocate(self, size: int, place: Place) -> torch.UntypedStorage | None:
        if not shared.is_available() or (isinstance(place[0], int) and place[0] > shared.most_new_buffers()):
            return None
        try:
            descriptor = shared.create(size + min(size // 4, _MOST_ROOM))
            try:
                storage = shared.populated(descriptor, size)
                self.unannounced.append((place, shared.handle_of(descriptor)))
            finally:
                os.close(descriptor)
        except (OSError, RuntimeError):  # descriptors or memory have run short
            return None
        return storage

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
        """Return a tensor as `torch.empty` does. Its buffer, of `size` bytes, is leased where the batch arrives."""
        buffer = self.take(size) if size >= LARGE else None
        if buffer is None:
            return torch.empty(*shape, dtype=dtype, device=CPU)
        return buffer.tensor(size, dtype).resize_(shape)
