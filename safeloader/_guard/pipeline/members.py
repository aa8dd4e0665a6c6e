"""Which samples a loader can draw, in a form that can be compared with another loader's. Nothing is loaded."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.datasets import inherits, is_plain_subset, is_table, length, spread
from ..._core.listing import listing_of

Indices = np.ndarray[Any, Any]

_MOST_OPENED_PARTS = 32  # of more, we do not look at the files or the rows
_MOST_BASES = 16
_ROWS, _VALUES_PER_ROW = 8, 4096
_numbers = itertools.count(1)
_number_of: Any = WeakIdKeyDictionary()  # `id` will not do, since a new dataset may get that of a dead one


class Part(NamedTuple):
    """Some samples of one innermost dataset. It holds that dataset, and so must not be kept."""

    dataset: Any
    inner: Indices
    outer: Indices  # the loader's own indices

    def rows(self) -> Indices:
        """Return the samples' rows in storage. Those of a table differ after a shuffle, a select or a split."""
        if is_table(self.dataset) and self.dataset._indices is not None:
            return self.dataset._indices.column(0).to_numpy().astype(np.int64)[self.inner]  # type: ignore[no-any-return]
        return self.inner


class Members(NamedTuple):
    """A number for each sample that a loader can draw, which is equal for the same sample of another loader."""

    by_object: Indices  # from its place in its dataset
    by_content: Indices | None  # from its file, or its place among equal rows. None for a dataset of many parts.
    reuses_files: bool  # many samples are cut from each file


def members_of(dataset: Any, keys: Indices | None) -> Members | None:
    """Return None if the samples cannot be told."""
    first_parts: list[Part] = []
    by_object = []
    for part in parts_of(dataset, keys):
        by_object.append(_by_object(part))
        if len(first_parts) <= _MOST_OPENED_PARTS:
            first_parts.append(part)
    if not first_parts:
        return None
    if len(first_parts) > _MOST_OPENED_PARTS:
        return Members(np.concatenate(by_object), None, False)

    by_file = [_by_file(part) for part in first_parts]
    by_content = np.concatenate(
        [_by_rows(part) if files is None else files for part, files in zip(first_parts, by_file)]
    )
    has_files = any(files is not None for files in by_file)
    reuses_files = has_files and 2 * len(np.unique(by_content)) < len(by_content)
    return Members(np.concatenate(by_object), by_content, reuses_files)


def _by_object(part: Part) -> Indices:
    try:
        number = _number_of.setdefault(part.dataset, next(_numbers))
    except TypeError:  # a list has no weak references
        number = -id(part.dataset)
    return part.inner + _offset((number, length(part.dataset)))


def _by_rows(part: Part) -> Indices:
    content = content_of(part.dataset)
    if content is None:
        return _by_object(part)
    return part.rows() + _offset(content)


def _by_file(part: Part) -> Indices | None:
    listing = listing_of(part.dataset)
    if listing is None:
        return None
    paths = map(os.path.abspath, map(listing.path, part.inner.tolist()))
    return np.fromiter(map(hash, paths), np.int64, len(part.inner))


def _offset(base: Hashable) -> int:
    """Return the number of a dataset's first sample. It is far from any other dataset's."""
    return hash(repr(base)) >> 2


def draws_all(sampler: Any, dataset: Any) -> bool:
    """Return True for a sampler of torch's that may draw any sample of this dataset."""
    is_known = isinstance(sampler, (data.SequentialSampler, data.RandomSampler))
    if not is_known and type(sampler) is not data.DistributedSampler:
        return False
    drawn_from = vars(sampler).get("data_source", vars(sampler).get("dataset"))
    return bool(length(dataset)) and length(drawn_from) == length(dataset)


def reach(sampler: Any, dataset: Any) -> Indices | None:
    """Return the keys that a sampler may draw, or None if that is not known."""
    if draws_all(sampler, dataset):
        return np.arange(len(dataset))
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().numpy()
    if type(sampler) is data.SubsetRandomSampler:
        return _as_indices(sampler.indices)
    return None


