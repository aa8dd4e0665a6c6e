"""The one census of what is usual for each field. The loader, `scan` and `Schema.infer` all judge by it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

from .fields import LONGEST_RECORD, FieldPath, FieldType, Layout

MOST_FIELDS = 200
USUAL_SHARE = 2 / 3  # A field varies when a third or more of the samples differ.
ANY: Any = "_"  # In a shape, it is an axis that has no usual size.

_FEW_VALUES = 3
_USUAL_SHARE_AMONG_MANY = 0.79
_MOST_PENDING = 64
_PYTHON_NUMBERS = ("int64", "float64", "bool")

_T = TypeVar("_T", bound=Hashable)
_LayoutItems = tuple[tuple[FieldPath, FieldType], ...]


def _usual_value(counts: Counter[_T], total: int, share: float) -> _T | None:
    """Return the value that more than `share` of `total` samples have. Among many distinct values, it takes more."""
    if not counts:
        return None
    if len(counts) > _FEW_VALUES:
        share = max(share, _USUAL_SHARE_AMONG_MANY)
    [(value, number)] = counts.most_common(1)
    if number > share * total + 1e-9:  # Exactly two thirds must not pass by a rounding error.
        return value
    return None


def comparable(field_type: FieldType) -> FieldType:
    """Return the type without what makes no difference between samples, such as Python ints among floats."""
    if field_type.kind in ("number", "numbers") and field_type.dtype in _PYTHON_NUMBERS:
        if field_type.kind == "numbers" and _is_as_short_as_a_record(field_type):
            return FieldType("sequence", field_type.shape)  # which is what it would be as a tuple
        return FieldType(field_type.kind, field_type.shape)
    if field_type.flipped:
        return field_type._replace(flipped=False)
    return field_type


def _is_as_short_as_a_record(field_type: FieldType) -> bool:
    return not field_type.shape or field_type.shape[0] in range(LONGEST_RECORD + 1)  # The size may be `ANY`.


def expected(got: FieldType, usual: FieldType, any_shape: bool = False) -> FieldType:
    """Return what `got` would be if it were not odd. It keeps the parts that have no usual value."""
    is_an_empty_list = got.kind == "sequence" and got.shape == (0,)
    if is_an_empty_list and usual.kind == "numbers":
        usual = FieldType("sequence", usual.shape)
    if got.kind != usual.kind:
        return usual
    shape, dtype, keys = got.shape, got.dtype, got.keys
    if not any_shape and not _fits(shape, usual.shape):
        shape = usual.shape
    if usual.dtype:
        dtype = usual.dtype
    if usual.keys is not None:
        keys = usual.keys
    return FieldType(got.kind, shape, dtype, keys, got.flipped)


def _fits(shape: tuple[int, ...] | None, usual: tuple[int, ...] | None) -> bool:
    if shape is None or usual is None:
        return True
    if len(shape) != len(usual):
        return False
    return all(usual_size in (ANY, size) for size, usual_size in zip(shape, usual))


@dataclasses.dataclass
class FieldCensus:
    """How one field varies. Axes are counted one by one, so its size does not grow with their combinations."""

    kinds: Counter[str] = dataclasses.field(default_factory=Counter)
    dtypes: Counter[str] = dataclasses.field(default_factory=Counter)
    keys: Counter[frozenset[Any]] = dataclasses.field(default_factory=Counter)
    ranks: Counter[int] = dataclasses.field(default_factory=Counter)
    sizes: dict[tuple[int, int], Counter[int]] = dataclasses.field(default_factory=dict)  # by rank and axis

    @classmethod
    def of(cls, field_types: Iterable[FieldType]) -> FieldCensus:
        census = cls()
        for field_type, number in Counter(field_types).items():
            census.add(field_type, number)
        return census

    def add(self, field_type: FieldType, number: int) -> None:
        """Count `number` samples in which the field has this type."""
        self.kinds[field_type.kind] += number
        if field_type.dtype is not None:
            self.dtypes[field_type.dtype] += number
        if field_type.keys is not None:
            if field_type.keys in self.keys or len(self.keys) < MOST_FIELDS:
                self.keys[field_type.keys] += number
        if field_type.shape is not None:
            rank = len(field_type.shape)
            self.ranks[rank] += number
            for axis, size in enumerate(field_type.shape):
                self.axis(rank, axis)[size] += number

    def axis(self, rank: int, axis: int) -> Counter[int]:
        """Return the count of each size of one axis, among the samples in which the field has `rank` axes."""
        if (rank, axis) not in self.sizes:
            self.sizes[rank, axis] = Counter()
        return self.sizes[rank, axis]

    def merge(self, other: FieldCensus) -> None:
        self.kinds.update(other.kinds)
        self.dtypes.update(other.dtypes)
        self.keys.update(other.keys)
        self.ranks.update(other.ranks)
        for (rank, axis), sizes in other.sizes.items():
            self.axis(rank, axis).update(sizes)

    @property
    def count(self) -> int:
        """The number of samples that have this field."""
        return self.kinds.total()

    def usual(self, share: float = USUAL_SHARE) -> FieldType | None:
        """Return what the samples agree on, with None or `ANY` for each part on which they do not."""
        kind = _usual_value(self.kinds, self.count, share)
        if kind is None:
            return None
        dtype = _usual_value(self.dtypes, self.count, share)
        keys = _usual_value(self.keys, self.count, share)
        return FieldType(kind, self._usual_shape(share), dtype, keys)

    def _usual_shape(self, share: float) -> tuple[int, ...] | None:
        rank = _usual_value(self.ranks, self.count, share)
        if rank is None:
            return None
        sizes = [_usual_value(self.axis(rank, axis), self.ranks[rank], share) for axis in range(rank)]
        return tuple(ANY if size is None else size for size in sizes)

    def settle(self, rivals: Iterable[FieldType], share: float = USUAL_SHARE) -> FieldType | None:
        """Return the one type that all of `rivals` should have, or None if they differ where nothing is usual."""
        usual = self.usual(share)
        if usual is None:
            return None
        corrected = [expected(rival, usual) for rival in set(rivals)]
        if len(set(map(comparable, corrected))) != 1:
            return None
        agreed = corrected[-1]
        if agreed.shape is not None and ANY in agreed.shape:
            return None
        return agreed


class Census:
    """The layouts of many samples. Adding one that has been seen before is a single lookup."""

    def __init__(self) -> None:
        self._fields: dict[FieldPath, FieldCensus] = {}
        self._pending: dict[_LayoutItems, int] = {}  # whole layouts, which have yet to be counted field by field

    @classmethod
    def of(cls, layouts: Iterable[Layout]) -> Census:
        census = cls()
        for layout in layouts:
            census.add(tuple(layout.items()))
        return census

    def add(self, layout: _LayoutItems, number: int = 1) -> None:
        """Count `number` samples with one layout. It is given as the items of a `Layout`, which can be hashed."""
        self._pending[layout] = self._pending.get(layout, 0) + number
        if len(self._pending) > _MOST_PENDING:
            self._count_pending()

    @property
    def fields(self) -> dict[FieldPath, FieldCensus]:
        """The census of each of the first `MOST_FIELDS` fields."""
        self._count_pending()
        return self._fields

    def merge(self, other: Census) -> None:
        for path, theirs in other.fields.items():
            field = self._field(path)
            if field is not None:
                field.merge(theirs)

    def _count_pending(self) -> None:
        pending = self._pending
        self._pending = {}
        for layout, number in pending.items():
            for path, field_type in layout:
                field = self._field(path)
                if field is not None:
                    field.add(field_type, number)

    def _field(self, path: FieldPath) -> FieldCensus | None:
        """Return the census of one field, or None for a new one when there is no room for more."""
        if path not in self._fields and len(self._fields) < MOST_FIELDS:
            self._fields[path] = FieldCensus()
        return self._fields.get(path)
