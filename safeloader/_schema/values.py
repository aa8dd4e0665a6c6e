"""Testing an array's values. The quick tests read it once and allocate nothing."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.masked import MaskedTensor

from .._core.arrays import array_on, as_numpy, without_masked, without_subclass
from .._core.fields import NUMBERS, is_numbers
from .._core.summary import places_of
from .._core.text import brief
from .specs import Array

FINITE = Array((), finite=True)

_MOST_NAMED = 6  # columns in one sentence
_NARROW = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)  # Their sums seldom overflow.
_ORDERED = (*_NARROW, torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def extremes(tensor: torch.Tensor) -> tuple[float, float]:
    """Return a tensor's least and greatest value. Both are NaN if any value is."""
    lo, hi = torch.aminmax(tensor)
    return lo.item(), hi.item()


def surely_fits(tensor: torch.Tensor, spec: Array) -> bool:
    """Return True if a quick test shows that every value fits. False means that it takes `offenders` to tell."""
    if not spec.ranges:
        if tensor.dtype in _WIDE:
            return cmath.isfinite(tensor.sum().item())  # Finite values too can have an infinite sum.
        if not tensor.is_floating_point() and not tensor.is_complex():
            return True
    if not tensor.numel():
        return True
    if tensor.dtype not in _ORDERED:
        return False
    lo, hi = extremes(tensor)
    if spec.finite and not (math.isfinite(lo) and math.isfinite(hi)):
        return False
    if not spec.ranges:
        return True
    if _is_in_one_range(lo, hi, spec):
        return True
    if lo < 0 <= hi and tensor.dtype is torch.int64 and tensor.is_cpu and type(tensor) is torch.Tensor:
        # These may be labels with -100 among them. Read without its sign, a negative number is above all others.
        greatest_negative = int(array_on(tensor).view(np.uint64).max()) - 2**64
        return _is_in_one_range(lo, greatest_negative, spec) and _is_in_one_range(0, hi, spec)
    return False


def _is_in_one_range(lo: float, hi: float, spec: Array) -> bool:
    return any(first <= lo and hi <= last for first, last in spec.ranges)


def _rounded(bound: float, value: Any, array: np.ndarray[Any, Any]) -> float:
    """Return a bound in the field's own dtype: 0.1 as a float32 is a little more than 0.1, yet is "in 0..0.1"."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return float(torch.tensor(float(bound), dtype=torch.float64).to(value.dtype).double())
    if array.dtype.kind != "f":
        return bound
    with np.errstate(over="ignore"):
        return float(array.dtype.type(bound))


def offenders(value: Any, spec: Array) -> np.ndarray[Any, Any] | None:
    """Return the values of a field that `spec` refuses, or None if there are none or they cannot be read."""
    value = without_masked(value)
    if isinstance(value, torch.Tensor):
        value = without_subclass(value)
        if value.is_meta or value.is_nested or value.is_quantized:
            return None
        if value.layout is torch.strided and surely_fits(value.detach(), spec):
            return None
    array = as_numpy(value)
    if array is None:
        return None
    fits = fitting_places(value, array, spec)
    if fits.all():
        return None
    return array[~fits]  # type: ignore[no-any-return]


def fitting_places(value: Any, array: np.ndarray[Any, Any], spec: Array) -> np.ndarray[Any, Any]:
    """Return where `array`, which holds the numbers of the field `value`, fits `spec`."""
    if spec.finite:
        fits = np.isfinite(array)
    else:
        fits = np.ones(array.shape, bool)
    if spec.ranges:
        in_a_range = np.zeros(array.shape, bool)
        for first, last in spec.ranges:
            in_a_range |= (array >= _rounded(first, value, array)) & (array <= _rounded(last, value, array))
        fits &= in_a_range
    return np.asarray(fits)


def non_finite(value: Any) -> np.ndarray[Any, Any] | None:
    """Return a field's NaN and infinite values, or None. It needs no schema, and reads only floats on the CPU."""
    value = without_masked(value)
    if isinstance(value, torch.Tensor):
        value = without_subclass(value)
        is_dense_on_the_cpu = value.is_cpu and value.layout is torch.strided
        is_worth_reading = is_dense_on_the_cpu and (value.is_floating_point() or value.is_complex())
    elif isinstance(value, np.ndarray):
        is_worth_reading = value.dtype.kind in "fc"
    elif isinstance(value, NUMBERS):
        is_worth_reading = not isinstance(value, int) and not cmath.isfinite(value)
    else:
        is_worth_reading = is_numbers(value) and set(map(type, value)) != {int}
    if not is_worth_reading:
        return None
    return offenders(value, FINITE)


def describe(values: np.ndarray[Any, Any]) -> str:
    """Return a few words on refused values, such as "values from 2 to 7 and 3 NaN", and never the values."""
    counts = {"NaN": int(np.isnan(values).sum()), "infinite": int(np.isinf(values).sum())}
    parts = [f"{number:,} {name}" for name, number in counts.items() if number]
    finite = values[np.isfinite(values)].real
    if not finite.size:
        noun = "value" if values.size == 1 else "values"
        return f"{' and '.join(parts)} {noun}"
    lo = _number_text(finite.min().item())
    hi = _number_text(finite.max().item())
    if lo == hi:
        return " and ".join([f"the value {lo}", *parts])
    return " and ".join([f"values from {lo} to {hi}", *parts])


def with_place_of_nan(words: str, value: Any, names: Sequence[str] = ()) -> str:
    """Return `words` followed by where the field's NaN and infinity are, as in "1 NaN value in column 13"."""
    return with_place_of(words, ~np.isfinite(filled(value)), names)


def with_place_of(words: str, is_marked: np.ndarray[Any, Any], names: Sequence[str] = ()) -> str:
    """Return `words` followed by where a mask in the shape of one sample's field is true. Columns may have `names`."""
    if names and np.atleast_1d(is_marked).shape[-1] == len(names) and is_marked.any():
        return f"{words} {_in_named_columns(is_marked, names)}"
    places = places_of(is_marked)
    if places is None or not places.where:
        return words
    return f"{words} {places.where}"


def _in_named_columns(is_marked: np.ndarray[Any, Any], names: Sequence[str]) -> str:
    columns = np.flatnonzero(is_marked.reshape(-1, len(names)).any(axis=0)).tolist()
    text = ", ".join(f"{column} ({brief(names[column])})" for column in columns[:_MOST_NAMED])
    if len(columns) == 1:
        return f"in column {text}"
    if len(columns) > _MOST_NAMED:
        text += f" and {len(columns) - _MOST_NAMED:,} more"
    return f"in columns {text}"


def filled(value: Any) -> np.ndarray[Any, Any]:
    """Return the numbers of a field in its own shape, with 0 for each that is masked."""
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.filled(0))
    if isinstance(value, MaskedTensor):
        value = value.get_data().to_dense().masked_fill(~value.get_mask().to_dense(), 0)
    numbers = as_numpy(value)
    if numbers is None:
        return np.zeros(0)
    return numbers


def _number_text(number: float) -> str:
    if isinstance(number, float):
        return f"{number:.6g}"
    return str(number)
