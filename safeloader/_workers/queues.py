"""Passing short messages through torch's queues without their threads.

A queue of `multiprocessing` leaves each write to a thread, so that `put` never blocks. Waking that thread and handing
it the GIL, on the way to a worker and on the way back, takes longer than loading a small batch.
"""

from __future__ import annotations

import multiprocessing.queues
import pickle
import select
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .transport import Call

_LONGEST_MESSAGE = 4092  # bytes; with its length in front it is PIPE_BUF, which a writable pipe takes at once
_LOCK_SECONDS = 0.1  # A process that holds the pipe's lock for longer is blocked, or dead.

# The private attributes of the standard library's queue that `DirectQueue` needs.
_NEEDED = ("_closed", "_on_queue_feeder_error", "_poll", "_reader", "_sem", "_thread", "_wlock", "_writer")


class DirectQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """A queue whose `put` writes to the pipe itself if that cannot block.

    Once a message has been left to the thread, all later ones of this process are too, which keeps them in order.
    """

    has_other_writers = True  # False if no other process writes to it
    _closed: bool
    _on_queue_feeder_error: Callable[[Exception, Any], None]
    _reader: Any
    _sem: Any
    _thread: Any
    _wlock: Any
    _writer: Any

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if self._thread is None and not self._closed:
            try:
                message = bytes(ForkingPickler.dumps(obj))
            except Exception as error:
                self._on_queue_feeder_error(error, obj)  # This prints it, as the thread would.
                return
            if self._write_at_once(message):
                return
            obj = Call(pickle.loads, message)  # Pickling a tensor twice would leave a descriptor open.
        super().put(obj, block, timeout)

    def _write_at_once(self, message: bytes) -> bool:
        """Write the message and return True, or return False if that might block."""
        if len(message) > _LONGEST_MESSAGE:
            return False
        if not self.has_other_writers:  # A Ctrl-C just after `acquire` would leave the lock held, and the queue stuck.
            return self._write_if_there_is_room(message)
        if not self._wlock.acquire(True, _LOCK_SECONDS):
            return False
        try:
            return self._write_if_there_is_room(message)
        finally:
            self._wlock.release()

    def _write_if_there_is_room(self, message: bytes) -> bool:
        if not _is_ready(self._writer, select.POLLOUT, 0) or not self._sem.acquire(False):
            return False
        self._writer.send_bytes(message)
        return True

    def close(self) -> None:
        """Close the queue, and its pipe if there is no thread to do so."""
        super().close()
        if self._thread is None:
            self._reader.close()
            self._writer.close()


def make_direct(queue: Any, has_other_writers: bool) -> None:
    """Turn a queue into a `DirectQueue`, unless it is another library's own kind or this is not Linux."""
    if sys.platform != "linux" or type(queue) is not multiprocessing.queues.Queue:
        return
    if not hasattr(select, "poll") or not all(hasattr(queue, name) for name in _NEEDED):  # gevent may remove `poll`.
        return
    reader = queue._reader  # type: ignore[attr-defined]

    def has_a_message(seconds: float = 0.0) -> bool:
        return _is_ready(reader, select.POLLIN, seconds)

    vars(queue)["_poll"] = has_a_message  # The pipe's own method builds a selector for each call.
    vars(queue)["has_other_writers"] = has_other_writers
    queue.__class__ = DirectQueue


def _is_ready(connection: Any, event: int, seconds: float) -> bool:
    """Return True if this end of a pipe can be read or written, as `event` says, within so many seconds."""
    poller = select.poll()
    poller.register(connection, event)
    return bool(poller.poll(1000 * max(seconds, 0)))
