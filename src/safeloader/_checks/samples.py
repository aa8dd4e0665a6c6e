"""Checks of one sample's fields: `non-finite`, `transposed-list`, and what the default collate refuses."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import default_collate

from .._fields import LONGEST_RECORD, Layout, TooDeep, family, field_name, leaves, read_out, trait_of
from .._findings import Fault, Finding
from .._messages import error_text
from .._schema.values import describe, non_finite


def non_finite_fields(sample: Any) -> list[Fault]:
    faults = []
    for path, value in leaves(sample):
        if (values := non_finite(value)) is not None:
            got = describe(values)
            advice = 'if this is meant (a missing label, an additive mask), pass ignore="non-finite"'
            finding = Finding("non-finite", f"has {got}", "warning", expected="finite values", got=got, help=(advice,))
            fault = Fault(finding, "values", path, trait_of(value), violates=lambda a: non_finite(a) is not None)
            fault.amend(field=field_name(path))
            faults.append(fault)
    return faults


def transposed_lists(layout: Layout) -> list[Fault]:
    faults = []
    for path, trait in layout.items():
        if trait.kind == "numbers" and trait.shape and trait.shape[0] > LONGEST_RECORD:
            if path and layout[path[:-1]].kind == "sequence" and layout.get((*path[:-1], 0)) == trait and path[-1] != 0:
                continue  # a later row of the same table
            size, name = trait.shape[0], field_name(path)
            problem = (
                f"{name} is a list of {size} numbers, which the default collate turns into {size} tensors, "
                "one for each position and not one for each sample"
            )
            advice = f"return torch.tensor(values) from __getitem__ to get one [batch, {size}] tensor"
            faults.append(Fault(Finding("transposed-list", problem, "warning", field=name, help=(advice,)), path=path))
    return faults


def uncollatable(sample: Any, lazy_too: bool = False) -> Fault | None:
    """The fault of a sample that the default collate refuses even on its own."""
    try:
        fields = [pair for pair in leaves(read_out(sample) if lazy_too else sample) if family(pair[1]) != "lazy"]
    except TooDeep as error:
        return Fault(Finding("collate", f"{error}, so it cannot be collated"))
    for path, value in fields:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of read-only arrays, about a batch that nobody gets
                default_collate([value])
        except Exception as error:
            trait = trait_of(value)
            problem = f"{'holds' if path else 'is'} {trait.with_type}, which the default collate cannot batch"
            finding = Finding("collate", problem, field=field_name(path), got=trait.with_type)
            fault = Fault(finding, "stride" if trait.flipped else "type", path, trait)
            fault.amend(expected="a tensor, array, number or string")
            if not isinstance(error, TypeError) and not trait.flipped:
                fault.amend(details=(error_text(error),))
            return fault
    return None
