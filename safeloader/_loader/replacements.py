"""Samples from outside a batch, for when none of its own is good."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from .._core.datasets import plain_key
from .._core.foreign import may_fail
from .._core.randomness import random_state_kept
from .._workers.batch import LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.stream import StreamReader

_FARTHEST = 4096  # batches
_MOST_KEYS = 1 << 18

Reader = MapReader | BulkReader | StreamReader


class _Onlooker:
    """Stands for the dataset in the copy of a sampler, which can read its attributes but not reshuffle it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or callable(value := getattr(self._dataset, name)):
            raise AttributeError(name)
        return vars(self).setdefault(name, copy.deepcopy(value))


class _WithoutDataset(pickle.Pickler):
    dataset: Any

    def persistent_id(self, value: Any) -> Any:
        return "dataset" if value is self.dataset else None


class _WithDataset(pickle.Unpickler):
    dataset: Any

    def persistent_load(self, name: Any) -> Any:
        return self.dataset


class SamplerCopy:
    """Draws from a copy of the loader's sampler and of its generator, so that the order of every epoch is untouched."""

    def __init__(self, sampler: Iterable[Any], dataset: Any) -> None:
        self._sampler, self._dataset, self._pickled = sampler, dataset, b""

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the dataset from torch, and no sampler if that cannot be pickled."""
        pickler = _WithoutDataset(file := io.BytesIO())
        pickler.dataset, pickled = self._dataset, b""
        with may_fail():
            pickler.dump(self._sampler)
            pickled = file.getvalue()
        return {"_sampler": (), "_dataset": None, "_pickled": pickled}

    def draw(self, dataset: Any, batched: bool, most: int) -> list[list[Any]]:
        """The first batches of keys, or none if the sampler cannot be copied, as a generator cannot."""
        with may_fail(), random_state_kept():
            unpickler = _WithDataset(io.BytesIO(self._pickled))
            unpickler.dataset = onlooker = _Onlooker(dataset)
            sampler = unpickler.load() if self._pickled else copy.deepcopy(self._sampler, {id(dataset): onlooker})
            return [plain_key(list(keys) if batched else [keys]) for keys in itertools.islice(sampler, most)]
        return []


class Replacements:
    """One earlier good sample is kept. Only where there is none yet are further samples loaded."""

    def __init__(self, reader: Reader | None, dataset: Any, sampler: SamplerCopy | None, batched: bool) -> None:
        self._reader, self._dataset, self._sampler, self._batched = reader, dataset, sampler, batched
        self._drawn: list[list[Any]] | None = None
        self.last_good: LoadedBatch | None = None

    def further(self, batch: LoadedBatch, size: int) -> Iterator[LoadedBatch]:
        if isinstance(self._reader, StreamReader):
            yield from self._reader.look_ahead()
        elif self._reader is not None:
            for keys in self._replacement_keys(plain_key(batch.keys or [])):
                with random_state_kept():  # later samples get the augmentations that they would have got
                    loaded = self._reader.read(keys[:size], go_on=True)
                yield loaded

    def _replacement_keys(self, besides: list[Any]) -> list[list[Any]]:
        """The sampler's first few batches, and then single keys ever farther on, to get past a run of bad ones."""
        if self._drawn is None:
            most = max(8, min(_FARTHEST, _MOST_KEYS // max(len(besides), 1)))
            self._drawn = self._sampler.draw(self._dataset, self._batched, most) if self._sampler else []
        others = [keys for keys in self._drawn if keys and keys != besides]
        far = [others[min(1 << power, len(others) - 1)][-1:] for power in range(1, len(others).bit_length() + 1)]
        return others[:2] + far
