"""Checks of one sample's fields: `schema`, `validate`, `transposed-list`, and what the default collate refuses."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._core.checksum import checksum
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
from .._core.frames import line_of
from .._core.options import Options
from .._core.text import clean, error_text, function_name
from .._schema.match import Match


def schema_faults(sample: Any, options: Options) -> list[Fault]:
    return Match(options.spec, sample).faults


def validate_faults(sample: Any, options: Options) -> list[Fault]:
    """The user's own rule refuses a sample by returning False or a reason, or by raising."""
    rule: Any = options.validate
    problem = f"is refused by validate={function_name(rule)}"
    try:
        answer = rule(sample)
        reason = _reason_in(answer)
        if reason is None:
            return []
        fault = new_fault(f"{problem}: {clean(reason, 300)}" if reason else problem)
        if isinstance(answer, str) and not reason:
            fault.advise("the rule returned an empty string, and any string refuses: to pass, return None or True")
    except Exception as error:
        fault = new_fault(f"{problem}: {error_text(error)}")
        fault.amend(cause=type(error).__name__, at=line_of(error))
        fault.error = error
    fault.amend(checksum=checksum(sample))
    fault.recurs = lambda again: bool(validate_faults(again, options))
    return [fault]


def _reason_in(answer: Any) -> str | None:
    """Why a rule's answer refuses its sample, which may be an empty text. None if it passes the sample.

    An empty string refuses too, as it is what `text and len(text) < 512` gives for an empty text.
    """
    if answer is None:
        return None
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, Exception):
        return error_text(answer)
    if isinstance(answer, tuple) and answer and isinstance(answer[0], (bool, np.bool_)):  # such as (False, "no EOS")
        reasons = [part for part in answer if isinstance(part, str)]
        return None if answer[0] else "; ".join(reasons)
    return None if answer else ""


def transposed_lists(layout: Layout) -> list[Fault]:
    faults = []
    for path, field_type in layout.items():
        if field_type.kind == "numbers" and field_type.shape and field_type.shape[0] > LONGEST_RECORD:
            is_a_row = path and layout[path[:-1]].kind == "sequence"
            if is_a_row and path[-1] != 0 and layout.get((*path[:-1], 0)) == field_type:
                continue  # a later row of the same table
            size, name = field_type.shape[0], field_name(path)
            problem = (
                f"{name} is a list of {size} numbers, which the default collate turns into {size} tensors, "
                "one for each position and not one for each sample"
            )
            advice = f"return torch.tensor(values) from __getitem__ to get one [batch, {size}] tensor"
            faults.append(new_fault(problem, advice, path=path))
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
            fault = refused(path, field_type := type_of(value))
            if not isinstance(error, TypeError) and not field_type.flipped:
                fault.amend(details=(error_text(error),))
            return fault
    return None


def refused(path: FieldPath, got: FieldType) -> Fault:
    problem = f"{'holds' if path else 'is'} {got.with_type}, which the default collate cannot batch"
    wanted = "a tensor, array, number or string"
    finding = Finding("collate", problem, field=field_name(path), expected=wanted, got=got.with_type)
    return Fault(finding, "stride" if got.flipped else "type", path, got)
