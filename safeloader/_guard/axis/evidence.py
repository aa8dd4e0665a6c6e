"""Where is the batch axis in a call's inputs? Best evidence first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._core import history
from ..._core.history import Batch, Field
from .. import compat
from .copies import CopyTest, axes_of_size, has_the_sizes_of
from .labels import MIXED, Kind, Label, at_steps, on_axes

_MOST_COMPARED = 72  # batches: a trainer that accumulates the gradients of 64 fetches them all first


def _proven() -> bool:
    return True


def _unproven() -> bool:
    return False


class Evidence(NamedTuple):
    """Where the batch is in the inputs of one call."""

    size: int
    inputs: list[tuple[torch.Tensor, Label]]
    shuffled: bool = False
    guessed: bool = False  # nothing is known, and axis 0 is only assumed
    # False if only sizes say that this is the batch. It may wait for a device, so it is asked only after a verdict.
    is_certain: Callable[[], bool] = _proven


class _Found(NamedTuple):
    """`label` is None for a tensor that is one sample, or whose layout does not show the batch."""

    label: Label | None
    size: int = 0
    shuffled: bool = False
    is_certain: Callable[[], bool] = _proven


_NO_BATCH = _Found(None)
_LIKE_A_SAMPLE = _Found(None, 1)  # by its shape alone, so a batch among the other inputs outweighs it


def _running_batches() -> list[Batch]:
    """Return the latest batch of each loader that is in mid-iteration."""
    return [loader.batches[-1] for loader in list(history.live.values()) if loader.batches]


def is_shape_of_a_running_batch(shape: Sequence[int]) -> bool:
    stacked = [batch for batch in _running_batches() if batch.stacked and batch.size]
    return any(field.shape == tuple(shape) for batch in stacked for field in batch.fields)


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
    axes = [0] if batch.stacked else axes_of_size(field.shape, batch.size)
    return _as_view(tensor, field.shape, [field.strides[axis] for axis in axes if field.shape], batch)


def _could_be_copy(tensor: torch.Tensor, field: Field) -> bool:
    if not has_the_sizes_of(tensor, field):
        return False
    if sum(size != 1 for size in field.shape) > 1 or tensor.shape == field.shape:
        return True
    # One axis is little to go by: one latent code, or a preview of it, looks like the labels.
    return torch.is_grad_enabled() and tensor.shape[:1] != (1,)


def _batch_axes(tensor: torch.Tensor, batch: Batch, field: Field) -> list[int]:
    """Return the axes of a field along which its samples may lie. It has none unless it holds several."""
    if batch.size is None or batch.size == 1 or field.single is not None or _hides_the_batch(tensor, batch, field):
        return []
    axes = axes_of_size(field.shape, batch.size)
    if batch.stacked:
        return [axis for axis in axes if axis == 0]
    return axes


def _along(tensor: torch.Tensor, copy: torch.Tensor, axes: Sequence[int], batch: Batch) -> _Found:
    """Return the place of the batch in `tensor`, which is `copy` or a view of it."""
    assert batch.size is not None
    if tensor is copy:
        return _Found(on_axes(copy, axes), batch.size, batch.shuffled)
    return _as_view(tensor, copy.shape, [copy.stride(axis) for axis in axes], batch)


def _by_values(tensor: torch.Tensor, copy: torch.Tensor, candidates: Sequence[tuple[Batch, Field]]) -> _Found | None:
    test = CopyTest(copy)
    for batch, field in candidates:
        own_axes = _batch_axes(copy, batch, field)
        matches = test.matching_axes(field) if own_axes else None
        if matches:
            axes = sorted({match[axis] for match in matches for axis in own_axes})
            return _along(tensor, copy, axes, batch)
    return None


def _is_copy(copy: torch.Tensor, candidates: Sequence[tuple[Batch, Field]]) -> bool:
    alike = [(batch, field) for batch, field in candidates if field.shape == copy.shape]
    return _by_values(copy, copy, alike) is not None


def _by_shape(tensor: torch.Tensor, copy: torch.Tensor, batch: Batch) -> _Found:
    """Return the place that the batch would have if `copy` were one of its fields, which nothing has shown."""
    assert batch.size is not None
    found = _along(tensor, copy, axes_of_size(copy.shape, batch.size), batch)
    return found._replace(is_certain=_unproven)


def _as_copy(tensor: torch.Tensor, copy: torch.Tensor, batches: Sequence[Batch]) -> _Found | None:
    """Look for `copy` among the fields of `batches`, which come newest first. `tensor` is `copy` or a view of it."""
    if copy.grad_fn is not None:
        return None
    candidates = [(batch, field) for batch in batches for field in batch.fields if _could_be_copy(copy, field)]
    alike = [
        (batch, field) for batch, field in candidates if field.shape == copy.shape and _batch_axes(copy, batch, field)
    ]
    running = _running_batches()
    current = next((batch for batch, _ in alike if batch in running), None)

    # Reading the values would wait for the device. Where the shape leaves one place, they are read after a verdict.
    if current is not None and compat.is_asynchronous(copy) and copy.shape.count(current.size) == 1:
        return _by_shape(tensor, copy, current)._replace(is_certain=functools.partial(_is_copy, copy, candidates))

    found = _by_values(tensor, copy, candidates)
    if found is not None:
        return found
    if current is not None and torch.is_grad_enabled():  # the loop may have augmented it
        return _by_shape(tensor, copy, current)
    for batch, field in alike:
        if batch is history.newest() and CopyTest(copy).matching_axes(field) is None:
            return _by_shape(tensor, copy, batch)

    # Sizes are enough to leave a tensor alone, as what may be one sample or the nodes of several graphs.
    recent = history.recent() if candidates else []
    for batch, field in candidates:
        if not _batch_axes(copy, batch, field) and batch in recent:
            return _in_field(tensor, batch, field)
    return None


def _is_like_a_sample(tensor: torch.Tensor, batches: Sequence[Batch]) -> bool:
    """With or without an axis of 1 in front, unless that is what the loader has just yielded."""
    shapes = [field.shape[1:] for batch in batches if batch.stacked for field in batch.fields]
    alone = tensor.shape[:1] == (1,) and tensor.shape[1:] in shapes and all(batch.size != 1 for batch in batches[:1])
    return alone or tensor.shape in shapes


def _locate(tensor: torch.Tensor, batches: Sequence[Batch], held: Sequence[Batch]) -> _Found | None:
    """Look for a tensor among the `held` batches, of which `batches` are the recent ones."""
    storage = tensor.untyped_storage()
    for batch in held:
        for field in batch.fields:
            if field.storage() is storage:
                return _in_field(tensor, batch, field)
    base = compat.viewed(tensor)
    if base is not None and not _is_like_a_sample(base, batches):
        found = _as_copy(tensor, base, held[:_MOST_COMPARED])
        if found is not None and (found.label or tensor.numel() != base.numel()):
            return found
    # Before copies, since one image of 3 channels may have the sizes of a batch of 3 masks.
    if _is_like_a_sample(tensor, batches):
        return _LIKE_A_SAMPLE
    return _as_copy(tensor, tensor, held[:_MOST_COMPARED])


def _hypotheses(tensors: Sequence[torch.Tensor], size: int) -> list[tuple[torch.Tensor, Label]]:
    return [(tensor, on_axes(tensor, axes_of_size(tensor.shape, size))) for tensor in tensors]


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
    """Return where the batch is in these inputs. None means that they hold no batch, or none that can be found."""
    tensors = [
        tensor for tensor in tensors if tensor.dim() and tensor.numel() and not isinstance(tensor, torch.nn.Parameter)
    ]
    batches = history.recent()
    # A trainer may fetch all the batches of an optimizer step before it runs the first.
    held = sorted(history.held(), key=lambda batch: batch.serial, reverse=True)
    found = [(tensor, _locate(tensor, batches, held)) for tensor in tensors]
    located = _located(found, batches, batch_size)
    if located is not None:
        return located

    others = [tensor for tensor, place in found if place is None]
    share = _share(others, batch_size, batches) if is_replica else None
    if share is not None:
        return share
    if batch_size is not None:
        inputs = _hypotheses([tensor for tensor in others if _was_led_by(tensor, batch_size)], batch_size)
        return Evidence(batch_size, inputs) if inputs else None

    # Where a size equals the batch size, a loss's two inputs may both look like samples. Only one was computed.
    computed = [tensor.grad_fn is not None for tensor in tensors]
    is_loss = computed in ([True, False], [False, True]) and tensors[0].shape != tensors[1].shape
    usable = [tensor for tensor, place in found if place is None or (is_loss and place is _LIKE_A_SAMPLE)]
    if not tensors or len(usable) < len(tensors):
        return None
    return _unlocated(tensors, has_taken_batches)


def _located(
    found: Sequence[tuple[torch.Tensor, _Found | None]], batches: Sequence[Batch], batch_size: int | None
) -> Evidence | None:
    """Return the evidence of the inputs that were found in a batch. The surest of them decides its size."""
    located = [(tensor, place) for tensor, place in found if place is not None and place.label is not None]
    if not located:
        return None
    places = [place for _, place in located]
    surest = max(places, key=lambda place: (place.size > 1, place.is_certain is _proven))
    inputs = []
    for tensor, place in located:
        assert place.label is not None
        if place.size == surest.size:
            is_assumed = place is not surest and place.is_certain is not _proven
            inputs.append((tensor, place.label._replace(assumed=is_assumed)))

    others = [tensor for tensor, place in found if place is None or place is _LIKE_A_SAMPLE]
    for tensor, label in _led_by(others, surest.size, batches[:1]):
        inputs.append((tensor, label._replace(assumed=label.assumed or tensor.grad_fn is None)))
    inputs += [(tensor, MIXED) for tensor, place in found if place is _NO_BATCH]
    is_certain = _proven if surest.size == batch_size else surest.is_certain
    return Evidence(surest.size, inputs, surest.shuffled, is_certain=is_certain)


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
    live = _running_batches()
    upright = [tensor for tensor in tensors if not _is_time_major(tensor, [batch.size for batch in live])]
    for batch in live if training else ():
        if batch.size and batch.size > 1 and (inputs := _led_by(upright, batch.size, [batch])):
            return Evidence(batch.size, inputs, batch.shuffled, is_certain=_unproven)
    largest = max(tensors, key=lambda tensor: tensor.dim())
    size = len(largest)
    samples = [_sample_shape(batch, field) for batch in live for field in batch.fields]
    is_resized_sample = any(len(shape) == largest.dim() and shape[0] == size for shape in samples)
    if is_resized_sample or (not training and has_taken_batches):
        return None
    inputs = [(tensor, on_axes(tensor, [0])) for tensor in tensors if tensor.shape[0] == size]
    return Evidence(size, inputs, guessed=True, is_certain=_unproven)
