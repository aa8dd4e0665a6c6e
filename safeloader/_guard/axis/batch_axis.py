"""Where the batch is in a tensor, and the arithmetic of following it.

One integer says it. Count the tensor's elements in row-major order. The *spacing* is how many of them in a row belong
to one sample, so that element `i` belongs to sample `(i // spacing) % size`. For a batch of 4 samples:

    [4, 3, 5]   batch first              spacing 15
    [3, 4, 5]   time first               spacing 5
    [12, 5]     either one, flattened    spacing 15 or 5, as before

A reshape keeps the spacing, which covers folding time, heads or windows into the batch. The spacing depends on the
shape alone. A *stride*, as in torch, is a distance in memory, and equals it only in a contiguous tensor.

When the evidence allows several places, a `BatchAxis` holds a spacing for each, and a misread counts only if it is one
for all of them. A spacing that cannot be followed is dropped, and the others live on. The likeliest is the exception:
when it goes, the batch was probably mixed on purpose, and the others would be wrong.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ..._core.frames import users_line
from ..stack import CallSite, SourceLine

Shape = Sequence[int]

Destinations = Sequence[int | None]
"""For each axis of an operand, the axis of the result that it becomes, or else `COMBINED` or `UNKNOWN`."""

COMBINED = None  # the op combines or rearranges values along this axis
UNKNOWN = -1  # what the op does with this axis is not known


class Kind(enum.IntEnum):
    """What a tensor is made from. When tensors meet in an op that has no rule, the highest kind decides."""

    CONSTANT = 0  # from constants alone
    LEARNED = 1  # from parameters and constants
    ONE_SAMPLE = 2  # from one sample
    MIXED = 3  # from samples that were combined on purpose: a mean over the batch, a table of pairs
    LOST = 4  # from something that was not followed
    BATCH = 5  # from all the samples, each in a known place


class Origin(NamedTuple):
    """The op that put the batch where it is, picked one sample, or lost the axis."""

    text: str
    callers: tuple[SourceLine, ...]  # innermost first
    call_site: CallSite | None = None  # the Python call that issued this op. The ops of one composite call share it.
    cuts_across_axes: bool = False  # it is a view whose rows begin and end in the middle of a sample's axes

    @property
    def line(self) -> str | None:
        """The user's line. It is read from its file only for a finding."""
        return users_line(self.callers)


class BatchAxis(NamedTuple):
    """Where the batch is in one tensor. For a tensor that is no batch, it says what the tensor is made from."""

    kind: Kind
    spacings: frozenset[int] = frozenset()  # of a batch: one for each place where it may be
    likeliest: int = 0  # one of `spacings`
    sample: int | None = None  # of one sample: its place in the batch
    origin: Origin | None = None
    has_met_weights: bool = False
    has_new_axis: bool = False  # it was given an axis of 1 since its last weights, so broadcasting is meant
    is_assumed: bool = False  # only its size says that it is the batch
    is_repeated: bool = False  # each sample has been copied several times

    @property
    def is_batch(self) -> bool:
        return self.kind is Kind.BATCH

    @property
    def is_one_sample(self) -> bool:
        return self.kind is Kind.ONE_SAMPLE

    @property
    def is_unknown(self) -> bool:
        """Whether the tensor may hold samples, in places that are not known."""
        return self.kind in (Kind.MIXED, Kind.LOST)

    @property
    def was_batch(self) -> bool:
        """Whether the tensor was made from the batch, whose axis is no longer known."""
        return self.is_unknown and self.origin is not None

    def is_on(self, shape: Shape, axis: int, size: int) -> bool:
        """Return True if `axis` holds the whole batch, whichever of the spacings is right."""
        return all(axis_holding(shape, spacing, size) == axis for spacing in self.spacings)

    def changes_along(self, shape: Shape, axis: int, size: int) -> bool:
        """Return True if moving along `axis` leads to another sample, whichever of the spacings is right."""
        return all(crosses_samples(shape, axis, spacing, size) for spacing in self.spacings)


CONSTANT = BatchAxis(Kind.CONSTANT)
LEARNED = BatchAxis(Kind.LEARNED, has_met_weights=True)
MIXED = BatchAxis(Kind.MIXED)
# With no origin, a lost tensor has come from outside the call: as a constant, or as an input that may be a batch.
LOST = BatchAxis(Kind.LOST)
OTHER_INPUT = BatchAxis(Kind.LOST, is_assumed=True)


class BatchFacts(NamedTuple):
    """What is known of the batch that one call is given."""

    size: int
    # It returns False if only sizes say that the input is the batch. That may wait for a device, so it is asked only
    # once a misread has been found.
    is_certain: Callable[[], bool]
    is_shuffled: bool = False
    is_guessed: bool = False  # nothing is known, and axis 0 of the input is only assumed to be a batch

    def is_sure_of(self, batch_axis: BatchAxis) -> bool:
        """Return True if more than sizes shows that a tensor holds the batch."""
        return not batch_axis.is_assumed and self.is_certain()


def elements_after(shape: Shape, axis: int) -> int:
    """Return how many elements are passed, in row-major order, by moving one place along `axis`."""
    return math.prod(shape[axis + 1 :])


def axes_of_size(shape: Shape, size: int) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length == size]


def with_spacings(spacings: Sequence[int]) -> BatchAxis:
    """Return a batch that has one of these spacings. The first is the likeliest."""
    if not spacings:
        return BatchAxis(Kind.BATCH)
    return BatchAxis(Kind.BATCH, frozenset(spacings), likeliest=spacings[0])


