"""The one search for the row at fault: which rows of a field hold a bad value, and which samples those rows are.

The loader uses it on what a custom collate returns, and the guard on the tensors of a failing step. Where the answer is
not certain it is None, since "unknown" is better than a wrong sample.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from .._core.arrays import as_numpy

Array = np.ndarray[Any, Any]

# Whoever made an array decides where the batch can be in it. The default collate puts it on the first axis, and a
# custom collate on either of the first two. A model may also fold it into the first axis, together with another.
Maker = Literal["default collate", "custom collate", "model"]


def bad_rows(is_bad: Any, size: int, made_by: Maker) -> list[int] | None:
    """Return the rows in which the boolean array or tensor `is_bad` is true, or None if its shape does not show them.

    `size` is the number of rows that the batch has.
    """
    mask = as_numpy(is_bad)
    if mask is None:
        return None
    choices = [_true_rows(view) for view in with_rows_first(mask, size, made_by)]
    if not choices:
        return None
    if made_by == "model" and size > 1:
        return _likeliest(choices, mask, size)
    if len(choices) > 1:
        return None
    return choices[0]


def with_rows_first(array: Array, size: int, made_by: Maker) -> list[Array]:
    """Return a view for each way in which `array` may hold `size` rows. The rows are on the first axis of each."""
    if size == 1:
        return [array[np.newaxis]]
    lengths = array.shape[:2]
    if made_by == "default collate":
        lengths = array.shape[:1]
    views = [np.moveaxis(array, axis, 0) for axis, length in enumerate(lengths) if length == size]
    if views or made_by != "model":
        return views
    if array.ndim == 0 or array.size == 0 or len(array) % size != 0:
        return []
    sample_by_sample = array.reshape(size, -1, *array.shape[1:])
    interleaved = array.reshape(-1, size, *array.shape[1:])
    return [sample_by_sample, np.moveaxis(interleaved, 1, 0)]


def _true_rows(mask: Array) -> list[int]:
    """Return the places on the first axis at which `mask` is true anywhere."""
    other_axes = tuple(range(1, mask.ndim))
    rows: list[int] = np.flatnonzero(mask.any(axis=other_axes)).tolist()
    return rows


def _likeliest(choices: list[list[int]], mask: Array, size: int) -> list[int] | None:
    """Return the choice with the fewest rows, since a wrong reading of the axes spreads one bad sample over many."""
    fewest = min(choices, key=len)
    if any(len(rows) == len(fewest) and rows != fewest for rows in choices):
        return None
    is_square = mask.shape[:2] == (size, size)
    if is_square and len(_true_rows(mask)) == size:
        return None  # One column may be a feature as well as a sample.
    return fewest


def samples_of(rows: Iterable[int | None], order: Sequence[int | None]) -> list[int] | None:
    """Return the sample that each of the rows has come from, or None unless that is known for all of them.

    `order` has an item for each row: its sample's place, or None. Under the default collate that is `range(size)`, and
    under any other it is what `rows.RowFinder` has proven.
    """
    places = []
    for row in rows:
        if row is None or row >= len(order):
            return None
        place = order[row]
        if place is None:
            return None
        places.append(place)
    return places
