"""`non-finite`: NaN and infinity in the samples, or made by a custom collate. The collate is never run again.

Padding, masks and missing labels show in nearly every batch from the first, and that alone tells them from a fault.
`NanHistory` has the rule.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import as_numpy
from .._core.checksum import checksum
from .._core.faults import Fault, new_fault
from .._core.fields import Attribute, FieldPath, family, field_name, leaves, read_out, type_of, value_at
from .._core.text import function_name
from .._schema.match import column_names_at
from .._schema.specs import Spec
from .._schema.values import describe, non_finite, with_place_of_nan
from .._workers.batch import MISSING
from .bad_rows import Array, bad_rows, samples_of, with_rows_first
from .nan_history import FieldKey, NanHistory, field_key
from .nan_places import IF_MEANT, SharedNan
from .rows import RowFinder, columns_of

ENFORCE = (
    'with enforce="non-finite" this is an error: strict mode stops at it, and on_error="replace" replaces the sample'
)
_ADVICE = (ENFORCE, IF_MEANT)
_IN_THE_COLLATE = "look in the collate for a 0/0 or a log(0)"
_ALONE = "it is alone in its batch: if the collate uses a batch's deviation or range, pass drop_last=True"

_FEWEST_ALIKE = 4  # Fewer samples may have NaN in the same place by chance.
_CLOSE_LOOK = 64  # In a batch that is known to hold NaN, each sample is searched this many times as far as usual.


class Collated(NamedTuple):
    """The samples of a batch, and what the collate made of them. A check of the scope "collated" is given one."""

    samples: Mapping[int, Any]  # By their entries, without substitutes.
    batch: Any = MISSING  # It is MISSING where the samples have not been collated, as in a scan.
    collate: Any = None  # It is None for the default collate.
    entries: Sequence[int | None] = ()  # The entry of each of the `given` samples, and None for a substitute.
    is_short: bool = False  # Other batches have more samples.
    given: Sequence[Any] = ()  # The samples that a custom collate was given, substitutes included.
    history: NanHistory | None = None  # That of the earlier batches, or None where every NaN is to be reported.
    schema: Spec = None  # It may have names for a field's columns.


def non_finite_faults(collated: Collated) -> list[Fault]:
    """Return the faults for NaN and infinity. Where there is a batch, its samples are searched only if it has some."""
    history = collated.history
    if history is None:
        history = NanHistory()
    if collated.batch is MISSING:
        return _in_the_samples(collated, history, is_stacked=False)
    if collated.collate is not None:
        return _under_a_custom_collate(collated, history)
    if any(_is_non_finite(value) for _, value in leaves(read_out(collated.batch))):
        faults = _in_the_samples(collated, history, is_stacked=True)
        return _once_for_the_batch(faults, len(collated.samples), history)
    return []


def _under_a_custom_collate(collated: Collated, history: NanHistory) -> list[Fault]:
    """Return the faults of the samples that hold NaN. If none does, the collate has made it, and is at fault."""
    size = len(collated.entries)
    bad_fields = non_finite_fields(collated.batch, size, history.skipped)
    if not bad_fields:
        return []  # The collate may have mended the samples' NaN, or have left it unread.
    faults = _in_the_samples(collated, history, is_stacked=False)
    faults = _once_for_the_batch(faults, len(collated.samples), history)
    came_with_the_samples = bool(faults)
    for path, value in bad_fields:
        key = field_key("batch", path, collated.batch, size)
        if not came_with_the_samples and history.may_be_a_fault(key):
            faults += _made_by_the_collate(collated, path, value, key)
        history.note(key)
    return faults


def _in_the_samples(collated: Collated, history: NanHistory, is_stacked: bool) -> list[Fault]:
    """Return a fault for each field of each sample that holds NaN or infinity, and note those fields in the history."""
    faults = []
    for entry, sample in collated.samples.items():
        for path, value in _fields_of_a_sample(sample, is_stacked):
            key = field_key("sample", path)
            if key in history.skipped:
                continue
            bad_values = non_finite(value)
            if bad_values is None:
                continue
            names = column_names_at(collated.schema, sample, path)
            fault = _fault(f"has {with_place_of_nan(describe(bad_values), value, names)}", bad_values, entry, path)
            fault.column_names = names
            fault.aspect = "values"
            fault.got = type_of(value)
            fault.violates = _is_non_finite
            fault.nan_key = key
            fault.nan_holder = value
            faults.append(fault)
            history.note(key)
    return faults


def _once_for_the_batch(faults: list[Fault], size: int, history: NanHistory) -> list[Fault]:
    """Return the faults, with one that names no sample for NaN that all samples have in the same place of a field."""
    if size < _FEWEST_ALIKE:
        return faults
    by_path = collections.defaultdict(list)
    for fault in faults:
        by_path[fault.path].append(fault)

    for path, of_the_field in by_path.items():
        key = field_key("sample", path)
        if len(of_the_field) < size or not history.may_speak_for_a_batch(key):
            continue
        shared = SharedNan()
        for fault in of_the_field:
            assert fault.entry is not None
            shared.add(fault.entry, fault.nan_holder, fault.column_names)
        explained = shared.samples_with_no_other()
        if not explained:
            continue
        of_the_batch = shared.fault(f"all {size} samples of this batch have", path)
        of_the_batch.nan_key = key
        others = [fault for fault in faults if fault.path != path or fault.entry not in explained]
        faults = [of_the_batch, *others]
    return faults


def _fields_of_a_sample(sample: Any, is_stacked: bool) -> Iterator[tuple[FieldPath, Any]]:
    """Return the leaves to search. The default collate has read them all, while a custom one may leave most unread."""
    if is_stacked:
        return leaves(read_out(sample))
    return leaves(sample, bounded=True, samples=_CLOSE_LOOK)


def non_finite_fields(batch: Any, size: int, skipped: Collection[FieldKey]) -> list[tuple[FieldPath, Any]]:
    """Return the fields of a custom collate's batch that hold NaN or infinity, other than those that are `skipped`."""
    found = []
    for path, value in _fields_of_a_batch(batch, size):
        if isinstance(value, np.memmap):
            continue  # Searching it would read a file that the batch may only refer to.
        if skipped and field_key("batch", path, batch, size) in skipped:
            continue
        if _is_non_finite(value):
            found.append((path, value))
    return found


