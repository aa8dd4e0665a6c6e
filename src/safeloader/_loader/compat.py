"""Every private name of torch's data loading that this package uses, apart from the iterator methods it extends."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.context
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import _utils, dataloader

__all__ = ["ExceptionWrapper"]

BaseIterator = dataloader._BaseDataLoaderIter

_collate = _utils.collate
_STOCK_TYPES = (torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes)


@functools.cache
def route_fetchers(marker: type, make: Callable[[bool, Any, bool, Any, bool], Any]) -> None:
    """Have `make` build the fetcher of every loader whose `collate_fn` is a `marker`. Others are untouched."""
    kinds: Any = dataloader._DatasetKind
    stock = kinds.create_fetcher

    def create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool) -> Any:
        if isinstance(collate_fn, marker):
            return make(kind == kinds.Iterable, dataset, auto_collation, collate_fn, drop_last)
        return stock(kind, dataset, auto_collation, collate_fn, drop_last)

    kinds.create_fetcher = staticmethod(create_fetcher)


def is_plain_iterator(iterator: Any) -> bool:
    """True if all that its stock `__next__` adds to `_next_data` is a count, and a label for the profiler."""
    stock: Any = type(iterator).__bases__[-1]
    unpatched = getattr(stock.__next__, "__qualname__", None) == "_BaseDataLoaderIter.__next__"
    unpatched = unpatched and not hasattr(stock.__next__, "__wrapped__")
    is_torchs = stock.__module__ == dataloader.__name__
    return unpatched and is_torchs and iterator._dataset_kind == dataloader._DatasetKind.Map


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def next_unlabelled(iterator: Any) -> Any:
    """The label alone takes a tenth of the time of a small batch."""
    data = iterator._next_data()
    iterator._num_yielded += 1
    return data


def registered_types() -> tuple[Any, ...]:
    """The types for which someone has changed what `default_collate` does."""
    handlers = _collate.default_collate_fn_map
    return tuple(
        types
        for types, handler in handlers.items()
        if types not in _STOCK_TYPES or getattr(handler, "__module__", None) != _collate.__name__
    )


def pin(batch: Any, device: str | None) -> Any:
    return _utils.pin_memory.pin_memory(batch, device)


def shared_bytes(size: int) -> torch.UntypedStorage:
    """Zeroed memory that can be sent to another process, and that leaves no file behind."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(size)
    return storage


def is_spawning() -> bool:
    """True while arguments are being pickled for a new process."""
    return multiprocessing.context.get_spawning_popen() is not None


def starting_iterator() -> Any:
    """The iterator that is being set up further up the stack. A forked worker still has that stack beneath it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(owner := frame.f_locals.get("self"), BaseIterator):
            return owner
        frame = frame.f_back
    return None


def pose_as_worker(dataset: Any, number: int, workers: int, seed: int) -> None:
    """Make `get_worker_info()` answer in a process that torch did not start."""
    _utils.worker._worker_info = _utils.worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


_starting = threading.local()


@functools.cache
def _route_worker_pids() -> None:
    handling: Any = _utils.signal_handling
    stock = handling._set_worker_pids

    def set_worker_pids(key: int, pids: tuple[int, ...]) -> None:
        stock(key, () if getattr(_starting, "pid", None) == os.getpid() else pids)

    handling._set_worker_pids = set_worker_pids


@contextlib.contextmanager
def deaths_unsignalled() -> Iterator[None]:
    """Keep the workers that start now out of torch's SIGCHLD table, whose handler raises wherever the program is."""
    _route_worker_pids()
    _starting.pid = os.getpid()
    try:
        yield
    finally:
        _starting.pid = None


def stop_signalling(iterator: Any) -> None:
    """Keep torch's handler from reporting workers that we are about to end."""
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))


def cannot_tell_workers(iterator: Any) -> bool:
    """True when an iterator is collected as part of a cycle: its queues have been closed before its `__del__` runs."""
    closers = [getattr(queue, "_close", None) for queue in iterator._index_queues]
    return any(closer is not None and not closer.still_active() for closer in closers)


def share_on_rebuild(loader: Any) -> None:
    """Lightning rebuilds some loaders from the arguments it saw. Passing on the collate shares their findings."""
    arguments = vars(loader).get("__pl_saved_kwargs")
    if arguments is not None and "collate_fn" not in vars(loader).get("__pl_saved_arg_names", ()):
        arguments["collate_fn"] = loader.collate_fn
