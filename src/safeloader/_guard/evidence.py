"""Where is the batch axis in a call's inputs? Best evidence first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _batches
from .._batches import Batch, Field
from .labels import Kind, Label, on_axes


class Evidence(NamedTuple):
    size: int
    inputs: list[tuple[torch.Tensor, Label]]
    shuffled: bool = False
    guessed: bool = False  # nothing is known, and axis 0 is only assumed


class _Found(NamedTuple):
    """`label` is None for a tensor that is known to be one sample, or to come from a loader that does not batch."""

    label: Label | None
    size: int = 0
    shuffled: bool = False


_NO_BATCH = _Found(None)


def _axes_of_size(shape: Sequence[int], size: int) -> list[int]:
    return [axis for axis, each in enumerate(shape) if each == size]


def _as_view(tensor: torch.Tensor, batch: Batch, field: Field) -> _Found | None:
    if batch.size is None or field.single:
        return _NO_BATCH
    if batch.size == 1:
        return _Found(Label(Kind.BATCH), 1) if tensor.shape == field.shape and field.shape[:1] == (1,) else _NO_BATCH
    axes = [0] if batch.stacked else _axes_of_size(field.shape, batch.size)
    strides = [field.strides[axis] for axis in axes if field.shape]
    if len(strides) == 1 and tensor.is_contiguous() and tensor.numel() == field.shape.numel():
        return _Found(Label(Kind.BATCH, frozenset(strides)), batch.size, batch.shuffled)  # any reshape of the whole
    places = [axis for axis in range(tensor.dim()) if tensor.stride(axis) in strides and tensor.shape[axis] > 1]
    sizes = {tensor.shape[axis] for axis in places}
    if len(places) != len(strides) or len(sizes) != 1 or max(sizes) > batch.size:
        return _NO_BATCH
    return _Found(on_axes(tensor.shape, places), sizes.pop(), batch.shuffled)


def _sizes(shape: Sequence[int]) -> list[int]:
    return sorted(size for size in shape if size != 1)


def _as_copy(tensor: torch.Tensor, batch: Batch, field: Field) -> _Found | None:
    if _sizes(tensor.shape) != _sizes(field.shape):
        return None
    if len(_sizes(field.shape)) < 2 and tensor.shape != field.shape and not torch.is_grad_enabled():
        return None  # one axis is little to go by, and a preview of one code looks like the labels
    if batch.size is None or batch.size == 1 or field.single:
        return _as_view(tensor, batch, field)
    axes = _axes_of_size(tensor.shape, batch.size)
    if field.line is not None:
        line = torch.tensor(field.line, device="cpu").to(tensor.dtype).tolist()
        axes = [axis for axis in axes if _batches.middle_line(tensor, axis) == line] or axes
    return _Found(on_axes(tensor.shape, axes), batch.size, batch.shuffled) if axes else None


def _locate(tensor: torch.Tensor, batches: Sequence[Batch]) -> _Found | None:
    fields = [(batch, field) for batch in batches for field in batch.fields]
    storage = tensor.untyped_storage()
    for batch, field in fields:
        if field.storage() is storage:
            return _as_view(tensor, batch, field)
    if tensor.grad_fn is None:
        for batch, field in fields:
            if found := _as_copy(tensor, batch, field):
                return found
    one_sample = any(batch.stacked and tensor.dim() > 1 and tensor.shape == field.shape[1:] for batch, field in fields)
    return _NO_BATCH if one_sample else None


def _hypotheses(tensors: Sequence[torch.Tensor], size: int, anywhere: bool) -> list[tuple[torch.Tensor, Label]]:
    fitting = [tensor for tensor in tensors if size in (tensor.shape if anywhere else tensor.shape[:1])]
    return [(tensor, on_axes(tensor.shape, _axes_of_size(tensor.shape, size))) for tensor in fitting]


def gather(tensors: Sequence[torch.Tensor], batch_size: int | None, has_taken_batches: bool) -> Evidence | None:
    """None means that the inputs hold no batch, or none that can be found."""
    tensors = [
        tensor for tensor in tensors if tensor.dim() and tensor.numel() and not isinstance(tensor, torch.nn.Parameter)
    ]
    batches = _batches.recent()
    found = [(tensor, _locate(tensor, batches)) for tensor in tensors]
    others = [tensor for tensor, place in found if place is None]
    located = [(tensor, place) for tensor, place in found if place is not None and place.label is not None]
    if located:
        first = max((place for _, place in located), key=lambda place: place.size > 1)
        inputs = [(tensor, place.label) for tensor, place in located if place.size == first.size and place.label]
        return Evidence(first.size, inputs + _hypotheses(others, first.size, anywhere=False), first.shuffled)
    if batch_size is not None:
        inputs = _hypotheses(others, batch_size, anywhere=True)
        return Evidence(batch_size, inputs) if inputs else None
    if len(others) < len(tensors) or not others:
        return None
    training = torch.is_grad_enabled()
    live = [loader.batches[-1] for loader in list(_batches.live.values()) if loader.batches]
    for batch in live if training else ():
        if batch.size and batch.size > 1 and (inputs := _hypotheses(others, batch.size, anywhere=False)):
            return Evidence(batch.size, inputs, batch.shuffled)
    if any(batch.size is None or batch.size == 1 for batch in live) or (not training and (live or has_taken_batches)):
        return None
    size = max(others, key=lambda tensor: tensor.dim()).shape[0]
    inputs = [(tensor, on_axes(tensor.shape, [0])) for tensor in others if tensor.shape[0] == size]
    return Evidence(size, inputs, guessed=True)
