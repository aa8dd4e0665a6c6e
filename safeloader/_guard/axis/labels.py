"""Where the batch is in a tensor.

One integer says it: row-major element `i` belongs to sample `(i // step) % size`. A reshape keeps `step`, which covers
folding time, heads or windows into the batch. When the evidence allows several places, a label holds a step for each,
and a fault counts only if it is one for all of them. A step that cannot be followed is dropped, and the others live on.
The likeliest is the exception: when it goes, the batch was probably mixed on purpose, and the others would be wrong.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.frames import users_line

Shape = Sequence[int]


class Kind(enum.IntEnum):
    """In order of precedence, when tensors meet in an op that has no rule."""

    FIXED = 0  # made from constants alone
    LEARNED = 1  # made from parameters and constants
    ONE = 2  # made from one sample
    MIXED = 3  # samples were combined on purpose: a mean over the batch, a table of pairs
    LOST = 4  # with no origin, it has come from outside the call: as an input if `assumed`, else as a constant
    BATCH = 5


class Origin(NamedTuple):
    """The op that put the batch where it is, picked one sample, or lost the axis."""

    text: str
    callers: tuple[tuple[str, int, str], ...]  # the file, line number and function of each, innermost first
    site: Any  # the Python call that issued this op. The ops of one composite call share it.
    scrambles: bool = False

    @property
    def line(self) -> str | None:
        """The user's line. It is read from its file only for a finding."""
        return users_line(self.callers)


class Label(NamedTuple):
    kind: Kind
    steps: frozenset[int] = frozenset()  # for ONE: the sample's number
    origin: Origin | None = None
    learned: bool = False  # it has passed through parameters
    lifted: bool = False  # it was given an axis of 1 since its last weights, so broadcasting is meant
    likeliest: int = 0  # one of `steps`
    assumed: bool = False  # only its size says that it is the batch
    copied: bool = False  # each sample has been repeated


FIXED, LEARNED = Label(Kind.FIXED), Label(Kind.LEARNED, learned=True)
MIXED, LOST, INPUT = Label(Kind.MIXED), Label(Kind.LOST), Label(Kind.LOST, assumed=True)


def inner(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def at_steps(steps: Sequence[int]) -> Label:
    """The first is the likeliest."""
    return Label(Kind.BATCH, frozenset(steps), likeliest=steps[0] if steps else 0)


def on_axes(tensor: torch.Tensor, axes: Iterable[int]) -> Label:
    """The batch comes first in memory, unless the tensor has been transposed and then copied."""
    return at_steps([inner(tensor.shape, axis) for axis in sorted(axes, key=lambda axis: -tensor.stride()[axis])])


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


def moved(
    label: Label, size: int, before: Shape, after: Shape, place: Callable[[int], int | None], tiles: bool = False
) -> Label:
    """The label after an op that takes each axis to `place(axis)`; None means that the op combines along it.

    `tiles` means that an axis which has grown holds whole copies of what it held.
    """

    def follow(step: int) -> int | Label:
        axis = axis_of(before, step, size)
        if axis is None:
            return LOST
        target = place(axis)
        if target is None:
            return MIXED
        if not 0 <= target < len(after) or 0 in after:
            return LOST
        if after[target] != before[axis] and not tiles:
            return MIXED if after[target] < before[axis] else LOST
        return step // inner(before, axis) * inner(after, target)

    likeliest = follow(label.likeliest)
    if isinstance(likeliest, Label):
        return likeliest
    steps = frozenset(step for step in map(follow, label.steps) if isinstance(step, int))
    return label._replace(steps=steps, likeliest=likeliest)


def spared(label: Label, size: int, shape: Shape, axes: Iterable[int]) -> Label:
    """The label without the steps for which a layer that combines along `axes` would be at fault, if any are left."""
    axes = list(axes)
    steps = frozenset(step for step in label.steps if not any(varies(shape, axis, step, size) for axis in axes))
    if label.kind is not Kind.BATCH or not steps:
        return label
    if label.likeliest in steps:
        return label._replace(steps=steps)
    return label._replace(steps=steps, likeliest=max(steps), assumed=True)


def merged(labels: Sequence[Label]) -> Label:
    """The label of what an op with no rule makes from these."""
    top = max(labels, key=lambda label: label.kind, default=FIXED)
    if top.kind is Kind.BATCH:
        return LOST
    inside = [label for label in labels if label.kind is not Kind.LOST or label.origin is not None]
    if top.kind is Kind.LOST and max((label.kind for label in inside), default=None) is Kind.ONE:
        return (one := merged(inside))._replace(assumed=one.kind is Kind.ONE)
    if top.kind >= Kind.MIXED:
        origin = next((label.origin for label in labels if is_astray(label)), None)
        return Label(top.kind, origin=origin, assumed=origin is None and INPUT in labels)
    if top.kind is Kind.ONE and any(label.kind is Kind.ONE and label.steps != top.steps for label in labels):
        return MIXED
    return top._replace(learned=any(label.learned for label in labels))


def is_astray(label: Label) -> bool:
    """It was made from the batch, whose axis is no longer known."""
    return label.kind in (Kind.MIXED, Kind.LOST) and label.origin is not None


def agreed(labels: Sequence[Label]) -> Label:
    """The label of a result whose operands, already laid out as the result is, have these labels."""
    batches = [label for label in labels if label.kind is Kind.BATCH]
    if not batches:
        return merged(labels)
    steps = frozenset.intersection(*(label.steps for label in batches))
    likeliest = next((label.likeliest for label in batches if label.likeliest in steps), None)
    if likeliest is None:
        return MIXED
    return batches[0]._replace(
        steps=steps,
        likeliest=likeliest,
        learned=any(label.learned for label in labels),
        lifted=any(label.lifted for label in batches),
        assumed=all(label.assumed for label in batches),
        copied=all(label.copied for label in batches),
    )
