"""Finds out what to scan: a dataset's keys, and how its loader, if it has one, would batch them."""

from __future__ import annotations

import array
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from .._checks import table
from .._core.checks import read_check_ids
from .._core.datasets import holdings, length, plain_key
from .._core.identity import identity
from .._core.options import Options, read_replay
from .._core.randomness import random_state_kept
from .._core.text import brief
from .._core.unwrap import loads_in_bulk
from .._loader.collate import CheckedCollate
from .._loader.options import read_options
from .._loader.settings import FetchSettings, or_torchs
from .._loader.trainers import innermost_loader, shuffles, split_collate
from .folders import Folder
from .ranks import Ranks

_USUAL_BATCH_SIZE = 64
# A sampler that has no length may never end. It gets so many draws for each sample, of a dataset of so many at most.
_DRAWS_PER_SAMPLE = 20
_ASSUMED_LENGTH = 1 << 20


@dataclasses.dataclass
class ScanSettings:
    """The dataset and the settings that a scan's workers are sent. The defaults are those for a bare dataset."""

    dataset: Any
    options: Options  # They lack `source`, which only the main process calls.
    stream: bool
    fingerprints: bool = False  # The samples are to be compared with those of another split.
    duplicates: bool = False  # The samples are to be compared with each other.
    key: Callable[[Any], Any] | None = None  # The user's `key=`, which gives a sample's patient, speaker or document.

    has_loader: bool = False
    loader_workers: int = 0
    init: Callable[[int], None] | None = None  # The loader's `worker_init_fn`.
    batched: bool = True
    batch_size: int = _USUAL_BATCH_SIZE
    drop_last: bool = False
    # The collate to try on the samples: a custom one, or any at all under a custom batch sampler.
    collate: Any = None
    own_batches: bool = False  # A custom batch sampler makes the batches, and may keep unlike samples apart.
    in_order: bool = False  # The loader takes the positions in turn.
    last_batch: range = range(0)  # The positions in the loader's short last batch.

    @property
    def replays(self) -> bool:
        """True if bad samples are loaded again. In a folder the file is known, and nothing else can be the cause."""
        return self.options.replay is not False and not isinstance(self.dataset, Folder)

    @property
    def bulk(self) -> bool:
        """True if the samples are loaded by the dataset's `__getitems__`."""
        return self.batched and not self.stream and loads_in_bulk(self.dataset)

    @property
    def keeps_batches(self) -> bool:
        """True if it matters which samples are loaded or collated together."""
        return self.collate is not None or self.bulk

    @property
    def stacks(self) -> bool:
        """True if the samples meet the default collate, or may."""
        return self.batched and self.collate is None

    @property
    def compares(self) -> bool:
        """True if any two samples may meet in a batch, so that one can be odd beside all the rest."""
        if self.stacks:
            return True
        if not self.batched or self.own_batches or self.stream:
            return False
        return self.batch_size > 1

    def is_a_real_batch(self, positions: Sequence[int]) -> bool:
        """Return True if the loader makes batches of this size."""
        if self.own_batches or len(positions) == self.batch_size:
            return True
        return list(positions) == list(self.last_batch)

    def surely_meet(self, positions: Sequence[int]) -> bool:
        """Return True if the loader makes a batch of just these samples, and not only one of their number."""
        if not self.is_a_real_batch(positions):
            return False
        if self.own_batches or self.batch_size == 1:
            return True
        start = positions[0]
        if not self.in_order or start % self.batch_size != 0:
            return False
        return list(positions) == list(range(start, start + len(positions)))


@dataclasses.dataclass
class ScanInput:
    """What is to be scanned: the settings, and what only the main process needs."""

    settings: ScanSettings
    source: Callable[[Any], Any] | None  # The user's `source=`.
    keys: Sequence[Any] = ()  # A sample's position is its place in here. A stream has none.
    batches: list[range] | None = None  # The positions in each batch of a custom batch sampler.
    context: Any = None  # The loader's `multiprocessing_context`.

    @functools.cached_property
    def total(self) -> int | None:
        """The number of samples, or None for a stream that does not know it."""
        if self.settings.stream:
            return length(self.settings.dataset)
        return len(self.keys)

    def key_at(self, position: int) -> Any:
        """Return a sample's key, or None in a stream."""
        if self.settings.stream:
            return None
        return self.keys[position]


