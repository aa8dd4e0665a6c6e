"""The keys that a profile loads."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from .._core.datasets import length
from .._inspect.given import LONGEST_PERMUTATION, Given, size_of_permutation
from .._inspect.untouched import is_one_shot
from .._loader.trainers import samplers_of


class Keys:
    """A sampler that yields what the loader's own does, epoch after epoch.

    Each measurement goes on where the last one stopped, so that none is flattered by files that another has read.
    """

    def __init__(self, given: Given) -> None:
        self.notes: list[str] = []
        self._given = given
        self._sampler = self._choose_sampler()
        self._epoch: Iterator[Any] = iter(())
        self._batches = 0
        self._samples = 0

    @property
    def samples_per_batch(self) -> float:
        """The mean size of the batches so far."""
        return max(self._samples, 1) / max(self._batches, 1)

    def __iter__(self) -> Iterator[Any]:
        while True:
            drawn = self._draw()
            if not drawn:
                return
            yield drawn[0]

    def _draw(self) -> list[Any]:
        """Return a list with the sampler's next item. It is empty only if a new epoch has none."""
        drawn = list(itertools.islice(self._epoch, 1))
        if not drawn:
            self._epoch = iter(self._sampler)
            drawn = list(itertools.islice(self._epoch, 1))
        for keys in drawn:
            self._batches += 1
            self._samples += self._size_of(keys)
        return drawn

    def _size_of(self, keys: Any) -> int:
        if self._given.is_batched or type(keys) is list:
            return length(keys) or self._given.batch_size or 1
        return 1

    def _choose_sampler(self) -> Iterable[Any]:
        samplers = samplers_of(self._given.loader)
        if any(map(is_one_shot, samplers)):
            self.notes.append("the sampler is an iterator, which a profile would use up, so random keys were used")
            return self._at_random(length(self._given.dataset) or 0)
        population = size_of_permutation(self._given, samplers)
        if population > LONGEST_PERMUTATION:  # Shuffling them all could take longer than the profile may.
            return self._at_random(population)
        outermost: Iterable[Any] = samplers[0]
        return outermost

    def _at_random(self, population: int) -> Iterator[Any]:
        generator = random.Random(0)
        while population:
            if self._given.is_batched:
                yield [generator.randrange(population) for _ in range(self._given.batch_size or 1)]
            else:
                yield generator.randrange(population)
