"""Where is the batch axis in a call's inputs? Best evidence first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core import history
from .._core.history import Batch, Field
from . import compat
from .labels import MIXED, Kind, Label, at_steps, on_axes

_TELLING = 4  # fewer values may rise and fall together by chance


class Evidence(NamedTuple):
    size: int
    inputs: list[tuple[torch.Tensor, Label]]
    shuffled: bool = False
    guessed: bool = False  # nothing is known, and axis 0 is only assumed


class _Found(NamedTuple):
    """`label` is None for a tensor that is one sample, or whose layout does not show the batch."""

    label: Label | None
    size: int = 0
    shuffled: bool = False


_NO_BATCH = _Found(None)
_LIKE_A_SAMPLE = _Found(None, 1)  # by its shape alone, so a batch among the other inputs outweighs it


def _axes_of_size(shape: Sequence[int], size: int) -> list[int]:
    return [axis for axis, each in enumerate(shape) if each == size]


def _hides_the_batch(tensor: torch.Tensor, batch: Batch, field: Field) -> bool:
    """A custom collate may give several rows a sample, or drop some, and a later axis has the batch size by chance.

    So where the first axis has another size, only what looks like padded time-major sequences is believed.
    """
    shape = field.shape
    if batch.stacked or not batch.size or not shape or shape[0] == batch.size:
        return False
    sequences = len(shape) == 3 or (len(shape) == 2 and not tensor.is_floating_point())
    rows = shape[0] % batch.size == 0 or any(other.shape == shape[:1] for other in batch.fields)
    return not sequences or shape[1] != batch.size or rows


def _as_view(tensor: torch.Tensor, whole: torch.Size, strides: Sequence[int], batch: Batch) -> _Found:
    """`strides` leads from one sample to the next in the tensor that is viewed, under each hypothesis."""
    assert batch.size is not None
    if len(strides) == 1 and tensor.is_contiguous() and tensor.numel() == whole.numel():
        return _Found(at_steps(strides), batch.size, batch.shuffled)  # any reshape of the whole
    places = [axis for axis in range(tensor.dim()) if tensor.stride(axis) in strides and tensor.shape[axis] > 1]
    sizes = {tensor.shape[axis] for axis in places}
    if len(places) != len(strides) or len(sizes) != 1 or max(sizes) > batch.size:
        return _NO_BATCH
    return _Found(on_axes(tensor, places), sizes.pop(), batch.shuffled)


def _in_field(tensor: torch.Tensor, batch: Batch, field: Field) -> _Found:
    if batch.size is None or field.single is not None or _hides_the_batch(tensor, batch, field):
        return _NO_BATCH
    if batch.size == 1:
        return _Found(Label(Kind.BATCH), 1) if tensor.shape == field.shape and field.shape[:1] == (1,) else _NO_BATCH
    axes = [0] if batch.stacked else _axes_of_size(field.shape, batch.size)
    return _as_view(tensor, field.shape, [field.strides[axis] for axis in axes if field.shape], batch)


def _sizes(shape: Sequence[int]) -> list[int]:
    return sorted(size for size in shape if size != 1)


def _could_be_copy(tensor: torch.Tensor, field: Field) -> bool:
    if tensor.grad_fn is not None or _sizes(tensor.shape) != _sizes(field.shape):
        return False
    if len(_sizes(field.shape)) > 1 or tensor.shape == field.shape:
        return True
    # One axis is little to go by: one latent code, or a preview of it, looks like the labels.
    return torch.is_grad_enabled() and tensor.shape[:1] != (1,)


def _axes_in_copy(copy: torch.Tensor, size: int, fields: Sequence[Field]) -> list[int]:
    axes = _axes_of_size(copy.shape, size)
    lines = [_cast(field.line, copy.dtype) for field in fields if field.line]
    telling = [line for line in lines if len(set(line)) > 1]  # padding is the same along any axis
    if len(axes) < 2 or not telling or copy.is_meta:
        return axes
    own = {axis: history.middle_line(copy, axis) for axis in axes}
    return [axis for axis in axes if any(_is_rescaled(own[axis], line) for line in telling)] or axes


def _is_rescaled(values: list[Any], line: list[Any]) -> bool:
    """True if `values` are those of `line`, perhaps normalised or, if there are many, a little noised."""
    if values == line or len(line) < _TELLING or isinstance(values[0], complex):
        return values == line
    least = 0.9 if len(line) >= 16 else 0.99 if len(line) >= 8 else 0.999999
    return bool(torch.tensor([values, line], dtype=torch.float64, device="cpu").corrcoef()[0, 1] > least)


def _is_recorded(tensor: torch.Tensor, batch: Batch) -> bool:
    """One axis is little to go by, so its values must be those of a field."""
    lines = [field.line for field in batch.fields if field.shape.numel() == tensor.numel()]
    values = [] if tensor.is_meta else tensor.tolist()
    return not values or any(line is None or _is_rescaled(values, _cast(line, tensor.dtype)) for line in lines)


def _cast(line: list[Any], dtype: torch.dtype) -> list[Any]:
    return torch.tensor(line, device="cpu").to(dtype).tolist()


def _as_copy(tensor: torch.Tensor, copy: torch.Tensor, batches: Sequence[Batch]) -> _Found | None:
    """`tensor` is `copy` or a view of it."""
    for batch in batches:
        if not (fields := [field for field in batch.fields if _could_be_copy(copy, field)]):
            continue
        if (
            batch.size is None
            or batch.size == 1
            or fields[0].single is not None
            or _hides_the_batch(copy, batch, fields[0])
        ):
            return _in_field(tensor, batch, fields[0])
        if axes := _axes_in_copy(copy, batch.size, fields):
            if tensor is copy:
                label = on_axes(copy, axes)._replace(assumed=copy.dim() == 1 and not _is_recorded(copy, batch))
                return _Found(label, batch.size, batch.shuffled)
            return _as_view(tensor, copy.shape, [copy.stride(axis) for axis in axes], batch)
    return None


def _is_like_a_sample(tensor: torch.Tensor, batches: Sequence[Batch]) -> bool:
    """With or without an axis of 1 in front, unless that is what the loader has just yielded."""
    shapes = [field.shape[1:] for batch in batches if batch.stacked for field in batch.fields]
    alone = tensor.shape[:1] == (1,) and tensor.shape[1:] in shapes and all(batch.size != 1 for batch in batches[:1])
    return alone or tensor.shape in shapes


def _locate(tensor: torch.Tensor, batches: Sequence[Batch]) -> _Found | None:
    storage = tensor.untyped_storage()
    held = history.held()  # a trainer may fetch all the batches of an optimizer step before it runs the first
    for batch in held:
        for field in batch.fields:
            if field.storage() is storage:
                return _in_field(tensor, batch, field)
    base = compat.viewed(tensor)
    found = None if base is None or _is_like_a_sample(base, batches) else _as_copy(tensor, base, batches)
    if base is not None and found is not None and (found.label or tensor.numel() != base.numel()):
        return found
    # Before copies, since one image of 3 channels may have the sizes of a batch of 3 masks.
    if _is_like_a_sample(tensor, batches):
        return _LIKE_A_SAMPLE
    alike = [batch for batch in held if any(field.shape == tensor.shape for field in batch.fields)]
    alike = [batch for batch in alike if tensor.dim() > 1 or _is_recorded(tensor, batch)]
    return _as_copy(tensor, tensor, [*batches, *alike])


def _hypotheses(tensors: Sequence[torch.Tensor], size: int) -> list[tuple[torch.Tensor, Label]]:
    return [(tensor, on_axes(tensor, _axes_of_size(tensor.shape, size))) for tensor in tensors]


def _is_made_from(tensor: torch.Tensor, batch: Batch) -> bool:
    """Could the loop have made it from a field, as by resizing, cropping, one-hot coding or cutting into patches?"""
    shape = tensor.shape
    return any(
        shape.numel() == field.shape.numel()
        or shape[1] == field.shape[1]
        or (len(shape) == len(field.shape) and shape[-1] == field.shape[-1])
        or len(shape) == 4
        for field in batch.fields
        if min(len(shape), len(field.shape)) > 1 and field.shape[0] == batch.size
    )


def _led_by(tensors: Sequence[torch.Tensor], size: int, batches: Sequence[Batch]) -> list[tuple[torch.Tensor, Label]]:
    """Having `size` rows is not enough: a tensor must resemble a field, or have been computed in this step."""
    found = []
    for tensor, label in _hypotheses([tensor for tensor in tensors if tensor.shape[0] == size], size):
        resembles = any(_is_made_from(tensor, batch) for batch in batches)
        if resembles or tensor.grad_fn is not None:
            found.append((tensor, label._replace(assumed=not resembles and tensor.dim() > 2)))
    return found


def _outermost(tensor: torch.Tensor) -> int:
    """The size of the axis that comes first in memory, which a transpose does not change."""
    return max((stride * (size > 1), size) for stride, size in zip(tensor.stride(), tensor.shape))[1]


def _is_time_major(tensor: torch.Tensor, sizes: Sequence[int | None]) -> bool:
    """True for the transpose of a micro-batch, a doubled batch or another loader's, whatever its length."""
    rows, length = _outermost(tensor), tensor.shape[0]
    return rows != length and (rows in sizes or length % rows == 0 or rows == 2 * length)


