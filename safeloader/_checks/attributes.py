"""A record of the plain attributes and the transforms of a dataset, which can be compared between processes.

Taking it runs none of the user's code, keeps nothing alive and has a bounded cost. So a change can go unnoticed: only
some items of a long list or array are read, and nothing of an object that is neither a dataset nor callable.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import math
import pathlib
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from .._core.text import brief
from .._core.unwrap import innermost_datasets

UNKNOWN = ""  # the text of an array that is not read

_MOST_VALUES = 1000
_MOST_ITEMS = 16  # of one list
_MOST_ELEMENTS = 256  # of one array
_MOST_ATTRIBUTES = 64  # of one object or dict
_SCALARS = (bool, int, float, str, type(None), range)
_LARGEST_INTEGER = 10**100  # Python refuses to print a huge one.

_Parts = Iterator[tuple[str, Any]]  # What a value holds, each with the end of the expression that leads to it.


class Attribute(NamedTuple):
    """One value that a dataset holds, or an item of it."""

    name: str  # The way to the attribute, such as "dataset.datasets[1].files". Its items have the same.
    group: str  # That way without its subscripts, which the same attribute of similar objects shares.
    text: str  # It is equal for equal values, in any process.
    is_scalar: bool  # `text` is the whole attribute, as the user would write it.
    is_callable: bool


def attributes_of(dataset: Any) -> dict[str, Attribute]:
    """Return what a dataset holds, nearest first, by the expression that leads to each value."""
    datasets = {id(dataset), *map(id, itertools.islice(innermost_datasets(dataset), _MOST_VALUES))}
    found: dict[str, Attribute] = {}
    waiting = collections.deque([("dataset", "dataset", "dataset", dataset)])
    opened = set()
    while waiting:
        expression, name, group, value = waiting.popleft()
        is_scalar = expression == name and _is_scalar(value)
        found[expression] = Attribute(name, group, _text_of(value), is_scalar, callable(value))
        if id(value) in opened or len(found) + len(waiting) >= _MOST_VALUES:
            continue
        opened.add(id(value))
        for suffix, part in _parts_of(value, id(value) in datasets):
            if suffix.startswith("["):
                waiting.append((expression + suffix, name, group, part))
            else:
                waiting.append((expression + suffix, expression + suffix, group + suffix, part))
    return found


def checksum_of(expression: str, attribute: Attribute) -> int:
    """Return a number that stands for this value in this place."""
    return _checksum(f"{expression} {attribute.text}")


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _is_scalar(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < _LARGEST_INTEGER
    if type(value) in _SCALARS:
        return True
    return issubclass(type(value), (np.number, np.bool_, np.str_))


def _text_of(value: Any) -> str:
    """Return a value as text, without what `_parts_of` finds in it. Any unknown object is just its class."""
    cls = type(value)
    if _is_scalar(value):
        if issubclass(cls, np.generic):
            return brief(value.item())
        return brief(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value._name_}"
    if cls in (pathlib.PosixPath, pathlib.WindowsPath):
        return str(value)
    if cls is types.FunctionType:
        return f"{value.__qualname__} at line {value.__code__.co_firstlineno}"
    if cls is types.BuiltinFunctionType:
        return str(value.__name__)
    if cls is np.ndarray:
        return _array_text(value)
    if cls is torch.Tensor:
        return _tensor_text(value)
    if cls.__module__.partition(".")[0] == "pandas" and cls.__name__ in ("DataFrame", "Series"):
        return _table_text(value)
    for container in (list, tuple, dict, set, frozenset):
        if issubclass(cls, container):
            return f"{cls.__name__} of {container.__len__(value)}"
    return cls.__name__


def _some_of(size: int, most: int) -> slice:
    """Return up to `most` even steps through a sequence. A long one's start is left out: loops often read sample 0."""
    step = max(math.ceil(size / most), 1)
    return slice(step // 2, size, step)


def _array_text(array: np.ndarray[Any, Any]) -> str:
    """Return the shape and a checksum of some elements. Memory that is not NumPy's own may be shared, or a file."""
    owner = array if array.base is None else array.base
    if type(owner) is not np.ndarray or not owner.flags.owndata or array.dtype.hasobject:
        return UNKNOWN
    elements = array.flat[_some_of(array.size, _MOST_ELEMENTS)]
    return f"array {array.shape} {zlib.crc32(elements.tobytes())}"


def _tensor_text(tensor: torch.Tensor) -> str:
    """Return the shape and a checksum of some elements, if it is a plain tensor in memory that is torch's own."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return UNKNOWN
    if tensor.is_shared() or not tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return UNKNOWN
    elements = tensor.detach().view(-1)[_some_of(tensor.numel(), _MOST_ELEMENTS)]
    return f"tensor {tensor.shape} {_checksum(str(elements.tolist()))}"


def _table_text(table: Any) -> str:
    """Return the length of a pandas table, and a checksum of some labels of its rows."""
    labels = table.index[_some_of(len(table), _MOST_ITEMS)]
    return f"table of {len(table)} {_checksum(str(list(map(_text_of, labels))))}"


def _parts_of(value: Any, is_a_dataset: bool) -> _Parts:
    """Yield the items of a container, and the attributes of a dataset or of a transform."""
    cls = type(value)
    if issubclass(cls, dict):
        for key, item in itertools.islice(dict.items(value), _MOST_ATTRIBUTES):
            yield f"[{_text_of(key)}]", item
    elif issubclass(cls, (list, tuple)):
        sequence: Any = list if issubclass(cls, list) else tuple
        size = sequence.__len__(value)
        for index in range(size)[_some_of(size, _MOST_ITEMS)]:
            yield f"[{index}]", sequence.__getitem__(value, index)
    elif cls is types.FunctionType:
        yield ".__defaults__", value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            if cell != types.CellType() and not _is_a_module(cell.cell_contents):
                yield f".<{name}>", cell.cell_contents
    elif cls is types.MethodType:
        yield ".__func__", value.__func__
        if not _is_a_module(value.__self__):
            yield ".__self__", value.__self__
    elif cls is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif is_a_dataset or issubclass(cls, Dataset) or _may_be_a_transform(value):
        for name, item in itertools.islice(_named_values(value).items(), _MOST_ATTRIBUTES):
            yield f".{name}", item


def _is_a_module(value: Any) -> bool:
    """Return True for a module. Behind a function it is likely to be the model, which changes all the time."""
    return issubclass(type(value), torch.nn.Module)


def _may_be_a_transform(value: Any) -> bool:
    return callable(value) and not issubclass(type(value), type)


def _named_values(holder: Any) -> dict[str, Any]:
    """Return an object's attributes, with the plain defaults that its class gives, and without a library's notes."""
    cls = type(holder)
    try:
        values = dict(object.__getattribute__(holder, "__dict__"))
    except AttributeError:
        return {}
    if cls.__module__.startswith("accelerate."):  # Its wrapper of a stream is told each epoch, and seldom needs it.
        return {"dataset": values.get("dataset")}
    if _is_a_module(holder):
        layers: dict[str, Any] = values.get("_modules", {})
        return {name: value for name, value in values.items() if not name.startswith("_")} | layers
    for base in cls.__mro__:
        for name, default in vars(base).items():
            if not name.startswith("__") and _is_scalar(default):
                values.setdefault(name, default)
    return values