def on_axes(tensor: torch.Tensor, axes: Iterable[int]) -> BatchAxis:
    """Return a batch that is on one of these axes.

    The likeliest is the one with the largest stride: the batch comes first in memory, unless the tensor has been
    transposed and then copied.
    """
    strides = tensor.stride()
    outermost_first = sorted(axes, key=lambda axis: -strides[axis])
    return with_spacings([elements_after(tensor.shape, axis) for axis in outermost_first])


def crosses_samples(shape: Shape, axis: int, spacing: int, size: int) -> bool:
    """Return True if moving along `axis` leads from one sample to another.

    It does not if the whole axis lies inside one sample's elements, or if each move skips whole rounds of the batch
    and so lands in the same sample again.
    """
    if shape[axis] <= 1:
        return False
    one_move = elements_after(shape, axis)
    if spacing % (one_move * shape[axis]) == 0:
        return False
    return one_move % (spacing * size) != 0


def axis_holding(shape: Shape, spacing: int, size: int) -> int | None:
    """Return the one axis that holds the whole batch, perhaps folded with something else, or None if none does.

    Along that axis, each sample takes a whole number of places, and the batch goes round a whole number of times.
    """
    for axis, length in enumerate(shape):
        one_move = elements_after(shape, axis)
        if one_move == 0 or spacing % one_move != 0:
            continue
        if (one_move * length) % (spacing * size) == 0:
            return axis
    return None


def moved(
    batch_axis: BatchAxis, size: int, before: Shape, after: Shape, destinations: Destinations, tiles: bool = False
) -> BatchAxis:
    """Return where the batch is after an op that makes the shape `after` from `before`.

    `tiles` means that an axis which has grown holds whole copies of what it held.
    """

    def follow(spacing: int) -> int | BatchAxis:
        """Return the new spacing, or else what the result is in place of a batch."""
        axis = axis_holding(before, spacing, size)
        if axis is None:
            return LOST
        destination = destinations[axis]
        if destination is COMBINED:
            return MIXED
        if not 0 <= destination < len(after) or 0 in after:
            return LOST
        if not tiles and after[destination] < before[axis]:
            return MIXED
        if not tiles and after[destination] > before[axis]:
            return LOST
        # A sample takes as many places along the axis as before. Only the number of elements in a place changes.
        places = spacing // elements_after(before, axis)
        return places * elements_after(after, destination)

    likeliest = follow(batch_axis.likeliest)
    if isinstance(likeliest, BatchAxis):
        return likeliest
    followed = [follow(spacing) for spacing in batch_axis.spacings]
    spacings = frozenset(spacing for spacing in followed if isinstance(spacing, int))
    return batch_axis._replace(spacings=spacings, likeliest=likeliest)


def narrowed(batch_axis: BatchAxis, size: int, shape: Shape, axes: Sequence[int]) -> BatchAxis:
    """Drop the spacings under which a layer that combines along `axes` would mix samples, unless that is all of them.

    The model is taken to be right where it can be, so each such layer tells more of where the batch is.
    """
    if not batch_axis.is_batch:
        return batch_axis
    harmless = frozenset(
        spacing
        for spacing in batch_axis.spacings
        if not any(crosses_samples(shape, axis, spacing, size) for axis in axes)
    )
    if not harmless:
        return batch_axis
    if batch_axis.likeliest in harmless:
        return batch_axis._replace(spacings=harmless)
    return batch_axis._replace(spacings=harmless, likeliest=max(harmless), is_assumed=True)


def without_a_rule(operands: Sequence[BatchAxis]) -> BatchAxis:
    """Return what is known of the result of an op that may do anything with these operands."""
    highest = max(operands, key=lambda operand: operand.kind, default=CONSTANT)
    if highest.is_batch:
        return LOST

    if highest.kind is Kind.LOST:
        # What has come from outside the call is probably a constant, so one sample probably stays one sample.
        from_inside = [each for each in operands if each.kind is not Kind.LOST or each.origin is not None]
        if max((each.kind for each in from_inside), default=None) is Kind.ONE_SAMPLE:
            result = without_a_rule(from_inside)
            return result._replace(is_assumed=result.is_one_sample)

    if highest.is_unknown:
        origin = where_it_was_lost(operands)
        return BatchAxis(highest.kind, origin=origin, is_assumed=origin is None and OTHER_INPUT in operands)

    samples = {each.sample for each in operands if each.is_one_sample}
    if len(samples) > 1:
        return MIXED
    return highest._replace(has_met_weights=any(each.has_met_weights for each in operands))


def where_it_was_lost(operands: Iterable[BatchAxis]) -> Origin | None:
    """Return the op that lost the axis of the first operand that was once a batch."""
    return next((operand.origin for operand in operands if operand.was_batch), None)


def in_common(operands: Sequence[BatchAxis]) -> BatchAxis:
    """Return where the batch is in a result whose operands are already laid out as the result is.

    Only the spacings that all the batches share are left. With none, different samples have met.
    """
    batches = [operand for operand in operands if operand.is_batch]
    if not batches:
        return without_a_rule(operands)
    spacings = frozenset.intersection(*(batch.spacings for batch in batches))
    likeliest = next((batch.likeliest for batch in batches if batch.likeliest in spacings), None)
    if likeliest is None:
        return MIXED
    return batches[0]._replace(
        spacings=spacings,
        likeliest=likeliest,
        has_met_weights=any(operand.has_met_weights for operand in operands),
        has_new_axis=any(batch.has_new_axis for batch in batches),
        is_assumed=all(batch.is_assumed for batch in batches),
        is_repeated=all(batch.is_repeated for batch in batches),
    )
