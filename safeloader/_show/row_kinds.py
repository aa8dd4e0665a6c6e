"""The kinds of a row's fields, with those that the collate has lost taken from the sample before it."""

from __future__ import annotations

from typing import Any

from .._core.fields import FieldPath
from .._core.user_code import may_fail
from .._schema.field_kinds import FieldKind, kinds_of
from .._schema.specs import Spec
from .content import Fields


def kinds_in(fields: Fields, spec: Spec = None) -> dict[FieldPath, FieldKind]:
    """Return the kinds of some fields. There are none if they cannot be read."""
    with may_fail():  # An image may not decode, and a tensor's subclass may refuse anything.
        return kinds_of(fields, spec)
    return {}


def kinds_of_row(row: Fields, before: Fields, spec: Spec) -> dict[FieldPath, FieldKind]:
    """Return the kinds of a row's fields. `before` is a sample as the collate got it, which `spec` describes."""
    kinds = kinds_in(row)
    guessed = kinds_in(before)
    declared = {
        path: kind for path, kind in kinds_in(before, spec).items() if kind.is_certain or kind != guessed.get(path)
    }
    for path, value in row.items():
        earlier = _earlier_path(path, before)
        kind = declared.get(earlier)
        if kind is None:
            continue
        if path in kinds and kinds[path].is_certain:
            kinds[path] = kinds[path]._replace(declared=kind.declared)
        elif kind.name == "boxes" or _rank(before[earlier]) == _rank(value):
            kinds[path] = kind
    return kinds


def _earlier_path(path: FieldPath, before: Fields) -> FieldPath:
    """Return where a row's field was in the sample: at the same path, or else under the same name."""
    if path in before or not path or not isinstance(path[-1], str):
        return path
    if (*path, 0) in before:  # The collate has made one array of a list of rows.
        return (*path, 0)
    namesakes = [other for other in before if other[-1:] == path[-1:]]
    if len(namesakes) == 1:
        return namesakes[0]
    return path


def _rank(value: Any) -> int | None:
    if isinstance(value, list):
        return 1
    return getattr(value, "ndim", None)
