"""Copies of samples. A custom collate may change those that it is given, and then fail."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .fields import ARRAYS, children, family, leaves
from .foreign import may_fail

_DEEPEST = 6
_LARGEST = 1 << 24  # bytes; a larger array may be a view of a file, of which the collate reads a part


def copy_containers(value: Any, arrays: bool = False) -> Any:
    """New dicts and lists, for a `collate_fn` that pops from its samples. The `arrays` in them may be copied too."""
    return _copied(value, _array if arrays else None, 0)


def copy_faithfully(value: Any) -> Any:
    """With the arrays whose copies a collate cannot tell from them, so that it fails on the copy as it did before."""
    return _copied(value, _faithful, 0)


def differ(one: Any, other: Any) -> bool:
    """For a sample and a copy of it."""
    with may_fail():
        pairs = itertools.zip_longest(leaves(one), leaves(other))
        return not all(ours[0] == theirs[0] and _are_equal(ours[1], theirs[1]) for ours, theirs in pairs)
    return True


def _are_equal(one: Any, other: Any) -> bool:
    if one is other or not isinstance(one, ARRAYS):
        return one is other or bool(one == other)
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def _array(value: Any) -> Any:
    return value.copy("K") if type(value) is np.ndarray else value.clone()


def _faithful(value: Any) -> Any:
    if value.nbytes > _LARGEST:
        return value
    if type(value) is np.ndarray:
        return made if value.flags.writeable and (made := _array(value)).strides == value.strides else value
    is_plain = value.is_cpu and not value.requires_grad
    return made if is_plain and (made := _array(value)).stride() == value.stride() else value


def _copied(value: Any, array: Callable[[Any], Any] | None, depth: int) -> Any:
    """Without `array`, it does only what is quick."""
    cls, depth = type(value), depth + 1
    if depth > _DEEPEST or cls in (int, float, str):
        return value
    if cls is dict:
        return {key: _copied(item, array, depth) for key, item in value.items()}
    if cls is list or cls is tuple:
        is_flat = len(value) > 16 and type(value[0]) in (int, float, str)
        return cls(value) if is_flat else cls([_copied(item, array, depth) for item in value])
    if array is None and not isinstance(value, (tuple, dict, collections.UserDict)):
        return value
    with may_fail():  # a subclass may be read-only, or need arguments
        return _copied_object(value, array, depth)
    return value


def _copied_object(value: Any, array: Callable[[Any], Any] | None, depth: int) -> Any:
    kind = family(value)
    if kind == "namedtuple" and not hasattr(value, "__dict__"):
        return value._make(_copied(item, array, depth) for item in value)
    if kind == "mapping" and isinstance(value, (dict, collections.UserDict)):
        clone = copy.copy(value)
        for key, item in value.items() if array else ():
            clone[key] = _copied(item, array, depth)
        return clone
    if array is None:
        return value
    if kind == "dataclass" and not hasattr(value, "__del__"):
        clone = copy.copy(value)
        for name, item in (children(value) or {}).items():
            object.__setattr__(clone, name, _copied(item, array, depth))
        return clone
    if kind == "mapping" and hasattr(value, "stores"):
        return value.clone()  # a graph
    return array(value) if kind == "tensor" or type(value) is np.ndarray else value
