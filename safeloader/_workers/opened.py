"""The files that each sample opens in its one real load, from Python's audit events.

This sees `open`, and so NumPy, Pillow and `torch.load`, but not a library that opens files in C (h5py, OpenCV).
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Collection, Sized
from typing import Any

from .status import WorkerStatus

_REMEMBERED = 4096
_MOST_OF_A_BATCH = 1 << 16
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class _Thread(threading.local):
    batch: BatchFiles | None = None


_thread = _Thread()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (batch := _thread.batch) is not None:
        batch.note(*arguments)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)


def stop_noting() -> None:
    _thread.batch = None


class OpenedFiles:
    """What the earlier good loads of one reader opened. A file counts for a sample only if they did not open it."""

    def __init__(self, status: WorkerStatus) -> None:
        _install()
        self.on_new = status.note_opened if status.watched else None
        self.known: dict[str, None] = {}
        self.kinds: set[str] = set()  # the extensions of which two loads have each opened a file of their own
        self._once: set[str] = set()
        self.usual_count = 0  # how many files of its own the last good load opened

    def remember(self, paths: Collection[str]) -> None:
        """The paths of one good load."""
        if len(self.known) > _REMEMBERED:
            self.known = dict.fromkeys(list(self.known)[_REMEMBERED // 2 :])
        fresh = [_kind(path[path.rfind(".") :]) for path in paths if path not in self.known]
        self.usual_count = sum(map(self.kinds.__contains__, fresh))
        if self.usual_count < len(fresh):
            self.kinds |= self._once.intersection(fresh)
            self._once.update(fresh)
        for path in paths:
            self.known.pop(path, None)
            self.known[path] = None


class BatchFiles:
    """The files of one batch. Until it is stopped, a file belongs to the sample that `samples` gets next."""

    __slots__ = ("_earlier", "_outer", "_paths", "_samples", "_settled")

    def __init__(self, earlier: OpenedFiles, samples: Sized) -> None:
        self._earlier, self._samples = earlier, samples
        self._paths: dict[int, dict[str, bool]] = {}  # by entry; True for a path that was written
        self._settled = False
        self._outer, _thread.batch = _thread.batch, self

    def stop(self) -> None:
        _thread.batch, self._outer, self._samples = self._outer, None, ()

    def note(self, path: Any, mode: Any, flags: int) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        path, paths = os.fsdecode(path), self._paths.setdefault(len(self._samples), {})
        if flags & _WRITING:
            paths[path] = True
        elif path not in paths and len(paths) < _MOST_OF_A_BATCH:
            paths[path] = False
            on_new = self._earlier.on_new
            if on_new and path not in self._earlier.known and path not in self._paths.get(len(self._samples) - 1, ()):
                on_new(path)

    def settle(self, faulty: Collection[int | None] = ()) -> None:
        """Count the other samples of the batch as good loads."""
        if self._paths and not self._settled:
            self._settled = True
            for entry, paths in self._paths.items():
                if entry not in faulty:
                    self._earlier.remember(paths)

    @property
    def usual_count(self) -> int:
        return self._earlier.usual_count

    def is_common(self, path: str) -> bool:
        return path in self._earlier.known

    def is_usual_kind(self, path: str) -> bool:
        """Do good samples open files of their own like this? If not, one load may merely have filled a cache."""
        return _kind(path[path.rfind(".") :]) in self._earlier.kinds

    def by_entry(self, any_kind: bool = False) -> dict[int, list[str]]:
        """The files that each sample has read, by default of the kinds that samples read for themselves."""
        return {
            entry: [path for path, written in paths.items() if not written and (any_kind or self.is_usual_kind(path))]
            for entry, paths in self._paths.items()
        }

    def own(self, entry: int) -> list[str]:
        paths = [path for path, written in self._paths.get(entry, {}).items() if not written]
        return [path for path in paths if not self.is_common(path)]


@functools.lru_cache(maxsize=256)
def _kind(extension: str) -> str:
    extension = extension.lower()
    return next((family[0] for family in _FAMILIES if extension in family), extension if len(extension) < 7 else "")


_FAMILIES = ((".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"), (".wav", ".flac", ".mp3", ".ogg"))
