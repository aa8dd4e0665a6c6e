"""What the lengths of a batch's samples show, where a custom collate has padded or joined them."""

from __future__ import annotations

import bisect
import itertools

import torch

from ..._core.findings import Finding, amend
from ..._core.history import Batch
from .matching import Place
from .naming import about, are_few, entries_of

_SLACK = 8  # a collate may add special tokens, or pad to a multiple


def _columns(batch: Batch) -> list[list[int]]:
    """For each field of the samples and each of its axes, the length in each sample."""
    assert batch.samples is not None
    fields = [shapes for shapes in batch.samples.notes.shapes if len(set(map(len, shapes))) == 1]
    return [list(lengths) for shapes in fields for lengths in zip(*shapes)]


def is_padding(batch: Batch, bad: torch.Tensor, is_value: torch.Tensor) -> bool:
    """True if the bad values are all one value, with which the rows end or begin."""
    if bad.dim() != 2 or not torch.equal(bad, is_value) or batch.size not in bad.shape:
        return False
    bad = (bad if len(bad) == batch.size else bad.T).int()
    counts = bad.sum(1).tolist()
    if not ((bad.diff() >= 0).all() or (bad.diff() <= 0).all()) or bad.shape[1] in counts:
        return False
    if columns := [lengths for lengths in _columns(batch) if abs(max(lengths) - bad.shape[1]) <= _SLACK]:
        filled = [bad.shape[1] - number for number in sorted(counts, reverse=True)]
        return any(len({a - b for a, b in zip(filled, sorted(lengths))}) == 1 for lengths in columns) and any(
            max(filled) >= max(lengths) for lengths in columns
        )
    return sum(map(bool, counts)) > 1 or (not batch.stacked and sum(counts) > 1)


def joined_entries(batch: Batch, bad: torch.Tensor) -> list[int] | None:
    """For a field whose samples were joined end to end."""
    assert batch.samples is not None
    if not bad.dim() or list(batch.samples.notes.order or ()) != list(range(batch.size or 0)):
        return None
    columns = {tuple(lengths) for lengths in _columns(batch) if sum(lengths) == len(bad)}
    if len(columns) != 1:
        return None
    ends = list(itertools.accumulate(columns.pop()))
    return sorted({bisect.bisect_right(ends, row) for row in bad.nonzero()[:, 0].tolist()})


def _lengths_near(batch: Batch, length: int) -> dict[int, int] | None:
    """By entry, the lengths of the samples that were padded to `length`."""
    if columns := [each for each in _columns(batch) if abs(max(each) - length) <= _SLACK and len(set(each)) > 1]:
        return dict(enumerate(min(columns, key=lambda lengths: abs(max(lengths) - length))))
    for field in batch.fields:  # a collate that tokenises text gives an attention mask
        mask = field.sketch.values if field.sketch and field.sketch.is_whole and "mask" in str(field.path) else None
        if mask is not None and mask.dim() == 2 and abs(mask.shape[1] - length) <= _SLACK:
            entries = entries_of(batch, range(len(mask)))
            return dict(zip(entries, (mask != 0).sum(1).tolist())) if entries else None
    return {0: length} if (batch.size or 1) == 1 else None


def too_long(base: Finding, place: Place | None, length: int, most: int, allowed: str) -> Finding:
    """`allowed` is a clause that says what takes `most` positions at the most."""
    base = amend(base, help=(f"cut the samples to a length of {most}, or give the model more positions",))
    lengths = place and _lengths_near(place.batch, length)
    if place is not None and lengths:
        added = min(length - max(lengths.values()), 2)
        entries = sorted((entry for entry in lengths if lengths[entry] + added > most), key=lambda e: -lengths[e])
        if are_few(place.batch, entries):
            return about(amend(base, problem=f"has a length of {lengths[entries[0]]:,}, but {allowed}"), place, entries)
    return about(amend(base, problem=f"this batch has a length of {length:,}, but {allowed}"), place)
