"""What to scan: a dataset's keys, and how its loader, if it has one, would batch them."""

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

from .._checks.table import read_ignore
from .._core.datasets import holdings, identity, length, loads_in_bulk, plain_key
from .._core.options import Options, read_replay
from .._core.randomness import random_state_kept
from .._core.text import brief
from .._loader.collate import CheckedCollate
from .._loader.link import Link, or_torchs
from .._loader.options import read_options
from .._loader.trainers import innermost_loader, shuffles, split_collate
from .folders import Folder
from .ranks import Ranks

_DRAWS_PER_SAMPLE = 20  # from a sampler that has no length, and so may never end
_USUAL_BATCH = 64


@dataclasses.dataclass
class Job:
    """The part that workers need."""

    dataset: Any
    options: Options  # without `source`, which only the main process calls
    stream: bool
    has_loader: bool = False
    batched: bool = True
    batch_size: int = _USUAL_BATCH
    collate: Any = None  # the one to try: a custom one, or any on a custom batch sampler's batches
    own_batches: bool = False  # a custom batch sampler may keep unlike samples apart
    loader_workers: int = 0
    init: Callable[[int], None] | None = None
    drop_last: bool = False
    fingerprints: bool = False  # it is compared with another dataset
    last_batch: range = range(0)  # the positions in the loader's short last batch
    in_order: bool = False  # the loader takes the positions in turn

    @property
    def replays(self) -> bool:
        """In a folder the file is known, and nothing else can be the cause."""
        return self.options.replay is not False and not isinstance(self.dataset, Folder)

    @property
    def bulk(self) -> bool:
        return self.batched and not self.stream and loads_in_bulk(self.dataset)

    @property
    def keeps_batches(self) -> bool:
        """True if it matters which samples are loaded or collated together."""
        return self.collate is not None or self.bulk

    def is_a_real_batch(self, positions: Sequence[int]) -> bool:
        return self.own_batches or len(positions) == self.batch_size or list(positions) == list(self.last_batch)

    def surely_meet(self, positions: Sequence[int]) -> bool:
        """True if the loader makes a batch of just these samples, and not only one of their number."""
        start, size = positions[0], self.batch_size
        in_turn = self.in_order and start % size == 0 and list(positions) == list(range(start, start + len(positions)))
        return self.is_a_real_batch(positions) and (in_turn or size == 1 or self.own_batches)

    @property
    def stacks(self) -> bool:
        """True if the samples meet the default collate, or may."""
        return self.batched and self.collate is None

    @property
    def compares(self) -> bool:
        """True if any two samples may meet in a batch, so that one can be odd beside all the rest."""
        return self.stacks or (self.batched and not self.own_batches and not self.stream and self.batch_size > 1)


@dataclasses.dataclass
class Target:
    job: Job
    keys: Sequence[Any]  # empty for a stream; a sample's place in here is its "position"
    source: Callable[[Any], Any] | None
    batches: list[range] | None = None  # the positions in each batch of a custom batch sampler
    context: Any = None

    @functools.cached_property
    def total(self) -> int | None:
        return length(self.job.dataset) if self.job.stream else len(self.keys)


def read_target(given: Any, asked: dict[str, Any], ignore: Any, peers: Ranks) -> Target:
    """`asked` holds options as `SafeDataLoader` takes them, and `ignore` adds to the checks that the loader ignores."""
    loader = innermost_loader(given)
    dataset: Any = given if loader is None else loader.dataset
    if isinstance(given, (str, os.PathLike)):
        dataset = Folder(given)
    stream = isinstance(dataset, data.IterableDataset)
    has_keys = hasattr(type(dataset), "__getitem__") and (loader is not None or hasattr(dataset, "__len__"))
    if not (stream or has_keys):
        raise TypeError(
            f"scan takes a DataLoader, a folder, an IterableDataset, or a dataset with __len__ and __getitem__; "
            f"got {brief(given)}"
        )
    if type(dataset).__name__ == "DataFrame":
        raise TypeError("a DataFrame is no dataset, since df[0] looks up a column: scan df.to_numpy(), or your Dataset")
    if type(dataset) in (list, tuple, dict) and loader is None:
        first = next(iter(dataset.values() if isinstance(dataset, dict) else dataset), None)
        if isinstance(first, (data.Dataset, data.DataLoader)):
            raise TypeError(f"scan takes one dataset or loader, and this is a {type(dataset).__name__} of several")
    # A bare collate has options too, and a loader of ours has them also in mode "off".
    prepare, collate = split_collate(loader.collate_fn if loader is not None else None)
    inherited = collate.options if isinstance(collate, CheckedCollate) else getattr(loader, "_safe_options", None)
    options, ignore = read_options(asked, inherited or Options(replay=read_replay(None))), read_ignore(ignore)
    own = dataclasses.replace(options, ignore=options.ignore | ignore, enforce=options.enforce - ignore, source=None)
    job = Job(dataset, own, stream)
    if loader is None:
        return Target(job, () if stream else range(len(dataset)), options.source)
    target = Target(job, (), options.source, context=loader.multiprocessing_context)
    collate = collate.collate if isinstance(collate, CheckedCollate) else collate
    if prepare is not None:
        collate = Link(or_torchs(collate, True), job.options, True, prepare=prepare)
    job.drop_last = loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)
    job.has_loader, job.loader_workers, job.init = True, loader.num_workers, loader.worker_init_fn
    job.batched = loader.batch_sampler is not None
    job.collate = None if collate in (data.default_collate, data.default_convert) else collate
    job.batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1
    if not stream:
        _read_sampler(target, loader, peers.size > 1)
    return target


