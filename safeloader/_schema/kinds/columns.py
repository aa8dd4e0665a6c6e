"""The kind `Columns`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from typing import Any

from ..._core.errors import SchemaError
from ..._core.text import brief, count, shape_text
from ..specs import Array
from .base import Field, Kind, Problem
from .reading import shape_of


class Columns(Kind):
    """A row of a table, or several rows. The last axis has one column for each of the `names`."""

    def __init__(self, names: Iterable[Any], shape: Any = None) -> None:
        super().__init__(shape)
        if isinstance(names, (str, bytes, Set)) or not isinstance(names, Iterable):
            raise SchemaError(f'Columns takes names in their order, as in Columns(["age", "pay"]), not {brief(names)}')
        self.names = tuple(map(str, names))
        if not self.names:
            raise SchemaError("Columns needs at least one name")

    def column_names(self) -> tuple[str, ...]:
        return self.names

    def _may_refuse_shapes(self, declared: Array) -> bool:
        fixes_the_count = declared.shape[-1:] == (len(self.names),)
        return not fixes_the_count or type(self).shape_errors is not Columns.shape_errors

    def shape_errors(self, field: Field) -> Iterator[Problem]:
        shape = shape_of(field.value)
        if shape is None:
            return
        columns = 1
        if shape:
            columns = shape[-1]
        if columns == len(self.names):
            return
        advice = "look for a target or an index that was left in, or for an encoding that adds or drops columns"
        if len(self.names) in shape:
            advice = f"the columns are the last axis, and the shape is {shape_text(shape)}: transpose it"
        yield Problem(
            f"has {count(columns, 'column')}, expected {len(self.names):,}: {brief(list(self.names))}", advice, "count"
        )
