"""Which samples are shown, and which of them share a batch. It runs the sampler, so its state must be kept."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._core.datasets import length, plain_key, spread
from .._core.text import error_text
from .._inspect.given import LONGEST_PERMUTATION, Given, size_of_permutation
from .._inspect.untouched import is_one_shot
from .._loader.trainers import samplers_of


class Choice(NamedTuple):
    """The keys to load, batch by batch. Where no batches are made, they are one group. A stream's are positions."""

    groups: list[list[Any]]
    full_size: int | None = None  # of the loader's first batch
    notes: tuple[str, ...] = ()


def choose(given: Given, keys: list[Any] | None, count: int) -> Choice:
    """Return the keys that the user has asked for, or else the first that the loader draws, or else a spread."""
    if keys is not None:
        return _in_batches(given, keys)
    if given.is_stream:
        return _in_batches(given, list(range(count)))
    try:
        if given.loader is None:
            return _spread(given, count)
        return _drawn(given, count)
    except Exception as error:
        note = f"no samples could be drawn, so the first are shown: {error_text(error)}"
        return _in_batches(given, list(range(count)), note)


def _in_batches(given: Given, keys: list[Any], *notes: str) -> Choice:
    size = given.batch_size
    if size is None:
        return Choice([keys], None, notes)
    return Choice([keys[start : start + size] for start in range(0, len(keys), size)], size, notes)


def _spread(given: Given, count: int, *notes: str) -> Choice:
    size = length(given.dataset)
    if size is None:
        return _in_batches(given, list(range(count)), *notes)
    return _in_batches(given, spread(size, count)[:count], *notes)


def _drawn(given: Given, count: int) -> Choice:
    samplers = samplers_of(given.loader)
    if any(map(is_one_shot, samplers)):
        return _spread(given, count, "the sampler is an iterator, which a look would use up, so it was not asked")

    population = size_of_permutation(given, samplers)
    if population > LONGEST_PERMUTATION:
        keys = random.Random(torch.initial_seed()).sample(range(population), min(count, population))
        note = f"these are drawn at random, as the sampler would, but without shuffling all {population:,} samples"
        return _in_batches(given, keys, note)

    draws = iter(samplers[0])
    # A loader draws its workers' seed at this point. With that draw, these are the samples that it would give next.
    torch.empty((), dtype=torch.int64).random_(generator=given.loader.generator)
    if given.is_batched:
        return _first_batches(draws, count)
    first = [plain_key(key) for key in itertools.islice(draws, 1)]
    if first and type(first[0]) is list:  # The dataset is asked for a whole batch at once.
        return Choice([[first[0][:count]]], len(first[0]))
    return Choice([first + [plain_key(key) for key in itertools.islice(draws, count - 1)]])


def _first_batches(draws: Iterator[Any], count: int) -> Choice:
    groups = []
    full_size = None
    missing = count
    for batch in itertools.islice(draws, count):
        keys = plain_key(list(batch))
        if full_size is None:
            full_size = len(keys)
        groups.append(keys[:missing])
        missing -= len(groups[-1])
        if not missing:
            break
    return Choice(groups, full_size)
