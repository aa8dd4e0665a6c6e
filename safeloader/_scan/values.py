"""The lowest and highest value of each sample's fields. They feed the charts, and show which samples need a look."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.masked import MaskedTensor

from .._core.arrays import as_numpy, without_masked
from .._core.user_code import may_fail
from .._schema.specs import Array
from .._schema.values import extremes

Numbers = np.ndarray[Any, Any]

_LARGE = 16384  # Elements. Larger arrays are read where they are, and smaller ones are joined first.
_MOST_CHANNELS = 4
_SMALLEST_IMAGE = 4  # pixels on a side
_UNKNOWN = math.nan, math.nan  # This range makes a sample a suspect.
_READ_BY_TORCH = (torch.float32, torch.uint8, torch.float16, torch.bfloat16)


def lows_and_highs(values: Sequence[Any], sizes: Sequence[int], kind: str, alike: bool) -> tuple[Numbers, Numbers]:
    """Return the ends of each value's range. The values have one kind and dtype, and if `alike` also one shape."""
    joined = None
    if max(sizes) < _LARGE:
        joined = _joined(values, kind, alike)
    if joined is None or joined.dtype.kind not in "biuf":
        ranges = np.array([_range_of(value) for value in values], float)
        return ranges[:, 0], ranges[:, 1]
    joined = joined.reshape(-1)
    starts = np.cumsum(sizes) - sizes
    return np.minimum.reduceat(joined, starts).astype(float), np.maximum.reduceat(joined, starts).astype(float)


def _joined(values: Sequence[Any], kind: str, alike: bool) -> Numbers | None:
    """Return one new array that holds all the values, or None if they cannot be joined."""
    if not {np.ma.MaskedArray, MaskedTensor}.isdisjoint(map(type, values)):
        return None  # Joining would drop the masks.
    with may_fail():  # The user's tensors may be bfloat16, sparse, on a GPU, and so on.
        if kind == "number":
            return np.array(values)
        if kind != "tensor":
            return np.concatenate(values, axis=None)
        if alike:
            return torch.stack(list(values)).numpy()
        return torch.cat([tensor.reshape(-1) for tensor in values]).numpy()
    return None


def _range_of(value: Any) -> tuple[float, float]:
    """Return the lowest and the highest value of one field, unless they have no order or cannot be read here."""
    with may_fail():  # The user's array may refuse to be read.
        value = without_masked(value)
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided:
                return _UNKNOWN
            if value.dtype in _READ_BY_TORCH:
                return extremes(value.detach().as_subclass(torch.Tensor))
        array = as_numpy(value)
        if array is not None and array.dtype.kind != "c":
            return array.min(), array.max()
    return _UNKNOWN


def blank_images(values: Sequence[Any], kind: str) -> list[int]:
    """Return the places of the images that have one colour throughout, though their channels differ.

    A black image looks so after `Normalize`. Its range of values does not show that, as each channel has its own.
    """
    if kind not in ("tensor", "ndarray"):
        return []
    return [place for place, value in enumerate(values) if value.ndim == 3 and _is_blank(value)]


def _is_blank(image: Any) -> bool:
    pixels = None
    with may_fail():  # The user's array may refuse to be read.
        pixels = as_numpy(image)
    if pixels is None:
        return False
    for channels in (pixels, pixels.transpose(2, 0, 1)):
        number, height, width = channels.shape
        if not 1 < number <= _MOST_CHANNELS or min(height, width) < _SMALLEST_IMAGE:
            continue
        if channels[0, 0, 0] != channels[0, height // 2, width // 2]:  # This spares most images a full reading.
            continue
        colour = channels[:, :1, :1]
        if (colour != colour[0]).any() and (channels == colour).all():
            return True
    return False


def suspects(lows: Numbers, highs: Numbers, spec: Array | None) -> Numbers:
    """Return the places of the samples that may hold a value that is not finite, or that `spec` refuses."""
    fine = np.isfinite(lows) & np.isfinite(highs)
    if spec is not None and spec.ranges:
        fine &= np.any([(lows >= first) & (highs <= last) for first, last in spec.ranges], axis=0)
    return np.flatnonzero(~fine)
