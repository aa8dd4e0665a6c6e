"""Which field of the batch, and which of its samples, a value that is out of range has come from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..._core.history import Batch, Field
from ..._core.sketch import extremes_of_rows, sketch_of
from . import lengths
from .limits import Limit
from .matching import place_of, rows_of
from .naming import entries_in, entries_of, name_of_field


class Holder(NamedTuple):
    field: Field | None = None
    entries: list[int] | None = None
    position: list[int] | None = None
    is_computed: bool = False  # the loop has made the value from another one of this field


def values_of(field: Field) -> torch.Tensor | None:
    """All its values, or else the extremes of each row."""
    values = field.sketch.values if field.sketch and field.sketch.is_whole else field.extremes
    return values if values is not None and values.is_cpu and values.numel() else None


def holder_of(batch: Batch, limit: Limit, values: torch.Tensor, value: Any) -> Holder:
    """Return what holds `value`, the first that is out of range in `values`, the argument that was refused."""
    kept = [(field, each.double()) for field in batch.fields if (each := values_of(field)) is not None]
    holding = [(field, each) for field, each in kept if (each == value).any() and _may_feed(field, limit, values)]
    listed = [field for field, _ in holding if field.single is not None]
    if listed and len({name_of_field(batch, field) for field in listed}) == 1:
        return Holder(listed[0], entries_of(batch, [field.path[field.single or 0] for field in listed]))
    distinct = values.unique().double()
    if limit.ignored is not None:
        distinct = distinct[distinct != limit.ignored]
    sources = [(field, each) for field, each in holding if _is_source(field, each, values, distinct)]
    if not sources:
        return _without_the_value(batch, limit, values)
    field, each = min(sources, key=lambda pair: (not _is_same(pair[1], values), int(limit.breaches(pair[1]).sum())))
    # The loop may have remapped the field's other values that are out of range.
    in_field = torch.isin(each, values[limit.breaches(values)].double())
    if each.dim() == 2 and each.shape == field.shape and values.numel() == len(each):  # one column of a table
        columns = torch.tensor([_is_same(column, values) for column in each.T], device="cpu")
        if not columns.any():
            return Holder(field)
        in_field &= columns
    return _in(batch, field, in_field)


def _may_feed(field: Field, limit: Limit, values: torch.Tensor) -> bool:
    is_float = field.sketch is not None and field.sketch.dtype.is_floating_point
    return not is_float or limit.kind == "probability" or field.shape.numel() == values.numel()


def _is_source(field: Field, kept: torch.Tensor, values: torch.Tensor, distinct: torch.Tensor) -> bool:
    if field.extremes is not None:
        return field.shape.numel() == values.numel()
    missing = int((~torch.isin(distinct, kept)).sum())
    return missing == 0 or (missing == 1 and len(distinct) > 8 and kept.numel() == values.numel())  # a start token


def _is_same(kept: torch.Tensor, values: torch.Tensor) -> bool:
    """Return True if they hold the same values, in whatever order the loop has put them."""
    return torch.equal(kept.flatten().sort().values, values.flatten().double().sort().values)


def _without_the_value(batch: Batch, limit: Limit, values: torch.Tensor) -> Holder:
    """Return the holder of a value that the record lacks. One that the loop draws at random has none."""
    for field in batch.fields:
        kept = values_of(field)
        if field.shape.numel() != values.numel() or not field.shape:
            continue
        if kept is None:  # too large to be kept, as a mask of floats is
            place = place_of(batch, [sketch_of(values)])
            entries = entries_in(place, rows_of(limit.breaches(values), len(place.rows)))
            if entries:
                return Holder(field, entries)
            continue
        given = values.reshape(field.shape)
        if field.extremes is not None:
            given = extremes_of_rows(given)
        if _is_computed_from(kept, given):
            return _in(batch, field, limit.breaches(given))._replace(position=None, is_computed=True)
    return Holder()


def _is_computed_from(kept: torch.Tensor, given: torch.Tensor) -> bool:
    """Return True if each given value follows from the kept one in its place, by a shift or by a table."""
    pairs = torch.stack([kept.flatten().double(), given.flatten().double()], 1).unique(dim=0)
    if len(pairs) < 2:
        return False
    is_shifted = len(pairs.diff().unique()) == 1
    is_mapped = len(pairs) == len(kept.unique()) and 2 * len(pairs) <= kept.numel()
    return is_shifted or is_mapped


def _in(batch: Batch, field: Field, bad: torch.Tensor) -> Holder:
    size = batch.size or 1
    if batch.size is None or (bad.shape[:1] == (size,) and (batch.stacked or bad.shape[1:2] != (size,))):
        rows = bad.reshape(size, -1).any(1).nonzero().flatten().tolist()
        position = bad.nonzero()[0, int(batch.size is not None) :].tolist() if bad.shape == field.shape else None
        return Holder(field, entries_of(batch, rows), position)
    if joined := lengths.joined_entries(batch, bad):
        return Holder(field, joined)
    in_time_major = rows_of(bad, size) if size in bad.shape[:2] else None
    return Holder(field, in_time_major and entries_of(batch, in_time_major))
