"""The passing path under the default collate: check and stack one field of all samples at a time.

A plan is made from one sample. It returns exactly what `default_collate` would, or raises, and then the careful path
looks at each sample.
"""

from __future__ import annotations

import array
import contextlib
import copy
import ctypes
import math
import operator
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .._core.fields import FieldPath, family, is_numbers, layout_of, named_fields, number_dtype, type_of
from .._schema.match import Match, limits_on
from .._schema.specs import Array, Positional, Spec
from .._schema.values import FINITE, array_on, offenders, surely_fits
from .._workers.buffers import LARGE, Pool
from .._workers.recycling import Recycler

Column = Sequence[Any]
Stack = Callable[[Column], Any]

_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
_form = operator.attrgetter("shape", "strides", "dtype")
_NUMPY_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
}


class Unplanned(Exception):
    """The batch is not what the plan expects. It need not be wrong."""


class SuspectValues(Exception):
    """The batch stacks, but its values need a closer look."""


def _require(values: list[Any], expected: Any) -> None:
    if values.count(expected) != len(values):
        raise Unplanned


def default_is_cpu() -> bool:
    """`default_collate` puts numbers and NumPy arrays on the default device."""
    return torch.empty(0).is_cpu


def _fill(batch: torch.Tensor, data: bytes) -> None:
    """Copy bytes into a new tensor. Writing them through `batch.numpy()` would forbid the loop to resize it."""
    if not batch.is_cpu:  # The default device has changed since the plan was made.
        raise Unplanned
    ctypes.memmove(batch.data_ptr(), data, len(data))


