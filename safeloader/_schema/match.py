"""Matching one sample against a spec."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.checksum import checksum
from .._core.faults import Aspect, Fault
from .._core.fields import (
    ARRAY_KINDS,
    MAX_DEPTH,
    NUMBERS,
    FieldPath,
    FieldType,
    TooDeep,
    dtype_name,
    family,
    field_name,
    named_fields,
    type_of,
    value_at,
)
from .._core.findings import Finding
from .._core.text import brief, clean, count, shape_text
from .._core.user_code import may_fail
from .kinds.base import Field, Problem
from .kinds.running import KindFailed, Kinds, column_names_of, fields_of, kinds_in, problems_of
from .specs import Array, Dimension, Instance, Keyed, Patches, Positional, Spec, family_of, has_kinds, source_of
from .values import describe, filled, fitting_places, offenders, with_place_of, with_place_of_nan


def array_type(value: Any, depth: int = 0) -> FieldType | None:
    """Return the type of anything that counts as an array, regular nested lists of numbers included, or else None."""
    if depth > MAX_DEPTH:
        raise TooDeep
    if not isinstance(value, (list, tuple)):
        if family(value) in ARRAY_KINDS:
            return type_of(value)
        return None
    if not value:
        return FieldType("numbers", (0,))
    if not isinstance(value[0], NUMBERS):
        return _type_of_nested_lists(value, depth)
    flat = type_of(list(value))
    if flat.kind == "numbers":
        return flat
    return None


def declared_type(value: Any, spec: Array) -> FieldType | None:
    """Return the `array_type` of a field that `spec` describes. For a kind, a PIL image is the array that it holds."""
    if spec.kind is None or family(value) != "image":
        return array_type(value)
    from PIL import ImageMode

    dtype = np.dtype(ImageMode.getmode(value.mode).typestr)
    return type_of(value)._replace(dtype=dtype_name(dtype.newbyteorder("=")))


def _type_of_nested_lists(rows: Sequence[Any], depth: int) -> FieldType | None:
    """Return the type of a list whose rows are lists of numbers, all of one shape. Mixed dtypes count as float64."""
    row_types = {array_type(row, depth + 1) if isinstance(row, (list, tuple)) else None for row in rows}
    shapes = set()
    dtypes = set()
    for row_type in row_types:
        if row_type is None or row_type.shape is None:
            return None
        shapes.add(row_type.shape)
        dtypes.add(row_type.dtype)
    if len(shapes) > 1:
        return None
    dtype = dtypes.pop() if len(dtypes) == 1 else "float64"
    return FieldType("numbers", (len(rows), *shapes.pop()), dtype)


def _has_axes(value: Any, spec: Array) -> bool:
    field_type = declared_type(value, spec)
    return field_type is not None and bool(field_type.shape)


def _is_sequence(value: Any) -> bool:
    kind = family(value)
    if kind == "lazy":
        return isinstance(value, Sequence)
    return kind in ("sequence", "namedtuple")


def _keys_of_sequence(value: Sequence[Any]) -> Iterable[Any]:
    """Return the key of each item in a field's path: its name in a named tuple, and else its index."""
    return named_fields(value) or range(len(value))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a value's named fields. A lazy mapping is not copied, so only what the schema describes is read."""
    if family(value) == "lazy" and isinstance(value, Mapping):
        return value
    return named_fields(value)


def _is_one_array(sequence: Sequence[Any], spec: Array) -> bool:
    """Return True if a lone shape describes this whole list or tuple, and not just its first field.

    A tuple is taken for a sample's fields, unless it holds numbers and the shape has axes.
    """
    if not isinstance(sequence, list):
        if not isinstance(sequence[0], NUMBERS) or not spec.dimensions:
            return False
    return array_type(sequence) is not None


def _fits_the_sizes(shape: tuple[int, ...], dimensions: tuple[Dimension, ...]) -> bool:
    if len(shape) != len(dimensions):
        return False
    for size, dimension in zip(shape, dimensions):
        if not dimension.lo <= size <= dimension.hi:
            return False
    return True


def _wanted_text(spec: Array) -> str:
    if spec.kind is None:
        return str(spec)
    return f"an array for {spec.kind!r}"


def limits_on(path: FieldPath, declared: dict[FieldPath, Array]) -> Array | None:
    """Return the spec that limits a field's values, if any. That of a nested list is declared for the whole of it."""
    for depth in range(len(path) + 1):
        spec = declared.get(path[:depth])
        if spec is not None and spec.limits_values:
            return spec
    return None


def column_names_at(spec: Spec, sample: Any, path: FieldPath) -> Sequence[str]:
    """Return the names that the schema has for the columns of a field, which may be one row of a nested list."""
    if not has_kinds(spec):
        return ()
    declared = Match(spec, sample, values=False).arrays
    for depth in range(len(path) + 1):
        if path[:depth] in declared:
            return column_names_of(declared[path[:depth]])
    return ()


def fault_of(check: str, problem: Problem, path: FieldPath) -> Fault:
    """Return the fault for what a kind has found in the field at `path`."""
    fault = Fault(Finding(check, clean(problem.text, 600), field=field_name(path)), path=path)
    if problem.help:
        fault.advise(problem.help)
    return fault


