"""The readers of map-style datasets. The loader, `scan` and `Schema.infer` all load through these."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, get_worker_info

from .._core.datasets import without_subsets
from .._core.faults import Fault
from .._core.fields import ARRAYS
from .._core.foreign import may_fail
from .._core.randomness import random_state_kept
from .._core.text import error_text
from .attempts import Attempts
from .batch import MISSING, LoadedBatch
from .opened import BatchFiles, OpenedFiles
from .status import ENTRY, LOADING, LOADING_BULK, WorkerStatus

Caught = tuple[type[BaseException], ...]

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


def is_a_workers_death(error: BaseException) -> bool:
    """torch raises the death of a stock loader's worker from a signal handler, in whatever code is running."""
    return get_worker_info() is None and error_text(error).startswith("RuntimeError: DataLoader worker (pid")


class MapReader:
    """Calls `__getitem__` for each key. An exception of a `caught` class becomes that sample's fault."""

    def __init__(
        self,
        dataset: Any,
        status: WorkerStatus,
        caught: Caught = (Exception,),
        files: bool = True,
        attempts: Attempts | None = None,
        timed: bool = False,
    ) -> None:
        self._dataset, self._status, self._caught, self._timed = dataset, status, caught, timed
        self._attempts = Attempts(status) if attempts is None else attempts
        self._opened = OpenedFiles(status) if files and type(without_subsets(dataset)) not in _IN_MEMORY else None

    def read(self, keys: list[Any], go_on: bool, given: Any = None) -> LoadedBatch:
        """Unless it is to `go_on`, it loads nothing after the first failure."""
        dataset, status, attempts, left = self._dataset, self._status, self._attempts, iter(keys)
        samples: list[Any] = []
        starts: list[float] = []
        batch, words = LoadedBatch(samples, keys, []), status.words
        if status.watched:
            status.begin(keys, LOADING)
        batch.opened = opened = None if self._opened is None else BatchFiles(self._opened, samples)
        try:
            while len(samples) < len(keys):
                try:
                    if self._timed or not attempts.are_plain:
                        load = functools.partial(operator.getitem, dataset)
                        for words[ENTRY], key in enumerate(left, len(samples)):
                            starts.append(time.perf_counter())
                            samples.append(dataset[key] if attempts.are_plain else attempts.load(load, key, [key]))
                    elif status.watched:
                        for words[ENTRY], key in enumerate(left, len(samples)):
                            samples.append(dataset[key])
                    else:
                        for key in left:
                            samples.append(dataset[key])
                except self._caught as error:
                    if is_a_workers_death(error):
                        raise
                    batch.faults.append(fault := attempts.fault(error, len(samples)))
                    samples += [MISSING] * (1 if go_on and not fault.fatal else len(keys) - len(samples))
        finally:
            if opened is not None:
                opened.stop()
        if starts:
            batch.seconds = list(map(operator.sub, [*starts[1:], time.perf_counter()], starts))
            batch.retried = attempts.take_retried()
        return batch


