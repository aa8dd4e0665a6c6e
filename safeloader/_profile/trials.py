"""The loaders that stand in for the user's, so that its epoch count, findings, state and workers are not touched."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import multiprocessing
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._core import history
from .._core.errors import SafeLoaderWarning
from .._inspect.given import Given, options_of
from .._loader.collate import CheckedCollate
from .._loader.trainers import split_collate
from .keys import Keys


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the batches of a profile from the guard, and their findings from the warnings and the logger."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger = logging.getLogger("safeloader")
    logger.addFilter(is_from_another_thread)
    try:
        with history.set_aside(), warnings.catch_warnings():
            warnings.simplefilter("ignore", SafeLoaderWarning)
            yield
    finally:
        logger.removeFilter(is_from_another_thread)


class Trials:
    """Makes loaders with the user's dataset, keys, collate and checks, and any number of workers."""

    def __init__(self, given: Given, keys: Keys | None) -> None:
        """`keys` is None for a stream."""
        self._given = given
        self._keys = keys
        self._collate = _with_checks_of_its_own(given.loader)

    @property
    def start_method(self) -> str:
        """How the user's loader starts workers. Asking does not fix the program's default."""
        context = self._given.loader.multiprocessing_context
        if context is not None:
            return str(context.get_start_method())
        return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]

    def loader(self, workers: int, timeout: float = 0) -> DataLoader[Any]:
        """Return a new loader. That of a map-style dataset never ends."""
        original = self._given.loader
        arguments = self._batching()
        if workers:
            arguments.update(
                worker_init_fn=original.worker_init_fn,
                prefetch_factor=original.prefetch_factor,
                multiprocessing_context=original.multiprocessing_context or self.start_method,
                persistent_workers=True,  # A short stream is read many times.
                timeout=timeout,
            )
            if not getattr(original, "in_order", True):
                arguments["in_order"] = False
        pins = original.pin_memory and torch.cuda.is_initialized()  # A program that has started CUDA cannot fork.
        return DataLoader(original.dataset, num_workers=workers, collate_fn=self._collate, pin_memory=pins, **arguments)

    def _batching(self) -> dict[str, Any]:
        if self._keys is None:
            return {"batch_size": self._given.batch_size, "drop_last": self._given.loader.drop_last}
        if self._given.is_batched:
            return {"batch_sampler": self._keys}
        return {"batch_size": None, "sampler": self._keys}


def _with_checks_of_its_own(loader: DataLoader[Any]) -> Any:
    """Return the loader's collate. If it has our checks, they have a new state, write no log and replay nothing."""
    prepare, checked = split_collate(loader.collate_fn)
    if not isinstance(checked, CheckedCollate):
        return loader.collate_fn
    options = dataclasses.replace(options_of(checked, loader), log=None, replay=False)
    collate = CheckedCollate(checked.collate, options, None, [])
    if prepare is None:
        return collate
    trainers_collate: Any = copy.copy(loader.collate_fn)
    trainers_collate.data_collator = collate
    return trainers_collate


class Batches:
    """Takes batches from a loader, epoch after epoch, and goes on after one that fails."""

    _MOST_FAILURES_IN_A_ROW = 5

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.iterator: Iterator[Any] | None = None
        self.error: Exception | None = None  # the first
        self._loader = loader
        self._misses_in_a_row = 0

    @property
    def has_more(self) -> bool:
        """False once the loader has failed, or has been empty, several times in a row."""
        return self._misses_in_a_row < self._MOST_FAILURES_IN_A_ROW

    def start(self) -> None:
        """Begin an epoch."""
        self.iterator = iter(self._loader)

    def take(self) -> bool:
        """Load a batch, and return True. Return False if it has failed, or if there is none."""
        try:
            self._next()
        except StopIteration:
            self._misses_in_a_row = self._MOST_FAILURES_IN_A_ROW
            return False
        except Exception as error:
            self.error = self.error or error
            self._misses_in_a_row += 1
            return False
        self._misses_in_a_row = 0
        return True

    def _next(self) -> None:
        if self.iterator is not None:
            with contextlib.suppress(StopIteration):
                next(self.iterator)
                return
        self.iterator = iter(self._loader)
        next(self.iterator)
