"""Looking for one input of a call among the batches that the loaders have yielded.

The best evidence is that the input shares its memory with a field of a batch. Next is that it holds the field's values,
as after `.to(device)`. Last is that it has the field's shape, which is marked as not certain.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._core import history
from ..._core.history import Batch, Field
from .. import compat
from .batch_axis import BatchAxis, Kind, axes_of_size, on_axes, with_spacings
from .copies import CopyTest, has_the_sizes_of

_MOST_COMPARED = 72  # batches: a trainer that accumulates the gradients of 64 fetches them all first

_Candidates = Sequence[tuple[Batch, Field]]


def proven() -> bool:
    """The `is_certain` of a batch that is known by its memory or its values."""
    return True


def unproven() -> bool:
    """The `is_certain` of a batch that is known by its sizes alone."""
    return False


class Location(NamedTuple):
    """Where the batch is in an input that has been found in the history."""

    batch_axis: BatchAxis | None  # None if the input is one sample, or its layout does not show the batch
    size: int = 0
    is_shuffled: bool = False
    is_certain: Callable[[], bool] = proven


NO_BATCH_AXIS = Location(None)
LIKE_A_SAMPLE = Location(None, 1)  # by its shape alone, so a batch among the other inputs outweighs it


def running_batches() -> list[Batch]:
    """Return the latest batch of each loader that is in mid-iteration."""
    return [loader.batches[-1] for loader in list(history.live.values()) if loader.batches]


def is_shape_of_a_running_batch(shape: Sequence[int]) -> bool:
    """Return True if a loader in mid-iteration has just yielded a stacked field of this shape."""
    stacked = [batch for batch in running_batches() if batch.stacked and batch.size]
    return any(field.shape == tuple(shape) for batch in stacked for field in batch.fields)


def locate(tensor: torch.Tensor, recent: Sequence[Batch], held: Sequence[Batch]) -> Location | None:
    """Return where the batch is in a tensor, or None if the tensor is not from any of the `held` batches.

    `recent` are the ones that a model is likely to be given now. Both lists come newest first.
    """
    storage = tensor.untyped_storage()
    for batch in held:
        for field in batch.fields:
            if field.storage() is storage:
                return _in_field(tensor, batch, field)

    compared = held[:_MOST_COMPARED]
    base = compat.viewed(tensor)
    if base is not None and not _is_like_a_sample(base, recent):
        location = _in_copy(tensor, base, compared)
        # A view of the whole may yet be a field's copy itself, though what it views shows no batch.
        if location is not None and (location.batch_axis is not None or tensor.numel() != base.numel()):
            return location
    # This comes before the search for copies, since one image of 3 channels may have the sizes of a batch of 3 masks.
    if _is_like_a_sample(tensor, recent):
        return LIKE_A_SAMPLE
    return _in_copy(tensor, tensor, compared)


def _is_like_a_sample(tensor: torch.Tensor, recent: Sequence[Batch]) -> bool:
    """Return True if the tensor has the shape of one sample's field, with or without an axis of 1 in front."""
    sample_shapes = [field.shape[1:] for batch in recent if batch.stacked for field in batch.fields]
    if tensor.shape in sample_shapes:
        return True
    if recent and recent[0].size == 1:
        return False  # an axis of 1 in front is what the loader has just yielded
    return tensor.shape[:1] == (1,) and tensor.shape[1:] in sample_shapes


# A field, or a view of one


def _in_field(tensor: torch.Tensor, batch: Batch, field: Field) -> Location:
    """Return where the batch is in a tensor that views the memory of a field."""
    if batch.size is None or field.single is not None or _hides_the_batch(tensor, batch, field):
        return NO_BATCH_AXIS
    if batch.size == 1:
        if tensor.shape == field.shape and field.shape[:1] == (1,):
            return Location(BatchAxis(Kind.BATCH), 1)  # with one sample there is no spacing to follow
        return NO_BATCH_AXIS
    if batch.stacked:
        strides = list(field.strides[:1])
    else:
        strides = [field.strides[axis] for axis in axes_of_size(field.shape, batch.size)]
    return _in_view(tensor, field.shape, strides, batch)


def _hides_the_batch(tensor: torch.Tensor, batch: Batch, field: Field) -> bool:
    """Return True if a field's shape cannot be trusted to show where its samples are.

    A custom collate may give several rows a sample, or drop some, and a later axis has the batch size by chance. So
    where the first axis has another size, only what looks like padded time-major sequences is believed.
    """
    shape = field.shape
    if batch.stacked or not batch.size or not shape or shape[0] == batch.size:
        return False
    are_tokens = len(shape) == 2 and not tensor.is_floating_point()
    are_sequences = are_tokens or len(shape) == 3
    if not are_sequences or shape[1] != batch.size:
        return True
    has_several_rows_a_sample = shape[0] % batch.size == 0
    has_a_label_for_each_row = any(other.shape == shape[:1] for other in batch.fields)
    return has_several_rows_a_sample or has_a_label_for_each_row


