"""The quick test of a custom collate's batch for NaN and infinity. It makes no finding: `finite.py` does that.

It runs for every good batch, so it keeps no paths. It takes like values together, such as the boxes of all samples,
since Python goes over one long list far faster than over many short ones.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from operator import attrgetter, countOf
from typing import Any

import numpy as np
from torch import Tensor, cat, float32, int64, stack, strided  # A name in the torch module is slow to look up.

from .._core.fields import WIDEST, family, named_fields
from .._schema.values import non_finite
from .finite import non_finite_fields

_ITEMS_PER_SAMPLE = 256  # How far the test looks into a batch.
_MOST_NUMBERS_PER_ITEM = WIDEST  # A list of numbers counts as one item.
_PLAIN_PER_SAMPLE = 16  # Unless it is thorough, it reads so many Python numbers of one field for each sample,
_FEWEST_PLAIN = 256  # or so many for the batch, if that is more.
_VALUES_FOR_A_CONTAINER = 16  # Opening an inner list or dict counts as reading so many.
_MOST_ESTIMATED = 32  # containers of one sample
_FEWEST_JOINED = 4  # arrays
_MOST_JOINED = 1 << 13  # values
_ALWAYS_FINITE = frozenset({int, bool, str, bytes, type(None)})
_REAL = frozenset({int, float, bool})
_PLAIN = _ALWAYS_FINITE | _REAL
_CONTAINERS = frozenset({dict, list, tuple})
_PLAIN_OR_CONTAINERS = _PLAIN | _CONTAINERS
_dtype = attrgetter("dtype")
_size = attrgetter("size")

Values = Sequence[Any]


def is_surely_finite(batch: Any, size: int, is_thorough: bool) -> bool:
    """Return True if a batch of `size` samples has no NaN or infinity. False means that `non_finite_fields` must tell.

    Unless it `is_thorough`, it reads only the first samples of a field that holds many Python numbers and no array.
    """
    widest = max(size, WIDEST)
    items_left = _ITEMS_PER_SAMPLE * size
    most_plain = max(_PLAIN_PER_SAMPLE * size, _FEWEST_PLAIN)
    waiting: list[Values] = [(batch,)]
    if type(batch) is tuple and len(batch) < size:  # It holds fields, and not samples.
        waiting = [batch]
    elif type(batch) is Tensor:
        return _tensors_are_finite((batch,))
    for values in waiting:  # The list grows as containers are opened.
        classes = set(map(type, values))
        if classes <= _ALWAYS_FINITE:
            continue
        if classes <= _REAL:
            if not _numbers_are_finite(values):
                return False
            continue
        for cls in classes - _ALWAYS_FINITE:
            alike = values if len(classes) == 1 else [value for value in values if type(value) is cls]
            if cls is not float:
                items_left -= len(alike)
            if cls is Tensor:
                if not _tensors_are_finite(alike):
                    return False
            elif cls in _CONTAINERS or family(alike[0]) in ("mapping", "namedtuple", "dataclass"):
                if items_left <= 0:
                    continue
                if not is_thorough and len(alike) >= size > 1 and _may_be_long(alike[0]):
                    alike = _within_bound(alike, most_plain)
                if alike:
                    waiting += _opened(alike, widest, items_left + widest)
            elif not _others_are_finite(alike, size):
                return False
    return True


def _opened(containers: Values, widest: int, most: int) -> Iterable[Values]:
    """Return what containers of one class hold: a column for each field of many small records, or else all in one."""
    cls = type(containers[0])
    if cls not in _CONTAINERS:
        kind = family(containers[0])
        if kind == "dataclass":
            names = [field.name for field in dataclasses.fields(cls)]
            return [[getattr(record, name, None) for record in containers] for name in names]
        if kind == "mapping":
            containers = [named_fields(mapping) for mapping in containers if len(mapping) <= widest]
            cls = dict
    longest = max(map(len, containers), default=0)
    if longest > widest:
        containers = [container for container in containers if len(container) <= widest]
    contents: Iterable[Any] = map(dict.values, containers) if cls is dict else containers
    if cls is not list and longest <= len(containers):
        return zip_longest(*contents)
    items = list(islice(chain.from_iterable(contents), _MOST_NUMBERS_PER_ITEM * most))
    if len(items) > most and type(items[0]) not in _PLAIN:
        del items[most:]
    return [items]


def _may_be_long(container: Any) -> bool:
    """Return False for a record of a few fields. Each of them has its own bound, so a label is always read."""
    if type(container) is list:
        return True
    return type(container) in _CONTAINERS and len(container) > _PLAIN_PER_SAMPLE


def _within_bound(containers: Values, most_plain: int) -> Values:
    """Return as many containers as hold about `most_plain` Python numbers, or all if either end holds an array."""
    plain_values = _count_plain_values(containers[0])
    if not plain_values or plain_values * len(containers) <= most_plain:
        return containers
    if _count_plain_values(containers[-1]) is None:  # The first may be a sample with no objects, and so no arrays.
        return containers
    return containers[: most_plain // plain_values]


def _count_plain_values(container: Any) -> int | None:
    """Estimate how many numbers and strings a container holds at any depth. Return None if it holds anything else."""
    total = -_VALUES_FOR_A_CONTAINER  # The outermost is not an inner one.
    waiting = [(container, 1)]  # each with the number of containers that it stands for
    for held, times in waiting:
        if len(held) > WIDEST or len(waiting) > _MOST_ESTIMATED:
            return None
        items = held.values() if type(held) is dict else held
        classes = set(map(type, items))
        total += times * _VALUES_FOR_A_CONTAINER
        if classes <= _PLAIN:
            total += times * len(items)
        elif not classes <= _PLAIN_OR_CONTAINERS:
            return None
        elif type(held) is list and len(classes) == 1:
            waiting.append((held[0], times * len(held)))
        else:
            waiting += [(item, times) for item in items if type(item) in _CONTAINERS]
    return total


def _numbers_are_finite(numbers: Values) -> bool:
    # A sum of finite values can overflow, hence the second look.
    return math.isfinite(sum(numbers)) or all(map(math.isfinite, numbers))


def _tensors_are_finite(tensors: Values) -> bool:
    if len(tensors) >= _FEWEST_JOINED and tensors[0].numel() * len(tensors) <= _MOST_JOINED:
        if countOf(map(_dtype, tensors), int64) == len(tensors):
            return True
        tensors = _joined_if_small(tensors)
    for tensor in reversed(tensors):  # The last is the likeliest to be in a cache.
        dtype = tensor.dtype
        if dtype is int64:
            continue
        is_plain = dtype is float32 and tensor.is_cpu and tensor.layout is strided and not tensor.is_nested
        if is_plain and math.isfinite(tensor.sum().tolist()):
            continue
        if non_finite(tensor) is not None:
            return False
    return True


def _joined_if_small(tensors: Values) -> Values:
    """Return small tensors that fit together as one, since a sum takes as long as joining ten. Leave others apart."""
    first = tensors[0]
    last = tensors[-1]
    if first.dtype is not float32 or not first.is_cpu or first.is_nested or last.is_nested:
        return tensors
    if first.shape[1:] != last.shape[1:] or sum(map(Tensor.numel, tensors)) > _MOST_JOINED:
        return tensors
    try:
        return [cat(list(tensors)) if first.ndim else stack(list(tensors))]
    except (RuntimeError, TypeError):  # One in between has another shape, layout or device.
        return tensors


def _others_are_finite(values: Values, size: int) -> bool:
    """Test values of one class that is neither `Tensor` nor a container that `_opened` takes."""
    first = values[0]
    kind = family(first)
    if type(first) is float:
        return _numbers_are_finite(values)
    if type(first) is np.ndarray:
        return _arrays_are_finite(values)
    if kind in ("number", "tensor"):
        return all(non_finite(value) is None for value in values)
    if kind in ("image", "str", "bytes", "lazy"):
        return True
    if kind == "other" and all(map(_has_no_attribute_to_search, values)):
        return True
    return not any(non_finite_fields(value, size, ()) for value in values)


def _arrays_are_finite(arrays: Values) -> bool:
    dtype = arrays[0].dtype
    if len(arrays) >= _FEWEST_JOINED and countOf(map(_dtype, arrays), dtype) == len(arrays):
        if dtype.kind not in "fc":
            return True
        if sum(map(_size, arrays)) <= _MOST_JOINED:
            arrays = [np.concatenate(arrays, axis=None)]
    return all(map(_array_is_finite, arrays))


def _array_is_finite(array: np.ndarray[Any, Any]) -> bool:
    if array.dtype.kind not in "fc":
        return True
    if array.size <= _MOST_JOINED:
        return bool(np.isfinite(array).all())
    return non_finite(array) is None


def _has_no_attribute_to_search(value: Any) -> bool:
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is not dict or set(map(type, attributes.values())) <= _ALWAYS_FINITE
