"""What shows only beside samples from elsewhere in the dataset. These functions load, so they run in a child."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._checks.mismatch import Opinion
from .._core.census import FieldCensus
from .._core.datasets import innermost, length, spread
from .._core.fields import FieldPath, FieldType, Layout, layout_of, read_out, type_of, value_at
from .._core.foreign import may_fail
from .child import load_again

_FIRST_LOOK = 16

Survey = list[tuple[Any, Layout]]


def keys_across(dataset: Any, like: Any, most: int) -> list[Any]:
    """Keys spread over a dataset, if a key `like` this one shows that it takes positions."""
    size = length(dataset)
    return spread(size, most) if size and type(like) is int else []


def survey(dataset: Any, like: Any, known: Sequence[Any], send: Callable[[tuple[Any, Layout]], None]) -> None:
    """A first look may show that the samples are all alike. If not, it takes more to tell a rule from variety."""
    keys = keys_across(dataset, like, 4 * _FIRST_LOOK) or list(known)
    layouts: collections.Counter[Any] = collections.Counter()
    for part in (keys[start::4] for start in (0, 2, 1, 3)):
        for key in part:
            with may_fail():
                layout = layout_of(read_out(load_again(dataset, key)))
                layouts[tuple(layout.items())] += 1
                send((key, layout))
        if max(layouts.values(), default=0) >= _FIRST_LOOK - 1 >= layouts.total() - 1:
            return


def opinion(dataset: Any, surveyed: Survey, path: FieldPath, batch: Sequence[tuple[Any, FieldType]]) -> Opinion | None:
    """What a survey, or the dataset's own parts, say of a field on which `batch`, pairs of key and type, disagrees."""
    in_batch = {repr(key) for key, _ in batch}
    others = [(key, layout[path]) for key, layout in surveyed if path in layout and repr(key) not in in_batch]
    everyone = [*others, *batch]
    usual = _largest_part(dataset, everyone) or _full_window(dataset, everyone)
    if usual is None and others:
        return Opinion(FieldCensus.of(each for _, each in everyone).settle(each for _, each in batch))
    return usual and Opinion(usual)


def _largest_part(dataset: Any, field_types: Sequence[tuple[Any, FieldType]]) -> FieldType | None:
    """Where each part of a `ConcatDataset` agrees within itself, most samples set the rule."""
    parts: dict[int, tuple[int, set[FieldType]]] = {}
    for key, field_type in field_types:
        inner = innermost(dataset, key)[0]
        parts.setdefault(id(inner), (length(inner) or 0, set()))[1].add(field_type)
    if not 1 < len(parts) <= len(field_types) / 2 or any(len(seen) > 1 for _, seen in parts.values()):
        return None
    weights: collections.Counter[FieldType] = collections.Counter()
    for size, seen in parts.values():
        weights[seen.pop()] += size
    (first, most), *rest = weights.most_common(2)
    return first if not rest or most > rest[0][1] else None


def _full_window(dataset: Any, field_types: Sequence[tuple[Any, FieldType]]) -> FieldType | None:
    """Windows that run off the end lose one row with each index, and may well be the majority."""
    if not all(type(key) is int and field_type.shape for key, field_type in field_types):
        return None
    rows = {innermost(dataset, key)[1]: field_type for key, field_type in field_types}
    full = rows[min(rows)]
    ends = [key + sum(field_type.shape or ()) for key, field_type in rows.items() if field_type != full]
    return full if len(ends) > 1 and len(set(ends)) == 1 else None


class Tail(NamedTuple):
    """`__len__` says `claimed`, but only the first `right` samples are whole."""

    right: int
    claimed: int
    width: int | None

    def advice(self, dataset: Any) -> str:
        formula = f" (rows - {self.width} + 1)" if self.width and self.claimed - self.right == self.width - 1 else ""
        what = "run off the end of the data" if self.width else "lie past the end of the data"
        return (
            f"{type(dataset).__name__}.__len__ is too long: samples {self.right} to {self.claimed - 1} {what}; "
            f"it should return {self.right}{formula}, not {self.claimed}"
        )


def bad_tail(dataset: Any, key: int, path: FieldPath | None) -> Tail | None:
    """Is sample `key` one of a run at the end that is ever shorter at `path`, or, with no path, raises IndexError?"""
    size = length(dataset)
    if not size or not 0 < key < size:
        return None

    def shape(index: int) -> tuple[int, ...] | None:
        try:
            sample = load_again(dataset, index)
            return () if path is None else type_of(value_at(sample, path)).shape
        except IndexError:
            return None

    full = shape(0)
    if full is None or shape(key) == full or shape(size - 1) == full:
        return None
    right = bisect.bisect_left(range(key + 1), True, key=lambda index: shape(index) != full)
    tail = [shape(right + step) for step in spread(size - right, 6)]
    if path is None:
        return Tail(right, size, None) if not any(each is not None for each in tail) else None
    short = [each for each in tail if each is not None]
    if not short or any(len(each) != len(full) for each in short):
        return None
    axes = {axis for each in short for axis in range(len(full)) if each[axis] != full[axis]}
    if len(axes) != 1:
        return None
    axis = axes.pop()
    widths = [full[axis], *(each[axis] for each in short)]
    shrinking = all(later < earlier or later == 0 for earlier, later in itertools.pairwise(widths))
    has_fewer_channels = size - right == 1 and len(full) == 3 and full[axis] <= 4
    return Tail(right, size, full[axis]) if shrinking and not has_fewer_channels else None
