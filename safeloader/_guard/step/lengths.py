"""What the lengths of a batch's samples show: that a bad value is only padding, or that a sample is too long."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.findings import Finding, amend
from ..._core.history import Batch
from .naming import about
from .rows import find_samples, own_rows, sample_lengths, stand_out

_SLACK = 8  # a collate may add special tokens, or pad to a multiple
_MOST_SPECIAL_TOKENS = 2


def is_padding(batch: Batch, bad: Tensor, has_the_value: Tensor) -> bool:
    """Return True if the bad values of a field are all one value, with which its shorter rows end or begin."""
    if bad.dim() != 2 or not torch.equal(bad, has_the_value) or batch.size not in bad.shape:
        return False
    if len(bad) != batch.size:
        bad = bad.T
    width = bad.shape[1]
    counts = bad.sum(1).tolist()
    changes = bad.int().diff()
    is_at_one_end = (changes >= 0).all() or (changes <= 0).all()
    if not is_at_one_end or width in counts:
        return False

    candidates = _lengths_padded_to(batch, width)
    if candidates:
        return _are_the_lengths([width - count for count in counts], candidates)
    # With no lengths on record, one bad value at the end of one row may just be a bad value.
    if batch.stacked:
        return len(counts) - counts.count(0) > 1
    return sum(counts) > 1


def _lengths_padded_to(batch: Batch, width: int) -> list[tuple[int, ...]]:
    """Return the samples' lengths along each axis that a collate may have padded to `width`."""
    return [lengths for lengths in sample_lengths(batch) if abs(max(lengths) - width) <= _SLACK]


def _are_the_lengths(filled: list[int], candidates: list[tuple[int, ...]]) -> bool:
    """Return True if the rows are filled as far as the samples are long, but for tokens that all have been given."""
    if all(max(filled) < max(lengths) for lengths in candidates):
        return False
    for lengths in candidates:
        added = {in_row - in_sample for in_row, in_sample in zip(sorted(filled), sorted(lengths))}
        if len(added) == 1:
            return True
    return False


def too_long(finding: Finding, batch: Batch | None, length: int, most: int, allowed: str) -> Finding:
    """Return the finding of a batch that has this `length`, where the model takes `most`.

    It names the samples that are too long, if they are few. `allowed` is a clause that states the limit.
    """
    finding = amend(finding, help=(f"cut the samples to a length of {most}, or give the model more positions",))
    if batch is not None:
        longest, entries = _samples_longer_than(batch, length, most)
        if entries and stand_out(batch, entries):
            return about(amend(finding, problem=f"has a length of {longest:,}, but {allowed}"), batch, entries)
    return about(amend(finding, problem=f"this batch has a length of {length:,}, but {allowed}"), batch)


def _samples_longer_than(batch: Batch, length: int, most: int) -> tuple[int, list[int] | None]:
    """Return the greatest length of a sample, and the samples that are too long, if both are known."""
    candidates = [lengths for lengths in _lengths_padded_to(batch, length) if len(set(lengths)) > 1]
    if candidates:
        of_samples = min(candidates, key=lambda lengths: abs(max(lengths) - length))
        return max(of_samples), _longest_first(list(of_samples), length, most)
    of_rows = _lengths_of_rows(batch, length)
    if not of_rows:
        return length, None
    return max(of_rows), find_samples(own_rows(batch), _longest_first(of_rows, length, most))


def _longest_first(lengths: list[int], padded_length: int, most: int) -> list[int]:
    """Return the positions in `lengths` of those that exceed `most`, once they have their special tokens."""
    added = min(padded_length - max(lengths), _MOST_SPECIAL_TOKENS)
    over = [position for position, length in enumerate(lengths) if length + added > most]
    return sorted(over, key=lambda position: -lengths[position])


def _lengths_of_rows(batch: Batch, length: int) -> list[int]:
    """Return the length of each row by the batch's attention mask, which a collate that tokenises text gives."""
    for field in batch.fields:
        if field.sketch is None or not field.sketch.is_whole or "mask" not in str(field.path):
            continue
        mask = field.sketch.values
        if mask is not None and mask.dim() == 2 and abs(mask.shape[1] - length) <= _SLACK:
            return (mask != 0).sum(1).tolist()
    if batch.sample_count == 1:
        return [length]
    return []
