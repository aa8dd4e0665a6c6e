"""`shared-handle`: a file that was opened before a fork has one position for all the workers.

The functions that find such files, and that give a process a position of its own, also serve replays and scans.
"""

from __future__ import annotations

import io
import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.datasets import holdings
from .._core.faults import Fault, new_fault
from .._core.user_code import may_fail
from .evidence import WorkerEvidence

ADVICE = "open the file inside __getitem__, or once in each worker (in worker_init_fn, or on first use)"

_DESCRIPTORS = "/proc/self/fd"
_STDERR = 2

# The attributes in which the objects of zipfile, tarfile, gzip and NumPy keep the file that they read.
_INNER_FILE = re.compile(r"(\.(fp|fileobj|myfileobj|_fp|zip|fid|file))+$")


def shared_handles(evidence: WorkerEvidence) -> list[Fault]:
    """Return a fault for each inherited file whose position a worker has seen move."""
    faults = []
    for file in evidence.moved_files:
        name = file.name
        if file.path:
            name += f" ({file.path})"
        problem = f"the workers share one position in the open file {name}, so each may read another's bytes"
        fault = new_fault(problem, ADVICE)
        if file.path:
            fault.amend(file=file.path, files=(file.path,))
        faults.append(fault)
    return faults


class Handle(NamedTuple):
    """A file that a dataset holds open."""

    name: str  # The way to it from the dataset, such as "dataset.archive".
    file: Any
    descriptor: int

    def position(self) -> int | None:
        """Return the position that the system keeps for the file, or None if it has been closed."""
        try:
            if self.file.closed:
                return None
            return os.lseek(self.descriptor, 0, os.SEEK_CUR)
        except OSError:
            return None

    def path(self) -> str | None:
        """Return the path that the file was opened by, or None if it was opened by its descriptor."""
        path = getattr(self.file, "name", None)
        if isinstance(path, (str, bytes, os.PathLike)):
            return os.fsdecode(path)
        return None


def open_handles(dataset: Any) -> list[Handle]:
    """Return the regular files that a dataset holds open for reading, also inside a zip, tar or gzip object."""
    by_descriptor: dict[int, Handle] = {}
    for name, _, value in holdings(dataset):
        if not issubclass(type(value), io.IOBase):
            continue
        handle = _as_handle(name, value)
        if handle is not None:
            by_descriptor.setdefault(handle.descriptor, handle)
    return list(by_descriptor.values())


def _as_handle(name: str, file_object: Any) -> Handle | None:
    """Return the handle of a file object, or None unless it reads from a regular file."""
    with may_fail():  # The user's object raises if it is closed or has no file behind it, and then it is no handle.
        file = getattr(file_object, "myfileobj", None) or file_object  # A GzipFile has its file there.
        if file.readable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return Handle(_name_for_the_user(name), file, file.fileno())
    return None


def _name_for_the_user(name: str) -> str:
    """Return the name of the object that the user has opened: "dataset.archive" for "dataset.archive.fp"."""
    outer_name = _INNER_FILE.sub("", name)
    if "." in outer_name:
        return outer_name
    return name  # The dataset's own attribute has one of those names.


def take_own_position(descriptor: int, flags: int | None = None) -> bool:
    """Give this process a position of its own in a file that it has inherited. Return False if that cannot be done.

    The file is opened anew through Linux's /proc, with `flags` or else with those that it has.
    """
    import fcntl  # Windows has none.

    try:
        if flags is None:
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        reopened = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
    except OSError:
        return False
    os.lseek(reopened, position, os.SEEK_SET)
    os.dup2(reopened, descriptor, inheritable=False)
    os.close(reopened)
    return True


def inherited_descriptors(is_kind: Callable[[int], bool]) -> list[int]:
    """Return this process's descriptors whose mode passes a test such as `stat.S_ISREG`, but for the standard three."""
    if not lists_descriptors():
        return []
    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        if descriptor <= _STDERR:
            continue
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:  # The listing includes its own descriptor, which is closed by now.
            continue
        if is_kind(mode):
            found.append(descriptor)
    return found


def lists_descriptors() -> bool:
    """Return True on a system that lists a process's open descriptors, as Linux does."""
    return os.path.isdir(_DESCRIPTORS)
