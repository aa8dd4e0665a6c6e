"""Which batch a call was given, and which row of that batch each row of its inputs is.

The loader may be ahead of the model, and the loop may sort, permute or mix the rows. So a row of an input is a row of
the batch only if the input is the batch's own tensor, or its values match. Throughout, `given` is what the call was
given, and `kept` is what the history has kept of a batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import history
from ..._core.history import Batch, sketch_among, tensors_in
from ..._core.sketch import Sketch
from .rows import RowMap

_FIRM = 32  # so many equal values are no coincidence
_FEW = 4  # fewer equal values prove nothing
_CORRELATED = 0.9
_MUCH_NEARER = 0.02  # a row's distance from its match, as a share of that from any other row
_MOST_ROWS = 2048  # for a table of the distances between them
_MOST_TRIED = 3  # of a list item's tensors, to find it in the batch


class _Match(NamedTuple):
    """How well an input matches one field."""

    score: float = 0  # about how many values agree
    rows: Sequence[int | None] = ()  # for each row of the input, the one row of the field that it equals
    is_same: bool = False  # it is the field, or all its values agree, so that even equal rows are in their order


_NO_MATCH = _Match()


# Which batch


def find_batch(
    sketches: Sequence[Sketch], yielded: int, newest: Batch | None, decisive: Sketch | None = None
) -> Batch | None:
    """Return the batch that the sketched tensors have come from, or None if that is not known.

    `newest` is the batch that had been yielded last at the time of the call, and `yielded` its number.
    `decisive` is the very argument that has failed. With two loaders, the latest call may be on the other's batch.
    """
    has_a_decisive_input = False
    if decisive is not None:
        sketches = [decisive, *sketches]
        has_a_decisive_input = decisive.shape.numel() >= _FEW

    merits = {}
    for batch in reversed(history.traced.copy()):
        if batch.serial > yielded:
            continue
        scores = [_best_match(sketch, batch).score for sketch in sketches]
        score = sum(scores)
        is_expected = batch is newest or batch.may_be_prefetched
        if score >= _FIRM or (score > 0 and is_expected):
            holds_the_decisive_input = has_a_decisive_input and scores[0] >= _FEW
            merits[batch] = (holds_the_decisive_input, score)
    if not merits:
        return _newest_if_it_fits(newest, sketches)

    top = max(merits.values())
    best, *equally_good = [batch for batch, merit in merits.items() if merit == top]
    if best.may_be_prefetched and not all(_have_the_same_keys(best, other) for other in equally_good):
        return None
    return best


def _newest_if_it_fits(newest: Batch | None, sketches: Sequence[Sketch]) -> Batch | None:
    """Return the newest batch if the loop has never been behind its loader, however it has changed the values."""
    if newest is None or newest.samples is None or newest.may_be_prefetched:
        return None
    if newest.size is None or not sketches:
        return newest
    if any(newest.size in sketch.shape[:2] for sketch in sketches):
        return newest
    shapes_in_lists = {field.shape for field in newest.fields if field.single is not None}
    if any(sketch.shape in shapes_in_lists for sketch in sketches):  # no axis of a list's item counts the samples
        return newest
    return None


def _have_the_same_keys(one: Batch, other: Batch) -> bool:
    """Return True for batches of the same samples, as in two epochs of a loader that does not shuffle."""
    keys = one.known_samples.keys
    return keys is not None and keys == other.known_samples.keys


# Which rows


def map_rows(batch: Batch, inputs: Sequence[Sketch]) -> RowMap:
    """Return which row of the batch each row of a call's inputs is, as far as the inputs prove that."""
    size = batch.sample_count
    matches = {sketch: _best_match(sketch, batch) for sketch in inputs}
    proving = {sketch: match for sketch, match in matches.items() if match.is_same or match.rows}
    unmatched = [sketch for sketch in inputs if sketch not in proving]
    if not proving or any(_may_be_the_main_input(sketch, proving) for sketch in unmatched):
        return RowMap(batch, [None] * size)

    claims = [match.rows for match in proving.values() if not match.is_same]
    has_a_whole_field = len(claims) < len(proving)
    if has_a_whole_field and all(_is_in_order(rows, size) for rows in claims):
        return RowMap(batch, range(size))
    length = max(map(len, claims))
    longest_claims = [rows for rows in claims if len(rows) == length]
    return RowMap(batch, [only_row(claimed) for claimed in zip(*longest_claims)])


