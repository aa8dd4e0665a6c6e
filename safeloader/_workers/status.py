"""What each worker is doing, kept where the main process can still read it after the worker has died."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import re
import signal
import time
import traceback
from typing import Any, NamedTuple

from .._core.datasets import plain_key
from .._core.foreign import may_fail
from .._core.frames import users_line
from . import compat, shared

STARTING, IDLE, LOADING, LOADING_BULK, COLLATING, DIAGNOSING, WAITING, INTERRUPTED = range(8)
STAGE, ENTRY, SERIAL, KEYS_SIZE, OPENED_ENTRY, OPENED_SIZE, TURN, OFFSET, GIVES_STACK = range(9)
NOW, NOT_YET, NEVER = range(3)  # is the main process waiting for this worker's batch?

_OPENED, _STACK, _KEYS = 128, 8 * 1024, 136 * 1024  # where each part starts; faulthandler writes at most 100 frames
_STACK_LINE = re.compile(r'File "(.*)", line (\d+),? in (.*)')
_CRASHES = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")  # the signals that faulthandler takes


def _stack_signal() -> int:
    """Return the signal that asks a worker on Linux for its stack. Programs have their own uses for the named ones."""
    return signal.SIGRTMAX - 3


def _program_handles_crashes() -> bool:
    handlers = [signal.getsignal(getattr(signal, name)) for name in _CRASHES]
    return faulthandler.is_enabled() or any(map(callable, handlers))


def status_size() -> int:
    return (4 << 20) if shared.is_available() else (256 << 10)


class Activity(NamedTuple):
    stage: int
    entry: int  # a place in the batch, or in the stream
    serial: int
    offset: int  # of the batch in a scan's task


class WorkerStatus:
    """What one worker is doing."""

    def __init__(self, memory: memoryview, watched: bool = True) -> None:
        self.watched = watched
        self.words = memory[:_OPENED].cast("q")
        self._opened, self._stack, self._keys = memory[_OPENED:_STACK], memory[_STACK:_KEYS], memory[_KEYS:]
        self._stack_file: tuple[int, int] | None = None

    @classmethod
    def unwatched(cls) -> WorkerStatus:
        """For a reader in the main process."""
        return cls(memoryview(bytearray(_OPENED)), watched=False)

    def begin(self, keys: list[Any] | None, stage: int) -> None:
        if not self.watched:
            return
        words, keys = self.words, keys if not keys or type(keys[0]) is int else plain_key(keys)
        words[ENTRY] = words[KEYS_SIZE] = words[OPENED_SIZE] = 0
        if keys is not None and len(data := pickle.dumps(keys)) <= len(self._keys):
            self._keys[: len(data)] = data
            words[KEYS_SIZE] = len(data)
        if self._stack[0]:
            self._clear_stack()
        words[SERIAL] += 1
        words[STAGE] = stage

    def set_stage(self, stage: int) -> None:
        self.words[STAGE] = stage

    def activity(self) -> Activity:
        return Activity(self.words[STAGE], self.words[ENTRY], self.words[SERIAL], self.words[OFFSET])

    def keys(self) -> list[Any] | None:
        with may_fail():  # none were stored, or the worker died while it wrote them
            return list(pickle.loads(self._keys[: self.words[KEYS_SIZE]]))
        return None

    def note_opened(self, path: str) -> None:
        words, data = self.words, os.fsencode(path) + b"\0"
        start = words[OPENED_SIZE] if words[OPENED_ENTRY] == words[ENTRY] else 0
        if start + len(data) <= len(self._opened):
            self._opened[start : start + len(data)] = data
            words[OPENED_SIZE], words[OPENED_ENTRY] = start + len(data), words[ENTRY]

    def opened(self) -> list[str]:
        """The files that the sample in progress has opened, and earlier ones had not."""
        size = self.words[OPENED_SIZE] if self.words[OPENED_ENTRY] == self.words[ENTRY] else 0
        return [os.fsdecode(path) for path in bytes(self._opened[:size]).split(b"\0")[:-1]]

    def wait_for_turn(self) -> bool:
        """In the worker: wait until the training loop wants this batch. False if it has stopped before that."""
        words, parent = self.words, os.getppid()
        stage, words[STAGE] = words[STAGE], WAITING
        while words[TURN] == NOT_YET and os.getppid() == parent:
            time.sleep(0.01)
        words[STAGE] = stage
        return words[TURN] == NOW

    def write_stacks_to(self, descriptor: int, slot_start: int) -> None:
        """In the worker: write the stack of a crash or a stall to the table's file. The program's own handlers stay."""
        self._stack_file = descriptor, slot_start + _STACK
        self._clear_stack()
        if not _program_handles_crashes():
            faulthandler.enable(descriptor, all_threads=False)
        if signal.getsignal(_stack_signal()) == signal.SIG_DFL:
            faulthandler.register(_stack_signal(), descriptor, all_threads=False)
            self.words[GIVES_STACK] = True

    def _clear_stack(self) -> None:
        if self._stack[0]:
            self._stack[:] = bytes(len(self._stack))
        if self._stack_file is not None:
            os.lseek(*self._stack_file, os.SEEK_SET)

    def note_exit(self, error: BaseException) -> None:
        """In the worker: `sys.exit` leaves no stack unless we write one."""
        frames = reversed(traceback.extract_tb(error.__traceback__, -50))
        text = "".join(f'File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames)
        data = text.encode("utf-8", "replace")[: len(self._stack) - 1] + b"\0"
        if self.watched:
            self._stack[: len(data)] = data

    def last_line(self, ask: int | None = None) -> str | None:
        """The user's line in the stack that a dead worker left, or that the live process `ask` gives now."""
        known = 0
        if ask is not None and self.words[GIVES_STACK]:
            known, deadline = len(self._stack_text()), time.monotonic() + 1
            with contextlib.suppress(OSError):
                os.kill(ask, _stack_signal())
            while len(self._stack_text()) == known and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.05)  # the stack is written piece by piece
        lines = _STACK_LINE.findall(self._stack_text()[known:])
        return users_line((_unescape(file), int(number), function) for file, number, function in lines)

    def _stack_text(self) -> str:
        return bytes(self._stack).partition(b"\0")[0].decode("utf-8", "replace")


