"""`shared-handle`: a file opened before a fork has one position for all the workers."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.datasets import holdings
from .._core.findings import Finding
from .._core.foreign import may_fail

_DESCRIPTORS = "/proc/self/fd"
ADVICE = "open the file inside __getitem__, or once in each worker (in worker_init_fn, or on first use)"


class Handle(NamedTuple):
    name: str
    file: Any
    descriptor: int

    def position(self) -> int | None:
        try:
            return None if self.file.closed else os.lseek(self.descriptor, 0, os.SEEK_CUR)
        except OSError:
            return None


def open_handles(dataset: Any) -> list[Handle]:
    """The regular files that a dataset holds open for reading, also inside a zip, tar or gzip object."""
    found: dict[int, Handle] = {}
    for name, _, value in holdings(dataset):
        if issubclass(type(value), io.IOBase):
            with may_fail():
                file: Any = getattr(value, "myfileobj", None) or value
                if file.readable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    plain = re.sub(r"(\.(fp|fileobj|myfileobj|_fp|zip|fid|file))+$", "", name)
                    found.setdefault(file.fileno(), Handle(plain if "." in plain else name, file, file.fileno()))
    return list(found.values())


def own_position(descriptor: int, flags: int | None = None) -> bool:
    """Give this process a position of its own in a file that it has inherited. It needs Linux's /proc."""
    import fcntl

    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) if flags is None else flags
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        fresh = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
    except OSError:
        return False
    os.lseek(fresh, position, os.SEEK_SET)
    os.dup2(fresh, descriptor, inheritable=False)
    os.close(fresh)
    return True


def inherited(is_kind: Callable[[int], bool]) -> list[int]:
    """This process's descriptors of one kind, such as `stat.S_ISREG`, where the system lists them."""
    found = []
    for name in os.listdir(_DESCRIPTORS) if lists_descriptors() else ():
        with contextlib.suppress(OSError):
            found += [int(name)] if int(name) > 2 and is_kind(os.fstat(int(name)).st_mode) else []
    return found


def lists_descriptors() -> bool:
    return os.path.isdir(_DESCRIPTORS)


def moved(handle: Handle) -> Finding:
    path = getattr(handle.file, "name", None)
    file = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else None
    problem = (
        f"the workers share one position in the open file {handle.name}{f' ({file})' if file else ''}, "
        "so each may read another's bytes"
    )
    return Finding("shared-handle", problem, "warning", file=file, files=(file,) if file else (), help=(ADVICE,))
