"""From the arguments that a user gives to one frozen `Options`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from .._checks.table import read_ignore
from .._core import log
from .._core.options import (
    Options,
    read_log_path,
    read_max_errors,
    read_mode,
    read_on_error,
    read_replay,
    read_retries,
    read_source,
    read_validate,
    suggestion,
)
from .._schema.parse import parse

NAMES = ("schema", "mode", "on_error", "max_errors", "source", "ignore", "replay", "validate", "enforce", "retries")

_READERS: dict[str, Callable[[Any], Any]] = {
    "schema": parse,
    "mode": read_mode,
    "on_error": read_on_error,
    "max_errors": read_max_errors,
    "source": read_source,
    "ignore": read_ignore,
    "replay": read_replay,
    "retries": read_retries,
    "validate": read_validate,
    "enforce": functools.partial(read_ignore, option="enforce"),
}


def read_options(given: Mapping[str, Any], inherited: Options | None = None, resets: bool = False) -> Options:
    """What is not `given` is `inherited`. So is what is given as None, unless that `resets` it."""
    for name in given:
        if name not in NAMES:
            hint = suggestion(name, NAMES) or "."
            raise TypeError(f"unknown option {name!r}{hint} The options are {', '.join(NAMES)}")
    stated = [
        name
        for name, value in given.items()
        if resets or (value is not None and (name not in ("ignore", "enforce") or value))
    ]
    values = {"spec" if n == "schema" else n: _READERS[n](given.get(n)) for n in (stated if inherited else NAMES)}
    return dataclasses.replace(inherited or Options(), **values, log=read_log_path())


def start_log(options: Options) -> Options:
    log.start(options.log if options.mode != "off" else None)
    return options