class StatusTable:
    """The status of each worker of one iterator. It holds one descriptor, and only until the workers have started."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._descriptor = shared.create(workers * status_size()) if shared.is_available() else None
        self._storage: Any = None
        try:
            size = workers * status_size()
            self._storage = compat.shared_bytes(size) if self._descriptor is None else shared.mapped(self._descriptor)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> Any:
        return (self._storage, None) if self._descriptor is None else (None, shared.handle_of(self._descriptor))

    def __setstate__(self, state: Any) -> None:
        storage, handle = state
        self._descriptor = handle and handle.detach()
        self._storage = storage if self._descriptor is None else shared.mapped(self._descriptor)

    def status(self, worker: int) -> WorkerStatus:
        return WorkerStatus(shared.bytes_of(self._storage)[worker * status_size() : (worker + 1) * status_size()])

    def take_up(self, worker: int) -> WorkerStatus:
        """In the worker."""
        status = self.status(worker)
        if self._descriptor is not None:
            own = os.open(shared.path_of(self._descriptor), os.O_WRONLY)  # with a position of its own
            self.workers_started()
            status.write_stacks_to(own, worker * status_size())
        status.set_stage(IDLE)
        return status

    def workers_started(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        self.workers_started()
        self._storage = None


def _unescape(path: str) -> str:
    return re.sub(r"\\(?:x|u|U)([0-9a-f]{2,8})", lambda m: m[0].encode().decode("unicode_escape"), path)
