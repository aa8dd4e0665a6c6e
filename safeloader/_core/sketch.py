"""A small copy of some of a tensor's values, by which a batch is known again after it has been copied or moved."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

INDICES = (torch.int64, torch.int32)

_MOST_FLOATS = 4096  # a tensor with more values is not copied whole
_MOST_INTEGERS = 32768
_VALUES_PER_ROW = 16
_WIDE_VALUES_PER_ROW = 256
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


def wide_sketch_of(tensor: Tensor) -> Sketch:
    """Return a sketch with enough values, from all over each row, to tell the rows apart and to show that one is mixed.

    Which values it has depends only on their order in a row, so it is the same for a copy, a part or `flatten(1)`.
    """
    shape = tensor.shape
    dtype = tensor.dtype
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_plain or tensor.is_meta or not shape or not shape.numel() or dtype.is_complex or dtype in _QUANTIZED:
        return Sketch(shape, dtype)
    tensor = tensor.as_subclass(Tensor).detach()
    row_size = shape.numel() // shape[0]
    may_be_tokens = dtype in INDICES and len(shape) == 2  # the loop may cut them, or transpose them
    if row_size <= _WIDE_VALUES_PER_ROW or may_be_tokens:
        return Sketch(shape, dtype, tensor.clone(), True)
    step = row_size // _WIDE_VALUES_PER_ROW + 1
    while math.gcd(step, row_size) > 1:  # or it would meet only some of an image's columns
        step += 1
    return Sketch(shape, dtype, tensor.flatten(1)[:, ::step].clone())


@functools.lru_cache(maxsize=1024)
def _view_to_copy(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> _View | None:
    """Return which values to copy from a tensor with this layout, or None to copy none."""
    if dtype.is_complex or dtype in _QUANTIZED:
        return None
    most = _MOST_INTEGERS if dtype in INDICES else _MOST_FLOATS
    if shape.numel() <= most:
        return _ALL_VALUES

    # The first third of each row is one channel of an image in either memory format, and is seldom padding.
    row_size = shape.numel() // shape[0]
    values = min(row_size, _VALUES_PER_ROW)
    step = max(row_size // (3 * _VALUES_PER_ROW + 2), 1)
    length, spacing = _evenly_spaced_start(shape[1:], strides[1:])
    if (values - 1) * step >= length:
        return None
    may_be_a_mask = dtype is torch.uint8 and len(shape) < 4
    return _View((shape[0], values), (strides[0], step * spacing), dtype in INDICES or may_be_a_mask)


def _evenly_spaced_start(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, int]:
    """Return how many of a row's first values lie evenly spaced in memory, and how far apart they are."""
    length = 1
    spacing = 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size == 1:
            continue
        if length == 1:
            spacing = stride
        elif stride != length * spacing:
            break
        length *= size
    return length, spacing


def extremes_of_rows(tensor: Tensor) -> Tensor:
    """Return the least and the greatest value of each row, as `[rows, 2]`."""
    rows = tensor.reshape(len(tensor), -1)
    return torch.stack([rows.amin(1), rows.amax(1)], 1)
