"""Cutting a process off from what it shares with others, so that loading a sample again changes nothing.

A replay's child is wholly confined. A scan's worker only gets its own positions in files, and its own memory maps.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .._checks import handles
from .._core.datasets import holdings

# What a confined load may be about to do. Each follows the word "loading".
CHANGES_FILES = "changes files"
STARTS_A_PROCESS = "starts or signals a process"
CONNECTS = "makes a connection"
READS_A_PIPE = "reads a pipe"

_AUDIT_EVENTS = {
    CHANGES_FILES: (
        *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"),
        *("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
    ),
    STARTS_A_PROCESS: (
        *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"),
        *("os.kill", "os.killpg"),
    ),
    CONNECTS: ("socket.connect", "socket.sendto"),
}
_SIDE_EFFECTS = {event: effect for effect, events in _AUDIT_EVENTS.items() for event in events}

_MAPS = "/proc/self/maps"
_LARGEST_COPY = 1 << 20

# Numbers of the Linux kernel that Python has no names for.
_MAP_FIXED = 0x10
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_ASK_VERSION = 1
_LANDLOCK_WRITE_FILE = 0x2
_LANDLOCK_REMOVE_OR_MAKE = 0x1FF0  # an entry of any kind
_LANDLOCK_TRUNCATE = 0x4000  # from version 3
_PR_SET_NO_NEW_PRIVS = 38


def confine(keep: int, give_up: Callable[[str], NoReturn]) -> None:
    """Cut a forked child off from its parent and from the disk, for good.

    `keep` is the one descriptor that stays usable. `give_up` is told what a load is about to do, before it does.
    """
    _cut_descriptors(keep)
    _protect_shared_memory()
    _deny_writes_in_the_kernel()
    sys.dont_write_bytecode = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        effect = _side_effect_of(event, arguments)
        if effect is not None:
            give_up(effect)

    sys.addaudithook(audit)


def _side_effect_of(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return what an audit event would do to the world outside this process, or None if it is harmless."""
    if event == "open":
        return _side_effect_of_opening(*arguments)
    if event == "os.mkdir" and os.path.isdir(arguments[0]):
        return None
    if event == "os.kill" and arguments[0] == os.getpid():
        return None
    return _SIDE_EFFECTS.get(event)


def _side_effect_of_opening(path: Any, mode: Any, flags: int) -> str | None:
    if isinstance(path, int) or path == os.devnull:
        return None
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return CHANGES_FILES
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            return READS_A_PIPE
    return None


def _cut_descriptors(keep: int) -> None:
    """Leave each file readable at a position of the child's own, and make any other descriptor give EBADF."""
    unusable = os.open("/", os.O_PATH)
    silence = os.open(os.devnull, os.O_WRONLY)

    inherited = set(handles.inherited_descriptors(lambda mode: not stat.S_ISDIR(mode)))
    for descriptor in inherited - {keep, silence}:
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if is_file and handles.take_own_position(descriptor, os.O_RDONLY):
            continue
        os.dup2(unusable, descriptor)

    standard_streams = {0: unusable, 1: silence, 2: silence}
    for descriptor, replacement in standard_streams.items():
        if descriptor != keep:
            os.dup2(replacement, descriptor)
    sys.stdout = sys.stderr = open(silence, "w")  # noqa: SIM115


