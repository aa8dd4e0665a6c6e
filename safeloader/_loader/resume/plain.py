"""The state of a user's sampler or stream, in a form that `torch.load` takes under `weights_only=True`.

Each container and array becomes a tuple whose first item names its kind, so that it comes back as the type that it was.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
}
_KINDS = {kind: name for name, kind in _CONTAINERS.items()}


def to_plain(value: Any) -> Any:
    """Return a copy that holds only scalars, lists, tuples and tensors. Raise `TypeError` for an unknown type."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _KINDS:
        items = value
        if isinstance(value, dict):
            items = value.items()
        return _KINDS[kind], [to_plain(item) for item in items]
    if kind is collections.deque:
        return "deque", [to_plain(item) for item in value], value.maxlen
    if kind is bytes:
        return "bytes", _tensor_of(value)
    if kind is torch.Tensor:
        return "tensor", value.detach().clone(), str(value.device)  # `map_location` may move it.
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "OV":
        name = "array" if isinstance(value, np.ndarray) else "numpy scalar"
        return name, _tensor_of(value.tobytes()), value.dtype.str, list(value.shape)
    raise TypeError(f"it holds a {kind.__name__}, which torch.load refuses under weights_only=True")


def from_plain(plain: Any) -> Any:
    """Return the value that `to_plain` was given. Raise `TypeError` or `ValueError` for what it has not made."""
    if type(plain) in _SCALARS:
        return plain
    name, content, *details = plain
    if name in _CONTAINERS:
        return _CONTAINERS[name](map(from_plain, content))
    if name == "deque":
        return collections.deque(map(from_plain, content), *details)
    if name == "bytes":
        return _bytes_of(content)
    if name == "tensor":
        return content.to(*details, copy=True)
    if name not in ("array", "numpy scalar"):
        raise ValueError(f"{name!r} is no kind of saved value")
    dtype, shape = details
    array = np.frombuffer(_bytes_of(content), dtype).reshape(shape).copy()
    if name == "array":
        return array
    return array[()]


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
