"""A small copy of some of a tensor's values, by which a batch is known again after it has been copied or moved."""

from __future__ import annotations

from typing import NamedTuple

import torch

_MOST_FLOATS, _MOST_INTEGERS = 4096, 32768
_PER_ROW = 16
INDICES = (torch.int64, torch.int32)


class Sketch(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    values: torch.Tensor | None  # all of them, or a few from each row
    is_whole: bool


def sketch_of(tensor: torch.Tensor) -> Sketch:
    """It stays on the tensor's device, and waits for nothing."""
    shape, dtype = tensor.shape, tensor.dtype
    if tensor.requires_grad:
        return Sketch(shape, dtype, None, False)
    if type(tensor) is not torch.Tensor:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return Sketch(shape, dtype, None, False)
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_quantized or tensor.is_meta or dtype.is_complex:
        return Sketch(shape, dtype, None, False)
    if (size := shape.numel()) <= (_MOST_INTEGERS if dtype in INDICES else _MOST_FLOATS):
        return Sketch(shape, dtype, tensor.clone(), True)
    # From the first third of each row: that is one channel of an image in either memory format, and seldom padding.
    row = size // shape[0]
    is_planar = len(shape) == 4 and shape[1] <= 3 and tensor.is_contiguous(memory_format=torch.channels_last)
    if not is_planar and not tensor.is_contiguous():
        return Sketch(shape, dtype, None, False)
    step = max(row // (3 * _PER_ROW + 2), 1) * (shape[1] if is_planar else 1)
    return Sketch(shape, dtype, tensor.as_strided((shape[0], min(row, _PER_ROW)), (row, step)).clone(), False)


def extremes_of_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The least and the greatest value of each row, as `[rows, 2]`."""
    rows = tensor.reshape(len(tensor), -1)
    return torch.stack([rows.amin(1), rows.amax(1)], 1)
