"""From the arguments that a user gives to one frozen `Options`."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from .._checks import table
from .._core import log
from .._core.checks import read_check_ids
from .._core.options import (
    POLICIES,
    Mode,
    OnError,
    Options,
    Rule,
    read_choice,
    read_log_path,
    read_mode,
    read_replay,
    suggestion,
)
from .._core.text import brief
from .._schema.parse import parse

_SOURCE = "source must be a function from index to path, such as lambda i: paths[i]"
_VALIDATE = "validate must be a function that takes a sample and returns False for a bad one, or a list of such"
_VALIDATE_BATCH = "validate_batch must be a function that takes a batch and returns False for a bad one, or a list"


class GivenOptions(TypedDict, total=False):
    """The options of `wrap` and `safe_collate`, for editors and type checkers. They are those of `SafeDataLoader`."""

    schema: Any
    mode: Mode | None
    on_error: OnError | None
    max_errors: int | float | None
    source: Callable[[Any], Any] | None
    ignore: str | Iterable[str]
    replay: bool | None
    validate: Rule | Sequence[Rule] | None
    validate_batch: Rule | Sequence[Rule] | None
    enforce: str | Iterable[str]
    retries: int | None


def _read_source(function: Any) -> Any:
    if function is None or callable(function):
        return function
    raise TypeError(f"{_SOURCE}; got {brief(function)}")


def _read_rules(requirement: str, given: Any) -> tuple[Rule, ...]:
    """Return the rules of an option that takes one function, or a list or tuple of them."""
    if given is None:
        return ()
    if callable(given):
        return (given,)
    if isinstance(given, (list, tuple)) and all(map(callable, given)):
        return tuple(given)
    raise TypeError(f"{requirement}; got {brief(given)}")


def _read_ids(option: str, ids: Any) -> frozenset[str]:
    return read_check_ids(option, ids, table.TABLE)


def _read_on_error(policy: Any) -> str | None:
    if policy is None:
        return None
    return read_choice("on_error", policy, list(POLICIES))


def _read_retries(retries: Any) -> int:
    if retries is None:
        return 0
    if _is_a_count(retries):
        return int(retries)
    raise ValueError(f"retries is {brief(retries)}, but must be an int of at least 0")


def _read_max_errors(bound: Any) -> int | float:
    """Return a count as an int, and a share or infinity as a float. The type alone tells 1 from 1.0 afterwards."""
    if bound is None:
        return Options.max_errors
    if _is_a_count(bound):
        return int(bound)
    if _is_a_share_or_infinite(bound):
        return float(bound)
    raise ValueError(
        f"max_errors is {brief(bound)}, but must be a count (an int such as 100), "
        "a share (a float from 0 to 1 such as 0.05) or math.inf"
    )


def _is_a_count(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return False
    return int(value) >= 0


def _is_a_share_or_infinite(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return 0 <= float(value) <= 1 or value == math.inf


# Each reader returns its option's default for None. They are in the order of `SafeDataLoader`'s arguments.
_READERS: dict[str, Callable[[Any], Any]] = {
    "schema": parse,
    "mode": read_mode,
    "on_error": _read_on_error,
    "max_errors": _read_max_errors,
    "source": _read_source,
    "ignore": functools.partial(_read_ids, "ignore"),
    "replay": read_replay,
    "validate": functools.partial(_read_rules, _VALIDATE),
    "validate_batch": functools.partial(_read_rules, _VALIDATE_BATCH),
    "enforce": functools.partial(_read_ids, "enforce"),
    "retries": _read_retries,
}
NAMES = tuple(_READERS)


def read_options(given: Mapping[str, Any], inherited: Options | None = None, resets: bool = False) -> Options:
    """Return the options that a user has `given`, and for the rest those that are `inherited`, or else the defaults.

    An option that is given as None, or as no ids, is inherited too. With `resets` it goes back to its default instead,
    which is what setting a loader's attribute does.
    """
    for name in given:
        if name not in NAMES:
            hint = suggestion(name, NAMES) or "."
            raise TypeError(f"unknown option {name!r}{hint} The options are {', '.join(NAMES)}")
    if inherited is None:
        inherited = Options()
        given = dict.fromkeys(NAMES) | dict(given)  # Some defaults come from the environment, so all are read.
    elif not resets:
        given = {name: value for name, value in given.items() if _is_stated(name, value)}
    values = {name: _READERS[name](value) for name, value in given.items()}
    if "schema" in values:
        values["spec"] = values.pop("schema")
    return dataclasses.replace(inherited, **values, log=read_log_path())


def _is_stated(name: str, value: Any) -> bool:
    """Return False for the value that an argument has when the user leaves it out."""
    if name in ("ignore", "enforce"):
        return bool(value)
    return value is not None


def start_log(options: Options) -> Options:
    """Start the log that the options ask for, unless the checks are off, and return the same options."""
    log.start(None if options.mode == "off" else options.log)
    return options
