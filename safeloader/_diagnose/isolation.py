"""Keeping a scan's workers from disturbing one another, or the data."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable
from typing import Any

import numpy as np

from .._checks import handles
from .._core.datasets import holdings


def own_positions(held: list[tuple[handles.Handle, int | None]]) -> None:
    """In a forked worker: a position of its own in each file that the dataset holds, or that is open only to read."""
    import fcntl

    for descriptor in handles.inherited(stat.S_ISREG):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            handles.own_position(descriptor)
    for handle, position in held:
        if not handles.own_position(handle.descriptor):
            with contextlib.suppress(OSError, TypeError, AttributeError), open(handle.file.name, "rb", 0) as fresh:
                fresh.seek(position or 0)
                os.dup2(fresh.fileno(), handle.descriptor)


def _private_copy(mapped: np.memmap[Any, Any]) -> np.memmap[Any, Any]:
    root: Any = mapped
    while isinstance(root.base, np.memmap):
        root = root.base
    whole = np.memmap(root.filename, np.uint8, "c", root.offset, root.nbytes)
    offset = mapped.ctypes.data - root.ctypes.data
    copy = np.ndarray.__new__(np.memmap, mapped.shape, mapped.dtype, whole, offset, mapped.strides)
    vars(copy).update(vars(whole))
    return copy


def protect_files(dataset: Any) -> Callable[[], None]:
    """Make the writable memory maps that a dataset holds copy-on-write. Returns the function that undoes it."""
    swapped = []
    for _, _, holder in list(holdings(dataset)):
        contents: Any = holder if isinstance(holder, (list, dict)) else getattr(holder, "__dict__", None)
        if type(contents) not in (list, dict) or (isinstance(holder, list) and not _is_writable_map(holder[:1])):
            continue
        for place, value in list(enumerate(contents) if isinstance(contents, list) else contents.items()):
            if _is_writable_map([value]):
                with contextlib.suppress(OSError, ValueError, TypeError):
                    contents[place] = _private_copy(value)
                    swapped.append((contents, place, value))

    def undo() -> None:
        for contents, place, value in swapped:
            contents[place] = value

    return undo


def _is_writable_map(values: list[Any]) -> bool:
    return any(isinstance(value, np.memmap) and value.mode in ("r+", "w+") for value in values)
