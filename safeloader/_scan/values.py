"""The lowest and highest value of each sample's fields. They feed the charts, and show which samples need a look."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.masked import MaskedTensor

from .._core.foreign import may_fail
from .._schema.specs import Array
from .._schema.values import as_numpy, extremes, without_masked

Numbers = np.ndarray[Any, Any]

_LARGE = 16384  # elements; larger arrays are read where they are, and smaller ones are joined first


def _one(value: Any) -> tuple[float, float]:
    """NaN where the values have no order or cannot be read here, which makes the sample a suspect."""
    with may_fail():
        value = without_masked(value)
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided:
                return math.nan, math.nan
            if value.dtype in (torch.float32, torch.uint8, torch.float16, torch.bfloat16):
                return extremes(value.detach().as_subclass(torch.Tensor))
        array = as_numpy(value)
        return (math.nan, math.nan) if array is None or array.dtype.kind == "c" else (array.min(), array.max())
    return math.nan, math.nan


def lows_and_highs(values: Sequence[Any], sizes: Sequence[int], kind: str, alike: bool) -> tuple[Numbers, Numbers]:
    """For values of one kind and dtype, which are `alike` if they also have one shape."""
    has_masks = not {np.ma.MaskedArray, MaskedTensor}.isdisjoint(map(type, values))  # joining would drop them
    if max(sizes) < _LARGE and not has_masks:
        with may_fail():  # bfloat16, sparse, on a GPU, and so on
            if kind == "tensor":
                flat = (torch.stack(list(values)) if alike else torch.cat([v.reshape(-1) for v in values])).numpy()
            else:
                flat = np.array(values) if kind == "number" else np.concatenate(values, axis=None)
            if flat.dtype.kind in "biuf":
                flat, starts = flat.reshape(-1), np.cumsum(sizes) - sizes
                return np.minimum.reduceat(flat, starts).astype(float), np.maximum.reduceat(flat, starts).astype(float)
    ends = np.array([_one(value) for value in values], float)
    return ends[:, 0], ends[:, 1]


def suspects(lows: Numbers, highs: Numbers, rule: Array | None) -> Numbers:
    """The places of the samples that may hold a value that is not finite, or that `rule` refuses."""
    fine = np.isfinite(lows) & np.isfinite(highs)
    if rule is not None and rule.ranges:
        fine &= np.any([(lows >= first) & (highs <= last) for first, last in rule.ranges], axis=0)
    return np.flatnonzero(~fine)
