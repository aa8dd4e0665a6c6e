"""`non-finite`: NaN and infinity in the samples, or made by a custom collate. The collate is never run again."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping, Reversible, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, float32, int64, strided  # a name in the torch module is slow to look up

from .._core.faults import Fault, new_fault
from .._core.fields import (
    ARRAYS,
    Attribute,
    FieldPath,
    FieldType,
    Layout,
    family,
    field_name,
    layout_of,
    leaves,
    read_out,
    type_of,
    value_at,
)
from .._core.foreign import may_fail
from .._core.text import function_name
from .._schema.values import as_numpy, describe, non_finite
from .._workers.batch import MISSING
from .rows import entries_of_rows

_ADVICE = (
    'with enforce="non-finite" this is an error: strict mode stops at it, and on_error="replace" replaces the sample',
    'if this is meant (a missing label, an additive mask), pass ignore="non-finite"',
)
_ALONE = "it is alone in its batch: if the collate uses a batch's deviation or range, pass drop_last=True"
_MOST_HELD = 1024
_WHOLE = frozenset({int, bool, str, bytes, type(None)})
_REAL = frozenset({int, float})
_MASK_NAME = re.compile("mask|bias|pad(?!ded)", re.IGNORECASE)

Flags = np.ndarray[Any, np.dtype[np.bool_]]
Rows = dict[int, tuple[np.ndarray[Any, Any], Flags]]  # the values of each row, and which are bad


class Collated(NamedTuple):
    """Samples, and what the collate made of them."""

    samples: Mapping[int, Any]  # by entry, without substitutes
    batch: Any = MISSING  # MISSING where they have not been stacked
    collate: Any = None  # None for the default one
    entries: Sequence[int | None] = ()  # for each sample that a custom collate was given; None for a substitute
    is_short: bool = False  # other batches have more samples


def non_finite_faults(collated: Collated) -> list[Fault]:
    stacked = collated.collate is None and collated.batch is not MISSING
    bad = []
    if collated.batch is not MISSING:
        fields = _values_in(read_out(collated.batch) if stacked else collated.batch)
        bad = [(path, value) for path, value in fields if not isinstance(value, np.memmap) and _is_non_finite(value)]
        if not bad:
            return []  # the collate may have mended them, or have left them unread
    faults = _of_the_samples(collated.samples, stacked)
    if faults or collated.collate is None:
        return faults
    return [fault for path, value in bad for fault in _made_by_the_collate(collated, path, value)]


def _of_the_samples(samples: Mapping[int, Any], stacked: bool) -> list[Fault]:
    with may_fail():  # one may contain itself
        if not stacked and are_surely_finite(list(samples.values())):
            return []
    faults = []
    for entry, sample in samples.items():
        for path, value in leaves(read_out(sample) if stacked else sample):
            if (values := non_finite(value)) is not None:
                fault = _fault(f"has {describe(values)}", values, entry, path)
                fault.aspect, fault.got, fault.violates = "values", type_of(value), _is_non_finite
                faults.append(fault)
    return faults


def are_surely_finite(values: Reversible[Any]) -> bool:
    """The quick test of what a custom collate has made. The last is read first, as it is likeliest to be in a cache."""
    for value in reversed(values):
        if (cls := type(value)) is Tensor:
            if (dtype := value.dtype) is float32 and value.is_cpu and value.layout is strided and not value.is_nested:
                is_finite = math.isfinite(value.sum().tolist()) or non_finite(value) is None
            else:
                is_finite = dtype is int64 or non_finite(value) is None
        elif cls is dict or cls is tuple or cls is list:
            items = value.values() if cls is dict else value
            types = set(map(type, items)) if len(items) > 8 else {cls}
            is_finite = types <= _WHOLE or (math.isfinite(sum(items)) if types <= _REAL else are_surely_finite(items))
        elif cls is float:
            is_finite = math.isfinite(value)
        else:
            is_finite = cls in _WHOLE or not any(
                isinstance(each, np.memmap) or _is_non_finite(each) for _, each in _values_in(value)
            )
        if not is_finite:
            return False
    return True


def _values_in(batch: Any) -> Iterator[tuple[FieldPath, Any]]:
    """The leaves of a batch, and the attributes of a batch class of the user's own."""
    for path, value in leaves(batch):
        held = getattr(value, "__dict__", None) if family(value) == "other" else None
        if type(held) is not dict:
            yield path, value
            continue
        for name, item in held.items():
            # Any other container may be as large as a vocabulary, or the dataset.
            inside = item.values() if type(item) is dict else item if isinstance(item, (list, tuple)) else ()
            is_data = len(inside) <= _MOST_HELD and isinstance(next(iter(inside), None), ARRAYS)
            for below, each in leaves(item) if is_data else [((), item)]:
                yield (*path, Attribute(name), *below), each


