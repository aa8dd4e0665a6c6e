"""Deciding, from all the inputs of a call, whether it is given a batch, how large that is, and where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._core import history
from ..._core.history import Batch, Field
from .batch_axis import MIXED, BatchAxis, BatchFacts, axes_of_size, on_axes
from .locate import LIKE_A_SAMPLE, NO_BATCH_AXIS, Location, locate, proven, running_batches, unproven

_Inputs = list[tuple[torch.Tensor, BatchAxis]]


class Evidence(NamedTuple):
    """The batch of one call, and where it is in the inputs that hold it."""

    batch: BatchFacts
    inputs: _Inputs


def find_the_batch(
    tensors: Sequence[torch.Tensor], batch_size: int | None, has_taken_batches: bool, is_replica: bool
) -> Evidence | None:
    """Return where the batch is in a call's inputs. None means that they hold no batch, or none that can be found.

    The best evidence comes first: a loader's batch, a replica's share of one, the user's `batch_size`, the size of the
    batch that a loader has just yielded, and last a guess.
    """
    tensors = [tensor for tensor in tensors if _could_hold_a_batch(tensor)]
    if not tensors:
        return None
    recent = history.recent()
    # A trainer may fetch all the batches of an optimizer step before it runs the first.
    held = sorted(history.held(), key=lambda batch: batch.serial, reverse=True)
    locations = [locate(tensor, recent, held) for tensor in tensors]
    evidence = _from_a_loader(tensors, locations, recent, batch_size)
    if evidence is not None:
        return evidence

    not_located = [tensor for tensor, location in zip(tensors, locations) if location is None]
    if is_replica:
        evidence = _from_a_share(not_located, batch_size, recent)
        if evidence is not None:
            return evidence
    if batch_size is not None:
        return _from_the_given_size(not_located, batch_size)

    if _is_a_call_on_samples(tensors, locations):
        return None
    evidence = _from_the_running_size(tensors)
    if evidence is not None:
        return evidence
    return _from_a_guess(tensors, has_taken_batches)


def _could_hold_a_batch(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and tensor.numel() > 0 and not isinstance(tensor, torch.nn.Parameter)


def _on_any_axis_of_size(tensor: torch.Tensor, size: int) -> BatchAxis:
    return on_axes(tensor, axes_of_size(tensor.shape, size))


def _from_a_loader(
    tensors: Sequence[torch.Tensor],
    locations: Sequence[Location | None],
    recent: Sequence[Batch],
    batch_size: int | None,
) -> Evidence | None:
    """Return the evidence of the inputs that were found in a loader's batch. The surest of them decides its size."""
    with_a_batch = [location for location in locations if location is not None and location.batch_axis is not None]
    if not with_a_batch:
        return None
    surest = max(with_a_batch, key=lambda location: (location.size > 1, location.is_certain is proven))

    found = []
    others = []
    without_an_axis = []
    for tensor, location in zip(tensors, locations):
        if location is None or location is LIKE_A_SAMPLE:
            others.append(tensor)
        elif location is NO_BATCH_AXIS:
            without_an_axis.append((tensor, MIXED))
        elif location.batch_axis is not None and location.size == surest.size:
            # Any doubt about the surest input is a doubt about the whole batch, and is kept with that.
            is_assumed = location is not surest and location.is_certain is not proven
            found.append((tensor, location.batch_axis._replace(is_assumed=is_assumed)))

    for tensor, batch_axis in _made_from_a_batch(others, surest.size, recent[:1]):
        is_assumed = batch_axis.is_assumed or tensor.grad_fn is None
        found.append((tensor, batch_axis._replace(is_assumed=is_assumed)))

    is_certain = proven if surest.size == batch_size else surest.is_certain
    return Evidence(BatchFacts(surest.size, is_certain, surest.is_shuffled), found + without_an_axis)


def _made_from_a_batch(tensors: Sequence[torch.Tensor], size: int, batches: Sequence[Batch]) -> _Inputs:
    """Return the tensors that the loop may have made from one of these batches.

    Having `size` rows is not enough: a tensor must resemble a field, or have been computed in this step.
    """
    inputs = []
    for tensor in tensors:
        if tensor.shape[0] != size:
            continue
        batch_axis = _on_any_axis_of_size(tensor, size)
        if any(_resembles(tensor.shape, batch, field) for batch in batches for field in batch.fields):
            inputs.append((tensor, batch_axis))
        elif tensor.grad_fn is not None:
            inputs.append((tensor, batch_axis._replace(is_assumed=tensor.dim() > 2)))
    return inputs


def _resembles(shape: torch.Size, batch: Batch, field: Field) -> bool:
    """Return True if the loop could make this shape from the field: by resizing, cropping, coding or cutting it."""
    if len(shape) < 2 or len(field.shape) < 2 or field.shape[0] != batch.size:
        return False
    is_reshaped = shape.numel() == field.shape.numel()
    keeps_the_channels = shape[1] == field.shape[1]
    keeps_the_features = len(shape) == len(field.shape) and shape[-1] == field.shape[-1]
    are_images = len(shape) == 4
    return is_reshaped or keeps_the_channels or keeps_the_features or are_images


