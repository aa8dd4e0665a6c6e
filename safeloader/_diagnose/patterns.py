"""Finding what shows only beside samples from elsewhere in the dataset: the usual layout, and a bad tail.

`survey` and `bad_tail` load samples, so they are run in a child.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._checks.mismatch import Opinion
from .._core.census import FieldCensus
from .._core.datasets import length, spread
from .._core.fields import FieldPath, FieldType, Layout, layout_of, read_out, type_of, value_at
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from .child import load_again

_SAMPLES_IN_A_ROUND = 16
_ROUNDS = (0, 2, 1, 3)  # each takes every fourth key from this one on, so each covers the whole dataset
_TAIL_SAMPLES = 6

Survey = list[tuple[Any, Layout]]  # keys, each with its sample's layout
_KeyedTypes = Sequence[tuple[Any, FieldType]]  # keys, each with the type of one field of its sample


def keys_across(dataset: Any, example_key: Any, most: int) -> list[Any]:
    """Return keys that are spread over a dataset. There are none unless `example_key` shows that it takes positions."""
    size = length(dataset)
    if not size or type(example_key) is not int:
        return []
    return spread(size, most)


def survey(
    dataset: Any, example_key: Any, known_good: Sequence[Any], send: Callable[[tuple[Any, Layout]], None]
) -> None:
    """Send the layouts of samples from all over the dataset, each with its key.

    One round may show that they are all alike. If not, it takes more to tell a rule from variety.
    """
    keys = keys_across(dataset, example_key, len(_ROUNDS) * _SAMPLES_IN_A_ROUND)
    if not keys:
        keys = list(known_good)

    counts: collections.Counter[Any] = collections.Counter()
    for start in _ROUNDS:
        for key in keys[start :: len(_ROUNDS)]:
            layout = _layout_if_it_loads(dataset, key)
            if layout is not None:
                counts[tuple(layout.items())] += 1
                send((key, layout))

        all_but_one_agree = max(counts.values(), default=0) >= _SAMPLES_IN_A_ROUND - 1
        if all_but_one_agree and counts.total() <= _SAMPLES_IN_A_ROUND:
            return


def _layout_if_it_loads(dataset: Any, key: Any) -> Layout | None:
    with may_fail():  # a sample that raises has no say
        return layout_of(read_out(load_again(dataset, key)))
    return None


def opinion(dataset: Any, surveyed: Survey, path: FieldPath, batch: _KeyedTypes) -> Opinion | None:
    """Return what a survey, or the dataset's own parts, say of a field on which the samples of a batch disagree."""
    in_batch = {repr(key) for key, _ in batch}
    others = [(key, layout[path]) for key, layout in surveyed if path in layout and repr(key) not in in_batch]
    everyone = [*others, *batch]

    for rule in (_type_of_the_largest_parts, _type_of_a_full_window):
        usual = rule(dataset, everyone)
        if usual is not None:
            return Opinion(usual)

    holds_every_sample = bool(surveyed) and len(in_batch) == length(dataset)
    if not others and not holds_every_sample:
        return None
    census = FieldCensus.of(field_type for _, field_type in everyone)
    return Opinion(census.settle(field_type for _, field_type in batch))


def _type_of_the_largest_parts(dataset: Any, keyed_types: _KeyedTypes) -> FieldType | None:
    """Return the type that most samples have, where each part of a `ConcatDataset` agrees within itself."""
    sizes: dict[int, int] = {}
    types: dict[int, FieldType] = {}
    for key, field_type in keyed_types:
        part, _ = innermost(dataset, key)
        sizes[id(part)] = length(part) or 0
        if types.setdefault(id(part), field_type) != field_type:
            return None

    # With too few samples of each part, their agreement says nothing.
    if not 1 < len(types) <= len(keyed_types) / 2:
        return None

    totals: collections.Counter[FieldType] = collections.Counter()
    for part_id, field_type in types.items():
        totals[field_type] += sizes[part_id]
    (usual, most), *runners_up = totals.most_common(2)
    if any(total == most for _, total in runners_up):
        return None
    return usual


def _type_of_a_full_window(dataset: Any, keyed_types: _KeyedTypes) -> FieldType | None:
    """Return the first sample's type, if the others are windows that run off the end. They may well be the majority.

    Such windows lose one row with each index, so for all of them the index and the sizes have the same sum.
    """
    if not all(type(key) is int and field_type.shape for key, field_type in keyed_types):
        return None
    by_index = {innermost(dataset, key)[1]: field_type for key, field_type in keyed_types}
    full = by_index[min(by_index)]
    sums = [index + sum(field_type.shape or ()) for index, field_type in by_index.items() if field_type != full]
    if len(sums) > 1 and len(set(sums)) == 1:
        return full
    return None


class Tail(NamedTuple):
    """The end of a dataset whose `__len__` says `claimed`, though only the first `right` samples are whole."""

    right: int
    claimed: int
    width: int | None  # of a whole window; None if the samples of the tail raise IndexError

    def advice(self, dataset: Any) -> str:
        """Return the help line, which says what `__len__` should return."""
        problem = "lie past the end of the data"
        formula = ""
        if self.width:
            problem = "run off the end of the data"
            if self.right == self.claimed - self.width + 1:
                formula = f" (rows - {self.width} + 1)"
        return (
            f"{type(dataset).__name__}.__len__ is too long: samples {self.right} to {self.claimed - 1} {problem}; "
            f"it should return {self.right}{formula}, not {self.claimed}"
        )


def bad_tail(dataset: Any, key: int, path: FieldPath | None) -> Tail | None:
    """Return the run of samples at the end that `key` is one of, if there is such a run.

    Its samples get ever shorter at `path`. With no path, they all raise IndexError.
    """
    size = length(dataset)
    if not size or not 0 < key < size:
        return None

    shape_of = functools.partial(_shape_of, dataset, path)
    full = shape_of(0)
    if full is None or shape_of(key) == full or shape_of(size - 1) == full:
        return None

    right = bisect.bisect_left(range(key + 1), True, key=lambda index: shape_of(index) != full)
    tail = [shape_of(right + offset) for offset in spread(size - right, _TAIL_SAMPLES)]
    loaded = [shape for shape in tail if shape is not None]
    if path is None:
        if loaded:
            return None
        return Tail(right, size, None)

    axis = _shrinking_axis(full, loaded)
    if axis is None:
        return None
    is_one_image_with_fewer_channels = size - right == 1 and len(full) == 3 and full[axis] <= 4
    if is_one_image_with_fewer_channels:
        return None
    return Tail(right, size, full[axis])


def _shape_of(dataset: Any, path: FieldPath | None, index: int) -> tuple[int, ...] | None:
    """Return the shape of a sample's field, or () with no path. It is None if the load raises IndexError."""
    try:
        sample = load_again(dataset, index)
        if path is None:
            return ()
        return type_of(value_at(sample, path)).shape
    except IndexError:
        return None


def _shrinking_axis(full: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> int | None:
    """Return the one axis in which `shapes` differ from `full`, if it gets shorter with each until it is empty."""
    if any(len(shape) != len(full) for shape in shapes):
        return None
    axes = {axis for shape in shapes for axis in range(len(full)) if shape[axis] != full[axis]}
    if len(axes) != 1:
        return None

    axis = axes.pop()
    widths = [shape[axis] for shape in (full, *shapes)]
    if all(later < earlier or later == 0 for earlier, later in itertools.pairwise(widths)):
        return axis
    return None
