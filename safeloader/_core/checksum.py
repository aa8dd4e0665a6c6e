"""A checksum of a sample's values, by which `exclude` knows a sample again."""

from __future__ import annotations

import itertools
import zlib
from typing import Any

import numpy as np
import torch

from .fields import NUMBERS, family, is_numbers, leaves
from .foreign import may_fail

_MOST_FIELDS = 64
_MOST_VALUES = 4096  # of one field, evenly spread


def checksum(sample: Any) -> str | None:
    """Four hex digits, too few to give a sample away. None if it has no values that can be read.

    The same numbers give the same digits as a list, an array or a tensor. Stored reports depend on this function.
    """
    parts = []
    with may_fail():
        parts = [_bytes_of(value) for _, value in itertools.islice(leaves(sample), _MOST_FIELDS)]
    if not any(parts):
        return None
    return f"{zlib.crc32(b''.join(parts)) & 0xFFFF:04x}"


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    with may_fail():  # a sparse tensor, an array of objects, and so on
        if isinstance(value, torch.Tensor):
            values = _spread_values(value.detach().as_subclass(torch.Tensor))
            return bytes(values.to("cpu", torch.float32, copy=True).numpy().tobytes())
        if isinstance(value, (np.ndarray, *NUMBERS)) or is_numbers(value) or family(value) == "image":
            with np.errstate(over="ignore"):
                return bytes(_spread_values(np.ma.filled(value, 0)).astype("<f4").tobytes())
    return b""


def _spread_values(array: Any) -> Any:
    flat = array.reshape(-1)
    step = (len(flat) // _MOST_VALUES) | 1  # an odd step does not stay in one column of an image
    return flat[::step].real
