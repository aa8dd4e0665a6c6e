"""`non-finite`: NaN and infinity in the samples, or made by a custom collate. The collate is never run again.

Padding, masks and missing labels show in nearly every batch from the first, and that alone tells them from a fault.
`NanHistory` has the rule.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, float32, int64, strided  # a name in the torch module is slow to look up

from .._core.faults import Fault, new_fault
from .._core.fields import (
    WIDEST,
    Attribute,
    FieldPath,
    bounded_leaves,
    family,
    field_name,
    leaves,
    read_out,
    type_of,
    value_at,
)
from .._core.text import function_name
from .._schema.values import as_numpy, describe, non_finite
from .._workers.batch import MISSING
from .nan_history import NanHistory, field_key
from .rows import RowFinder, columns_of

_ADVICE = (
    'with enforce="non-finite" this is an error: strict mode stops at it, and on_error="replace" replaces the sample',
    'if this is meant (a missing label, an additive mask), pass ignore="non-finite"',
)
_IN_THE_COLLATE = "look in the collate for a 0/0 or a log(0)"
_ALONE = "it is alone in its batch: if the collate uses a batch's deviation or range, pass drop_last=True"
_ITEMS_PER_SAMPLE = 256
_CLOSE_LOOK = 64  # times the usual bound, for the samples of a batch that is known to hold NaN
_WHOLE = frozenset({int, bool, str, bytes, type(None)})
_REAL = frozenset({int, float})


class Collated(NamedTuple):
    """Samples, and what the collate made of them."""

    samples: Mapping[int, Any]  # by entry, without substitutes
    batch: Any = MISSING  # MISSING where they have not been stacked
    collate: Any = None  # None for the default one
    entries: Sequence[int | None] = ()  # for each sample that a custom collate was given; None for a substitute
    is_short: bool = False  # other batches have more samples
    given: Sequence[Any] = ()  # the samples that a custom collate was given, substitutes included
    history: NanHistory | None = None  # of the earlier batches; None where every NaN is to be reported


def non_finite_faults(collated: Collated) -> list[Fault]:
    history = collated.history or NanHistory()
    if collated.batch is MISSING:
        return _of_the_samples(collated.samples, history, is_stacked=False)
    if collated.collate is None:
        if not any(_is_non_finite(value) for _, value in leaves(read_out(collated.batch))):
            return []
        return _of_the_samples(collated.samples, history, is_stacked=True)
    bad_fields = non_finite_fields(collated.batch, len(collated.entries), history.skipped)
    if not bad_fields:
        return []  # The collate may have mended them, or have left them unread.
    faults = _of_the_samples(collated.samples, history, is_stacked=False)
    explained = bool(faults)
    for path, value in bad_fields:
        key = field_key("batch", path, collated.batch, len(collated.entries))
        if not explained and history.may_be_a_fault(key):
            for fault in _made_by_the_collate(collated, path, value):
                fault.nan_key = key
                faults.append(fault)
        history.note(key)
    return faults


def _of_the_samples(samples: Mapping[int, Any], history: NanHistory, is_stacked: bool) -> list[Fault]:
    """The default collate has read all of a sample, while a custom one may leave most of it unread."""
    faults = []
    for entry, sample in samples.items():
        fields = leaves(read_out(sample)) if is_stacked else bounded_leaves(sample, _CLOSE_LOOK)
        for path, value in fields:
            key = field_key("sample", path)
            values = None if key in history.skipped else non_finite(value)
            if values is not None:
                fault = _fault(f"has {describe(values)}", values, entry, path)
                fault.aspect, fault.got, fault.violates = "values", type_of(value), _is_non_finite
                fault.nan_key = key
                faults.append(fault)
                history.note(key)
    return faults


def non_finite_fields(batch: Any, size: int, skipped: Collection[Any]) -> list[tuple[FieldPath, Any]]:
    """Return the fields of a custom collate's batch that hold NaN or infinity, other than those that are `skipped`."""
    found = []
    for path, value in _fields_of(batch, size):
        if isinstance(value, np.memmap):
            continue
        if skipped and field_key("batch", path, batch, size) in skipped:
            continue
        if _is_non_finite(value):
            found.append((path, value))
    return found


