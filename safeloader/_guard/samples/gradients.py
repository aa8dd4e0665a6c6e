"""Where the gradient at a model's output is read, and how its rows are measured without waiting for a device."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from ..step import graph
from .scored import Floats

_MOST_OUTPUTS = 8
_NODES_OF_A_LOSS = 64
_NODES_OF_A_HEAD = 24


class Tap(NamedTuple):
    """A place in the autograd graph: the gradient that comes into `node`, for the result with this `number`."""

    node: graph.Node
    number: int


def taps_of(result: Any, loss: Tensor | None, outputs: Sequence[Tensor]) -> list[Tap]:
    """Return where to read the gradient of a call, given its `result`, and the loss and the outputs in that."""
    if isinstance(result, Mapping):
        logits = [output for output in outputs if output is result.get("logits")]
        outputs = logits or outputs
    taps = [Tap(output.grad_fn, output.output_nr) for output in outputs[:_MOST_OUTPUTS] if output.grad_fn is not None]
    if loss is not None:
        taps = _taps_before(loss, taps)
    return list(dict.fromkeys(map(_before_a_log_softmax, taps)))


def _taps_before(loss: Tensor, taps: list[Tap]) -> list[Tap]:
    """Return the outputs from which a module has computed its own loss, or else the inputs of torch's losses in it.

    The module may return no outputs, or only copies of them, as under Accelerate's mixed precision.
    """
    nodes = [node for node, _ in itertools.islice(graph.walk(loss.grad_fn), _NODES_OF_A_LOSS)]
    used = [tap for tap in taps if tap.node in nodes[1:]]
    if used:
        return used
    inputs = [Tap(*node.next_functions[0]) for node in nodes if _is_a_loss(node)]
    return [tap for tap in inputs if tap.node is not None][:_MOST_OUTPUTS] or taps


def _is_a_loss(node: graph.Node) -> bool:
    return "Loss" in node.name() or "CrossEntropy" in node.name()


def _before_a_log_softmax(tap: Tap) -> Tap:
    """Return the tap for the logits, if this one is for their `log_softmax`. `nll_loss` gives all its rows alike."""
    if tap.node.name().startswith("LogSoftmax"):
        return Tap(*tap.node.next_functions[0])
    return tap


def lengths_before_flattening(tap: Tap, length: int) -> tuple[int, int] | None:
    """Return the two axes that the model has joined into a first axis of this `length`, as in `[B * T, V]`."""
    for node, _ in itertools.islice(graph.walk(tap.node), _NODES_OF_A_HEAD):
        if graph.may_reorder(node):
            return None
        shape = graph.shape_before_a_view(node)
        if len(shape) > 2 and shape[0] * shape[1] == length:
            return shape[0], shape[1]
    return None


def measure(gradient: Tensor, inputs: Sequence[Size]) -> Tensor:
    """Return the gradient's squared norm at each position, and 1 where that is not 0, stacked on a new first axis.

    A position is a row, a token or a pixel. All but the first two axes of positions are summed, since the batch may be
    on either. `inputs` are the shapes of the model's inputs.
    """
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    axis = _axis_of_classes(gradient.shape, inputs)
    if axis is None:
        norms = gradient.to(dtype)
    else:
        norms = torch.linalg.vector_norm(gradient, dim=axis, dtype=dtype)
    squares = norms.square()
    measured = torch.stack([squares, squares.sign()])
    if measured.dim() > 3:
        measured = measured.flatten(3).sum(3)
    return measured.float()


def _axis_of_classes(shape: Size, inputs: Sequence[Size]) -> int | None:
    """Return the axis of an output that holds the values of one position, or None if each value is a position."""
    if len(shape) == 1 or any(_has_the_positions(shape, given) for given in inputs):
        return None
    if any(given[: len(shape) - 1] == shape[:-1] for given in inputs):
        return -1
    if len(shape) == 3 and not any(given[1:][-1:] == shape[-1:] for given in inputs):
        return -1
    return 1


def _has_the_positions(shape: Size, given: Size) -> bool:
    """Return True for an output with one value for each token or pixel of an input, as a binary mask has."""
    is_a_mask = len(given) > 3 and shape == (given[0], *given[2:])
    return is_a_mask or (len(shape) == 2 and shape == given[:2] and len(given) == 2)


class Measured(NamedTuple):
    """The result of `measure` for one tap."""

    values: Tensor
    unflattened: tuple[int, int] | None  # the result of `lengths_before_flattening`


class RowNorms:
    """Turns what was measured into a norm for each row. It remembers on which axis each output has the batch."""

    def __init__(self) -> None:
        self._axes: dict[int, int] = {}

    def of(self, outputs: Mapping[int, Measured], size: int, is_time_first: bool) -> tuple[Floats | None, int]:
        """Return the norm of each of `size` rows, or None if no output has such rows, and the number of positions."""
        mean_squares = []
        positions = 0
        for number, output in outputs.items():
            rows = self._by_row(number, output, size, is_time_first)
            if rows is not None:
                squares, counts = rows
                mean_squares.append(squares / np.fmax(counts, 1))
                positions += int(np.nansum(counts))
        if not mean_squares:
            return None, 0
        return np.sqrt(np.sum(mean_squares, 0)), positions

    def _by_row(self, number: int, output: Measured, size: int, is_time_first: bool) -> Floats | None:
        """Return an output's squared norms and counts as `[2, size]`, or None if it has no axis for the batch."""
        values: Floats = output.values.numpy().astype(np.float64)
        if values.ndim == 2 and values.shape[1] == size:
            return values
        if size == 1:
            values = values.reshape(2, 1, -1)
        elif values.ndim == 2 and output.unflattened is not None:
            values = values.reshape(2, *output.unflattened)

        axes = [axis for axis, length in enumerate(values.shape[1:]) if length == size]
        if not axes:
            return None
        if len(axes) == 1:
            axis = axes[0]
            if size > 1:
                self._axes[number] = axis
        else:
            axis = self._axes.get(number, int(is_time_first))
        summed: Floats = values.sum(2 - axis)
        return summed
