"""A row of a table of checks, and the reading of `ignore=` and `enforce=` against such a table.

There are two tables, because the loader must not import the guard: `_checks/table.py` has the checks of the data, and
`_guard/table.py` has those of the model.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from .boundary import not_checked
from .findings import Level
from .options import suggestion
from .text import brief

DataScope = Literal["sample", "layout", "batch", "collated", "finished", "workers", "setup"]
GuardScope = Literal["axis", "step", "training", "evaluation", "dropped-samples"]
Scope = DataScope | GuardScope | Literal["event"]

# These are named and not imported, as a table is needed here only to word an error.
_TABLE_MODULES = {"the loader": "safeloader._checks.table", "guard": "safeloader._guard.table"}


class Check(NamedTuple):
    """One row of a table of checks.

    The scope says who calls the function, and with what. Each table's module describes its own scopes. A check of the
    scope "event" has no runner: the code that meets the event calls the function, which makes the fault or finding.
    """

    id: str
    level: Level
    scope: Scope
    function: Callable[..., Any]
    summary: str = ""  # One sentence for the table in docs/reference/checks.md.
    once: bool = False  # The fault is one of the whole dataset or loader, so a second report would add nothing.


# The one row that is in both tables.
NOT_CHECKED = Check(
    "not-checked", "warning", "event", not_checked, "A check cannot run, and the run goes on without it.", once=True
)


class MisplacedCheckError(ValueError):
    """A check's id was given to the loader though it is the guard's, or the other way round."""


def read_check_ids(option: str, given: str | Iterable[str] | None, table: Sequence[Check]) -> frozenset[str]:
    """Return the ids that a user has given as `option`, which is "ignore" or "enforce".

    An id that has no row in `table` raises a `ValueError`, since it would otherwise do nothing.
    """
    if given is None:
        return frozenset()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    ids = list(given)
    known = [check.id for check in table]
    for check_id in ids:
        if check_id not in known:
            raise _refusal(option, check_id, known)
    return frozenset(ids)


def _refusal(option: str, check_id: object, known: Sequence[str]) -> ValueError:
    """Return the error for an id that is not among the `known` ones. It says where the id belongs, if anywhere."""
    for receiver, module_name in _TABLE_MODULES.items():
        if check_id in _ids_in(module_name):
            return MisplacedCheckError(
                f"{option}: the check {check_id!r} does not run here; pass {option}={check_id!r} to {receiver}"
            )
    hint = suggestion(check_id, known) or "."
    return ValueError(f"{option}: there is no check {brief(check_id)}{hint} The checks are {', '.join(known)}")


def _ids_in(module_name: str) -> list[str]:
    """Return the ids in the `TABLE` of a module."""
    try:
        module = importlib.import_module(module_name)
    except (ImportError, AttributeError):  # The guard needs private names that this torch may lack.
        return []
    return [check.id for check in module.TABLE]
