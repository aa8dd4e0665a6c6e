"""One op of a tracked call, as the checks and the rules of `flow.py` see it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import compat
from .batch_axis import LOST, BatchAxis, BatchFacts, Destinations, moved, narrowed


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an op's arguments or results, with those in lists such as `cat` takes.

    It runs several times for every op of a tracked call, and is four times as fast as the general walk over a sample.
    """
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


@dataclasses.dataclass
class Op:
    """One call of an ATen op. `tensors`, `shapes` and `batch_axes` have an item for each of its operands, in order."""

    function: Any
    name: str  # without its overload, and the same for the in-place form
    arguments: Sequence[Any]
    options: dict[str, Any]
    tensors: list[torch.Tensor]
    shapes: list[torch.Size]  # from before it ran, since an in-place op may change them
    batch_axes: list[BatchAxis]
    batch: BatchFacts
    is_training: bool  # the mode of the layer that runs it

    @property
    def size(self) -> int:
        """The batch size."""
        return self.batch.size

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """The arguments by their names in the op's schema, with the defaults filled in."""
        return compat.named_arguments(self.function, self.arguments, self.options)

    def axis(self, name: str = "dim", rank: int | None = None) -> int:
        """Return the argument `name` as an axis that is not negative. `rank` is by default the first operand's."""
        if rank is None:
            rank = len(self.shapes[0])
        return int(self.named[name]) % max(1, rank)

    def axes_of(self, operand: int) -> range:
        """Return the numbers of an operand's axes. As `Destinations`, they leave each axis where it is."""
        return range(len(self.shapes[operand]))

    def factors(self) -> tuple[int, int]:
        """Return which two operands a matrix product multiplies. The bias comes last only in `linear`."""
        if self.name == "linear":
            return 0, 1
        return len(self.tensors) - 2, len(self.tensors) - 1

    def summed_axis(self, factor: int) -> int:
        """Return the axis of a factor that a matrix product sums over: the left's columns, or the right's rows."""
        rank = len(self.shapes[factor])
        if factor == self.factors()[0]:
            return rank - 1
        return max(rank - 2, 0)

    def move(self, operand: int, result: torch.Size, destinations: Destinations) -> BatchAxis:
        """Return where an operand's batch is in the result. An operand that is no batch stays what it is."""
        batch_axis = self.batch_axes[operand]
        if not batch_axis.is_batch:
            return batch_axis
        return moved(batch_axis, self.size, self.shapes[operand], result, destinations)

    def move_first(self, result: torch.Size, destinations: Destinations) -> BatchAxis:
        """Return where the first operand's batch is in the result of an op whose others are weights or indices."""
        if not self.batch_axes[0].is_batch:
            return LOST
        batch_axis = self.move(0, result, destinations)
        if not batch_axis.is_batch:
            return batch_axis
        return batch_axis._replace(has_met_weights=any(each.has_met_weights for each in self.batch_axes))

    def broadcast(self, result: torch.Size) -> list[BatchAxis]:
        """Return where the batch is in each operand, once that is broadcast to the shape of the result."""
        batch_axes = []
        for operand, shape in enumerate(self.shapes):
            if shape == result:
                batch_axes.append(self.batch_axes[operand])
            else:
                batch_axes.append(self.move(operand, result, last_axes(len(shape), len(result))))
        return batch_axes

    def narrow(self, operand: int, axes: Sequence[int]) -> None:
        """Take it that the batch is not on these axes of an operand, if it can be elsewhere."""
        self.batch_axes[operand] = narrowed(self.batch_axes[operand], self.size, self.shapes[operand], axes)


def last_axes(count: int, rank: int) -> range:
    """Return the last `count` of `rank` axes, which is where broadcasting puts those of a smaller operand."""
    return range(rank - count, rank)
