"""Recognising files in the values that a frame holds."""

from __future__ import annotations

import inspect
import io
import os
import sys
import tarfile
import traceback
import zipfile
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import family
from .._core.foreign import may_fail
from .._core.frames import is_installed, is_ours, is_standard, is_users

_SYSTEM = ("/proc/", "/sys/", "/etc/", "/usr/share/", "/usr/lib/", "/dev/null", "/dev/urandom")
_CODE = (".py", ".pyc", ".so", ".pyd")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)


class Source(NamedTuple):
    """A file, and the member, key or offset inside it."""

    path: str
    member: str | None = None


def as_path(value: Any) -> str | None:
    """`value` as the name of a possible data file, which need not exist."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        return None
    try:
        path = os.fsdecode(value) if not isinstance(value, (str, bytes)) or len(value) < 4096 else ""
    except (TypeError, ValueError):
        return None
    if not path or "\0" in path or path.endswith(_CODE) or path.startswith(_SYSTEM):
        return None
    return None if is_installed(path) or is_standard(path) else str(path)


def existing(value: Any) -> str | None:
    path = as_path(value)
    return path if path and ("." in path or os.sep in path) and os.path.isfile(path) else None


def same_file(one: str, other: str) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def keyed_source(value: Any) -> Source | None:
    """The shard and key that a webdataset sample carries."""
    if type(value) is dict and isinstance(url := value.get("__url__"), str):
        return Source(url, key if isinstance(key := value.get("__key__"), str) else None)
    return None


def hdf5_source(value: Any, key: Any = None) -> Source | None:
    h5py = sys.modules.get("h5py")
    if h5py is None or not isinstance(value, (h5py.Group, h5py.Dataset)) or not value:
        return None
    path = existing(value.file.filename)
    row = key[0] if isinstance(key, tuple) and key else key
    if isinstance(value, h5py.Group):
        member = f"{value.name.rstrip('/')}/{key.lstrip('/')}" if isinstance(key, str) else value.name
    else:
        member = value.name + (f"[{row}]" if isinstance(row, (int, np.integer)) else "")
    return Source(path, None if member == "/" else f"key {member}") if path else None


def member_name(value: Any) -> str | None:
    if isinstance(value, (tarfile.TarInfo, zipfile.ZipInfo)):
        return value.name if isinstance(value, tarfile.TarInfo) else value.filename
    return value if isinstance(value, str) else None


def archive_path(value: Any) -> str | None:
    if isinstance(value, zipfile.ZipFile):
        return existing(value.filename)
    return existing(value.name) if isinstance(value, tarfile.TarFile) else None


def source_of(value: Any) -> Source | None:
    """The file that one value names or is."""
    path = None
    with may_fail():  # a closed or half-built object
        if isinstance(value, (str, bytes, os.PathLike)):
            path = existing(value)
        elif isinstance(value, _FILES):
            path = existing(value.name) if value.mode.startswith("r") else None
        elif isinstance(value, np.memmap) or family(value) == "image":
            path = existing(getattr(value, "filename", None))
        elif (path := archive_path(value)) is None:
            return keyed_source(value) or hdf5_source(value)
    return Source(path) if path else None


def sources_in(values: Iterable[Any]) -> list[Source]:
    """The files among one frame's values. An archive is joined with the one member beside it."""
    values = list(values)
    found = list(dict.fromkeys(source for value in values if (source := source_of(value))))
    archives = {path for value in values if (path := archive_path(value))}
    members = {member_name(value) for value in values if isinstance(value, (tarfile.TarInfo, zipfile.ZipInfo))}
    for archive in (value for value in values if isinstance(value, zipfile.ZipFile)):
        members |= {value for value in values if type(value) is str and value in archive.NameToInfo}
    if len(archives) == 1 and len(members) == 1:
        found.append(Source(archives.pop(), members.pop()))
    return narrowest(found)


def narrowest(sources: Iterable[Source]) -> list[Source]:
    """Each source once, and no bare file beside one of its own members."""
    unique = {(os.path.abspath(source.path), source.member): source for source in reversed(list(sources))}
    entered = {path for path, member in unique if member}
    return [source for (path, member), source in reversed(unique.items()) if member or path not in entered]


def arguments(frame: FrameType) -> list[Any]:
    names = inspect.getargs(frame.f_code)
    values = frame.f_locals
    spread = values.get(names.varargs) if names.varargs else None
    named = values.get(names.varkw) if names.varkw else None
    rest = [*(spread if type(spread) is tuple else ()), *(named.values() if type(named) is dict else ())]
    return [values[name] for name in names.args if name in values] + rest


def failing_arguments(error: BaseException) -> list[Any]:
    """The arguments of the calls that an exception has ended, below the dataset's `__getitem__` or generator."""
    values = []
    for frame in frames_of(error):
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR or (code.co_name == "__getitem__" and is_users(code.co_filename)):
            break
        values += arguments(frame)
    return values


def is_listing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").split(".")[0] in ("glob", "pathlib", "fnmatch", "os")


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that an exception left, innermost first, with those of the exception that it was raised from."""
    frames: list[FrameType] = []
    link: BaseException | None = error
    for _ in range(16):
        if link is None:
            break
        frames += [frame for frame, _ in traceback.walk_tb(link.__traceback__) if not is_ours(frame.f_code.co_filename)]
        link = link.__cause__
    return frames[::-1][:100]
