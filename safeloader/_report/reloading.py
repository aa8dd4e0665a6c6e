"""Chooses the process in which `exclude` loads samples again.

That is a confined child if it can be, so that nothing that a load does lasts. Samples that need more than such a child
has get a plain forked process. Where there is no fork, they are loaded in the calling process.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from .._core.datasets import load_one
from .._core.findings import Finding
from .._core.options import read_replay
from .._core.randomness import random_state_kept
from .._core.unwrap import innermost, loads_in_bulk
from .._diagnose import child
from .._diagnose.isolation import protect_files
from .._workers.compat import pose_as_worker
from .recheck import LOST_A_WORKER, Recheck, recheck

SampleTest = Callable[[Any, Finding], Recheck]  # It is given a dataset, and loads the finding's sample from it.
_ChildTask = Callable[[child.Send], None]

_SECONDS_TO_START_SAMPLES = 10.0  # After this, a child starts on no further sample, and a new one takes over.
_LONGEST_WAIT = 60.0


def run_on_each(test: SampleTest, dataset: Any, findings: Sequence[Finding], may_crash: bool) -> list[Recheck]:
    """Return the result of `test` for each finding, or `NOT_LOADED` where it could not be run.

    `may_crash` means that some sample of this dataset has brought a worker down.
    """
    results = [Recheck.NOT_LOADED] * len(findings)
    if not findings or read_replay(None) is False:
        return results
    if child.why_no_fork():
        if may_crash:
            return results
        return _run_in_this_process(test, dataset, findings)

    waiting = []
    for number, finding in enumerate(findings):
        if finding.check in LOST_A_WORKER:
            results[number] = _recheck_as_a_worker(dataset, finding)
        else:
            waiting.append(number)

    # A confined child cannot connect or start a process. The samples that are left by then get a plain one.
    launchers = [_run_confined]
    if not multiprocessing.current_process().daemon:  # A daemon may have no such children.
        launchers.append(_run_unconfined)
    for launch in launchers:
        done = _run_in_children(launch, test, dataset, [findings[number] for number in waiting])
        for number, result in zip(waiting, done):
            results[number] = result
        waiting = waiting[len(done) :]
    return results


def _run_in_children(
    launch: Callable[[_ChildTask], child.ChildResult], test: SampleTest, dataset: Any, findings: Sequence[Finding]
) -> list[Recheck]:
    """Return the results up to the first sample that hangs, or that needs more than such a child has."""
    results: list[Recheck] = []
    while len(results) < len(findings):
        outcome = launch(functools.partial(_test_for_a_while, test, dataset, findings[len(results) :]))
        results += outcome.messages
        if outcome.needs_a_whole_process:
            break
        if outcome.stopped is not None:
            results.append(Recheck.NOT_LOADED)
    return results[: len(findings)]


def _test_for_a_while(test: SampleTest, dataset: Any, findings: Sequence[Finding], send: child.Send) -> None:
    """Send the results for the first findings. It runs in a child, and ends well before that would be killed."""
    protect_files(dataset)
    began = time.monotonic()
    for finding in findings:
        send(test(dataset, finding))
        if time.monotonic() - began > _SECONDS_TO_START_SAMPLES:
            return


def _run_confined(task: _ChildTask) -> child.ChildResult:
    return child.stream_from_child(task, _LONGEST_WAIT)


def _run_unconfined(task: _ChildTask) -> child.ChildResult:
    """Run the task in a plain forked process, like a loader's worker, and collect what it sends."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        task(sender.send)
        sender.send(None)

    process = context.Process(target=work, daemon=True)
    with receiver, sender:
        process.start()
        sender.close()
        messages: list[Recheck] = []
        try:
            while receiver.poll(_LONGEST_WAIT):
                message = receiver.recv()
                if message is None:
                    return child.ChildResult(messages, None)
                messages.append(message)
            return child.ChildResult(messages, "a load hangs", hangs=True)
        except EOFError:
            return child.ChildResult(messages, child.DIED)
        finally:
            process.kill()
            process.join(5.0)


def _recheck_as_a_worker(dataset: Any, finding: Finding) -> Recheck:
    """Load a sample that has crashed or hung in a child of its own. How that child ends is the answer."""

    def task(send: child.Send) -> None:
        pose_as_worker(dataset, 0, 1, seed=0)
        _test_for_a_while(recheck, dataset, [finding], send)

    outcome = child.stream_from_child(task)
    if outcome.messages:
        return Recheck(outcome.messages[0])
    if finding.check == "worker-stalled" and outcome.hangs:
        return Recheck.SHOWS
    if finding.check == "worker-died" and outcome.stopped == child.DIED:
        return Recheck.SHOWS
    return Recheck.NOT_LOADED


def _run_in_this_process(test: SampleTest, dataset: Any, findings: Sequence[Finding]) -> list[Recheck]:
    with random_state_kept(), contextlib.closing(_ShallowCopies(dataset)) as copies:
        return [test(copies, finding) for finding in findings]


class _ShallowCopies(Dataset[Any]):
    """Loads from copies of a dataset's parts. A file that a load opens and keeps must not reach later workers."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._copies: dict[int, Any] = {}  # by the `id` of the original
        self._restorers: list[Callable[[], None]] = []

    def __getitem__(self, index: Any) -> Any:
        part, key = innermost(self._dataset, index)
        if id(part) not in self._copies:
            self._copies[id(part)] = copy.copy(part)
            self._restorers.append(protect_files(self._copies[id(part)]))
        copied = self._copies[id(part)]
        return load_one(copied, key, loads_in_bulk(copied))

    def close(self) -> None:
        for restore in self._restorers:
            restore()