def read_input(given: Any, asked: dict[str, Any], ignore: str | Iterable[str], ranks: Ranks) -> ScanInput:
    """Return what to scan of a dataset, a loader or the path of a folder.

    `asked` holds options as `SafeDataLoader` takes them, and `ignore` adds to the checks that the loader ignores.
    """
    loader = innermost_loader(given)
    dataset = _dataset_of(given, loader)
    options = read_options(asked, _inherited_options(loader))
    ignored = read_check_ids("ignore", ignore, table.scan_checks())
    for_workers = dataclasses.replace(
        options, ignore=options.ignore | ignored, enforce=options.enforce - ignored, source=None
    )
    settings = ScanSettings(dataset, for_workers, stream=isinstance(dataset, data.IterableDataset))
    scan_input = ScanInput(settings, options.source)

    if loader is not None:
        _read_loader(scan_input, loader, shared_by_ranks=ranks.size > 1)
    elif not settings.stream:
        scan_input.keys = range(len(dataset))
    return scan_input


def _dataset_of(given: Any, loader: Any) -> Any:
    """Return the dataset to scan. Raises `TypeError` for the things that are commonly mistaken for one."""
    if isinstance(given, (str, os.PathLike)):
        return Folder(given)
    dataset = given if loader is None else loader.dataset

    has_keys = loader is not None or hasattr(dataset, "__len__")
    is_map_style = has_keys and hasattr(type(dataset), "__getitem__")
    if not is_map_style and not isinstance(dataset, data.IterableDataset):
        raise TypeError(
            f"scan takes a DataLoader, a folder, an IterableDataset, or a dataset with __len__ and __getitem__; "
            f"got {brief(given)}"
        )
    if type(dataset).__name__ == "DataFrame":
        raise TypeError("a DataFrame is no dataset, since df[0] looks up a column: scan df.to_numpy(), or your Dataset")
    if loader is None and _holds_datasets(dataset):
        raise TypeError(f"scan takes one dataset or loader, and this is a {type(dataset).__name__} of several")
    return dataset


def _holds_datasets(container: Any) -> bool:
    """Return True for a plain list, tuple or dict of datasets or loaders."""
    if type(container) is dict:
        container = container.values()
    elif type(container) not in (list, tuple):
        return False
    first = next(iter(container), None)
    return isinstance(first, (data.Dataset, data.DataLoader))


def _inherited_options(loader: Any) -> Options:
    """Return the options of a loader that has safeloader's checks, so that its scan uses them too, or the defaults."""
    if loader is not None:
        _, collate = split_collate(loader.collate_fn)
        if isinstance(collate, CheckedCollate):  # It may be a bare `safe_collate` in a stock loader.
            return collate.options
        options: Options | None = getattr(loader, "_safe_options", None)  # Our loader has them also in mode "off".
        if options is not None:
            return options
    return Options(replay=read_replay(None))


def _read_loader(scan_input: ScanInput, loader: Any, shared_by_ranks: bool) -> None:
    """Fill in how the loader loads and batches its samples, and which keys it uses."""
    settings = scan_input.settings
    batch_sampler = loader.batch_sampler
    scan_input.context = loader.multiprocessing_context
    settings.has_loader = True
    settings.loader_workers = loader.num_workers
    settings.init = loader.worker_init_fn
    settings.batched = batch_sampler is not None
    settings.batch_size = getattr(batch_sampler, "batch_size", None) or 1
    settings.drop_last = loader.drop_last or getattr(batch_sampler, "drop_last", False)
    settings.collate = _custom_collate(loader, settings.options)
    if settings.stream:
        return

    if batch_sampler is None:
        _read_sampler(scan_input, loader, loader.sampler, shared_by_ranks)
    elif type(batch_sampler).__iter__ is data.BatchSampler.__iter__:
        _read_sampler(scan_input, loader, batch_sampler.sampler, shared_by_ranks)
    else:
        _read_custom_batches(scan_input, batch_sampler)


def _custom_collate(loader: Any, options: Options) -> Any:
    """Return the loader's collate without our checks around it, or None if it is one of torch's own."""
    prepare, collate = split_collate(loader.collate_fn)
    if isinstance(collate, CheckedCollate):
        collate = collate.collate
    if prepare is not None:  # A trainer prepares the samples before it collates them.
        return FetchSettings(or_torchs(collate, True), options, True, prepare=prepare)
    if collate in (data.default_collate, data.default_convert):
        return None
    return collate


