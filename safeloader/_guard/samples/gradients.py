"""Where the gradient at a model's output is read, and how its rows are measured without waiting for a device."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from .. import compat
from ..step import graph
from .cross_entropy import LossForm, errors_of
from .scored import Floats

_MOST_OUTPUTS = 8
_NODES_OF_A_LOSS = 64
_NODES_OF_A_HEAD = 24


class Tap(NamedTuple):
    """A place in the autograd graph: the gradient that comes into `node`, for the result with this `number`."""

    node: graph.Node
    number: int
    values: Tensor | None = None  # that result, or its `log_softmax`, if it can be had


def taps_of(result: Any, loss: Tensor | None, outputs: Sequence[Tensor]) -> list[Tap]:
    """Return where to read the gradient of a call, given its `result`, and the loss and the outputs in that."""
    if isinstance(result, Mapping):
        logits = [output for output in outputs if output is result.get("logits")]
        outputs = logits or outputs
    taps = [Tap(each.grad_fn, each.output_nr, each) for each in outputs[:_MOST_OUTPUTS] if each.grad_fn is not None]
    if loss is not None:
        taps = _taps_before(loss, taps)
    distinct = {(tap.node, tap.number): tap for tap in map(_before_a_log_softmax, taps)}
    return list(distinct.values())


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
        node, number = tap.node.next_functions[0]
        return Tap(node, number, compat.saved(tap.node, "result"))
    return tap


def _lengths_before_flattening(output: graph.Node, length: int) -> tuple[int, int] | None:
    """Return the two axes that the model has joined into a first axis of this `length`, as in `[B * T, V]`."""
    for node, _ in itertools.islice(graph.walk(output), _NODES_OF_A_HEAD):
        if graph.may_reorder(node):
            return None
        shape = graph.shape_before_a_view(node)
        if len(shape) > 2 and shape[0] * shape[1] == length:
            return shape[0], shape[1]
    return None


class Measured(NamedTuple):
    """What is kept of the gradient at one tap. A position is a row, a token or a pixel."""

    # On the first axis: the squared norm at each position, 1 where that is not 0, and with `flags` the squared error.
    # All but the first two axes of positions are summed, since the batch may be on either.
    values: Tensor
    flags: Tensor | None  # as `cross_entropy.errors_of` gives them
    unflattened: tuple[int, int] | None  # the two axes that the model has joined into one


def measure(node: graph.Node, gradient: Tensor, logits: Tensor | None, inputs: Sequence[Size]) -> Measured:
    """Measure the gradient that comes into a node. `inputs` are the shapes of the model's inputs."""
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    axis = _axis_of_classes(gradient.shape, inputs)
    if axis is None:
        norms = gradient.to(dtype)
    else:
        norms = torch.linalg.vector_norm(gradient, dim=axis, dtype=dtype)
    squares = norms.square().float()
    channels = [squares, squares.sign()]

    flags = None
    if logits is not None and axis is not None and logits.shape == gradient.shape and logits.shape[axis] > 1:
        errors, flags = errors_of(gradient, logits, axis)
        channels.append(errors.square())

    values = torch.stack(channels)
    if values.dim() > 3:
        values = values.flatten(3).sum(3)
    unflattened = None
    if values.dim() == 2 and all(shape[0] != len(gradient) for shape in inputs):
        unflattened = _lengths_before_flattening(node, len(gradient))
    return Measured(values, flags, unflattened)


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
    return is_a_mask or (len(shape) == 2 and shape == given)


class Rows(NamedTuple):
    """The fields of a `ScoredStep` that come from its gradient."""

    norms: Floats | None = None
    positions: int = 0
    errors: Floats | None = None


class RowReader:
    """Turns what was measured into a norm for each row. It remembers on which axis each output has the batch."""

    def __init__(self) -> None:
        self.loss_form = LossForm()
        self._axes: dict[int, int] = {}

    def read(self, outputs: Mapping[int, Measured], size: int, is_time_first: bool | None) -> Rows:
        """Return the norms of `size` rows, from all the outputs that have such rows."""
        mean_squares = []
        positions = 0
        errors = None
        for number, output in outputs.items():
            sums = self._by_row(number, output, size, is_time_first)
            if sums is None:
                continue
            means = sums / np.fmax(sums[1], 1)
            mean_squares.append(means[0])
            positions += int(np.nansum(sums[1]))
            if output.flags is not None and np.isfinite(sums).all() and self.loss_form.note(output.flags, size):
                errors = np.sqrt(means[2])
        if not mean_squares:
            return Rows()
        return Rows(np.sqrt(np.sum(mean_squares, 0)), positions, errors)

    def _by_row(self, number: int, output: Measured, size: int, is_time_first: bool | None) -> Floats | None:
        """Return an output's values summed over each row, or None if it has no axis for the batch."""
        values: Floats = output.values.numpy().astype(np.float64)
        if values.ndim == 2 and values.shape[1] == size:
            return values
        if size == 1:
            whole: Floats = values.reshape(len(values), -1).sum(1, keepdims=True)
            return whole
        if values.ndim == 2 and output.unflattened is not None:
            values = values.reshape(len(values), *output.unflattened)

        axes = [axis for axis, length in enumerate(values.shape[1:]) if length == size]
        if not axes:
            return None
        if len(axes) == 1:
            axis = axes[0]
            self._axes[number] = axis
        elif number in self._axes:
            axis = self._axes[number]
        elif is_time_first is not None:
            axis = int(is_time_first)
        else:
            return None
        summed: Floats = values.sum(2 - axis)
        return summed
