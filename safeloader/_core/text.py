"""Turning users' values into short text that is safe to print."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

from .user_code import may_fail

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 8
_SHORT.maxstring = _SHORT.maxother = 120


def cut(text: str, limit: int = 300) -> str:
    """Return `text` without its middle if it is too long: both ends of a path or an error message matter."""
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]} [...] {text[-(limit // 3) :]}"


def clean(text: str, limit: int = 600) -> str:
    """Return one bounded line that cannot drive a terminal: what does not print is spelled out."""
    text = cut(text, limit)
    if text.isprintable():
        return text
    return cut("".join(map(_spelled_out, text)), limit)


def _spelled_out(character: str) -> str:
    if character.isprintable():
        return character
    if character in "\r\n\t":
        return " "
    return character.encode("unicode_escape").decode()


def printable(text: str, stream: Any) -> str:
    """Return `text` with escapes for what the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def brief(value: Any) -> str:
    """Return a short repr of something that a user made."""
    return clean(_SHORT.repr(value), 200)


def shape_text(shape: Sequence[int | str]) -> str:
    """Return a shape as messages show it, such as `[3, H, W]`."""
    return f"[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 sample" or "1,200 samples"."""
    if number == 1:
        return f"{number:,} {noun}"
    return f"{number:,} {noun}s"


def error_text(error: BaseException) -> str:
    """Return an exception's class and message as one short line."""
    name = type(error).__name__
    message = "(its __str__ fails)"
    with may_fail():  # The user's `__str__` may raise.
        message = str(error)
    if not message:
        return clean(name, 300)
    return clean(f"{name}: {message.strip()}", 300)


def function_name(function: Any) -> str:
    """Return the name of the user's function, through any `partial`. A callable object goes by its class."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None)
    if not name:
        name = type(function).__name__
    return clean(name, 120)
