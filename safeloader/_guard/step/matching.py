"""Which batch a call was given, and which of its samples each row is. The loader may be ahead of the model.

The loop may sort, permute or mix the rows. So a row of an input is a row of the batch only if the input is the batch's
own tensor, or its values match.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..._core import history
from ..._core.history import Batch, Field
from ..._core.sketch import Sketch

_FIRM = 32  # so many equal values are no coincidence
_CORRELATED = 0.9
_MUCH_NEARER = 0.02  # a row's distance from its match, as a share of that from any other row
_MOST_ROWS = 2048  # for a table of the distances between them


class Place(NamedTuple):
    """A batch, and how a call's rows lie in it."""

    batch: Batch
    rows: Sequence[int | None]  # for each row of the call's inputs, its row in the batch, if that is proven


class _Match(NamedTuple):
    """How well an input matches one field."""

    score: float = 0  # about how many values agree
    rows: Sequence[int | None] = ()  # for each row of the input, the one row of the field that it equals
    is_same: bool = False  # it is the field, or all its values agree, so that even equal rows are in their order


def find_batch(
    sketches: Sequence[Sketch], yielded: int, newest: Batch | None, decisive: Sketch | None = None
) -> Batch | None:
    """Return the batch that the sketched tensors have come from.

    `newest` is the batch that had been yielded last at the time of the call, and `yielded` its number.
    `decisive` is the very argument that has failed. With two loaders, the latest call may be on the other's batch.
    """
    if decisive is not None:
        sketches = [decisive, *sketches]
    is_decisive = decisive is not None and decisive.shape.numel() >= 4
    found = []
    for batch in reversed(history.traced.copy()):
        if batch.serial > yielded:
            continue
        scores = [_best_match(each, batch).score for each in sketches]
        score = sum(scores)
        if score >= _FIRM or (score and (batch is newest or _is_ahead(batch))):
            found.append(((is_decisive and scores[0] >= 4, score), batch))
    if not found:
        return newest if _is_on(newest, sketches) else None
    top = max(rank for rank, _ in found)
    best = [batch for rank, batch in found if rank == top]
    if _is_ahead(best[0]) and not all(_same_samples(best[0], each) for each in best):
        return None
    return best[0]


def _is_on(newest: Batch | None, sketches: Sequence[Sketch]) -> bool:
    """A loop that has never been behind its loader is on the newest batch, however it has changed the values."""
    if newest is None or newest.samples is None or _is_ahead(newest):
        return False
    if newest.size is None or not sketches:
        return True
    return any(newest.size in each.shape[:2] for each in sketches)


def place_of(batch: Batch, inputs: Sequence[Sketch]) -> Place:
    """Return the batch, with the rows that the inputs of one call prove."""
    size = batch.size or 1
    matches = {each: _best_match(each, batch) for each in inputs}
    proving = {each: match for each, match in matches.items() if match.is_same or match.rows}
    if not proving or any(_outweighs(each, proving) for each in inputs if each not in proving):
        return Place(batch, [None] * size)
    claims = [match.rows for match in proving.values() if not match.is_same]
    if len(claims) < len(proving) and all(_is_in_order(rows, size) for rows in claims):
        return Place(batch, range(size))
    length = len(max(claims, key=len))
    columns = zip(*(rows for rows in claims if len(rows) == length))
    return Place(batch, [_agreed(column) for column in columns])


def _outweighs(unknown: Sketch, proving: Iterable[Sketch]) -> bool:
    """Return True for an input that matches nothing and may be the main one. Mixup leaves the labels as they were."""
    if unknown.dtype is torch.bool:  # a mask that the loop has made
        return False
    largest = max(each.shape.numel() for each in proving)
    if unknown.dtype.is_floating_point:
        return unknown.shape.numel() >= largest
    return unknown.shape.numel() > largest


def _is_in_order(rows: Sequence[int | None], size: int) -> bool:
    return len(rows) == size and all(row in (None, number) for number, row in enumerate(rows))


def _agreed(claims: Sequence[int | None]) -> int | None:
    rows = set(claims) - {None}
    return rows.pop() if len(rows) == 1 else None


def row_of_single(batch: Batch, sketch: Sketch) -> int | None:
    """Return the row of the one sample that has this tensor, in a batch that holds lists of its samples' tensors."""
    singles = {field: field.path[field.single] for field in batch.fields if field.single is not None}
    rows = {row for field, row in singles.items() if field.sketch is sketch}
    if not rows:
        rows = {row for field, row in singles.items() if _is_copy(sketch, field.sketch)}
    return rows.pop() if len(rows) == 1 else None


def _is_copy(given: Sketch, kept: Sketch | None) -> bool:
    if kept is None or kept.values is None or given.values is None or given.shape != kept.shape:
        return False
    if given.values.numel() < 4:  # a sample that is not on record may have the same label
        return False
    return torch.equal(_plain(given.values), _plain(kept.values))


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


