"""Reading the arguments of `show`: which dataset is meant, and how its loader, if it has one, makes batches of it."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._core.datasets import length, plain_key
from .._core.text import brief
from .._inspect.given import Given, read_loader
from .._schema.parse import parse

_TAKES = "show takes a DataLoader, a dataset or a list of samples"


def read_data(data: Any, schema: Any) -> Given:
    """Return what to show of the user's `data`. Raise `TypeError` if it is nothing that can be shown."""
    spec = parse(schema)
    given = read_loader(data)
    if given is None:
        _check_dataset(data)
        return Given(data, spec)
    if schema is None:
        return given
    return dataclasses.replace(given, spec=spec)


def _check_dataset(data: Any) -> None:
    """Raise `TypeError` for the things that are commonly mistaken for a dataset."""
    cls = type(data)
    if isinstance(data, IterableDataset):
        return
    if hasattr(cls, "__next__"):
        raise TypeError(f"{_TAKES}; looking at an iterator would use it up, so pass what it iterates over")
    if cls.__name__ == "DataFrame":
        raise TypeError("a DataFrame is no dataset, since df[0] looks up a column: show df.to_numpy(), or your Dataset")
    has_samples = hasattr(cls, "__getitem__") or hasattr(cls, "__iter__")
    if isinstance(data, (str, bytes, os.PathLike)) or not has_samples:
        raise TypeError(f"{_TAKES}; got {brief(data)}")

    first = None
    if isinstance(data, dict):
        first = next(iter(data.values()), None)
    elif cls in (list, tuple):
        first = next(iter(data), None)
    if isinstance(first, (Dataset, DataLoader)) or type(first).__name__ == "Dataset":
        raise TypeError(f"show takes one dataset or loader, and this is a {cls.__name__} of several")


def read_count(count: Any) -> int:
    """Return how many samples to show."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"count is {brief(count)}, but must be an int of at least 1")
    if int(count) < 1:
        raise ValueError(f"count is {count}, but must be at least 1")
    return int(count)


def read_indices(indices: Any, given: Given) -> list[Any] | None:
    """Return the keys that the user asks for, or the positions in a stream. It is None if the choice is ours."""
    if indices is None:
        if isinstance(given.dataset, Mapping) and given.loader is None and 0 not in given.dataset:
            raise TypeError(f"{_TAKES}; for one sample write show([sample]), and for samples by key pass their keys")
        return None

    keys = _as_keys(plain_key(indices), given)
    if not keys:
        raise ValueError("indices is empty: name a sample, or leave it out")
    if any(isinstance(key, bool) for key in keys):
        raise TypeError("indices holds True or False: pass the samples' indices, such as mask.nonzero().flatten()")
    if given.is_stream and not all(isinstance(key, int) and key >= 0 for key in keys):
        raise ValueError(f"a stream has no keys, so indices must be positions from 0 on; got {brief(keys)}")
    return keys


def _as_keys(indices: Any, given: Given) -> list[Any]:
    if isinstance(indices, slice):
        size = length(given.dataset)
        if size is None:
            raise TypeError("indices is a slice, but the dataset has no length: pass a range")
        return list(range(size)[indices])
    if isinstance(indices, (str, bytes)) or not isinstance(indices, Iterable):
        return [indices]
    return [plain_key(key) for key in indices]
