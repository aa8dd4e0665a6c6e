"""`non-finite`: NaN and infinity in the samples, or made by a custom collate. The collate is never run again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.faults import Fault, new_fault
from .._core.fields import (
    Attribute,
    FieldPath,
    FieldType,
    family,
    field_name,
    layout_of,
    leaves,
    read_out,
    type_of,
    value_at,
)
from .._schema.values import as_numpy, describe, non_finite
from .._workers.batch import MISSING
from .collating import collate_name
from .rows import entries_of_rows

_ADVICE = 'if this is meant (a missing label, an additive mask), pass ignore="non-finite"'
_MASK_NAME = re.compile("mask|bias|pad", re.IGNORECASE)

Flags = np.ndarray[Any, np.dtype[np.bool_]]


class Collated(NamedTuple):
    """Samples, and what the collate made of them."""

    samples: Mapping[int, Any]  # by entry, without substitutes
    batch: Any = MISSING  # MISSING where they have not been stacked
    collate: Any = None  # None for the default one
    entries: Sequence[int | None] = ()  # for each sample that a custom collate was given; None for a substitute


def non_finite_faults(collated: Collated) -> list[Fault]:
    stacked = collated.collate is None and collated.batch is not MISSING
    bad = []
    if collated.batch is not MISSING:
        fields = _values_in(read_out(collated.batch) if stacked else collated.batch)
        bad = [(path, value) for path, value in fields if not isinstance(value, np.memmap) and _is_non_finite(value)]
        if not bad:
            return []  # the collate may have mended them, or have left them unread
    faults = []
    for entry, sample in collated.samples.items():
        for path, value in leaves(read_out(sample) if stacked else sample):
            if (values := non_finite(value)) is not None:
                fault = _fault(f"has {describe(values)}", values, entry, path)
                fault.aspect, fault.got, fault.violates = "values", type_of(value), _is_non_finite
                faults.append(fault)
    if faults or collated.collate is None:
        return faults
    return [fault for path, value in bad for fault in _made_by_the_collate(collated, path, value)]


def _values_in(batch: Any) -> Iterator[tuple[FieldPath, Any]]:
    """The leaves of a batch, and the attributes of a batch class of the user's own."""
    for path, value in leaves(batch):
        held = getattr(value, "__dict__", None) if family(value) == "other" else None
        if type(held) is dict:
            yield from (((*path, Attribute(name)), item) for name, item in held.items())
        else:
            yield path, value


def _is_non_finite(value: Any) -> bool:
    return non_finite(value) is not None


def _fault(problem: str, values: np.ndarray[Any, Any], entry: int | None, path: FieldPath) -> Fault:
    fault = new_fault(problem, _ADVICE, path=path)
    fault.amend(expected="finite values", got=describe(values))
    fault.entry = entry
    return fault


def _made_by_the_collate(collated: Collated, path: FieldPath, value: Any) -> list[Fault]:
    array, size, name = as_numpy(value), len(collated.entries), collate_name(collated.collate)
    assert array is not None
    bad = np.isnan(array) if _is_a_mask(path, array) else ~np.isfinite(array)
    if not bad.any():
        return []
    axis = _batch_axis(bad, size)
    rows = dict(enumerate(zip(np.moveaxis(array, axis, 0), np.moveaxis(bad, axis, 0)))) if axis is not None else {}
    if axis is None and (row := _row_in_a_list(collated.batch, path, size)) is not None:
        rows = {row: (array, bad)}
    layouts = {entry: tuple(layout_of(sample).items()) for entry, sample in collated.samples.items()}
    pads = len(set(layouts.values())) > 1 or all(flags.any() for _, flags in rows.values())
    spoiled = {
        row: values[flags] for row, (values, flags) in rows.items() if flags.any() and not (pads and _is_padding(flags))
    }
    lacking = _lacking(layouts)
    if (rows and not spoiled) or (not rows and (lacking or (pads and _is_padding(bad)))):
        return []
    entries = entries_of_rows(collated.collate, collated.samples, collated.entries, collated.batch) if rows else None
    if entries is None or len(spoiled) == size > 1:
        problem = f"collate_fn {name} returns {describe(array[bad])} from samples that have none"
        faults = [] if 0 < len(spoiled) <= len(lacking) else [_fault(problem, array[bad], None, path)]
    else:
        faults = [
            _fault(f"gets {describe(values)} in collate_fn {name}", values, entries[row], path)
            for row, values in spoiled.items()
            if entries[row] is not None and entries[row] not in lacking
        ]
    for fault in faults:
        fault.amend(field=field_name(path, "batch"), help=("look in the collate for a 0/0 or a log(0)", _ADVICE))
    return faults


def _is_a_mask(path: FieldPath, array: np.ndarray[Any, Any]) -> bool:
    finite = array[np.isfinite(array)]
    square = array.ndim > 2 and array.shape[-1] == array.shape[-2] and array.ndim < 5 and np.isneginf(array).any()
    causal = square and bool((np.isfinite(array) == np.tril(np.isfinite(array))).all())
    return causal or not (finite != finite[:1]).any() or any(_MASK_NAME.search(str(key)) for key in path)


def _batch_axis(bad: Flags, size: int) -> int | None:
    """The first axis, or the second of a time-major batch. If both may be it, the bad values must decide."""
    axes = [axis for axis, length in enumerate(bad.shape[:2]) if length == size]
    if len(axes) == 2:
        first, second = (np.moveaxis(bad, axis, 0).reshape(size, -1).any(1) for axis in axes)
        return 0 if second.all() or (first == second).all() else None
    return axes[0] if axes else None


def _row_in_a_list(batch: Any, path: FieldPath, size: int) -> int | None:
    """A tuple at the top is rather the batch's fields."""
    for depth, key in enumerate(path):
        holder = value_at(batch, path[:depth])
        if type(key) is int and len(holder) == size and (depth or isinstance(holder, list)):
            return key
    return None


def _is_padding(bad: Flags) -> bool:
    """True if the good values of one sample fill a box, and the bad ones lie around it."""
    box = np.nonzero(~bad) if bad.ndim else ()
    return bool(box and box[0].size) and not bad[tuple(slice(axis.min(), axis.max() + 1) for axis in box)].any()


def _lacking(layouts: Mapping[int, tuple[tuple[FieldPath, FieldType], ...]]) -> set[int]:
    """The samples with a field that is missing, None or empty, in whose place a collate may well put NaN."""
    keys = {key for layout in layouts.values() for _, each in layout for key in each.keys or ()}
    return {
        entry
        for entry, layout in layouts.items()
        if any(each.kind == "None" or 0 in (each.shape or ()) for _, each in layout)
        or keys != {key for _, each in layout for key in each.keys or ()}
    }
