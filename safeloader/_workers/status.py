"""What each worker is doing, kept where the main process can still read it after the worker has died.

A worker's status is a block of shared memory in four parts: a few 64-bit words, the paths that its current sample has
opened, the stack of a crash or a stall, and the pickled keys of its batch.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import time
import traceback
from typing import Any, NamedTuple

from .._core.datasets import plain_key
from .._core.frames import users_line
from .._core.user_code import may_fail
from . import compat, shared

# The positions in `WorkerStatus.words`. Code on the path of a good batch writes these words itself, to save a call.
STAGE = 0  # one of the stages below
ENTRY = 1  # the position of the current sample in its batch, or in its stream
SERIAL = 2  # grows with each batch, and with any other sign of life
KEYS_SIZE = 3  # the length of the pickled keys, or 0 if there are none
OPENED_ENTRY = 4  # the entry that has opened the stored paths
OPENED_SIZE = 5  # the length of those paths
TURN = 6  # one of the turns below, which the main process writes
OFFSET = 7  # the position of the current batch in a scan's task
GIVES_STACK = 8  # true if the worker answers a signal by writing its stack
IS_ASKED = 9  # true if the main process wants to know, in this epoch, what has changed in the worker's dataset
IS_PAST_FIRST_SAMPLES = 10  # true if an earlier epoch has shown the main process the loader's first samples
KEEPS_BUFFERS = 11  # true if the main process still has the buffers of the worker's last epoch

# The stages of a worker.
STARTING = 0  # It is importing, or in `worker_init_fn`. New memory is zeroed, so nobody has to write this.
IDLE = 1
LOADING = 2  # It is loading the one sample at ENTRY.
LOADING_BULK = 3  # It is loading several samples in one call of `__getitems__`.
COLLATING = 4
DIAGNOSING = 5
WAITING = 6  # It is in `wait_for_turn`.
INTERRUPTED = 7  # Ctrl-C has reached it.

# The turns of a worker, which say whether the training loop wants its batch.
NOW = 0
NOT_YET = 1
NEVER = 2

# Where each part begins, after the words.
_OPENED_START = 128
_STACK_START = 8 * 1024
_KEYS_START = 136 * 1024  # faulthandler writes at most 100 frames

_STACK_LINE = re.compile(r'File "(.*)", line (\d+),? in (.*)')
_ESCAPED_CHARACTER = re.compile(r"\\(?:x|u|U)([0-9a-f]{2,8})")
_CRASHES = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")  # the signals that faulthandler takes


def _stack_signal() -> int:
    """Return the signal that asks a worker on Linux for its stack. Programs have their own uses for the named ones."""
    return signal.SIGRTMAX - 3


def _program_handles_crashes() -> bool:
    """Return True if the program has a handler of its own for crashes, which ours must not replace."""
    handlers = [signal.getsignal(getattr(signal, name)) for name in _CRASHES]
    return faulthandler.is_enabled() or any(map(callable, handlers))


def _is_parent_alive(pid: int) -> bool:
    """Return True while the process that has started this worker lives. `pid` is what `os.getppid` said earlier."""
    if os.name == "posix":
        return os.getppid() == pid
    # Windows gives an orphan no new parent, so the id stays the same.
    parent = multiprocessing.parent_process()
    return parent is None or parent.is_alive()


def _status_size() -> int:
    """Return the size of one worker's status. Only in an anonymous file do the unwritten pages cost nothing."""
    if shared.is_available():
        return 4 << 20
    return 256 << 10


def _unescape(path: str) -> str:
    """Return a path from faulthandler's output, which escapes every character beyond ASCII, as it really is."""
    return _ESCAPED_CHARACTER.sub(lambda match: match[0].encode().decode("unicode_escape"), path)


class Activity(NamedTuple):
    """The words of a status that show progress. A worker whose activity stays the same is stuck."""

    stage: int
    entry: int
    serial: int
    offset: int


