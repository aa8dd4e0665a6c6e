"""Going on after a worker is lost: torch's iterator is set up anew, on the batches that it still owed."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing.util
import os
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from .._checks.handles import open_handles
from .._core.findings import Finding, amend
from .._workers import status
from . import compat
from .link import Link
from .restarts import Loss, Restarts
from .result import BatchResult
from .state import LoaderState
from .supervise import SupervisedIterator
from .trainers import Start, start_of

_GRACE_SECONDS, _UNWINDING_SECONDS = 5.0, 0.5
_SUSPENDED_SECONDS = 0.5  # between two looks, which are a tenth of a second apart
_PATIENCE = 10  # time-outs, for a whole batch whose samples are each known to be quick
_AT_REST = (status.IDLE, status.STARTING, status.INTERRUPTED)
_FRESH = 0x9E3779B97F4A7C15  # moves a seed far from those of all the earlier workers


class _WorkersLost(Exception):
    def __init__(self, losses: list[Loss]) -> None:
        self.losses = losses


class _Rest:
    """A sampler that gives some batches of keys again, and then goes on where another one is."""

    def __init__(self, again: list[Any], rest: Iterator[Any]) -> None:
        self._again, self._rest = again[::-1], rest
        if isinstance(rest, _Rest):
            self._again, self._rest = rest._again + self._again, rest._rest

    def __iter__(self) -> _Rest:
        return self

    def __next__(self) -> Any:
        return self._again.pop() if self._again else next(self._rest)


class _Surroundings(NamedTuple):
    """A forked worker inherits these. New ones get those of the first, not those of the `next` that restarts them."""

    is_inference: bool
    has_gradients: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls) -> _Surroundings:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            yield


class RestartingIterator(SupervisedIterator):
    """For torch's own iterator over a map-style dataset, under a policy that goes on past bad samples."""

    _restarts_workers = True
    _send_idx: int
    _base_seed: int
    _num_yielded: int
    _index_sampler: Any
    _sampler_iter: Iterator[Any]

    def _adopt(self, loader: DataLoader[Any], state: LoaderState, link: Link, start: Start, plain: bool) -> None:
        self._settings = compat.settings_of(loader)  # not the loader itself, which may hold this iterator
        self._sent: dict[int, Any] = {}
        self._is_restarting, self._polled_at = False, 0.0
        self._surroundings = _Surroundings.now()
        multiprocessing.util.get_temp_dir()  # or each worker makes its own, and one that is killed leaves it behind
        super()._adopt(loader, state, link, start, plain)
        self._watch.replays &= link.options.replays(raising=False)

    def _begin(self, start: Start) -> None:
        super()._begin(start)
        self._restarts = Restarts(self._state, self._link.options)

    def _end(self, finished: bool) -> None:
        self._record_unreported()
        super()._end(finished)

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()
        self._record_unreported()

    def _record_unreported(self) -> None:
        if (recorder := self._recorder) is not None and (unreported := self._restarts.take_unreported()):
            recorder.epoch.record([amend(finding, action=None) for finding in unreported])

    def _next_index(self) -> Any:
        keys, sent = super()._next_index(), self._sent  # type: ignore[misc]
        if len(sent) > 2 * len(self._task_info) + 16:
            self._sent = sent = {task: sent[task] for task in self._task_info}
        sent[self._send_idx] = keys.copy() if type(keys) is list else keys  # a sampler may reuse its list
        return keys

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        if self._is_restarting:
            return self._reset_for_new_workers(loader)
        try:
            return super()._reset(loader, first_iter, *arguments, **options)
        except _WorkersLost as lost:  # a persistent one, between two epochs
            losses = lost.losses
        self._begin(start_of(loader))
        self._go_on(losses)

    def _reset_for_new_workers(self, loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
        self._done_event = self._workers_done_event
        super()._reset_for_new_workers(loader, *arguments, **options)

    def _next_result(self) -> Any:
        with self._lock:
            while True:
                try:
                    result = super()._next_result()
                except _WorkersLost as lost:
                    losses = lost.losses
                else:
                    if type(result) is BatchResult:
                        self._restarts.delivered(result.findings, result.size)
                        self._state.has_delivered |= bool(result.size)
                    return result
                self._go_on(losses)

    def _died(self, worker: int) -> Exception:
        self._let_the_others_finish(worker)
        dead = self._dead() or [worker]
        self._stop_workers()
        losses = [self._loss(each, self._diagnosis(each), self._workers[each].exitcode or 0) for each in dead]
        return _WorkersLost(losses)

    def _loss(self, worker: int, finding: Finding, exit_code: int | None) -> Loss:
        return Loss(finding, exit_code, self._statuses[worker].activity().stage, self._statuses[worker].keys())

    def _let_the_others_finish(self, lost: int) -> None:
        """One that is killed in the middle of a sample may leave a lock held, or a cache half written."""
        compat.skip_further_tasks(self._done_event)
        self._set_turns(status.NEVER)
        others = [each for each in range(len(self._workers)) if each != lost]
        self._wait_for(others, min(_GRACE_SECONDS, self._timeout or _GRACE_SECONDS))

    def _wait_for(self, workers: list[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            self._workers[each].exitcode is None and self._statuses[each].activity().stage not in _AT_REST
            for each in workers
        ):
            time.sleep(0.002)

    def _waited(self, began: float, timeout: float) -> bool:
        now = time.monotonic()
        if now - max(self._polled_at, began) > _SUSPENDED_SECONDS:  # by Ctrl-Z or a scheduler, with the workers
            self._waiting_since, began = None, now
        over = super()._waited(began, timeout)
        self._polled_at = time.monotonic()
        return over

    def _timed_out(self, worker: int, since: float) -> None:
        """One sample must take the whole time. For a batch that is merely slow, new workers would be no faster."""
        keys, stage = self._statuses[worker].keys(), self._statuses[worker].activity().stage
        is_slow = stage not in (status.LOADING, *_AT_REST) and self._restarts.loads_singly(keys)
        if since >= self._timeout * (_PATIENCE if is_slow else 1):
            loss = self._loss(worker, self._stall(worker, self._timeout, since), None)
            self._let_the_others_finish(worker)
            if os.name == "posix" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                with contextlib.suppress(ProcessLookupError):  # so that it lets go of its locks and its subprocesses
                    os.kill(self._workers[worker].pid, signal.SIGINT)
                self._wait_for([worker], _UNWINDING_SECONDS)
            self._stop_workers()
            raise _WorkersLost([loss])
        if (is_slow or since < self._timeout / 2) and not self._warned:
            self._warn_of_a_stall(worker, self._timeout, 0)

    def _go_on(self, losses: list[Loss]) -> None:
        owed = [self._sent[task] for task in sorted(self._task_info)]
        warnings, recorder = list(filter(None, map(self._restarts.judge, losses))), self._recorder
        assert recorder is not None
        in_flight = sum(len(keys) if self._link.batched else 1 for keys in owed)
        if finding := self._restarts.giving_up(recorder.epoch.seen + in_flight):
            raise self._end_with(finding)
        try:
            self._restart(owed)
        except BaseException:  # such as Ctrl-C, or no memory for a fork
            self._stop_workers()
            self._watch.table.workers_started()
            self._death = amend(losses[0].finding, action="raised")
            raise
        if warnings:
            recorder.epoch.report(warnings)

    def _restart(self, owed: list[Any]) -> None:
        compat.release_queues(self)
        super()._shutdown_workers()
        compat.drain_index_queues(self)
        sampler, yielded, settings = self._index_sampler, self._num_yielded, copy.copy(self._settings)
        self._link = link = self._link.for_new_workers(frozenset(self._restarts.singly))
        link.reopened = [each.descriptor for each in open_handles(self._dataset) if each not in link.handles]
        self._connect(link)
        seed = (self._base_seed + _FRESH) % 2**63
        vars(settings).update(collate_fn=link, generator=torch.Generator(torch.get_default_device()).manual_seed(seed))
        self._is_restarting, self._watching, self._sent = True, False, {}
        try:
            with self._surroundings.again():
                compat.set_up_again(self, settings, _Rest(owed, self._sampler_iter))
        finally:
            self._is_restarting, self._index_sampler, self._num_yielded = False, sampler, yielded
