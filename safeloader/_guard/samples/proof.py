"""Which sample each row of a training call is. `step/matching.py` does that for one failing step, and this for all.

Nearly always the main input is a field of the batch, or a copy of one, which is cheap to see, and is tried first.
Values are compared in wide sketches. A usual sketch of an image holds only its top, where many are blank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.history import Batch, Field
from ..._core.sketch import Sketch, wide_sketch_of
from .. import compat
from ..step.matching import rows_among
from ..step.rows import entry_of_each_row

_MOST_SEARCHED = 3  # batches in which changed values are looked for


class Proof(NamedTuple):
    """A call's batch, and for each row of the call its sample's entry in that batch, or None if that is not proven."""

    batch: Batch | None
    entries: Sequence[int | None]
    is_time_first: bool | None = None  # of the input; None if that is not known


def main_inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the inputs that must be proven: the largest. Mixup leaves the labels as they were.

    A mask that the loop has made may be larger than the data, as a causal one is, and has no row for each sample.
    """
    candidates = [tensor for tensor in tensors if tensor.dim() and tensor.dtype is not torch.bool]
    if not candidates:
        return [tensor for tensor in tensors[:1] if tensor.dim()]
    first = candidates[0]
    with_rows = [tensor for tensor in candidates if tensor.shape[0] == first.shape[0] and not _is_square(tensor)]
    if _is_square(first):
        with_rows.insert(0, first)
    largest = max(tensor.numel() for tensor in with_rows)
    main = [tensor for tensor in with_rows if tensor.numel() == largest]
    return [tensor for tensor in main if tensor.is_floating_point()] or main


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1] and tensor.is_floating_point()


def by_identity(inputs: Sequence[Tensor], batches: Sequence[Batch]) -> Proof | None:
    """Return the proof for inputs that all are unchanged fields of one of the `batches`, or None if they are not."""
    for batch in reversed(batches):
        fields = [field for tensor in inputs for field in batch.fields if _is_unchanged(field, tensor)]
        if len(fields) == len(inputs):
            return _of_a_whole_field(batch, fields[0])
    return None


def _is_unchanged(field: Field, tensor: Tensor) -> bool:
    """Return True if a tensor is the field as it was. Torch does not count a write through NumPy or `.data`."""
    if not field.is_unchanged(tensor):
        return False
    kept = field.wide_sketch
    if kept is None or kept.values is None or compat.is_asynchronous(tensor):
        return True
    present = wide_sketch_of(compat.plain(tensor)).values
    return present is not None and torch.equal(present, kept.values)


def sketch_to_match(tensor: Tensor, batch: Batch | None) -> Sketch:
    """Return the wide sketch of an input. If the loop has moved an image's channels to the front, they go back."""
    tensor = compat.plain(tensor)
    shapes = [field.shape for field in batch.fields] if batch is not None else []
    if tensor.dim() > 2 and tensor.shape not in shapes and tensor.movedim(1, -1).shape in shapes:
        tensor = tensor.movedim(1, -1)
    return wide_sketch_of(tensor)


def _row_count(batch: Batch) -> int:
    """Return how many rows a batch has, which are fewer than its samples if the collate has left some out."""
    intact = batch.known_samples.notes.intact
    if intact is not None and intact.order:
        return len(intact.order)
    return batch.sample_count


def _of_a_whole_field(batch: Batch, field: Field) -> Proof:
    if _is_of_one_sample(field, batch):
        return Proof(batch, [None] * batch.sample_count)
    intact = batch.known_samples.notes.intact
    size = _row_count(batch)
    is_time_first = field.shape[0] != size or (intact is not None and intact.is_time_first)
    return _of_rows(batch, field, range(size), is_time_first)


def _is_of_one_sample(field: Field, batch: Batch) -> bool:
    """Return True for an item of a collate's list of samples. The list `[x, y]` of a batch of two only looks so."""
    if field.single is None or batch.sample_count == 1:
        return False
    return any(each.shape[:1] != (batch.size,) for each in batch.fields)


