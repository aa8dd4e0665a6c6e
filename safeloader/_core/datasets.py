"""Keys of a dataset, its length, and what it holds. Only `load_one` runs its loading code."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import os
import pickle
import sys
import types
import weakref
import zlib
from collections.abc import Hashable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from .checksum import checksum
from .text import brief

_MOST_HELD = 2000
_FIRST_ITEMS = 16
_DEEPEST = 8
_LARGE_PRIME = 7919
_OPAQUE_PACKAGES = ("pandas", "logging", "threading", "multiprocessing")
_PASSED_OVER: Any = (str, int, float, *weakref.ProxyTypes)  # Any question to a dead proxy raises.
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, torch.Tensor, np.ndarray, np.generic, type(None))


def plain_key(key: Any) -> Any:
    """Return a key as users write it. Samplers also yield NumPy and tensor integers."""
    if isinstance(key, (np.generic, np.ndarray, torch.Tensor)):
        return key.tolist()
    if type(key) is list:
        return [plain_key(part) for part in key]
    return key


def hashable_key(key: Any) -> Hashable:
    """Return a value that is equal for equal keys, or batches of keys, in any process."""
    key = plain_key(key)
    if key is None:
        return None
    if type(key) in (list, tuple):
        return tuple(map(hashable_key, key))
    cls: Any = type(key)
    if cls.__hash__ is object.__hash__:  # That goes by the key's address.
        return pickle.dumps(key)
    try:
        hash(key)
    except TypeError:
        return pickle.dumps(key)
    return key  # type: ignore[no-any-return]


def length(dataset: Any) -> int | None:
    """Return the length of a dataset or a sampler, or None if it has none."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def inherits(dataset: Any, base: type, method: str = "__getitem__") -> bool:
    """Return True if `dataset` is a `base` that has not overridden `method`."""
    return isinstance(dataset, base) and getattr(type(dataset), method, None) is getattr(base, method, None)


def is_plain_subset(dataset: Any) -> bool:
    return inherits(dataset, Subset) and inherits(dataset, Subset, "__getitems__")


