"""What most samples agree on."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any, TypeVar

from .._fields import ARRAY_KINDS, Layout, Path, Trait
from .specs import REST, Array, Dimension, Instance, Keyed, Positional, Spec, family_of

MOST_FIELDS = 200

_T = TypeVar("_T", bound=Hashable)


def majority(votes: collections.Counter[_T], voters: int, share: float = 0.5) -> _T | None:
    """The value that more than `share` of the voters have."""
    return next((value for value, number in votes.most_common(1) if number > share * voters), None)


@dataclasses.dataclass
class FieldCensus:
    """How one field varies. Axes are counted one by one, so its size does not grow with their combinations."""

    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    dtypes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    keys: collections.Counter[frozenset[Any]] = dataclasses.field(default_factory=collections.Counter)
    ranks: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    sizes: dict[tuple[int, int], collections.Counter[int]] = dataclasses.field(default_factory=dict)

    def add(self, trait: Trait, number: int) -> None:
        self.kinds[trait.kind] += number
        if trait.dtype is not None:
            self.dtypes[trait.dtype] += number
        if trait.keys is not None and (trait.keys in self.keys or len(self.keys) < MOST_FIELDS):
            self.keys[trait.keys] += number
        if trait.shape is not None:
            self.ranks[len(trait.shape)] += number
            for axis, size in enumerate(trait.shape):
                self.axis(len(trait.shape), axis)[size] += number

    def axis(self, rank: int, axis: int) -> collections.Counter[int]:
        if (rank, axis) not in self.sizes:
            self.sizes[rank, axis] = collections.Counter()
        return self.sizes[rank, axis]

    def merge(self, other: FieldCensus) -> None:
        for name in ("kinds", "dtypes", "keys", "ranks"):
            getattr(self, name).update(getattr(other, name))
        for place, sizes in other.sizes.items():
            self.axis(*place).update(sizes)

    @property
    def count(self) -> int:
        return self.kinds.total()

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The usual shape, with None for an axis that has no usual size."""
        rank = majority(self.ranks, self.count)
        if rank is None:
            return None
        return tuple(majority(self.axis(rank, axis), self.ranks[rank]) for axis in range(rank))


class Census:
    """The layouts of many samples."""

    def __init__(self) -> None:
        self.fields: dict[Path, FieldCensus] = {}

    def _field(self, path: Path) -> FieldCensus | None:
        if path not in self.fields and len(self.fields) < MOST_FIELDS:
            self.fields[path] = FieldCensus()
        return self.fields.get(path)

    def add(self, layout: Layout, number: int = 1) -> None:
        for path, trait in layout.items():
            if (field := self._field(path)) is not None:
                field.add(trait, number)

    def merge(self, other: Census) -> None:
        for path, theirs in other.fields.items():
            if (field := self._field(path)) is not None:
                field.merge(theirs)

    def spec(self, path: Path = (), free: tuple[int, ...] | None = ()) -> Spec:
        """An axis is fixed when over half the samples agree. The `free` axes never are; None frees all that vary."""
        field = self.fields.get(path)
        kind = field and majority(field.kinds, field.count)
        if field is None or kind is None:
            return None
        if kind in ("str", "bytes"):
            return Instance(str if kind == "str" else bytes)
        if kind in ARRAY_KINDS:
            return _array(field, free)
        if kind == "sequence":
            size = (field.shape or (None,))[0]
            if not size or (free is None and len(field.axis(1, 0)) > 1):
                return None
            places = [child for child in self.fields if child and child[:-1] == path]
            named = [child for child in places if isinstance(child[-1], str)][:size]
            fields = tuple(self.spec(child, free) for child in named or [(*path, place) for place in range(size)])
            return Positional(fields) if any(fields) else None
        if not field.keys:
            return None
        enough = field.keys.total() if free is None else field.count // 2 + 1
        keys = [
            child[-1] for child in self.fields if child and child[:-1] == path and self.fields[child].count >= enough
        ]
        plain = [str(key) if isinstance(key, str) else key for key in keys if isinstance(key, str) or type(key) is int]
        return Keyed(tuple((key, self.spec((*path, key), free)) for key in plain))


def _array(field: FieldCensus, free: tuple[int, ...] | None) -> Array:
    dtype = majority(field.dtypes, field.count)
    if dtype is not None and (family_of(dtype) is None or dtype.startswith(("float8", "float128", "complex32"))):
        dtype = None
    if "number" in field.kinds or "numbers" in field.kinds:
        families = {family_of(name) for name in field.dtypes}
        dtype = families.pop() if len(families) == 1 else None
    shape = field.shape
    if shape is None:
        return Array((REST,), dtype)
    loose = free if free is not None else [axis for axis in range(len(shape)) if len(field.axis(len(shape), axis)) > 1]
    dimensions = (Dimension() if n is None or axis in loose else Dimension(None, n, n) for axis, n in enumerate(shape))
    return Array(tuple(dimensions), dtype)
