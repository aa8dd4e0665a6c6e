"""What a value was like at one point of a replay, and whether that is odd beside the good samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.arrays import as_numpy
from .._core.faults import Aspect
from .._core.fields import FieldType, family, leaves, type_of
from .._core.user_code import may_fail
from .contents import Array

_MOST_LEAVES = 50
_MOST_ARRAYS = 4

Violates = Callable[[Any], bool] | None  # for a fault of values: does this array show it?


class ValueSummary(NamedTuple):
    """The first few arrays in a value, without their data. A value that holds no array counts as one itself."""

    field_types: tuple[FieldType, ...]
    violating: tuple[bool, ...]  # for a fault of values: which arrays show it
    value_range: str | None = None  # in words, for a fault of values in a single array

    def __str__(self) -> str:
        text = " and ".join(map(str, self.field_types))
        if self.value_range:
            return f"{text} with {self.value_range}"
        return text

    @property
    def size(self) -> int:
        """The number of values in all the arrays."""
        return sum(math.prod(field_type.shape or ()) for field_type in self.field_types)


def summarize(value: Any, violates: Violates, arrays_only: bool = False) -> ValueSummary | None:
    """Return the summary of a value. It is None if it cannot be read, or with `arrays_only` if it holds no array."""
    with may_fail():  # it may contain itself, or hold an image that does not decode
        first_leaves = itertools.islice(leaves(value), _MOST_LEAVES)
        arrays = [leaf for _, leaf in first_leaves if _is_array(leaf)]
        if arrays:
            return _summarize_arrays(arrays[:_MOST_ARRAYS], violates)
        if not arrays_only:
            return ValueSummary((type_of(value),), (False,))
    return None


def _is_array(value: Any) -> bool:
    return family(value) in ("tensor", "ndarray", "image") or type(value).__name__ in ("DataFrame", "Series")


def _summarize_arrays(arrays: Sequence[Any], violates: Violates) -> ValueSummary:
    field_types = tuple(map(_array_type, arrays))
    if violates is None:
        return ValueSummary(field_types, (False,) * len(arrays))

    numbers = [as_numpy(array) for array in arrays]
    violating = tuple(array is not None and violates(array) for array in numbers)
    if len(numbers) > 1:
        return ValueSummary(field_types, violating)
    return ValueSummary(field_types, violating, _range_text(numbers[0]))


def _array_type(array: Any) -> FieldType:
    if family(array) == "other":  # a table of pandas
        return FieldType(type(array).__name__, array.shape)
    return type_of(array)


def _range_text(array: Array | None) -> str | None:
    if array is None or not array.size or array.dtype.kind == "c":
        return None
    lowest, highest = array.min(), array.max()
    if math.isnan(lowest):
        return "NaN"
    return f"values from {lowest:.6g} to {highest:.6g}"


def properties(summary: ValueSummary, aspect: Aspect) -> dict[Any, Any]:
    """Return the properties of a value that bear on one kind of fault, by name."""
    found: dict[Any, Any] = {"count": len(summary.field_types)}
    for number, field_type in enumerate(summary.field_types):
        if aspect in ("shape", "raised") and field_type.shape is not None:
            found[number, "rank"] = len(field_type.shape)
            for axis, size in enumerate(field_type.shape):
                found[number, "axis", axis] = size
        if aspect in ("dtype", "type", "raised"):
            found[number, "dtype"] = field_type.dtype
        if aspect in ("type", "raised"):
            found[number, "kind"] = field_type.kind
        if aspect == "stride":
            found[number, "flipped"] = field_type.flipped
        if aspect == "values":
            found[number, "violating"] = summary.violating[number]
    return found


def is_odd(summary: ValueSummary | None, usual: Sequence[ValueSummary | None], aspect: Aspect) -> bool:
    """Return True if `summary` differs in a property on which all the `usual` ones agree."""
    theirs = [properties(other, aspect) for other in usual if other is not None]
    if summary is None or not theirs:
        return False

    ours = properties(summary, aspect)
    for name, value in theirs[0].items():
        is_shared = all(other.get(name) == value for other in theirs)
        if is_shared and ours.get(name) != value:
            return True
    return False
