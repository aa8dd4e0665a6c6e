"""The readers of map-style datasets. The loader, `scan` and `Schema.infer` all load through these."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, get_worker_info

from .._core.faults import Fault
from .._core.fields import ARRAYS
from .._core.randomness import random_state_kept
from .._core.text import error_text
from .._core.unwrap import without_subsets
from .._core.user_code import may_fail
from .attempts import Attempts
from .batch import MISSING, LoadedBatch
from .opened import BatchFiles, OpenedFiles
from .status import ENTRY, LOADING, LOADING_BULK, WorkerStatus

Caught = tuple[type[BaseException], ...]

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)  # datasets that open no files


def is_a_workers_death(error: BaseException) -> bool:
    """Return True if this error is the death of some stock loader's worker, and so no fault of the sample.

    torch raises that from a signal handler, in whatever code the main process happens to be running.
    """
    return get_worker_info() is None and error_text(error).startswith("RuntimeError: DataLoader worker (pid")


class MapReader:
    """Calls `__getitem__` for each key. An exception of a `caught` class becomes that sample's fault.

    With `files` it records the files that each sample opens, and with `timed` how long each load takes.
    """

    def __init__(
        self,
        dataset: Any,
        status: WorkerStatus,
        caught: Caught = (Exception,),
        files: bool = True,
        attempts: Attempts | None = None,
        timed: bool = False,
    ) -> None:
        if attempts is None:
            attempts = Attempts(status)
        self._dataset = dataset
        self._status = status
        self._caught = caught
        self._attempts = attempts
        self._is_timed_or_retried = timed or not attempts.loads_just_once
        self._opened: OpenedFiles | None = None
        if files and type(without_subsets(dataset)) not in _IN_MEMORY:
            self._opened = OpenedFiles(status)

    def read(self, keys: list[Any], go_on: bool, given: Any = None) -> LoadedBatch:
        """Return the samples of `keys`, with `MISSING` for each one that has not loaded.

        Unless it is to `go_on`, it loads nothing after the first failure. Only `BulkReader` has a use for `given`.
        """
        samples: list[Any] = []
        start_times: list[float] = []
        batch = LoadedBatch(samples, keys, [])
        keys_left = iter(keys)
        if self._status.watched:
            self._status.begin(keys, LOADING)
        if self._opened is not None:
            batch.opened = BatchFiles(self._opened, samples)
        try:
            while len(samples) < len(keys):
                try:
                    self._load_until_failure(keys_left, samples, start_times)
                except self._caught as error:
                    if is_a_workers_death(error):
                        raise
                    self._note_failure(batch, error, len(keys), go_on)
        finally:
            if batch.opened is not None:
                batch.opened.stop()
        if start_times:
            end_times = [*start_times[1:], time.perf_counter()]
            batch.seconds = list(map(operator.sub, end_times, start_times))
            batch.retried = self._attempts.take_retried()
        return batch

    def _load_until_failure(self, keys: Iterator[Any], samples: list[Any], start_times: list[float]) -> None:
        """Append the sample of each key to `samples`, until the keys run out or a load raises.

        Every sample passes through one of these loops, so each does no more than its case needs. `for words[ENTRY]`
        is the cheapest way to note in the worker's status which sample is loading, in case the worker dies.
        """
        dataset = self._dataset
        words = self._status.words
        if self._is_timed_or_retried:
            attempts = self._attempts
            load = functools.partial(operator.getitem, dataset)
            for words[ENTRY], key in enumerate(keys, len(samples)):
                start_times.append(time.perf_counter())
                if attempts.loads_just_once:
                    samples.append(dataset[key])
                else:
                    samples.append(attempts.load(load, key, [key]))
        elif self._status.watched:
            for words[ENTRY], key in enumerate(keys, len(samples)):
                samples.append(dataset[key])
        else:
            for key in keys:
                samples.append(dataset[key])

    def _note_failure(self, batch: LoadedBatch, error: BaseException, size: int, go_on: bool) -> None:
        """Record the fault of the sample that was loading, and mark it as missing, with the rest if reading ends."""
        entry = len(batch.samples)
        fault = self._attempts.fault(error, entry)
        batch.faults.append(fault)
        if go_on and not fault.fatal:
            batch.samples.append(MISSING)
        else:
            batch.samples.extend([MISSING] * (size - entry))


class BulkReader:
    """Calls a dataset's own `__getitems__`, which may return a list of samples or a finished batch.

    `default_collate` says whether the result goes to torch's default collate, and `replay` is the user's option.
    """

    def __init__(
        self,
        dataset: Any,
        status: WorkerStatus,
        default_collate: bool,
        replay: bool | None = None,
        attempts: Attempts | None = None,
    ) -> None:
        if attempts is None:
            attempts = Attempts(status)
        self._dataset = dataset
        self._status = status
        self._has_default_collate = default_collate
        self._replay = replay
        self._attempts = attempts
        self._gives_finished_batches = False

    def read(self, keys: list[Any], go_on: bool, given: Any = None) -> LoadedBatch:
        """Return the samples of `keys`. The dataset gets them as the sampler has `given` them, such as in a tensor."""
        if not hasattr(given, "__len__"):  # A generator has been used up in making `keys`.
            given = keys
        batch = self._read_together(keys, go_on, given)
        batch.retried = self._attempts.take_retried()
        return batch

    def read_singly(self, keys: list[Any]) -> LoadedBatch:
        """Return the samples of `keys`, loaded one at a time, so that a crash or a hang is one sample's."""
        return self._read_one_by_one(keys, None, go_on=True)

    def _read_together(self, keys: list[Any], go_on: bool, given: Any) -> LoadedBatch:
        """Load the batch in one call. If that fails, look for the sample at fault, where a second load is allowed."""
        if len(keys) > 1:
            self._status.begin(keys, LOADING_BULK)
        else:
            self._status.begin(keys, LOADING)
        try:
            return self._as_batch(self._load(given), keys)
        except Exception as error:
            failure = self._attempts.fault(error, 0 if len(keys) == 1 else None)
        return self._after_failure(keys, failure, go_on)

    def _after_failure(self, keys: list[Any], failure: Fault, go_on: bool) -> LoadedBatch:
        """Return the batch for which `__getitems__` has raised, with the faults of single samples if they are found."""
        is_unplaced = failure.entry is None
        if is_unplaced and self._attempts.has_retried(failure):
            return self._read_one_by_one(keys, None, go_on)  # Each sample has retries of its own.
        may_load_again = go_on or self._may_replay()
        if is_unplaced and may_load_again and not failure.fatal:
            with random_state_kept(self._dataset):  # A loop that catches the error goes on from the same state.
                return self._read_one_by_one(keys, failure, go_on)
        if is_unplaced:
            failure.amend(problem=f"__getitems__ {failure.finding.problem}")
        batch = LoadedBatch([MISSING] * len(keys), keys, [failure])
        if self._gives_finished_batches:
            batch.whole = self._load
        return batch

    def _may_replay(self) -> bool:
        """Return True once the training loop wants this batch. A worker runs ahead, and the loop may stop before."""
        return self._replay is not False and self._status.wait_for_turn()

    def _load(self, keys: Any) -> Any:
        load = self._dataset.__getitems__
        if self._attempts.loads_just_once:
            return load(keys)
        return self._attempts.load(load, keys, keys)

    def _as_batch(self, loaded: Any, keys: list[Any]) -> LoadedBatch:
        """Return what `__getitems__` has made of `keys` as a `LoadedBatch`."""
        if self._is_finished_batch(loaded, len(keys)):

            def whole(chosen: list[Any]) -> Any:
                if chosen is keys:
                    return loaded
                return self._load(chosen)

            return LoadedBatch(_rows(loaded, len(keys)), keys, whole=whole)
        if len(loaded) != len(keys):  # A `__getitems__` that filters leaves no way to tell which sample is which.
            return LoadedBatch(loaded)
        return LoadedBatch(loaded, keys)

    def _is_finished_batch(self, loaded: Any, size: int) -> bool:
        """Return True if `loaded` is a finished batch, and False if it is a list of samples.

        Under a custom collate a True is remembered, since a list of columns may later be just as long as its batch.
        """
        if not self._gives_finished_batches and not self._has_default_collate:
            self._gives_finished_batches = not isinstance(loaded, list) or _is_a_list_of_columns(loaded, size)
        return self._gives_finished_batches or not isinstance(loaded, (list, tuple))

    def _read_one_by_one(self, keys: list[Any], failure: Fault | None, go_on: bool) -> LoadedBatch:
        """Load one key at a time, to find the samples at fault. `failure` is that of loading them all together."""
        batch = LoadedBatch([MISSING] * len(keys), keys)
        good_entries = []
        self._status.begin(keys, LOADING)
        for entry, key in enumerate(keys):
            self._status.words[ENTRY] = entry
            try:
                single = self._as_batch(self._load([key]), [key])
            except Exception as error:
                batch.faults.append(self._attempts.fault(error, entry))
                if go_on:
                    continue
                return batch
            good_entries.append(entry)
            if single.keys:
                batch.samples[entry] = single.samples[0]
            if single.whole is not None:
                batch.whole = self._load
        self._status.set_stage(LOADING_BULK)
        if self._gives_finished_batches:
            batch.whole = self._load
        if failure is not None and not batch.faults:
            _blame_no_sample(failure, go_on)
            batch.faults.append(failure)
        will_be_collated = go_on or failure is None
        if will_be_collated and batch.whole is None and len(good_entries) > 1:
            self._load_again_together(batch.samples, keys, good_entries)
        return batch

    def _load_again_together(self, samples: list[Any], keys: list[Any], entries: list[int]) -> None:
        """Replace these entries of `samples` with those of one call, as `__getitems__` may pad them to one length."""
        with may_fail():  # If the dataset refuses them together, the samples that it gave singly are the answer.
            together = self._load([keys[entry] for entry in entries])
            if len(together) == len(entries):
                for entry, sample in zip(entries, together):
                    samples[entry] = sample


