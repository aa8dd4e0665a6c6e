"""Holding columns to the schema under a custom collate, whose samples may differ in shape and in much else.

Only the fields that the schema describes are read. Nothing is stacked, so values are read from the samples, before the
collate can change them.
"""

from __future__ import annotations

import collections
import marshal
import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch import aminmax, cat  # A name in the torch module is slow to look up.

from .._core.fields import ARRAYS, NUMBERS, Children, FieldPath, family, walk
from .._schema.kinds.running import ValueTest, may_find_errors
from .._schema.match import Match, declared_type
from .._schema.specs import Array, Dimension, Keyed, Patches, Positional, Spec
from .._schema.values import offenders
from .columns import Column, Splitter, Unlike, items_of
from .forms import signature

Sizes = Sequence[Sequence[int]]  # For each axis, its size in each sample.
Reader = Callable[[Column], Sizes]  # It raises `Unlike` if a rank, a dtype or a value may not fit.

_DEEPEST = 4
_MOST_FIELDS = 64  # In one container.
_MOST_ROWS = 1 << 14  # Of sizes that are remembered to fit.
_MOST_LAYOUTS = 2048
_LARGEST_JOINED = 16 * 1024  # Bytes in a sample's field. A larger one is read where it is.
_MARSHALLED = np.dtype([("code", "u1"), ("value", "<i4")])
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


class RaggedForm:
    """The classes, ranks and dtypes that one sample has in the fields that a schema describes. Sizes may vary.

    Making one raises `Unlike` if the sample fails the schema, or if those fields are too many or too deep.
    """

    def __init__(self, sample: Any, spec: Spec) -> None:
        self._spec = spec
        match = Match(spec, sample, values=False)
        if not match.fits:
            raise Unlike
        self._has_kind_errors = any(map(may_find_errors, match.arrays.values()))
        self._tests_by_layout: dict[Hashable, ValueTest] = {}  # The layouts whose shapes the kinds have passed.
        parts = _DescribedParts(spec, match)
        example = list(walk(sample, children_of=parts.children_of))
        self._splitter = Splitter(example, parts.is_described)
        values = {path: value for path, value, _ in example}
        fields = {}
        for leaf in self._splitter.leaves:
            leaf_spec = parts.spec_of(leaf.path, values[leaf.path])
            if leaf_spec is not None:
                fields[leaf.place] = _ArrayField(leaf_spec, values[leaf.path])
        if not match.arrays.keys() <= {leaf.path for leaf in self._splitter.leaves}:
            raise Unlike
        self._readers: list[tuple[int, Reader]] = []
        self._groups: list[tuple[list[int], set[tuple[int, ...]]]] = []  # Axes, and their sizes that have fitted.
        self._add_fields(fields)

    def columns_of(self, samples: list[Any]) -> list[Column]:
        """Return the samples' columns, or raise `Unlike` unless the samples surely fit the schema."""
        columns = self._splitter.split(samples)
        sizes: list[Sequence[int]] = []
        for place, read in self._readers:
            sizes += read(columns[place])
        for axes, fitting_rows in self._groups:
            rows = list(zip(*map(sizes.__getitem__, axes)))
            if not fitting_rows.issuperset(rows):
                self._match_new_rows(samples, rows, fitting_rows)
        if self._has_kind_errors:
            self._require_kinds_to_pass(samples)
        return columns

    def _require_kinds_to_pass(self, samples: list[Any]) -> None:
        """Ask the matcher about each new layout. A kind may compare its field with one that the schema leaves out."""
        if len(self._tests_by_layout) > _MOST_LAYOUTS:
            self._tests_by_layout.clear()
        for sample in samples:
            layout = signature(sample, whole=False)
            test = self._tests_by_layout.get(layout)
            if test is None:
                match = Match(self._spec, sample, values=False)
                if not match.fits:
                    raise Unlike
                test = self._tests_by_layout[layout] = ValueTest(match.kinds, sample)
            if test.is_needed and not test.passes_one(sample):
                raise Unlike

    def _match_new_rows(self, samples: list[Any], rows: list[Any], fitting_rows: set[tuple[int, ...]]) -> None:
        """Ask the matcher about one sample for each row of sizes that it has not seen."""
        if len(fitting_rows) > _MOST_ROWS:
            fitting_rows.clear()
        for sample, row in zip(samples, rows):
            if row not in fitting_rows and Match(self._spec, sample, values=False).faults:
                raise Unlike
            fitting_rows.add(row)

    def _add_fields(self, fields: dict[int, _ArrayField]) -> None:
        """Choose a reader for each field, and group the axes whose sizes the schema restricts.

        Each group is remembered on its own, so that two lengths that vary apart do not multiply the rows.
        """
        names = collections.Counter(axis.name for field in fields.values() for axis in field.dimensions)
        shared_names = {name for name, uses in names.items() if name is not None and uses > 1}
        dimensions: list[Dimension] = []  # For each axis that the readers return.
        for place, field in fields.items():
            is_restricted = any(_group_of(axis, 0, shared_names) is not None for axis in field.dimensions)
            if field.holds_ids and not is_restricted:
                self._readers.append((place, field.read_ids))
            elif field.cls is not int or field.spec.limits_values:
                self._readers.append((place, field.reader()))
                dimensions += field.dimensions
        groups = collections.defaultdict(list)
        for number, dimension in enumerate(dimensions):
            groups[_group_of(dimension, number, shared_names)].append(number)
        self._groups = [(axes, set()) for group, axes in groups.items() if group is not None]