def _was_led_by(tensor: torch.Tensor, size: int) -> bool:
    """True also after a transpose. A later axis of that size is not enough: the last batch may be shorter."""
    return size in (tensor.shape[0], _outermost(tensor))


def gather(
    tensors: Sequence[torch.Tensor], batch_size: int | None, has_taken_batches: bool, is_replica: bool
) -> Evidence | None:
    """None means that the inputs hold no batch, or none that can be found."""
    tensors = [
        tensor for tensor in tensors if tensor.dim() and tensor.numel() and not isinstance(tensor, torch.nn.Parameter)
    ]
    batches = history.recent()
    found = [(tensor, _locate(tensor, batches)) for tensor in tensors]
    others = [tensor for tensor, place in found if place is None]
    located = [(tensor, place) for tensor, place in found if place is not None and place.label is not None]
    if located:
        first = max((place for _, place in located), key=lambda place: place.size > 1)
        inputs = [(tensor, place.label) for tensor, place in located if place.size == first.size and place.label]
        others += [tensor for tensor, place in found if place is _LIKE_A_SAMPLE]
        apart = [(tensor, MIXED) for tensor, place in found if place is _NO_BATCH]
        return Evidence(first.size, inputs + _led_by(others, first.size, batches[:1]) + apart, first.shuffled)
    if is_replica and (share := _share(others, batch_size, batches)):
        return share
    if batch_size is not None:
        inputs = _hypotheses([tensor for tensor in others if _was_led_by(tensor, batch_size)], batch_size)
        return Evidence(batch_size, inputs) if inputs else None
    # Where a size equals the batch size, a loss's two inputs may both look like samples. Only one was computed.
    computed = [tensor.grad_fn is not None for tensor in tensors]
    is_loss = computed in ([True, False], [False, True]) and tensors[0].shape != tensors[1].shape
    usable = [tensor for tensor, place in found if place is None or (is_loss and place is _LIKE_A_SAMPLE)]
    return _unlocated(tensors, has_taken_batches) if tensors and len(usable) == len(tensors) else None