def is_surely_finite(batch: Any, size: int) -> bool:
    """The quick test of what a custom collate has made. False means that it takes `non_finite_fields` to tell.

    It is a tuned loop, which keeps no paths. The last field is read first,
    as it is the likeliest to be in a cache.
    """
    waiting = [batch]
    widest, most_items = max(size, WIDEST), _ITEMS_PER_SAMPLE * size
    for value in waiting:  # It grows.
        cls = type(value)
        if cls is Tensor:
            dtype = value.dtype
            if dtype is float32 and value.is_cpu and value.layout is strided and not value.is_nested:
                if not math.isfinite(value.sum().tolist()) and _is_non_finite(value):
                    return False
            elif dtype is not int64 and _is_non_finite(value):
                return False
        elif cls is dict or cls is tuple or cls is list:
            if len(value) > widest or len(waiting) > most_items:
                continue
            items = value.values() if cls is dict else value
            types = set(map(type, items)) if len(items) > 8 else {cls}
            if not types <= _REAL and not types <= _WHOLE:
                waiting += reversed(items)
            elif float in types and not all(map(math.isfinite, items)):
                return False
        elif cls is float:
            if not math.isfinite(value):
                return False
        elif cls not in _WHOLE and non_finite_fields(value, size, ()):
            return False
    return True


def _fields_of(batch: Any, size: int) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the leaves of a batch, and those of the attributes of a batch class of the user's own."""
    for path, value in bounded_leaves(batch, size):
        attributes = getattr(value, "__dict__", None) if family(value) == "other" else None
        if type(attributes) is not dict:
            yield path, value
            continue
        for (name, *below), leaf in (pair for pair in bounded_leaves(attributes, size) if pair[0]):
            yield (*path, Attribute(name), *below), leaf


def _is_non_finite(value: Any) -> bool:
    return non_finite(value) is not None


def _fault(problem: str, values: np.ndarray[Any, Any], entry: int | None, path: FieldPath) -> Fault:
    fault = new_fault(problem, *_ADVICE, path=path)
    fault.amend(expected="finite values", got=describe(values))
    fault.entry = entry
    return fault


def _made_by_the_collate(collated: Collated, path: FieldPath, value: Any) -> list[Fault]:
    """Name the samples whose rows hold the bad values, if all those rows can be tied to samples. Else name none."""
    name = function_name(collated.collate)
    faults = []
    for entry, values in _bad_values_by_entry(collated, path, value).items():
        faults.append(_fault(f"gets {describe(values)} in collate_fn {name}", values, entry, path))
    if not faults:
        all_values = non_finite(value)
        assert all_values is not None
        problem = f"collate_fn {name} returns {describe(all_values)} from samples that have none"
        faults.append(_fault(problem, all_values, None, path))
    for fault in faults:
        fault.amend(field=field_name(path, "batch"), help=(_IN_THE_COLLATE, *_ADVICE))
        if collated.is_short and len(collated.entries) == 1:
            fault.amend(blame="nothing", help=(_ALONE, *fault.finding.help))
    return faults


def _bad_values_by_entry(collated: Collated, path: FieldPath, value: Any) -> dict[int, np.ndarray[Any, Any]]:
    size = len(collated.entries)
    rows = {row: non_finite(values) for row, values in _rows_of(collated.batch, size, path, value).items()}
    bad_rows = {row: values for row, values in rows.items() if values is not None}
    if not bad_rows or not collated.given:
        return {}
    if 2 * len(bad_rows) > size > 1:
        return {}  # One long sample gives all the others padding, and one bad sample spoils a mean over the batch.
    order = RowFinder().order(columns_of(collated.given), collated.batch)
    by_entry = {}
    for row, values in bad_rows.items():
        place = order[row]
        entry = None if place is None else collated.entries[place]
        if entry is None:
            return {}
        by_entry[entry] = values
    return by_entry


def _rows_of(batch: Any, size: int, path: FieldPath, value: Any) -> dict[int, Any]:
    """Return the rows that a field holds, by their number. There are none unless just one axis can be the batch's."""
    for depth, key in enumerate(path):
        if type(key) is int and depth and len(value_at(batch, path[:depth])) == size:
            return {key: value}
    array = as_numpy(value)
    if array is None:
        return {}
    if size == 1:
        return {0: array}
    axes = [axis for axis, length in enumerate(array.shape[:2]) if length == size]
    if len(axes) != 1:
        return {}
    return dict(enumerate(np.moveaxis(array, axes[0], 0)))
