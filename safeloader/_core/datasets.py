"""Keys of a dataset, its length, and what it holds. Only `load_one` runs its loading code."""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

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


def is_table(dataset: Any) -> bool:
    """Return True for a Hugging Face `datasets.Dataset`."""
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and issubclass(type(dataset), module.Dataset)
