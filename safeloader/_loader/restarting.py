"""Going on after a worker is lost: torch's iterator is set up anew, on the batches that it still owed."""

from __future__ import annotations

import copy
import multiprocessing.util
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._core.findings import Finding, amend
from . import compat
from .link import Link
from .restarts import Loss, Restarts
from .result import BatchResult
from .state import LoaderState
from .supervise import SupervisedIterator
from .trainers import Start, start_of

_FRESH = 0x9E3779B97F4A7C15  # moves a seed far from those of all the earlier workers


class _WorkersLost(Exception):
    def __init__(self, loss: Loss) -> None:
        self.loss = loss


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


class RestartingIterator(SupervisedIterator):
    """For torch's own iterator over a map-style dataset, under a policy that goes on past bad samples."""

    _send_idx: int
    _base_seed: int
    _num_yielded: int
    _index_sampler: Any
    _sampler_iter: Iterator[Any]

    def _adopt(self, loader: DataLoader[Any], state: LoaderState, link: Link, start: Start, plain: bool) -> None:
        self._settings = compat.settings_of(loader)  # not the loader itself, which may hold this iterator
        self._sent: dict[int, Any] = {}
        self._is_restarting = False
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
            loss = lost.loss
        self._begin(start_of(loader))
        self._go_on(loss)

    def _next_result(self) -> Any:
        with self._lock:
            while True:
                try:
                    result = super()._next_result()
                except _WorkersLost as lost:
                    loss = lost.loss
                else:
                    if type(result) is BatchResult:
                        self._restarts.delivered(result.findings, result.size)
                        self._state.has_delivered |= bool(result.size)
                    return result
                self._go_on(loss)

    def _lost(self, worker: int, finding: Finding, exit_code: int | None) -> Exception:
        status = self._statuses[worker]
        return _WorkersLost(Loss(finding, exit_code, status.activity().stage, status.keys()))

    def _timed_out(self, worker: int, since: float) -> None:
        """One sample must take the whole time. For a batch that is merely slow, new workers would be no faster."""
        if since >= self._timeout:
            finding = self._stall(worker, self._timeout, since)
            self._stop_workers()
            raise self._lost(worker, finding, None)
        if since < self._timeout / 2 and not self._warned:
            self._warn_of_a_stall(worker, self._timeout, since)

    def _go_on(self, loss: Loss) -> None:
        owed = [self._sent[task] for task in sorted(self._task_info)]
        warning, recorder = self._restarts.judge(loss), self._recorder
        assert recorder is not None
        in_flight = sum(len(keys) if self._link.batched else 1 for keys in owed)
        if finding := self._restarts.giving_up(recorder.epoch.seen + in_flight):
            raise self._end_with(finding)
        try:
            self._restart(owed)
        except BaseException:  # such as Ctrl-C, or no memory for a fork
            self._stop_workers()
            self._death = amend(loss.finding, action="raised")
            raise
        if warning is not None:
            recorder.epoch.report([warning])

    def _restart(self, owed: list[Any]) -> None:
        compat.release_queues(self)
        super()._shutdown_workers()
        compat.drain_index_queues(self)
        sampler, yielded, settings = self._index_sampler, self._num_yielded, copy.copy(self._settings)
        self._link = link = self._link.for_new_workers(frozenset(self._restarts.singly))
        self._connect(link)
        seed = (self._base_seed + _FRESH) % 2**63
        vars(settings).update(collate_fn=link, generator=torch.Generator().manual_seed(seed))
        self._is_restarting, self._watching, self._sent = True, False, {}
        try:
            compat.set_up_again(self, settings, _Rest(owed, self._sampler_iter))
        finally:
            self._is_restarting, self._index_sampler, self._num_yielded = False, sampler, yielded