def _of_rows(batch: Batch, field: Field, rows: Sequence[int | None], is_time_first: bool | None) -> Proof:
    """Return the proof for a call whose rows are these rows of a field."""
    entry_of_row = entry_of_each_row(batch)
    intact = batch.known_samples.notes.intact
    if intact is not None:
        entry_of_row = () if field.path in intact.changed else intact.order
    if len(entry_of_row) != _row_count(batch):
        return Proof(batch, [None] * len(rows), is_time_first)
    return Proof(batch, [None if row is None else entry_of_row[row] for row in rows], is_time_first)


class ValueMatcher:
    """Proves rows by their values. It remembers the last batch that it has found, since the next one follows that."""

    def __init__(self) -> None:
        self._last_serial = 0

    def prove(self, inputs: Sequence[Sketch], batches: Sequence[Batch]) -> Proof:
        """Return the proof for a call with these main inputs, whose wide sketches are on the CPU."""
        likeliest_first = self._likeliest_first(batches)
        proof = _as_copies(inputs, likeliest_first)
        if proof is None:
            proof = _as_changed(inputs, likeliest_first[:_MOST_SEARCHED])
        if proof is None:
            return Proof(None, [None] * inputs[0].shape[0])
        assert proof.batch is not None
        self._last_serial = proof.batch.serial
        return proof

    def _likeliest_first(self, batches: Sequence[Batch]) -> list[Batch]:
        if not batches or not batches[-1].may_be_prefetched:
            return list(reversed(batches))
        present_epoch = batches[-1].known_samples.of_epoch
        unused = [batch for batch in batches if batch.serial > self._last_serial]
        following = [batch for batch in unused if batch.known_samples.of_epoch is present_epoch]
        used_last = [batch for batch in batches if batch.serial == self._last_serial]
        return list(dict.fromkeys([*following[:1], *used_last, *following[1:], *reversed(batches)]))


def _as_copies(inputs: Sequence[Sketch], batches: Sequence[Batch]) -> Proof | None:
    """Return the proof if each input has the values of a field, as after `.to(device)` or `.flatten(1)`."""
    for batch in batches:
        first = _field_with_the_values(inputs[0], batch)
        if first is not None and all(_field_with_the_values(each, batch) is not None for each in inputs[1:]):
            return _of_a_whole_field(batch, first)
    return None


def _field_with_the_values(given: Sketch, batch: Batch) -> Field | None:
    if given.values is None:
        return None
    for field in batch.fields:
        kept = field.wide_sketch
        if kept is None or kept.values is None or not kept.values.is_cpu:
            continue
        if kept.shape.numel() != given.shape.numel() or kept.values.numel() != given.values.numel():
            continue
        if kept.dtype.is_floating_point and not given.dtype.is_floating_point:
            continue
        values = kept.values.to(given.dtype)
        if not torch.equal(values.flatten(), given.values.flatten()):
            continue
        has_only_equal_rows = not kept.is_whole and len(values) > 1 and bool((values == values[0]).all())
        if not has_only_equal_rows:
            return field
    return None


def _as_changed(inputs: Sequence[Sketch], batches: Sequence[Batch]) -> Proof | None:
    """Return the proof for inputs that the loop has sorted, split, cut, transposed or rescaled."""
    given = inputs[0]
    for batch in batches:
        for field in batch.fields:
            kept = field.wide_sketch
            if kept is None or kept.values is None or not kept.values.is_cpu or _is_of_one_sample(field, batch):
                continue
            rows = rows_among(given, kept, _row_count(batch))
            if any(row is not None for row in rows):
                return _of_rows(batch, field, rows, _is_time_first(given, kept, rows))
    return None


def _is_time_first(given: Sketch, kept: Sketch, rows: Sequence[int | None]) -> bool | None:
    """Return whether a changed input has its `rows` on the second axis, or None if it is square and that is open."""
    if given.shape[:2] != (len(rows), len(rows)):
        return given.shape[0] != len(rows)
    if given.values is None or kept.values is None or not given.is_whole or rows[0] is None:
        return None
    if given.shape[2:] != kept.shape[2:] or len(kept.shape) < 2 or kept.shape[0] != len(rows):
        return None
    row = kept.values[rows[0]].to(given.dtype)
    for first_row, is_time_first in ((given.values[0], False), (given.values[:, 0], True)):
        if torch.equal(first_row, row[: len(rows)]) or torch.equal(first_row, row[-len(rows) :]):
            return is_time_first
    return None
