"""Telling the user's code from libraries' in a stack."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

from .text import cut

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_DEMO = os.path.join(_PACKAGE, "_cli", "demo")  # The demo plays the user's part.
_STANDARD = os.path.dirname(os.__file__) + os.sep
_CYTHON = (".pyx", ".pxi", ".pxd", ".pxi.in", ".pyx.tp", "<stringsource>")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", sysconfig.get_path("purelib"))


def is_ours(filename: str) -> bool:
    """Return True for a file of safeloader."""
    return filename.startswith(_PACKAGE) and not filename.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_installed(filename: str) -> bool:
    """Return True for a file of an installed package."""
    return any(part in filename for part in _INSTALLED) and not filename.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_standard(filename: str) -> bool:
    """Return True for a file of Python's standard library."""
    if filename.startswith(_DEMO):
        return False
    if filename.startswith("<frozen"):
        return True
    return filename.startswith(_STANDARD) and not is_installed(filename)


def is_users(filename: str) -> bool:
    """Return True for a file that the user wrote, as far as its path tells."""
    if filename.endswith(_CYTHON):  # Compiled extensions report the relative paths of their sources.
        return False
    return not (is_ours(filename) or is_standard(filename) or is_installed(filename))


def line_text(filename: str, number: int, function: str) -> str:
    """Return a line of code as a message shows it, such as `train.py:12, in load: x = read(path)`."""
    text = f"{_shown_path(filename)}:{number}, in {function}"
    code = linecache.getline(filename, number).strip()
    if code:
        text += f": {cut(code, 120)}"
    return text


def _shown_path(filename: str) -> str:
    """Return a path relative to the working directory, if it lies inside that."""
    try:
        relative = os.path.relpath(filename)
    except (OSError, ValueError):  # The working directory is gone, or is on another drive.
        return os.path.normpath(filename)
    if relative.startswith(os.pardir):
        return os.path.normpath(filename)
    return relative


def users_line(lines: Iterable[tuple[str, int, str]]) -> str | None:
    """Return the text of the first of these lines that the user wrote, or else of the first that is not ours.

    Each is a file name, a line number and a function's name. The innermost comes first.
    """
    theirs = [line for line in lines if not is_ours(line[0])]
    if not theirs:
        return None
    for filename, number, function in theirs:
        if is_users(filename):
            return line_text(filename, number, function)
    return line_text(*theirs[0])


def caller_level() -> int:
    """Return the `stacklevel` at which a warning issued by the calling function points at the user's code."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return level
        frame = frame.f_back
        level += 1
    return 2


def line_of(*errors: BaseException) -> str | None:
    """Return the innermost line that the user wrote, in the first of these exceptions that has one."""
    lines = []
    for error in errors:
        for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
            lines.append((frame.f_code.co_filename, number, frame.f_code.co_name))
    return users_line(lines)
