"""Every private name of torch's data loading that the loader uses, apart from the iterator methods that it extends.

Each is looked up when it is first used, so that a torch that has renamed one can still be imported and run.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.context
import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import _C
from torch.utils.data import DataLoader, IterableDataset, dataloader

from .._workers.batch import MISSING

# The keys that torch itself has in the table of `default_collate`.
_STOCK_TYPES = (torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes)

# The attributes of torch's iterator that each of our features needs.
_TO_EXTEND = ("_collate_fn", "_dataset", "_index_sampler", "_auto_collation", "_next_data", "_reset")
_TO_EXTEND_WITH_WORKERS = (*_TO_EXTEND, "_try_get_data", "_shutdown_workers")
_TO_WATCH = ("_workers", "_workers_status", "_task_info", "_rcvd_idx", "_timeout", "_shutdown", "_worker_pids_set")
_TO_RESTART = ("_next_index", "_sampler_iter", "_base_seed", "_num_yielded")
_TO_SKIP_NEXT = ("_num_yielded", "_IterableDataset_len_called")

# The methods through which a fetcher's result passes. Another library's would find a `BatchResult` there.
_HANDLING_DATA = ("__next__", "_next_data", "_process_data")

# By id, the iterators whose workers stay out of torch's SIGCHLD table.
_unsignalled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _private() -> Any:
    return torch.utils.data._utils


# Where torch calls us


@functools.cache
def extend_iterators(adopt: Callable[[Any, Any], None]) -> None:
    """Call `adopt` with every iterator and its loader, before the iterator makes its fetcher or starts its workers."""
    base: Any = dataloader._BaseDataLoaderIter
    stock = base.__init__

    @functools.wraps(stock)
    def initialise(self: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        stock(self, loader, *arguments, **options)
        adopt(self, loader)

    base.__init__ = initialise


@functools.cache
def route_fetchers(marker: type, make: Callable[[Any, Any, bool], Any]) -> None:
    """Have `make` build the fetcher where the collate is a `marker`. If it returns None, torch builds its own."""
    kinds: Any = dataloader._DatasetKind
    stock = kinds.create_fetcher

    def create_fetcher(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 5 or options:  # This torch has another signature.
            return stock(*arguments, **options)
        _, dataset, _, collate, drop_last = arguments
        if isinstance(collate, marker):
            fetcher = make(collate, dataset, drop_last)
            if fetcher is not None:
                return fetcher
        return stock(*arguments)

    kinds.create_fetcher = staticmethod(create_fetcher)


# What can be done with an iterator


def _missing_attribute_reason(iterator: Any, names: Iterable[str]) -> str | None:
    """Return a reason that names the first of these attributes that the iterator lacks, or None if it has them all."""
    for name in names:
        if not hasattr(iterator, name):
            return f"this torch's iterator has no {name}"
    return None


def _has_thread_workers(loader: DataLoader[Any]) -> bool:
    if getattr(loader, "worker_method", None) == "thread":
        return True
    worker_class = getattr(loader.multiprocessing_context, "Process", type(None))
    return issubclass(worker_class, threading.Thread)


def why_not_extensible(iterator: Any, loader: DataLoader[Any]) -> str | None:
    """Return the reason why our iterator and fetcher cannot take this loader's epoch, or None if they can."""
    needed: tuple[str, ...] = _TO_EXTEND
    if loader.num_workers:
        if _has_thread_workers(loader):
            return "its workers are threads"
        needed = _TO_EXTEND_WITH_WORKERS
    reason = _missing_attribute_reason(iterator, needed)
    if reason is not None:
        return reason
    if loader.pin_memory and not hasattr(getattr(_private(), "pin_memory", None), "pin_memory"):
        return "this torch pins memory in another way"
    for cls in type(iterator).__mro__:
        handles_data = any(name in vars(cls) for name in _HANDLING_DATA)
        if handles_data and cls.__module__.partition(".")[0] not in ("torch", "torchdata"):
            return f"its iterator, {cls.__name__}, handles the batches itself"
    return None


