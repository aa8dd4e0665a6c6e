"""What to scan: a dataset's keys, and how its loader, if it has one, would batch them."""

from __future__ import annotations

import array
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from .._datasets import holdings, length, plain_key
from .._loader.api import innermost_loader
from .._loader.collate import Checked
from .._messages import brief
from .._options import read_ignore, read_replay, read_source
from .._randomness import random_state_kept
from .._schema.parse import parse
from .._schema.specs import Spec
from .folders import Folder

_DRAWS_PER_SAMPLE = 20  # from a sampler that has no length, and so may never end
_USUAL_BATCH = 64


@dataclasses.dataclass
class Job:
    """The part that workers need."""

    dataset: Any
    spec: Spec
    ignore: frozenset[str]
    stream: bool
    has_loader: bool = False
    batched: bool = True
    batch_size: int = _USUAL_BATCH
    collate: Any = None  # the one to try: a custom one, or any on a custom batch sampler's batches
    own_batches: bool = False  # a custom batch sampler may keep unlike samples apart
    loader_workers: int = 0
    init: Callable[[int], None] | None = None
    replay: bool = True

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


def read_target(given: Any, schema: Any, source: Any, ignore: Any, shared_by_ranks: bool, replay: Any = None) -> Target:
    loader = innermost_loader(given)
    dataset = (
        Folder(given) if isinstance(given, (str, os.PathLike)) else loader.dataset if loader is not None else given
    )
    stream = isinstance(dataset, data.IterableDataset)
    if not stream and not (
        hasattr(type(dataset), "__getitem__") and (loader is not None or hasattr(dataset, "__len__"))
    ):
        raise TypeError(
            f"scan takes a DataLoader, a folder, an IterableDataset, or a dataset with __len__ and __getitem__; "
            f"got {brief(given)}"
        )
    if type(dataset) in (list, tuple, dict) and loader is None:
        first = next(iter(dataset.values() if isinstance(dataset, dict) else dataset), None)
        if isinstance(first, (data.Dataset, data.DataLoader)):
            raise TypeError(f"scan takes one dataset or loader, and this is a {type(dataset).__name__} of several")
    job = Job(dataset, parse(schema), read_ignore(ignore), stream, replay=read_replay(replay) is not False)
    if loader is None:
        return Target(job, () if stream else range(len(dataset)), read_source(source))
    target = Target(job, (), read_source(source), context=loader.multiprocessing_context)
    collate = loader.collate_fn
    settings = getattr(loader, "_settings", None)  # also in mode "off"
    if isinstance(collate, Checked):
        settings, collate = collate.settings, collate.collate
    if settings is not None:
        job.spec, job.ignore = job.spec or settings.spec, job.ignore | settings.options.ignore
        target.source = target.source or settings.source
        job.replay = job.replay if replay is not None or settings.options.replay is None else settings.options.replay
    job.has_loader, job.loader_workers, job.init = True, loader.num_workers, loader.worker_init_fn
    job.batched = loader.batch_sampler is not None
    job.collate = None if collate in (data.default_collate, data.default_convert) else collate
    job.batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1
    if not stream:
        _read_sampler(target, loader, shared_by_ranks)
    return target


def _read_sampler(target: Target, loader: Any, shared_by_ranks: bool) -> None:
    job, batcher = target.job, loader.batch_sampler
    if batcher is None or type(batcher).__iter__ is data.BatchSampler.__iter__:
        sampler = loader.sampler if batcher is None else batcher.sampler
        reach = _reach(sampler, shared_by_ranks)
        target.keys = reach if reach is not None else distinct(_draw(sampler, job.dataset, plain_key))
    else:
        seen: dict[Any, None] = {}
        target.batches, job.own_batches, job.collate = [], True, job.collate or data.default_collate
        for batch in _draw(batcher, job.dataset, lambda batch: plain_key(list(batch))):
            start = len(seen)
            seen.update(dict.fromkeys(batch))
            target.batches += [range(start, len(seen))] if len(seen) > start else []
        target.keys, job.batch_size = list(seen), max(map(len, target.batches), default=1)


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


def distinct(keys: Sequence[Any]) -> Sequence[Any]:
    if all(type(key) is int and abs(key) < 1 << 63 for key in keys):
        return array.array("q", np.unique(np.array(keys, np.int64)).tobytes())
    try:
        return list(dict.fromkeys(keys))
    except TypeError:  # a batch sampler given as the sampler yields lists
        return keys