def _in_view(view: torch.Tensor, viewed_shape: torch.Size, strides: Sequence[int], batch: Batch) -> Location:
    """Return where the batch is in a view, given the distance in memory from one sample to the next.

    `strides` has such a distance for each axis of the viewed tensor that may be the batch.
    """
    assert batch.size is not None
    if len(strides) == 1 and view.is_contiguous() and view.numel() == viewed_shape.numel():
        # It is a reshape of the whole. Its elements are in the order of memory, so the stride is the spacing.
        return Location(with_spacings(strides), batch.size, batch.shuffled)

    # Otherwise each of the strides must be that of an axis. A slice of the batch is a smaller batch.
    axes = [axis for axis in range(view.dim()) if view.stride(axis) in strides and view.shape[axis] > 1]
    sizes = {view.shape[axis] for axis in axes}
    if len(axes) != len(strides) or len(sizes) != 1 or max(sizes) > batch.size:
        return NO_BATCH_AXIS
    return Location(on_axes(view, axes), sizes.pop(), batch.shuffled)


# A copy of a field, or a view of one. In these functions `tensor` is the input, and is `copy` or a view of it.


def _in_copy(tensor: torch.Tensor, copy: torch.Tensor, batches: Sequence[Batch]) -> Location | None:
    """Return where the batch is in `tensor`, or None if `copy` is no copy of a field of these batches."""
    if copy.grad_fn is not None:
        return None
    candidates = [(batch, field) for batch in batches for field in batch.fields if _could_be_copy(copy, field)]
    same_shape = [
        (batch, field) for batch, field in candidates if field.shape == copy.shape and _sample_axes(copy, batch, field)
    ]
    running = running_batches()
    current = next((batch for batch, _ in same_shape if batch in running), None)

    # Reading the values would wait for the device. Where the shape leaves one place, they are read after a misread.
    if current is not None and compat.is_asynchronous(copy) and copy.shape.count(current.size) == 1:
        is_certain = functools.partial(_has_the_values_of_one, copy, candidates)
        return _by_shape(tensor, copy, current)._replace(is_certain=is_certain)

    location = _by_values(tensor, copy, candidates)
    if location is not None:
        return location
    if current is not None and torch.is_grad_enabled():  # the loop may have augmented it
        return _by_shape(tensor, copy, current)
    for batch, field in same_shape:
        if batch is history.newest() and CopyTest(copy).matching_axes(field) is None:  # the values cannot tell
            return _by_shape(tensor, copy, batch)
    return _like_a_field_without_samples(tensor, copy, candidates)


def _could_be_copy(tensor: torch.Tensor, field: Field) -> bool:
    """Return True if the tensor's shape makes it worth comparing with the field."""
    if not has_the_sizes_of(tensor, field):
        return False
    if sum(size != 1 for size in field.shape) > 1 or tensor.shape == field.shape:
        return True
    # One axis is little to go by: one latent code, or a preview of it, looks like the labels.
    return torch.is_grad_enabled() and tensor.shape[:1] != (1,)


def _sample_axes(tensor: torch.Tensor, batch: Batch, field: Field) -> list[int]:
    """Return the axes of a field along which its samples may lie. It has none unless it holds several."""
    if batch.size is None or batch.size == 1 or field.single is not None or _hides_the_batch(tensor, batch, field):
        return []
    axes = axes_of_size(field.shape, batch.size)
    if batch.stacked:
        return [axis for axis in axes if axis == 0]
    return axes


def _by_values(tensor: torch.Tensor, copy: torch.Tensor, candidates: _Candidates) -> Location | None:
    """Return where the batch is if `copy` holds the values of one of the fields, in any order of the axes."""
    test = CopyTest(copy)
    for batch, field in candidates:
        sample_axes = _sample_axes(copy, batch, field)
        if not sample_axes:
            continue
        matches = test.matching_axes(field)
        if matches:
            axes = sorted({match[axis] for match in matches for axis in sample_axes})
            return _on_axes_of_copy(tensor, copy, axes, batch)
    return None


def _has_the_values_of_one(copy: torch.Tensor, candidates: _Candidates) -> bool:
    """Return True if `copy` has the shape and the values of one of the fields."""
    same_shape = [(batch, field) for batch, field in candidates if field.shape == copy.shape]
    return _by_values(copy, copy, same_shape) is not None


def _by_shape(tensor: torch.Tensor, copy: torch.Tensor, batch: Batch) -> Location:
    """Return where the batch would be if `copy` were one of its fields, which nothing has shown."""
    assert batch.size is not None
    location = _on_axes_of_copy(tensor, copy, axes_of_size(copy.shape, batch.size), batch)
    return location._replace(is_certain=unproven)


def _on_axes_of_copy(tensor: torch.Tensor, copy: torch.Tensor, axes: Sequence[int], batch: Batch) -> Location:
    """Return where the batch is in `tensor`, given that it is on one of these axes of `copy`."""
    assert batch.size is not None
    if tensor is copy:
        return Location(on_axes(copy, axes), batch.size, batch.shuffled)
    return _in_view(tensor, copy.shape, [copy.stride(axis) for axis in axes], batch)


def _like_a_field_without_samples(tensor: torch.Tensor, copy: torch.Tensor, candidates: _Candidates) -> Location | None:
    """Return the location in a recent field that has no axis of samples, such as the nodes of several graphs.

    Sizes are enough here, since the outcome is that the tensor is left alone.
    """
    if not candidates:
        return None
    recent = history.recent()
    for batch, field in candidates:
        if not _sample_axes(copy, batch, field) and batch in recent:
            return _in_field(tensor, batch, field)
    return None
