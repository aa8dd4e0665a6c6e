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

_MOST_REMEMBERED = 4096  # paths that good loads have opened
_MOST_OF_A_SAMPLE = 1 << 16
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_IMAGES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"})
_SOUNDS = frozenset({".wav", ".flac", ".mp3", ".ogg"})
_LONGEST_EXTENSION = 6  # with its dot


class _Thread(threading.local):
    """Holds the record of the batch that this thread is loading, if there is one."""

    batch: BatchFiles | None = None


_thread = _Thread()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Pass an opened file on to the current batch. Python calls this for every audit event of the whole process."""
    if event == "open":
        batch = _thread.batch
        if batch is not None:
            batch.note(*arguments)


@functools.cache
def _install_audit_hook() -> None:
    """Add the hook, just once: Python has no way to take one out again."""
    sys.addaudithook(_audit)


def stop_noting() -> None:
    """Stop recording files in this thread. A child that is forked in the middle of a batch calls this."""
    _thread.batch = None


def _kind_of(path: str) -> str:
    """Return the kind of a file: its extension, but one word for all images, and one for all sounds."""
    extension = path[path.rfind(".") :].lower()
    if extension in _IMAGES:
        return "image"
    if extension in _SOUNDS:
        return "sound"
    if len(extension) > _LONGEST_EXTENSION:
        return ""
    return extension


class OpenedFiles:
    """What the earlier good loads of one reader opened. A file counts for a sample only if they did not open it."""

    def __init__(self, status: WorkerStatus) -> None:
        _install_audit_hook()
        self.status = status
        self.known: dict[str, None] = {}  # a set of paths, with the last one opened at the end
        self.usual_kinds: set[str] = set()  # two loads have each opened a file of their own of these kinds
        self._kinds_seen: set[str] = set()
        self.usual_count = 0  # how many files of its own the last good load opened

    def remember(self, paths: Collection[str]) -> None:
        """Add the paths that one good load has opened."""
        if len(self.known) > _MOST_REMEMBERED:
            self.known = dict.fromkeys(list(self.known)[_MOST_REMEMBERED // 2 :])
        kinds = [_kind_of(path) for path in paths if path not in self.known]
        self.usual_count = sum(map(self.usual_kinds.__contains__, kinds))
        if self.usual_count < len(kinds):
            self.usual_kinds |= self._kinds_seen.intersection(kinds)
            self._kinds_seen.update(kinds)
        for path in paths:
            # A file that every sample opens moves to the end each time, and so is never forgotten.
            self.known.pop(path, None)
            self.known[path] = None


class BatchFiles:
    """The files that the samples of one batch open.

    It records from the moment that it is made until `stop`. A file belongs to the sample that `samples` gets next, so
    the reader's loop needs to tell it nothing.
    """

    __slots__ = ("_earlier", "_is_settled", "_outer", "_paths", "_samples")

    def __init__(self, earlier: OpenedFiles, samples: Sized) -> None:
        self._earlier = earlier
        self._samples = samples
        self._paths: dict[int, dict[str, bool]] = {}  # by entry; True for a path that was written
        self._is_settled = False
        self._outer = _thread.batch  # A dataset may itself read from a loader.
        _thread.batch = self

    def stop(self) -> None:
        """Stop recording, and let go of the samples."""
        _thread.batch = self._outer
        self._outer = None
        self._samples = ()

    def note(self, path: Any, mode: Any, flags: int) -> None:
        """Record a file for the sample that is loading. The arguments are those of the audit event `open`."""
        if not isinstance(path, (str, bytes, os.PathLike)):  # It is a descriptor.
            return
        path = os.fsdecode(path)
        entry = len(self._samples)
        paths = self._paths.setdefault(entry, {})
        if flags & _WRITING:
            paths[path] = True
            return
        if path in paths or len(paths) >= _MOST_OF_A_SAMPLE:
            return
        paths[path] = False
        status = self._earlier.status
        if not status.watched or path in self._earlier.known:
            return
        if path not in self._paths.get(entry - 1, ()):
            status.note_opened(path)  # There the main process can still read it, if this file crashes the worker.

    def settle(self, faulty: Collection[int | None] = ()) -> None:
        """Count the samples of the batch as good loads, but for the `faulty` entries. Only the first call counts."""
        if not self._paths or self._is_settled:
            return
        self._is_settled = True
        for entry, paths in self._paths.items():
            if entry not in faulty:
                self._earlier.remember(paths)

    @property
    def usual_count(self) -> int:
        """The number of files of its own that the last good load opened."""
        return self._earlier.usual_count

    def is_common(self, path: str) -> bool:
        """Return True if a good load has opened this file too."""
        return path in self._earlier.known

    def is_usual_kind(self, path: str) -> bool:
        """Return True if good samples open files of their own like this. If not, a load may have filled a cache."""
        return _kind_of(path) in self._earlier.usual_kinds

    def by_entry(self, any_kind: bool = False) -> dict[int, list[str]]:
        """Return the files that each sample has read, by default only of the kinds that samples read for themselves."""
        return {
            entry: [path for path in self._read_by(entry) if any_kind or self.is_usual_kind(path)]
            for entry in self._paths
        }

    def own(self, entry: int) -> list[str]:
        """Return the files that this sample has read, and that no good load has opened."""
        return [path for path in self._read_by(entry) if not self.is_common(path)]

    def _read_by(self, entry: int) -> list[str]:
        """Return the files that this sample has read. One that it has also written is a cache or a log."""
        return [path for path, was_written in self._paths.get(entry, {}).items() if not was_written]
