"""Samples from outside a batch, for when none of its own is good."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._core.copies import copy_of
from .._core.datasets import plain_key, spread
from .._core.foreign import may_fail
from .._core.randomness import random_state_kept
from .._workers.batch import LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.stream import StreamReader

_FARTHEST = 4096  # batches
_MOST_KEYS = 1 << 18
_SURVEYED = 16  # samples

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
    """The source of substitutes for a batch that has no good sample of its own."""

    def __init__(
        self,
        reader: Reader | None,
        dataset: Any,
        sampler: SamplerCopy | None,
        batched: bool,
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        self._prepare = prepare
        self._reader, self._dataset, self._sampler, self._batched = reader, dataset, sampler, batched
        self._drawn: list[list[Any]] | None = None
        self._good_key: list[Any] = []
        self._spare: LoadedBatch | None = None
        self.last_good: LoadedBatch | None = None

    def remember(self, batch: LoadedBatch, entry: int, is_stacked: bool) -> None:
        """Remember a good sample. Unless the default collate has copied it, the collate or the loop may change it."""
        if is_stacked:
            self.last_good = batch.only(entry)
        elif batch.keys is not None:
            self._good_key = [batch.keys[entry]]

    def keep_a_spare(self, batch: LoadedBatch) -> None:
        """Copy one sample of an epoch, before its collate runs, where samples cannot be loaded again."""
        if self._spare is None and batch.keys is None and batch.samples and not batch.faults:
            self._spare = batch.only(0)
            self._spare.samples = [copy_of(batch.samples[0])]

    def further(self, batch: LoadedBatch, size: int) -> Iterator[LoadedBatch]:
        """Yield batches of samples from elsewhere, which have yet to be checked."""
        if isinstance(self._reader, StreamReader):
            for ahead in self._reader.look_ahead():
                yield self._prepared(ahead)
        elif self._reader is not None:
            if self._good_key:
                yield self._load(self._good_key)
            for keys in self._replacement_keys(batch):
                yield self._load(keys[:size])
        if self._spare is not None:
            yield self._spare.only(0)

    def from_all_over(self, batch: LoadedBatch) -> Iterator[LoadedBatch]:
        """Yield single samples from places that are spread over the sampler's order."""
        others = self._other_batches(batch)
        for place in spread(len(others), _SURVEYED):
            yield self._load(others[place][-1:])

    def _load(self, keys: list[Any]) -> LoadedBatch:
        assert isinstance(self._reader, (MapReader, BulkReader))
        with random_state_kept(self._dataset):  # Later samples get the augmentations that they would have got.
            return self._prepared(self._reader.read(keys, go_on=True))

    def _prepared(self, batch: LoadedBatch) -> LoadedBatch:
        if self._prepare is not None:
            batch.samples = self._prepare(batch.samples)
        return batch

    def _other_batches(self, batch: LoadedBatch) -> list[list[Any]]:
        besides = plain_key(batch.keys or [])
        if self._drawn is None:
            most = max(8, min(_FARTHEST, _MOST_KEYS // max(len(besides), 1)))
            self._drawn = self._sampler.draw(self._dataset, self._batched, most) if self._sampler else []
        return [keys for keys in self._drawn if keys and keys != besides]

    def _replacement_keys(self, batch: LoadedBatch) -> list[list[Any]]:
        """The sampler's first few batches, and then single keys ever farther on, to get past a run of bad ones."""
        others = self._other_batches(batch)
        far = [others[min(1 << power, len(others) - 1)][-1:] for power in range(1, len(others).bit_length() + 1)]
        return others[:2] + far