def _as_indices(keys: Any) -> Indices | None:
    array = np.asarray(keys.cpu() if isinstance(keys, torch.Tensor) else keys)
    return array.astype(np.int64) if array.ndim == 1 and array.dtype.kind in "iu" else None


def parts_of(dataset: Any, keys: Sequence[Any] | Indices | None, outer: Indices | None = None) -> Iterator[Part]:
    """Yield the samples with these keys, by their innermost dataset. Those that cannot be told are left out."""
    inner = None if keys is None else _as_indices(keys)
    size = length(dataset)
    if inner is None or not size or not len(inner):
        return
    if outer is None:
        outer = inner
    inner = inner % size
    if is_plain_subset(dataset):
        indices = _as_indices(dataset.indices)
        if indices is not None:
            yield from parts_of(dataset.dataset, indices[inner], outer)
    elif inherits(dataset, data.ConcatDataset):
        yield from _parts_of_concatenation(dataset, inner, outer)
    else:
        subsets = [each for each in getattr(dataset, "__dict__", {}).values() if is_plain_subset(each)]
        if len(subsets) == 1 and length(subsets[0]) == size:  # a wrapper that gives a split its own transform
            yield from parts_of(subsets[0], inner, outer)
        else:
            yield Part(dataset, inner, outer)


def _parts_of_concatenation(dataset: Any, inner: Indices, outer: Indices) -> Iterator[Part]:
    order = np.argsort(inner, kind="stable")
    inner, outer = inner[order], outer[order]
    starts = [0, *dataset.cumulative_sizes]
    cuts = np.searchsorted(inner, starts)
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        own = slice(cuts[number], cuts[number + 1])
        yield from parts_of(dataset.datasets[number], inner[own] - starts[number], outer[own])


def content_of(dataset: Any) -> tuple[int, ...] | None:
    """Return a fingerprint that is equal for datasets with the same rows, in any process, or None if there is none.

    Programs make a dataset twice in order to give each split its own transform.
    """
    if is_table(dataset):
        size = dataset.data.num_rows
        rows = [ascii(dataset.data.slice(row, 1).to_pylist()).encode() for row in spread(size, _ROWS)]
    else:
        arrays = _arrays_of(dataset)
        if not arrays:
            return None
        size = len(arrays[0])
        rows = [_row_as_bytes(arrays, row) for row in spread(size, _ROWS)]
    if len(set(rows)) < len(rows):
        return None
    return size, *map(zlib.crc32, rows)


def _arrays_of(dataset: Any) -> Sequence[Any]:
    """Return the arrays in memory that hold a row for each sample, if they tell this dataset from others."""
    held = getattr(dataset, "__dict__", {})
    arrays: Sequence[Any] = held["tensors"] if type(dataset) is data.TensorDataset else [held.get("data")]
    for array in arrays:
        if type(array) not in (np.ndarray, torch.Tensor) or not array.ndim or not getattr(array, "is_cpu", True):
            return []
    # A dataset of bare row numbers says nothing of what they number.
    if all(array.ndim == 1 for array in arrays) or len(arrays[0]) != length(dataset):
        return []
    return arrays


def _row_as_bytes(arrays: Sequence[Any], row: int) -> bytes:
    pieces = []
    for array in arrays:
        values = array[row].reshape(-1)[:_VALUES_PER_ROW].tolist()
        if set(map(type, values)) == {float}:  # the text of a float takes long to make
            pieces.append(np.array(values, np.float64).tobytes())
        else:
            pieces.append(ascii(values).encode())
    return b"".join(pieces)


def bases_of(dataset: Any) -> list[Any]:
    """Return the first few datasets behind any `Subset` and `ConcatDataset`."""
    return list(itertools.islice(_bases(dataset), _MOST_BASES))


def _bases(dataset: Any) -> Iterator[Any]:
    if is_plain_subset(dataset):
        yield from _bases(dataset.dataset)
    elif inherits(dataset, data.ConcatDataset):
        for part in dataset.datasets:
            yield from _bases(part)
    elif dataset is not None:
        yield dataset