class WorkerStatus:
    """What one worker is doing. The worker writes it, and the main process reads it."""

    def __init__(self, memory: memoryview, watched: bool = True) -> None:
        self.watched = watched
        self._parent = os.getppid()  # It is read at the start: a worker may begin to wait when it is an orphan already.
        self.words = memory[:_OPENED_START].cast("q")
        self._opened = memory[_OPENED_START:_STACK_START]
        self._stack = memory[_STACK_START:_KEYS_START]
        self._keys = memory[_KEYS_START:]
        self._stack_file: tuple[int, int] | None = None  # faulthandler's descriptor, and where `_stack` is in its file

    @classmethod
    def unwatched(cls) -> WorkerStatus:
        """Return a status that nobody reads, for a reader in the main process. It has only the words."""
        return cls(memoryview(bytearray(_OPENED_START)), watched=False)

    def begin(self, keys: list[Any] | None, stage: int) -> None:
        """Note that the worker starts on a batch. `keys` is None for a stream."""
        if not self.watched:
            return
        if keys and type(keys[0]) is not int:
            keys = plain_key(keys)
        words = self.words
        # The size is 0 while the keys are written, so a worker that dies meanwhile leaves no half of them.
        words[ENTRY] = words[KEYS_SIZE] = words[OPENED_SIZE] = 0
        if keys is not None:
            data = pickle.dumps(keys)
            if len(data) <= len(self._keys):
                self._keys[: len(data)] = data
                words[KEYS_SIZE] = len(data)
        if self._stack[0]:  # That stack is of a stall that has passed.
            self._clear_stack()
        words[SERIAL] += 1
        words[STAGE] = stage

    def set_stage(self, stage: int) -> None:
        self.words[STAGE] = stage

    def activity(self) -> Activity:
        """Return where the worker is at this moment."""
        return Activity(self.words[STAGE], self.words[ENTRY], self.words[SERIAL], self.words[OFFSET])

    def keys(self) -> list[Any] | None:
        """Return the keys of the worker's latest batch, or None if they are not known."""
        size = self.words[KEYS_SIZE]
        if not size:
            return None
        with may_fail():  # A key may be any object of the user's. If it cannot be unpickled, the keys are not known.
            return list(pickle.loads(self._keys[:size]))
        return None

    def note_opened(self, path: str) -> None:
        """Add a path to those that the current sample has opened, if there is room."""
        data = os.fsencode(path) + b"\0"
        start = self._opened_size()
        end = start + len(data)
        if end <= len(self._opened):
            self._opened[start:end] = data
            self.words[OPENED_SIZE] = end
            self.words[OPENED_ENTRY] = self.words[ENTRY]

    def opened(self) -> list[str]:
        """Return the files that the current sample has opened, and that earlier ones had not."""
        paths = bytes(self._opened[: self._opened_size()]).split(b"\0")[:-1]
        return [os.fsdecode(path) for path in paths]

    def _opened_size(self) -> int:
        """Return the length of the current sample's paths. The reader's loop does not clear an earlier sample's."""
        if self.words[OPENED_ENTRY] != self.words[ENTRY]:
            return 0
        return self.words[OPENED_SIZE]

    def wait_for_turn(self) -> bool:
        """In the worker, wait until the training loop wants this batch. Return False if it has stopped before that."""
        words = self.words
        stage = words[STAGE]
        words[STAGE] = WAITING
        while words[TURN] == NOT_YET and _is_parent_alive(self._parent):
            time.sleep(0.01)
        words[STAGE] = stage
        return words[TURN] == NOW

    def write_stacks_to(self, descriptor: int, status_start: int) -> None:
        """In the worker, have the stack of a crash or a stall written to this status. The program's handlers stay.

        `descriptor` is that of the table's file, in which this status begins at `status_start`.
        """
        self._stack_file = (descriptor, status_start + _STACK_START)
        self._clear_stack()
        if not _program_handles_crashes():
            faulthandler.enable(descriptor, all_threads=False)
        if signal.getsignal(_stack_signal()) == signal.SIG_DFL:
            faulthandler.register(_stack_signal(), descriptor, all_threads=False)
            self.words[GIVES_STACK] = True

    def _clear_stack(self) -> None:
        """Erase the stored stack, and have faulthandler write the next one at the start again."""
        if self._stack[0]:  # Erasing pages that were never written would make them take up memory.
            self._stack[:] = bytes(len(self._stack))
        if self._stack_file is not None:
            os.lseek(*self._stack_file, os.SEEK_SET)

    def note_exit(self, error: BaseException) -> None:
        """In the worker, store the stack of a `sys.exit` in faulthandler's format, since that leaves none by itself."""
        if not self.watched:
            return
        frames = reversed(traceback.extract_tb(error.__traceback__, -50))
        text = "".join(f'File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames)
        data = text.encode("utf-8", "replace")[: len(self._stack) - 1] + b"\0"
        self._stack[: len(data)] = data

    def last_line(self, ask: int | None = None) -> str | None:
        """Return the user's line in the stack that a dead worker left, or that the live process `ask` gives now."""
        if ask is not None and self.words[GIVES_STACK]:
            stack = self._ask_for_stack(ask)
        else:
            stack = self._stack_text()
        lines = _STACK_LINE.findall(stack)
        return users_line((_unescape(file), int(number), function) for file, number, function in lines)

    def _ask_for_stack(self, pid: int) -> str:
        """Signal a live worker, and return the stack that it writes within a second, after any earlier ones."""
        earlier = len(self._stack_text())
        deadline = time.monotonic() + 1
        with contextlib.suppress(OSError):  # It may have ended meanwhile.
            os.kill(pid, _stack_signal())
        while len(self._stack_text()) == earlier and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)  # The stack is written piece by piece.
        return self._stack_text()[earlier:]

    def _stack_text(self) -> str:
        return bytes(self._stack).partition(b"\0")[0].decode("utf-8", "replace")