def standard_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Plan:
    """Without a `pool`, arrays are stacked by `default_collate` itself."""

    def __init__(
        self, sample: Any, spec: Spec, must_be_finite: Callable[[FieldPath], bool], pool: Pool | Recycler | None
    ) -> None:
        self.layout = layout_of(sample)
        self.key = tuple(self.layout.items())
        match = Match(spec, sample, values=False)
        if match.faults:
            raise Unplanned
        self.declared, self._described = match.arrays, match.described
        self._must_be_finite, self._pool, self.on_cpu = must_be_finite, pool, default_is_cpu()
        self.stack = self._node(sample, ())

    def _node(self, value: Any, path: FieldPath) -> Stack:
        cls, kind = type(value), family(value)
        if kind == "tensor":
            stack = self._tensors(value, path)
        elif kind == "ndarray":
            stack = self._arrays(value, path)
        elif cls is int and self.on_cpu:
            stack = self._integers(path)
        elif kind == "number" or (is_numbers(value) and not isinstance(self._described.get(path), Positional)):
            stack = self._numbers(value, path)
        elif cls in (str, bytes):
            stack = default_collate  # type: ignore[assignment]
        elif kind == "mapping" and isinstance(value, MutableMapping):
            stack = self._mapping(value, path)
        elif cls in (tuple, list) or kind == "namedtuple":
            stack = self._sequence(value, path)
        else:
            raise Unplanned

        def typed(column: Column) -> Any:
            _require(list(map(type, column)), cls)
            return stack(column)

        return typed

    def _mapping(self, value: MutableMapping[Any, Any], path: FieldPath) -> Stack:
        fields = [(key, operator.itemgetter(key), self._node(value[key], (*path, key))) for key in value]
        keys, plain = list(value), type(value) is dict

        def stack(column: Column) -> Any:
            _require(list(map(len, column)), len(keys))
            # Looking a key up in a defaultdict would add it.
            if list(column[0]) != keys or not (plain or all(key in row for row in column for key in keys)):
                raise Unplanned
            stacked = {key: field(list(map(get, column))) for key, get, field in fields}
            if plain:
                return stacked
            clone = copy.copy(column[0])
            clone.update(stacked)
            return clone

        return stack

    def _sequence(self, value: Sequence[Any], path: FieldPath) -> Stack:
        names = named_fields(value) or range(len(value))
        fields = [self._node(item, (*path, name)) for name, item in zip(names, value)]
        named = type(value) if hasattr(value, "_fields") else None

        def stack(column: Column) -> Any:
            _require(list(map(len, column)), len(fields))
            stacked = [field(items) for field, items in zip(fields, zip(*column))]
            return named(*stacked) if named else stacked

        return stack

    def _rules(self, path: FieldPath) -> list[Array]:
        declared = limits_on(path, self.declared)
        rules = [] if declared is None else [declared]
        bounded = rules and (rules[0].finite or (rules[0].ranges and np.isfinite(rules[0].ranges).all()))
        dtype = self.layout[path].dtype if path in self.layout else "float64"  # else it is a number in a list
        floats = (dtype or "").startswith(("float", "bfloat", "complex"))
        if floats and not bounded and self._must_be_finite(path):
            rules.append(FINITE)
        return rules

    def value_check(self, path: FieldPath) -> Callable[[torch.Tensor], torch.Tensor]:
        rules = self._rules(path)

        def check(batch: torch.Tensor) -> torch.Tensor:
            for rule in rules:
                wanted = batch.is_cpu or rule is not FINITE
                if wanted and not surely_fits(batch, rule) and offenders(batch, rule) is not None:
                    raise SuspectValues
            return batch

        return check

    def _integers(self, path: FieldPath) -> Stack:
        """Labels. Each call into torch costs more than Python takes to go over a whole batch of them."""
        check, ranges = self.value_check(path), [bounds for rule in self._rules(path) for bounds in rule.ranges]
        first, last = ranges[0] if ranges else (None, None)

        def stack(column: Column) -> torch.Tensor:
            batch = torch.empty(len(column), dtype=torch.int64)
            _fill(batch, array.array("q", column).tobytes())
            return batch if first is None or first <= min(column) <= max(column) <= last else check(batch)

        return stack

    def _numbers(self, value: Any, path: FieldPath) -> Stack:
        check, listed = self.value_check(path), is_numbers(value)
        names = list(map(number_dtype, value if listed else [value]))
        dtypes = [getattr(torch, name, None) for name in names]
        # A schema gives a list one dtype. One number of each list is enough to rule out that it has a narrower one.
        whole = type_of(value).dtype
        telling = names.index(whole) if listed and path in self.declared and whole in names else None

        def stack(column: Column) -> Any:
            if listed:
                _require(list(map(len, column)), len(value))
            if telling is not None:
                _require([type(row[telling]) for row in column], type(value[telling]))
            batch = default_collate(column)  # type: ignore[arg-type]
            for tensor, dtype in zip(batch if listed else [batch], dtypes):
                if check(tensor).dtype is not dtype:
                    raise Unplanned
            return batch

        return stack

    def _tensors(self, value: torch.Tensor, path: FieldPath) -> Stack:
        shape, dtype, check, pool = value.shape, value.dtype, self.value_check(path), self._pool
        size, strides = value.nbytes, standard_strides(shape)
        ordinary = type(value) is torch.Tensor and value.is_cpu and not value.is_quantized and size > 0

        def stack(column: Column) -> torch.Tensor:
            first = column[0]
            if first.shape != shape:  # torch.stack compares the others before it allocates
                raise Unplanned
            _require(list(map(_dtype, column)), dtype)
            # With other strides the batch may be channels-last, or not, depending on the process.
            if pool is None or not ordinary or not first.is_cpu or (len(shape) > 2 and first.stride() != strides):
                batch = default_collate(column)  # type: ignore[arg-type]
            elif size * len(column) < LARGE:
                batch = torch.stack(column)  # type: ignore[arg-type]
            else:
                out = pool.empty((len(column), *shape), dtype, size * len(column))
                batch = torch.stack(column, out=out)  # type: ignore[arg-type]
            if batch.requires_grad:
                raise Unplanned
            return check(batch)

        return stack

    def _arrays(self, value: np.ndarray[Any, Any], path: FieldPath) -> Stack:
        form, check, pool = _form(value), self.value_check(path), self._pool
        shape, size, dtype = value.shape, value.nbytes, _NUMPY_DTYPES.get(value.dtype)
        steps = [stride / value.itemsize for stride in value.strides] if dtype else []
        wrappable = all(step >= 0 and step.is_integer() for step in steps)  # torch refuses other strides
        ordinary = type(value) is np.ndarray and size > 0 and bool(shape) and wrappable and self.on_cpu
        ordinary = ordinary and (len(shape) <= 2 or tuple(steps) == standard_strides(shape))
        # The batch is in this core's cache, and torch would wake other cores to sum it. BLAS is kept out of forks.
        rules, in_main = self._rules(path), isinstance(pool, Recycler)
        by_dot = in_main and dtype is torch.float32 and bool(rules) and not any(rule.ranges for rule in rules)

        def checked(batch: torch.Tensor, values: np.ndarray[Any, Any]) -> torch.Tensor:
            return batch if by_dot and math.isfinite(np.vdot(values, values)) else check(batch)

        joinable = ordinary and len(shape) <= 2 and value.flags.c_contiguous

        def stack(column: Column) -> torch.Tensor:
            if joinable and pool is not None and dtype is not None and size * len(column) < LARGE:
                _require(list(map(_shape, column)), shape)
                _require(list(map(_dtype, column)), form[2])
                with contextlib.suppress(TypeError):  # one of them is not contiguous
                    data = b"".join(column)  # a third of the cost of NumPy's own loop over small arrays
                    batch = torch.empty(len(column), *shape, dtype=dtype)
                    _fill(batch, data)
                    return checked(batch, np.frombuffer(data, form[2]))
            forms = list(map(_form, column))
            if pool is None or dtype is None or not ordinary or forms.count(form) != len(forms) or not default_is_cpu():
                _require([(each[0], each[2]) for each in forms], (shape, form[2]))
                return check(default_collate(column))  # type: ignore[arg-type]
            batch = pool.empty((len(column), *shape), dtype, size * len(column))
            return checked(batch, np.concatenate(column, out=array_on(batch).reshape(-1, *shape[1:])))

        return stack
