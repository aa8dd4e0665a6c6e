"""Running the user's code again without consequences: in a forked and confined child, for a limited time."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from .._checks.handles import lists_descriptors
from .._core.datasets import load_one, loads_in_bulk
from .._core.text import error_text
from .._workers import opened
from . import confine

SECONDS = 8.0
DIED = "its process ended, as it does at a write to a large shared memory map"
_HUNG = "a load is too slow, or waits for a thread, which a fork does not copy"
_GRACE = 2.0  # how long the parent waits for a load that was under way when the time ran out
_LONGEST_LOAD = 60  # after this a child is ended even in mid-load, since it hangs
_MOST_FAILURES = 3

_T = TypeVar("_T")
Send = Callable[[Any], None]


class Outcome(NamedTuple):
    messages: list[Any]  # what the job sent
    stopped: str | None  # why the job did not run to its end
    hangs: bool = False  # a load did not return in time

    @property
    def needs_a_whole_process(self) -> bool:
        """True if the load needs threads, a connection or a subprocess, none of which a child can have."""
        return self.hangs or self.stopped in (f"loading {confine.CONNECTS}", f"loading {confine.STARTS_A_PROCESS}")


class _Child:
    """The state of a process that is a replay's child."""

    def __init__(self, pipe: Any, deadline: float) -> None:
        self.pipe, self.deadline = pipe, deadline
        self.failures: dict[tuple[int, str], list[Exception]] = {}
        self.counts_failures = True

    def end(self, reason: str | None) -> NoReturn:
        try:
            self.pipe.send((None, reason))
        finally:
            os._exit(0)


_child: _Child | None = None


def why_no_fork() -> str | None:
    """The reason why this process must not fork, if there is one."""
    if not hasattr(os, "fork") or sys.platform != "linux" or not lists_descriptors():
        return "a replay needs Linux"
    if torch.cuda.is_initialized():
        return "CUDA has started in this process, so it cannot fork"
    method = multiprocessing.get_start_method(allow_none=True)
    # From Python 3.14 forkserver is the default, and so need not be the user's choice.
    if method not in (None, "fork", multiprocessing.get_all_start_methods()[0]):
        return f"the start method is {method}, so this process does not fork"
    return None


def load_again(dataset: Any, key: Any) -> Any:
    """Every load of a replay goes through here, so that the replay can stop between two of them."""
    if _child is None:
        return load_one(dataset, key, loads_in_bulk(dataset))
    if time.monotonic() > _child.deadline:
        _child.end("loading is too slow")
    if not _child.counts_failures:
        return load_one(dataset, key, loads_in_bulk(dataset))
    failures = _child.failures.setdefault((id(dataset), repr(key)), [])
    if len(failures) == _MOST_FAILURES:
        raise failures[-1]
    try:
        return load_one(dataset, key, loads_in_bulk(dataset))
    except Exception as error:
        failures.append(error)
        raise


@contextlib.contextmanager
def failures_uncounted() -> Iterator[None]:
    """Lift the limit on failing loads, for a load that is random and so may end otherwise each time."""
    if _child is not None:
        _child.counts_failures = False
    try:
        yield
    finally:
        if _child is not None:
            _child.counts_failures = True


def stream_from_child(job: Callable[[Send], None], seconds: float | None = None) -> Outcome:
    """Run `job` in a child, which may advance generators, fill caches, hang or crash."""
    if reason := why_no_fork():
        return Outcome([], reason)
    deadline = time.monotonic() + (seconds or SECONDS)
    state = random.getstate()  # `random` reseeds itself after a fork
    messages: list[Any] = []
    pid = 0
    try:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours, theirs:
            with _ctrl_c_deferred(), warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads; the time limit covers it
                if (pid := _fork()) == 0:
                    _be_child(job, _Child(theirs, deadline), state)
            theirs.close()
            while ours.poll(max(0.0, deadline + _GRACE - time.monotonic())):
                message, reason = ours.recv()
                if message is None:
                    return Outcome(messages, reason)
                messages.append(message[0])
            return Outcome(messages, _HUNG, hangs=True)
    except (EOFError, OSError):
        return Outcome(messages, DIED if pid else "this process cannot fork now")
    finally:
        if pid:
            _reap(pid)


def _fork() -> int:
    """The child never collects its parent's garbage, whose finalizers may delete files or unmap memory."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        if (pid := os.fork()) == 0:
            gc.freeze()
        return pid
    finally:
        if collecting:
            gc.enable()


def _reap(pid: int) -> None:
    """A child that is still loading is left to finish that load."""

    def wait() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join(0.5)


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Python ignores a KeyboardInterrupt that is raised inside one of the hooks of a fork."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _be_child(job: Callable[[Send], None], child: _Child, state: Any) -> NoReturn:
    global _child
    try:
        import resource

        _child = child
        opened.stop_noting()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        for number in signal.valid_signals():  # the user's handlers may save checkpoints
            if callable(signal.getsignal(number)) or number in (signal.SIGALRM, signal.SIGSEGV):
                signal.signal(number, signal.SIG_DFL)
        signal.alarm(int(child.deadline - time.monotonic()) + _LONGEST_LOAD)
        sys.setprofile(None)
        sys.settrace(None)
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        random.setstate(state)
        confine.confine(child.pipe.fileno(), lambda deed: child.end(f"loading {deed}"))
        job(lambda message: child.pipe.send(((message,), None)))
        child.end(None)
    except Exception as error:
        child.end(f"the replay raised {error_text(error)}")
    finally:
        os._exit(0)


def run_in_child(job: Callable[[], _T]) -> _T | None:
    """The result of `job`, or None if it does not get to one."""
    return next(iter(stream_from_child(lambda send: send(job())).messages), None)