def _read_sampler(target: Target, loader: Any, shared_by_ranks: bool) -> None:
    job, batcher = target.job, loader.batch_sampler
    if batcher is None or type(batcher).__iter__ is data.BatchSampler.__iter__:
        sampler = loader.sampler if batcher is None else batcher.sampler
        reach = _reach(sampler, shared_by_ranks)
        drawn = _draw(sampler, job.dataset, plain_key) if reach is None else ()
        # A sampler may put its keys in an order that the collate counts on.
        job.in_order = job.collate is not None and not shared_by_ranks and not shuffles(loader)
        target.keys = reach if reach is not None else drawn if job.in_order else _distinct(drawn)
        short, total = (length(sampler) or len(drawn)) % job.batch_size, len(target.keys)
        job.last_batch = range(total - short, total) if not job.drop_last else range(0)
    else:
        seen: set[Any] = set()
        keys: list[Any] = []
        target.batches, job.own_batches, job.collate = [], True, job.collate or data.default_collate
        for batch in _draw(batcher, job.dataset, lambda batch: plain_key(list(batch))):
            if not seen.issuperset(batch):  # a batch stays whole, though some of its keys may have been drawn before
                seen.update(batch)
                target.batches.append(range(len(keys), len(keys) + len(batch)))
                keys += batch
        target.keys, job.batch_size = keys, max(map(len, target.batches), default=1)


def join_ranks(target: Target, peers: Ranks) -> None:
    """Each rank's sampler may have keys of its own. Afterwards every rank has them all."""
    about = {} if target.job.stream else identity(target.job.dataset)
    about.pop("rows", None)  # each rank may hold state of its own for each sample
    splits = peers.gather(about)
    if any(split != splits[0] for split in splits):
        raise ValueError("the ranks hold different datasets or splits; seed random_split, and do not shard by rank")
    everyones = peers.gather(target.keys)
    if all(keys == target.keys for keys in everyones):
        return
    target.keys = [key for keys in everyones for key in keys]
    if target.batches is None:
        target.keys = _distinct(target.keys)
    else:
        starts = itertools.accumulate(map(len, everyones), initial=0)
        shifted = zip(starts, peers.gather(target.batches))
        target.batches = [range(b.start + start, b.stop + start) for start, theirs in shifted for b in theirs]


def _reach(sampler: Any, shared_by_ranks: bool) -> Sequence[int] | None:
    """Every key that one of torch's own samplers could yield in any epoch."""
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.WeightedRandomSampler:
        return array.array("q", sampler.weights.nonzero().flatten().numpy().tobytes())
    if type(sampler) is data.DistributedSampler and shared_by_ranks:
        return range(length(sampler.dataset) or 0)
    return None


def _draw(sampler: Iterable[Any], dataset: Any, plain: Callable[[Any], Any]) -> list[Any]:
    """One epoch's draws. The loader's own next epoch stays what it would have been."""
    held = [value for _, _, value in holdings(sampler) if type(value).__module__ == "torch._C"]
    states = [(value, value.get_state()) for value in held if hasattr(value, "get_state")]
    most = length(sampler) or _DRAWS_PER_SAMPLE * (length(dataset) or 1 << 20)
    try:
        with random_state_kept():
            return list(map(plain, itertools.islice(sampler, most)))
    finally:
        for generator, state in states:
            generator.set_state(state)


def _distinct(keys: Sequence[Any]) -> Sequence[Any]:
    if all(type(key) is int and abs(key) < 1 << 63 for key in keys):
        return array.array("q", np.unique(np.array(keys, np.int64)).tobytes())
    try:
        return list(dict.fromkeys(keys))
    except TypeError:  # a batch sampler given as the sampler yields lists
        return keys