def _fields_of_a_batch(batch: Any, size: int) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the leaves of a batch. An object of the user's own class is searched one level deep, by its attributes."""
    for path, value in leaves(batch, bounded=True, samples=size):
        is_an_object = family(value) == "other" and type(getattr(value, "__dict__", None)) is dict
        if not is_an_object:
            yield path, value
            continue
        for inner_path, leaf in leaves(vars(value), bounded=True, samples=size):
            if inner_path:
                yield (*path, Attribute(inner_path[0]), *inner_path[1:]), leaf


def _is_non_finite(value: Any) -> bool:
    return non_finite(value) is not None


def _fault(problem: str, bad_values: Array, entry: int | None, path: FieldPath) -> Fault:
    fault = new_fault(problem, *_ADVICE, path=path)
    fault.amend(expected="finite values", got=describe(bad_values))
    fault.entry = entry
    return fault


def _made_by_the_collate(collated: Collated, path: FieldPath, value: Any, key: FieldKey) -> list[Fault]:
    """Return a fault for each sample in whose row the collate has made NaN, or else one that names no sample."""
    name = function_name(collated.collate)
    faults = []
    for entry, bad_values in _bad_values_by_entry(collated, path, value).items():
        fault = _fault(f"gets {describe(bad_values)} in collate_fn {name}", bad_values, entry, path)
        fault.amend(checksum=checksum(collated.samples[entry]))  # By this `exclude` knows the sample again.
        faults.append(fault)
    if not faults:
        all_bad_values = non_finite(value)
        assert all_bad_values is not None
        problem = f"collate_fn {name} returns {describe(all_bad_values)} from samples that have none"
        faults.append(_fault(problem, all_bad_values, None, path))
    for fault in faults:
        fault.nan_key = key
        fault.amend(field=field_name(path, "batch"), help=(_IN_THE_COLLATE, *_ADVICE))
        if collated.is_short and len(collated.entries) == 1:
            fault.amend(blame="nothing", help=(_ALONE, *fault.finding.help))
    return faults


def _bad_values_by_entry(collated: Collated, path: FieldPath, value: Any) -> dict[int, Array]:
    """Return the bad values of a field by the sample whose row holds them. It is empty unless all of that is proven."""
    size = len(collated.entries)
    by_row = _bad_values_by_row(collated.batch, size, path, value)
    if not by_row or not collated.given:
        return {}
    if size > 1 and 2 * len(by_row) > size:
        return {}  # One long sample gives all the others padding, and one bad sample spoils a mean over the batch.
    order = RowFinder().order(columns_of(collated.given), collated.batch)
    places = samples_of(by_row, order)
    if places is None:
        return {}
    entries = samples_of(places, collated.entries)
    if entries is None:
        return {}  # One is a substitute.
    return dict(zip(entries, by_row.values()))


def _bad_values_by_row(batch: Any, size: int, path: FieldPath, value: Any) -> dict[int, Array]:
    """Return the bad values of a field by their rows. It is empty if the field does not show its rows."""
    own_row = _row_in_a_list(batch, size, path)
    if own_row is not None:
        bad_values = non_finite(value)
        assert bad_values is not None
        return {own_row: bad_values}
    array = as_numpy(value)
    if array is None:
        return {}
    is_bad = np.asarray(~np.isfinite(array))
    rows = bad_rows(is_bad, size, "custom collate")
    if rows is None:
        return {}
    (values,) = with_rows_first(array, size, "custom collate")
    (masks,) = with_rows_first(is_bad, size, "custom collate")
    return {row: values[row][masks[row]] for row in rows}


def _row_in_a_list(batch: Any, size: int, path: FieldPath) -> int | None:
    """Return the row that a whole field belongs to, if it lies in an inner list that has an item for each sample."""
    for depth, key in enumerate(path):
        if depth > 0 and type(key) is int and len(value_at(batch, path[:depth])) == size:
            return key
    return None
