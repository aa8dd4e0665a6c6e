"""The private names of torch that workers need. Each is looked up when it is used."""

from __future__ import annotations

from typing import Any

import torch


def shared_bytes(size: int) -> torch.UntypedStorage:
    """Zeroed memory that can be sent to another process."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(size)
    return storage


def pose_as_worker(dataset: Any, number: int, workers: int, seed: int) -> None:
    """Make `get_worker_info()` answer in a process that torch did not start."""
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)
