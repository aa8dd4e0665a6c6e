"""The names that the code of a load mentions. An attribute that has none of them makes no difference to a worker.

They are read from compiled code, which is never run. A name that the code puts together as it runs is not found.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__getattr__", "__call__", "forward")
_MOST_FUNCTIONS = 200
_FUNCTION_OF_WRAPPER = {
    property: "fget",
    functools.cached_property: "func",
    staticmethod: "__func__",
    classmethod: "__func__",
    type(functools.cache(abs)): "__wrapped__",
}


def names_used(code_holder: type | types.FunctionType, known: frozenset[str]) -> frozenset[str]:
    """Return the `known` names, with those that a function mentions, or the methods of a class that loading may call.

    A method may be called if it is an entry point or a collate, if its name is known, or if such a method mentions it.
    """
    methods = _methods_of(code_holder)
    waiting: collections.deque[Any] = collections.deque([code_holder])
    for name, versions in methods.items():
        if name in _ENTRY_POINTS or name in known or "collate" in name:
            waiting.extend(versions)

    names = set(known)
    seen: set[types.FunctionType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        function = _unwrapped(waiting.popleft())
        if type(function) is not types.FunctionType or function in seen:
            continue
        seen.add(function)
        waiting.extend(value for _, value in closure_of(function))  # A decorator keeps the method there.
        for name in _names_in(function.__code__):
            names.add(name)
            waiting.extend(methods.get(name, ()))
            waiting.append(function.__globals__.get(name))
    return frozenset(names)


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each variable that a function takes from the one around it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if cell != types.CellType():
            yield name, cell.cell_contents


def _methods_of(code_holder: type | types.FunctionType) -> dict[str, list[Any]]:
    """Return what a class and each of its bases define under each name, since `super()` may reach any of them."""
    methods: dict[str, list[Any]] = {}
    for base in getattr(code_holder, "__mro__", ()):
        for name, value in vars(base).items():
            methods.setdefault(name, []).append(value)
    return methods


def _unwrapped(value: Any) -> Any:
    link = _FUNCTION_OF_WRAPPER.get(type(value))
    if link is None:
        return value
    return getattr(value, link)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the attributes and globals that code names, and its strings, which may be keys or go to `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