def _group_of(dimension: Dimension, number: int, shared_names: set[str]) -> Hashable:
    """Return what the axis with this number has in common with those of its group. It is None if any size fits."""
    if dimension.name in shared_names:
        return dimension.name
    if dimension.lo == dimension.hi:
        return ()  # All the fixed axes together have just one row that fits.
    if dimension.lo > 0 or dimension.hi < math.inf:
        return number
    return None


class _DescribedParts:
    """Tells a walk over one sample which of its parts bear on the schema.

    A lone shape describes a tuple's first field, or a mapping's only array. So a mapping's other keys bear on it too.
    """

    def __init__(self, spec: Spec, match: Match) -> None:
        self._match = match
        if isinstance(spec, Patches):
            spec = spec.each
            if isinstance(spec, Array):
                raise Unlike
        self._is_lone_shape = isinstance(spec, Array)
        self._later_fields: set[FieldPath] = set()  # Of the tuples whose first field a lone shape describes.

    def is_described(self, path: FieldPath) -> bool:
        """Return True if the schema could refuse another class of value at this path."""
        if self._is_lone_shape:
            return path not in self._later_fields
        return self._match.described.get(path) is not None

    def children_of(self, path: FieldPath, value: Any) -> Children:
        """Return the fields of a container that the schema looks into, and None for anything else."""
        if not self._is_looked_into(path):
            return None
        if family(value) == "lazy":
            raise Unlike
        inside = items_of(value)
        if not inside:
            return inside
        if len(path) >= _DEEPEST or len(inside) > _MOST_FIELDS:
            raise Unlike
        holds_an_array = any(array_path[: len(path)] == path for array_path in self._match.arrays)
        if isinstance(value, tuple) and holds_an_array:
            self._later_fields.update((*path, key) for key in list(inside)[1:])
        return inside

    def spec_of(self, path: FieldPath, value: Any) -> Array | None:
        """Return the spec that a leaf must fit, if any."""
        if path in self._match.arrays:
            return self._match.arrays[path]
        has_no_axis = isinstance(value, ARRAYS) and not value.ndim
        if has_no_axis and self._is_lone_shape and self.is_described(path):
            return Array(())  # If it gained an axis, the lone shape might describe it.
        return None

    def _is_looked_into(self, path: FieldPath) -> bool:
        if self._is_lone_shape:
            return self.is_described(path) and path not in self._match.arrays
        return isinstance(self._match.described.get(path), (Keyed, Positional))


