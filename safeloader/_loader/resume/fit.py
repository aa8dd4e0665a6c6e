"""Whether a saved state fits a loader, and which ranks can tell."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..._checks.samplers import attribute_of
from ..._core import log
from ..._core.datasets import length
from ..._core.randomness import random_state_kept
from ..._core.user_code import may_fail
from ..trainers import samplers_of
from .saved import SavedState


class Shape(NamedTuple):
    """The facts about a loader that a state must share with it."""

    rank: int
    ranks: int
    dataset_length: int | None
    batch_size: int | None
    length: int | None
    is_sharded: bool  # True if a sampler takes this rank's share of a dataset that all ranks hold


def number_of_batches(sampler: Any) -> int | None:
    with may_fail(), random_state_kept(sampler):  # The user's batch sampler may shuffle in order to count, or raise.
        return length(sampler)
    return None


def _number_of_samples(dataset: Any) -> int | None:
    with may_fail():  # The user's `__len__` may raise, and torch need not have called it.
        return length(dataset)
    return None


def shape_of(loader: DataLoader[Any]) -> Shape:
    samplers = samplers_of(loader)
    batch_size = None
    for sampler in samplers:
        size = attribute_of(sampler, "batch_size")
        if type(size) is int:
            batch_size = size
    share = _samplers_share(samplers)
    rank, ranks = share or _process_share()
    if isinstance(loader.dataset, IterableDataset):
        return Shape(rank, ranks, None, batch_size, None, is_sharded=False)
    samples = _number_of_samples(loader.dataset)
    return Shape(rank, ranks, samples, batch_size, number_of_batches(samplers[0]), share is not None)


def _samplers_share(samplers: list[Any]) -> tuple[int, int] | None:
    """Return the rank and the number of ranks that a sampler was given, if there are several."""
    for sampler in samplers:
        rank = attribute_of(sampler, "rank")
        ranks = attribute_of(sampler, "num_replicas")
        if ranks is None:
            ranks = attribute_of(sampler, "world_size")
        if type(rank) is int and type(ranks) is int and 0 <= rank < ranks and ranks > 1:
            return rank, ranks
    return None


def _process_share() -> tuple[int, int]:
    rank = log.rank() or 0
    if log.is_distributed():
        return rank, torch.distributed.get_world_size()
    ranks = os.environ.get("WORLD_SIZE", "")
    if ranks.isdecimal():
        return rank, int(ranks)
    return rank, 1


def misfit_for_all_ranks(saved: SavedState, shape: Shape) -> str | None:
    """Return a reason to begin the epoch anew that every rank finds alike, if there is one."""
    if not saved.is_counted:
        return "the state has no position: a trainer iterated a copy of the loader, or its class has its own iterator"
    if saved.ranks != shape.ranks:
        return _changed("the number of ranks", saved.ranks, shape.ranks)
    if saved.batch_size != shape.batch_size:
        return _changed("the batch size", saved.batch_size, shape.batch_size)
    if shape.ranks == 1:
        return misfit_in_length(saved, shape)
    if shape.is_sharded and saved.dataset_length != shape.dataset_length:
        return misfit_in_length(saved, shape)
    return None


def misfit_in_length(saved: SavedState, shape: Shape) -> str | None:
    """Return how the lengths differ, if they do. Those of two ranks may differ with nothing amiss."""
    if saved.dataset_length != shape.dataset_length:
        return _changed("the dataset's length", saved.dataset_length, shape.dataset_length)
    if saved.length != shape.length:
        return _changed("the number of batches in an epoch", saved.length, shape.length)
    return None


def _changed(what: str, saved: int | None, present: int | None) -> str:
    return f"{what} was {_number(saved)} when the state was saved, and is {_number(present)} now"


def _number(value: int | None) -> str:
    if value is None:
        return "None"
    return f"{value:,}"
