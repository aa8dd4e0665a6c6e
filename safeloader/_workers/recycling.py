"""Reusing the memory of large batches in a loader that has no workers.

Faulting in fresh pages costs more than the copy into them. Each batch still gets a storage of its own from torch's
allocator, so it can be resized or freed as `DataLoader`'s can.
"""

from __future__ import annotations

import collections

import torch

from . import compat
from .buffers import CPU, LARGE

_DEPTH = 2  # The loop still holds one batch while the next is made.


class Recycler:
    """Keeps the last storages of each large field, and takes the memory of one that nobody else holds any more."""

    def __init__(self) -> None:
        self._storages: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self._field = 0
        self._is_supported = compat.can_move_storages()

    def begin(self) -> None:
        """Start on a new batch, whose large fields are told apart by their order."""
        self._field = 0

    def clear(self) -> None:
        """Let go of all memory, at the end of an epoch."""
        self._storages.clear()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
        """Return a tensor as `torch.empty` does. `size` is its size in bytes."""
        if size < LARGE or not self._is_supported:
            return torch.empty(shape, dtype=dtype, device=CPU)
        self._field += 1
        storages = self._storages[self._field]
        unused = _position_of_unused(storages, size)
        if unused is None:
            storage = torch.UntypedStorage(size, device=CPU)
        else:
            storage = compat.share_until_written(storages.pop(unused))
            storage.data_ptr()  # This counts as a write. The old storage is gone, so nothing is copied.
        storages.append(storage)
        del storages[:-_DEPTH]
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage).resize_(shape)


def _position_of_unused(storages: list[torch.UntypedStorage], size: int) -> int | None:
    """Find a storage that has no tensor on it, and that the loop has not resized, shared or given to NumPy."""
    for position, storage in enumerate(storages):
        is_as_made = storage.nbytes() == size and storage.resizable() and not storage.is_shared()
        if is_as_made and not compat.has_tensors(storage):
            return position
    return None
