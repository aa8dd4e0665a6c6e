"""The one search for the samples at fault. Every check of a step ends in `find_samples`.

It takes three steps, and a step that is not proven makes the answer unknown:

1. From bad values to their rows, in whatever layout the tensor has. The loader does that with the same code.
2. From a row of that tensor to a row of the batch. The loop may have reordered them, so a `RowMap` says which is which.
3. From a row of the batch to its sample. Under the default collate that is the row's position. Under any other it is
   what the fetcher has proven, or has kept the evidence for (`_checks/rows.py` and `deferred_rows.py`).

A sample is given as its *entry*: its position among the batch's keys, before any collate has sorted them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._checks.bad_rows import bad_rows, samples_of
from ..._core.history import Batch


class RowMap(NamedTuple):
    """A batch, and how the rows of some tensors lie in it. It comes from `own_rows` or from `matching.map_rows`."""

    batch: Batch
    rows: Sequence[int | None]  # for each row of the tensors, its row in the batch, if that is proven
    is_own: bool = False  # the tensors are the batch's own fields, so what the collate has done to them is known


def own_rows(batch: Batch) -> RowMap:
    """Return the map for a field of the batch, as the loader has yielded it."""
    return RowMap(batch, range(batch.sample_count), is_own=True)


def find_samples(row_map: RowMap, bad: Tensor | Sequence[int]) -> list[int] | None:
    """Return the entries of the samples at fault, or None unless there are some and all of them are proven.

    `bad` is a mask that is True at a tensor's bad values, or the rows that have failed some test.
    """
    batch = row_map.batch
    size = len(row_map.rows)
    rows: Sequence[int] | None
    if not isinstance(bad, Tensor):
        rows = bad
    elif not row_map.is_own:
        rows = bad_rows(bad, size, "model")
    elif batch.size is None or has_samples_first(batch, bad.shape):
        rows = bad_rows(bad, size, "default collate")
    else:
        joined = _samples_in_a_joined_field(batch, bad)
        if joined or size not in bad.shape[:2]:
            return joined
        rows = bad_rows(bad, size, "model")  # time may come first, also where it is as long as the batch
    if not rows:
        return None

    batch_rows = samples_of(rows, row_map.rows)
    if batch_rows is None:
        return None
    return samples_of(batch_rows, entry_of_each_row(batch))


def stand_out(batch: Batch, entries: Sequence[int]) -> bool:
    """Return True if these samples differ from most of their batch, or from the batches that went well before it.

    A fault that most samples share is one of the model or of the loop, and none of them is blamed.
    """
    size = batch.sample_count
    if size > 2:
        return 0 < 2 * len(entries) < size
    if size == 1 and any(earlier.sample_count > 1 for earlier in batch.earlier()):
        return False  # a short last batch may be the very cause
    return len(entries) == 1 and batch.known_samples.is_not_the_first


def has_samples_first(batch: Batch, shape: Sequence[int]) -> bool:
    """Return True if a field of this shape has the batch on its first axis, and cannot have it on its second."""
    if not shape or shape[0] != batch.size:
        return False
    is_square = len(shape) > 1 and shape[1] == batch.size
    return batch.stacked or not is_square


def entry_of_each_row(batch: Batch) -> Sequence[int | None]:
    """Return for each row of the batch its sample, or None where that is not proven."""
    if batch.stacked or batch.sample_count == 1:
        return range(batch.sample_count)
    order = batch.known_samples.notes.order
    if order is None:
        return []
    return order[: batch.sample_count]


def sample_lengths(batch: Batch) -> Sequence[tuple[int, ...]]:
    """Return, for each axis of each field that a custom collate was given, its length in each sample."""
    return batch.known_samples.notes.lengths


def _samples_in_a_joined_field(batch: Batch, bad: Tensor) -> list[int] | None:
    """Return the samples behind the bad values of a field whose samples were joined end to end."""
    order = batch.known_samples.notes.order
    if not bad.dim() or order is None or len(order) != batch.size:
        return None
    fitting = {lengths for lengths in sample_lengths(batch) if sum(lengths) == len(bad)}
    if len(fitting) != 1:
        return None
    lengths = fitting.pop()

    # A sample's span is known if all the rows before it are, or all those after it.
    from_the_start = _entry_at_each_position(order, lengths)
    from_the_end = _entry_at_each_position(order[::-1], lengths)
    entries = set()
    for position in bad.nonzero()[:, 0].tolist():
        to_the_end = len(bad) - 1 - position
        if position < len(from_the_start):
            entries.add(from_the_start[position])
        elif to_the_end < len(from_the_end):
            entries.add(from_the_end[to_the_end])
        else:
            return None
    return sorted(entries) or None


def _entry_at_each_position(order: Sequence[int | None], lengths: Sequence[int]) -> list[int]:
    """Return the sample at each position of a joined field, up to the first row whose sample is unknown."""
    entries = []
    for entry in order:
        if entry is None:
            break
        entries += [entry] * lengths[entry]
    return entries
