"""Keys from which to refill a batch that has no good sample. They come from a copy of the loader's own sampler."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from typing import Any

from .._datasets import plain_key
from .._randomness import random_state_kept
from . import compat

_FARTHEST = 4096  # batches
_MOST_KEYS = 1 << 18


class _WithoutDataset(pickle.Pickler):
    dataset: Any

    def persistent_id(self, value: Any) -> Any:
        return "dataset" if value is self.dataset else None


class _WithDataset(pickle.Unpickler):
    dataset: Any

    def persistent_load(self, name: Any) -> Any:
        return self.dataset


def pickled_sampler() -> bytes | None:
    """The sampler of the iterator that is now spawning workers, if it can be pickled."""
    iterator = compat.starting_iterator()
    file = io.BytesIO()
    try:
        pickler = _WithoutDataset(file)
        pickler.dataset = iterator._dataset
        pickler.dump(iterator._index_sampler)
    except Exception:
        return None
    return file.getvalue()


class Neighbours:
    """Looks along a copy of the sampler and of its generator, so that the order of every epoch is untouched."""

    def __init__(self, dataset: Any, batched: bool, pickled: bytes | None) -> None:
        self._dataset, self._batched, self._pickled = dataset, batched, pickled
        self._sampler = None if pickled else getattr(compat.starting_iterator(), "_index_sampler", None)
        self._drawn: list[list[Any]] | None = None

    def batches(self, besides: list[Any]) -> list[list[Any]]:
        """The sampler's first few batches, and then single keys ever farther on, to get past a run of bad ones."""
        if self._drawn is None:
            try:
                with random_state_kept():
                    most = max(8, min(_FARTHEST, _MOST_KEYS // max(len(besides), 1)))
                    drawn = itertools.islice(self._copy(), most)
                    self._drawn = [plain_key(list(keys) if self._batched else [keys]) for keys in drawn]
            except Exception:  # a generator, say, cannot be copied
                self._drawn = []
        besides = plain_key(besides)
        others = [keys for keys in self._drawn if keys and keys != besides]
        far = [others[min(1 << power, len(others) - 1)][-1:] for power in range(1, len(others).bit_length() + 1)]
        return others[:2] + far

    def _copy(self) -> Any:
        if self._pickled is None:
            return () if self._sampler is None else copy.deepcopy(self._sampler, {id(self._dataset): self._dataset})
        unpickler = _WithDataset(io.BytesIO(self._pickled))
        unpickler.dataset = self._dataset
        return unpickler.load()
