"""Reading a field whatever holds it, and finding the image that a mask or boxes belong to."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.arrays import as_numpy
from ..._core.fields import ARRAYS, FieldPath, family, type_of
from ..._core.summary import numbers_of
from ..._core.user_code import may_fail
from ..axes import guessed_axes
from .base import Field

Numbers = np.ndarray[Any, Any]
Shape = tuple[int, ...]

_SMALLEST_PLANE = 16  # A smaller matrix that is not declared is rather an affine, or some boxes.


def numbers_in(value: Any) -> Numbers | None:
    """Return the numbers of an array, a PIL image or nested lists, or None if they cannot be read."""
    if not isinstance(value, (list, tuple)):
        return numbers_of(value)
    with may_fail():  # The rows may differ in length.
        return as_numpy(value)
    return None


def shape_of(value: Any) -> Shape | None:
    """Return the shape of an array, a PIL image or nested lists, or None if it has none."""
    if isinstance(value, ARRAYS) or family(value) == "image":
        return type_of(value).shape
    numbers = numbers_in(value)
    if numbers is None:
        return None
    return tuple(numbers.shape)


def undeclared_images(field: Field) -> dict[FieldPath, Shape]:
    """Return the shapes of the sample's fields that have no kind, and look like an image, a volume or a video."""
    images = {}
    for path, value in field.fields.items():
        if path in field.kinds or family(value) not in ("tensor", "ndarray", "image"):
            continue
        shape = shape_of(value)
        if shape is None or guessed_axes(shape) is None:
            continue
        if family(value) == "image" or _is_image_like(path, shape):
            images[path] = shape
    return images


def _is_image_like(path: FieldPath, shape: Shape) -> bool:
    """Return True if it has channels. Else it may be features, unless it comes first or is named as an image."""
    if len(shape) > 2 and (shape[0] in (1, 3) or shape[-1] in (1, 3)):
        return True
    if min(shape[-2:]) < _SMALLEST_PLANE:
        return False
    return path[-1:] in ((0,), ("image",), ("img",), ("pixel_values",))


def height_and_width(shape: Shape) -> tuple[int, int] | None:
    """Return the size of an image or of a video's frames, or None if the shape does not show it."""
    axes = guessed_axes(shape)
    if axes is None or "D" in axes:
        return None
    return shape[axes.index("H")], shape[axes.index("W")]
