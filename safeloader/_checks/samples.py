"""Checks of one sample's fields: `schema`, `validate`, `transposed-list`, and what the default collate refuses."""

from __future__ import annotations

import warnings
from collections.abc import Callable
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

_EMPTY_STRING = "the rule returned an empty string, and any string refuses: to pass, return None or True"


def schema_faults(sample: Any, options: Options) -> list[Fault]:
    """Return a fault for each way in which a sample does not fit the schema."""
    return Match(options.spec, sample).faults


def validate_faults(sample: Any, options: Options) -> list[Fault]:
    """Return a fault if the user's own rule refuses a sample, by returning False or a reason, or by raising."""
    assert options.validate is not None
    fault = _refusal(options.validate, sample)
    if fault is None:
        return []
    fault.amend(checksum=checksum(sample))
    fault.recurs = lambda reloaded: bool(validate_faults(reloaded, options))
    return [fault]


def _refusal(rule: Callable[[Any], Any], sample: Any) -> Fault | None:
    """Call the user's rule, and return its refusal as a fault, or None if it passes the sample."""
    problem = f"is refused by validate={function_name(rule)}"
    try:
        answer = rule(sample)
        reason = _reason_in(answer)  # It raises for an answer that has no truth value, such as a whole tensor.
    except Exception as error:
        fault = new_fault(f"{problem}: {error_text(error)}")
        fault.amend(cause=type(error).__name__, at=line_of(error))
        fault.error = error
        return fault
    if reason is None:
        return None
    if reason:
        return new_fault(f"{problem}: {clean(reason, 300)}")
    if isinstance(answer, str):
        return new_fault(problem, _EMPTY_STRING)
    return new_fault(problem)


def _reason_in(answer: Any) -> str | None:
    """Return why a rule's answer refuses its sample, which may be an empty text, or None if it passes the sample.

    An empty string refuses too, as it is what `text and len(text) < 512` gives for an empty text.
    """
    if answer is None:
        return None
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, Exception):
        return error_text(answer)
    reason = ""
    if _is_flag_and_reasons(answer):
        reason = "; ".join(part for part in answer if isinstance(part, str))
        answer = answer[0]
    return None if answer else reason


def _is_flag_and_reasons(answer: Any) -> bool:
    """Return True for an answer such as `(False, "no EOS")`, which as a tuple would always count as true."""
    return isinstance(answer, tuple) and len(answer) > 0 and isinstance(answer[0], (bool, np.bool_))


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