def _has_a_fault_at(spec: Spec, path: FieldPath, sample: Any) -> bool:
    return any(fault.path == path for fault in Match(spec, sample).faults)


class Match:
    """The result of holding one sample to a schema: its faults, and the spec that applies to each of its fields."""

    def __init__(self, spec: Spec, sample: Any, *, values: bool = True) -> None:
        """Without `values`, only the structure, the shapes and the dtypes are checked."""
        self.faults: list[Fault] = []
        self.arrays: dict[FieldPath, Array] = {}
        self.described: dict[FieldPath, Spec] = {}  # containers too, unless the spec is a lone shape
        self.roots: list[FieldPath] = []  # of the parts that are each checked as one sample
        self.kinds: dict[FieldPath, Kinds] = {}  # by root, if that part has any
        self.unchecked: list[Finding] = []  # one for each kind that has raised
        self._named_sizes: dict[str, tuple[int, FieldPath]] = {}  # each with the first field that had the name
        self._reads_values = values
        self._spec = spec
        try:
            if isinstance(spec, Patches):
                self._match_patches(spec.each, sample)
            else:
                self._match_part(spec, sample, ())
        except TooDeep as error:
            self.faults.append(Fault(Finding("schema", str(error))))

    @property
    def fits(self) -> bool:
        """Whether every check has run, and has found nothing."""
        return not self.faults and not self.unchecked

    def _match_patches(self, spec: Spec, sample: Any) -> None:
        """Match each item of a list of patches, and any other sample as a whole."""
        if not isinstance(sample, list) or not sample:
            self._match_part(spec, sample, ())
            return
        self.described[()] = Positional((spec,) * len(sample))
        for index in range(len(sample)):
            self._named_sizes.clear()
            self._match_part(spec, sample, (index,))

    def _match_part(self, spec: Spec, sample: Any, root: FieldPath) -> None:
        """Match the part of a sample that the schema describes, and then run the kinds of its fields."""
        self.roots.append(root)
        if isinstance(spec, Array):
            self._match_lone_shape(spec, value_at(sample, root), root)
        else:
            self._match(spec, value_at(sample, root), root)
        kinds = {path: kind for path, kind in kinds_in(self.arrays).items() if path[: len(root)] == root}
        if not kinds:
            return
        self.kinds[root] = kinds
        fields = fields_of(sample, kinds, root)
        faulty = {fault.path for fault in self.faults}
        for path in kinds:
            if path not in faulty:
                self._match_kind(Field(path, fields, kinds), sample)

    def _match_kind(self, field: Field, sample: Any) -> None:
        """Add the first error that a kind finds in its field."""
        try:
            problems = problems_of(field, "shape_errors")
            if not problems and self._reads_values:
                problems = problems_of(field, "errors")
        except KindFailed as failure:
            self.unchecked.append(failure.finding)
            return
        if not problems:
            return
        fault = fault_of("schema", problems[0], field.path)
        fault.got = type_of(field.value)
        if self._reads_values:  # Otherwise the fault is only counted.
            fault.amend(checksum=checksum(sample))
            fault.recurs = functools.partial(_has_a_fault_at, self._spec, field.path)
        self.faults.append(fault)

    def _match_lone_shape(self, spec: Array, value: Any, path: FieldPath) -> None:
        """Match a schema that is one shape. It describes the first field of a tuple, or the only array of a mapping."""
        if len(path) > MAX_DEPTH:
            raise TooDeep
        if isinstance(value, (tuple, list)) and value:
            if _is_one_array(value, spec):
                self._match_array(spec, value, path)
            else:
                first_key = next(iter(_keys_of_sequence(value)))
                self._match_lone_shape(spec, value[0], (*path, first_key))
            return

        fields = _fields_of(value)
        if fields is None:
            self._match_array(spec, value, path)
            return
        keys = [key for key, field in fields.items() if _has_axes(field, spec)]
        if len(keys) == 1:
            self._match_array(spec, fields[keys[0]], (*path, keys[0]))
            return

        example_key = next(iter(keys or fields), "key")
        fault = self._add_wrong_type(path, value, f"one array; which key does {source_of(spec)} describe?")
        fault.advise(f"name the key, as in schema={{{brief(example_key)}: {source_of(spec)}}}")

    def _match(self, spec: Spec, value: Any, path: FieldPath) -> None:
        self.described[path] = spec
        if isinstance(spec, Array):
            self._match_array(spec, value, path)
        elif isinstance(spec, Positional):
            self._match_positional(spec, value, path)
        elif isinstance(spec, Keyed):
            self._match_keyed(spec, value, path)
        elif isinstance(spec, Instance) and not isinstance(value, spec.cls):
            self._add_wrong_type(path, value, f"an instance of {spec.cls.__name__}")

    def _match_positional(self, spec: Positional, value: Any, path: FieldPath) -> None:
        if not _is_sequence(value) or len(value) != len(spec.fields):
            fault = self._add_wrong_type(path, value, f"a sequence of {count(len(spec.fields), 'field')}")
            if isinstance(value, Mapping):
                fault.advise("if a mapping is meant, describe it in the schema with a dict of the same keys")
            return
        for index, key in enumerate(_keys_of_sequence(value)):
            field_spec = spec.fields[index]
            if field_spec is not None:
                self._match(field_spec, value[index], (*path, key))

    def _match_keyed(self, spec: Keyed, value: Any, path: FieldPath) -> None:
        fields = _fields_of(value)
        if fields is None and len(spec.optional) == len(spec.fields) > 0:
            self.described[path] = Instance(type(value))  # The collate makes every field, as from a text.
            return
        if fields is None:
            self._add_wrong_type(path, value, f"a mapping with keys {brief([key for key, _ in spec.fields])}")
            return
        # The sample's own key may be an `Attribute`, which equals the schema's string but prints with a dot.
        own_keys = {key: key for key in fields}
        for key, field_spec in spec.fields:
            if key not in own_keys and key in spec.optional:
                continue
            if key not in own_keys:
                got = f"keys {brief(list(fields))}"
                fault = self._add_fault(path, "type", "has", got, f"key {brief(key)}", type_of(value))
                fault.amend(field=field_name((*path, key)))
            elif field_spec is not None:
                self._match(field_spec, fields[key], (*path, own_keys[key]))

    def _match_array(self, spec: Array, value: Any, path: FieldPath) -> None:
        """Match an array's shape, then its dtype, then its values. Only the first that is wrong is a fault."""
        found = declared_type(value, spec)
        if found is None or found.shape is None:
            fault = self._add_wrong_type(path, value, _wanted_text(spec))
            fault.wanted_shape = spec.shape
            return
        self.arrays[path] = spec

        dimensions = spec.spelled_out(len(found.shape))
        if not _fits_the_sizes(found.shape, dimensions):
            self._add_wrong_shape(path, found, spec)
            return
        conflict = self._bind_named_sizes(dimensions, found.shape, path)
        if conflict is not None:
            self._add_wrong_shape(path, found, spec, conflict)
            return

        dtype = found.dtype  # An empty list has none.
        if dtype and spec.dtype and spec.dtype not in (dtype, family_of(dtype)):
            fault = self._add_fault(path, "dtype", "has dtype", dtype, spec.dtype, found)
            fault.wanted_dtype = spec.dtype
            return

        if not spec.limits_values:
            return
        if dtype and family_of(dtype) is None:
            self._add_fault(path, "dtype", "has dtype", dtype, "numbers", found)
        elif self._reads_values:
            self._match_values(spec, value, path, found)

    def _bind_named_sizes(
        self, dimensions: tuple[Dimension, ...], shape: tuple[int, ...], path: FieldPath
    ) -> str | None:
        """Note the size of each named axis. If one differs from its earlier size, return the words that say so."""
        for dimension, size in zip(dimensions, shape):
            if not dimension.name:
                continue
            first_size, first_path = self._named_sizes.setdefault(dimension.name, (size, path))
            if first_size == size:
                continue
            if first_path == path:
                return f" with {dimension.name}={first_size}"
            return f" with {dimension.name}={first_size} as in {field_name(first_path)}"
        return None

    def _match_values(self, spec: Array, value: Any, path: FieldPath, found: FieldType) -> None:
        refused = offenders(value, spec)
        if refused is None:
            return
        expected = "finite values" if spec.finite else "values"
        if spec.ranges:
            expected += f" in {spec.ranges_text}"
        fault = self._add_fault(path, "values", "has", describe(refused), expected, found)
        names = column_names_of(spec)
        if names:
            place = with_place_of(describe(refused), ~fitting_places(value, filled(value), spec), names)
            fault.amend(problem=f"has {place}, expected {expected}")
        elif not np.isfinite(refused).any():
            fault.amend(problem=f"has {with_place_of_nan(describe(refused), value)}, expected {expected}")
        if spec.kind is not None:
            with may_fail():  # The kind may be the user's.
                advice = spec.kind.help_with_range(refused)
                if advice:
                    fault.advise(advice)
        fault.wanted_ranges = spec.ranges
        fault.violates = lambda array: offenders(array, spec) is not None

    def _add_wrong_shape(self, path: FieldPath, found: FieldType, spec: Array, conflict: str = "") -> None:
        expected = shape_text([str(dimension) for dimension in spec.dimensions])
        fault = self._add_fault(path, "shape", "has shape", shape_text(found.shape or ()), expected, found)
        fault.wanted_shape = spec.shape
        fault.amend(problem=fault.finding.problem + conflict)

    def _add_wrong_type(self, path: FieldPath, value: Any, expected: str) -> Fault:
        found = type_of(value)
        verb = "holds" if path else "is"
        return self._add_fault(path, "type", verb, found.with_type, expected, found)

    def _add_fault(
        self, path: FieldPath, aspect: Aspect, verb: str, got: str, expected: str, found: FieldType
    ) -> Fault:
        problem = f"{verb} {got}, expected {expected}"
        finding = Finding("schema", problem, field=field_name(path), expected=expected, got=got)
        fault = Fault(finding, aspect, path, found)
        self.faults.append(fault)
        return fault
