"""Asking a user's object for something that it may refuse."""

from __future__ import annotations

import contextlib

_SUPPRESS = contextlib.suppress(Exception)


def may_fail() -> contextlib.suppress:
    """For a call into the user's code, or into a library on the user's object, whose failure is itself the answer.

    It is not for our own logic, which belongs inside a `Boundary`.
    """
    return _SUPPRESS
