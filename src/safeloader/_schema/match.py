"""Matching one sample against a spec."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._fields import ARRAY_KINDS, MAX_DEPTH, NUMBERS, Path, TooDeep, Trait, family, field_name, named_fields, trait_of
from .._findings import Aspect, Fault, Finding
from .._messages import brief, count, shape_text
from .specs import REST, Array, Dimension, Instance, Keyed, Positional, Spec, family_of
from .values import describe, offenders


def array_trait(value: Any, depth: int = 0) -> Trait | None:
    """The trait of anything that counts as an array, regular nested lists of numbers included."""
    if depth > MAX_DEPTH:
        raise TooDeep
    if not isinstance(value, (list, tuple)):
        return trait_of(value) if family(value) in ARRAY_KINDS else None
    if not value:
        return Trait("numbers", (0,))
    if isinstance(value[0], NUMBERS):
        flat = trait_of(list(value))
        return flat if flat.kind == "numbers" else None
    rows = {array_trait(row, depth + 1) if isinstance(row, (list, tuple)) else None for row in value}
    shapes, dtypes = {row and row.shape for row in rows}, {row and row.dtype for row in rows}
    shape = shapes.pop()
    if shapes or shape is None:
        return None
    return Trait("numbers", (len(value), *shape), dtypes.pop() if len(dtypes) == 1 else "float64")


def _is_sequence(value: Any) -> bool:
    return family(value) in ("sequence", "namedtuple") or (family(value) == "lazy" and isinstance(value, Sequence))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a lazy mapping, only the fields that the schema describes are read."""
    return value if family(value) == "lazy" and isinstance(value, Mapping) else named_fields(value)


def limits_on(path: Path, declared: dict[Path, Array]) -> Array | None:
    """The spec that limits a field's values. That of a nested list is declared for the whole of it."""
    above = (declared[path[:depth]] for depth in range(len(path) + 1) if path[:depth] in declared)
    return next((spec for spec in above if spec.limits_values), None)


class Match:
    """The faults of one sample, and the array spec that applies to each of its fields."""

    def __init__(self, spec: Spec, sample: Any, *, values: bool = True) -> None:
        self.faults: list[Fault] = []
        self.arrays: dict[Path, Array] = {}
        self._sizes: dict[str, tuple[int, Path]] = {}
        self._values = values
        try:
            if isinstance(spec, Array):
                self._one_shape(spec, sample, ())
            else:
                self._field(spec, sample, ())
        except TooDeep as error:
            self.faults.append(Fault(Finding("schema", str(error))))

    def _fail(self, path: Path, aspect: Aspect, verb: str, got: str, expected: str, trait: Trait) -> Fault:
        problem = f"{verb} {got}, expected {expected}"
        finding = Finding("schema", problem, field=field_name(path), expected=expected, got=got)
        self.faults.append(Fault(finding, aspect, path, trait))
        return self.faults[-1]

    def _wrong_type(self, path: Path, value: Any, expected: str) -> Fault:
        trait = trait_of(value)
        return self._fail(path, "type", "holds" if path else "is", trait.with_type, expected, trait)

    def _one_shape(self, spec: Array, value: Any, path: Path) -> None:
        if len(path) > MAX_DEPTH:
            raise TooDeep
        if isinstance(value, (tuple, list)) and value:
            whole = isinstance(value, list) or (isinstance(value[0], NUMBERS) and bool(spec.dimensions))
            if not (whole and array_trait(value)):
                return self._one_shape(spec, value[0], (*path, 0))
        elif (fields := _fields_of(value)) is not None:
            keys = [key for key, field in fields.items() if (trait := array_trait(field)) and trait.shape]
            if len(keys) == 1:
                return self._array(spec, fields[keys[0]], (*path, keys[0]))
            example = f"schema={{{brief(next(iter(keys or fields), 'key'))}: {str(spec)!r}}}"
            fault = self._wrong_type(path, value, f"one array; which key does {str(spec)!r} describe?")
            return fault.advise(f"name the key, as in {example}")
        return self._array(spec, value, path)

    def _field(self, spec: Spec, value: Any, path: Path) -> None:
        if isinstance(spec, Array):
            self._array(spec, value, path)
        elif isinstance(spec, Instance):
            if not isinstance(value, spec.cls):
                self._wrong_type(path, value, f"an instance of {spec.cls.__name__}")
        elif isinstance(spec, Positional):
            if not _is_sequence(value) or len(value) != len(spec.fields):
                self._wrong_type(path, value, f"a sequence of {count(len(spec.fields), 'field')}")
                return
            for place, (key, field) in enumerate(zip(named_fields(value) or range(len(value)), spec.fields)):
                if field is not None:
                    self._field(field, value[place], (*path, key))
        elif isinstance(spec, Keyed):
            self._keyed(spec, value, path)

    def _keyed(self, spec: Keyed, value: Any, path: Path) -> None:
        fields = _fields_of(value)
        if fields is None:
            self._wrong_type(path, value, f"a mapping with keys {brief([key for key, _ in spec.fields])}")
            return
        spelled = {key: key for key in fields}
        for key, field in spec.fields:
            if key in spelled:
                if field is not None:
                    self._field(field, fields[key], (*path, spelled[key]))
            else:
                fault = self._fail(
                    path, "type", "has", f"keys {brief(list(fields))}", f"key {brief(key)}", trait_of(value)
                )
                fault.amend(field=field_name((*path, key)))

    def _array(self, spec: Array, value: Any, path: Path) -> None:
        trait = array_trait(value)
        if trait is None or trait.shape is None:
            self._wrong_type(path, value, str(spec)).wanted_shape = spec.shape
            return
        self.arrays[path] = spec
        if (why := self._misfit(spec.dimensions, trait.shape, path)) is not None:
            expected = shape_text([str(dimension) for dimension in spec.dimensions])
            fault = self._fail(path, "shape", "has shape", shape_text(trait.shape), expected, trait)
            fault.wanted_shape = spec.shape
            fault.amend(problem=fault.finding.problem + why)
        elif spec.dtype and trait.dtype and spec.dtype not in (trait.dtype, family_of(trait.dtype)):
            self._fail(path, "dtype", "has dtype", trait.dtype, spec.dtype, trait)
        elif spec.limits_values and trait.dtype and family_of(trait.dtype) is None:
            self._fail(path, "dtype", "has dtype", trait.dtype, "numbers", trait)
        elif spec.limits_values and self._values and (refused := offenders(value, spec)) is not None:
            expected = (
                ("finite " if spec.finite else "") + "values" + (f" in {spec.ranges_text}" if spec.ranges else "")
            )
            fault = self._fail(path, "values", "has", describe(refused), expected, trait)
            fault.violates = lambda array: offenders(array, spec) is not None

    def _misfit(self, dimensions: tuple[Dimension, ...], shape: tuple[int, ...], path: Path) -> str | None:
        """None if the shape fits; else what to add to the message."""
        if REST in dimensions:
            place, spare = dimensions.index(REST), len(shape) - len(dimensions) + 1
            if spare < 0:
                return ""
            dimensions = (*dimensions[:place], *[Dimension()] * spare, *dimensions[place + 1 :])
        if len(dimensions) != len(shape) or not all(d.lo <= size <= d.hi for d, size in zip(dimensions, shape)):
            return ""
        for dimension, size in zip(dimensions, shape):
            if dimension.name:
                first, where = self._sizes.setdefault(dimension.name, (size, path))
                if first != size:
                    return f" with {dimension.name}={first}" + (f" as in {field_name(where)}" if where != path else "")
        return None
