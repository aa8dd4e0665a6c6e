"""Where `exclude` loads samples again: in a confined child if it can, so that nothing that a load does lasts."""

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

from .._core.datasets import innermost, load_one, loads_in_bulk
from .._core.findings import Finding
from .._core.options import read_replay
from .._core.randomness import random_state_kept
from .._diagnose import child
from .._diagnose.isolation import protect_files
from .._workers.compat import pose_as_worker
from .recheck import LOST_A_WORKER, Result, recheck

Test = Callable[[Any, Finding], Result]
Job = Callable[[child.Send], None]

_TURN_SECONDS = 10.0  # after this a child starts on no further sample
_LONGEST_TURN = 60.0


def rechecked(dataset: Any, findings: Sequence[Finding], test: Test, crashes: bool) -> list[Result]:
    """One result for each finding. `crashes` means that some sample of this dataset has brought a worker down."""
    not_loaded = [Result.NOT_LOADED] * len(findings)
    if not findings or read_replay(None) is False:
        return not_loaded
    if child.why_no_fork():
        return not_loaded if crashes else _in_this_process(dataset, findings, test)
    results = {}
    for place, finding in enumerate(findings):
        if finding.check in LOST_A_WORKER:
            results[place] = _as_a_worker(dataset, finding)
    places = [place for place in range(len(findings)) if place not in results]
    results |= zip(places, _in_children(_confined, dataset, [findings[place] for place in places], test))
    # A confined child cannot connect or start a process. Samples that need to are loaded as in a worker.
    places = [place for place in places if place not in results]
    if not multiprocessing.current_process().daemon:  # which may have no children
        results |= zip(places, _in_children(_unconfined, dataset, [findings[place] for place in places], test))
    return [results.get(place, Result.NOT_LOADED) for place in range(len(findings))]


def _in_children(
    run: Callable[[Job], child.Outcome], dataset: Any, findings: Sequence[Finding], test: Test
) -> list[Result]:
    """The results, up to the first sample that hangs, or needs more than such a child has."""
    results: list[Result] = []
    while len(results) < len(findings):
        outcome = run(functools.partial(_take_a_turn, dataset, findings[len(results) :], test))
        results += outcome.messages
        if outcome.needs_a_whole_process:
            break
        if outcome.stopped is not None:
            results.append(Result.NOT_LOADED)
    return results[: len(findings)]


def _take_a_turn(dataset: Any, findings: Sequence[Finding], test: Test, send: child.Send) -> None:
    protect_files(dataset)
    began = time.monotonic()
    for finding in findings:
        send(test(dataset, finding))
        if time.monotonic() - began > _TURN_SECONDS:
            return


def _confined(job: Job) -> child.Outcome:
    return child.stream_from_child(job, _LONGEST_TURN)


def _unconfined(job: Job) -> child.Outcome:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def work() -> None:
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        job(theirs.send)
        theirs.send(None)

    process = context.Process(target=work, daemon=True)
    with ours, theirs:
        process.start()
        theirs.close()
        messages: list[Any] = []
        try:
            while ours.poll(_LONGEST_TURN):
                message = ours.recv()
                if message is None:
                    return child.Outcome(messages, None)
                messages.append(message)
            return child.Outcome(messages, "a load hangs", hangs=True)
        except EOFError:
            return child.Outcome(messages, child.DIED)
        finally:
            process.kill()
            process.join(5.0)


def _as_a_worker(dataset: Any, finding: Finding) -> Result:
    """A sample that has crashed or hung gets a child of its own, whose end is the answer."""

    def job(send: child.Send) -> None:
        pose_as_worker(dataset, 0, 1, seed=0)
        _take_a_turn(dataset, [finding], functools.partial(recheck, others=()), send)

    outcome = child.stream_from_child(job)
    if outcome.messages:
        return Result(outcome.messages[0])
    if finding.check == "worker-stalled" and outcome.hangs:
        return Result.SHOWS
    if finding.check == "worker-died" and outcome.stopped == child.DIED:
        return Result.SHOWS
    return Result.NOT_LOADED


class _ShallowCopies(Dataset[Any]):
    """Loads from copies of a dataset's parts. A file that a load opens and keeps must not reach later workers."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._copies: dict[int, Any] = {}
        self._undos: list[Callable[[], None]] = []

    def __getitem__(self, index: Any) -> Any:
        part, key = innermost(self._dataset, index)
        if id(part) not in self._copies:
            self._copies[id(part)] = copy.copy(part)
            self._undos.append(protect_files(self._copies[id(part)]))
        ours = self._copies[id(part)]
        return load_one(ours, key, loads_in_bulk(ours))

    def close(self) -> None:
        for undo in self._undos:
            undo()


def _in_this_process(dataset: Any, findings: Sequence[Finding], test: Test) -> list[Result]:
    with random_state_kept(), contextlib.closing(_ShallowCopies(dataset)) as copies:
        return [test(copies, finding) for finding in findings]
