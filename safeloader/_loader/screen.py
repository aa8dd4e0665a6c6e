"""The passing path under a custom collate: hold one field of all samples at a time to the schema."""

from __future__ import annotations

from operator import countOf, itemgetter
from typing import Any

from .._core.fields import ARRAYS, FieldPath, children, family, is_a_graph
from .._core.foreign import may_fail
from .._schema.columns import Column, ColumnTest
from .._schema.match import Match
from .._schema.specs import Array, Keyed, Positional, Spec
from .plan import Unplanned

_DEEPEST, _MOST_FIELDS = 4, 64
_PLAIN = (dict, tuple, list)


def _fields_of(value: Any) -> dict[Any, Any]:
    """A schema may describe each number of a list."""
    return dict(enumerate(value)) if family(value) == "sequence" else children(value) or {}


class _Field:
    """A container or a leaf of the sample that the plan is made from."""

    __slots__ = ("cls", "inside", "is_described", "place", "read")

    def __init__(self, place: int, value: Any, is_described: bool, inside: dict[Any, int]) -> None:
        """`inside` has the place of each key's column."""
        self.place, self.cls, self.is_described, self.inside = place, type(value), is_described, inside
        self.read = self.cls.to_dict if is_a_graph(value) else _fields_of


class Screen:
    """Its plan is made from one sample, and kept for as long as batches match it."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._fields: list[_Field] = []  # outermost first, in the order of the columns
        self._test: ColumnTest | None = None

    def passes(self, samples: list[Any]) -> bool:
        """Return True if the samples surely fit the schema."""
        if self._spec is None:
            return True
        with may_fail():  # samples that are not alike may raise anything, and the careful path finds out why
            if self._fields and self._fit_the_plan(samples):
                return True
        with may_fail():
            self._make_plan(samples[0])
            return self._fit_the_plan(samples)
        return False

    def _fit_the_plan(self, samples: list[Any]) -> bool:
        size = len(samples)
        columns: list[Column] = [tuple(samples)]
        for field in self._fields:
            column, cls = columns[field.place], field.cls
            if (field.is_described or field.inside) and countOf(map(type, column), cls) != size:
                raise Unplanned
            if not field.inside:
                continue
            rows: Any = column if cls in _PLAIN else list(map(field.read, column))
            if cls is tuple and len(rows[0]) == len(field.inside):
                columns += zip(*rows, strict=True)
            elif countOf(map(len, rows), len(field.inside)) == size:
                columns += [list(map(itemgetter(key), rows)) for key in field.inside]
            else:
                raise Unplanned
        return self._test is None or self._test(columns)

    def _make_plan(self, sample: Any) -> None:
        self._fields, fields, match = [], [], Match(self._spec, sample, values=False)
        if match.faults:
            raise Unplanned
        values: list[tuple[FieldPath, Any]] = [((), sample)]
        aside: set[FieldPath] = set()  # the other fields of a tuple whose first one a lone shape describes
        for place, (path, value) in enumerate(values):  # it grows
            if isinstance(self._spec, Array):  # which key a lone shape describes depends on all the others
                is_split = (is_described := path not in aside) and path not in match.arrays
            else:
                is_described = (spec := match.described.get(path)) is not None
                is_split = isinstance(spec, (Keyed, Positional))
            inside = _fields_of(value) if is_split else {}
            if isinstance(value, tuple) and any(each[: len(path)] == path for each in match.arrays):
                aside.update((*path, key) for key in list(inside)[1:])
            if (is_split and family(value) == "lazy") or len(path) > _DEEPEST or len(inside) > _MOST_FIELDS:
                raise Unplanned
            fields.append(_Field(place, value, is_described, {key: at for at, key in enumerate(inside, len(values))}))
            values += [((*path, key), item) for key, item in inside.items()]
        declared = {at: (match.arrays[path], value) for at, (path, value) in enumerate(values) if path in match.arrays}
        if len(declared) != len(match.arrays):
            raise Unplanned
        for at, (path, value) in enumerate(values) if isinstance(self._spec, Array) else ():
            if at not in declared and path not in aside and isinstance(value, ARRAYS) and not value.ndim:
                declared[at] = Array(()), value  # were it to gain an axis, the lone shape might describe it
        self._fields, self._test = fields, ColumnTest(declared) if declared else None
