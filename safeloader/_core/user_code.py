"""Asking a user's object for something that it may refuse. It imports nothing, so that every module can use it."""

from __future__ import annotations

import contextlib

_SUPPRESS = contextlib.suppress(Exception)


def may_fail() -> contextlib.suppress:
    """Return a context that ends its block, and no more, at any exception.

    It is for a call into the user's code, or into a library on the user's object, whose failure is itself the answer.
    A comment says which call that is. Our own logic belongs inside a `Boundary`.
    """
    return _SUPPRESS
