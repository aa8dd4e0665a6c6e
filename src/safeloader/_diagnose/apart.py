"""Running the user's code again without consequences: in a forked child, for a limited time."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import random
import signal
import socket
import stat
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from .._checks import handles
from .._randomness import random_state_kept

SECONDS = 8.0

_T = TypeVar("_T")
Send = Callable[[Any], None]


def can_fork() -> bool:
    return hasattr(os, "fork")


def in_child(job: Callable[[Send], None], dataset: Any, seconds: float) -> tuple[list[Any], bool]:
    """What `job` sent before it returned, crashed or ran out of time, and whether it returned.

    The child may advance generators, fill caches, hang or crash; the caller's dataset stays as it was.
    """
    shared = [] if handles.lists_descriptors() else handles.open_handles(dataset)
    positions = [(handle, handle.position()) for handle in shared]
    state = random.getstate()  # `random` reseeds itself after a fork
    ours, theirs = multiprocessing.Pipe(duplex=False)
    messages: list[Any] = []
    with ours, theirs:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads; the time limit covers it
            pid = os.fork()
        if pid == 0:
            _be_child(job, theirs.send, state, seconds)
        theirs.close()
        deadline = time.monotonic() + seconds
        try:
            with contextlib.suppress(EOFError, OSError):
                while ours.poll(max(0.0, deadline - time.monotonic())):
                    if (message := ours.recv()) is None:
                        return messages, True
                    messages.append(message[0])
                    if time.monotonic() > deadline:
                        break
            return messages, False
        finally:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            for handle, position in positions:  # an inherited file has one position for both processes
                if position is not None and handle.position() not in (position, None):
                    os.lseek(handle.descriptor, position, os.SEEK_SET)


def _be_child(job: Callable[[Send], None], send: Send, state: Any, seconds: float) -> NoReturn:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(int(seconds) + 5)  # in case the parent dies first
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        sys.stdout = sys.stderr = open(silence, "w")  # noqa: SIM115
        sys.setprofile(None)
        sys.settrace(None)
        _let_go_of_the_parents_files(silence)
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        random.setstate(state)
        job(lambda message: send((message,)))
        send(None)
    finally:
        os._exit(0)


def _let_go_of_the_parents_files(silence: int) -> None:
    """Reading an inherited file would move the parent's position, and using a connection would garble its session."""
    for descriptor in handles.inherited(stat.S_ISREG):
        handles.own_position(descriptor)
    for descriptor in handles.inherited(stat.S_ISSOCK):
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                os.dup2(silence, descriptor)


def apart(job: Callable[[], _T], dataset: Any, *, or_here: bool) -> _T | None:
    """The result of `job`, or None if it fails. Where there is no fork, `or_here` lets it run in this process."""
    try:
        if can_fork():
            messages, _ = in_child(lambda send: send(job()), dataset, SECONDS)
            return messages[0] if messages else None
        return here(job) if or_here else None
    except (OSError, ValueError):
        return None


def here(job: Callable[[], _T]) -> _T | None:
    if sys.getprofile() is not None:
        return None
    with contextlib.suppress(Exception), random_state_kept():
        return job()
    return None
