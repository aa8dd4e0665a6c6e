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
from .restart_policy import LostWorker, RestartPolicy
from .result import BatchResult
from .settings import FetchSettings
from .state import LoaderState
from .supervise import SupervisedIterator
from .trainers import EpochStart, start_of

_GRACE_SECONDS = 5.0  # for the other workers to finish their batches
_UNWINDING_SECONDS = 0.5  # for a hung worker to act on Ctrl-C
_SUSPENDED_SECONDS = 0.5  # between two looks at the workers, which are a tenth of a second apart
_TIMEOUTS_FOR_A_SLOW_BATCH = 10
_AT_REST = (status.IDLE, status.STARTING, status.INTERRUPTED)
_SEED_STEP = 0x9E3779B97F4A7C15  # moves a seed far from those of all the earlier workers


class _WorkersLost(Exception):
    """Leaves torch's methods once all workers have been killed, so that the iterator can be set up anew."""

    def __init__(self, lost: list[LostWorker]) -> None:
        self.lost = lost


class _RemainingKeys:
    """A sampler that gives the `owed` batches of keys again, and then goes on with the iterator `rest`."""

    def __init__(self, owed: list[Any], rest: Iterator[Any]) -> None:
        self._owed: list[Any] = owed[::-1]  # The next one is at the end.
        self._rest = rest
        if isinstance(rest, _RemainingKeys):  # Nested, these would overflow the stack after many restarts.
            self._owed = rest._owed + self._owed
            self._rest = rest._rest

    def __iter__(self) -> _RemainingKeys:
        return self

    def __next__(self) -> Any:
        if self._owed:
            return self._owed.pop()
        return next(self._rest)


class _TorchModes(NamedTuple):
    """The modes of torch that a forked worker inherits.

    New workers get those of the first ones, and not those of the `next` that happens to restart them.
    """

    is_inference: bool
    has_gradients: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls) -> _TorchModes:
        autocast = None
        if torch.is_autocast_enabled("cpu"):
            autocast = torch.get_autocast_dtype("cpu")
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            yield


