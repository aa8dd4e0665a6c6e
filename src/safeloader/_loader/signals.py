"""torch reports a dead worker from a SIGCHLD handler, wherever the main thread happens to be. Ours stands in front."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

from . import compat


class Owner(Protocol):
    def worker_signalled(self, pid: int) -> bool:
        """Raise, or return True, if the dead process is one of this owner's workers."""


class _Handler:
    def __init__(self) -> None:
        self.owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self.starting = 0
        self._previous: Any = None
        self._pid = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous(number, frame)
        except RuntimeError as error:
            match = re.match(r"DataLoader worker \(pid (\d+)\)", str(error))
            if match is None or self._pid != os.getpid():
                raise
            pid, original = int(match[1]), error
        else:
            return
        owners: list[Owner] = list(self.owners)
        # An iterator that is still starting finds its dead worker at the first `next`.
        if not any(owner.worker_signalled(pid) for owner in owners) and not self.starting:
            raise original

    def update(self) -> None:
        if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
            return
        if self.starting or self.owners:
            compat.install_death_handler()
            if self._previous is None and callable(current := signal.getsignal(signal.SIGCHLD)):
                self._previous, self._pid = current, os.getpid()
                signal.signal(signal.SIGCHLD, self)
        elif id(signal.getsignal(signal.SIGCHLD)) == id(self):  # one who has chained to us since needs `_previous`
            signal.signal(signal.SIGCHLD, self._previous)
            self._previous = None


_handler = _Handler()


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    _handler.starting += 1
    try:
        _handler.update()
        yield
    finally:
        _handler.starting -= 1
        _handler.update()


def watch(owner: Owner) -> None:
    _handler.owners.add(owner)


def unwatch(owner: Owner) -> None:
    _handler.owners.discard(owner)
    _handler.update()
