"""Testing an array's values. The quick tests read it once and allocate nothing."""

from __future__ import annotations

import cmath
import functools
import math
import types
from typing import Any

import numpy as np
import torch
from torch.masked import MaskedTensor

from .._core.fields import NUMBERS, dtype_name, is_numbers
from .specs import Array

FINITE = Array((), finite=True)

_NARROW = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_ORDERED = (*_NARROW, torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(dtype_name(dtype))


def array_on(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return a NumPy view of a plain CPU tensor. `tensor.numpy()` would forbid its storage to be resized, for good."""
    dtype = _numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    interface = {
        "version": 3,
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "data": (tensor.data_ptr(), False),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def as_numpy(value: Any) -> np.ndarray[Any, Any] | None:
    """Return the numbers in a field, or None if it has none that can be read."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    if value.is_meta or value.is_nested or value.is_quantized:
        return None
    tensor = _plain(value)
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, *_WIDE):
        tensor = tensor.detach().float()
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return tensor.numpy(force=True)
    return array_on(tensor)


def without_masked(value: Any) -> Any:
    """Return the values of a masked array that are not masked. Any other value is returned as it is."""
    if isinstance(value, np.ma.MaskedArray):
        return value.compressed()
    if isinstance(value, MaskedTensor):
        return value.get_data().to_dense()[value.get_mask().to_dense()]
    return value


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Every attribute of a subclass goes through its `__torch_function__`."""
    is_plain = type(tensor) is torch.Tensor or tensor.layout is not torch.strided
    return tensor if is_plain else tensor.as_subclass(torch.Tensor)


def extremes(tensor: torch.Tensor) -> tuple[float, float]:
    lo, hi = torch.aminmax(tensor)
    return lo.item(), hi.item()


def surely_fits(tensor: torch.Tensor, spec: Array) -> bool:
    """True means that every value fits. False means that it takes `offenders` to tell."""
    if not spec.ranges and tensor.dtype in _WIDE:
        return cmath.isfinite(tensor.sum().item())  # a sum of finite values can overflow, hence "surely"
    if not tensor.numel() or not (spec.ranges or tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.dtype not in _ORDERED:
        return False
    lo, hi = extremes(tensor)
    if spec.finite and not (math.isfinite(lo) and math.isfinite(hi)):
        return False
    return not spec.ranges or any(first <= lo and hi <= last for first, last in spec.ranges)


def _bound(bound: float, value: Any, array: np.ndarray[Any, Any]) -> float:
    # 0.1 as a float32 is a little more than 0.1, and must still count as "in 0..0.1".
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return float(torch.tensor(float(bound), dtype=torch.float64).to(value.dtype).double())
    with np.errstate(over="ignore"):
        return float(array.dtype.type(bound)) if array.dtype.kind == "f" else bound


def offenders(value: Any, spec: Array) -> np.ndarray[Any, Any] | None:
    """The values of a field that `spec` refuses; None if there are none."""
    value = without_masked(value)
    if isinstance(value, torch.Tensor) and (value := _plain(value)).layout is torch.strided:
        readable = not (value.is_meta or value.is_nested or value.is_quantized)
        if not readable or surely_fits(value.detach(), spec):
            return None
    array = as_numpy(value)
    if array is None:
        return None
    fits = np.isfinite(array) if spec.finite else np.ones(array.shape, bool)
    if spec.ranges:
        inside = np.zeros(array.shape, bool)
        for first, last in spec.ranges:
            inside |= (array >= _bound(first, value, array)) & (array <= _bound(last, value, array))
        fits &= inside
    return None if fits.all() else array[~fits]


def non_finite(value: Any) -> np.ndarray[Any, Any] | None:
    """`offenders` for the check that needs no schema, which looks only at floats on the CPU."""
    value = without_masked(value)
    if isinstance(value, torch.Tensor):
        value = _plain(value)
        floats = value.is_cpu and value.layout is torch.strided and (value.is_floating_point() or value.is_complex())
    elif isinstance(value, np.ndarray):
        floats = value.dtype.kind in "fc"
    elif isinstance(value, NUMBERS):
        floats = not isinstance(value, int) and not cmath.isfinite(value)
    else:
        floats = is_numbers(value) and set(map(type, value)) != {int}
    return offenders(value, FINITE) if floats else None


def describe(values: np.ndarray[Any, Any]) -> str:
    """A few words on refused values, never a dump."""
    nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    parts = [f"{number:,} {name}" for number, name in ((nans, "NaN"), (infinities, "infinite")) if number]
    finite = values[np.isfinite(values)].real
    if finite.size:
        lo, hi = (
            f"{end:.6g}" if isinstance(end, float) else str(end) for end in (finite.min().item(), finite.max().item())
        )
        span = f"the value {lo}" if lo == hi else f"values from {lo} to {hi}"
        return " and ".join([span, *parts])
    return " and ".join(parts) + (" value" if values.size == 1 else " values")
