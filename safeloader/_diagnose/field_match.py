"""Deciding whether the field at fault has come from a given file.

A sample that reads one file may have other fields from memory, from another thread or from a library that reads in C.
So the file's contents are compared with each field.
"""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import as_numpy
from .._core.datasets import holdings, length
from .._core.evidence import Source, same_file
from .._core.faults import Fault
from .._core.fields import ARRAYS, LONGEST_RECORD, FieldPath, family, leaves, type_of
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from . import contents, files, sources
from .contents import Array

_CONTAINERS = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".hdf5")  # one may hold several fields
_MOST_PADDING = 4  # a field may be this many times as large as the array that it is made of
_LONGEST_LABEL = 16 * LONGEST_RECORD  # a longer vector in the dataset's memory is data


class Load(NamedTuple):
    """One load of a sample. If it has raised, `sample` is a good one that shows which fields there are, or None."""

    dataset: Any
    key: Any
    sample: Any
    error: BaseException | None = None
    has_other_reads: bool = False  # other threads opened files meanwhile
    may_read_in_c: bool = True  # False in a replay, which sees such reads


class _Likeness(enum.IntEnum):
    """What an array in a file has in common with a field."""

    NONE = 0
    SIZES = 1
    VALUES = 2


def came_from(fault: Fault, source: Source, load: Load) -> bool:
    """Return True if the facts tie the fault to the one file of its own that the sample was seen to read."""
    stored = _arrays_of(source)
    if load.error is not None and _was_given_to_the_failing_call(source, stored, load.error):
        return True

    odd, others = _odd_and_other_fields(fault, load.sample)
    if odd is None:
        return _fills_the_sample(source, stored, others, load)
    if not stored:
        return _is_large_enough(source, stored, odd) and _fills_the_sample(source, stored, [odd, *others], load)
    return any(_is_made_of(fault, odd, others, source, array, load) for array in stored)


def belongs_to_another_field(fault: Fault, source: Source, sample: Any) -> bool:
    """Return True if all that the file holds is more like the other fields than like the one at fault."""
    odd, others = _odd_and_other_fields(fault, sample)
    if odd is None or not others:
        return False
    stored = _arrays_of(source)
    if not stored:
        return False
    return all(_likeness(source, array, odd) < _best_likeness(source, array, others) for array in stored)


def _arrays_of(source: Source) -> list[Array]:
    """Return the arrays in a file. A member of an archive is not read."""
    if source.member:
        return []
    return contents.arrays_of(source.path)


def _odd_and_other_fields(fault: Fault, sample: Any) -> tuple[Array | None, list[Array]]:
    """Return the numbers of the field at fault, if it is one array, and those of the sample's other fields."""
    fields: dict[FieldPath, Array | None] = {}
    with may_fail():  # it may contain itself, or hold an image that does not decode
        for path, value in leaves(sample):
            if type_of(value).shape is not None:
                fields[path] = as_numpy(value)

    odd = None
    if fault.got is not None and fault.got.shape is not None:
        odd = fields.pop(fault.path, None)
    return odd, [array for array in fields.values() if array is not None]


def _is_large(array: Array) -> bool:
    """Return False for a label, a box or the like."""
    return array.size > LONGEST_RECORD


def _sizes(array: Array) -> list[int]:
    """Return the part of a shape that a transposition or a new axis leaves as it is."""
    return sorted(size for size in array.shape if size != 1)


def _likeness(source: Source, array: Array, field: Array) -> _Likeness:
    if contents.is_text(source.path) and 1 < field.size < array.size:
        # A text has other numbers too, so it is enough that the field's are among them.
        finite = field[np.isfinite(field)]
        if np.isin(finite, array.astype(field.dtype)).all():
            return _Likeness.VALUES
        return _Likeness.NONE

    if contents.is_same_data(array, field):
        return _Likeness.VALUES
    if _is_large(field) and _sizes(array) == _sizes(field):
        return _Likeness.SIZES
    return _Likeness.NONE


def _best_likeness(source: Source, array: Array, fields: Sequence[Array]) -> _Likeness:
    return max((_likeness(source, array, field) for field in fields), default=_Likeness.NONE)


