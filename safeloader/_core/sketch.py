"""A small copy of some of a tensor's values, by which a batch is known again after it has been copied or moved."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_FLOATS, _MOST_INTEGERS = 4096, 32768
_PER_ROW = 16
INDICES = (torch.int64, torch.int32)
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@dataclasses.dataclass(slots=True, eq=False)
class Sketch:
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor | None = None  # all of them, or a few from each row
    is_whole: bool = False
    may_hide_labels: bool = False  # among the values that it leaves out


def sketch_of(tensor: Tensor) -> Sketch:
    """It stays on the tensor's device, and waits for nothing."""
    shape, dtype, cls = tensor.shape, tensor.dtype, type(tensor)
    is_plain = cls is Tensor or cls.__torch_dispatch__ is Tensor.__torch_dispatch__
    if tensor.requires_grad or not is_plain or tensor.is_meta or (part := _part(shape, tensor.stride(), dtype)) is None:
        return Sketch(shape, dtype)
    if cls is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if not part:
        return Sketch(shape, dtype, tensor.clone(), True)
    return Sketch(shape, dtype, tensor.as_strided(part[0], part[1]).clone(), False, part[2])


@functools.lru_cache(maxsize=1024)
def _part(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...] | None:
    """The shape and strides of what is kept, and whether the rest may be labels. Empty for all, None for nothing."""
    if dtype.is_complex or dtype in _QUANTIZED:
        return None
    if (size := shape.numel()) <= (_MOST_INTEGERS if dtype in INDICES else _MOST_FLOATS):
        return ()
    # From the first third of each row: that is one channel of an image in either memory format, and seldom padding.
    row = size // shape[0]
    is_planar = len(shape) == 4 and shape[1] <= 3 and _is_dense(shape, strides, (0, 2, 3, 1))
    if not is_planar and not _is_dense(shape, strides, range(len(shape))):
        return None
    step = max(row // (3 * _PER_ROW + 2), 1) * (shape[1] if is_planar else 1)
    return (shape[0], min(row, _PER_ROW)), (row, step), dtype in INDICES or (dtype is torch.uint8 and len(shape) < 4)


def _is_dense(shape: torch.Size, strides: tuple[int, ...], order: Sequence[int]) -> bool:
    return all(
        shape[axis] == 1 or strides[axis] == math.prod(shape[later] for later in order[place + 1 :])
        for place, axis in enumerate(order)
    )


def extremes_of_rows(tensor: Tensor) -> Tensor:
    """The least and the greatest value of each row, as `[rows, 2]`."""
    rows = tensor.reshape(len(tensor), -1)
    return torch.stack([rows.amin(1), rows.amax(1)], 1)
