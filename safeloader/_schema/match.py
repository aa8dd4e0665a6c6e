"""Matching one sample against a spec."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._core.faults import Aspect, Fault
from .._core.fields import (
    ARRAY_KINDS,
    MAX_DEPTH,
    NUMBERS,
    FieldPath,
    FieldType,
    TooDeep,
    family,
    field_name,
    named_fields,
    type_of,
)
from .._core.findings import Finding
from .._core.text import brief, count, shape_text
from .specs import Array, Dimension, Instance, Keyed, Positional, Spec, family_of
from .values import describe, offenders


def array_type(value: Any, depth: int = 0) -> FieldType | None:
    """The type of anything that counts as an array, regular nested lists of numbers included."""
    if depth > MAX_DEPTH:
        raise TooDeep
    if not isinstance(value, (list, tuple)):
        return type_of(value) if family(value) in ARRAY_KINDS else None
    if not value:
        return FieldType("numbers", (0,))
    if isinstance(value[0], NUMBERS):
        flat = type_of(list(value))
        return flat if flat.kind == "numbers" else None
    rows = {array_type(row, depth + 1) if isinstance(row, (list, tuple)) else None for row in value}
    shapes, dtypes = {row and row.shape for row in rows}, {row and row.dtype for row in rows}
    shape = shapes.pop()
    if shapes or shape is None:
        return None
    return FieldType("numbers", (len(value), *shape), dtypes.pop() if len(dtypes) == 1 else "float64")


def _is_sequence(value: Any) -> bool:
    return family(value) in ("sequence", "namedtuple") or (family(value) == "lazy" and isinstance(value, Sequence))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a lazy mapping, only the fields that the schema describes are read."""
    return value if family(value) == "lazy" and isinstance(value, Mapping) else named_fields(value)


def limits_on(path: FieldPath, declared: dict[FieldPath, Array]) -> Array | None:
    """The spec that limits a field's values. That of a nested list is declared for the whole of it."""
    above = (declared[path[:depth]] for depth in range(len(path) + 1) if path[:depth] in declared)
    return next((spec for spec in above if spec.limits_values), None)


class Match:
    """The faults of one sample, and the array spec that applies to each of its fields."""

    def __init__(self, spec: Spec, sample: Any, *, values: bool = True) -> None:
        self.faults: list[Fault] = []
        self.arrays: dict[FieldPath, Array] = {}
        self.described: dict[FieldPath, Spec] = {}  # containers too, unless the spec is a lone shape
        self._sizes: dict[str, tuple[int, FieldPath]] = {}
        self._values = values
        try:
            if isinstance(spec, Array):
                self._one_shape(spec, sample, ())
            else:
                self._field(spec, sample, ())
        except TooDeep as error:
            self.faults.append(Fault(Finding("schema", str(error))))

    def _fail(self, path: FieldPath, aspect: Aspect, verb: str, got: str, expected: str, found: FieldType) -> Fault:
        problem = f"{verb} {got}, expected {expected}"
        finding = Finding("schema", problem, field=field_name(path), expected=expected, got=got)
        self.faults.append(Fault(finding, aspect, path, found))
        return self.faults[-1]

    def _wrong_type(self, path: FieldPath, value: Any, expected: str) -> Fault:
        field_type = type_of(value)
        return self._fail(path, "type", "holds" if path else "is", field_type.with_type, expected, field_type)

    def _one_shape(self, spec: Array, value: Any, path: FieldPath) -> None:
        if len(path) > MAX_DEPTH:
            raise TooDeep
        if isinstance(value, (tuple, list)) and value:
            whole = isinstance(value, list) or (isinstance(value[0], NUMBERS) and bool(spec.dimensions))
            if not (whole and array_type(value)):
                return self._one_shape(spec, value[0], (*path, next(iter(named_fields(value) or [0]))))
        elif (fields := _fields_of(value)) is not None:
            keys = [key for key, field in fields.items() if (field_type := array_type(field)) and field_type.shape]
            if len(keys) == 1:
                return self._array(spec, fields[keys[0]], (*path, keys[0]))
            example = f"schema={{{brief(next(iter(keys or fields), 'key'))}: {str(spec)!r}}}"
            fault = self._wrong_type(path, value, f"one array; which key does {str(spec)!r} describe?")
            return fault.advise(f"name the key, as in {example}")
        return self._array(spec, value, path)

    def _field(self, spec: Spec, value: Any, path: FieldPath) -> None:
        self.described[path] = spec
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

    def _keyed(self, spec: Keyed, value: Any, path: FieldPath) -> None:
        fields = _fields_of(value)
        if fields is None:
            self._wrong_type(path, value, f"a mapping with keys {brief([key for key, _ in spec.fields])}")
            return
        spelled = {key: key for key in fields}
        for key, field in spec.fields:
            if key not in spelled:
                got = f"keys {brief(list(fields))}"
                fault = self._fail(path, "type", "has", got, f"key {brief(key)}", type_of(value))
                fault.amend(field=field_name((*path, key)))
            elif field is not None:
                self._field(field, fields[key], (*path, spelled[key]))

    def _array(self, spec: Array, value: Any, path: FieldPath) -> None:
        field_type = array_type(value)
        if field_type is None or field_type.shape is None:
            self._wrong_type(path, value, str(spec)).wanted_shape = spec.shape
            return
        self.arrays[path] = spec
        if (why := self._misfit(spec.spelled_out(len(field_type.shape)), field_type.shape, path)) is not None:
            expected = shape_text([str(dimension) for dimension in spec.dimensions])
            fault = self._fail(path, "shape", "has shape", shape_text(field_type.shape), expected, field_type)
            fault.wanted_shape = spec.shape
            fault.amend(problem=fault.finding.problem + why)
        elif spec.dtype and field_type.dtype and spec.dtype not in (field_type.dtype, family_of(field_type.dtype)):
            self._fail(path, "dtype", "has dtype", field_type.dtype, spec.dtype, field_type).wanted_dtype = spec.dtype
        elif spec.limits_values and field_type.dtype and family_of(field_type.dtype) is None:
            self._fail(path, "dtype", "has dtype", field_type.dtype, "numbers", field_type)
        elif spec.limits_values and self._values and (refused := offenders(value, spec)) is not None:
            expected = "finite values" if spec.finite else "values"
            expected += f" in {spec.ranges_text}" if spec.ranges else ""
            fault = self._fail(path, "values", "has", describe(refused), expected, field_type)
            fault.wanted_ranges = spec.ranges
            fault.violates = lambda array: offenders(array, spec) is not None

    def _misfit(self, dimensions: tuple[Dimension, ...], shape: tuple[int, ...], path: FieldPath) -> str | None:
        """None if the shape fits; else what to add to the message."""
        if len(dimensions) != len(shape) or not all(d.lo <= size <= d.hi for d, size in zip(dimensions, shape)):
            return ""
        for dimension, size in zip(dimensions, shape):
            if dimension.name:
                first, where = self._sizes.setdefault(dimension.name, (size, path))
                if first != size:
                    return f" with {dimension.name}={first}" + (f" as in {field_name(where)}" if where != path else "")
        return None