def innermost(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The dataset and key behind any `Subset` and `ConcatDataset`."""
    key = plain_key(key)
    try:
        while type(key) is int:
            if is_plain_subset(dataset):
                dataset, key = dataset.dataset, plain_key(dataset.indices[key])
            elif inherits(dataset, ConcatDataset):
                place = key + len(dataset) if key < 0 else key
                part = bisect.bisect_right(dataset.cumulative_sizes, place)
                dataset, key = dataset.datasets[part], place - (dataset.cumulative_sizes[part - 1] if part else 0)
            else:
                break
    except IndexError:
        pass
    return dataset, key


def listed_file(dataset: Any, key: Any) -> str | None:
    """The file of a dataset whose class is known to read just that one."""
    inner, place = innermost(dataset, key)
    folder = sys.modules.get("torchvision.datasets.folder")
    try:
        if folder is not None and inherits(inner, folder.DatasetFolder):
            return os.fsdecode(inner.samples[place][0])
        locate = getattr(type(inner), "_safeloader_source", None)
        return locate(inner, place) if locate else None
    except (IndexError, TypeError):
        return None


def loads_in_bulk(dataset: Any) -> bool:
    """True if the dataset has a `__getitems__` that does more than loop, as that of `Subset` does."""
    return bool(getattr(without_subsets(dataset), "__getitems__", None))


def load_one(dataset: Any, key: Any, bulk: bool) -> Any:
    """Load one sample as the loader does, which is through `__getitems__` for a dataset that loads in `bulk`."""
    if not bulk:
        return dataset[key]
    loaded = dataset.__getitems__([key])
    if isinstance(loaded, list) and len(loaded) == 1:
        return loaded[0]
    return loaded


def spread(size: int, most: int) -> list[int]:
    """Return up to `most` indices from the first to the last, with no period that the data could share."""
    if size <= most:
        return list(range(size))
    edges = [size * step // most for step in range(most + 1)]
    indices = [0]
    for step, (start, end) in enumerate(itertools.pairwise(edges[1:-1])):
        indices.append(start + step * _LARGE_PRIME % (end - start))
    indices.append(size - 1)
    return indices


def identity(dataset: Any) -> dict[str, Any]:
    """Enough to tell which dataset, or which split of it, a stored index refers to."""
    split, inner = None, dataset
    while isinstance(inner, Subset):
        keys = np.asarray(inner.indices)
        data = keys.astype("<i8").tobytes() if keys.dtype.kind in "iu" else repr(keys.tolist()).encode()
        split = zlib.crc32(data, split or 0)
        inner = inner.dataset
    about: dict[str, Any] = {"name": type(inner).__name__, "length": length(dataset), "split": split}
    if is_table(inner):
        return about | _table_identity([inner])
    held = {name: value for name, _, value in holdings(inner)}
    tables = [value for value in held.values() if is_table(value)]
    if tables:
        about |= _table_identity(tables[:8])
    size = length(inner)
    names = [name for name, value in held.items() if _has_an_item_for_each_sample(value, size)]
    if names:
        about["rows"] = {name: _rows_checksum(held[name]) for name in names[:4]}
    return about


def _has_an_item_for_each_sample(value: Any, size: int | None) -> bool:
    if type(value) in (list, tuple):
        return bool(size) and len(value) == size and value[0] is not None  # a cache begins as a list of None
    is_an_array = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.is_nested)
    return is_an_array and bool(size) and value.shape[:1] == (size,)


def _rows_checksum(rows: Any) -> str | None:
    """A path counts without its folders, since the data may be moved as a whole."""
    checksums = []
    for place in spread(len(rows), _FIRST_ITEMS):
        row = rows[place]
        parts = row[:_FIRST_ITEMS] if type(row) in (list, tuple) else [row]
        plain = [os.path.basename(part) if isinstance(part, (str, PurePath)) else part for part in parts]
        checksums.append(checksum(plain))
    return checksum(checksums)


def holdings(dataset: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield what a dataset holds, nearest first, as (expression, holder, value).

    The expression is such as `dataset.transform.rng`. The holder is the nearest object on that way that is no plain
    container. The search is bounded, and runs no property, so it cannot change the dataset.
    """
    waiting = collections.deque([("dataset", dataset, dataset, 0)])
    seen = {id(dataset)}
    while waiting:
        expression, holder, value, depth = waiting.popleft()
        yield expression, holder, value
        if depth == _DEEPEST or issubclass(type(value), _OPAQUE):
            continue
        if not isinstance(value, (list, tuple, dict)):
            holder = value
        for suffix, child in _held_by(value):
            if len(seen) >= _MOST_HELD:
                break
            if id(child) not in seen and not issubclass(type(child), _PASSED_OVER):
                seen.add(id(child))
                waiting.append((expression + suffix, holder, child, depth + 1))


def _held_by(value: Any) -> list[tuple[str, Any]]:
    """Return what an object holds directly, each with the end of the expression that leads to it."""
    if type(value) in (list, tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_FIRST_ITEMS])]
    if isinstance(value, dict):
        return [(f"[{brief(key)}]", item) for key, item in itertools.islice(dict.items(value), _FIRST_ITEMS)]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [(".__self__", value.__self__)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        return [(f".<{name}>", cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    if type(value).__module__.startswith(_OPAQUE_PACKAGES):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{name}", item) for name, item in list(attributes.items())]


def without_subsets(dataset: Any) -> Any:
    while is_plain_subset(dataset):
        dataset = dataset.dataset
    return dataset


def is_table(dataset: Any) -> bool:
    """Return True for a Hugging Face `datasets.Dataset`."""
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and issubclass(type(dataset), module.Dataset)


def _table_identity(tables: list[Any]) -> dict[str, Any]:
    """A shuffle or a select keeps the rows, and gives them an order. A few cells of each column identify the rows."""
    columns: dict[str, int] = {}
    order = None
    for table in tables:
        for name in table.data.column_names[:16]:
            cells = [table.data.column(name)[row].as_py() for row in spread(table.data.num_rows, 16)]
            columns[name] = zlib.crc32(ascii(cells).encode(), columns.get(name, 0))
        if table._indices is not None:
            order = zlib.crc32(table._indices.column(0).to_numpy().astype("<i8").tobytes(), order or 0)
    return {"columns": columns, "order": order}
