"""`kind`: what only looks wrong in one sample, for the kind of one of its fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from .._core.boundary import Boundary
from .._core.faults import Fault
from .._core.fields import FieldPath, field_name
from .._schema.kinds.base import Field, Problem
from .._schema.kinds.certain import certain_kinds
from .._schema.kinds.running import KindFailed, fields_of, kinds_in, problems_of
from .._schema.match import Match, fault_of
from .._schema.specs import Spec


@dataclasses.dataclass
class KindWarning:
    """One warning about one sample."""

    fault: Fault
    needs_most: bool


# For each field that was looked at, by its name: its warnings, by their topic. A sample's patches count as one.
Look = dict[str, dict[str, KindWarning]]


def kind_fault(problem: Problem, path: FieldPath) -> Fault:
    """Return the warning for what a kind has found in the field at `path`."""
    fault = fault_of("kind", problem, path)
    fault.amend(level="warning", action="delivered")
    return fault


def look_at(sample: Any, entry: int, spec: Spec, boundary: Boundary) -> Look:
    """Return the warnings for each field of the sample that has a kind, and no error of the schema."""
    match = Match(spec, sample)
    declared = kinds_in(match.arrays)
    faulty = {fault.path for fault in match.faults}
    kinds = certain_kinds(sample) | declared
    look: Look = {}
    for root in match.roots:
        of_the_part = {path: kind for path, kind in kinds.items() if path[: len(root)] == root}
        if not of_the_part:
            continue
        fields = fields_of(sample, of_the_part, root)
        for path in of_the_part:
            if path in faulty:
                continue
            warnings = look.setdefault(field_name(path[len(root) :]), {})
            for problem in _problems(Field(path, fields, of_the_part), path in declared, boundary):
                fault = kind_fault(problem, path)
                fault.entry = entry
                warnings.setdefault(problem.topic or problem.text, KindWarning(fault, problem.needs_most))
    return look


def _problems(field: Field, is_declared: bool, boundary: Boundary) -> Iterator[Problem]:
    """Yield a field's warnings. Where nobody has declared its kind, its first error is one too."""
    try:
        if not is_declared:
            errors = problems_of(field, "shape_errors")
            if not errors:
                errors = problems_of(field, "errors")
            if errors:
                yield errors[0]
                return
        yield from problems_of(field, "warnings")
    except KindFailed as failure:
        boundary.say(failure.finding)


def faults_to_name(look: Look) -> list[Fault]:
    """Return the faults that may come to name their sample, and so need its index and its file."""
    return [warning.fault for warnings in look.values() for warning in warnings.values() if not warning.needs_most]
