"""A running checksum of a sampler's keys. Saved states depend on its digits, which ignore where a batch ends."""

from __future__ import annotations

import datetime
import functools
import pathlib
import struct
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._core.user_code import may_fail

_DEEPEST_KEY = 8
_KNOWN_BY_THEIR_TEXT = (pathlib.PurePath, uuid.UUID, datetime.date)


def add_keys(checksum: int, keys: Any) -> int:
    """Return the checksum with a key, or a batch of keys, added. Integers count as little-endian int64."""
    with may_fail():  # The dataset may accept a key whose `__index__` raises, or a tensor with no values to read.
        return zlib.crc32(_bytes_of(keys, _DEEPEST_KEY), checksum)
    return checksum


@functools.lru_cache(maxsize=64)
def _packer_of(integers: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{integers}q").pack


def add_range(checksum: int, start: int, stop: int) -> int:
    """Return what `add_keys` would for these integers, in a fifth of the time."""
    return zlib.crc32(np.arange(start, stop, dtype="<i8").data, checksum)


def _bytes_of(key: Any, depth: int) -> bytes:
    """Return the bytes of a key. The `repr` of an object is of no use here, since it may hold an address."""
    if isinstance(key, (list, tuple, range)):
        try:
            return _packer_of(len(key))(*key)
        except (struct.error, TypeError):
            if not depth:
                return b""
            return b"".join([_bytes_of(part, depth - 1) for part in key])
    if isinstance(key, int):
        return (key % 2**64).to_bytes(8, "little")
    if isinstance(key, str):
        return key.encode("utf-8", "surrogatepass") + b"\0"
    if isinstance(key, bytes):
        return key
    if isinstance(key, float):
        return struct.pack("<d", key)
    if not depth:
        return b""
    if isinstance(key, _KNOWN_BY_THEIR_TEXT):
        return _bytes_of(str(key), depth - 1)
    if isinstance(key, torch.Tensor):
        return _bytes_of(key.numpy(force=True), depth)
    if isinstance(key, (np.ndarray, np.generic)):
        if key.dtype.kind in "biu":
            return key.astype("<i8").tobytes()
        if key.dtype.kind == "f":
            return key.astype("<f8").tobytes()
        return _bytes_of(key.tolist(), depth - 1)
    if isinstance(key, slice):
        return _bytes_of((key.start, key.stop, key.step), depth - 1)
    if isinstance(key, dict):
        return _bytes_of(list(key.values()), depth - 1)
    if hasattr(type(key), "__dataclass_fields__"):
        return _bytes_of([getattr(key, name, None) for name in key.__dataclass_fields__], depth - 1)
    attributes = getattr(key, "__dict__", {}).values()
    return _bytes_of([value for value in attributes if type(value) in (int, str)], depth - 1)
