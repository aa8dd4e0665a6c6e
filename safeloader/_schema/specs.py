"""A parsed schema. These values know nothing of samples. A pickled `Schema` holds them, by these names."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from .._core.text import shape_text

FAMILIES = ("float", "int", "bool", "complex")


def family_of(dtype: str) -> str | None:
    """Return the family of a dtype, such as "int" for "uint8", or None for one that holds no numbers."""
    for family in FAMILIES:
        if dtype.startswith((family, f"u{family}", f"b{family}")):
            return family
    return None


def _range_text(lo: float, hi: float) -> str:
    if lo == hi:
        return str(lo)
    if hi == math.inf:
        return f"{lo}.."
    if lo == -math.inf:
        return f"..{hi}"
    return f"{lo}..{hi}"


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One axis, with its least and greatest size. In one sample, all axes of the same name have the same size."""

    name: str | None = None
    lo: int = 0
    hi: float = math.inf

    def __str__(self) -> str:
        if (self.lo, self.hi) == (0, math.inf):
            return self.name or "_"
        sizes = _range_text(self.lo, self.hi)
        if self.name:
            return f"{self.name}={sizes}"
        return sizes


REST = Dimension("...")  # It stands for any number of axes.


@dataclasses.dataclass(frozen=True)
class Array:
    """The spec of a tensor, a NumPy array, a number or a list of numbers."""

    dimensions: tuple[Dimension, ...]
    dtype: str | None = None  # an exact dtype, or one of `FAMILIES`
    ranges: tuple[tuple[float, float], ...] = ()  # Each value must lie in one of them, ends included.
    finite: bool = False
    kind: Any = dataclasses.field(default=None, hash=False)  # a `Kind`, which may be the user's and have no hash

    @property
    def shape(self) -> tuple[int | str, ...]:
        """The size of each axis where it is fixed, and else its text."""
        return tuple(each.lo if each.lo == each.hi else str(each) for each in self.dimensions)

    def spelled_out(self, rank: int) -> tuple[Dimension, ...]:
        """Return the dimensions, with `...` replaced by the axes that an array of this rank has to spare."""
        dimensions = self.dimensions
        if REST not in dimensions:
            return dimensions
        at = dimensions.index(REST)
        spare = (Dimension(),) * (rank - len(dimensions) + 1)
        return dimensions[:at] + spare + dimensions[at + 1 :]

    @property
    def limits_values(self) -> bool:
        """Whether the values must be read to know that an array fits."""
        return self.finite or bool(self.ranges)

    @functools.cached_property
    def widest_range(self) -> tuple[float, float]:
        """The range in which most values are likely to lie, which the quick tests try first."""
        return max(self.ranges, key=lambda ends: ends[1] - ends[0], default=(-math.inf, math.inf))

    @property
    def ranges_text(self) -> str:
        return ", ".join(_range_text(lo, hi) for lo, hi in self.ranges)

    def __str__(self) -> str:
        text = shape_text([str(each) for each in self.dimensions])
        if self.dtype:
            text = self.dtype + text
        if self.ranges:
            text += f" in {self.ranges_text}"
        if self.finite:
            text += " finite"
        return text


@dataclasses.dataclass(frozen=True)
class Instance:
    """The spec of a field that must only be of a class."""

    cls: type


@dataclasses.dataclass(frozen=True)
class Positional:
    """The spec of a sequence with exactly these fields."""

    fields: tuple[Spec, ...]


@dataclasses.dataclass(frozen=True)
class Keyed:
    """The spec of a mapping, named tuple or dataclass with at least these keys."""

    fields: tuple[tuple[Any, Spec], ...]
    optional: tuple[Any, ...] = ()  # the keys that a custom collate may add


@dataclasses.dataclass(frozen=True)
class Patches:
    """A whole schema under a collate that takes a list for several samples. No user writes one."""

    each: Spec


Spec = Array | Instance | Positional | Keyed | Patches | None  # None allows anything.


def has_kinds(spec: Spec) -> bool:
    """Return True if a kind is declared anywhere in `spec`."""
    if isinstance(spec, Patches):
        return has_kinds(spec.each)
    if isinstance(spec, Positional):
        return any(map(has_kinds, spec.fields))
    if isinstance(spec, Keyed):
        return any(has_kinds(field) for _, field in spec.fields)
    return isinstance(spec, Array) and spec.kind is not None


def source_of(spec: Spec) -> str:
    """Return Python source that parses back to `spec`."""
    if spec is None:
        return "None"
    if isinstance(spec, Patches):
        return source_of(spec.each)
    if isinstance(spec, Instance):
        if spec.cls in (str, bytes):
            return repr(spec.cls.__name__)
        return f"{spec.cls.__module__}.{spec.cls.__qualname__}".removeprefix("builtins.")
    if isinstance(spec, Positional):
        items = ", ".join(map(source_of, spec.fields))
        if len(spec.fields) == 1:
            return f"({items},)"
        return f"({items})"
    if isinstance(spec, Keyed):
        items = ", ".join(f"{key!r}: {source_of(field)}" for key, field in spec.fields)
        return "{" + items + "}"
    if spec.kind is not None:
        return repr(spec.kind)
    return repr(str(spec))
