"""Help lines for a path that does not exist because of the way in which it was written."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from .._core.frames import is_users
from . import files, sources

# In a string that is not raw, Python turns the backslash of "data\train" and the letter after it into one character.
_WITH_SLASHES = str.maketrans(
    {"\\": "/", "\a": "/a", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t", "\v": "/v"}
)


def paths_in(error: BaseException | None) -> list[str]:
    """Return the path that an exception names, or else all that the failing code may have been trying to read."""
    if error is None:
        return []
    named = files.from_exception(error)
    if named is not None:
        return [named.path]

    values: list[Any] = []
    for frame in sources.frames_of(error):
        values += frame.f_locals.values()
        if is_users(frame.f_code.co_filename):
            break
    return list(filter(None, map(sources.as_path, values)))


def backslash_advice(paths: Iterable[str]) -> str | None:
    """Return a help line if one of these paths is missing, and exists with `/` in place of its backslashes."""
    for path in paths:
        mended = path.translate(_WITH_SLASHES)
        is_only_separators = not mended.strip("/.")
        if mended == path or is_only_separators or os.path.lexists(path):
            continue
        if os.path.exists(mended):
            return f"{mended} exists, but the path has a backslash in place of a /: write /, or use os.path.join"
    return None


def advice_if_all_are_missing(path: str) -> str | None:
    """Return a help line for a missing file, where that of every other sample is missing too."""
    if "://" in path or os.path.lexists(path):
        return None
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(folder):
        return f"{folder} exists, but has no file of that name: check how the name and its extension are made"
    return f"neither the file nor its folder {folder} exists: check the path, the working directory and the mount"
