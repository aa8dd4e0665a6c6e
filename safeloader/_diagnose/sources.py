"""Recognising data files in the values that a frame holds: paths, open files, archives and memory maps."""

from __future__ import annotations

import inspect
import io
import os
import sys
import tarfile
import traceback
import zipfile
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from .._core.evidence import Source, same_file
from .._core.fields import family
from .._core.frames import is_installed, is_ours, is_standard, is_users
from .._core.user_code import may_fail

GETTERS = ("__getitem__", "__getitems__")

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/share/", "/usr/lib/", "/dev/null", "/dev/urandom")
_CODE_EXTENSIONS = (".py", ".pyc", ".so", ".pyd")
_OPEN_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_LONGEST_PATH = 4096
_MOST_CAUSES = 16
_MOST_FRAMES = 100


def as_path(value: Any) -> str | None:
    """Return `value` as the path of a possible data file, which need not exist. Code and system files are not data."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        return None
    if isinstance(value, (str, bytes)) and len(value) >= _LONGEST_PATH:
        return None
    try:
        path = os.fsdecode(value)
    except (TypeError, ValueError):
        return None

    if not path or "\0" in path:
        return None
    if path.endswith(_CODE_EXTENSIONS) or path.startswith(_SYSTEM_FOLDERS):
        return None
    if is_installed(path) or is_standard(path):
        return None
    return str(path)


def existing(value: Any) -> str | None:
    """Return `value` as the path of a data file that exists."""
    path = as_path(value)
    if path is None:
        return None
    if "." not in path and os.sep not in path:
        return None  # a bare word, such as a class name, may be the name of a file by chance
    if not os.path.isfile(path):
        return None
    return path


def webdataset_source(url: Any, key: Any) -> Source | None:
    """Return the shard and key with which webdataset labels its samples and its exceptions."""
    if not isinstance(url, str):
        return None
    if not isinstance(key, str):
        return Source(url)
    return Source(url, key)


def keyed_source(value: Any) -> Source | None:
    """Return the shard and key of a webdataset sample, or None for any other value."""
    if type(value) is not dict:
        return None
    return webdataset_source(value.get("__url__"), value.get("__key__"))


def hdf5_source(value: Any, key: Any = None) -> Source | None:
    """Return the file and the place in it of `value[key]`, if `value` is an open group or dataset of h5py."""
    h5py = sys.modules.get("h5py")
    if h5py is None or not isinstance(value, (h5py.Group, h5py.Dataset)):
        return None
    if not value:  # it has been closed
        return None
    path = existing(value.file.filename)
    if path is None:
        return None

    member = value.name
    if isinstance(value, h5py.Group):
        if isinstance(key, str):
            member = f"{member.rstrip('/')}/{key.lstrip('/')}"
    else:
        row = key
        if isinstance(key, tuple) and key:
            row = key[0]
        if isinstance(row, (int, np.integer)):
            member += f"[{row}]"

    if member == "/":
        return Source(path)
    return Source(path, f"key {member}")


def member_name(value: Any) -> str | None:
    """Return the name of the member that `value` stands for in a call on a zip or tar file."""
    if isinstance(value, tarfile.TarInfo):
        return value.name
    if isinstance(value, zipfile.ZipInfo):
        return value.filename
    if isinstance(value, str):
        return value
    return None


def archive_path(value: Any) -> str | None:
    """Return the path of an open zip or tar file, or None for any other value."""
    if isinstance(value, zipfile.ZipFile):
        return existing(value.filename)
    if isinstance(value, tarfile.TarFile):
        return existing(value.name)
    return None


def _path_of(value: Any) -> str | None:
    """Return the path of the whole file that one value names, or is open on."""
    if isinstance(value, (str, bytes, os.PathLike)):
        return existing(value)
    if isinstance(value, _OPEN_FILES) and value.mode.startswith("r"):
        return existing(value.name)
    if isinstance(value, np.memmap) or family(value) == "image":
        return existing(getattr(value, "filename", None))
    return archive_path(value)


def source_of(value: Any) -> Source | None:
    """Return the file that one value names, is open on, or has come from."""
    with may_fail():  # a closed or half-built object refuses to say
        path = _path_of(value)
        if path is not None:
            return Source(path)
        return keyed_source(value) or hdf5_source(value)
    return None


def sources_in(values: Iterable[Any]) -> list[Source]:
    """Return the files among the values of one frame. An archive is joined with the one member beside it."""
    values = list(values)
    found = list(dict.fromkeys(filter(None, map(source_of, values))))

    archives = set(filter(None, map(archive_path, values)))
    members = _members_in(values)
    if len(archives) == 1 and len(members) == 1:
        found.append(Source(archives.pop(), members.pop()))
    return narrowest(found)


def _members_in(values: Sequence[Any]) -> set[str | None]:
    """Return the members of archives that these values describe or name."""
    members = set()
    for value in values:
        if isinstance(value, (tarfile.TarInfo, zipfile.ZipInfo)):
            members.add(member_name(value))
        elif isinstance(value, zipfile.ZipFile):
            texts = [text for text in values if type(text) is str]
            members.update(text for text in texts if text in value.NameToInfo)
    return members


def narrowest(sources: Iterable[Source]) -> list[Source]:
    """Return each source once, and no whole file beside one of its own members.

    A source that comes several times has the place of its last mention, and the spelling of its first.
    """
    unique: dict[Source, Source] = {}
    for source in sources:
        absolute = Source(os.path.abspath(source.path), source.member)
        first_mention = unique.pop(absolute, source)
        unique[absolute] = first_mention

    entered = {absolute.path for absolute in unique if absolute.member}
    return [source for absolute, source in unique.items() if absolute.member or absolute.path not in entered]


def only(sources: Sequence[Source]) -> Source | None:
    """Return the one source, or None if there are none or several."""
    if len(sources) == 1:
        return sources[0]
    return None


def within(sources: Iterable[Source], path: str) -> list[Source]:
    """Return those of the sources that are the file at `path`, or members of it."""
    return [source for source in sources if same_file(source.path, path)]


def arguments(frame: FrameType) -> list[Any]:
    """Return the present values of a frame's parameters, with `*args` and `**kwargs` spread out."""
    names = inspect.getargs(frame.f_code)
    variables = frame.f_locals
    values = [variables[name] for name in names.args if name in variables]

    # The function may have bound either name to something else by now.
    if names.varargs and type(variables.get(names.varargs)) is tuple:
        values.extend(variables[names.varargs])
    if names.varkw and type(variables.get(names.varkw)) is dict:
        values.extend(variables[names.varkw].values())
    return values


def is_generator(frame: FrameType) -> bool:
    """Return True for the frame of a function that yields."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def lists_files(frame: FrameType) -> bool:
    """Return True for a frame of a module that handles many paths without reading any."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("glob", "pathlib", "fnmatch", "os")


def frames_of(error: BaseException) -> list[FrameType]:
    """Return the frames that an exception and its causes have left, innermost first, and without ours."""
    frames: list[FrameType] = []
    link: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if link is None:
            break
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if not is_ours(frame.f_code.co_filename):
                frames.append(frame)
        link = link.__cause__
    frames.reverse()
    return frames[:_MOST_FRAMES]


def failing_arguments(error: BaseException) -> list[Any]:
    """Return the arguments of the calls that an exception has ended, below the dataset's `__getitem__` or generator."""
    values = []
    for frame in frames_of(error):
        is_users_getitem = frame.f_code.co_name == "__getitem__" and is_users(frame.f_code.co_filename)
        if is_users_getitem or is_generator(frame):
            break
        values += arguments(frame)
    return values
