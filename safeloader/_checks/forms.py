"""Samples with one layout share a form, so that the schema's matcher is asked about each layout only once.

Under the default collate all the samples of a good batch have one form, which is a `StackedForm`. A scan looks up the
form of each sample.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, MutableMapping
from operator import attrgetter, countOf
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from .._core.fields import (
    LONGEST_RECORD,
    WIDEST,
    Children,
    FieldPath,
    is_numbers,
    is_referred_to,
    layout_of,
    number_dtype,
    walk,
)
from .._schema.kinds.running import ValueTest
from .._schema.match import Match, limits_on
from .._schema.specs import Array, Positional, Spec
from .._schema.values import FINITE, offenders, surely_fits
from .columns import CollateRun, Column, Field, Splitter, Unlike, items_of
from .nan_history import FieldKey, field_key

_SCALARS = frozenset({int, float, str, bool, bytes, type(None), np.int64, np.int32, np.float32, np.float64})
_MOST_FIELDS = 8192
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


def signature(value: Any, whole: bool) -> Any:
    """Return a key that is equal only for values with the same layout.

    A wide container, such as a vocabulary, is looked into only if the collate reads the `whole` sample. A value that
    contains itself raises `RecursionError` or `TooDeep`.
    """
    # A scan calls this for every sample. The plain classes are written out, which is 3.5 times as fast as `layout_of`.
    cls = type(value)
    if cls is torch.Tensor and not value.is_nested:
        return value.shape, value.dtype
    if cls in _SCALARS:
        return cls
    if cls is np.ndarray:
        return value.shape, value.dtype.str, value.strides
    if cls not in (dict, tuple, list):
        return tuple(layout_of(value, bounded=not whole).items())
    if not whole and len(value) > WIDEST and is_referred_to(value):
        return cls
    if cls is dict:
        return tuple(value), *[signature(item, whole) for item in value.values()]
    if len(value) > LONGEST_RECORD and is_numbers(value):
        return cls, len(value), frozenset(map(type, value))
    return cls, *[signature(item, whole) for item in value]


class SampleForm:
    """A layout, and what the schema says of it. It holds none of the values of the sample that it is made from."""

    def __init__(self, sample: Any, spec: Spec, whole: bool) -> None:
        match = Match(spec, sample, values=False)
        self.layout = layout_of(sample, bounded=not whole)
        self.census_key = tuple(self.layout.items())
        self.fits = match.fits  # Its shapes and types do. Its values are yet to be read.
        self.declared: dict[FieldPath, Array] = match.arrays
        self.described: dict[FieldPath, Spec] = match.described
        self.kinds_test = ValueTest(match.kinds, sample)


_Form = TypeVar("_Form", bound=SampleForm)


class Forms(Generic[_Form]):
    """The forms that have been met so far: up to `most` of them, or more while they have few fields in all."""

    def __init__(self, make: Callable[[Any], _Form], whole: bool, most: int) -> None:
        self._make = make
        self._whole = whole
        self._most = most
        self._forms: dict[Hashable, _Form] = {}
        self._fields = 0

    def of(self, sample: Any) -> _Form:
        """Return the form of a sample, which is made if its layout is new."""
        key = signature(sample, self._whole)
        form = self._forms.get(key)
        if form is None:
            if len(self._forms) >= self._most and self._fields > _MOST_FIELDS:
                self._forms.clear()
                self._fields = 0
            form = self._forms[key] = self._make(sample)
            self._fields += len(form.layout)
        return form


@dataclasses.dataclass(slots=True)
class AlikeColumns:
    """The columns of samples that have one form, ready to be stacked."""

    form: StackedForm
    columns: list[Column]


class StackedForm(SampleForm):
    """The form that all the samples of a batch must have under the default collate, with the tests of its columns.

    Making one raises `Unlike` if the sample fails the schema, or holds something that only torch knows how to collate.
    """

    def __init__(self, sample: Any, spec: Spec, searches_for_nan: bool) -> None:
        super().__init__(sample, spec, whole=True)
        if not self.fits:
            raise Unlike
        example = list(walk(sample, children_of=self._children_of))
        self.splitter = Splitter(example, has_fixed_class=lambda path: True)
        self._alike_tests: list[tuple[int, Callable[[Column], bool]]] = []
        self._list_dtypes: list[tuple[int, list[Any]]] = []
        self._limits: list[tuple[Field, Array, FieldKey | None]] = []  # The key is for a mere search for NaN.
        values = {path: value for path, value, _ in example}
        for field in self.splitter.containers:
            self._add_container(field)
        for field in self.splitter.leaves:
            self._add_leaf(field, values[field.path])
            self._add_limits(field, searches_for_nan)

    def columns_of(self, samples: list[Any]) -> AlikeColumns:
        """Return the samples' columns, or raise `Unlike` if a sample has another form."""
        columns = self.splitter.split(samples)
        for place, is_alike in self._alike_tests:
            if not is_alike(columns[place]):
                raise Unlike
        return AlikeColumns(self, columns)

    def values_fit(self, columns: list[Column], run: CollateRun, meant: Collection[FieldKey]) -> bool:
        """Return True if the stacked values fit the schema, and hold no NaN but in the fields where that is `meant`."""
        for place, dtypes in self._list_dtypes:
            if list(map(_dtype, run.stacked[place])) != dtypes:
                return False
        for field, spec, nan_key in self._limits:
            if meant and nan_key in meant:
                continue
            if spec.ranges:
                # Python goes over a whole batch of labels in less time than one call into torch takes.
                if field.cls is int and _is_in_the_widest_range(columns[field.place], spec):
                    continue
            elif field.place in run.float_views:
                # The batch is in this core's cache, and torch would wake other cores to sum it.
                view = run.float_views[field.place]
                if math.isfinite(np.vdot(view, view)):
                    continue
            if not _stacked_values_fit(run.stacked[field.place], spec):
                return False
        if not self.kinds_test.is_needed:
            return True
        if columns:
            return self.kinds_test.passes(columns[0])
        return self.kinds_test.passes(zip(*run.batch))  # The rows of a `TensorDataset` have never been samples.

    def _children_of(self, path: FieldPath, value: Any) -> Children:
        """Return a container's fields. A list of numbers is one leaf, unless the schema describes each number."""
        if is_numbers(value) and not isinstance(self.described.get(path), Positional):
            return None
        return items_of(value)

    def _add_container(self, field: Field) -> None:
        """Add a container's test, or raise `Unlike` for a kind that is not stacked by columns."""
        if issubclass(field.cls, MutableMapping):
            keys = field.keys
            # The first sample gives the batch the order of its keys.
            self._alike_tests.append((field.place, lambda column: list(column[0]) == keys))
        elif field.cls not in (tuple, list) and field.kind != "namedtuple":
            raise Unlike

    def _add_leaf(self, field: Field, value: Any) -> None:
        """Add a leaf's test, or raise `Unlike` for a kind that is not stacked by columns. A number needs no test."""
        if field.kind == "tensor":
            self._alike_tests.append((field.place, _test_of_tensors(value.shape, value.dtype)))
        elif field.kind == "ndarray":
            self._alike_tests.append((field.place, _test_of_arrays(value.shape, value.dtype)))
        elif field.kind == "sequence":
            self._add_list_of_numbers(field, value)
        elif field.kind != "number" and field.cls not in (str, bytes):
            raise Unlike

    def _add_list_of_numbers(self, field: Field, numbers: list[Any]) -> None:
        """Each position becomes a tensor of its own, whose dtype shows whether all the lists have one type there."""
        names = list(map(number_dtype, numbers))
        self._list_dtypes.append((field.place, [getattr(torch, name, None) for name in names]))
        # A schema gives a list one dtype. One number of each list is enough to rule out that it has a narrower one.
        telling_position = None
        if field.path in self.declared:
            list_dtype = self.layout[field.path].dtype
            if list_dtype in names:
                telling_position = names.index(list_dtype)
        self._alike_tests.append((field.place, _test_of_lists(list(map(type, numbers)), telling_position)))

    def _add_limits(self, field: Field, searches_for_nan: bool) -> None:
        """Note what a leaf's stacked values must fit: the schema's limits, and being finite."""
        spec = limits_on(field.path, self.declared)
        if spec is not None:
            self._limits.append((field, spec, None))
            if _rules_out_nan(spec):
                return
        if searches_for_nan and self._may_hold_floats(field.path):
            self._limits.append((field, FINITE, field_key("sample", field.path)))

    def _may_hold_floats(self, path: FieldPath) -> bool:
        if path not in self.layout:  # It is one number of a list.
            return True
        dtype = self.layout[path].dtype
        return dtype is not None and dtype.startswith(("float", "bfloat", "complex"))


