"""Keeping a scan's workers from disturbing one another, or the data."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import numpy as np

from .._checks.handles import Handle
from .._datasets import holdings


def own_positions(handles: list[tuple[Handle, int | None]]) -> None:
    """Give this process a position of its own in each file that it has inherited."""
    for handle, position in handles:
        for path in (f"/proc/self/fd/{handle.descriptor}", getattr(handle.file, "name", "")):
            with contextlib.suppress(OSError, TypeError):
                fresh = os.open(path, os.O_RDONLY)
                os.lseek(fresh, position or 0, os.SEEK_SET)
                os.dup2(fresh, handle.descriptor)
                os.close(fresh)
                break


def _private_copy(mapped: np.memmap[Any, Any]) -> np.memmap[Any, Any]:
    root: Any = mapped
    while isinstance(root.base, np.memmap):
        root = root.base
    whole = np.memmap(root.filename, np.uint8, "c", root.offset, root.nbytes)
    offset = mapped.ctypes.data - root.ctypes.data
    copy = np.ndarray.__new__(np.memmap, mapped.shape, mapped.dtype, whole, offset, mapped.strides)
    vars(copy).update(vars(whole))
    return copy


def protect_files(dataset: Any) -> None:
    """Make the writable memory maps that a dataset holds copy-on-write, in case a transform works in place."""
    for _, _, holder in list(holdings(dataset)):
        contents = holder if isinstance(holder, (list, dict)) else getattr(holder, "__dict__", None)
        if type(contents) not in (list, dict) or (isinstance(holder, list) and not _is_writable_map(holder[:1])):
            continue
        assert contents is not None
        for place, value in list(enumerate(contents) if isinstance(contents, list) else contents.items()):
            if _is_writable_map([value]):
                with contextlib.suppress(OSError, ValueError, TypeError):
                    contents[place] = _private_copy(value)


def _is_writable_map(values: list[Any]) -> bool:
    return any(isinstance(value, np.memmap) and value.mode in ("r+", "w+") for value in values)
