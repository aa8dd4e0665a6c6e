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
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import _C
from torch.utils.data import IterableDataset, dataloader

_STOCK_TYPES = (torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes)
_ITERATOR = ("_collate_fn", "_dataset", "_index_sampler", "_auto_collation", "_next_data", "_reset")
_WITH_WORKERS = ("_workers", "_workers_status", "_task_info", "_rcvd_idx", "_timeout", "_shutdown", "_worker_pids_set")
_HANDLING_DATA = ("__next__", "_next_data", "_process_data")


def _private() -> Any:
    return torch.utils.data._utils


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
    """Have `make` build the fetcher where the collate is a `marker`, unless it returns None."""
    kinds: Any = dataloader._DatasetKind
    stock = kinds.create_fetcher

    def create_fetcher(*arguments: Any, **options: Any) -> Any:
        known = len(arguments) == 5 and not options and isinstance(arguments[3], marker)
        fetcher = make(arguments[3], arguments[1], arguments[4]) if known else None
        return stock(*arguments, **options) if fetcher is None else fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)


def why_not_extensible(iterator: Any, loader: Any) -> str | None:
    """The reason why our iterator and fetcher cannot take this loader's epoch, if there is one."""
    process = getattr(loader.multiprocessing_context, "Process", type(None))
    if loader.num_workers and (
        getattr(loader, "worker_method", None) == "thread" or issubclass(process, threading.Thread)
    ):
        return "its workers are threads"
    needed = (*_ITERATOR, *(("_try_get_data", "_shutdown_workers") if loader.num_workers else ()))
    if missing := [name for name in needed if not hasattr(iterator, name)]:
        return f"this torch's iterator has no {missing[0]}"
    if loader.pin_memory and not hasattr(getattr(_private(), "pin_memory", None), "pin_memory"):
        return "this torch pins memory in another way"
    owners = [cls for cls in type(iterator).__mro__ if any(name in vars(cls) for name in _HANDLING_DATA)]
    foreign = [cls for cls in owners if cls.__module__.partition(".")[0] not in ("torch", "torchdata")]
    return f"its iterator, {foreign[0].__name__}, handles the batches itself" if foreign else None


def why_not_watchable(iterator: Any) -> str | None:
    if missing := [name for name in _WITH_WORKERS if not hasattr(iterator, name)]:
        return f"this torch's iterator has no {missing[0]}"
    return None if all(hasattr(worker, "exitcode") for worker in iterator._workers) else "they are not processes"


def is_plain_iterator(iterator: Any) -> bool:
    """True if all that its stock `__next__` adds to `_next_data` is a count, and a label for the profiler."""
    stock: Any = type(iterator)
    unpatched = getattr(stock.__next__, "__qualname__", None) == "_BaseDataLoaderIter.__next__"
    unpatched = unpatched and not hasattr(stock.__next__, "__wrapped__") and stock.__module__ == dataloader.__name__
    known = hasattr(iterator, "_num_yielded") and hasattr(getattr(_C, "_autograd", None), "_profiler_enabled")
    return unpatched and known and hasattr(iterator, "_IterableDataset_len_called")


def can_restart(iterator: Any) -> bool:
    """Another iterator, such as torchdata's, keeps state of its own about each worker."""
    is_stock = type(iterator) is getattr(dataloader, "_MultiProcessingDataLoaderIter", None)
    known = all(hasattr(iterator, name) for name in ("_next_index", "_sampler_iter", "_base_seed", "_num_yielded"))
    return is_stock and known and not isinstance(iterator._dataset, IterableDataset)


def settings_of(loader: Any) -> types.SimpleNamespace:
    """All that an iterator reads from its loader."""
    computed = {name: getattr(loader, name) for name in ("_auto_collation", "multiprocessing_context")}
    held = {name: getattr(loader, name) for name in vars(loader) if name != "_iterator"}
    return types.SimpleNamespace(**{**held, **computed})


