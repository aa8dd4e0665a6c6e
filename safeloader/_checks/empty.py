"""`no-batches`: a dataset with no samples, and an epoch that ends before its first batch."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, ConcatDataset, DistributedSampler, IterableDataset, Subset, get_worker_info

from .._core.datasets import inherits, length
from .._core.findings import Finding
from .._core.log import is_distributed
from .._core.text import brief, count
from .._core.user_code import may_fail
from .samplers import LoaderSetup, attribute_of, dataset_name

_MOST_FACTS = 4
_ENDINGS_OF_A_PATHS_NAME = ("root", "dir", "directory", "folder", "path")
_LOOK_AT_THE_LISTING = "check the path, the pattern and any filter from which it lists its samples"
_KEEP_THE_BATCH = "pass drop_last=False, or lower batch_size"


def _warning(problem: str, advice: str, *details: str) -> Finding:
    return Finding("no-batches", problem, "warning", details=details, help=(advice,))


def no_batches(setup: LoaderSetup, had_batches: bool) -> Finding | None:
    """Return the warning for an epoch that had no batch, or None if the other ranks or workers may have had them all.

    `had_batches` says whether an earlier epoch of the loader had any.
    """
    if _may_be_an_empty_shard(setup):
        return None
    if isinstance(setup.dataset, IterableDataset):
        return _empty_stream(setup, had_batches)
    if length(setup.dataset) == 0:
        return empty_dataset(setup.dataset)
    finding = _only_batch_dropped(setup)
    if finding is None:
        return _empty_sampler(setup)
    return finding


def _may_be_an_empty_shard(setup: LoaderSetup) -> bool:
    """Return True if this loader reads one share of the data, and the shares need not be equal."""
    if get_worker_info() is not None:
        return True
    sampler = setup.samplers[-1]
    if inherits(sampler, DistributedSampler, "__iter__"):
        return False
    shares = [
        attribute_of(holder, name) for holder in (sampler, setup.dataset) for name in ("num_replicas", "world_size")
    ]
    return _has_other_ranks() or any(type(number) is int and number > 1 for number in shares)


def _has_other_ranks() -> bool:
    if is_distributed():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


def empty_dataset(dataset: Any) -> Finding:
    """Return the warning for a dataset of length 0. It names the innermost one that is empty."""
    while isinstance(dataset, Subset):
        size = length(dataset.dataset)
        if size != 0:
            problem = f"{dataset_name(dataset)} is empty: its indices pick no sample"
            if size is not None:
                problem += f" of the {size:,}"
            return _warning(problem, "check the sizes of the split, or the filter that chose the indices")
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset):
        parts = ", ".join(dict.fromkeys(map(dataset_name, dataset.datasets)))
        return _warning(f"{type(dataset).__name__} is empty, as are all its parts ({parts})", _LOOK_AT_THE_LISTING)
    facts = _facts_about(dataset)
    return _warning(f"the dataset is empty: {type(dataset).__name__} has length 0", _LOOK_AT_THE_LISTING, *facts)


def _facts_about(dataset: Any) -> list[str]:
    """Return a line for each path that a dataset holds, and for each of its lists that is empty."""
    facts = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_named_as_a_path = type(value) is str and name.lower().endswith(_ENDINGS_OF_A_PATHS_NAME)
        if isinstance(value, pathlib.Path) or is_named_as_a_path:
            facts.append(f"dataset.{name} is {brief(str(value))}{_what_is_at(str(value))}")
        elif type(value) is list and not value:
            facts.append(f"dataset.{name} is an empty list")
    return facts[:_MOST_FACTS]


def _what_is_at(path: str) -> str:
    """Return the end of a sentence about a path: that it is missing, or the name of something in that folder."""
    if "://" in path:
        return ""
    if not os.path.exists(path):
        return ", which does not exist"
    try:
        with os.scandir(path) as entries:
            first = next(entries, None)
    except OSError:  # It is a file, or may not be read.
        return ""
    if first is None:
        return ", an empty folder"
    return f", a folder with entries such as {brief(first.name)}"


def _dropping_sampler(setup: LoaderSetup) -> Any:
    """Return the stock `BatchSampler` that drops a short batch, if the loader has one."""
    for sampler in setup.samplers:
        if inherits(sampler, BatchSampler, "__iter__") and sampler.drop_last:
            return sampler
    return None


def _only_batch_dropped(setup: LoaderSetup) -> Finding | None:
    """Return the warning if `drop_last` has dropped the only batch of a map-style dataset."""
    batches = _dropping_sampler(setup)
    if batches is None:
        return None
    drawn = length(batches.sampler)
    if not drawn or drawn >= batches.batch_size:
        return None
    source = f"{dataset_name(setup.dataset)} has"
    if drawn != length(setup.dataset):
        source = f"{type(batches.sampler).__name__} draws"
    problem = (
        f"the epoch has no batch: {source} {count(drawn, 'sample')}, fewer than batch_size={batches.batch_size}, "
        "and drop_last=True drops them"
    )
    return _warning(problem, _KEEP_THE_BATCH)


def _empty_stream(setup: LoaderSetup, had_batches: bool) -> Finding:
    """Return the warning for a stream that has not filled one batch."""
    name = type(setup.dataset).__name__
    if had_batches:
        problem = f"the epoch has no batch: {name} gave batches in an earlier epoch, and gives none now"
        return _warning(problem, "a generator or an open file can be read only once: make it anew in __iter__")
    batches = _dropping_sampler(setup)
    if batches is None:
        return _warning(
            f"the dataset is empty: {name} yields no sample", _LOOK_AT_THE_LISTING, *_facts_about(setup.dataset)
        )
    share = f"fewer than batch_size={batches.batch_size} samples"
    if setup.workers > 1:
        share += f" in each of the {setup.workers} workers"
    return _warning(f"the epoch has no batch: {name} yields {share}, and drop_last=True drops them", _KEEP_THE_BATCH)


def _empty_sampler(setup: LoaderSetup) -> Finding:
    """Return the warning for a sampler that has yielded nothing, though the dataset has samples."""
    culprit = setup.samplers[0]
    if inherits(culprit, BatchSampler, "__iter__"):
        culprit = setup.samplers[1]
    problem = f"the epoch has no batch: the sampler ({type(culprit).__name__}) yields none"
    with may_fail():  # The user's dataset need not have a length.
        problem += f", though {dataset_name(setup.dataset)} has {count(len(setup.dataset), 'sample')}"
    if isinstance(culprit, Iterator):
        return _warning(problem, "an iterator can be read only once: pass a list, or a Sampler")
    if attribute_of(culprit, "drop_last") is True:
        return _warning(f"{problem}; it has drop_last=True", _KEEP_THE_BATCH)
    return _warning(problem, "check the indices and the sizes from which the sampler was built")