class RestartingIterator(SupervisedIterator):
    """Replaces all workers when one dies or hangs, and goes on with the epoch.

    It is for torch's own iterator over a map-style dataset, under a policy that goes on past bad samples.
    `RestartPolicy` decides which samples are left out.
    """

    # These attributes are torch's.
    _send_idx: int  # the number of the next batch of keys that goes to a worker
    _base_seed: int
    _num_yielded: int
    _index_sampler: Any
    _sampler_iter: Iterator[Any]

    _restarts_workers = True

    # Running an epoch

    def _adopt(
        self, loader: DataLoader[Any], state: LoaderState, settings: FetchSettings, start: EpochStart, is_plain: bool
    ) -> None:
        self._loader_copy = compat.attributes_of(loader)  # The loader itself may hold this iterator.
        self._sent_keys: dict[int, Any] = {}  # by the number of their batch
        self._is_restarting = False
        self._looked_at = 0.0
        self._modes = _TorchModes.now()
        multiprocessing.util.get_temp_dir()  # Otherwise each worker makes its own, and a killed one leaves it behind.
        super()._adopt(loader, state, settings, start, is_plain)
        if not settings.options.replays(raising=False):
            self._watch.replays = False

    def _begin(self, start: EpochStart) -> None:
        super()._begin(start)
        self._policy = RestartPolicy(self._state, self._settings.options)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, *arguments: Any, **options: Any) -> None:
        """Begin an epoch, or go on with one after a restart. A persistent worker may have been lost since the last."""
        if self._is_restarting:
            self._reset_for_new_workers(loader)
            return
        try:
            super()._reset(loader, first_iter, *arguments, **options)
            return
        except _WorkersLost as error:
            lost = error.lost
        self._begin(start_of(loader))
        self._go_on(lost)

    def _reset_for_new_workers(self, loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
        self._shared_done_event = self._workers_done_event  # After a death, that one is swapped for a dummy.
        super()._reset_for_new_workers(loader, *arguments, **options)

    def _next_index(self) -> Any:
        """Return the sampler's next keys, and keep them until their batch is delivered. torch keeps no record."""
        keys = super()._next_index()  # type: ignore[misc]
        if len(self._sent_keys) > 2 * len(self._task_info) + 16:  # Pruning now and then costs less than at each batch.
            self._sent_keys = {task: self._sent_keys[task] for task in self._task_info}
        if type(keys) is list:
            self._sent_keys[self._send_idx] = keys.copy()  # A sampler may reuse its list.
        else:
            self._sent_keys[self._send_idx] = keys
        return keys

    def _next_result(self) -> Any:
        """Return the next result, or `MISSING` at the end of the epoch, after as many restarts as that takes."""
        with self._lock:
            while True:
                try:
                    result = super()._next_result()
                    break
                except _WorkersLost as error:
                    lost = error.lost
                self._go_on(lost)  # Inside the handler, each error of a new worker would be chained to that one.
            if type(result) is BatchResult:
                self._policy.note_delivery(result.findings, result.size)
            return result

    def _end(self, finished: bool) -> None:
        self._record_unreported()
        super()._end(finished)

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()
        self._record_unreported()

    def _record_unreported(self) -> None:
        """Record the samples that have crashed a worker, if the epoch ends before their batches are delivered."""
        recorder = self._recorder
        if recorder is None:
            return
        unreported = self._policy.take_unreported()
        if unreported:
            recorder.epoch.record([amend(finding, action=None) for finding in unreported])

    # Losing a worker

    def _handle_death(self, worker: int) -> Exception:
        """Stop the other workers, and return the exception that leads to a restart."""
        if self._missing_main_guard(worker) is not None:  # New workers would die in the same way.
            return super()._handle_death(worker)
        self._let_the_others_finish(worker)
        dead = self._dead_workers()  # Others may have died meanwhile.
        if not dead:
            dead = [worker]
        self._kill_workers()
        lost = []
        for each in dead:
            exit_code = self._workers[each].exitcode or 0
            lost.append(self._lost_worker(each, self._diagnose_death(each), exit_code))
        return _WorkersLost(lost)

    def _look_while_waiting(self, began: float, timeout: float) -> bool:
        """Look at the workers, but count no time in which Ctrl-Z or a scheduler had suspended them and this process."""
        now = time.monotonic()
        if now - max(self._looked_at, began) > _SUSPENDED_SECONDS:
            self._wait = None
            began = now
        is_back_to_torch = super()._look_while_waiting(began, timeout)
        self._looked_at = time.monotonic()
        return is_back_to_torch

    def _handle_timeout(self, worker: int, stuck_for: float) -> None:
        """Give a worker up if one sample has taken the whole time. For a slow batch, new ones would be no faster."""
        # A batch that is loaded singly has just shown that each of its samples is quick.
        is_on_whole_batch = self._stage_of(worker) not in (status.LOADING, *_AT_REST)
        is_slow_batch = is_on_whole_batch and self._policy.loads_singly(self._statuses[worker].keys())
        limit = self._timeout
        if is_slow_batch:
            limit *= _TIMEOUTS_FOR_A_SLOW_BATCH
        if stuck_for >= limit:
            lost = self._lost_worker(worker, self._diagnose_stall(worker, self._timeout, stuck_for), None)
            self._let_the_others_finish(worker)
            self._interrupt(worker)
            self._kill_workers()
            raise _WorkersLost([lost])
        is_moving = is_slow_batch or stuck_for < self._timeout / 2
        if is_moving and not self._has_reported_the_wait:
            self._warn_of_a_stall(worker, self._timeout, stuck_for=0)

    def _lost_worker(self, worker: int, finding: Finding, exit_code: int | None) -> LostWorker:
        return LostWorker(finding, exit_code, self._stage_of(worker), self._statuses[worker].keys())

    def _let_the_others_finish(self, lost: int) -> None:
        """Give the other workers time to end their batches.

        One that is killed in the middle of a sample may leave a lock held, or a cache half written.
        """
        compat.skip_further_tasks(self._shared_done_event)
        self._set_turns(status.NEVER)
        others = [worker for worker in range(len(self._workers)) if worker != lost]
        seconds = _GRACE_SECONDS
        if self._timeout:
            seconds = min(seconds, self._timeout)
        self._wait_until_at_rest(others, seconds)

    def _interrupt(self, worker: int) -> None:
        """Send Ctrl-C to a hung worker, so that it lets go of its locks and its subprocesses before it is killed."""
        # A worker inherits the program's own handler, which might take this for the user's wish to stop.
        if os.name != "posix" or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._workers[worker].pid, signal.SIGINT)
        self._wait_until_at_rest([worker], _UNWINDING_SECONDS)

    def _wait_until_at_rest(self, workers: list[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(map(self._is_busy, workers)):
            time.sleep(0.002)

    def _is_busy(self, worker: int) -> bool:
        return self._workers[worker].exitcode is None and self._stage_of(worker) not in _AT_REST

    # Restarting

    def _go_on(self, lost: list[LostWorker]) -> None:
        """Decide what the lost workers mean for their samples, and start new ones. Raise if it is time to give up."""
        recorder = self._recorder
        assert recorder is not None
        owed = [self._sent_keys[task] for task in sorted(self._task_info)]
        warnings = self._policy.decide(lost)
        samples_in_flight = len(owed)
        if self._settings.batched:
            samples_in_flight = sum(map(len, owed))
        last_finding = self._policy.reason_to_give_up(recorder.epoch.seen + samples_in_flight)
        if last_finding is not None:
            raise self._end_with(last_finding)
        try:
            self._restart(owed)
        except BaseException:  # Ctrl-C, or no memory for a fork, has left the iterator half set up.
            self._kill_workers()
            self._watch.table.close_descriptor()
            self._death = amend(lost[0].finding, action="raised")
            raise
        if warnings:  # These come last, since a filter may turn one into an error that the loop catches.
            recorder.epoch.report(warnings)

    def _restart(self, owed: list[Any]) -> None:
        """Shut down what is left of the old workers, and run torch's constructor again on the rest of the epoch."""
        compat.release_queues(self)
        super()._shutdown_workers()  # Our own would record the crashed samples, whose batches are still to come.
        compat.drain_index_queues(self)

        settings = self._settings.for_new_workers(frozenset(self._policy.batches_to_load_singly))
        self._settings = settings
        settings.reopened = [
            handle.descriptor for handle in open_handles(self._dataset) if handle not in settings.handles
        ]
        self._connect(settings)
        self._setup.before_workers_start(settings)

        loader = copy.copy(self._loader_copy)
        loader.collate_fn = settings
        # torch draws the workers' seed from this. It must neither use up the user's generator nor repeat the old seed.
        seed = (self._base_seed + _SEED_STEP) % 2**63
        loader.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)

        # The constructor overwrites these two, which the rest of this epoch and the next one need.
        sampler = self._index_sampler
        yielded = self._num_yielded
        self._is_restarting = True
        self._watching = False
        self._sent_keys = {}
        try:
            with self._modes.applied():
                compat.set_up_again(self, loader, _RemainingKeys(owed, self._sampler_iter))
        finally:
            self._is_restarting = False
            self._index_sampler = sampler
            self._num_yielded = yielded
