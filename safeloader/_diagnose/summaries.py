"""What a value looked like at one point of a replay, and whether that is odd beside the good samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.faults import Aspect
from .._core.fields import FieldType, family, leaves, type_of
from .._core.foreign import may_fail
from .._schema.values import as_numpy

_MOST_ARRAYS = 4


class ValueSummary(NamedTuple):
    field_types: tuple[FieldType, ...]
    violating: tuple[bool, ...]  # for a fault of values: which arrays show it
    span: str | None = None

    def __str__(self) -> str:
        return " and ".join(map(str, self.field_types)) + (f" with {self.span}" if self.span else "")


def _is_array(value: Any) -> bool:
    return family(value) in ("tensor", "ndarray", "image") or type(value).__name__ in ("DataFrame", "Series")


def summarize(value: Any, violates: Callable[[Any], bool] | None, arrays_only: bool = False) -> ValueSummary | None:
    with may_fail():
        arrays = [leaf for _, leaf in itertools.islice(leaves(value), 50) if _is_array(leaf)][:_MOST_ARRAYS]
        if not arrays:
            return None if arrays_only else ValueSummary((type_of(value),), (False,))
        field_types = tuple(
            FieldType(type(a).__name__, a.shape) if family(a) == "other" else type_of(a) for a in arrays
        )
        if violates is None:
            return ValueSummary(field_types, (False,) * len(arrays))
        numbers = [as_numpy(array) for array in arrays]
        violating = tuple(array is not None and violates(array) for array in numbers)
        only = numbers[0] if len(numbers) == 1 and numbers[0] is not None and numbers[0].size else None
        span = None if only is None or only.dtype.kind == "c" else f"values from {only.min():.6g} to {only.max():.6g}"
        return ValueSummary(field_types, violating, "NaN" if span and "nan" in span else span)
    return None


def facts(look: ValueSummary, aspect: Aspect) -> dict[Any, Any]:
    """The properties of a value that bear on one kind of fault."""
    found: dict[Any, Any] = {"count": len(look.field_types)}
    for place, (field_type, violating) in enumerate(zip(look.field_types, look.violating)):
        if aspect in ("shape", "raised") and field_type.shape is not None:
            found[place, "rank"] = len(field_type.shape)
            found |= {(place, "axis", axis): size for axis, size in enumerate(field_type.shape)}
        if aspect in ("dtype", "type", "raised"):
            found[place, "dtype"] = field_type.dtype
        if aspect in ("type", "raised"):
            found[place, "kind"] = field_type.kind
        if aspect == "stride":
            found[place, "flipped"] = field_type.flipped
        if aspect == "values":
            found[place, "violating"] = violating
    return found


def is_odd(look: ValueSummary | None, goods: Sequence[ValueSummary | None], aspect: Aspect) -> bool:
    """True if `look` differs in something that the good samples share."""
    theirs = [facts(good, aspect) for good in goods if good is not None]
    if look is None or not theirs:
        return False
    shared = {name: value for name, value in theirs[0].items() if all(other.get(name) == value for other in theirs)}
    ours = facts(look, aspect)
    return any(ours.get(name) != value for name, value in shared.items())
