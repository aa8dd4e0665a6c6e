"""A small copy of some of a tensor's values, by which a batch is known again after it has been copied or moved."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

INDICES = (torch.int64, torch.int32)

_MOST_FLOATS = 4096  # a tensor with more values is not copied whole
_MOST_INTEGERS = 32768
_VALUES_PER_ROW = 16
_CHANNELS_LAST = (0, 2, 3, 1)
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@dataclasses.dataclass(slots=True, eq=False)
class Sketch:
    """A tensor's shape and dtype, and a copy of its values if they can be had cheaply."""

    shape: torch.Size
    dtype: torch.dtype
    values: Tensor | None = None  # all of them, or a few from each row
    is_whole: bool = False
    may_hide_labels: bool = False  # among the values that it leaves out


class _View(NamedTuple):
    """The values of a tensor that its sketch copies, as the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    may_hide_labels: bool


_ALL_VALUES = _View((), (), False)


def sketch_of(tensor: Tensor) -> Sketch:
    """Return a sketch of the tensor. The copy stays on the tensor's device, so nothing waits for that device."""
    shape = tensor.shape
    dtype = tensor.dtype
    cls = type(tensor)
    is_plain = cls is Tensor or cls.__torch_dispatch__ is Tensor.__torch_dispatch__
    if tensor.requires_grad or not is_plain or tensor.is_meta:
        return Sketch(shape, dtype)
    view = _view_to_copy(shape, tensor.stride(), dtype)
    if view is None:
        return Sketch(shape, dtype)
    if cls is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if view is _ALL_VALUES:
        return Sketch(shape, dtype, tensor.clone(), True)
    values = tensor.as_strided(view.shape, view.strides).clone()
    return Sketch(shape, dtype, values, False, view.may_hide_labels)


@functools.lru_cache(maxsize=1024)
def _view_to_copy(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> _View | None:
    """Return which values to copy from a tensor with this layout, or None to copy none."""
    if dtype.is_complex or dtype in _QUANTIZED:
        return None
    most = _MOST_INTEGERS if dtype in INDICES else _MOST_FLOATS
    if shape.numel() <= most:
        return _ALL_VALUES

    is_channels_last = len(shape) == 4 and shape[1] <= 3 and _is_dense(shape, strides, _CHANNELS_LAST)
    if not is_channels_last and not _is_dense(shape, strides, range(len(shape))):
        return None

    # The first third of each row is one channel of an image in either memory format, and is seldom padding.
    row_size = shape.numel() // shape[0]
    stride = max(row_size // (3 * _VALUES_PER_ROW + 2), 1)
    if is_channels_last:
        stride *= shape[1]
    may_be_a_mask = dtype is torch.uint8 and len(shape) < 4
    return _View((shape[0], min(row_size, _VALUES_PER_ROW)), (row_size, stride), dtype in INDICES or may_be_a_mask)


def _is_dense(shape: torch.Size, strides: tuple[int, ...], axes: Sequence[int]) -> bool:
    """Return True if the values lie in memory with no gaps, in the order of `axes`."""
    for number, axis in enumerate(axes):
        dense_stride = math.prod(shape[later] for later in axes[number + 1 :])
        if shape[axis] != 1 and strides[axis] != dense_stride:
            return False
    return True


def extremes_of_rows(tensor: Tensor) -> Tensor:
    """Return the least and the greatest value of each row, as `[rows, 2]`."""
    rows = tensor.reshape(len(tensor), -1)
    return torch.stack([rows.amin(1), rows.amax(1)], 1)