class BulkReader:
    """Calls a dataset's own `__getitems__`, which may return a list of samples or a finished batch."""

    def __init__(
        self,
        dataset: Any,
        status: WorkerStatus,
        default_collate: bool,
        replay: bool | None = None,
        attempts: Attempts | None = None,
    ) -> None:
        self._dataset, self._status, self._default, self._replay = dataset, status, default_collate, replay
        self._attempts = Attempts(status) if attempts is None else attempts
        self._finished = False

    def read(self, keys: list[Any], go_on: bool, given: Any = None) -> LoadedBatch:
        """`given` is the keys as the sampler yielded them."""
        batch = self._read(keys, go_on, given)
        batch.retried = self._attempts.take_retried()
        return batch

    def read_singly(self, keys: list[Any]) -> LoadedBatch:
        """So that a crash or a hang is one sample's."""
        return self._search(keys, None, go_on=True)

    def _read(self, keys: list[Any], go_on: bool, given: Any) -> LoadedBatch:
        self._status.begin(keys, LOADING_BULK if len(keys) > 1 else LOADING)
        try:
            return self._batch(self._load(given if hasattr(given, "__len__") else keys), keys)
        except Exception as error:
            failure = self._attempts.fault(error, 0 if len(keys) == 1 else None)
        if failure.entry is None and self._attempts.has_retried(failure):  # each sample has retries of its own
            return self._search(keys, None, go_on)
        may_search = go_on or (self._replay is not False and self._status.wait_for_turn())
        if failure.entry is None and may_search and not failure.fatal:
            with random_state_kept(self._dataset):  # A loop that catches the error goes on from the same state.
                return self._search(keys, failure, go_on)
        if failure.entry is None:
            failure.amend(problem=f"__getitems__ {failure.finding.problem}")
        return LoadedBatch([MISSING] * len(keys), keys, [failure], whole=self._load if self._finished else None)

    def _load(self, keys: Any) -> Any:
        load = self._dataset.__getitems__
        return load(keys) if self._attempts.are_plain else self._attempts.load(load, keys, keys)

    def _is_finished(self, loaded: Any, size: int) -> bool:
        if not self._finished and not self._default:
            columns = isinstance(loaded, list) and 0 < size != len(loaded) and _rows(loaded, size)[0] is not MISSING
            self._finished = not isinstance(loaded, list) or columns
        return self._finished or not isinstance(loaded, (list, tuple))

    def _batch(self, loaded: Any, keys: list[Any]) -> LoadedBatch:
        if self._is_finished(loaded, len(keys)):
            rows = _rows(loaded, len(keys))
            return LoadedBatch(rows, keys, whole=lambda chosen: loaded if chosen is keys else self._load(chosen))
        # A `__getitems__` that filters leaves us no way to tell which sample is which.
        return LoadedBatch(loaded, keys if len(loaded) == len(keys) else None)

    def _search(self, keys: list[Any], failure: Fault | None, go_on: bool) -> LoadedBatch:
        """Find the culprits by loading one key at a time."""
        batch, good = LoadedBatch([MISSING] * len(keys), keys), []
        self._status.begin(keys, LOADING)
        for entry, key in enumerate(keys):
            self._status.words[ENTRY] = entry
            try:
                single = self._batch(self._load([key]), [key])
            except Exception as error:
                batch.faults.append(self._attempts.fault(error, entry))
                if not go_on:
                    return batch
            else:
                batch.samples[entry] = single.samples[0] if single.keys else MISSING
                batch.whole = batch.whole or (single.whole and self._load)
                good.append(entry)
        self._status.set_stage(LOADING_BULK)
        if self._finished:
            batch.whole = self._load
        if not batch.faults and failure is not None:
            # They have all loaded by now, so a run that goes on need leave nothing out.
            problem, detail = f"__getitems__ {failure.finding.problem}", "each of its samples loads on its own"
            failure.amend(problem=problem, details=(detail,), level="warning" if go_on else "error")
            batch.faults.append(failure)
        if (go_on or failure is None) and batch.whole is None and len(good) > 1:
            with may_fail():  # it may pad its samples to one length
                together = self._load([keys[entry] for entry in good])
                for entry, sample in zip(good, together) if len(together) == len(good) else ():
                    batch.samples[entry] = sample
        return batch


def _rows(batch: Any, size: int) -> list[Any]:
    """The samples of a finished batch, where every field has one row for each."""
    columns = (
        list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else None
    )
    if not all(isinstance(c, (*ARRAYS, list)) and getattr(c, "ndim", 1) and len(c) == size for c in columns or [batch]):
        return [MISSING] * size
    if not columns:
        return list(batch)
    return [dict(zip(batch, row)) if isinstance(batch, Mapping) else row for row in zip(*columns)]
