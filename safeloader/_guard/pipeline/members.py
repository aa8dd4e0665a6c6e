"""Which samples and classes a loader can draw, in a form that can be compared with another's. Nothing is loaded."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.datasets import is_table, length, spread
from ..._core.listing import is_a_folder, listing_of
from ..._core.unwrap import Group, Indices, as_indices, group_by_innermost, row_order

Numbering = dict[Any, Any]  # the label of each class, by its name

_MOST_OPENED_DATASETS = 32  # of more, we do not look at the files or the rows
_FINGERPRINTED_ROWS = 8
_VALUES_PER_ROW = 4096
_MOST_LABELLED_FILES = 20_000

_numbers = itertools.count(1)
_number_of: Any = WeakIdKeyDictionary()  # `id` will not do, since a new dataset may get that of a dead one


class Members(NamedTuple):
    """A number for each sample that a loader can draw, which is equal for the same sample of another loader."""

    by_object: Indices  # from its index in its dataset
    by_content: Indices | None  # from its file, or its index among equal rows. None for a dataset of many parts.
    reuses_files: bool  # many samples are cut from each file


def members_of(dataset: Any, keys: Indices | None) -> Members | None:
    """Return the numbers of the samples with these keys, or None if the samples cannot be told."""
    first_groups: list[Group] = []
    by_object = []
    for group in group_by_innermost(dataset, keys):
        by_object.append(_by_object(group))
        if len(first_groups) <= _MOST_OPENED_DATASETS:
            first_groups.append(group)
    if not first_groups:
        return None
    if len(first_groups) > _MOST_OPENED_DATASETS:
        return Members(np.concatenate(by_object), None, False)

    of_groups = []
    has_files = False
    for group in first_groups:
        by_file = _by_file(group)
        if by_file is None:
            of_groups.append(_by_rows(group))
        else:
            of_groups.append(by_file)
            has_files = True
    by_content = np.concatenate(of_groups)
    reuses_files = has_files and 2 * len(np.unique(by_content)) < len(by_content)
    return Members(np.concatenate(by_object), by_content, reuses_files)


def _by_object(group: Group) -> Indices:
    """Number the samples so that they equal only those of this very dataset object."""
    try:
        number = _number_of.setdefault(group.dataset, next(_numbers))
    except TypeError:  # a list has no weak references
        number = -id(group.dataset)
    return group.inner + _offset((number, length(group.dataset)))


def _by_rows(group: Group) -> Indices:
    """Number the samples so that they equal those of any dataset with the same rows."""
    fingerprint = fingerprint_of(group.dataset)
    if fingerprint is None:
        return _by_object(group)
    return stored_rows(group) + _offset(fingerprint)


def _by_file(group: Group) -> Indices | None:
    """Number the samples by their files, if the dataset lists them."""
    listing = listing_of(group.dataset)
    if listing is None:
        return None
    paths = map(os.path.abspath, map(listing.path, group.inner.tolist()))
    return np.fromiter(map(hash, paths), np.int64, len(group.inner))


def _offset(identity: Hashable) -> int:
    """Return the number of a dataset's first sample. It is far from any other dataset's."""
    return hash(repr(identity)) >> 2


def stored_rows(group: Group) -> Indices:
    """Return the samples' rows in storage. Those of a table differ after a shuffle, a select or a split."""
    order = row_order(group.dataset)
    if order is None:
        return group.inner
    return order.astype(np.int64)[group.inner]


def draws_all(sampler: Any, dataset: Any) -> bool:
    """Return True for a sampler of torch's that may draw any sample of this dataset."""
    is_known = isinstance(sampler, (data.SequentialSampler, data.RandomSampler))
    if not is_known and type(sampler) is not data.DistributedSampler:
        return False
    drawn_from = vars(sampler).get("data_source", vars(sampler).get("dataset"))
    return bool(length(dataset)) and length(drawn_from) == length(dataset)


def drawable_keys(sampler: Any, dataset: Any) -> Indices | None:
    """Return the keys that a sampler may draw, or None if that is not known."""
    if draws_all(sampler, dataset):
        return np.arange(len(dataset))
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().numpy()
    if type(sampler) is data.SubsetRandomSampler:
        return as_indices(sampler.indices)
    return None


def fingerprint_of(dataset: Any) -> tuple[int, ...] | None:
    """Return numbers that are equal for datasets with the same rows, in any process, or None if there are none.

    Programs make a dataset twice in order to give each split its own transform.
    """
    if is_table(dataset):
        size = dataset.data.num_rows
        rows = [ascii(dataset.data.slice(row, 1).to_pylist()).encode() for row in spread(size, _FINGERPRINTED_ROWS)]
    else:
        arrays = _arrays_of(dataset)
        if not arrays:
            return None
        size = len(arrays[0])
        rows = [_row_as_bytes(arrays, row) for row in spread(size, _FINGERPRINTED_ROWS)]
    if len(set(rows)) < len(rows):  # rows that repeat may as well be another dataset's
        return None
    return size, *map(zlib.crc32, rows)


def _arrays_of(dataset: Any) -> Sequence[Any]:
    """Return the arrays in memory that hold a row for each sample, if they tell this dataset from others."""
    arrays: Sequence[Any]
    if type(dataset) is data.TensorDataset:
        arrays = dataset.tensors
    else:
        arrays = [getattr(dataset, "__dict__", {}).get("data")]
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


def numbering_of(dataset: Any) -> Numbering | None:
    """Return the label that the dataset gives each class, or None if that cannot be told."""
    attributes = getattr(dataset, "__dict__", {})
    if attributes.get("target_transform") is not None:
        return None
    if is_a_folder(dataset):  # a program may renumber `samples`, and leave `class_to_idx` as it was
        return _numbering_of_a_folder(dataset)
    is_a_changed_folder = hasattr(dataset, "find_classes")  # its `__getitem__` is overridden, and may renumber
    numbering = attributes.get("class_to_idx", attributes.get("label2id"))
    if is_a_changed_folder or not isinstance(numbering, dict):
        return None
    return dict(numbering)


def _numbering_of_a_folder(dataset: Any) -> Numbering:
    root = os.path.join(dataset.root, "")
    samples = dataset.samples
    numbering = {}
    for index in spread(len(samples), _MOST_LABELLED_FILES):
        path, label = samples[index]
        folder, _, _ = str(path).removeprefix(root).partition(os.sep)
        numbering[folder] = label
    return numbering
