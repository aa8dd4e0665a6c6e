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
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from .._checks.handles import lists_descriptors
from .._core.datasets import load_one
from .._core.text import error_text
from .._core.unwrap import loads_in_bulk
from .._workers import opened
from . import isolation

SECONDS = 8.0
DIED = "its process ended, as it does at a write to a large shared memory map"
_HUNG = "a load is too slow, or waits for a thread, which a fork does not copy"
_CANNOT_FORK = "this process cannot fork now"
_GRACE = 2.0  # how long the parent waits for a load that was under way when the time ran out
_LONGEST_LOAD = 60  # after this a child is ended even in mid-load, since it hangs
_MOST_FAILURES = 3

_T = TypeVar("_T")
Send = Callable[[Any], None]


class ChildResult(NamedTuple):
    """What a job in a child has sent, and how it ended."""

    messages: list[Any]
    stopped: str | None  # why the job did not run to its end
    hangs: bool = False  # a load did not return in time

    @property
    def needs_a_whole_process(self) -> bool:
        """True if the load needs threads, a connection or a subprocess, none of which a child can have."""
        if self.hangs:
            return True
        return self.stopped in (f"loading {isolation.CONNECTS}", f"loading {isolation.STARTS_A_PROCESS}")


class _End(NamedTuple):
    """A child's last message."""

    reason: str | None  # None if the job has run to its end


class _Child:
    """The state of a process that is a replay's child."""

    def __init__(self, pipe: Connection, deadline: float) -> None:
        self.pipe = pipe
        self.deadline = deadline
        self.failures: dict[tuple[int, str], list[Exception]] = {}  # by dataset and key
        self.counts_failures = True

    def end(self, reason: str | None) -> NoReturn:
        try:
            self.pipe.send(_End(reason))
        finally:
            os._exit(0)


_child: _Child | None = None  # None in any process but a replay's child


def why_no_fork() -> str | None:
    """Return the reason why this process must not fork, if there is one."""
    if not hasattr(os, "fork") or sys.platform != "linux" or not lists_descriptors():
        return "a replay needs Linux"
    if torch.cuda.is_initialized():
        return "CUDA has started in this process, so it cannot fork"

    method = multiprocessing.get_start_method(allow_none=True)
    # From Python 3.14 forkserver is the default, and so need not be the user's choice.
    default = multiprocessing.get_all_start_methods()[0]
    if method not in (None, "fork", default):
        return f"the start method is {method}, so this process does not fork"
    return None


def load_again(dataset: Any, key: Any) -> Any:
    """Load one sample. Every load of a replay goes through here, so that a child can stop between two of them.

    In a child, a sample that has failed a few times is not loaded any more: its last exception is raised again.
    """
    in_bulk = loads_in_bulk(dataset)
    if _child is None:
        return load_one(dataset, key, in_bulk)
    if time.monotonic() > _child.deadline:
        _child.end("loading is too slow")
    if not _child.counts_failures:
        return load_one(dataset, key, in_bulk)

    failures = _child.failures.setdefault((id(dataset), repr(key)), [])
    if len(failures) == _MOST_FAILURES:
        raise failures[-1]
    try:
        return load_one(dataset, key, in_bulk)
    except Exception as error:
        failures.append(error)
        raise


@contextlib.contextmanager
def failures_uncounted() -> Iterator[None]:
    """Lift the limit on failing loads, for a load that may be random and so end otherwise each time."""
    if _child is None:
        yield
        return
    _child.counts_failures = False
    try:
        yield
    finally:
        _child.counts_failures = True


def run_in_child(job: Callable[[], _T]) -> _T | None:
    """Return the result of running `job` in a child, or None if it does not get to one."""
    sent = stream_from_child(lambda send: send(job()))
    return next(iter(sent.messages), None)


def stream_from_child(job: Callable[[Send], None], seconds: float | None = None) -> ChildResult:
    """Run `job` in a child, where it may advance generators, fill caches, hang or crash. Return what it has sent."""
    reason = why_no_fork()
    if reason is not None:
        return ChildResult([], reason)

    deadline = time.monotonic() + (seconds or SECONDS)
    random_state = random.getstate()  # `random` reseeds itself after a fork
    pid = 0
    try:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours, theirs:
            with _ctrl_c_deferred(), warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads; the time limit covers it
                pid = _fork()
                if pid == 0:
                    _be_child(job, _Child(theirs, deadline), random_state)
            theirs.close()
            return _receive(ours, deadline + _GRACE)
    except OSError:
        return ChildResult([], _CANNOT_FORK)
    finally:
        if pid:
            _reap(pid)


def _receive(pipe: Connection, deadline: float) -> ChildResult:
    """Collect a child's messages until it ends, dies or runs out of time."""
    messages: list[Any] = []
    try:
        while pipe.poll(max(0.0, deadline - time.monotonic())):
            message = pipe.recv()
            if isinstance(message, _End):
                return ChildResult(messages, message.reason)
            messages.append(message)
    except (EOFError, OSError):
        return ChildResult(messages, DIED)
    return ChildResult(messages, _HUNG, hangs=True)


def _fork() -> int:
    """Fork a child that never collects its parent's garbage, whose finalizers may delete files or unmap memory."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        pid = os.fork()
        if pid == 0:
            gc.freeze()
        return pid
    finally:
        if was_collecting:
            gc.enable()


def _reap(pid: int) -> None:
    """Wait for a child to end, in a thread: one that is still loading is left to finish that load."""

    def wait() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join(0.5)


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Python ignores a KeyboardInterrupt inside one of the hooks of a fork."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _be_child(job: Callable[[Send], None], child: _Child, random_state: Any) -> NoReturn:
    """Confine this process, run the job and exit. Whatever happens, it never returns into its parent's code."""
    global _child
    try:
        _child = child
        _drop_the_parents_hooks()
        signal.alarm(int(child.deadline - time.monotonic()) + _LONGEST_LOAD)
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        random.setstate(random_state)
        isolation.confine(child.pipe.fileno(), give_up=lambda effect: child.end(f"loading {effect}"))
        job(child.pipe.send)
        child.end(None)
    except Exception as error:
        child.end(f"the replay raised {error_text(error)}")
    finally:
        os._exit(0)


def _drop_the_parents_hooks() -> None:
    """See to it that a crash or a signal in the child writes nothing, and that nothing watches its loads."""
    import resource

    opened.stop_noting()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    for number in signal.valid_signals():  # the user's handlers may save checkpoints
        if callable(signal.getsignal(number)) or number in (signal.SIGALRM, signal.SIGSEGV):
            signal.signal(number, signal.SIG_DFL)
    sys.setprofile(None)
    sys.settrace(None)
