"""Did the field that is at fault come from a given file?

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

from .._core.datasets import holdings, innermost, length
from .._core.faults import Fault
from .._core.fields import ARRAYS, LONGEST_RECORD, FieldPath, family, leaves, type_of
from .._core.foreign import may_fail
from .._schema.values import as_numpy
from . import contents, files, sources
from .contents import Array
from .sources import Source

_CONTAINERS = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".hdf5")
_MOST_PADDING = 4  # a field may be this many times as large as the array that it is made of


class Likeness(enum.IntEnum):
    NONE = 0
    SIZES = 1
    VALUES = 2


class Load(NamedTuple):
    """One load of a sample. If it has raised, `sample` is a good one that shows which fields there are, or None."""

    dataset: Any
    key: Any
    sample: Any
    error: BaseException | None = None
    has_other_reads: bool = False
    may_read_in_c: bool = True  # False in a replay, which sees such reads


def came_from(fault: Fault, source: Source, load: Load) -> bool:
    """True if the facts tie the fault to the one file of its own that the sample was seen to read."""
    held = _arrays_of(source)
    if load.error is not None and _was_given_to_the_failing_call(source, held, load.error):
        return True
    fields = _fields_of(load.sample)
    odd = fields.pop(fault.path, None) if _is_about_one_field(fault) else None
    if odd is None:
        return _fills_the_sample(source, held, list(fields.values()), load)
    if not held:
        return _is_large_enough(source, held, odd) and _fills_the_sample(source, held, [odd, *fields.values()], load)
    return any(_is_made_of(fault, odd, list(fields.values()), source, array, load) for array in held)


def is_another_fields(fault: Fault, source: Source, sample: Any) -> bool:
    """True if all that the file holds is more like the other fields than like the one at fault."""
    fields = _fields_of(sample)
    odd = fields.pop(fault.path, None) if _is_about_one_field(fault) else None
    held = _arrays_of(source) if odd is not None and fields else []
    if odd is None or not held:
        return False
    return all(_likeness(source, array, odd) < _best_likeness(source, array, [*fields.values()]) for array in held)


def _is_about_one_field(fault: Fault) -> bool:
    return fault.got is not None and fault.got.shape is not None


def _arrays_of(source: Source) -> list[Array]:
    return [] if source.member else contents.arrays_of(source.path)


def _fields_of(sample: Any) -> dict[FieldPath, Array]:
    fields = {}
    with may_fail():  # it may contain itself, or hold an image that does not decode
        for path, value in leaves(sample):
            if type_of(value).shape is not None and (array := as_numpy(value)) is not None:
                fields[path] = array
    return fields


def _is_bulky(array: Array) -> bool:
    """False for a label, a box or the like."""
    return array.size > LONGEST_RECORD


def _sizes(array: Array) -> list[int]:
    return sorted(size for size in array.shape if size != 1)


def _likeness(source: Source, array: Array, field: Array) -> Likeness:
    if contents.is_text(source.path) and 1 < field.size < array.size:
        is_quoted = np.isin(field[np.isfinite(field)], array.astype(field.dtype)).all()
        return Likeness.VALUES if is_quoted else Likeness.NONE
    if contents.is_same_data(array, field):
        return Likeness.VALUES
    if _is_bulky(field) and _sizes(array) == _sizes(field):
        return Likeness.SIZES
    return Likeness.NONE


def _best_likeness(source: Source, array: Array, fields: Sequence[Array]) -> Likeness:
    return max((_likeness(source, array, field) for field in fields), default=Likeness.NONE)


def _is_made_of(fault: Fault, odd: Array, others: list[Array], source: Source, array: Array, load: Load) -> bool:
    ours, theirs = _likeness(source, array, odd), _best_likeness(source, array, others)
    if ours < theirs:
        return False
    if fault.aspect == "values" and not np.isfinite(odd).all():
        return _explains_non_finite(array, odd, is_alone=not any(map(_is_bulky, others)))
    if ours == Likeness.VALUES or (ours == Likeness.SIZES and fault.aspect == "shape"):
        return True
    has_a_rival = ours == theirs and any(map(_is_bulky, others))
    if has_a_rival or not _is_large_enough(source, [array], odd):
        return False
    return not _has_other_data(load)


def _explains_non_finite(array: Array, odd: Array, is_alone: bool) -> bool:
    """True if the file has such values too, or has what a division, a root or a logarithm turns into them."""
    if not np.isfinite(array).all():
        return True
    spoiled = ~np.isfinite(odd)
    if spoiled.all():
        return is_alone and _is_bulky(array) and bool((array == array.flat[0]).all())
    if array.size != odd.size:
        return False
    return any(np.array_equal(spoiled.ravel(), cause.ravel()) for cause in (array < 0, array == 0, array <= 0))


def _is_large_enough(source: Source, held: Sequence[Array], field: Array) -> bool:
    """False for a label or a mean beside a large field. An image may be enlarged, and other files compressed."""
    if contents.is_text(source.path):
        return _size_of(source) >= field.size
    if not held or contents.is_image(source.path) or not _is_bulky(field):
        return True
    return any(_is_bulky(array) and array.size * _MOST_PADDING >= field.size for array in held)


def _size_of(source: Source) -> float:
    return os.path.getsize(source.path) if os.path.isfile(source.path) else math.inf


def _fills_the_sample(source: Source, held: Sequence[Array], fields: Sequence[Array], load: Load) -> bool:
    """True if the file is all that the sample's large fields can have come from."""
    bulky = list(filter(_is_bulky, fields))
    is_in_the_file = [any(_likeness(source, array, field) == Likeness.VALUES for array in held) for field in bulky]
    if bulky and load.error is None and all(is_in_the_file):
        return True
    if _has_other_data(load) or not all(_is_large_enough(source, held, field) for field in bulky):
        return False
    if held:
        return len(bulky) <= len(held)
    return len(bulky) <= 1 or (source.member is None and source.path.lower().endswith(_CONTAINERS))


def _was_given_to_the_failing_call(source: Source, held: Sequence[Array], error: BaseException) -> bool:
    given = files.from_frames(error)[1]
    if given is not None:
        return sources.same_file(given.path, source.path)
    arrays = contents.arrays_in(sources.failing_arguments(error)) if held else []
    return any(contents.is_same_data(array, other) for array in held for other in arrays)


def _has_other_data(load: Load) -> bool:
    """True if the sample's arrays may also come from memory, or from reads that were not seen."""
    if load.has_other_reads:
        return True
    part, place = innermost(load.dataset, load.key)
    if load.may_read_in_c and files.reads_in_c(part):
        return True
    size = length(part)
    return any(_has_an_array_for(value, place, size) for _, _, value in holdings(part) if value is not part)


def _has_an_array_for(store: Any, place: Any, size: int | None) -> bool:
    """True for a list, dict or array that has an array for each sample."""
    if type(store) not in (list, tuple, dict) and not isinstance(store, ARRAYS):
        return False
    with may_fail():  # it may have no length, or no such key
        if len(store) == size:
            item = next(iter(store.values())) if type(store) is dict else store[place]
            kinds = ("tensor", "ndarray", "image")
            shapes = [type_of(leaf).shape or () for _, leaf in leaves(item) if family(leaf) in kinds]
            return any(len(shape) > 1 or math.prod(shape) > 16 * LONGEST_RECORD for shape in shapes)
    return False
