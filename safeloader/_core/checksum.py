"""A checksum of a sample's values, by which `exclude` knows a sample again."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .fields import MAX_DEPTH, NUMBERS, children, family, is_numbers, is_wide
from .foreign import may_fail

_MOST_FIELDS = 64
_MOST_VALUES = 1024  # of one field, evenly spread


def checksum(sample: Any) -> str | None:
    """Four hex digits, too few to give a sample away. None if it has no values that can be read.

    The same numbers give the same digits as a list, an array or a tensor. Stored reports depend on this function.
    """
    with may_fail():
        fields = itertools.islice(_leaves(sample), _MOST_FIELDS)
        return checksum_of_fields([_readable(value) for value in fields])
    return None


def checksum_of_fields(fields: list[Any]) -> str | None:
    """The checksum of a sample from its leaves. Those that are no text, bytes or plain NumPy array do not count."""
    data = b"".join(map(_bytes_of, fields[:_MOST_FIELDS]))
    return f"{zlib.crc32(data) & 0xFFFF:04x}" if data else None


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """A wide mapping, such as a vocabulary, is one leaf with no values, and a long list counts by its start."""
    is_a_list = isinstance(value, (list, tuple)) and len(value) > 0 and not is_numbers(value)
    if depth == MAX_DEPTH or (depth and isinstance(value, dict) and is_wide(value)):
        yield value
        return
    inside = dict(enumerate(value[:_MOST_FIELDS])) if is_a_list else children(value)
    if inside is None:
        yield value
        return
    for child in inside.values():
        yield from _leaves(child, depth + 1)


def _readable(value: Any) -> Any:
    with may_fail():  # a sparse tensor, an array of objects, and so on
        if isinstance(value, torch.Tensor):
            values = _spread_values(value.detach().as_subclass(torch.Tensor))
            return values.to("cpu", torch.float32, copy=True).numpy()
        if isinstance(value, np.ma.MaskedArray):
            return value.compressed()
        if isinstance(value, (np.ndarray, *NUMBERS)) or is_numbers(value) or family(value) == "image":
            return np.asarray(value)
    return value


def _bytes_of(value: Any) -> bytes:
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
    """Fewer than twice `_MOST_VALUES` of its values, so that doing it again changes nothing."""
    flat = array.reshape(-1).real
    if len(flat) < 2 * _MOST_VALUES:
        return flat
    return flat[:: (len(flat) // _MOST_VALUES) | 1]  # an odd step does not stay in one column of an image
