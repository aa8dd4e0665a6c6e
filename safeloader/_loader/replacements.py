"""Samples from outside a batch, for when none of its own is good."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .._core.copies import copy_of, is_small_and_plain
from .._core.datasets import plain_key, spread
from .._core.randomness import random_state_kept
from .._core.user_code import may_fail
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.stream import StreamReader

_FEWEST_BATCHES = 8  # These three bound what is drawn from the copy of a sampler.
_MOST_BATCHES = 4096
_MOST_KEYS = 1 << 18
_SURVEYED = 16  # Samples.

Reader = MapReader | BulkReader | StreamReader


class _ReadOnlyDataset:
    """Stands for the dataset in the copy of a sampler, which can read its attributes but not reshuffle it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._dataset, name)
        if callable(value):
            raise AttributeError(name)
        return vars(self).setdefault(name, copy.deepcopy(value))


class _WithoutDataset(pickle.Pickler):
    """Pickles a sampler with a mark in the place of its dataset."""

    dataset: Any

    def persistent_id(self, value: Any) -> Any:
        if value is self.dataset:
            return "dataset"
        return None


class _WithDataset(pickle.Unpickler):
    """Unpickles a sampler, and puts `dataset` in the place of the mark."""

    dataset: Any

    def persistent_load(self, name: Any) -> Any:
        return self.dataset


class SamplerCopy:
    """Draws from a copy of the loader's sampler and of its generator, so that the order of every epoch is untouched."""

    def __init__(self, sampler: Iterable[Any], dataset: Any) -> None:
        self._sampler = sampler
        self._dataset = dataset
        self._pickled = b""

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a spawned worker, which gets the dataset from torch."""
        file = io.BytesIO()
        pickler = _WithoutDataset(file)
        pickler.dataset = self._dataset
        pickled = b""
        with may_fail():  # If the user's sampler cannot be pickled, the worker has none.
            pickler.dump(self._sampler)
            pickled = file.getvalue()
        return {"_sampler": (), "_dataset": None, "_pickled": pickled}

    def draw(self, dataset: Any, batched: bool, most: int) -> list[list[Any]]:
        """Return the keys of the sampler's first batches."""
        with may_fail(), random_state_kept():  # The user's sampler may refuse to be copied, as a generator does.
            drawn = itertools.islice(self._copy(dataset), most)
            if batched:
                return [plain_key(list(keys)) for keys in drawn]
            return [plain_key([key]) for key in drawn]
        return []

    def _copy(self, dataset: Any) -> Any:
        read_only = _ReadOnlyDataset(dataset)
        if not self._pickled:
            return copy.deepcopy(self._sampler, {id(dataset): read_only})
        unpickler = _WithDataset(io.BytesIO(self._pickled))
        unpickler.dataset = read_only
        return unpickler.load()


