"""Plain, immutable data for a state that holds arrays and tensors, so that it loads under `weights_only=True`.

A packed value is None, a number, a string, or a tuple that begins with the name of its kind. Equal values pack to equal
tuples, and `map_location` leaves them alone.
"""

from __future__ import annotations

import base64
import collections
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

Packed = Any

_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_DEFAULTS = {cls.__name__: cls for cls in (int, float, list, set, dict)}  # of a `defaultdict`


def pack(value: Any) -> Packed:
    """Return the value as plain data. Raise a `TypeError` if it holds an object of another class."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return "tensor", pack(value.numpy(force=True))
    if isinstance(value, np.generic):
        return pack(value.item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        return "array", value.dtype.str, value.shape, _as_text(value.tobytes())
    if isinstance(value, bytes):
        return "bytes", _as_text(value)
    if isinstance(value, Mapping):
        return _pack_mapping(value)
    if isinstance(value, collections.deque):
        return "deque", _pack_each(value), value.maxlen
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return kind, _pack_each(value)
    raise TypeError(f"a {type(value).__name__} does not load under weights_only=True")


def unpack(packed: Packed) -> Any:
    """Return a new copy of the value that was packed."""
    if type(packed) in _SCALARS:
        return packed
    kind, *parts = packed
    if kind == "tensor":
        return torch.from_numpy(unpack(parts[0]))
    if kind == "array":
        dtype, shape, text = parts
        return np.frombuffer(_as_bytes(text), dtype).reshape(shape).copy()
    if kind == "bytes":
        return _as_bytes(parts[0])
    if kind == "deque":
        return collections.deque(map(unpack, parts[0]), parts[1])
    if kind == "defaultdict":
        return collections.defaultdict(_DEFAULTS[parts[1]], _unpack_items(parts[0]))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](_unpack_items(parts[0]))
    return _COLLECTIONS[kind](map(unpack, parts[0]))


def _pack_mapping(mapping: Mapping[Any, Any]) -> Packed:
    items = tuple((pack(key), pack(item)) for key, item in mapping.items())
    if isinstance(mapping, collections.defaultdict):
        for name, default in _DEFAULTS.items():
            if mapping.default_factory is default:
                return "defaultdict", items, name
        raise TypeError("the default_factory of a defaultdict does not load under weights_only=True")
    for kind, cls in _MAPPINGS.items():
        if isinstance(mapping, cls):
            return kind, items
    return "dict", items


def _unpack_items(items: Any) -> dict[Any, Any]:
    return {unpack(key): unpack(item) for key, item in items}


def _pack_each(items: Any) -> tuple[Packed, ...]:
    if _SCALARS.issuperset(map(type, items)):  # A sampler may keep a list of all its indices.
        return tuple(items)
    return tuple(map(pack, items))


def _as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode("ascii")


def _as_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