def _best_match(given: Sketch, batch: Batch) -> _Match:
    best = _Match()
    for field in batch.fields:
        match = _match(given, field, batch.size or 1)
        if field.single is not None:  # its rows are no samples
            match = _Match(match.score)
        if given is field.sketch and field.single is None:
            return _Match(max(match.score, 1), is_same=True)
        if match.score > best.score:
            best = match
    return best


def _match(given: Sketch, field: Field, size: int) -> _Match:
    """`size` is that of the field's batch."""
    kept = field.sketch
    if kept is None or kept.values is None or given.values is None or given.is_whole != kept.is_whole:
        return _Match()
    if not kept.values.numel() or not given.values.numel():
        return _Match()
    ours, theirs = _plain(given.values), _plain(kept.values)
    if given.dtype.is_floating_point and kept.dtype.is_floating_point:  # the loop may have rounded them
        theirs = _plain(kept.values.to(given.dtype))
    if given.shape.numel() == kept.shape.numel() and _are_equal(ours, theirs, given.is_whole):
        score = 2 * ours.numel() if ours.numel() >= _FIRM else ours.numel()
        if given.is_whole:
            return _Match(score, is_same=True)
        return _Match(score, _as_some_rows(theirs, theirs, size).rows)  # rows that differ only elsewhere may have moved
    if not given.shape or not kept.shape:
        return _Match()
    if given.is_whole and ours.dim() == theirs.dim() > 1 and ours.shape[1:] != theirs.shape[1:]:
        match = _as_sequences(ours, theirs, size)
        if match.score:
            return match
    if given.shape[1:].numel() != kept.shape[1:].numel():
        return _Match()
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    return max(_as_some_rows(ours, theirs, size), _as_normalised(ours, theirs, size), key=_score)


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor, may_be_turned: bool) -> bool:
    if torch.equal(ours.flatten(), theirs.flatten()):
        return True
    return may_be_turned and theirs.dim() > 1 and torch.equal(ours.flatten(), theirs.transpose(0, 1).flatten())


def _as_sequences(ours: torch.Tensor, theirs: torch.Tensor, size: int) -> _Match:
    """The loop has cut the sequences, as into inputs and targets, and may have sorted or turned them."""
    width = ours.shape[1]
    if width > 1 and (torch.equal(ours, theirs[:, :width]) or torch.equal(ours, theirs[:, -width:])):
        if len(theirs) == size:
            return _Match(ours.numel(), is_same=True)
        if theirs.shape[1] != size:
            return _Match(ours.numel())
    matches = [_Match()]
    for one in (ours, ours.transpose(0, 1)):
        for other in (theirs, theirs.transpose(0, 1)):
            cut = other[:, : one.shape[1]]
            if len(other) == size and one.shape[1:] == cut.shape[1:] and len(one) <= size:
                matches.append(_as_some_rows(one.flatten(1), cut.flatten(1), size))
    return max(matches, key=_score)


def _as_some_rows(ours: torch.Tensor, theirs: torch.Tensor, size: int) -> _Match:
    """The loop has split the batch, filtered it or sorted it."""
    places: dict[tuple[float, ...], int | None] = {}
    for number, row in enumerate(map(tuple, theirs.tolist())):
        places[row] = None if row in places else number
    rows = [places.get(tuple(row), -1) for row in ours.tolist()]
    if -1 in rows or ours.shape[1] < 2:
        return _Match()
    score = ours.shape[1] * sum(row is not None for row in rows)
    return _Match(score, rows if len(theirs) == size else ())  # the first axis of a field may be time


def _as_normalised(ours: torch.Tensor, theirs: torch.Tensor, size: int) -> _Match:
    """The loop has rescaled each column. Rows that it has also noised or mixed show the batch, and prove no row."""
    if ours.shape != theirs.shape or len(ours) < 4 or ours.numel() < _FIRM:
        return _Match()
    varying = (ours.std(0) > 0) & (theirs.std(0) > 0)
    ours, theirs = _standardised(ours[:, varying]), _standardised(theirs[:, varying])
    if ours.numel() < _FIRM:
        return _Match()
    rows = _nearest_rows(ours, theirs) if len(theirs) == size <= _MOST_ROWS else []
    proven = sum(row is not None for row in rows)
    if 2 * proven > len(ours):
        return _Match(proven * ours.shape[1], rows)
    correlation = float((ours * theirs).sum(0).mean()) / (len(ours) - 1)
    return _Match(ours.numel() * correlation) if correlation > _CORRELATED else _Match()


def _standardised(columns: torch.Tensor) -> torch.Tensor:
    if not columns.numel():
        return columns
    return (columns - columns.mean(0)) / columns.std(0)


def _nearest_rows(ours: torch.Tensor, theirs: torch.Tensor) -> list[int | None]:
    """Return for each of our rows the one of theirs that is much nearer to it than any other."""
    distances, numbers = torch.cdist(ours, theirs).topk(2, largest=False)
    is_clear = (distances[:, 0] < _MUCH_NEARER * distances[:, 1]) & (distances[:, 1] > 1e-4)
    return [number if clear else None for number, clear in zip(numbers[:, 0].tolist(), is_clear.tolist())]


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