def _is_non_finite(value: Any) -> bool:
    return non_finite(value) is not None


def _fault(problem: str, values: np.ndarray[Any, Any], entry: int | None, path: FieldPath) -> Fault:
    fault = new_fault(problem, *_ADVICE, path=path)
    fault.amend(expected="finite values", got=describe(values))
    fault.entry = entry
    return fault


def _made_by_the_collate(collated: Collated, path: FieldPath, value: Any) -> list[Fault]:
    array, size, name = as_numpy(value), len(collated.entries), function_name(collated.collate)
    assert array is not None
    bad = np.isnan(array) if _is_a_mask(path, array) else ~np.isfinite(array)
    if not bad.any():
        return []
    axis = _batch_axis(bad, size)
    rows = _rows(array, bad, axis) if axis is not None else {}
    if axis is None and (row := _row_in_a_list(collated, path, array.shape)) is not None:
        rows = {row: (array, bad)}
    flagged = sum(flags.any() for _, flags in rows.values())
    if flagged > 1 and (axis == 0 or flagged < size) and not _without_padding(rows, set()):
        return []  # it takes the samples' shapes to judge a row that stands alone, or rows that may be features
    layouts = {entry: layout_of(sample) for entry, sample in collated.samples.items()}
    if is_joined := axis != 0 and size > 1 and array.shape in _joined_shapes(layouts):
        rows = {}  # nothing was added to the samples, so there is no padding
    alike = all(layout == next(iter(layouts.values())) for layout in layouts.values())
    shapes = {each.shape for each in next(iter(layouts.values()), {}).values() if each.shape} if alike else set()
    spoiled, lacking = _without_padding(rows, shapes), _lacking(layouts)
    padded = not rows and any(not _without_padding(_rows(array, bad, each), set()) for each in range(bad.ndim)[:2])
    padded = padded or (not rows and not alike and bad.size - np.count_nonzero(bad) in _sizes_of_fields(layouts))
    unlabelled = bad.all() and all(FieldType("None") in layout.values() for layout in layouts.values())
    if (padded and not is_joined) or unlabelled or (not spoiled if rows else lacking):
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
        fault.amend(field=field_name(path, "batch"), help=("look in the collate for a 0/0 or a log(0)", *_ADVICE))
        if collated.is_short and size == 1:
            fault.amend(blame="nothing", help=(_ALONE, *fault.finding.help))
    return faults


def _is_a_mask(path: FieldPath, array: np.ndarray[Any, Any]) -> bool:
    finite = array[np.isfinite(array)]
    return _is_pairwise(array) or not (finite != finite[:1]).any() or any(_MASK_NAME.search(str(key)) for key in path)


def _is_pairwise(array: np.ndarray[Any, Any]) -> bool:
    """A square image is told from an attention bias, which hides something in most matrices, or hides whole keys."""
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or not np.isfinite(array.diagonal(0, -2, -1)).any(-1).all():
        return False
    hidden = np.isinf(array)
    return bool(hidden.any((-2, -1)).mean() >= 0.5 or hidden.all(-2).any() or hidden.all(-1).any())


def _rows(array: np.ndarray[Any, Any], bad: Flags, axis: int) -> Rows:
    return dict(enumerate(zip(np.moveaxis(array, axis, 0), np.moveaxis(bad, axis, 0))))


