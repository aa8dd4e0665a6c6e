"""Starting an epoch: an iterator that torch is setting up gets our mixin, and the settings for its fetchers."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from .._checks.handles import open_handles
from .._core.boundary import not_checked
from .._core.log import is_distributed
from .._core.options import Options
from .._workers.recycling import Recycler
from .._workers.status import StatusTable
from . import compat
from .fetch import make_fetcher
from .iterators import CheckedIterator, SavesItsEpoch
from .replacements import SamplerCopy
from .restarting import RestartingIterator
from .resume.progress import TrackedSampler
from .settings import FetchSettings, KeptForms, or_torchs
from .state import LoaderState
from .stats import time_epoch
from .supervise import SupervisedIterator
from .trainers import has_a_distributed_sampler, shuffles, start_of


class _PortableSettings(FetchSettings):
    """Settings that can go to a spawned worker. This class needs the fetcher, which imports its base class."""

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        # Only a fork inherits open files.
        state["handles"] = []
        state["reopened"] = ()
        # Only the main process calls `source`, so it may be a lambda.
        state["options"] = dataclasses.replace(self.options, source=None)
        if self.options.action_for_a_bad_sample == "raised":  # No replacement is ever drawn.
            state["sampler"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        compat.route_fetchers(FetchSettings, make_fetcher)  # A spawned worker has imported torch afresh.


def start_epoch(
    iterator: Any,
    loader: DataLoader[Any],
    collate: Any,
    prepare: Callable[[Any], Any] | None,
    options: Options,
    state: LoaderState,
) -> None:
    """Turn an iterator that torch is setting up into ours, or warn that this cannot be done.

    `collate` is the user's own, or None for torch's. `prepare` is what a trainer does to the samples before it.
    """
    # A subclass may keep its batch sampler, and yet hand the dataset each list of indices whole.
    batched = getattr(iterator, "_auto_collation", loader.batch_sampler is not None)
    settings = _PortableSettings(or_torchs(collate, batched), options, batched, prepare=prepare)
    reason = compat.why_not_extensible(iterator, loader)
    if reason is not None:
        iterator._collate_fn = settings.__call__  # A method is no `FetchSettings`, so torch makes its own fetcher.
        state.journal.warn_once(not_checked(f"this loader is not checked: {reason}"), options)
        return
    compat.route_fetchers(FetchSettings, make_fetcher)
    start = start_of(loader)
    resuming = state.resuming_loader()
    if resuming is not None and _is_a_copy(loader, resuming, state):
        resuming._safe_progress.give_way(resuming, state, options, copy_skips=start.batch > 0)
    settings.stream_batches = start.stream_batches
    if state.stream is not None:
        settings.tracks_stream = True
        settings.stream_start = state.stream.start
    sampler = iterator._index_sampler
    if isinstance(sampler, TrackedSampler):
        sampler = sampler.tracked
    settings.sampler = SamplerCopy(sampler, iterator._dataset)
    _describe_loader(settings, loader, state)
    is_plain = compat.is_plain_iterator(iterator)
    stock: Any = type(iterator)
    iterator.__class__ = _extended(stock, _mixin_for(iterator, loader, options))
    iterator._collate_fn = settings
    iterator._adopt(loader, state, settings, start, is_plain)
    time_epoch(iterator, state.timing, time.perf_counter())  # A trainer's copy has no `__iter__` of ours to do this.


def _is_a_copy(loader: DataLoader[Any], original: DataLoader[Any], state: LoaderState) -> bool:
    """Return True for a trainer's copy, and False for a loader that only shares the dataset and the collate."""
    if loader is original:
        return False
    if not state.is_loaders_own(loader):
        return True
    return has_a_distributed_sampler(loader) and not has_a_distributed_sampler(original)  # Fabric has rebuilt it.


def _describe_loader(settings: FetchSettings, loader: DataLoader[Any], state: LoaderState) -> None:
    """Fill in what the fetchers need to know of the loader, and what they are to share with the main process."""
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    if settings.batched and type(batch_size) is int:
        settings.batch_size = batch_size
    settings.shuffles = shuffles(loader)
    settings.is_past_first_samples = state.first_samples.are_over
    state.first_samples.shuffles = settings.shuffles
    settings.nans = state.nans.history
    # Under torch.distributed a skipped batch would put the ranks out of step, and a trainer counts on `len(loader)`.
    settings.skips_empty = state.is_loaders_own(loader) and not is_distributed()
    if settings.options.action_for_a_bad_sample != "raised":
        settings.crashed_samples = state.crashed_samples
    if not loader.num_workers:
        settings.recycler = Recycler()
        if state.kept.options is not settings.options:
            state.kept = KeptForms(settings.options)
        settings.kept = state.kept
        return
    settings.prefetch = loader.prefetch_factor or 2
    settings.persistent = loader.persistent_workers
    if "shared-handle" not in settings.options.ignore:
        settings.handles = open_handles(loader.dataset)
    settings.table = StatusTable(loader.num_workers)


def _mixin_for(iterator: Any, loader: DataLoader[Any], options: Options) -> type:
    """Return the part that we add to this iterator. Each of the three extends the one before it."""
    if not loader.num_workers:
        return CheckedIterator
    if options.action_for_a_bad_sample == "raised" or not compat.can_restart(iterator):
        return SupervisedIterator
    return RestartingIterator


@functools.cache
def _extended(stock: Any, mixin: type) -> type:
    """Return a subclass of the `stock` iterator class, of the same name, with our mixin in front."""
    mixins = [mixin]
    if hasattr(stock, "state_dict"):
        mixins.append(SavesItsEpoch)
    return type(stock.__name__, (*mixins, stock), {"_stock_class": stock})