def why_not_watchable(iterator: Any) -> str | None:
    """Return the reason why the workers that this iterator has started cannot be watched, or None if they can."""
    reason = _missing_attribute_reason(iterator, _TO_WATCH)
    if reason is not None:
        return reason
    if not all(hasattr(worker, "exitcode") for worker in iterator._workers):
        return "they are not processes"
    return None


def begin_with_worker(iterator: Any, worker: int) -> None:
    """Have the `_reset` that follows give this worker the first turn. It makes the order, and then sends keys."""

    def first_put() -> None:
        del iterator._try_put_index
        for _ in range(worker):
            next(iterator._worker_queue_idx_cycle)
        iterator._try_put_index()

    iterator._try_put_index = first_put


def can_restart(iterator: Any) -> bool:
    """Return True if this iterator can be given new workers in the middle of an epoch.

    It must be torch's own: another, such as torchdata's, keeps state about each worker. So does a stream.
    """
    if type(iterator) is not getattr(dataloader, "_MultiProcessingDataLoaderIter", None):
        return False
    if _missing_attribute_reason(iterator, _TO_RESTART) is not None:
        return False
    return not isinstance(iterator._dataset, IterableDataset)


def is_plain_iterator(iterator: Any) -> bool:
    """Return True if all that its `__next__` adds to `_next_data` is a count, and a label for the profiler."""
    stock: Any = type(iterator)
    if stock.__module__ != dataloader.__name__:
        return False
    has_torchs_name = getattr(stock.__next__, "__qualname__", None) == "_BaseDataLoaderIter.__next__"
    if not has_torchs_name or hasattr(stock.__next__, "__wrapped__"):  # Someone has patched it.
        return False
    if _missing_attribute_reason(iterator, _TO_SKIP_NEXT) is not None:
        return False
    return hasattr(getattr(_C, "_autograd", None), "_profiler_enabled")


def is_torchs_kind(iterator: Any) -> bool:
    """Return True for an iterator of torch's or a subclass, and False for any other, such as a generator."""
    return isinstance(iterator, getattr(dataloader, "_BaseDataLoaderIter", ()))


def is_countable(iterator: Any, keys: Any) -> bool:
    """Return True if this is an iterator of torch's kind, which takes its keys straight from the iterator `keys`."""
    return is_torchs_kind(iterator) and getattr(iterator, "_sampler_iter", None) is keys


def delivers_out_of_order(iterator: Any) -> bool:
    """Return True if the iterator has workers, and yields whichever of their batches is ready first."""
    return not getattr(iterator, "_in_order", True)


# Batches


def next_result(iterator: Any, stock: Any, is_plain: bool) -> Any:
    """Return what the `__next__` of the class `stock` would, or `MISSING` at the end of the epoch.

    Where the iterator `is_plain`, that method is passed over, since its label for the profiler alone takes a tenth of
    the time of a small batch. It is still called under a profiler, and to warn of a stream that is longer than it says.
    """
    try:
        if not is_plain or _C._autograd._profiler_enabled():
            return stock.__next__(iterator)
        stated_length = iterator._IterableDataset_len_called
        if stated_length is not None and iterator._num_yielded >= stated_length:
            return stock.__next__(iterator)
        result = iterator._next_data()
    except StopIteration:
        return MISSING
    iterator._num_yielded += 1
    return result


def registered_types() -> tuple[Any, ...]:
    """Return the types for which someone has changed what `default_collate` does."""
    collate = _private().collate
    changed = []
    for kinds, handler in collate.default_collate_fn_map.items():
        is_torchs_handler = getattr(handler, "__module__", None) == collate.__name__
        if kinds not in _STOCK_TYPES or not is_torchs_handler:
            changed.append(kinds)
    return tuple(changed)


def pin(batch: Any, device: str | None) -> Any:
    """Return the batch in pinned memory, as `pin_memory=True` makes it."""
    return _private().pin_memory.pin_memory(batch, device)


# Starting workers


def is_spawning() -> bool:
    """Return True while arguments are being pickled for a new process."""
    return multiprocessing.context.get_spawning_popen() is not None