def _blame_no_sample(failure: Fault, go_on: bool) -> None:
    """Reword the failure of a batch whose samples have all loaded singly. A run that goes on leaves nothing out."""
    failure.amend(
        problem=f"__getitems__ {failure.finding.problem}",
        details=("each of its samples loads on its own",),
        level="warning" if go_on else "error",
    )


def _is_a_list_of_columns(loaded: list[Any], size: int) -> bool:
    """Return True for a list such as `[images, labels]`, which has one item for each field and not for each sample."""
    if size == 0 or size == len(loaded):
        return False
    return _rows(loaded, size)[0] is not MISSING


def _has_rows(column: Any, size: int) -> bool:
    """Return True if this is an array or a list of `size` rows."""
    if not isinstance(column, (*ARRAYS, list)) or not getattr(column, "ndim", 1):
        return False
    return len(column) == size


def _rows(batch: Any, size: int) -> list[Any]:
    """Return the samples of a finished batch. They are `MISSING` unless every field has one row for each sample."""
    if isinstance(batch, Mapping):
        columns = list(batch.values())
    elif isinstance(batch, (tuple, list)):
        columns = list(batch)
    elif _has_rows(batch, size):
        return list(batch)
    else:
        columns = []
    if not columns or not all(_has_rows(column, size) for column in columns):
        return [MISSING] * size
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row)) for row in zip(*columns)]
    return list(zip(*columns))
