"""Where the batch is in a tensor.

One integer says it: row-major element `i` belongs to sample `(i // step) % size`. A reshape keeps `step`, which covers
folding time, heads or windows into the batch. When the evidence allows several places, a label holds a step for each,
and a fault counts only if it is one for all of them.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Shape = Sequence[int]


class Kind(enum.IntEnum):
    """In order of precedence, when tensors meet in an op that has no rule."""

    FIXED = 0  # made from constants alone
    LEARNED = 1  # made from parameters and constants
    ONE = 2  # made from one sample
    MIXED = 3  # samples were combined on purpose: a mean over the batch, a table of pairs
    LOST = 4
    BATCH = 5


class Origin(NamedTuple):
    """The op that put the batch where it is, or that picked one sample."""

    text: str
    line: str | None
    site: Any  # equal for ops that run within one call from Python
    scrambles: bool = False


class Label(NamedTuple):
    kind: Kind
    steps: frozenset[int] = frozenset()  # for ONE: the sample's number
    origin: Origin | None = None
    learned: bool = False  # it has passed through parameters
    lifted: bool = False  # it was given an axis of 1 since its last weights, so broadcasting is meant


FIXED, LEARNED = Label(Kind.FIXED), Label(Kind.LEARNED, learned=True)
MIXED, LOST = Label(Kind.MIXED), Label(Kind.LOST)


def inner(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def on_axes(shape: Shape, axes: Iterable[int]) -> Label:
    return Label(Kind.BATCH, frozenset(inner(shape, axis) for axis in axes))


def varies(shape: Shape, axis: int, step: int, size: int) -> bool:
    """Does moving along `axis` lead from one sample to another?"""
    low = inner(shape, axis)
    return shape[axis] > 1 and step % (low * shape[axis]) != 0 and low % (step * size) != 0


def axis_of(shape: Shape, step: int, size: int) -> int | None:
    """The one axis that holds the whole batch, perhaps folded with something else."""
    for axis in range(len(shape)):
        low = inner(shape, axis)
        if low and step % low == 0 and (low * shape[axis]) % (step * size) == 0:
            return axis
    return None


def moved(label: Label, size: int, before: Shape, after: Shape, place: Callable[[int], int | None]) -> Label:
    """The label after an op that takes each axis to `place(axis)`; None means that the op combines along it."""
    steps = set()
    for step in label.steps:
        axis = axis_of(before, step, size)
        if axis is None:
            return LOST
        target = place(axis)
        if target is None:
            return MIXED
        if not 0 <= target < len(after) or after[target] != before[axis] or 0 in after:
            return MIXED if 0 <= target < len(after) and after[target] < before[axis] else LOST
        steps.add(step // inner(before, axis) * inner(after, target))
    return label._replace(steps=frozenset(steps))


def merged(labels: Sequence[Label]) -> Label:
    """The label of what an op with no rule makes from these."""
    top = max(labels, key=lambda label: label.kind, default=FIXED)
    if top.kind >= Kind.LOST:
        return LOST
    if top.kind is Kind.ONE and any(label.kind is Kind.ONE and label.steps != top.steps for label in labels):
        return MIXED
    return top._replace(learned=any(label.learned for label in labels))


def agreed(labels: Sequence[Label]) -> Label:
    """The label of a result whose operands, already laid out as the result is, have these labels."""
    batches = [label for label in labels if label.kind is Kind.BATCH]
    if not batches:
        return merged(labels)
    steps = frozenset.intersection(*(label.steps for label in batches))
    if not steps:
        return MIXED
    learned = any(label.learned for label in labels)
    return batches[0]._replace(steps=steps, learned=learned, lifted=any(label.lifted for label in batches))
