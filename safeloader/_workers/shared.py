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

_MADV_REMOVE = 9
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1


@functools.cache
def _memfd_create() -> Any:
    """Return the C library's `memfd_create`, or None. conda's builds of Python lack `os.memfd_create`."""
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fd"):
        return None
    return getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def is_available() -> bool:
    """Return True if this system has such memory. Where it does not, torch's own shared memory is used."""
    return _memfd_create() is not None


def most_new_buffers() -> int:
    """Return how many buffers one batch may make. Each holds a descriptor until the main process has collected it."""
    import resource  # Windows has no such module.

    most_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, min(most_descriptors // 32, 1024))


def create(size: int) -> int:
    """Return the descriptor of `size` zeroed bytes. Pages take up memory only once they are written."""
    descriptor: int = _memfd_create()(b"safeloader", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def path_of(descriptor: int) -> str:
    """Return a path by which this process can open the anonymous file again."""
    return f"/proc/self/fd/{descriptor}"


def mapped(descriptor: int) -> torch.UntypedStorage:
    """Return a storage on the whole file. It stays valid after the descriptor is closed."""
    size = os.fstat(descriptor).st_size
    storage: torch.UntypedStorage = torch.UntypedStorage.from_file(path_of(descriptor), True, size)  # type: ignore[assignment]
    return storage


def populated(descriptor: int, size: int) -> torch.UntypedStorage:
    """Return a storage on the whole file, with the pages of about its first `size` bytes in place.

    Writing them and then mapping them all in one call costs a third less than a page fault for each. Older kernels
    refuse that call, harmlessly.
    """
    written = os.pwritev(descriptor, [bytes(size // 512)] * 512, 0)
    storage = mapped(descriptor)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(written), _MADV_POPULATE_READ)
    return storage


def page_releaser(address: int, size: int) -> Callable[[Any], Any]:
    """Return a callback for a weak reference, which frees these pages in every process that has them mapped.

    It is put together from builtins. In a callback that runs Python code, a Ctrl-C would be raised and then ignored.
    """
    call = map(ctypes.CDLL(None).madvise, [ctypes.c_void_p(address)], [ctypes.c_size_t(size)], [_MADV_REMOVE])
    return functools.partial(next, call)


def handle_of(descriptor: int) -> Any:
    """Return a picklable object from which one other process can `detach()` a copy of the descriptor."""
    return multiprocessing.reduction.DupFd(descriptor)


def receive(handle: Any) -> torch.UntypedStorage:
    """Return a storage on the memory for which another process has made this handle. No descriptor stays open."""
    descriptor = handle.detach()
    try:
        return mapped(descriptor)
    finally:
        os.close(descriptor)


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Return a view of the storage's bytes, which keeps the storage alive."""
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return memoryview(memory).cast("B")
