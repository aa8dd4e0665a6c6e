"""Splitting the samples of a batch into columns, so that a field is tested once and not once for each sample."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from operator import countOf, itemgetter
from typing import Any

from .._core.fields import Children, FieldPath, children, family, is_a_graph

Column = Sequence[Any]  # One field of all the samples.


class Unlike(Exception):
    """The columns do not show that a batch is good. It need not be bad: a look at each sample tells."""


@dataclasses.dataclass(slots=True)
class Field:
    """A container or a leaf of a sample. It holds none of the sample's values."""

    path: FieldPath
    place: int  # The number of its column. The samples themselves are column 0.
    cls: type
    kind: str  # Its family, such as "tensor" or "mapping".
    keys: list[Any] | None  # None for a leaf.
    inside: slice  # The places of the columns that a container is split into.


class Splitter:
    """Splits samples into columns, if they have the containers and the classes of one example."""

    def __init__(
        self, example: Iterable[tuple[FieldPath, Any, Children]], has_fixed_class: Callable[[FieldPath], bool]
    ) -> None:
        """`example` is a walk over one sample. A field that `has_fixed_class` must have that sample's exact class."""
        self.leaves: list[Field] = []
        self.containers: list[Field] = []  # Each comes before those that it holds.
        self._steps: list[tuple[int, type | None, Callable[[Column], Iterable[Column]] | None]] = []
        places: dict[FieldPath, int] = {(): 0}
        for path, value, inside in example:
            field = Field(path, places[path], type(value), family(value), None, slice(0))
            fixed_class = field.cls if has_fixed_class(path) else None
            if inside is None:
                self.leaves.append(field)
                if fixed_class is not None:
                    self._steps.append((field.place, fixed_class, None))
                continue
            field.keys = list(inside)
            field.inside = slice(len(places), len(places) + len(inside))
            for key in inside:
                places[(*path, key)] = len(places)
            self.containers.append(field)
            self._steps.append((field.place, fixed_class, _split_function(field, value)))

    def split(self, samples: Column) -> list[Column]:
        """Return the columns, by their place. Samples that differ from the example raise `Unlike`."""
        size = len(samples)
        columns = [samples]
        for place, fixed_class, split in self._steps:
            column = columns[place]
            if fixed_class is not None and countOf(map(type, column), fixed_class) != size:
                raise Unlike
            if split is not None:
                try:
                    columns += split(column)
                except (KeyError, ValueError) as error:  # A sample lacks a key, or has another length.
                    raise Unlike from error
        return columns


@dataclasses.dataclass(slots=True)
class CollateRun:
    """What came of one run of a collate: a batch, or an error."""

    batch: Any = None
    error: Exception | None = None
    stacked: Sequence[Any] = ()  # Under the default collate: what each column has become, by its place.
    float_views: dict[int, Any] = dataclasses.field(default_factory=dict)  # NumPy views of some of those.

    def take(self) -> tuple[Any, Exception | None]:
        """Return the batch and the error, and let go of both, so that neither stays alive through a rescue."""
        batch = self.batch
        error = self.error
        self.batch = self.error = None
        self.stacked = ()
        self.float_views.clear()
        return batch, error


def items_of(value: Any) -> Children:
    """Return a container's `children`. A list of numbers is a container too, as a schema may describe each number."""
    if family(value) == "sequence":
        return dict(enumerate(value))
    return children(value)


def _split_function(field: Field, example: Any) -> Callable[[Column], Iterable[Column]]:
    """Return the function that splits a column of containers like `example` into a column for each key."""
    assert field.keys is not None
    if field.cls in (tuple, list) or field.kind == "namedtuple":
        return functools.partial(_by_position, len(field.keys))
    getters = list(map(itemgetter, field.keys))
    if field.cls is dict:
        return functools.partial(_by_key, getters)
    # Any other container is read into a dict first, since looking a key up in a defaultdict or a graph would add it.
    read = type(example).to_dict if is_a_graph(example) else items_of
    return lambda column: _by_key(getters, list(map(read, column)))


def _by_position(length: int, column: Column) -> Iterable[Column]:
    if len(column[0]) != length:
        raise Unlike
    return zip(*column, strict=True)


def _by_key(getters: list[itemgetter[Any]], column: Column) -> Iterable[Column]:
    if countOf(map(len, column), len(getters)) != len(column):
        raise Unlike
    return [list(map(get, column)) for get in getters]
