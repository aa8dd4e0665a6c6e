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

LARGE = 256 * 1024  # bytes; a smaller tensor is not worth a buffer
CPU = torch.device("cpu")
_HEADER = 64  # keeps the data aligned as torch's allocator would
_MOST_ROOM = 4 << 20  # for a longer padded batch; until it is written it takes addresses, and no memory

# The states of a buffer.
FREE = 0  # Its worker may fill it.
LEASED = 1  # It holds a batch that is on its way to the main process, or in use there.
RETIRED = 2  # It is never filled again, since a forked child of the main process may still read it.

# A worker and the main process know a buffer by its purpose, and by its number among the buffers of that purpose. The
# purpose is the number of a large field in the batch, or a word.
BufferId = tuple[Hashable, int]

# The state that each leased buffer returns to. A forked child may keep a batch after its parent has let go of it, so a
# fork empties this table, and those buffers are retired.
_after_lease: dict[int, int] = {}
# Each of these references frees a buffer's pages when its last batch is gone. A fork cancels them for the same reason.
_pending_releases: list[weakref.ref[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_after_lease.clear)
    os.register_at_fork(before=_pending_releases.clear)


class Buffer:
    """One process's view of a block of shared memory. `size` and `address` are those of the data behind the header."""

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
        """Return a view of the first `size` bytes."""
        return self.bytes[_HEADER : _HEADER + size]

    def write(self, parts: list[bytes]) -> None:
        """Write the parts one after another, from the first byte on."""
        start = _HEADER
        for part in parts:
            end = start + len(part)
            self.bytes[start:end] = part
            start = end

    def tensor(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor whose storage is exactly the first `size` bytes."""
        return torch.frombuffer(self.data(size), dtype=dtype)

    def lease_to(self, storage: torch.UntypedStorage) -> None:
        """Keep the worker from filling this buffer again until `storage`, which was made on it, has been freed.

        The storage is watched, and not the memory under it: sending a tensor to another process moves the storage
        elsewhere, while NumPy arrays made from it still point here.
        """
        self.state = LEASED
        _after_lease[self.address] = FREE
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


class BufferPool:
    """A worker's shared buffers: up to `depth` for each large field of a batch."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._buffers: dict[Hashable, dict[int, Buffer]] = {}  # by purpose and number, the last one used at the end
        self._field = 0
        self._loop_keeps_batches = False
        self.taken: dict[int, tuple[BufferId, Buffer]] = {}  # by address, for this batch
        self.unannounced: list[tuple[BufferId, Any]] = []  # the handles of buffers that the main process has not seen

    def begin(self) -> None:
        """Start on a new batch, whose large fields are told apart by their order."""
        self._field = 0
        self.taken.clear()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
        """Return a tensor as `torch.empty` does. Its buffer, of `size` bytes, is leased where the batch arrives."""
        if size >= LARGE:
            buffer = self.take(size)
            if buffer is not None:
                return buffer.tensor(size, dtype).resize_(shape)
        return torch.empty(*shape, dtype=dtype, device=CPU)

    def take(self, size: int, purpose: Hashable = None) -> Buffer | None:
        """Return a free buffer of at least `size` bytes, or None if none can be made.

        Unless another `purpose` is given, it is for the next large field of the batch.
        """
        if purpose is None:
            self._field += 1
            purpose = self._field
        buffers = self._buffers.setdefault(purpose, {})
        unleased = [number for number, buffer in buffers.items() if buffer.state != LEASED]
        number = self._number_to_reuse(buffers, unleased, size)
        if number is not None:
            buffer = buffers[number]
        else:
            number = self._number_for_a_new_buffer(buffers, unleased)
            storage = self._allocate(size + _HEADER, (purpose, number))
            if storage is None:
                return None
            buffer = Buffer(storage)
            buffer.state = FREE
        buffers.pop(number, None)  # so that it moves to the end
        buffers[number] = buffer
        self.taken[buffer.address] = ((purpose, number), buffer)
        return buffer

    def _number_to_reuse(self, buffers: dict[int, Buffer], unleased: list[int], size: int) -> int | None:
        """Return the number of the last used buffer that is free and fits. It is the likeliest to be in the cache."""
        largest = math.inf
        if self._loop_keeps_batches:
            largest = 2 * size  # A batch that is kept holds on to all of its buffer.
        for number in reversed(unleased):
            buffer = buffers[number]
            if buffer.state == FREE and size <= buffer.size <= largest:
                return number
        return None

    def _number_for_a_new_buffer(self, buffers: dict[int, Buffer], unleased: list[int]) -> int:
        """Return the number that a new buffer gets. Both processes forget the buffer that had it before."""
        if unleased:  # It is retired, or of the wrong size.
            return unleased[0]
        if len(buffers) < self._depth:
            return len(buffers)
        # All are leased, so the loop is keeping its batches. The oldest buffer is left to its holder.
        self._loop_keeps_batches = True
        return next(iter(buffers))

    def _allocate(self, size: int, buffer_id: BufferId) -> torch.UntypedStorage | None:
        """Return new shared memory, and queue its handle for the main process. None leaves the tensor to torch."""
        if not shared.is_available():
            return None
        purpose, _ = buffer_id
        if isinstance(purpose, int) and purpose > shared.most_new_buffers():
            return None
        room_to_grow = min(size // 4, _MOST_ROOM)
        try:
            descriptor = shared.create(size + room_to_grow)
            try:
                storage = shared.populated(descriptor, size)
                self.unannounced.append((buffer_id, shared.handle_of(descriptor)))
            finally:
                os.close(descriptor)
        except (OSError, RuntimeError):  # Descriptors or memory have run short.
            return None
        return storage
