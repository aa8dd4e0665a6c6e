"""What the lengths of a batch's samples show, where a custom collate has padded or joined them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._core.findings import Finding, amend
from ..._core.history import Batch
from .matching import Place
from .naming import about, are_few, entry_of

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
    """Return the samples behind the bad values of a field whose samples were joined end to end."""
    assert batch.samples is not None
    order = batch.samples.notes.order
    if not bad.dim() or order is None or len(order) != batch.size:
        return None
    columns = {tuple(lengths) for lengths in _columns(batch) if sum(lengths) == len(bad)}
    if len(columns) != 1:
        return None
    lengths = columns.pop()
    # A sample's span is known if all the rows before it are, or all those after it.
    from_the_start = _owners(order, lengths)
    from_the_end = _owners(order[::-1], lengths)
    entries = set()
    for position in bad.nonzero()[:, 0].tolist():
        to_the_end = len(bad) - 1 - position
        if position < len(from_the_start):
            entries.add(from_the_start[position])
        elif to_the_end < len(from_the_end):
            entries.add(from_the_end[to_the_end])
        else:
            return None
    return sorted(entries)


def _owners(order: Sequence[int | None], lengths: Sequence[int]) -> list[int]:
    """Return the sample at each position of a joined field, up to the first row whose sample is unknown."""
    owners = []
    for entry in order:
        if entry is None:
            break
        owners += [entry] * lengths[entry]
    return owners


def _lengths_near(batch: Batch, length: int) -> list[tuple[int | None, int]]:
    """Return the samples that were padded to `length`, where they are known, each with its own length."""
    columns = [each for each in _columns(batch) if abs(max(each) - length) <= _SLACK and len(set(each)) > 1]
    if columns:
        return list(enumerate(min(columns, key=lambda lengths: abs(max(lengths) - length))))
    for field in batch.fields:  # a collate that tokenises text gives an attention mask
        if field.sketch is None or not field.sketch.is_whole or "mask" not in str(field.path):
            continue
        mask = field.sketch.values
        if mask is not None and mask.dim() == 2 and abs(mask.shape[1] - length) <= _SLACK:
            return [(entry_of(batch, row), own) for row, own in enumerate((mask != 0).sum(1).tolist())]
    return [(0, length)] if (batch.size or 1) == 1 else []


def too_long(base: Finding, place: Place | None, length: int, most: int, allowed: str) -> Finding:
    """`allowed` is a clause that says what takes `most` positions at the most."""
    base = amend(base, help=(f"cut the samples to a length of {most}, or give the model more positions",))
    lengths = [] if place is None else _lengths_near(place.batch, length)
    if place is not None and lengths:
        lengths.sort(key=lambda pair: -pair[1])
        longest = lengths[0][1]
        added = min(length - longest, 2)
        too_many = [entry for entry, own in lengths if own + added > most]
        entries = [entry for entry in too_many if entry is not None]
        if entries == too_many and are_few(place.batch, entries):
            return about(amend(base, problem=f"has a length of {longest:,}, but {allowed}"), place, entries)
    return about(amend(base, problem=f"this batch has a length of {length:,}, but {allowed}"), place)
