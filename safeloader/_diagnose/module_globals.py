"""The global variables that a worker's failing code uses, and which of them differ in the main process."""

from __future__ import annotations

import argparse
import sys
import types
from collections.abc import Mapping
from typing import Any

from .._core.frames import is_users
from .._core.text import brief, count
from . import sources

Globals = dict[tuple[str, str], str]  # the description of each, by its module and its name

_UNDEFINED = "not defined"
_MAIN_IN_A_WORKER = "__mp_main__"


def globals_used(error: BaseException) -> Globals:
    """Return the globals that the user's functions in a traceback may read, innermost first."""
    used = {}
    for frame in sources.frames_of(error):
        if not is_users(frame.f_code.co_filename):
            continue
        module = frame.f_globals.get("__name__", "")
        for name in frame.f_code.co_names:
            is_the_missing_name = isinstance(error, NameError) and name == error.name
            if name in frame.f_globals or is_the_missing_name:
                used[module, name] = _describe(frame.f_globals, name)
    return used


def differences(in_the_worker: Globals) -> list[str]:
    """Return a line for each of a worker's globals that is something else in this process."""
    lines = []
    for (module_name, name), there in in_the_worker.items():
        if module_name == _MAIN_IN_A_WORKER:
            module_name = "__main__"
        if module_name not in sys.modules:
            continue
        here = _describe(vars(sys.modules[module_name]), name)
        if here != there:
            lines.append(f"the global {name} is {there} in the worker, and {here} in the main process")
    return lines


def _describe(namespace: Mapping[str, Any], name: str) -> str:
    """Return a few words on a variable. They quote no text, since settings may hold a password."""
    if name not in namespace:
        return _UNDEFINED
    value = namespace[name]
    if value is None or type(value) in (bool, int, float):
        return brief(value)
    kind = type(value).__name__
    if isinstance(value, str):
        return f"a str of {count(len(value), 'character')}"
    if isinstance(value, (dict, list, tuple, set)):
        return f"a {kind} of {count(len(value), 'item')}"
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return f"a {kind} with {count(len(vars(value)), 'attribute')}"
    return f"of type {kind}"
