"""Calling the methods of a kind, which may be the user's own code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from ..._core.boundary import not_checked
from ..._core.fields import FieldPath, field_name, leaves, value_at
from ..._core.findings import Finding, amend
from ..._core.frames import line_of
from ..._core.text import error_text
from ..._core.user_code import may_fail
from ..specs import Array
from .base import Field, Kind, Problem

Method = Literal["shape_errors", "errors", "warnings"]
Kinds = Mapping[FieldPath, Kind]


class KindFailed(Exception):
    """A method of a kind has raised. `finding` is the `not-checked` warning that says so."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def overrides(kind: Kind, method: Method) -> bool:
    """Return True if this method of the kind can find anything."""
    return getattr(type(kind), method) is not getattr(Kind, method)


def may_find_errors(spec: Array) -> bool:
    """Return True if the field has a kind that may refuse a value which fits the rest of `spec`."""
    if spec.kind is None:
        return False
    return overrides(spec.kind, "errors") or spec.kind._may_refuse_shapes(spec)


def kinds_in(declared: Mapping[FieldPath, Array]) -> dict[FieldPath, Kind]:
    """Return the kinds of those fields that have one."""
    return {path: spec.kind for path, spec in declared.items() if spec.kind is not None}


def column_names_of(spec: Array) -> tuple[str, ...]:
    """Return the names of a field's columns, if its kind has any."""
    if spec.kind is None:
        return ()
    with may_fail():  # The kind may be the user's, and a finding does without the names.
        return tuple(map(str, spec.kind.column_names()))
    return ()


def fields_of(sample: Any, kinds: Kinds, root: FieldPath = ()) -> dict[FieldPath, Any]:
    """Return the leaves of the sample's part at `root`, and each field that has a kind, such as a list of boxes."""
    fields = {root + path: value for path, value in leaves(value_at(sample, root), bounded=True)}
    for path in kinds:
        if path not in fields:
            fields[path] = value_at(sample, path)
    return fields


def problems_of(field: Field, method: Method) -> list[Problem]:
    """Return what one method of the field's kind finds, or raise `KindFailed`."""
    kind = field.kinds[field.path]
    try:
        return _as_problems(getattr(kind, method)(field))
    except Exception as error:
        name = f"{type(kind).__name__}.{method}"
        finding = not_checked(f"{name} raised {type(error).__name__}, so it has not checked {field_name(field.path)}")
        raise KindFailed(amend(finding, details=(error_text(error),), at=line_of(error))) from None


def _as_problems(answer: Iterable[Problem | str] | Problem | str | None) -> list[Problem]:
    """Return a method's answer as a list. A kind of the user's may give one problem, a bare text, or None."""
    if answer is None:
        return []
    if isinstance(answer, (Problem, str)):
        answer = [answer]
    problems = []
    for item in answer:
        if isinstance(item, str):
            item = Problem(item)
        if not isinstance(item, Problem):
            raise TypeError(f"it gave a {type(item).__name__}, where a kinds.Problem or a text is expected")
        problems.append(item)
    return problems


def _has_its_own_quick_test(kind: Kind) -> bool:
    """Return False for a subclass that adds errors, of which the quick test that it inherits knows nothing."""
    owner = next(cls for cls in type(kind).__mro__ if "errors" in vars(cls) or "quick_test" in vars(cls))
    return "quick_test" in vars(owner)


class ValueTest:
    """The quick test of the kinds that read values, for samples that have the layout of one `example`."""

    def __init__(self, kinds_by_root: Mapping[FieldPath, Kinds], example: Any) -> None:
        """A root is the path of a part that is checked as one sample: the whole of it, or one of its patches."""
        self._parts = []
        for root, kinds in kinds_by_root.items():
            paths = [path for path, kind in kinds.items() if overrides(kind, "errors")]
            if paths:
                self._parts.append((root, kinds, paths))
        self.is_needed = bool(self._parts)
        self._quick_tests: list[tuple[FieldPath, Callable[[Any], bool]]] | None = None
        with may_fail():  # A kind may be the user's, and `errors` does without its quick test.
            self._quick_tests = self._quick_tests_for(example)

    def _quick_tests_for(self, example: Any) -> list[tuple[FieldPath, Callable[[Any], bool]]] | None:
        """Return the quick test of each field that reads values, or None unless all of them have one."""
        tests = []
        for root, kinds, paths in self._parts:
            fields = fields_of(example, kinds, root)
            for path in paths:
                if not _has_its_own_quick_test(kinds[path]):
                    return None
                test = kinds[path].quick_test(Field(path, fields, kinds))
                if test is None:
                    return None
                tests.append((path, test))
        return tests

    def passes(self, samples: Iterable[Any]) -> bool:
        """Return True if no kind finds an error in these samples. False means that it takes `Match` to tell."""
        return all(map(self.passes_one, samples))

    def passes_one(self, sample: Any) -> bool:
        with may_fail():  # A kind may be the user's, and `Match` reports one that raises.
            return self._passes_quickly(sample) or self._has_no_errors(sample)
        return False

    def _passes_quickly(self, sample: Any) -> bool:
        if self._quick_tests is None:
            return False
        for path, test in self._quick_tests:
            if not test(value_at(sample, path)):
                return False
        return True

    def _has_no_errors(self, sample: Any) -> bool:
        for root, kinds, paths in self._parts:
            fields = fields_of(sample, kinds, root)
            for path in paths:
                if _as_problems(kinds[path].errors(Field(path, fields, kinds))):
                    return False
        return True
