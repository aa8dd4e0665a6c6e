"""Copies of a sample, for a custom collate that may change what it is given.

They serve substitutes, the search for the sample that breaks a collate, and `scan`.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .fields import ARRAYS, NUMBERS, family, is_a_graph, is_numbers, is_wide, leaves, named_fields, walk
from .user_code import may_fail

_DEEPEST = 6
_SMALL = 1 << 20  # bytes
_MOST_SMALL_FIELDS = 256
_UNCHANGEABLE = (*NUMBERS, str, bytes, type(None))
_LARGEST = 1 << 24  # bytes; a larger array may be a view of a file, of which the collate reads a part


def copy_of(sample: Any, for_a_trial: bool = True) -> Any:
    """Return a copy of a sample. A wide container, a large array and an unknown object are shared with the original.

    A copy `for_a_trial` must make the collate fail as the sample did. So it also shares each array whose copy would
    differ from it in strides, device or flags. A copy that is to be delivered, as a substitute is, copies those too.
    """
    return _copy(sample, for_a_trial, 0)


def is_small_and_plain(sample: Any) -> bool:
    """Return True if `copy_of` copies all of this sample that could be changed, and at little cost."""
    size = 0
    for steps, (path, value, inside) in enumerate(walk(sample, bounded=True)):
        if steps == _MOST_SMALL_FIELDS or len(path) == _DEEPEST:
            return False
        if isinstance(value, torch.Tensor):
            size += value.numel() * value.itemsize
        elif type(value) is np.ndarray:
            size += value.nbytes
        elif inside is not None:
            if is_wide(value) or not isinstance(value, (list, tuple, dict, collections.UserDict)):
                return False
        elif not isinstance(value, _UNCHANGEABLE) and not is_numbers(value):
            return False
    return size <= _SMALL


def _copy(value: Any, for_a_trial: bool, depth: int) -> Any:
    if is_numbers(value):
        return copy.copy(value)
    if depth == _DEEPEST or is_wide(value):
        return value
    with may_fail():  # The user's subclass may be read-only, or need arguments.
        if isinstance(value, ARRAYS):
            return _copy_of_array(value, for_a_trial)
        return copy_of_container(value, functools.partial(_copy, for_a_trial=for_a_trial, depth=depth + 1))
    return value


def copy_of_container(value: Any, copy_item: Callable[[Any], Any]) -> Any:
    """Return a container of the same class that holds copies. One that cannot safely be rebuilt is shared."""
    kind = family(value)
    if type(value) in (list, tuple):
        return type(value)(map(copy_item, value))
    if kind == "namedtuple" and not hasattr(value, "__dict__"):
        return value._make(map(copy_item, value))
    if kind == "mapping" and isinstance(value, (dict, collections.UserDict)):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = copy_item(item)
        return clone
    if kind == "dataclass" and not hasattr(value, "__del__"):  # A copy's end could close what the original holds.
        clone = copy.copy(value)
        for name, item in (named_fields(value) or {}).items():
            object.__setattr__(clone, name, copy_item(item))
        return clone
    if is_a_graph(value):
        return value.clone()
    return value


def _copy_of_array(array: Any, for_a_trial: bool) -> Any:
    """Return a copy of an array or a tensor, or the original where `copy_of` says that it is shared."""
    if array.nbytes > _LARGEST:
        return array
    clone: Any
    if isinstance(array, torch.Tensor):
        clone = array.clone()
        is_alike = array.is_cpu and not array.requires_grad and clone.stride() == array.stride()
    elif type(array) is np.ndarray:
        clone = array.copy("K")
        is_alike = array.flags.writeable and clone.strides == array.strides
    else:
        return array
    if for_a_trial and not is_alike:
        return array
    return clone


def differ(sample: Any, other: Any) -> bool:
    """Return True unless a sample and a copy of it surely still hold the same fields and values."""
    pairs = itertools.zip_longest(leaves(sample, bounded=True), leaves(other, bounded=True), fillvalue=(None, None))
    with may_fail():  # A user's object may refuse to be compared.
        for (path, value), (other_path, other_value) in pairs:
            if path != other_path or not _are_equal(value, other_value):
                return True
        return False
    return True


def _are_equal(one: Any, other: Any) -> bool:
    """Return True for two leaves with the same values. In arrays, NaN equals NaN."""
    if one is other:
        return True
    if not isinstance(one, ARRAYS):
        return bool(one == other)
    if one.shape != other.shape:
        return False
    are_both_nan = (one != one) & (other != other)
    return bool(((one == other) | are_both_nan).all())