class _ArrayField:
    """A field that the schema describes as an array. Each `read_` method is a `Reader` for one class of value."""

    def __init__(self, spec: Array, example: Any) -> None:
        field_type = declared_type(example, spec)
        assert field_type is not None and field_type.shape is not None
        self.spec = spec
        self.cls = type(example)
        self.dimensions = spec.spelled_out(len(field_type.shape))
        self._dtype_name = field_type.dtype
        self._limits_values = spec.limits_values
        self._low, self._high = spec.widest_range
        self._is_dense = self.cls is np.ndarray or _is_a_dense_tensor(example)
        self._dtype = example.dtype if self._is_dense else None
        self.holds_ids = bool(spec.ranges) and _is_a_short_tensor_of_integers(example)
        self._holds_a_list_of_integers = _is_a_list_of_integers(example, self._dtype_name, spec)

    def reader(self) -> Reader:
        """Return the fastest reader for this field that also returns its sizes."""
        if self._is_dense:
            return self.read_arrays
        if self._holds_a_list_of_integers:
            return self.read_lists_of_integers
        if self.cls is int:
            return self.read_integers
        if issubclass(self.cls, NUMBERS):
            return self.read_numbers
        return self.read_one_by_one

    def read_ids(self, column: Any) -> Sizes:
        """Read tensors of token ids. Joining them proves that each has one axis, so their shapes are not read."""
        if countOf(map(_dtype, column), self._dtype) != len(column):
            raise Unlike
        joined = cat(column)
        if joined.ndim != 1:
            raise Unlike
        ends: Any = aminmax(joined)
        if not self._low <= ends[0].tolist() <= ends[1].tolist() <= self._high:
            self._require_fitting(joined)
        return ()

    def read_arrays(self, column: Column) -> Sizes:
        """Read tensors or NumPy arrays. Small ones are joined, so that their values take one call."""
        sizes = self._sizes_of(column)
        if countOf(map(_dtype, column), self._dtype) != len(column):
            raise Unlike
        if not self._limits_values:
            return sizes
        if column[0].nbytes > _LARGEST_JOINED:
            for array in column:
                self._require_fitting(array)
        else:
            self._require_fitting(_joined(column, sizes))
        return sizes

    def read_integers(self, column: Column) -> Sizes:
        if not self._low <= min(column) <= max(column) <= self._high:
            self._require_fitting(list(column))
        return ()

    def read_numbers(self, column: Column) -> Sizes:
        if self._limits_values:
            self._require_fitting(np.array(column))
        return ()

    def read_lists_of_integers(self, column: Any) -> Sizes:
        """Read all the lists in one pass in C.

        `marshal` writes a list's head, and an int of 32 bits, each as a code and 4 bytes. Anything else, even a bool,
        has another code or length.
        """
        lengths = list(map(len, column))
        total = sum(lengths)
        data = marshal.dumps(column, 2)
        if len(data) != _MARSHALLED.itemsize * (1 + len(lengths) + total):
            return self.read_one_by_one(column)
        if data[:: _MARSHALLED.itemsize].count(b"i") != total:
            return self.read_one_by_one(column)
        if self._limits_values and total:
            records = np.frombuffer(data, _MARSHALLED)
            values = records["value"][records["code"] == ord("i")]
            if not self._low <= values[values.argmin()] <= values[values.argmax()] <= self._high:
                self._require_fitting(values)
        return [lengths]

    def read_one_by_one(self, column: Column) -> Sizes:
        """Read values that have no faster reader, such as nested lists and subclasses of tensors."""
        field_types = [declared_type(value, self.spec) for value in column]
        for field_type in field_types:
            if field_type is None or field_type.shape is None or field_type.dtype not in (self._dtype_name, None):
                raise Unlike
        if self._limits_values:
            for value in column:
                self._require_fitting(value)
        return self._sizes_of(field_types)

    def _sizes_of(self, arrays: Column) -> Sizes:
        """Return the sizes of values that have a `.shape`, or raise `Unlike` if one has another rank."""
        try:
            sizes = list(zip(*map(_shape, arrays), strict=True))
        except ValueError as error:  # Their ranks differ.
            raise Unlike from error
        if len(sizes) != len(self.dimensions):
            raise Unlike
        return sizes

    def _require_fitting(self, values: Any) -> None:
        if offenders(values, self.spec) is not None:
            raise Unlike


def _is_a_dense_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _is_a_short_tensor_of_integers(value: Any) -> bool:
    if not _is_a_dense_tensor(value):
        return False
    return value.ndim == 1 and value.nbytes <= _LARGEST_JOINED and value.dtype in (torch.int64, torch.int32)


def _is_a_list_of_integers(value: Any, dtype_name: str | None, spec: Array) -> bool:
    if type(value) is not list:
        return False
    if not value:
        return spec.dtype in (None, "int", "int64")
    return type(value[0]) is int and dtype_name == "int64"


def _joined(arrays: Any, sizes: Sizes) -> Any:
    """Return one array with all the values of `arrays`, which are all tensors or all NumPy's."""
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays, axis=None)
    if not sizes:
        return torch.stack(arrays)
    if all(axis.count(axis[0]) == len(axis) for axis in sizes[1:]):
        return cat(arrays)
    return cat([tensor.reshape(-1) for tensor in arrays])
