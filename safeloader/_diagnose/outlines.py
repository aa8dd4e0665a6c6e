"""What a value was like at one point of a replay, and whether that is odd beside the good samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.faults import Aspect
from .._core.fields import FieldPath, FieldType, family, leaves, type_of
from .._core.summary import FieldSummary, numbers_of, summarize
from .._core.user_code import may_fail

_MOST_LEAVES = 50
_MOST_ARRAYS = 4

Violates = Callable[[Any], bool] | None  # for a fault of values: does this array show it?


class Outline(NamedTuple):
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


def arrays_by_path(value: Any) -> dict[FieldPath, Any]:
    """Return the first few arrays, images and tables in a value. There are none if it cannot be walked."""
    with may_fail():  # it may contain itself
        first_leaves = itertools.islice(leaves(value), _MOST_LEAVES)
        arrays = [(path, leaf) for path, leaf in first_leaves if _is_array(leaf)]
        return dict(arrays[:_MOST_ARRAYS])
    return {}


def _is_array(value: Any) -> bool:
    return family(value) in ("tensor", "ndarray", "image") or type(value).__name__ in ("DataFrame", "Series")


def outline_of(value: Any, violates: Violates = None) -> Outline | None:
    """Return the outline of a value, or None if it cannot be read. Its numbers are read only for `violates`."""
    with may_fail():  # it may hold an image that does not decode
        arrays = list(arrays_by_path(value).values())
        if not arrays:
            return Outline((type_of(value),), (False,))
        return _outline_of_arrays(arrays, violates)
    return None


def _outline_of_arrays(arrays: Sequence[Any], violates: Violates) -> Outline:
    field_types = tuple(map(_array_type, arrays))
    if violates is None:
        return Outline(field_types, (False,) * len(arrays))

    violating = tuple(numbers is not None and violates(numbers) for numbers in map(numbers_of, arrays))
    if len(arrays) > 1:
        return Outline(field_types, violating)
    return Outline(field_types, violating, _values_text(summarize(arrays[0])))


def _array_type(array: Any) -> FieldType:
    if family(array) == "other":  # a table of pandas
        return FieldType(type(array).__name__, array.shape)
    return type_of(array)


def _values_text(summary: FieldSummary) -> str | None:
    """Return the range in the words by which `_report/contents.py` finds it, to keep it out of a saved report."""
    if summary.nan is not None:
        return "NaN"
    if summary.infinite is not None:
        return "infinity"
    if summary.lowest is None:
        return None
    return f"values from {summary.lowest:.6g} to {summary.highest:.6g}"


def properties(outline: Outline, aspect: Aspect) -> dict[Any, Any]:
    """Return the properties of a value that bear on one kind of fault, by name."""
    found: dict[Any, Any] = {"count": len(outline.field_types)}
    for number, field_type in enumerate(outline.field_types):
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
            found[number, "violating"] = outline.violating[number]
    return found


def is_odd(outline: Outline | None, usual: Sequence[Outline | None], aspect: Aspect) -> bool:
    """Return True if `outline` differs in a property on which all the `usual` ones agree."""
    theirs = [properties(other, aspect) for other in usual if other is not None]
    if outline is None or not theirs:
        return False

    ours = properties(outline, aspect)
    for name, value in theirs[0].items():
        is_shared = all(other.get(name) == value for other in theirs)
        if is_shared and ours.get(name) != value:
            return True
    return False
