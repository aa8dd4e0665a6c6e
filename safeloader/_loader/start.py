"""Starting an epoch: an iterator that torch is setting up gets our mixin, and a link for its fetchers."""

from __future__ import annotations

import dataclasses
import functools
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
from .link import Link, or_torchs
from .replacements import SamplerCopy
from .restarting import RestartingIterator
from .state import LoaderState
from .supervise import SupervisedIterator
from .trainers import shuffles, start_of


class _PortableLink(Link):
    """A link that can go to a spawned worker."""

    def __getstate__(self) -> dict[str, Any]:
        # Only a fork inherits open files. Only the main process calls `source`, so it may be a lambda.
        return {
            **vars(self),
            "handles": [],
            "reopened": (),
            "sampler": self.sampler if self.options.rescue != "raised" else None,
            "options": dataclasses.replace(self.options, source=None),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        compat.route_fetchers(Link, make_fetcher)


@functools.cache
def _extended(stock: Any, mixin: type) -> type:
    mixins = (mixin, *[SavesItsEpoch] * hasattr(stock, "state_dict"))
    return type(stock.__name__, (*mixins, stock), {})


def start_epoch(
    iterator: Any, loader: DataLoader[Any], collate: Any, prepare: Any, options: Options, state: LoaderState
) -> None:
    """`collate` is the user's own, or None for torch's."""
    # A subclass may keep its batch sampler, and yet hand the dataset each list of indices whole.
    batched = getattr(iterator, "_auto_collation", loader.batch_sampler is not None)
    link = _PortableLink(or_torchs(collate, batched), options, batched, prepare=prepare)
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    if batched and type(batch_size) is int:
        link.batch_size = batch_size
    link.shuffles, link.nans = shuffles(loader), state.nans.history
    if reason := compat.why_not_extensible(iterator, loader):
        iterator._collate_fn = link.__call__
        state.journal.warn_once(not_checked(f"this loader is not checked: {reason}"), options)
        return
    compat.route_fetchers(Link, make_fetcher)
    start, plain = start_of(loader), compat.is_plain_iterator(iterator)
    link.stream_batches = start.stream_batches
    # Under torch.distributed a skipped batch would put the ranks out of step, and a trainer counts on `len(loader)`.
    link.skips_empty = state.is_loaders_own(loader) and not is_distributed()
    link.sampler = SamplerCopy(iterator._index_sampler, iterator._dataset)
    if loader.num_workers:
        link.prefetch, link.persistent = loader.prefetch_factor or 2, loader.persistent_workers
        link.handles = [] if "shared-handle" in options.ignore else open_handles(loader.dataset)
        link.table = StatusTable(loader.num_workers)
    else:
        link.recycler = Recycler()
    stock: Any = type(iterator)
    mixin: Any = SupervisedIterator if loader.num_workers else CheckedIterator
    if options.rescue != "raised":
        link.convicted = state.convicted
        mixin = RestartingIterator if compat.can_restart(iterator) else mixin
    iterator.__class__ = _extended(stock, mixin)
    iterator._collate_fn = link
    iterator._adopt(loader, state, link, start, plain)