def _may_be_the_main_input(unmatched: Sketch, proving: Iterable[Sketch]) -> bool:
    """Return True if an input that matches nothing outweighs those that do. Mixup leaves the labels as they were."""
    if unmatched.dtype is torch.bool:  # a mask that the loop has made
        return False
    largest = max(sketch.shape.numel() for sketch in proving)
    if unmatched.dtype.is_floating_point:
        return unmatched.shape.numel() >= largest
    return unmatched.shape.numel() > largest


def _is_in_order(rows: Sequence[int | None], size: int) -> bool:
    return len(rows) == size and all(row in (None, number) for number, row in enumerate(rows))


def only_row(claims: Iterable[int | None]) -> int | None:
    """Return the row on which all the claims agree, apart from those that are None."""
    rows = set(claims) - {None}
    if len(rows) != 1:
        return None
    return rows.pop()


def rows_among(given: Sketch, kept: Sketch, size: int) -> Sequence[int | None]:
    """Return for each row of an input the row of a field that it is proven to be. It is empty if they do not match."""
    match = _match(given, kept, size)
    if match.is_same:
        return range(size)
    return match.rows


def listed_tensors(arguments: Sequence[Any]) -> list[list[Tensor]]:
    """Return the tensors of each row, for a call that is given lists with an item for each sample, as a detector is."""
    sequences = [each for each in arguments if isinstance(each, (list, tuple)) and each]
    lists = [each for each in sequences if tensors_in(each[0])]
    equally_long = [each for each in lists if len(each) == len(lists[0])]
    rows = []
    for items in zip(*equally_long):
        rows.append([tensor for item in items for tensor in tensors_in(item)])
    return rows


def map_listed_rows(batch: Batch, arguments: Sequence[Any]) -> RowMap | None:
    """Return which row of the batch each item of a call's lists is, or None unless both hold such lists."""
    if all(field.single is None for field in batch.fields):
        return None
    rows = []
    for tensors in listed_tensors(arguments):
        sketches = [sketch_among(tensor, batch.fields) for tensor in tensors[:_MOST_TRIED]]
        rows.append(only_row(_row_that_holds(batch, sketch) for sketch in sketches))
    if not rows:
        return None
    return RowMap(batch, rows)


def _row_that_holds(batch: Batch, given: Sketch) -> int | None:
    """Return the row of the one sample that has this tensor, in a batch that holds lists of its samples' tensors."""
    listed = [field for field in batch.fields if field.single is not None]
    holding = [field for field in listed if field.sketch is given]
    if not holding:
        holding = [field for field in listed if _is_copy(given, field.sketch)]
    return only_row(field.own_row for field in holding)


def _is_copy(given: Sketch, kept: Sketch | None) -> bool:
    if kept is None or kept.values is None or given.values is None or given.shape != kept.shape:
        return False
    if given.values.numel() < _FEW:  # a sample that is not on record may have the same label
        return False
    return torch.equal(_comparable(given.values), _comparable(kept.values))


# How well an input matches a field


def _comparable(values: Tensor) -> Tensor:
    """Return the values as float64 on the CPU, with numbers in place of NaN and infinity, so that they equal."""
    return values.cpu().double().nan_to_num(0.5, 1.5, -1.5)


def _best_of(matches: Iterable[_Match]) -> _Match:
    return max(matches, key=lambda match: match.score)


def _best_match(given: Sketch, batch: Batch) -> _Match:
    """Return the match of an input with the field of the batch that it matches best."""
    matches = [_NO_MATCH]
    for field in batch.fields:
        match = _match(given, field.sketch, batch.sample_count)
        if field.single is not None:  # its rows are no samples
            match = _Match(match.score)
        elif given is field.sketch:
            return _Match(max(match.score, 1), is_same=True)
        matches.append(match)
    return _best_of(matches)


def _match(given: Sketch, kept: Sketch | None, size: int) -> _Match:
    """Return how well an input matches a field of a batch of `size` samples, whatever the loop has done to it."""
    if kept is None or kept.values is None or given.values is None or given.is_whole != kept.is_whole:
        return _NO_MATCH
    if not kept.values.numel() or not given.values.numel():
        return _NO_MATCH
    given_values = _comparable(given.values)
    if given.dtype.is_floating_point and kept.dtype.is_floating_point:  # the loop may have rounded them
        kept_values = _comparable(kept.values.to(given.dtype))
    else:
        kept_values = _comparable(kept.values)

    if given.shape.numel() == kept.shape.numel() and _are_equal(given_values, kept_values, given.is_whole):
        return _as_unchanged(kept_values, given.is_whole, size)
    if not given.shape or not kept.shape:
        return _NO_MATCH
    may_be_sequences = given.is_whole and given_values.dim() == kept_values.dim() > 1
    if may_be_sequences and given_values.shape[1:] != kept_values.shape[1:]:
        match = _as_cut_sequences(given_values, kept_values, size)
        if match.score:
            return match
    if given.shape[1:].numel() != kept.shape[1:].numel():
        return _NO_MATCH
    given_rows = given_values.reshape(len(given_values), -1)
    kept_rows = kept_values.reshape(len(kept_values), -1)
    return _best_of([_as_some_rows(given_rows, kept_rows, size), _as_rescaled(given_rows, kept_rows, size)])


