"""What each worker is doing, kept where the main process can still read it after the worker has died."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import re
import signal
import time
import traceback
from typing import Any, NamedTuple

from .._frames import users_line
from . import compat
from .buffers import Buffer

STARTING, IDLE, LOADING, LOADING_BULK, COLLATING, DIAGNOSING = range(6)
STAGE, ENTRY, SERIAL, KEYS_SIZE = range(4)

_WORDS = 4 * 8
SLOT_SIZE = 128 * 1024
_STACK_SIGNAL = getattr(signal, "SIGVTALRM", None)  # trainers and schedulers have their own uses for SIGUSR1 and 2
_STACK_LINE = re.compile(r'File "(.*)", line (\d+),? in (.*)')


class Activity(NamedTuple):
    stage: int
    entry: int  # a place in the batch, or in the stream
    serial: int


class Slot:
    """One worker's part of the board."""

    def __init__(self, memory: memoryview) -> None:
        self.words = memory[:_WORDS].cast("q")
        self._keys = memory[_WORDS:]

    def begin(self, keys: Any, stage: int) -> None:
        words = self.words
        words[ENTRY] = words[KEYS_SIZE] = 0
        if keys is not None and len(data := pickle.dumps(keys)) <= len(self._keys):
            self._keys[: len(data)] = data
            words[KEYS_SIZE] = len(data)
        words[SERIAL] += 1
        words[STAGE] = stage

    def set_stage(self, stage: int) -> None:
        self.words[STAGE] = stage

    def activity(self) -> Activity:
        return Activity(self.words[STAGE], self.words[ENTRY], self.words[SERIAL])

    def keys(self) -> list[Any] | None:
        try:
            return list(pickle.loads(self._keys[: self.words[KEYS_SIZE]]))
        except Exception:  # none were stored, or the worker died while it wrote them
            return None


class Board:
    """A slot for each worker of one iterator, and a pipe that takes its last stack."""

    def __init__(self, workers: int) -> None:
        self._storage = compat.shared_bytes(workers * SLOT_SIZE + 64)
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(workers if _STACK_SIGNAL else 0)]
        self._readers = [reader for reader, _ in pipes]
        self._writers = [writer for _, writer in pipes]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": []}

    def slot(self, worker: int) -> Slot:
        return Slot(Buffer(self._storage).data((worker + 1) * SLOT_SIZE)[worker * SLOT_SIZE :])

    def take_up(self, worker: int) -> Slot:
        """In the worker."""
        if _STACK_SIGNAL:
            descriptor = self._writers[worker].fileno()
            os.set_blocking(descriptor, False)
            faulthandler.disable()  # an inherited one would not be installed again, in front of torch's handlers
            faulthandler.enable(descriptor, all_threads=False)
            faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=False)
        slot = self.slot(worker)
        slot.set_stage(IDLE)
        return slot

    def note_exit(self, worker: int, error: BaseException) -> None:
        """In the worker: `sys.exit` leaves no stack unless we write one."""
        frames = reversed(traceback.extract_tb(error.__traceback__, -50))
        text = "".join(f'File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames)
        with contextlib.suppress(OSError, IndexError):
            os.write(self._writers[worker].fileno(), text.encode("utf-8", "replace"))

    def workers_started(self) -> None:
        _close(self._writers)

    def last_line(self, worker: int, ask: int | None = None) -> str | None:
        """The user's line in the stack that a dead worker left, or that the live process `ask` gives now."""
        if not self._readers or _STACK_SIGNAL is None:
            return None
        reader, data = self._readers[worker], b""
        with contextlib.suppress(OSError):
            if ask is not None:
                os.kill(ask, _STACK_SIGNAL)
                if reader.poll(1):
                    time.sleep(0.05)  # the stack is written piece by piece
            while reader.poll(0) and (chunk := os.read(reader.fileno(), 65536)):
                data += chunk
        lines = _STACK_LINE.findall(data.decode("utf-8", "replace"))
        return users_line((_unescape(file), int(number), function) for file, number, function in lines)

    def close(self) -> None:
        _close(self._writers)
        _close(self._readers)
        self._storage = None  # type: ignore[assignment]


def _close(pipes: list[Any]) -> None:
    while pipes:
        # The collector closes a pipe without marking it, and its descriptor may belong to another file by now.
        if not gc.is_finalized(pipe := pipes.pop()):
            pipe.close()


def _unescape(path: str) -> str:
    return re.sub(r"\\(?:x|u|U)([0-9a-f]{2,8})", lambda m: m[0].encode().decode("unicode_escape"), path)
