"""The passing path under a custom collate: look at one field of all samples at a time, and then let the collate run.

The collate may sort its list, or pop from the samples. So enough is kept to make them again, should it fail.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._core.fields import FieldPath, children, copy_containers, family, is_numbers, named_fields, value_at
from .._core.foreign import may_fail
from .._schema.columns import Column, ColumnTest
from .._schema.match import Match
from .._schema.specs import Spec
from .plan import Unplanned

Restore = Callable[[], Sequence[Any]]  # gives a column as it was; None stands for one that cannot have changed
Node = Callable[[Column, dict[FieldPath, Column]], Restore | None]

_DEEPEST = 4


class Screen:
    """Its plan is made from one sample, and kept for as long as batches match it."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._plan: tuple[Node, ColumnTest | None] | None = None

    def __call__(self, samples: list[Any]) -> Restore | None:
        """None unless the samples surely fit the schema."""
        for is_fresh in (False, True):
            with may_fail():  # samples that are not alike may raise anything, and the careful path finds out why
                if is_fresh:
                    self._plan = self._make_plan(samples[0])
                if self._plan is not None:
                    (node, test), columns, own = self._plan, {}, list(samples)  # type: ignore[var-annotated]
                    restore = node(own, columns) or own.copy
                    if test is None or test(columns):
                        return restore
        return None

    def _make_plan(self, sample: Any) -> tuple[Node, ColumnTest | None]:
        if self._spec is None:
            return _node(sample, (), (), is_strict=False), None
        match = Match(self._spec, sample, values=False)
        if match.faults:
            raise Unplanned
        node = _node(sample, (), match.arrays, is_strict=True)
        return node, ColumnTest(match.arrays, {path: value_at(sample, path) for path in match.arrays})


def _node(value: Any, path: FieldPath, declared: Collection[FieldPath], is_strict: bool) -> Node:
    """`is_strict` asks that all samples have the types and keys of this one, which is what a schema has passed."""
    cls, kind, is_declared = type(value), family(value), path in declared
    if is_strict and (kind == "lazy" or len(path) > _DEEPEST):
        raise Unplanned
    inside = None if is_declared or is_numbers(value) else children(value)
    inner: Node
    if inside is not None and len(inside) <= 64 and len(path) <= _DEEPEST and (is_strict or cls in (dict, tuple)):
        inner = _container(value, {key: _node(each, (*path, key), declared, is_strict) for key, each in inside.items()})
    elif inside is not None and is_strict:
        raise Unplanned
    else:
        inner = _leaf(value, path if is_declared else None)

    def typed(column: Column, columns: dict[FieldPath, Column]) -> Restore | None:
        if list(map(type, column)).count(cls) == len(column):
            return inner(column, columns)
        if is_strict:
            raise Unplanned
        return _copied(column)

    return typed


def _copied(column: Column) -> Restore:
    return list(map(copy_containers, column)).copy


def _leaf(value: Any, path: FieldPath | None) -> Node:
    is_flat, is_fixed = type(value) is list and is_numbers(value), copy_containers(value) is value

    def leaf(column: Column, columns: dict[FieldPath, Column]) -> Restore | None:
        if path is not None:
            columns[path] = column
        return None if is_fixed else list(map(list.copy, column)).copy if is_flat else _copied(column)

    return leaf


def _container(value: Any, nodes: dict[Any, Node]) -> Node:
    cls, size, is_fixed = type(value), len(nodes), copy_containers(value) is value
    fields = [(key, operator.itemgetter(key), node) for key, node in nodes.items()]
    is_plain = cls in (dict, tuple, list)

    def container(column: Column, columns: dict[FieldPath, Column]) -> Restore | None:
        rows: Any = column if is_plain else [named_fields(row) or children(row) for row in column]
        if list(map(len, rows)).count(size) != len(rows):
            raise Unplanned
        changing = {}
        for key, get, node in fields:
            if (restore := node(list(map(get, rows)), columns)) is not None:
                changing[key] = restore
        if not is_plain:
            return None if is_fixed else _copied(column)
        if cls is tuple and not changing:
            return None
        kept: Any = list(map(dict.copy if cls is dict else list, column))

        def restored() -> list[Any]:
            for key, restore in changing.items():
                for row, item in zip(kept, restore()):
                    row[key] = item
            return list(map(cls, kept))

        return restored

    return container