def set_up_again(iterator: Any, settings: Any, sampler: Any) -> None:
    settings._index_sampler = sampler
    dataloader._MultiProcessingDataLoaderIter.__init__(iterator, settings)


def skip_further_tasks(done_event: Any) -> None:
    """Set the workers' event without taking its lock, which a dead one may hold."""
    if (flag := getattr(done_event, "_flag", None)) is not None and hasattr(flag, "release"):
        flag.release()


def release_queues(iterator: Any) -> None:
    """For an iterator whose workers are all dead. One may hold a lock that torch needs to stop its thread."""
    if (lock := getattr(getattr(iterator, "_worker_result_queue", None), "_wlock", None)) is not None:
        lock.acquire(False)
        lock.release()


def drain_index_queues(iterator: Any) -> None:
    """A queue's thread would wait for ever to write long batches of keys to a worker that is dead."""
    for queue in iterator._index_queues:
        deadline = time.monotonic() + 5
        while queue._thread is not None and time.monotonic() < deadline:
            queue._thread.join(0.02)
            if not queue._thread.is_alive():
                break
            with contextlib.suppress(OSError):
                while queue._reader.poll():
                    os.read(queue._reader.fileno(), 1 << 16)


def has_lost_its_pinning_thread(iterator: Any) -> bool:
    thread = getattr(iterator, "_pin_memory_thread", None)
    return thread is not None and not iterator._shutdown and not thread.is_alive()


def next_unlabelled(iterator: Any, otherwise: Any) -> Any:
    """The profiler's label alone takes a tenth of the time of a small batch.

    `otherwise` stands for the stock `__next__`: for a profiler, or to warn of a stream that is longer than it says.
    """
    promised = iterator._IterableDataset_len_called
    if _C._autograd._profiler_enabled() or (promised is not None and iterator._num_yielded >= promised):
        return otherwise
    data = iterator._next_data()
    iterator._num_yielded += 1
    return data


def registered_types() -> tuple[Any, ...]:
    """The types for which someone has changed what `default_collate` does."""
    collate = _private().collate
    return tuple(
        kinds
        for kinds, handler in collate.default_collate_fn_map.items()
        if kinds not in _STOCK_TYPES or getattr(handler, "__module__", None) != collate.__name__
    )


def pin(batch: Any, device: str | None) -> Any:
    return _private().pin_memory.pin_memory(batch, device)


def is_spawning() -> bool:
    """True while arguments are being pickled for a new process."""
    return multiprocessing.context.get_spawning_popen() is not None


_unsignalled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def never_signal(iterator: Any) -> None:
    """For an iterator that is about to start its workers. One may die before `stop_signalling` can be called."""
    _filter_the_signal_table()
    _unsignalled[id(iterator)] = iterator


@functools.cache
def _filter_the_signal_table() -> None:
    module = getattr(_private(), "signal_handling", None)
    if module is not None and (stock := getattr(module, "_set_worker_pids", None)) is not None:
        module._set_worker_pids = lambda key, pids: stock(key, () if key in _unsignalled else pids)


def stop_signalling(iterator: Any) -> None:
    """Take the workers out of torch's SIGCHLD table, whose handler raises wherever the program happens to be."""
    if iterator._worker_pids_set:
        _C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def cannot_tell_workers(iterator: Any) -> bool:
    """True when torch's way of ending the workers would hang.

    An iterator that is collected as part of a cycle has had its queues closed before its `__del__` runs. A worker that
    Ctrl-C ends at the wrong moment leaves the shared event locked for ever.
    """
    if (lock := getattr(getattr(iterator, "_workers_done_event", None), "_cond", None)) is not None:
        if not lock.acquire(timeout=2):
            return True
        lock.release()
    closers = [getattr(queue, "_close", None) for queue in getattr(iterator, "_index_queues", ())]
    return any(closer is not None and not closer.still_active() for closer in closers)
