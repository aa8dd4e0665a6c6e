"""Reading the numbers of a field as a NumPy array."""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np
import torch
from torch.masked import MaskedTensor

from .fields import dtype_name

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(dtype_name(dtype))


def array_on(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return a NumPy view of a plain CPU tensor. `tensor.numpy()` would forbid its storage to be resized, for good."""
    dtype = _numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    strides = None
    if not tensor.is_contiguous():
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    interface = {
        "version": 3,
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": strides,
        "data": (tensor.data_ptr(), False),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def as_numpy(value: Any) -> np.ndarray[Any, Any] | None:
    """Return the numbers in a field, or None if it has none that can be read."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            return None
        return array
    if value.is_meta or value.is_nested or value.is_quantized:
        return None
    tensor = without_subclass(value)
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.detach().float()  # NumPy has no bfloat16 or float8.
    if tensor.dtype is torch.complex32:
        tensor = tensor.detach().to(torch.complex64)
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


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor without its subclass, in which every attribute goes through `__torch_function__`."""
    if type(tensor) is torch.Tensor or tensor.layout is not torch.strided:
        return tensor
    return tensor.as_subclass(torch.Tensor)