def _batch_axis(bad: Flags, size: int) -> int | None:
    """The first axis, or the second of a time-major batch. If both may be it, the bad values must decide."""
    axes = [axis for axis, length in enumerate(bad.shape[:2]) if length == size]
    if len(axes) == 2:
        first, second = (np.moveaxis(bad, axis, 0).reshape(size, -1).any(1) for axis in axes)
        return 0 if second.all() or (first == second).all() else None
    return axes[0] if axes else None


def _row_in_a_list(collated: Collated, path: FieldPath, shape: tuple[int, ...]) -> int | None:
    """A list at the top may rather be the batch's fields, so its item must have the shape of a sample's field."""
    shapes = {each.shape for sample in collated.samples.values() for each in layout_of(sample).values()}
    for depth, key in enumerate(path):
        holder = value_at(collated.batch, path[:depth])
        if type(key) is int and len(holder) == len(collated.entries) and (depth or shape in shapes):
            return key
    return None


def _without_padding(rows: Rows, shapes: set[tuple[int, ...]]) -> dict[int, np.ndarray[Any, Any]]:
    """The bad values of each row that has any besides padding. `shapes` are those that all the samples have."""
    counts = {row: number for row, (_, flags) in rows.items() if (number := int(np.count_nonzero(flags)))}
    partly = {row: rows[row][1] for row, number in counts.items() if number < rows[row][1].size}
    # Gaps of several forms in half of the rows are a design, such as segments that were padded and then joined.
    designed = 2 * len(partly) >= len(rows) and len({flags.tobytes() for flags in partly.values()}) > 1
    spoiled = {}
    for row, number in counts.items():
        values, flags = rows[row]
        is_stray = len(partly) == 1 and _cannot_be_padding(flags.shape, number, shapes)
        if row not in partly or is_stray or not (designed or _is_padding(values, flags)):
            spoiled[row] = values[flags]
    return spoiled


def _cannot_be_padding(shape: tuple[int, ...], number: int, shapes: set[tuple[int, ...]]) -> bool:
    """For the one row with bad values among samples that are alike: a lone value, or a channel of an image."""
    is_longer = any(len(each) == len(shape) and math.prod(each) < math.prod(shape) for each in shapes)
    return bool(shapes) and ((len(shape) > 2 and shape in shapes) or (number == 1 and not is_longer))


def _is_padding(values: np.ndarray[Any, Any], bad: Flags) -> bool:
    """True if the good values fill a box. Constant ones that follow the bad are themselves the padding."""
    good = values[~bad]
    if bad.flat[0] and (good == good[0]).all() and (good.size > 1 or not good[0]):
        return False
    return not bad[tuple(slice(axis.min(), axis.max() + 1) for axis in np.nonzero(~bad))].any()


def _sizes_of_fields(layouts: Mapping[int, Layout]) -> Collection[int]:
    """How many values all the samples have in each field. If as many are good, the others were added as padding."""
    sizes: collections.Counter[FieldPath] = collections.Counter()
    for layout in layouts.values():
        sizes.update({path: math.prod(each.shape) for path, each in layout.items() if each.shape and each.dtype})
    return sizes.values()


def _joined_shapes(layouts: Mapping[int, Layout]) -> set[tuple[int, ...]]:
    """What `torch.cat` would make of each field."""
    lengths: collections.Counter[tuple[FieldPath, tuple[int, ...]]] = collections.Counter()
    for layout in layouts.values():
        lengths.update({(path, each.shape[1:]): each.shape[0] for path, each in layout.items() if each.shape})
    return {(length, *rest) for (_, rest), length in lengths.items()}


def _lacking(layouts: Mapping[int, Layout]) -> set[int]:
    """The samples that lack a field which others have, in whose place a collate may well put NaN."""
    filled = {
        entry: {path for path, each in layout.items() if each.kind != "None" and 0 not in (each.shape or ())}
        for entry, layout in layouts.items()
    }
    everything = set().union(*filled.values())
    return {entry for entry, paths in filled.items() if paths != everything}
