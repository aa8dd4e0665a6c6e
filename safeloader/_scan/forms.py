"""Samples with one layout share a `Form`, so that the work for each sample is little more than a dictionary lookup."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from .._core.fields import (
    ARRAY_KINDS,
    LONGEST_RECORD,
    NUMBERS,
    WIDEST,
    FieldPath,
    FieldType,
    Layout,
    bounded_layout_of,
    is_numbers,
    is_wide,
    layout_of,
)
from .._schema.match import Match
from .._schema.specs import Array, Spec

_SCALARS = frozenset({int, float, str, bool, bytes, type(None), np.int64, np.int32, np.float32, np.float64})
_OPAQUE_WEIGHT = 256 * 1024  # it may hold a file open, so few are kept at a time


def signature(value: Any, whole: bool) -> Any:
    """Equal for values with the same layout. Raises `RecursionError` or `TooDeep` for one that contains itself.

    Unless the collate reads the `whole` sample, a wide container such as a vocabulary is not looked into.
    """
    cls = type(value)
    if cls is torch.Tensor and not value.is_nested:
        return value.shape, value.dtype
    if cls in _SCALARS:
        return cls
    if cls is np.ndarray:
        return value.shape, value.dtype.str, value.strides
    if cls not in (dict, tuple, list):
        return tuple(_layout(value, whole).items())
    if not whole and len(value) > WIDEST and _is_referred_to(value):
        return cls
    if cls is dict:
        return tuple(value), *[signature(item, whole) for item in value.values()]
    if len(value) > LONGEST_RECORD and is_numbers(value):
        return cls, len(value), frozenset(map(type, value))
    return cls, *[signature(item, whole) for item in value]


def _is_referred_to(value: Any) -> bool:
    """True for a wide container, unless it is an array such as a list of tokens."""
    if not is_wide(value):
        return False
    return not (isinstance(value, (list, tuple)) and isinstance(value[0], NUMBERS))


def _layout(sample: Any, whole: bool) -> Layout:
    return layout_of(sample) if whole else bounded_layout_of(sample)


def _outline(field_type: FieldType) -> FieldType:
    """The type without the sizes that are too large to be channels."""
    return field_type._replace(shape=field_type.shape and tuple(min(size, 5) for size in field_type.shape))


class Form:
    def __init__(self, sample: Any, spec: Spec, whole: bool) -> None:
        self.layout = _layout(sample, whole)
        match = Match(spec, sample, values=False)
        # What a schema describes in a container that was not looked into may differ in each sample.
        self.fits = not match.faults and all(path in self.layout for path in (*match.arrays, *match.described))
        self.declared: dict[FieldPath, Array] = match.arrays
        self.outline = tuple((path, _outline(field_type)) for path, field_type in self.layout.items())
        self.seen = 0
        self.arrays = [
            (path, field_type, size)
            for path, field_type in self.layout.items()
            if field_type.kind in ARRAY_KINDS and field_type.shape is not None and (size := math.prod(field_type.shape))
        ]
        self.empty = [path for path, field_type in self.layout.items() if 0 in (field_type.shape or ())]
        plain = (*ARRAY_KINDS, "sequence", "mapping", "str", "bytes", "None")
        self.opaque = any(field_type.kind not in plain for field_type in self.layout.values())
        self.weight = 4 * sum(size for *_, size in self.arrays) + _OPAQUE_WEIGHT * self.opaque
