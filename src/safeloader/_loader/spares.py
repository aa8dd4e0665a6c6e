"""Keys from which to refill a batch that has no good sample. They come from the loader's own sampler."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from .._datasets import plain_key
from .._diagnose import apart
from . import compat

_FARTHEST = 4096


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
    """Looks along a copy of the sampler, so that the epoch's own order is untouched."""

    def __init__(self, dataset: Any, batched: bool, pickled: bytes | None) -> None:
        self._dataset, self._batched, self._pickled = dataset, batched, pickled
        self._sampler = None if pickled else getattr(compat.starting_iterator(), "_index_sampler", None)

    def batches(self, besides: list[Any]) -> list[list[Any]]:
        """The sampler's first few batches, and then single keys ever farther on, to get past a run of bad ones."""
        besides = plain_key(besides)

        def look() -> list[list[Any]]:
            batches = (plain_key(list(keys) if self._batched else [keys]) for keys in self._copy())
            others = [keys for keys in itertools.islice(batches, _FARTHEST) if keys and keys != besides]
            far = [others[min(1 << power, len(others) - 1)][-1:] for power in range(1, len(others).bit_length() + 1)]
            return others[:2] + far

        once_only = isinstance(self._sampler, Iterator)
        return apart.apart(look, self._dataset, or_here=not once_only) or []

    def _copy(self) -> Any:
        if self._pickled is None:
            return self._sampler if self._sampler is not None else ()
        unpickler = _WithDataset(io.BytesIO(self._pickled))
        unpickler.dataset = self._dataset
        return unpickler.load()