class StatusTable:
    """The statuses of all the workers of one iterator or scan, in one block of shared memory.

    On Linux that is an anonymous file, to which faulthandler can write. The table holds its descriptor only until the
    workers have started. Elsewhere it is torch's shared memory, and a crash leaves no stack.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._descriptor: int | None = None
        self._storage: Any = None
        size = workers * _status_size()
        if not shared.is_available():
            self._storage = compat.shared_bytes(size)
            return
        self._descriptor = shared.create(size)
        try:
            self._storage = shared.mapped(self._descriptor)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> tuple[Any, Any]:
        """Return either the storage or a handle of the file, for a worker that is spawned."""
        if self._descriptor is None:
            return self._storage, None
        return None, shared.handle_of(self._descriptor)

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self._storage, handle = state
        self._descriptor = None
        if handle is not None:
            descriptor = handle.detach()
            self._descriptor = descriptor
            self._storage = shared.mapped(descriptor)

    def status(self, worker: int) -> WorkerStatus:
        """Return a view of one worker's status."""
        start = worker * _status_size()
        return WorkerStatus(shared.bytes_of(self._storage)[start : start + _status_size()])

    def claim(self, worker: int) -> WorkerStatus:
        """In a worker that has just started, return its own status, set up to receive the stack of a crash."""
        status = self.status(worker)
        if self._descriptor is not None:
            # An inherited descriptor shares its position with the other workers, so the file is opened anew.
            own_descriptor = os.open(shared.path_of(self._descriptor), os.O_WRONLY)
            self.close_descriptor()
            status.write_stacks_to(own_descriptor, worker * _status_size())
        status.set_stage(IDLE)
        return status

    def close_descriptor(self) -> None:
        """Close the descriptor, which only a new worker needs. The statuses can still be read."""
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        """Let go of the descriptor and of the memory."""
        self.close_descriptor()
        self._storage = None