def _sample_shape(batch: Batch, field: Field) -> torch.Size:
    return field.shape if batch.size is None or field.single is not None else field.shape[1:]


def _share(tensors: Sequence[torch.Tensor], batch_size: int | None, batches: Sequence[Batch]) -> Evidence | None:
    """`DataParallel` gives each replica a copy of some of the batch's rows."""
    tails = [field.shape[1:] for batch in batches for field in batch.fields if field.shape[:1] == (batch.size,)]
    parts = [each for each in tensors if each.shape[1:] in tails or (batch_size and batch_size % len(each) == 0)]
    if not parts:
        return None
    inputs = [(tensor, on_axes(tensor, [0])) for tensor in parts if len(tensor) == len(parts[0])]
    return Evidence(len(parts[0]), inputs, any(batch.shuffled for batch in batches[:1]))


def _unlocated(tensors: Sequence[torch.Tensor], has_taken_batches: bool) -> Evidence | None:
    training = torch.is_grad_enabled()
    live = [loader.batches[-1] for loader in list(history.live.values()) if loader.batches]
    upright = [tensor for tensor in tensors if not _is_time_major(tensor, [batch.size for batch in live])]
    for batch in live if training else ():
        if batch.size and batch.size > 1 and (inputs := _led_by(upright, batch.size, [batch])):
            return Evidence(batch.size, inputs, batch.shuffled)
    largest = max(tensors, key=lambda tensor: tensor.dim())
    size = len(largest)
    samples = [_sample_shape(batch, field) for batch in live for field in batch.fields]
    is_resized_sample = any(len(shape) == largest.dim() and shape[0] == size for shape in samples)
    if is_resized_sample or (not training and has_taken_batches):
        return None
    inputs = [(tensor, on_axes(tensor, [0])) for tensor in tensors if tensor.shape[0] == size]
    return Evidence(size, inputs, guessed=True)
