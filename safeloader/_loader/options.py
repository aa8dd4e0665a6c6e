"""From the arguments that a user gives to one frozen `Options`."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from .._checks.table import read_ignore
from .._core import log
from .._core.options import POLICIES, Options, read_choice, read_log_path, read_mode, read_replay, suggestion
from .._core.text import brief
from .._schema.parse import parse


def _read_function(requirement: str, function: Any) -> Any:
    if function is None or callable(function):
        return function
    raise TypeError(f"{requirement}; got {brief(function)}")


def _is_a_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _read_retries(retries: Any) -> int:
    if retries is None or _is_a_count(retries):
        return int(retries or 0)
    raise ValueError(f"retries is {brief(retries)}, but must be an int of at least 0")


def _read_max_errors(bound: Any) -> int | float:
    if bound is None:
        return Options.max_errors
    if _is_a_count(bound):
        return int(bound)
    is_a_number = isinstance(bound, numbers.Real) and not isinstance(bound, bool)
    if is_a_number and (0 <= float(bound) <= 1 or bound == math.inf):
        return float(bound)
    raise ValueError(
        f"max_errors is {brief(bound)}, but must be a count (an int such as 100), "
        "a share (a float from 0 to 1 such as 0.05) or math.inf"
    )


_SOURCE = "source must be a function from index to path, such as lambda i: paths[i]"
_VALIDATE = "validate must be a function that takes a sample, and returns False for a bad one"
_READERS: dict[str, Callable[[Any], Any]] = {
    "schema": parse,
    "mode": read_mode,
    "on_error": lambda policy: None if policy is None else read_choice("on_error", policy, list(POLICIES)),
    "max_errors": _read_max_errors,
    "source": functools.partial(_read_function, _SOURCE),
    "ignore": read_ignore,
    "replay": read_replay,
    "validate": functools.partial(_read_function, _VALIDATE),
    "enforce": functools.partial(read_ignore, option="enforce"),
    "retries": _read_retries,
}
NAMES = tuple(_READERS)


def read_options(given: Mapping[str, Any], inherited: Options | None = None, resets: bool = False) -> Options:
    """What is not `given` is `inherited`. So is what is given as None, unless that `resets` it."""
    for name in given:
        if name not in NAMES:
            hint = suggestion(name, NAMES) or "."
            raise TypeError(f"unknown option {name!r}{hint} The options are {', '.join(NAMES)}")
    empty = [name for name in ("ignore", "enforce") if not resets and not given.get(name)]
    stated = [name for name, value in given.items() if (resets or value is not None) and name not in empty]
    values = {"spec" if n == "schema" else n: _READERS[n](given.get(n)) for n in (stated if inherited else NAMES)}
    return dataclasses.replace(inherited or Options(), **values, log=read_log_path())


def start_log(options: Options) -> Options:
    log.start(options.log if options.mode != "off" else None)
    return options
