"""The one place that knows how `Subset`, `ConcatDataset` and a shuffled Hugging Face table hold their samples.

Nothing here loads a sample. A subclass that overrides how samples are loaded may map its keys in any way, so it
counts as a dataset of its own, except where a function says otherwise.
"""

from __future__ import annotations

import bisect
import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from .datasets import inherits, is_table, length, plain_key

Indices = np.ndarray[Any, np.dtype[np.int64]]


class Group(NamedTuple):
    """Some samples that come from one innermost dataset. It holds that dataset alive, and so must not be kept."""

    dataset: Any
    inner: Indices  # their indices in `dataset`
    outer: Indices  # their indices in the outermost dataset


class Layer(NamedTuple):
    """A dataset, or one that it wraps, with the key in it of each sample of the outermost dataset."""

    dataset: Any
    keys: Sequence[Any]


def _is_subset(dataset: Any) -> bool:
    return inherits(dataset, Subset) and inherits(dataset, Subset, "__getitems__")


def _is_concatenation(dataset: Any) -> bool:
    return inherits(dataset, ConcatDataset)


def without_subsets(dataset: Any) -> Any:
    """Return the dataset behind any number of `Subset`s."""
    while _is_subset(dataset):
        dataset = dataset.dataset
    return dataset


def subsets_around(dataset: Any) -> list[Subset[Any]]:
    """Return the `Subset`s that `without_subsets` takes off, outermost first."""
    subsets = []
    while _is_subset(dataset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets


def keys_behind(subsets: Sequence[Subset[Any]], keys: Sequence[Any]) -> Sequence[Any]:
    """Return what `keys` become on their way through the result of `subsets_around`."""
    for subset in subsets:
        keys = list(map(subset.indices.__getitem__, keys))
    return keys


def loads_in_bulk(dataset: Any) -> bool:
    """Return True if the dataset has a `__getitems__` of its own. That of `Subset` only loops, and does not count."""
    return bool(getattr(without_subsets(dataset), "__getitems__", None))


def has_parts(dataset: Any) -> bool:
    """Return True for a `ConcatDataset`, or a split of one. Subclasses of either count too."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return isinstance(dataset, ConcatDataset)


def innermost(dataset: Any, key: Any) -> tuple[Any, Any]:
    """Return the dataset that really loads this sample, and the sample's key in it.

    A key that is no integer, or is out of range, is followed as far as it goes.
    """
    key = plain_key(key)
    try:
        while type(key) is int:
            if _is_subset(dataset):
                key = plain_key(dataset.indices[key])
                dataset = dataset.dataset
            elif _is_concatenation(dataset):
                number, key_in_part = _find_part(dataset, key)
                dataset = dataset.datasets[number]
                key = key_in_part
            else:
                break
    except IndexError:
        pass
    return dataset, key


def part_number(dataset: Any, key: Any) -> int | None:
    """Return which of the `datasets` of a `ConcatDataset`, or of a split of one, is this sample's innermost dataset.

    It is None if there is no `ConcatDataset`, or if that part is itself a wrapper.
    """
    inner, _ = innermost(dataset, key)
    key = plain_key(key)
    while dataset is not inner and _is_subset(dataset):
        key = plain_key(dataset.indices[key])
        dataset = dataset.dataset
    if dataset is inner:
        return None
    number, _ = _find_part(dataset, key)
    if dataset.datasets[number] is not inner:
        return None
    return number


def _find_part(concatenation: Any, key: int) -> tuple[int, int]:
    """Return the number of the part that holds a sample, and the sample's index in that part."""
    if key < 0:
        key += len(concatenation)
    ends = concatenation.cumulative_sizes
    number = bisect.bisect_right(ends, key)
    if number == 0:
        return number, key
    return number, key - ends[number - 1]


def innermost_datasets(dataset: Any) -> Iterator[Any]:
    """Yield every dataset behind any `Subset` and `ConcatDataset`."""
    dataset = without_subsets(dataset)
    if _is_concatenation(dataset):
        for part in dataset.datasets:
            yield from innermost_datasets(part)
    elif dataset is not None:
        yield dataset


def as_indices(keys: Any) -> Indices | None:
    """Return keys as a flat array of integers, or None if they are anything else."""
    if isinstance(keys, torch.Tensor):
        keys = keys.cpu()
    array = np.asarray(keys)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        return None
    return array.astype(np.int64)


def group_by_innermost(dataset: Any, keys: Sequence[Any] | Indices | None) -> Iterator[Group]:
    """Yield the samples with these keys, grouped by innermost dataset. Those that cannot be followed are left out.

    Unlike `innermost`, it also looks through a user's wrapper around one `Subset` of the same length, which is the
    usual way to give a split its own transform.
    """
    indices = as_indices(keys)
    if indices is not None and len(indices):
        yield from _groups(dataset, indices, indices)


def _groups(dataset: Any, inner: Indices, outer: Indices) -> Iterator[Group]:
    size = length(dataset)
    if not size:
        return
    inner = inner % size
    if _is_subset(dataset):
        indices = as_indices(dataset.indices)
        if indices is not None:
            yield from _groups(dataset.dataset, indices[inner], outer)
    elif _is_concatenation(dataset):
        yield from _groups_of_parts(dataset, inner, outer)
    else:
        subsets = [held for held in getattr(dataset, "__dict__", {}).values() if _is_subset(held)]
        if len(subsets) == 1 and length(subsets[0]) == size:
            yield from _groups(subsets[0], inner, outer)
        else:
            yield Group(dataset, inner, outer)


def _groups_of_parts(concatenation: Any, inner: Indices, outer: Indices) -> Iterator[Group]:
    """Yield the groups of a `ConcatDataset`. Once sorted, the indices of each part are one slice."""
    order = np.argsort(inner, kind="stable")
    inner = inner[order]
    outer = outer[order]
    starts = [0, *concatenation.cumulative_sizes]
    cuts = np.searchsorted(inner, starts)
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        own = slice(cuts[number], cuts[number + 1])
        yield from _groups(concatenation.datasets[number], inner[own] - starts[number], outer[own])


def layers(dataset: Any) -> Iterator[Layer]:
    """Yield a dataset and then each one that it is a selection of. Subclasses of `Subset` count too."""
    keys: Sequence[Any] = range(len(dataset))
    while True:
        yield Layer(dataset, keys)
        order = row_order(dataset)
        if order is not None:
            keys = order[list(keys)].tolist()
            dataset = copy.copy(dataset)
            dataset._indices = None
            yield Layer(dataset, keys)
        if not isinstance(dataset, Subset):
            return
        indices = plain_key(dataset.indices)
        keys = [plain_key(indices[key]) for key in keys]
        dataset = dataset.dataset


def row_order(dataset: Any) -> np.ndarray[Any, Any] | None:
    """Return the rows that a shuffle, a select or a split of a Hugging Face table picks. It is None for all else."""
    if not is_table(dataset) or dataset._indices is None:
        return None
    order: np.ndarray[Any, Any] = dataset._indices.column(0).to_numpy()
    return order


def whole_and_split(dataset: Any) -> tuple[Any, int | None]:
    """Return the dataset behind any `Subset` or subclass of it, and a checksum of the indices that they pick.

    The checksum is None where there is no `Subset`. Stored reports depend on its value.
    """
    split = None
    while isinstance(dataset, Subset):
        keys = np.asarray(dataset.indices)
        if keys.dtype.kind in "iu":
            data = keys.astype("<i8").tobytes()
        else:
            data = repr(keys.tolist()).encode()
        split = zlib.crc32(data, split or 0)
        dataset = dataset.dataset
    return dataset, split