def _from_a_share(tensors: Sequence[torch.Tensor], batch_size: int | None, recent: Sequence[Batch]) -> Evidence | None:
    """Return the evidence for a replica of `DataParallel`, which is given a copy of some of the batch's rows."""
    row_shapes = [field.shape[1:] for batch in recent for field in batch.fields if field.shape[:1] == (batch.size,)]
    shares = []
    for tensor in tensors:
        divides_the_batch = batch_size is not None and batch_size % len(tensor) == 0
        if divides_the_batch or tensor.shape[1:] in row_shapes:
            shares.append(tensor)
    if not shares:
        return None
    size = len(shares[0])
    is_shuffled = bool(recent) and recent[0].shuffled
    return Evidence(BatchFacts(size, proven, is_shuffled), _on_the_first_axis(shares, size))


def _on_the_first_axis(tensors: Sequence[torch.Tensor], size: int) -> _Inputs:
    """Return those of the tensors that have `size` rows, as batches of these rows."""
    return [(tensor, on_axes(tensor, [0])) for tensor in tensors if len(tensor) == size]


def _from_the_given_size(tensors: Sequence[torch.Tensor], size: int) -> Evidence | None:
    """Return the evidence of the inputs whose first axis has the user's `batch_size`, or had it before a transpose.

    A later axis of that size is not enough: the last batch may be shorter, and the axis have the size by chance.
    """
    batches = [tensor for tensor in tensors if size in (tensor.shape[0], _outermost_length(tensor))]
    if not batches:
        return None
    return Evidence(BatchFacts(size, proven), [(tensor, _on_any_axis_of_size(tensor, size)) for tensor in batches])


def _outermost_length(tensor: torch.Tensor) -> int:
    """Return the length of the axis that comes first in memory, which a transpose does not change."""
    # The stride of an axis of length 1 means nothing.
    axes = [(stride, length) for stride, length in zip(tensor.stride(), tensor.shape) if length > 1]
    if not axes:
        return 1
    _, length = max(axes)
    return length


def _is_a_call_on_samples(tensors: Sequence[torch.Tensor], locations: Sequence[Location | None]) -> bool:
    """Return True if an input is like one sample, or is a field that shows no batch, so that nothing may be assumed."""
    located = [location for location in locations if location is not None]
    # Where a size equals the batch size, a loss's two inputs may both look like samples. Only one was computed.
    is_computed = [tensor.grad_fn is not None for tensor in tensors]
    if sorted(is_computed) == [False, True] and tensors[0].shape != tensors[1].shape:
        return any(location is not LIKE_A_SAMPLE for location in located)
    return bool(located)


def _from_the_running_size(tensors: Sequence[torch.Tensor]) -> Evidence | None:
    """Return the evidence of the inputs of a training step that have as many rows as a loader has just yielded."""
    if not torch.is_grad_enabled():
        return None
    running = running_batches()
    sizes = [batch.size for batch in running]
    batch_first = [tensor for tensor in tensors if not _is_time_major(tensor, sizes)]
    for batch in running:
        if batch.size is None or batch.size <= 1:
            continue
        inputs = _made_from_a_batch(batch_first, batch.size, [batch])
        if inputs:
            return Evidence(BatchFacts(batch.size, unproven, batch.shuffled), inputs)
    return None


def _is_time_major(tensor: torch.Tensor, sizes: Sequence[int | None]) -> bool:
    """Return True for the transpose of some other batch, whose time axis may have the batch size by chance."""
    rows = _outermost_length(tensor)
    length = tensor.shape[0]
    if rows == length:
        return False
    is_another_loaders = rows in sizes
    is_a_micro_batch = length % rows == 0
    is_doubled = rows == 2 * length
    return is_another_loaders or is_a_micro_batch or is_doubled


def _from_a_guess(tensors: Sequence[torch.Tensor], has_taken_batches: bool) -> Evidence | None:
    """Guess that the batch is axis 0 of the input with the most axes, unless that is likely to be one sample."""
    if has_taken_batches and not torch.is_grad_enabled():
        return None  # a model that has been given proper batches is being tried on something else
    largest = max(tensors, key=lambda tensor: tensor.dim())
    size = len(largest)
    for batch in running_batches():
        for field in batch.fields:
            shape = _sample_shape(batch, field)
            if len(shape) == largest.dim() and shape[0] == size:
                return None  # it may be one sample, resized
    return Evidence(BatchFacts(size, unproven, is_guessed=True), _on_the_first_axis(tensors, size))


def _sample_shape(batch: Batch, field: Field) -> torch.Size:
    """Return the shape that one sample has in a field."""
    if batch.size is None or field.single is not None:
        return field.shape
    return field.shape[1:]
