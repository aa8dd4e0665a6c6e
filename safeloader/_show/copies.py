"""Copies of samples and of what their transforms make, which nothing that runs later can change."""

from __future__ import annotations

import copy
import functools
import io
import sys
import types
from typing import Any

import numpy as np
import torch

from .._core.copies import copy_of_container
from .._core.fields import FieldPath, family, is_numbers, is_referred_to, leaves
from .._core.user_code import may_fail
from .._inspect.untouched import is_users_object

_DEEPEST = 6
_LARGEST = 1 << 30  # bytes; a larger array is a view of a file, of which a part is read later
_WIDEST = 10_000  # items; a wider container is a table that the sample refers to


def copy_of(value: Any, depth: int = 0) -> Any:
    """Return a copy of a value, of the same class. A part that cannot be copied is shared."""
    with may_fail():  # The user's class may refuse to be copied, and an image may not decode.
        return _copy(value, depth)
    return value


def fields_of(value: Any) -> dict[FieldPath, Any]:
    """Return the leaves of a value by their paths. One that cannot be walked is a single field."""
    with may_fail():  # The user's container may raise when it is read.
        fields = dict(leaves(value, bounded=True))
        if fields:
            return fields
    return {(): value}


def _copy(value: Any, depth: int) -> Any:
    kind = family(value)
    if kind == "image":
        return _copy_of_image(value)
    if isinstance(value, torch.Tensor):
        if value.numel() * value.itemsize > _LARGEST:
            return value
        return value.clone()
    if isinstance(value, np.ndarray):
        return _copy_of_array(value)
    if is_numbers(value):
        return copy.copy(value)
    if depth == _DEEPEST or is_referred_to(value, _WIDEST):
        return value

    copy_item = functools.partial(copy_of, depth=depth + 1)
    if kind == "other" and _is_a_record(value):
        clone = copy.copy(value)
        if clone is not value:  # The member of an enum is its own copy.
            vars(clone).update({name: copy_item(item) for name, item in vars(value).items()})
        return clone
    return copy_of_container(value, copy_item)


def _is_a_record(value: Any) -> bool:
    if hasattr(value, "__del__") or callable(value):  # A copy's end could close what the original holds.
        return False
    return isinstance(value, types.SimpleNamespace) or is_users_object(value)


def _copy_of_array(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return a copy that keeps any negative stride, since a collate fails on that."""
    if array.nbytes > _LARGEST:
        return array
    flipped = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    if not flipped:
        return array.copy("K")
    return np.flip(np.flip(array, flipped).copy("K"), flipped)


def _copy_of_image(image: Any) -> Any:
    """Return a copy of a PIL image. One that is yet to be decoded stays so: a broken file may raise only once."""
    file = getattr(image, "fp", None)
    if file is None or not getattr(image, "tile", None):
        return image.copy()
    position = file.tell()
    file.seek(0)
    contents = file.read()
    file.seek(position)
    clone = sys.modules["PIL.Image"].open(io.BytesIO(contents))
    if image.tell():
        clone.seek(image.tell())
    return clone