def _test_of_tensors(shape: torch.Size, dtype: torch.dtype) -> Callable[[Column], bool]:
    def are_alike(column: Column) -> bool:
        # A tensor's shape is slow to read, and `torch.stack` compares the other shapes before it allocates.
        return column[0].shape == shape and countOf(map(_dtype, column), dtype) == len(column)

    return are_alike


def _test_of_arrays(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[Column], bool]:
    def are_alike(column: Column) -> bool:
        return countOf(map(_shape, column), shape) == countOf(map(_dtype, column), dtype) == len(column)

    return are_alike


def _test_of_lists(classes: list[type], telling_position: int | None) -> Callable[[Column], bool]:
    """Return the test of lists of numbers. The first has these `classes`, and all have that at one position."""

    def are_alike(column: Column) -> bool:
        if countOf(map(len, column), len(classes)) != len(column):
            return False
        if list(map(type, column[0])) != classes:
            return False
        if telling_position is None:
            return True
        return {type(numbers[telling_position]) for numbers in column} == {classes[telling_position]}

    return are_alike


def _rules_out_nan(spec: Array) -> bool:
    """Return True if values that fit `spec`, which limits them, are all finite."""
    if spec.finite:
        return True
    return all(math.isfinite(bound) for bounds in spec.ranges for bound in bounds)


def _is_in_the_widest_range(column: Column, spec: Array) -> bool:
    """Return True if all these Python ints lie in the spec's widest range, which is usually its only one."""
    low, high = spec.widest_range
    return bool(low <= min(column) <= max(column) <= high)


def _stacked_values_fit(stacked: torch.Tensor | list[torch.Tensor], spec: Array) -> bool:
    if isinstance(stacked, list):  # A list of numbers has become a tensor for each position.
        return all(_stacked_values_fit(tensor, spec) for tensor in stacked)
    if spec is FINITE and not stacked.is_cpu:  # Nobody has asked for this search, so it must not wait for a GPU.
        return True
    return surely_fits(stacked, spec) or offenders(stacked, spec) is None
