"""A parsed schema. These values know nothing of samples."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from .._core.text import shape_text

FAMILIES = ("float", "int", "bool", "complex")


def family_of(dtype: str) -> str | None:
    return next((family for family in FAMILIES if dtype.startswith((family, f"u{family}", f"b{family}"))), None)


def _span(lo: float, hi: float) -> str:
    if lo == hi:
        return str(lo)
    return f"{'' if lo == -math.inf and hi != math.inf else lo}..{'' if hi == math.inf else hi}"


@dataclasses.dataclass(frozen=True)
class Dimension:
    name: str | None = None
    lo: int = 0
    hi: float = math.inf

    def __str__(self) -> str:
        if (self.lo, self.hi) == (0, math.inf):
            return self.name or "_"
        return (f"{self.name}=" if self.name else "") + _span(self.lo, self.hi)


REST = Dimension("...")


@dataclasses.dataclass(frozen=True)
class Array:
    dimensions: tuple[Dimension, ...]
    dtype: str | None = None
    ranges: tuple[tuple[float, float], ...] = ()
    finite: bool = False

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(each.lo if each.lo == each.hi else str(each) for each in self.dimensions)

    def spelled_out(self, rank: int) -> tuple[Dimension, ...]:
        """Its dimensions, with `...` as the axes that an array of this rank has to spare."""
        if REST not in (own := self.dimensions):
            return own
        place = own.index(REST)
        return (*own[:place], *[Dimension()] * (rank - len(own) + 1), *own[place + 1 :])

    @property
    def limits_values(self) -> bool:
        return self.finite or bool(self.ranges)

    @property
    def ranges_text(self) -> str:
        return ", ".join(_span(*bounds) for bounds in self.ranges)

    def __str__(self) -> str:
        text = (self.dtype or "") + shape_text([str(each) for each in self.dimensions])
        return text + (f" in {self.ranges_text}" if self.ranges else "") + (" finite" if self.finite else "")


@dataclasses.dataclass(frozen=True)
class Instance:
    cls: type


@dataclasses.dataclass(frozen=True)
class Positional:
    fields: tuple[Spec, ...]


@dataclasses.dataclass(frozen=True)
class Keyed:
    fields: tuple[tuple[Any, Spec], ...]


Spec = Array | Instance | Positional | Keyed | None


def source_of(spec: Spec) -> str:
    """Python source that parses back to `spec`."""
    if isinstance(spec, Instance):
        if spec.cls in (str, bytes):
            return repr(spec.cls.__name__)
        return f"{spec.cls.__module__}.{spec.cls.__qualname__}".removeprefix("builtins.")
    if isinstance(spec, Positional):
        return f"({', '.join(map(source_of, spec.fields))}{',' if len(spec.fields) == 1 else ''})"
    if isinstance(spec, Keyed):
        return "{" + ", ".join(f"{key!r}: {source_of(field)}" for key, field in spec.fields) + "}"
    return repr(None if spec is None else str(spec))
