"""`same-object`: samples for different indices that are one and the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._fields import Path, TooDeep, field_name, leaves, trait_of
from .._findings import Fault, Finding

HUGE = 1 << 30


def address(value: Any) -> int | None:
    """Where a non-empty array starts in memory."""
    if isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value)
        return (value.data_ptr() or None) if dense else None
    return value.ctypes.data if isinstance(value, np.ndarray) and value.size else None


def memory_of(sample: Any) -> dict[Path, Any]:
    """The memory of each array field. Comparable only while the samples are alive."""
    try:
        return {
            path: (start, tuple(value.shape), value.strides if isinstance(value, np.ndarray) else value.stride())
            for path, value in leaves(sample)
            if (start := address(value)) is not None
        }
    except TooDeep:
        return {}


def all_alike(samples: Sequence[Any]) -> bool:
    first = memory_of(samples[0])
    return bool(first) and all(memory_of(sample) == first for sample in samples[1:])


def bytes_in(sample: Any) -> int:
    try:
        return sum(value.nbytes for _, value in leaves(sample) if address(value) is not None)
    except TooDeep:
        return 0


def same_object(sample: Any, batch_size: int, stream: bool) -> Fault:
    arrays = [(path, value) for path, value in leaves(sample) if address(value) is not None]
    fields = ", ".join(f"{field_name(path)} {trait_of(value)}" for path, value in arrays[:3])
    size = bytes_in(sample) * batch_size
    if stream:
        problem = f"__iter__ yields the same memory again and again ({fields})"
        advice = ["yield a copy of a buffer that is filled anew: by now, every sample of a batch holds the last values"]
    else:
        problem = f"__getitem__ returns the same memory for different indices ({fields})"
        advice = [
            "if it returns the whole array, index it: return self.x[i], not self.x; __len__ is then len(self.x)",
            "if it fills one buffer each time, return a copy: otherwise every row of a batch is the last sample",
        ]
    if size > HUGE:
        problem += f"; a batch of {batch_size} would take {size / HUGE:.1f} GiB"
    return Fault(Finding("same-object", problem, "error" if size > HUGE else "warning", help=tuple(advice)))