def _is_made_of(fault: Fault, odd: Array, others: list[Array], source: Source, array: Array, load: Load) -> bool:
    """Return True if the `odd` field, and none of the `others`, was made of this array of the file."""
    like_the_odd = _likeness(source, array, odd)
    like_another = _best_likeness(source, array, others)
    if like_the_odd < like_another:
        return False

    is_alone = not any(map(_is_large, others))
    if fault.aspect == "values" and not np.isfinite(odd).all():
        return _explains_non_finite(array, odd, is_alone)
    if like_the_odd == _Likeness.VALUES:
        return True
    if like_the_odd == _Likeness.SIZES and fault.aspect == "shape":
        return True

    # Nothing in the array points to the odd field, so all else must be ruled out.
    if like_the_odd == like_another and not is_alone:
        return False
    return _is_large_enough(source, [array], odd) and not _has_other_data(load)


def _explains_non_finite(array: Array, odd: Array, is_alone: bool) -> bool:
    """Return True if the file has such values too, or has what a division, a root or a logarithm turns into them."""
    if not np.isfinite(array).all():
        return True

    non_finite = ~np.isfinite(odd)
    if non_finite.all():
        # A constant array becomes all NaN when it is divided by its spread.
        return is_alone and _is_large(array) and bool((array == array.flat[0]).all())
    if array.size != odd.size:
        return False
    return any(np.array_equal(non_finite.ravel(), cause.ravel()) for cause in (array < 0, array == 0, array <= 0))


def _is_large_enough(source: Source, stored: Sequence[Array], field: Array) -> bool:
    """Return False for a file with a label or a mean beside a large field. An image may have been enlarged."""
    if contents.is_text(source.path):
        if not os.path.isfile(source.path):
            return True
        return os.path.getsize(source.path) >= field.size
    if not stored or contents.is_image(source.path) or not _is_large(field):
        return True
    return any(array.size * _MOST_PADDING >= field.size for array in stored if _is_large(array))


def _fills_the_sample(source: Source, stored: Sequence[Array], fields: Sequence[Array], load: Load) -> bool:
    """Return True if the file is all that the sample's large fields can have come from."""
    large = list(filter(_is_large, fields))
    if large and load.error is None:
        if all(_has_the_values(source, stored, field) for field in large):
            return True

    if _has_other_data(load):
        return False
    if not all(_is_large_enough(source, stored, field) for field in large):
        return False
    if stored:
        return len(large) <= len(stored)
    if len(large) <= 1:
        return True
    return source.member is None and source.path.lower().endswith(_CONTAINERS)


def _has_the_values(source: Source, stored: Sequence[Array], field: Array) -> bool:
    return any(_likeness(source, array, field) == _Likeness.VALUES for array in stored)


def _was_given_to_the_failing_call(source: Source, stored: Sequence[Array], error: BaseException) -> bool:
    """Return True if the call that raised had the file, or one of its arrays, as an argument."""
    given = files.from_frames(error).given
    if given is not None:
        return same_file(given.path, source.path)
    if not stored:
        return False
    return contents.share_data(stored, contents.arrays_in(sources.failing_arguments(error)))


def _has_other_data(load: Load) -> bool:
    """Return True if the sample's arrays may also come from memory, or from reads that were not seen."""
    if load.has_other_reads:
        return True
    dataset, key = innermost(load.dataset, load.key)
    if load.may_read_in_c and files.reads_in_c(dataset):
        return True
    size = length(dataset)
    return any(_has_an_array_for(value, key, size) for _, _, value in holdings(dataset) if value is not dataset)


def _has_an_array_for(store: Any, key: Any, size: int | None) -> bool:
    """Return True for a list, dict or array that has an array for each of the dataset's `size` samples."""
    if type(store) not in (list, tuple, dict) and not isinstance(store, ARRAYS):
        return False

    with may_fail():  # an array may have no length, the user's key may be no index, and an item may contain itself
        if len(store) != size:
            return False
        if type(store) is dict:
            item = next(iter(store.values()))
        else:
            item = store[key]
        return any(_is_more_than_a_label(leaf) for _, leaf in leaves(item))
    return False


def _is_more_than_a_label(value: Any) -> bool:
    if family(value) not in ("tensor", "ndarray", "image"):
        return False
    shape = type_of(value).shape or ()
    return len(shape) > 1 or math.prod(shape) > _LONGEST_LABEL