def _are_equal(given: Tensor, kept: Tensor, may_be_transposed: bool) -> bool:
    if torch.equal(given.flatten(), kept.flatten()):
        return True
    if not may_be_transposed or kept.dim() < 2:
        return False
    return torch.equal(given.flatten(), kept.transpose(0, 1).flatten())


def _as_unchanged(kept: Tensor, is_whole: bool, size: int) -> _Match:
    """Return the match of an input whose sketch equals the field's. It outscores any match of changed values."""
    score = kept.numel()
    if score >= _FIRM:
        score *= 2
    if is_whole:
        return _Match(score, is_same=True)
    return _Match(score, _as_some_rows(kept, kept, size).rows)  # rows that differ only elsewhere may have moved


def _as_cut_sequences(given: Tensor, kept: Tensor, size: int) -> _Match:
    """Return the match if the loop has cut the sequences, as into inputs and targets. It may also sort or transpose."""
    width = given.shape[1]
    is_an_end = torch.equal(given, kept[:, :width]) or torch.equal(given, kept[:, -width:])
    if width > 1 and is_an_end:
        if len(kept) == size:
            return _Match(given.numel(), is_same=True)
        if kept.shape[1] != size:
            return _Match(given.numel())
    matches = [_NO_MATCH]
    for given_rows in (given, given.transpose(0, 1)):
        for kept_rows in (kept, kept.transpose(0, 1)):
            cut = kept_rows[:, : given_rows.shape[1]]
            if len(given_rows) <= len(cut) == size and given_rows.shape[1:] == cut.shape[1:]:
                matches.append(_as_some_rows(given_rows.flatten(1), cut.flatten(1), size))
    return _best_of(matches)


def _as_some_rows(given: Tensor, kept: Tensor, size: int) -> _Match:
    """Return the match if the loop has split the batch, filtered it or sorted it. Equal rows prove no row."""
    width = given.shape[1]
    if width < 2:
        return _NO_MATCH
    row_with: dict[tuple[float, ...], int | None] = {}
    for row, values in enumerate(map(tuple, kept.tolist())):
        row_with[values] = None if values in row_with else row
    rows = []
    for values in map(tuple, given.tolist()):
        if values not in row_with:
            return _NO_MATCH
        rows.append(row_with[values])
    score = width * _count_proven(rows)
    if len(kept) != size:  # the first axis of a field may be time
        return _Match(score)
    return _Match(score, rows)


def _as_rescaled(given: Tensor, kept: Tensor, size: int) -> _Match:
    """Return the match if the loop has rescaled each column. Rows that are also noised or mixed show only the batch."""
    if given.shape != kept.shape or len(given) < _FEW or given.numel() < _FIRM:
        return _NO_MATCH
    varies = (given.std(0) > 0) & (kept.std(0) > 0)
    if len(given) * int(varies.sum()) < _FIRM:
        return _NO_MATCH
    given = _standardised(given[:, varies])
    kept = _standardised(kept[:, varies])
    if len(kept) == size <= _MOST_ROWS:
        rows = _nearest_rows(given, kept)
        proven = _count_proven(rows)
        if 2 * proven > len(given):
            return _Match(proven * given.shape[1], rows)
    correlation = float((given * kept).sum(0).mean()) / (len(given) - 1)
    if correlation > _CORRELATED:
        return _Match(given.numel() * correlation)
    return _NO_MATCH


def _count_proven(rows: list[int | None]) -> int:
    return len(rows) - rows.count(None)


def _standardised(columns: Tensor) -> Tensor:
    return (columns - columns.mean(0)) / columns.std(0)


def _nearest_rows(given: Tensor, kept: Tensor) -> list[int | None]:
    """Return for each given row the kept one that is much nearer to it than any other."""
    distances, rows = torch.cdist(given, kept).topk(2, largest=False)
    nearest, second = distances.unbind(1)
    is_clear = (nearest < _MUCH_NEARER * second) & (second > 1e-4)
    return [row if clear else None for row, clear in zip(rows[:, 0].tolist(), is_clear.tolist())]
