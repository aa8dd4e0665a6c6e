"""Which samples a loader can draw, in a form that can be compared with another loader's. Nothing is loaded."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..._core.datasets import inherits, is_plain_subset, is_table, length, spread
from ..._core.listing import Listing, listing_of

Indices = np.ndarray[Any, Any]


class Part(NamedTuple):
    """Some samples of one innermost dataset."""

    base: Hashable  # equal for two datasets that hold the same rows
    is_portable: bool  # `base` means the same in another process
    listing: Listing | None
    inner: Indices
    outer: Indices  # the loader's own indices

    def identities(self) -> Indices:
        """A number for each sample: from its file, or else from its place."""
        if self.listing is not None:
            paths = map(os.path.abspath, map(self.listing.path, self.inner.tolist()))
            return np.fromiter(map(hash, paths), np.int64, len(self.inner))
        return self.inner + (hash(self.base) >> 2)


def reach(sampler: Any, dataset: Any) -> Indices | None:
    """None for a sampler that is not known."""
    if isinstance(sampler, (data.SequentialSampler, data.RandomSampler)) or type(sampler) is data.DistributedSampler:
        drawn_from = vars(sampler).get("data_source", vars(sampler).get("dataset"))
        return np.arange(size) if (size := length(dataset)) and length(drawn_from) == size else None
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().numpy()
    return _as_indices(sampler.indices) if type(sampler) is data.SubsetRandomSampler else None


def _as_indices(keys: Any) -> Indices | None:
    array = np.asarray(keys.cpu() if isinstance(keys, torch.Tensor) else keys)
    return array.astype(np.int64) if array.ndim == 1 and array.dtype.kind in "iu" else None


def parts_of(dataset: Any, keys: Sequence[Any] | Indices | None, outer: Indices | None = None) -> list[Part]:
    """Empty if they cannot be told."""
    inner = None if keys is None else _as_indices(keys)
    if inner is None or not (size := length(dataset)) or not len(inner):
        return []
    outer, inner = inner if outer is None else outer, inner % size
    if is_plain_subset(dataset):
        indices = _as_indices(dataset.indices)
        return [] if indices is None else parts_of(dataset.dataset, indices[inner], outer)
    if inherits(dataset, data.ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        masks = [(inner >= start) & (inner < stop) for start, stop in itertools.pairwise(starts)]
        pieces = zip(dataset.datasets, starts, masks)
        return [part for each, start, mask in pieces for part in parts_of(each, inner[mask] - start, outer[mask])]
    subsets = [each for each in getattr(dataset, "__dict__", {}).values() if is_plain_subset(each)]
    if len(subsets) == 1 and length(subsets[0]) == size:  # a wrapper that gives a split its own transform
        return parts_of(subsets[0], inner, outer)
    if is_table(dataset) and dataset._indices is not None:  # a shuffle, a select or a split
        inner = dataset._indices.column(0).to_numpy().astype(np.int64)[inner]
    content: Any = _content(dataset)
    return [
        Part(content or (id(dataset), id(type(dataset)), size), content is not None, listing_of(dataset), inner, outer)
    ]


def _content(dataset: Any) -> Hashable | None:
    """Programs make a dataset twice in order to give each split its own transform."""
    if is_table(dataset):
        rows = [ascii(dataset.data.slice(row, 1).to_pylist()).encode() for row in spread(dataset.data.num_rows, 8)]
        return (dataset.data.num_rows, *map(zlib.crc32, rows)) if len(set(rows)) == len(rows) else None
    held = getattr(dataset, "__dict__", {})
    arrays: Any = held["tensors"] if type(dataset) is data.TensorDataset else [held.get("data")]
    if not arrays or not all(type(each) in (np.ndarray, torch.Tensor) and each.ndim for each in arrays):
        return None
    if len(arrays[0]) != length(dataset) or not all(getattr(each, "is_cpu", True) for each in arrays):
        return None
    rows = [
        ascii([each[row].reshape(-1)[:4096].tolist() for each in arrays]).encode() for row in spread(len(arrays[0]), 8)
    ]
    # A dataset of bare row numbers says nothing of what they number.
    is_telling = len(set(rows)) == len(rows) and any(each.ndim > 1 for each in arrays)
    return (len(arrays[0]), *map(zlib.crc32, rows)) if is_telling else None


def identities(parts: Sequence[Part]) -> Indices:
    return np.concatenate([np.empty(0, np.int64), *(part.identities() for part in parts)])


def bases_of(dataset: Any) -> list[Any]:
    """The datasets behind any `Subset` and `ConcatDataset`."""
    if is_plain_subset(dataset):
        return bases_of(dataset.dataset)
    if inherits(dataset, data.ConcatDataset):
        return [base for each in dataset.datasets[:16] for base in bases_of(each)]
    return [] if dataset is None else [dataset]
