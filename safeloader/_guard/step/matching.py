"""Which batch a call was given, and which of its samples each row is. The loader may be ahead of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._core import history
from ..._core.history import Batch
from ..._core.sketch import Sketch

_FIRM = 32  # so many equal values are no coincidence
_CORRELATED = 0.9


class Place(NamedTuple):
    batch: Batch
    rows: Sequence[int | None]  # for each row of the call's inputs, its row in the batch


class _Match(NamedTuple):
    score: float = 0
    rows: list[int | None] | None = None  # None: the rows are in their own order


def locate(
    sketches: Sequence[Sketch], yielded: int, newest: Batch | None, decisive: Sketch | None = None
) -> Place | None:
    """`newest` is the batch that had been yielded last at the time of the call, and `yielded` its number.

    `decisive` is the very argument that has failed. With two loaders, the latest call may be on the other's batch.
    """
    sketches = [*([decisive] if decisive else []), *sketches]
    inputs = [replace(each, values=_plain(each.values)) for each in sketches if each.values is not None and each.shape]
    is_decisive = decisive is not None and decisive.values is not None and decisive.shape.numel() >= 4
    found = []
    for batch in [batch for batch in history.traced.copy() if batch.serial <= yielded][::-1]:
        fields = [field.sketch for field in batch.fields if field.sketch and field.sketch.values is not None]
        matches = [max((_match(each, field) for field in fields), key=_score, default=_Match()) for each in inputs]
        score = sum(map(_score, matches))
        if score >= _FIRM or (score and (batch is newest or _is_ahead(batch))):
            rows = max(matches, key=_score).rows
            rank = is_decisive and matches[0].score >= 4, score
            found.append((rank, Place(batch, range(batch.size or 1) if rows is None else rows)))
    best = [place for score, place in found if score == max(score for score, _ in found)]
    if best and (not _is_ahead(best[0].batch) or all(_same_samples(best[0].batch, each.batch) for each in best)):
        return best[0]
    # A loop that has never been behind its loader is on the newest batch, however it has changed the values.
    if not best and newest is not None and newest.samples is not None and not _is_ahead(newest):
        size = newest.size or 1
        if newest.size is None or not sketches or any(size in each.shape[:2] for each in sketches):
            # Loops augment images and keep their order. Sequences that match nothing may well have been sorted.
            is_text = any(len(each.shape) == 2 and not each.dtype.is_floating_point for each in inputs)
            return Place(newest, [None] * size if is_text and size > 1 else range(size))
    return None


def _score(match: _Match) -> float:
    return match.score


def _is_ahead(batch: Batch) -> bool:
    return batch.samples is not None and batch.samples.loader.is_ahead


def _same_samples(one: Batch, other: Batch) -> bool:
    """As in two epochs of a loader that does not shuffle."""
    assert one.samples is not None and other.samples is not None
    return one is other or (one.samples.keys is not None and one.samples.keys == other.samples.keys)


def _plain(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().double().nan_to_num(0.5, 1.5, -1.5)


def _match(given: Sketch, field: Sketch) -> _Match:
    assert given.values is not None and field.values is not None
    if not field.shape or not field.values.numel() or not given.values.numel():
        return _Match()
    ours, theirs = given.values, _plain(field.values)
    if given.dtype.is_floating_point:  # the loop may have rounded them
        rounded = _plain(field.values.to(given.dtype))
        theirs = rounded if field.dtype.is_floating_point else theirs
    if given.is_whole != field.is_whole:
        return _Match()
    if given.shape.numel() == field.shape.numel() and ours.numel() == theirs.numel():
        turned = theirs.transpose(0, 1) if given.is_whole and theirs.dim() > 1 else theirs
        if torch.equal(ours.flatten(), theirs.flatten()) or torch.equal(ours.flatten(), turned.flatten()):
            return _Match(2 * ours.numel() if ours.numel() >= _FIRM else ours.numel())
    if given.is_whole and ours.dim() == theirs.dim() > 1 and len(ours) == len(theirs) and ours.shape[1] > 1:
        width = ours.shape[1]  # the inputs or the targets of a language model
        if any(torch.equal(ours, part) for part in (theirs[:, :width], theirs[:, -width:])):
            return _Match(ours.numel())
    if given.is_whole and ours.dim() == theirs.dim() > 1 and ours.shape[1:] != theirs.shape[1:]:
        # The loop has sorted the sequences, and cut their padding or made them time-major.
        forms = [(one, other) for one in (ours, ours.transpose(0, 1)) for other in (theirs, theirs.transpose(0, 1))]
        fitting = [(one, other[:, : one.shape[1]]) for one, other in forms if one.shape[2:] == other.shape[2:]]
        sorts = [_as_some_rows(one.flatten(1), other.flatten(1)) for one, other in fitting if one.shape == other.shape]
        if (match := max(sorts, key=_score, default=_Match())).score:
            return match
    if given.shape[1:].numel() != field.shape[1:].numel():
        return _Match()
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    return max(_as_some_rows(ours, theirs), _as_normalised(ours, theirs), key=_score)


def _as_some_rows(ours: torch.Tensor, theirs: torch.Tensor) -> _Match:
    """The loop has split the batch, filtered it or sorted it."""
    places: dict[tuple[float, ...], int | None] = {}
    for number, row in enumerate(map(tuple, theirs.tolist())):
        places[row] = None if row in places else number
    rows = [places.get(tuple(row), -1) for row in ours.tolist()]
    if -1 in rows or ours.shape[1] < 2:
        return _Match()
    return _Match(ours.shape[1] * sum(row is not None for row in rows), rows)


def _as_normalised(ours: torch.Tensor, theirs: torch.Tensor) -> _Match:
    if ours.shape != theirs.shape or len(ours) < 4:
        return _Match()
    varying = (ours.std(0) > 0) & (theirs.std(0) > 0)
    ours, theirs = ((each - each.mean(0))[:, varying] / each.std(0)[varying] for each in (ours, theirs))
    correlation = float((ours * theirs).sum(0).mean()) / (len(ours) - 1)
    return _Match(ours.numel() * correlation) if ours.numel() >= _FIRM and correlation > _CORRELATED else _Match()


def rows_of(bad: torch.Tensor, size: int) -> list[int] | None:
    """The rows, out of `size`, in which `bad` is true. None if its layout does not show them.

    The batch may be on either of the first two axes, or folded into the first. The fewest rows are the likeliest.
    """
    if size == 1:
        return [0] if bad.any() else []
    layouts = [bad.movedim(axis, 0) for axis, length in enumerate(bad.shape[:2]) if length == size]
    if not layouts and bad.dim() and bad.numel() and len(bad) % size == 0:
        layouts = [bad.unflatten(0, (size, -1)), bad.unflatten(0, (-1, size)).movedim(1, 0)]
    choices = sorted((each.reshape(size, -1).any(1).nonzero().flatten().tolist() for each in layouts), key=len)
    if not choices or (len(choices[0]) == len(choices[-1]) and choices[0] != choices[-1]):
        return None
    if bad.shape[:2] == (size, size) and bad.reshape(size, -1).any(1).all():
        return None  # one column may be a feature as well as a sample
    return choices[0]
