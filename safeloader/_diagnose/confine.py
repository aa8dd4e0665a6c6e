"""Cutting a forked child off from everything that it shares with its parent, so that a replay changes nothing."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from .._checks import handles

_MAPS = "/proc/self/maps"
_LARGEST_COPY = 1 << 20
_MAP_FIXED = 0x10

STARTS_A_PROCESS = "starts or signals a process"
CONNECTS = "makes a connection"
_DEEDS = {
    "changes files": (
        *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"),
        *("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
    ),
    STARTS_A_PROCESS: (
        *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"),
        *("os.kill", "os.killpg"),
    ),
    CONNECTS: ("socket.connect", "socket.sendto"),
}
_FORBIDDEN = {event: deed for deed, events in _DEEDS.items() for event in events}


def confine(keep: int, give_up: Callable[[str], NoReturn]) -> None:
    """`keep` is the one descriptor that stays usable. `give_up` gets what a load was about to do, before it does."""
    _cut_descriptors(keep)
    _protect_shared_memory()
    _deny_writes_in_the_kernel()
    sys.dont_write_bytecode = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        deed = _opening(*arguments) if event == "open" else _FORBIDDEN.get(event)
        harmless = (event == "os.mkdir" and os.path.isdir(arguments[0])) or (
            event == "os.kill" and arguments[0] == os.getpid()
        )
        if deed and not harmless:
            give_up(deed)

    sys.addaudithook(audit)


def _opening(path: Any, mode: Any, flags: int) -> str | None:
    if isinstance(path, int) or path == os.devnull:
        return None
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return "changes files"
    with contextlib.suppress(OSError, ValueError):
        return "reads a pipe" if stat.S_ISFIFO(os.stat(path).st_mode) else None
    return None


def _cut_descriptors(keep: int) -> None:
    """A file can still be read, at a position of the child's own. Any other descriptor gives EBADF."""
    dead, silence = os.open("/", os.O_PATH), os.open(os.devnull, os.O_WRONLY)
    for descriptor in set(handles.inherited(lambda mode: not stat.S_ISDIR(mode))) - {keep, silence}:
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if not (is_file and handles.own_position(descriptor, os.O_RDONLY)):
            os.dup2(dead, descriptor)
    for descriptor, replacement in enumerate((dead, silence, silence)):
        if descriptor != keep:
            os.dup2(replacement, descriptor)
    sys.stdout = sys.stderr = open(silence, "w")  # noqa: SIM115


def _protect_shared_memory() -> None:
    """A small mapping, such as a lock or a counter, becomes a private copy. A write to a large one ends the child."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    with open(_MAPS, "rb") as maps:
        rows = [line.split() for line in maps]
    for span, rights, *rest in rows:
        if rights[1:2] + rights[3:] != b"ws":
            continue
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        address, size, name = ctypes.c_void_p(start), ctypes.c_size_t(end - start), b"".join(rest[3:4])
        is_device = name.startswith((b"/dev/", b"anon_inode")) and not name.startswith((b"/dev/shm/", b"/dev/zero"))
        if end - start > _LARGEST_COPY or is_device:
            failed = libc.mprotect(address, size, mmap.PROT_READ)
        else:
            data, flags = ctypes.string_at(start, end - start), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            failed = libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != start
            if not failed:
                ctypes.memmove(start, data, len(data))
        if failed:
            raise OSError(ctypes.get_errno(), "a shared mapping cannot be protected", os.fsdecode(name))


def _deny_writes_in_the_kernel() -> None:
    """Python's audit hook does not see a library that opens files in C. Landlock does, where the kernel has it."""
    create_ruleset, restrict_self, no_new_privileges = 444, 446, 38
    libc = ctypes.CDLL(None)
    version = libc.syscall(create_ruleset, None, ctypes.c_size_t(0), 1)
    if version > 0:
        # Writing a file; removing or making an entry of any kind; and, from version 3, truncating.
        denied = ctypes.c_uint64(0x2 | 0x1FF0 | (0x4000 if version >= 3 else 0))
        ruleset = libc.syscall(create_ruleset, ctypes.byref(denied), ctypes.c_size_t(8), 0)
        libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        libc.syscall(restrict_self, ruleset, 0)
