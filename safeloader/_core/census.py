"""The one census of what is usual for each field. The loader, `scan` and `Schema.infer` all judge by it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

from .fields import LONGEST_RECORD, FieldPath, FieldType, Layout

MOST_FIELDS = 200
USUAL_SHARE = 2 / 3  # a field varies when a third or more of the samples differ
ANY: Any = "_"  # in a shape: an axis that has no usual size
_MOST_PENDING = 64
_PYTHON_NUMBERS = ("int64", "float64", "bool")

_T = TypeVar("_T", bound=Hashable)


def usual_of(votes: collections.Counter[_T], voters: int, share: float = USUAL_SHARE) -> _T | None:
    """The value that more than `share` of the voters have. Where the exceptions are of many sorts, it takes more."""
    needed = (share if len(votes) <= 3 else max(share, 0.79)) * voters
    return next((value for value, number in votes.most_common(1) if number > needed + 1e-9), None)


def comparable(field_type: FieldType) -> FieldType:
    """The type without what makes no difference between samples, such as Python ints among floats."""
    if field_type.kind in ("number", "numbers") and field_type.dtype in _PYTHON_NUMBERS:
        # As a tuple, a record would be a sequence.
        is_record = field_type.kind == "numbers" and (field_type.shape or (0,))[0] in range(LONGEST_RECORD + 1)
        return FieldType("sequence" if is_record else field_type.kind, field_type.shape)
    return field_type._replace(flipped=False) if field_type.flipped else field_type


def expected(got: FieldType, usual: FieldType, any_shape: bool = False) -> FieldType:
    """What `got` would be if it were not odd. It keeps the parts that have no usual value."""
    if got.kind == "sequence" and got.shape == (0,) and usual.kind == "numbers":
        usual = FieldType("sequence", usual.shape)
    if got.kind != usual.kind:
        return usual
    shape = got.shape
    if usual.shape is not None and shape is not None and not any_shape:
        fits = len(shape) == len(usual.shape) and all(want in (ANY, size) for size, want in zip(shape, usual.shape))
        shape = shape if fits else usual.shape
    return got._replace(
        shape=shape, dtype=usual.dtype or got.dtype, keys=got.keys if usual.keys is None else usual.keys
    )


@dataclasses.dataclass
class FieldCensus:
    """How one field varies. Axes are counted one by one, so its size does not grow with their combinations."""

    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    dtypes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    keys: collections.Counter[frozenset[Any]] = dataclasses.field(default_factory=collections.Counter)
    ranks: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    sizes: dict[tuple[int, int], collections.Counter[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, field_types: Iterable[FieldType]) -> FieldCensus:
        census = cls()
        for field_type, number in collections.Counter(field_types).items():
            census.add(field_type, number)
        return census

    def add(self, field_type: FieldType, number: int) -> None:
        self.kinds[field_type.kind] += number
        if field_type.dtype is not None:
            self.dtypes[field_type.dtype] += number
        if field_type.keys is not None and (field_type.keys in self.keys or len(self.keys) < MOST_FIELDS):
            self.keys[field_type.keys] += number
        if field_type.shape is not None:
            self.ranks[len(field_type.shape)] += number
            for axis, size in enumerate(field_type.shape):
                self.axis(len(field_type.shape), axis)[size] += number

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

    def usual(self, share: float = USUAL_SHARE) -> FieldType | None:
        """What the samples agree on, with None or `ANY` for each part on which they do not."""
        kind, rank = usual_of(self.kinds, self.count, share), usual_of(self.ranks, self.count, share)
        if kind is None:
            return None
        sizes = [usual_of(self.axis(rank, axis), self.ranks[rank], share) for axis in range(rank)] if rank else []
        shape = None if rank is None else tuple(ANY if size is None else size for size in sizes)
        return FieldType(kind, shape, usual_of(self.dtypes, self.count, share), usual_of(self.keys, self.count, share))

    def settle(self, rivals: Iterable[FieldType], share: float = USUAL_SHARE) -> FieldType | None:
        """The one type that all of `rivals` should have, or None if they differ in a part that has no usual value."""
        usual = self.usual(share)
        types = {} if usual is None else {comparable(each): each for each in (expected(r, usual) for r in set(rivals))}
        return next((each for each in types.values() if len(types) == 1 and ANY not in (each.shape or ())), None)


class Census:
    """The layouts of many samples. Adding one that has been seen before is a single lookup."""

    def __init__(self) -> None:
        self._fields: dict[FieldPath, FieldCensus] = {}
        self._pending: dict[tuple[tuple[FieldPath, FieldType], ...], int] = {}

    @classmethod
    def of(cls, layouts: Iterable[Layout]) -> Census:
        census = cls()
        for layout in layouts:
            census.add(tuple(layout.items()))
        return census

    def add(self, layout: tuple[tuple[FieldPath, FieldType], ...], number: int = 1) -> None:
        """`layout` is the items of a `Layout`."""
        self._pending[layout] = self._pending.get(layout, 0) + number
        if len(self._pending) > _MOST_PENDING:
            self._count_pending()

    @property
    def fields(self) -> dict[FieldPath, FieldCensus]:
        self._count_pending()
        return self._fields

    def _count_pending(self) -> None:
        pending, self._pending = self._pending, {}
        for layout, number in pending.items():
            for path, field_type in layout:
                if (field := self._field(path)) is not None:
                    field.add(field_type, number)

    def _field(self, path: FieldPath) -> FieldCensus | None:
        if path not in self._fields and len(self._fields) < MOST_FIELDS:
            self._fields[path] = FieldCensus()
        return self._fields.get(path)

    def merge(self, other: Census) -> None:
        for path, theirs in other.fields.items():
            if (field := self._field(path)) is not None:
                field.merge(theirs)
