"""Memory that a worker shares with the main process.

It is an anonymous Linux file (memfd), so it does not count against /dev/shm, leaves nothing behind however its
processes end, and needs no descriptor once it is mapped.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing.reduction
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

_REMOVE, _POPULATE_READ = 9, 22  # advice for madvise


@functools.cache
def _memfd_create() -> Any:
    # conda's builds of Python lack os.memfd_create.
    usable = sys.platform == "linux" and os.path.isdir("/proc/self/fd")
    return getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if usable else None


def is_available() -> bool:
    return _memfd_create() is not None


def most_new_buffers() -> int:
    """For one batch. Each holds a descriptor in its worker until the main process has collected it."""
    import resource

    return max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 32, 1024))


def create(size: int) -> int:
    """The descriptor of `size` zeroed bytes. Pages take up memory only once they are written."""
    descriptor: int = _memfd_create()(b"safeloader", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def mapped(descriptor: int) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = torch.UntypedStorage.from_file(  # type: ignore[assignment]
        path_of(descriptor), True, os.fstat(descriptor).st_size
    )
    return storage


def populated(descriptor: int, size: int) -> torch.UntypedStorage:
    """Mapped, with the pages of about `size` bytes in place. Writing them and then mapping them all in one call costs a
    third less than a fault for each. Older kernels refuse that call, harmlessly."""
    size = os.pwritev(descriptor, [bytes(size // 512)] * 512, 0)
    storage = mapped(descriptor)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(size), _POPULATE_READ)
    return storage


def page_releaser(address: int, size: int) -> Callable[[Any], Any]:
    """Return a callback for a weak reference, which frees these pages in every process that has them mapped.

    It is put together from builtins. In a callback that runs Python code, a Ctrl-C would be raised and then ignored.
    """
    call = map(ctypes.CDLL(None).madvise, [ctypes.c_void_p(address)], [ctypes.c_size_t(size)], [_REMOVE])
    return functools.partial(next, call)


def handle_of(descriptor: int) -> Any:
    """A picklable object from which one other process can `detach()` a copy of the descriptor."""
    return multiprocessing.reduction.DupFd(descriptor)


def receive(handle: Any) -> torch.UntypedStorage:
    descriptor = handle.detach()
    try:
        return mapped(descriptor)
    finally:
        os.close(descriptor)


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """A view that keeps the storage alive."""
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return memoryview(memory).cast("B")
