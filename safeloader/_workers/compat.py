"""The private names of torch that workers need. Each is looked up when it is used."""

from __future__ import annotations

from typing import Any

import torch


def shared_bytes(size: int) -> torch.UntypedStorage:
    """Return zeroed memory that can be sent to another process."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(size)
    return storage


def pose_as_worker(dataset: Any, number: int, workers: int, seed: int) -> None:
    """Make `get_worker_info()` answer in a process that torch did not start."""
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


def stop_sharing_memory() -> None:
    """Give a collate plain memory where it asks for shared memory. A replay's child process may make no file."""
    storages: Any = torch.UntypedStorage
    storages._new_shared = classmethod(lambda cls, size, device="cpu": cls(size, device=device))


def can_move_storages() -> bool:
    """Return True if this torch has what `has_tensors` and `share_until_written` need. Older CPU builds do not."""
    return hasattr(torch._C, "_storage_Use_Count") and hasattr(torch, "_lazy_clone")


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Return True if any tensor is on this storage. NumPy arrays and DLPack exports hold a tensor."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def share_until_written(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a new storage on the same memory. The first write copies it, unless the other storage is gone by then."""
    flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return torch._lazy_clone(flat).untyped_storage()
