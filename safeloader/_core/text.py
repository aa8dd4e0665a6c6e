"""Turning users' values into short text that is safe to print."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

from .foreign import may_fail

_KEYS = reprlib.Repr()
_KEYS.maxlist = _KEYS.maxtuple = 8
_KEYS.maxstring = _KEYS.maxother = 120


def cut(text: str, limit: int = 300) -> str:
    """`text` without its middle if it is too long: both ends of a path or an error message matter."""
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]} [...] {text[-(limit // 3) :]}"


def clean(text: str, limit: int = 600) -> str:
    """One bounded line that cannot drive a terminal: what does not print is spelled out."""
    text = cut(text, limit)
    if text.isprintable():
        return text
    spelled = (c if c.isprintable() else " " if c in "\r\n\t" else c.encode("unicode_escape").decode() for c in text)
    return cut("".join(spelled), limit)


def printable(text: str, stream: Any) -> str:
    """`text` with escapes for what the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def brief(value: Any) -> str:
    """A short repr of something that a user made."""
    return clean(_KEYS.repr(value), 200)


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error_text(error: BaseException) -> str:
    text = "(its __str__ fails)"
    with may_fail():
        text = str(error)
    return clean(f"{type(error).__name__}: {text.strip()}" if text else type(error).__name__, 300)


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return clean(getattr(function, "__qualname__", None) or type(function).__name__, 120)
