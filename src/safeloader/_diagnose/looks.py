"""What a value looked like at one point of a replay, and whether that is odd beside the good samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._fields import Trait, family, leaves, trait_of
from .._findings import Aspect
from .._schema.values import as_numpy

_MOST_ARRAYS = 4


class Look(NamedTuple):
    traits: tuple[Trait, ...]
    violating: tuple[bool, ...]  # for a fault of values: which arrays show it
    span: str | None = None

    def __str__(self) -> str:
        return " and ".join(map(str, self.traits)) + (f" with {self.span}" if self.span else "")


def _is_array(value: Any) -> bool:
    return family(value) in ("tensor", "ndarray", "image") or type(value).__name__ in ("DataFrame", "Series")


def look_at(value: Any, violates: Callable[[Any], bool] | None, arrays_only: bool = False) -> Look | None:
    try:
        arrays = [leaf for _, leaf in itertools.islice(leaves(value), 50) if _is_array(leaf)][:_MOST_ARRAYS]
        if not arrays:
            return None if arrays_only else Look((trait_of(value),), (False,))
        traits = tuple(Trait(type(a).__name__, a.shape) if family(a) == "other" else trait_of(a) for a in arrays)
        if violates is None:
            return Look(traits, (False,) * len(arrays))
        numbers = [as_numpy(array) for array in arrays]
        violating = tuple(array is not None and violates(array) for array in numbers)
        only = numbers[0] if len(numbers) == 1 and numbers[0] is not None and numbers[0].size else None
        span = None if only is None or only.dtype.kind == "c" else f"values from {only.min():.6g} to {only.max():.6g}"
        return Look(traits, violating, "NaN" if span and "nan" in span else span)
    except Exception:
        return None


def facts(look: Look, aspect: Aspect) -> dict[Any, Any]:
    """The properties of a value that bear on one kind of fault."""
    found: dict[Any, Any] = {"count": len(look.traits)}
    for place, (trait, violating) in enumerate(zip(look.traits, look.violating)):
        if aspect in ("shape", "raised") and trait.shape is not None:
            found[place, "rank"] = len(trait.shape)
            found |= {(place, "axis", axis): size for axis, size in enumerate(trait.shape)}
        if aspect in ("dtype", "type", "raised"):
            found[place, "dtype"] = trait.dtype
        if aspect in ("type", "raised"):
            found[place, "kind"] = trait.kind
        if aspect == "stride":
            found[place, "flipped"] = trait.flipped
        if aspect == "values":
            found[place, "violating"] = violating
    return found


def is_odd(look: Look | None, goods: Sequence[Look | None], aspect: Aspect) -> bool:
    """True if `look` differs in something that the good samples share."""
    theirs = [facts(good, aspect) for good in goods if good is not None]
    if look is None or not theirs:
        return False
    shared = {name: value for name, value in theirs[0].items() if all(other.get(name) == value for other in theirs)}
    ours = facts(look, aspect)
    return any(ours.get(name) != value for name, value in shared.items())