def attributes_of(loader: DataLoader[Any]) -> types.SimpleNamespace:
    """Return a stand-in for the loader, with all that an iterator reads from it, and without its iterator."""
    stored = [name for name in vars(loader) if name != "_iterator"]
    names = [*stored, "_auto_collation", "multiprocessing_context"]  # Those two are properties.
    return types.SimpleNamespace(**{name: getattr(loader, name) for name in names})


def set_up_again(iterator: Any, loader: types.SimpleNamespace, sampler: Iterable[Any]) -> None:
    """Run torch's constructor again, which starts new workers on the keys of `sampler`."""
    loader._index_sampler = sampler
    dataloader._MultiProcessingDataLoaderIter.__init__(iterator, loader)


def never_signal(iterator: Any) -> None:
    """Keep the workers that this iterator is about to start out of torch's SIGCHLD table.

    `stop_signalling` alone would come too late for a worker that dies as it starts.
    """
    _filter_the_signal_table()
    _unsignalled[id(iterator)] = iterator


@functools.cache
def _filter_the_signal_table() -> None:
    """Patch torch, just once, so that it registers no workers for the iterators in `_unsignalled`."""
    module = getattr(_private(), "signal_handling", None)
    stock = getattr(module, "_set_worker_pids", None)
    if module is None or stock is None:
        return

    def set_worker_pids(iterator_id: int, pids: tuple[int, ...]) -> Any:
        if iterator_id in _unsignalled:
            pids = ()
        return stock(iterator_id, pids)

    module._set_worker_pids = set_worker_pids


def stop_signalling(iterator: Any) -> None:
    """Take the workers out of torch's SIGCHLD table, whose handler raises wherever the program happens to be."""
    if iterator._worker_pids_set:
        _C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


# Ending workers


def has_lost_its_pinning_thread(iterator: Any) -> bool:
    """Return True if the thread that pins batches has ended while the iterator still runs."""
    thread = getattr(iterator, "_pin_memory_thread", None)
    if thread is None or iterator._shutdown:
        return False
    return not thread.is_alive()


def skip_further_tasks(done_event: Any) -> None:
    """Tell the workers to start no more batches. It sets their event without its lock, which a dead one may hold."""
    flag: Any = getattr(done_event, "_flag", None)
    if hasattr(flag, "release"):
        flag.release()


def release_queues(iterator: Any) -> None:
    """Free the lock of the result queue, once all workers are dead. torch needs it to stop its pinning thread."""
    queue = getattr(iterator, "_worker_result_queue", None)
    lock = getattr(queue, "_wlock", None)
    if lock is not None:
        lock.acquire(False)  # Now it is held, whether or not a dead worker had it.
        lock.release()


def drain_index_queues(iterator: Any) -> None:
    """Throw away the keys that dead workers have not read. A queue's thread would wait for ever to write them."""
    for queue in iterator._index_queues:
        deadline = time.monotonic() + 5
        while queue._thread is not None and time.monotonic() < deadline:
            queue._thread.join(0.02)
            if not queue._thread.is_alive():
                break
            with contextlib.suppress(OSError):  # The thread closes the pipe as it ends.
                while queue._reader.poll():
                    os.read(queue._reader.fileno(), 1 << 16)


def cannot_tell_workers(iterator: Any) -> bool:
    """Return True if torch's way of telling the workers to end would hang."""
    # A worker that Ctrl-C ends at the wrong moment leaves the shared event locked for ever.
    done_event = getattr(iterator, "_workers_done_event", None)
    lock = getattr(done_event, "_cond", None)
    if lock is not None:
        if not lock.acquire(timeout=2):
            return True
        lock.release()
    # An iterator that is collected as part of a cycle has had its queues closed before its `__del__` runs.
    for queue in getattr(iterator, "_index_queues", ()):
        finalizer = getattr(queue, "_close", None)
        if finalizer is not None and not finalizer.still_active():
            return True
        if getattr(getattr(queue, "_writer", None), "closed", False):
            return True
    return False
