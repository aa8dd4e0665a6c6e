"""Checks of one sample's fields: `schema`, `transposed-list`, and what the default collate refuses."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import default_collate

from .._core.faults import Fault, new_fault
from .._core.fields import (
    LONGEST_RECORD,
    FieldPath,
    FieldType,
    Layout,
    TooDeep,
    family,
    field_name,
    leaves,
    read_out,
    type_of,
)
from .._core.findings import Finding
from .._core.options import Options
from .._core.text import error_text
from .._schema.match import Match


def schema_faults(sample: Any, options: Options) -> list[Fault]:
    """Return a fault for each way in which a sample does not fit the schema, and for each kind that raises."""
    match = Match(options.spec, sample)
    return match.faults + [Fault(finding) for finding in match.unchecked]


def transposed_lists(layout: Layout) -> list[Fault]:
    """Return a fault for each long list of numbers, of which the default collate makes a tensor for each position."""
    faults = []
    for path, field_type in layout.items():
        if field_type.kind != "numbers" or not field_type.shape:
            continue
        size = field_type.shape[0]
        if size <= LONGEST_RECORD or _is_a_later_row(layout, path):
            continue
        problem = (
            f"{field_name(path)} is a list of {size} numbers, which the default collate turns into {size} tensors, "
            "one for each position and not one for each sample"
        )
        advice = f"return torch.tensor(values) from __getitem__ to get one [batch, {size}] tensor"
        faults.append(new_fault(problem, advice, path=path))
    return faults


def _is_a_later_row(layout: Layout, path: FieldPath) -> bool:
    """Return True for an item of a list that is like the list's first item, whose fault speaks for both."""
    if not path:
        return False
    parent = path[:-1]
    if layout[parent].kind != "sequence" or path[-1] == 0:
        return False
    return layout.get((*parent, 0)) == layout[path]


def uncollatable(sample: Any, lazy_too: bool = False) -> Fault | None:
    """Return the fault of a sample that the default collate refuses even on its own, or None if it takes the sample.

    Containers that load their items on demand are read only with `lazy_too`.
    """
    try:
        if lazy_too:
            sample = read_out(sample)
        fields = [(path, value) for path, value in leaves(sample) if family(value) != "lazy"]
    except TooDeep as error:
        return Fault(Finding("collate", f"{error}, so it cannot be collated"))
    for path, value in fields:
        fault = _try_to_collate(path, value)
        if fault is not None:
            return fault
    return None


def _try_to_collate(path: FieldPath, value: Any) -> Fault | None:
    """Give one field to the default collate, and return its fault if that raises."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of read-only arrays, but nobody gets this batch.
            default_collate([value])
    except Exception as error:
        got = type_of(value)
        fault = refused(path, got)
        is_self_evident = isinstance(error, TypeError) or got.flipped
        if not is_self_evident:
            fault.add_detail(error_text(error))
        return fault
    return None


def refused(path: FieldPath, got: FieldType) -> Fault:
    """Return the fault of a field whose type the default collate cannot batch."""
    verb = "holds" if path else "is"
    problem = f"{verb} {got.with_type}, which the default collate cannot batch"
    wanted = "a tensor, array, number or string"
    finding = Finding("collate", problem, field=field_name(path), expected=wanted, got=got.with_type)
    return Fault(finding, "stride" if got.flipped else "type", path, got)
