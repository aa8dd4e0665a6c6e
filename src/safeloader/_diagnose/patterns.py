"""What shows only beside samples from elsewhere in the dataset. These functions load, so they run apart."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._checks.mismatch import Opinion, comparable, usual_of
from .._datasets import innermost, length, spread
from .._fields import Layout, Path, Trait, layout_of, read_out, trait_of, value_at
from .apart import load_again

_SURVEYED = 16


def keys_across(dataset: Any, like: Any, most: int) -> list[Any]:
    """Keys spread over a dataset, if a key `like` this one shows that it takes positions."""
    size = length(dataset)
    return spread(size, most) if size and type(like) is int else []


def survey(dataset: Any, like: Any, known: Sequence[Any]) -> list[tuple[Any, Layout]]:
    layouts = []
    for key in keys_across(dataset, like, _SURVEYED) or known[:_SURVEYED]:
        with contextlib.suppress(Exception):
            layouts.append((key, layout_of(read_out(load_again(dataset, key)))))
    return layouts


def opinion(
    dataset: Any, surveyed: Sequence[tuple[Any, Layout]], path: Path, batch: Sequence[tuple[Any, Trait]]
) -> Opinion | None:
    """What a survey says of a field on which `batch`, pairs of key and trait, disagrees."""
    in_batch = [key for key, _ in batch]
    others = [(key, comparable(layout[path])) for key, layout in surveyed if path in layout and key not in in_batch]
    everyone = [*others, *batch]
    votes = collections.Counter(trait for _, trait in (others if len(others) >= 3 else everyone))
    usual = _largest_part(dataset, everyone) or _full_window(dataset, everyone) or usual_of(votes)
    return Opinion(usual, len(votes)) if others else None


def _largest_part(dataset: Any, traits: Sequence[tuple[Any, Trait]]) -> Trait | None:
    """Where each part of a `ConcatDataset` agrees within itself, most samples set the rule."""
    parts: dict[int, tuple[int, set[Trait]]] = {}
    for key, trait in traits:
        inner = innermost(dataset, key)[0]
        parts.setdefault(id(inner), (length(inner) or 0, set()))[1].add(trait)
    if not 1 < len(parts) <= len(traits) / 2 or any(len(seen) > 1 for _, seen in parts.values()):
        return None
    weights: collections.Counter[Trait] = collections.Counter()
    for size, seen in parts.values():
        weights[seen.pop()] += size
    (first, most), *rest = weights.most_common(2)
    return first if not rest or most > rest[0][1] else None


def _full_window(dataset: Any, traits: Sequence[tuple[Any, Trait]]) -> Trait | None:
    """Windows that run off the end lose one row with each index, and may well be the majority."""
    if not all(type(key) is int and trait.shape for key, trait in traits):
        return None
    rows = {innermost(dataset, key)[1]: trait for key, trait in traits}
    full = rows[min(rows)]
    ends = [key + sum(trait.shape or ()) for key, trait in rows.items() if trait != full]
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


def bad_tail(dataset: Any, key: int, path: Path | None) -> Tail | None:
    """Is sample `key` one of a run at the end that is ever shorter at `path`, or, with no path, raises IndexError?"""
    size = length(dataset)
    if not size or not 0 < key < size:
        return None

    def shape(index: int) -> tuple[int, ...] | None:
        try:
            sample = load_again(dataset, index)
            return () if path is None else trait_of(value_at(sample, path)).shape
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
    return Tail(right, size, full[axis]) if shrinking else None