def _protect_shared_memory() -> None:
    """Keep a replay from writing to memory that it shares with its parent.

    A small mapping, such as a lock or a counter, becomes a private copy. A large one, or a device's, becomes read-only.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    with open(_MAPS, "rb") as maps:
        rows = [line.split() for line in maps]

    for addresses, rights, _offset, _device, _inode, *words in rows:
        if b"w" not in rights or b"s" not in rights:
            continue
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        size = end - start
        name = b"".join(words[:1])

        if size > _LARGEST_COPY or _is_a_device(name):
            succeeded = libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ) == 0
        else:
            succeeded = _replace_with_a_copy(libc, start, size)
        if not succeeded:
            raise OSError(ctypes.get_errno(), "a shared mapping cannot be protected", os.fsdecode(name))


def _is_a_device(mapping_name: bytes) -> bool:
    if mapping_name.startswith((b"/dev/shm/", b"/dev/zero")):
        return False  # these are plain shared memory
    return mapping_name.startswith((b"/dev/", b"anon_inode"))


def _replace_with_a_copy(libc: ctypes.CDLL, start: int, size: int) -> bool:
    """Put private memory with the same contents at the address of a mapping. Return False if the kernel refuses."""
    data = ctypes.string_at(start, size)
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if libc.mmap(ctypes.c_void_p(start), ctypes.c_size_t(size), rights, flags, -1, ctypes.c_long(0)) != start:
        return False
    ctypes.memmove(start, data, size)
    return True


def _deny_writes_in_the_kernel() -> None:
    """Forbid writes with Landlock, where the kernel has it. No audit hook sees a library that opens files in C."""
    libc = ctypes.CDLL(None)
    version = libc.syscall(_LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), _LANDLOCK_ASK_VERSION)
    if version <= 0:
        return

    rights = _LANDLOCK_WRITE_FILE | _LANDLOCK_REMOVE_OR_MAKE
    if version >= 3:
        rights |= _LANDLOCK_TRUNCATE
    denied = ctypes.c_uint64(rights)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, ctypes.byref(denied), ctypes.c_size_t(ctypes.sizeof(denied)), 0)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def own_positions(held: list[tuple[handles.Handle, int | None]]) -> None:
    """Give a forked worker a position of its own in each file that is open only to read, or that the dataset holds.

    `held` has the dataset's files, each with the position that it had before the fork.
    """
    import fcntl

    for descriptor in handles.inherited_descriptors(stat.S_ISREG):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            handles.take_own_position(descriptor)

    for handle, position in held:
        if handles.take_own_position(handle.descriptor):
            continue
        # The file may still be opened anew by its name, if it has one.
        with contextlib.suppress(OSError, TypeError, AttributeError), open(handle.file.name, "rb", 0) as fresh:
            fresh.seek(position or 0)
            os.dup2(fresh.fileno(), handle.descriptor)


def protect_files(dataset: Any) -> Callable[[], None]:
    """Make the writable memory maps that a dataset holds copy-on-write. Return the function that undoes it."""
    swapped = []
    for _, _, holder in list(holdings(dataset)):
        for container, key, mapped in _writable_maps_in(holder):
            with contextlib.suppress(OSError, ValueError, TypeError):  # its file may be gone, or have no name
                container[key] = _private_copy(mapped)
                swapped.append((container, key, mapped))

    def undo() -> None:
        for container, key, mapped in swapped:
            container[key] = mapped

    return undo


def _writable_maps_in(holder: Any) -> list[tuple[Any, Any, np.memmap[Any, Any]]]:
    """Return the writable memory maps directly in a list, dict or object, each after its container and its key."""
    container = holder
    if not isinstance(holder, (list, dict)):
        container = getattr(holder, "__dict__", None)

    if type(container) is dict:
        items = list(container.items())
    elif type(container) is list and container and _is_writable_map(container[0]):  # any other list may be very long
        items = list(enumerate(container))
    else:
        return []
    return [(container, key, value) for key, value in items if _is_writable_map(value)]


def _is_writable_map(value: Any) -> bool:
    return isinstance(value, np.memmap) and value.mode in ("r+", "w+")


def _private_copy(mapped: np.memmap[Any, Any]) -> np.memmap[Any, Any]:
    """Return the same view of the same file, but with writes that stay in this process."""
    root: Any = mapped
    while isinstance(root.base, np.memmap):
        root = root.base
    whole = np.memmap(root.filename, np.uint8, "c", root.offset, root.nbytes)
    offset = mapped.ctypes.data - root.ctypes.data
    copy = np.ndarray.__new__(np.memmap, mapped.shape, mapped.dtype, whole, offset, mapped.strides)
    vars(copy).update(vars(whole))
    return copy
