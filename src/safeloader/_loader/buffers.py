"""Reusing the memory of large batches: faulting in fresh pages costs more than the copy into them.

A buffer is reused only after the storage that was made on it has been freed, so every tensor, view, NumPy array and
DLPack export of it is gone. Its first byte holds its state, which the main process and a worker can both see.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from . import compat

LARGE = 256 * 1024
CPU = torch.device("cpu")
_HEADER = 64  # keeps the data aligned as torch's allocator would
FREE, LEASED, RETIRED = 0, 1, 2

_leases: dict[int, Buffer] = {}


class Buffer:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.size = storage.nbytes() - _HEADER
        self.address = storage.data_ptr() + _HEADER
        memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
        memory.owner = storage  # whatever is made on this memory keeps it mapped
        self.bytes = memoryview(memory).cast("B")
        self.announced = False

    @classmethod
    def new(cls, size: int, shared: bool) -> Buffer:
        buffer = cls(compat.shared_bytes(size + _HEADER) if shared else torch.UntypedStorage(size + _HEADER))
        buffer.state = FREE
        return buffer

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
        _leases[id(self)] = self
        self.state = LEASED
        weakref.finalize(storage, _release, self, os.getpid()).atexit = False


def _release(buffer: Buffer, pid: int) -> None:
    if pid == os.getpid():
        _leases.pop(id(buffer), None)
        if buffer.state == LEASED:
            buffer.state = FREE


def _retire_leases() -> None:
    """A forked child sees shared memory live, and may keep a batch after the parent has let go of it."""
    for buffer in list(_leases.values()):
        if buffer.storage.is_shared():
            buffer.state = RETIRED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_leases)


class Pool:
    """Up to `depth` buffers for each large field of a batch."""

    def __init__(self, depth: int, shared: bool) -> None:
        self._depth, self.shared = depth, shared
        self._shelves: dict[Hashable, dict[int, Buffer]] = {}
        self._field = 0
        self.taken: dict[int, tuple[tuple[Hashable, int], Buffer]] = {}  # by address, for this batch

    def begin(self) -> None:
        self._field = 0
        self.taken.clear()

    def take(self, size: int, shelf: Hashable = None, evict: bool = True) -> Buffer | None:
        """A free buffer. When all are leased, the one leased longest is left to its holder, if `evict` allows."""
        if shelf is None:
            shelf = self._field = self._field + 1
        buffers = self._shelves.setdefault(shelf, {})
        idle = [place for place, buffer in buffers.items() if buffer.state != LEASED]
        fitting = [place for place in idle if buffers[place].state == FREE and buffers[place].size >= size]
        if fitting:
            place = fitting[-1]  # the latest is likeliest to be in the cache
            buffer = buffers.pop(place)
        else:
            if not idle and len(buffers) == self._depth and not evict:
                return None
            place = idle[0] if idle else len(buffers) if len(buffers) < self._depth else next(iter(buffers))
            buffer = Buffer.new(size, self.shared)
            buffers.pop(place, None)
        buffers[place] = buffer
        self.taken[buffer.address] = (shelf, place), buffer
        return buffer

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
        """Like `torch.empty`, for `size` bytes."""
        buffer = self.take(size, evict=self.must_share(size) or not self.shared) if size >= LARGE else None
        if buffer is None:
            return torch.empty(*shape, dtype=dtype, device=CPU)
        tensor = buffer.tensor(size, dtype).resize_(shape)
        if not self.shared:  # a shared buffer is leased where it arrives
            buffer.lease_to(tensor.untyped_storage())
        return tensor

    @staticmethod
    def must_share(size: int) -> bool:
        """A kept shared buffer holds a file descriptor, so all but the largest batches are rather copied."""
        return size > 16 * LARGE