class Replacements:
    """The source of substitutes for a batch that has no good sample of its own.

    The first choice is a good sample of an earlier batch. The default collate leaves its samples as they are. Any other
    collate, or the loop, may change them. So a small sample is copied beforehand, and any other is loaded again.
    """

    def __init__(
        self,
        reader: Reader | None,
        dataset: Any,
        sampler: SamplerCopy | None,
        batched: bool,
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        self._reader = reader
        self._dataset = dataset
        self._sampler = sampler
        self._batched = batched
        self._prepare = prepare
        self._drawn: list[list[Any]] | None = None
        self._last_good: LoadedBatch | None = None
        self._good_key: list[Any] = []  # The key of an earlier good sample, in a list as a reader takes it.
        self._wants_a_spare = True
        self._spare: tuple[int, LoadedBatch] | None = None  # An entry of the present batch, and its sample's copy.

    def keep_a_spare(self, batch: LoadedBatch) -> None:
        """Copy a sample before a custom collate has it, at the start of an epoch and after each use of such a copy."""
        self._spare = None
        if not self._wants_a_spare or batch.whole is not None:
            return
        entry = _first_entry(batch, besides={fault.entry for fault in batch.faults})
        if entry is None:
            return
        if is_small_and_plain(batch.samples[entry]):
            self._spare = entry, _copy_of_entry(batch, entry)
        else:
            self._wants_a_spare = False

    def remember_a_good_sample(self, batch: LoadedBatch, is_stacked: bool) -> None:
        """Remember a sample of a batch that has been made, if one has turned out to be good."""
        entry = _first_entry(batch, besides=batch.faulty)
        if entry is None:
            return
        if is_stacked:
            self._last_good = batch.only(entry)
        elif self._spare is not None and self._spare[0] not in batch.faulty:
            self._last_good = self._spare[1]
            self._wants_a_spare = False
        elif batch.keys is not None:
            self._good_key = [batch.keys[entry]]

    def remember(self, batch: LoadedBatch, entry: int, is_stacked: bool) -> None:
        """Remember a sample that is known to be good, and that no batch has had yet."""
        if is_stacked:
            self._last_good = batch.only(entry)
        elif is_small_and_plain(batch.samples[entry]):
            self._last_good = _copy_of_entry(batch, entry)
        elif batch.keys is not None:
            self._good_key = [batch.keys[entry]]

    def take_last_good(self) -> LoadedBatch | None:
        """Return a batch of one earlier good sample, if there is any. It serves again until there is a newer one."""
        self._wants_a_spare = True
        if self._last_good is None and self._good_key:
            return self._load_again(self._good_key)
        return self._last_good

    def own_copy(self, batch: LoadedBatch, entry: int) -> Any:
        """Return a sample as a substitute that shares nothing with the original, so that it is not changed twice.

        A stream cannot be read again, so its substitute shares whatever cannot be copied.
        """
        sample = batch.samples[entry]
        if batch.keys is not None and not is_small_and_plain(sample):
            again = self._load_again([batch.keys[entry]])
            if again is not None:
                return again.samples[0]
        return copy_of(sample, for_a_trial=False)

    def _load_again(self, key: list[Any]) -> LoadedBatch | None:
        """Return a new load of one good sample, or None if it fails this time."""
        loaded = self._load(key)
        if loaded.faults or loaded.keys is None or loaded.whole is not None:
            return None
        return loaded

    def further(self, batch: LoadedBatch, size: int) -> Iterator[LoadedBatch]:
        """Yield batches of up to `size` samples from elsewhere, which have yet to be checked."""
        if isinstance(self._reader, StreamReader):
            for ahead in self._reader.look_ahead():
                yield self._prepared(ahead)
        elif self._reader is not None:
            for keys in self._replacement_keys(batch):
                yield self._load(keys[:size])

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
        """Return the batch after what a trainer does to samples before our collate gets them."""
        if self._prepare is not None:
            batch.samples = self._prepare(batch.samples)
        return batch

    def _other_batches(self, batch: LoadedBatch) -> list[list[Any]]:
        """Return the keys of the sampler's first batches, other than this one's."""
        if self._sampler is None:
            return []
        own_keys = plain_key(batch.keys or [])
        if self._drawn is None:
            affordable = _MOST_KEYS // max(len(own_keys), 1)
            most = max(_FEWEST_BATCHES, min(_MOST_BATCHES, affordable))
            self._drawn = self._sampler.draw(self._dataset, self._batched, most)
        return [keys for keys in self._drawn if keys and keys != own_keys]

    def _replacement_keys(self, batch: LoadedBatch) -> list[list[Any]]:
        """Return the sampler's first two batches, and then single keys ever farther on, to get past bad ones."""
        others = self._other_batches(batch)
        places = [min(1 << power, len(others) - 1) for power in range(1, len(others).bit_length() + 1)]
        return others[:2] + [others[place][-1:] for place in places]


def _first_entry(batch: LoadedBatch, besides: Collection[int | None]) -> int | None:
    """Return the first entry that has a sample and is not among `besides`."""
    for entry, sample in enumerate(batch.samples):
        if entry not in besides and sample is not MISSING:
            return entry
    return None


def _copy_of_entry(batch: LoadedBatch, entry: int) -> LoadedBatch:
    """Return a batch that holds just a copy of this sample."""
    single = batch.only(entry)
    single.samples = [copy_of(batch.samples[entry], for_a_trial=False)]
    return single
