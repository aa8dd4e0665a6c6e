"""A checksum of a sample's values, by which `exclude` knows a sample again. Stored reports depend on its digits."""

from __future__ import annotations

import itertools
import zlib
from typing import Any

import numpy as np
import torch

from .fields import MAX_DEPTH, NUMBERS, Children, FieldPath, children, family, is_numbers, is_wide, leaves
from .user_code import may_fail

_MOST_FIELDS = 64
_MOST_VALUES = 1024  # of one field, evenly spread


def checksum(sample: Any) -> str | None:
    """Return four hex digits, too few to give a sample away, or None if it has no values that can be read.

    The same numbers give the same digits as a list, an array or a tensor.
    """
    with may_fail():  # A container of the user's may refuse to be read.
        first_leaves = itertools.islice(leaves(sample, children_of=_counted_children), _MOST_FIELDS)
        return checksum_of_fields([_readable(value) for _, value in first_leaves])
    return None


def checksum_of_fields(fields: list[Any]) -> str | None:
    """Return the checksum of a sample from its leaves. Only text, bytes and plain NumPy arrays count."""
    data = b"".join(map(_bytes_of, fields[:_MOST_FIELDS]))
    if not data:
        return None
    return f"{zlib.crc32(data) & 0xFFFF:04x}"


def _counted_children(path: FieldPath, value: Any) -> Children:
    """Return the children that count: the start of a long list, and none of a wide mapping such as a vocabulary."""
    if len(path) == MAX_DEPTH:
        return None
    if path and isinstance(value, dict) and is_wide(value):
        return None
    if isinstance(value, (list, tuple)) and len(value) > 0 and not is_numbers(value):
        return dict(enumerate(value[:_MOST_FIELDS]))
    return children(value)


def _readable(value: Any) -> Any:
    """Return a leaf's numbers as a NumPy array. A leaf that has none that can be read is returned as it is."""
    with may_fail():  # The user's image may not decode, and a tensor of a special sort may refuse any of these calls.
        if isinstance(value, torch.Tensor):
            values = _spread_values(value.detach().as_subclass(torch.Tensor))
            return values.to("cpu", torch.float32, copy=True).numpy()
        if isinstance(value, np.ma.MaskedArray):
            return value.compressed()
        if isinstance(value, (np.ndarray, *NUMBERS)) or is_numbers(value) or family(value) == "image":
            return np.asarray(value)
    return value


def _bytes_of(value: Any) -> bytes:
    """Return what a leaf adds to the checksum. Numbers count as float32, whatever their dtype."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        return b""
    values = _spread_values(value)
    if values.dtype.kind == "f" and values.dtype.itemsize > 4:
        with np.errstate(over="ignore"):
            values = values.astype("<f4")
    return bytes(values.astype("<f4", copy=False).tobytes())


def _spread_values(array: Any) -> Any:
    """Return fewer than twice `_MOST_VALUES` of an array's values, so that doing it again changes nothing."""
    flat = array.reshape(-1).real
    if len(flat) < 2 * _MOST_VALUES:
        return flat
    step = (len(flat) // _MOST_VALUES) | 1  # An odd step does not stay in one column of an image.
    return flat[::step]
