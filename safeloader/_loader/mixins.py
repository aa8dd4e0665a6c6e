"""Putting a mixin in front of an iterator that torch has already made."""

from __future__ import annotations

import functools
from typing import Any


def add_mixin(iterator: Any, mixin: type) -> None:
    """Give the iterator a subclass of its class, under the same name, with the mixin in front."""
    stock: Any = type(iterator)
    iterator.__class__ = _subclass(stock, mixin)


@functools.cache
def _subclass(stock: Any, mixin: type) -> type:
    return type(stock.__name__, (mixin, stock), {})
