"""The fields that a schema declares as `Tokens`, and the check of those that only the collate makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._core.faults import Fault, new_fault
from .._core.fields import ARRAYS, FieldPath, field_name, leaves, type_of, value_at
from .._core.text import function_name
from .._core.user_code import may_fail
from .._schema.kinds.tokens import Tokens
from .._schema.match import Match
from .._schema.specs import Array, Keyed, Positional, Spec
from .._schema.values import describe, offenders
from .._workers.batch import MISSING
from .finite import Collated


def declared_tokens(spec: Spec, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Array]]:
    """Yield the path and the spec of each field that a schema declares as `Tokens`."""
    if isinstance(spec, Keyed):
        for key, field in spec.fields:
            yield from declared_tokens(field, (*path, key))
    elif isinstance(spec, Positional):
        for place, field in enumerate(spec.fields):
            yield from declared_tokens(field, (*path, place))
    elif isinstance(spec, Array) and isinstance(spec.kind, Tokens):
        yield path, spec


def left_to_the_collate(declared: Mapping[FieldPath, Array], collated: Collated) -> dict[FieldPath, Array]:
    """Return the declared fields that none of a batch's samples has."""
    samples = collated.samples.values()
    return {path: spec for path, spec in declared.items() if all(_field(each, path) is MISSING for each in samples)}


def collate_made_faults(made: Mapping[FieldPath, Array], collated: Collated) -> list[Fault]:
    """Return a `schema` error for each of these fields that the collate has not made as it is declared."""
    faults = []
    for path, spec in made.items():
        problem = _problem_of(_field(collated.batch, path), spec)
        if problem is None:
            continue
        name = field_name(path, "batch")
        fault = new_fault(f"{name} from collate_fn {function_name(collated.collate)} {problem}", path=path)
        fault.amend(check="schema", level="error", field=name)
        faults.append(fault)
    return faults


def _problem_of(value: Any, spec: Array) -> str | None:
    if value is MISSING:
        return "is missing: the schema declares this field, and neither the samples nor their batch have it"
    if isinstance(value, ARRAYS) and value.ndim and len(value) and Match(spec, value[0], values=False).faults:
        return f"is {type_of(value)}, whose rows do not fit the schema's {spec}"
    for _, leaf in leaves(value):
        refused = offenders(leaf, spec)
        if refused is not None:
            return f"has {describe(refused)}, outside the tokenizer's ids {spec.ranges_text}"
    return None


def _field(container: Any, path: FieldPath) -> Any:
    with may_fail():  # It may lack the key, or be no container at all.
        return value_at(container, path)
    return MISSING