def _read_sampler(scan_input: ScanInput, loader: Any, sampler: Any, shared_by_ranks: bool) -> None:
    """Fill in the keys of a loader whose batches are all of one size."""
    settings = scan_input.settings
    settings.in_order = settings.collate is not None and not shared_by_ranks and not shuffles(loader)
    keys = _possible_keys(sampler, shared_by_ranks)
    drawn: list[Any] = []
    if keys is None:
        drawn = _draw_one_epoch(sampler, settings.dataset, plain_key)
        # A sampler may put its keys in an order that the collate counts on.
        keys = drawn if settings.in_order else _distinct(drawn)
    scan_input.keys = keys

    if not settings.drop_last:
        draws = length(sampler) or len(drawn)
        settings.last_batch = range(len(keys) - draws % settings.batch_size, len(keys))


def _read_custom_batches(scan_input: ScanInput, batch_sampler: Any) -> None:
    """Fill in the keys and batches of one epoch of a custom batch sampler."""
    settings = scan_input.settings
    seen: set[Any] = set()
    keys: list[Any] = []
    batches = []
    for batch in _draw_one_epoch(batch_sampler, settings.dataset, lambda batch: plain_key(list(batch))):
        if seen.issuperset(batch):
            continue
        # A batch stays whole, though some of its keys may have been drawn before.
        seen.update(batch)
        batches.append(range(len(keys), len(keys) + len(batch)))
        keys += batch
    scan_input.keys = keys
    scan_input.batches = batches
    settings.own_batches = True
    settings.batch_size = max(map(len, batches), default=1)
    if settings.collate is None:
        settings.collate = data.default_collate


def _possible_keys(sampler: Any, shared_by_ranks: bool) -> Sequence[Any] | None:
    """Return every key that one of torch's own samplers could yield in any epoch, or None for any other sampler."""
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.WeightedRandomSampler:
        return array.array("q", sampler.weights.nonzero().flatten().numpy().tobytes())
    if type(sampler) is data.DistributedSampler and shared_by_ranks:
        return range(length(sampler.dataset) or 0)
    return None


def _draw_one_epoch(sampler: Iterable[Any], dataset: Any, make_plain: Callable[[Any], Any]) -> list[Any]:
    """Return one epoch's draws. The generators are put back, so the loader's next epoch stays what it would be."""
    states = [(value, value.get_state()) for _, _, value in holdings(sampler) if _is_a_torch_generator(value)]
    most_draws = length(sampler)
    if not most_draws:
        most_draws = _DRAWS_PER_SAMPLE * (length(dataset) or _ASSUMED_LENGTH)
    try:
        with random_state_kept():
            return list(map(make_plain, itertools.islice(sampler, most_draws)))
    finally:
        for generator, state in states:
            generator.set_state(state)


def _is_a_torch_generator(value: Any) -> bool:
    return type(value).__module__ == "torch._C" and hasattr(value, "get_state")


def _distinct(keys: Sequence[Any]) -> Sequence[Any]:
    """Return each key once. Integers come sorted, in a compact array."""
    if all(type(key) is int and abs(key) < 1 << 63 for key in keys):
        return array.array("q", np.unique(np.array(keys, np.int64)).tobytes())
    try:
        return list(dict.fromkeys(keys))
    except TypeError:  # A batch sampler that is given as the sampler yields lists.
        return keys


def pool_keys_of_ranks(scan_input: ScanInput, ranks: Ranks) -> None:
    """Give every rank the keys of all ranks, since each rank's sampler may have keys of its own."""
    _check_that_ranks_agree(scan_input.settings, ranks)
    keys_by_rank = ranks.gather(scan_input.keys)
    if all(keys == scan_input.keys for keys in keys_by_rank):
        return
    all_keys = [key for keys in keys_by_rank for key in keys]
    if scan_input.batches is None:
        scan_input.keys = _distinct(all_keys)
        return

    all_batches = []
    offset = 0
    for keys, batches in zip(keys_by_rank, ranks.gather(scan_input.batches)):
        all_batches += [range(batch.start + offset, batch.stop + offset) for batch in batches]
        offset += len(keys)
    scan_input.keys = all_keys
    scan_input.batches = all_batches


def _check_that_ranks_agree(settings: ScanSettings, ranks: Ranks) -> None:
    """Raise `ValueError` unless an index means the same sample on every rank."""
    about = {}
    if not settings.stream:
        about = identity(settings.dataset)
        about.pop("rows", None)  # Each rank may hold state of its own for each sample.
    first, *others = ranks.gather(about)
    if any(other != first for other in others):
        raise ValueError("the ranks hold different datasets or splits; seed random_split, and do not shard by rank")
