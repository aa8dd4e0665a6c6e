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
_DEMO = os.path.join(_PACKAGE, "_cli", "demo")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", sysconfig.get_path("purelib"))


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE) and not filename.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_installed(filename: str) -> bool:
    return any(part in filename for part in _INSTALLED) and not filename.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_standard(filename: str) -> bool:
    if filename.startswith(_DEMO):
        return False
    return filename.startswith("<frozen") or (filename.startswith(_STANDARD) and not is_installed(filename))


def is_users(filename: str) -> bool:
    # Compiled extensions report the relative paths of their sources.
    return not (is_ours(filename) or is_standard(filename) or is_installed(filename) or filename.endswith(".pyx"))


def line_text(filename: str, number: int, function: str) -> str:
    code = linecache.getline(filename, number).strip()
    try:
        relative = os.path.relpath(filename)
    except (OSError, ValueError):
        relative = os.pardir
    shown = os.path.normpath(filename) if relative.startswith(os.pardir) else relative
    return f"{shown}:{number}, in {function}" + (f": {cut(code, 120)}" if code else "")


def users_line(lines: Iterable[tuple[str, int, str]]) -> str | None:
    """The first of these lines (innermost first) that the user wrote, else the first that is not ours."""
    theirs = [line for line in lines if not is_ours(line[0])]
    chosen = next((line for line in theirs if is_users(line[0])), theirs[0] if theirs else None)
    return line_text(*chosen) if chosen else None


def caller_level() -> int:
    """The `stacklevel` at which a warning issued by the calling function points at the user's code."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level if frame is not None else 2


def line_of(*errors: BaseException) -> str | None:
    """The innermost line that the user wrote, in the first of these exceptions that has one."""
    steps = [step for error in errors for step in reversed(list(traceback.walk_tb(error.__traceback__)))]
    return users_line((frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in steps)
