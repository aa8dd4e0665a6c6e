"""Options and environment variables, read once into a frozen value."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .faults import Fault
from .findings import Action, Finding, amend
from .text import brief

MODES = ("strict", "warn", "off")
POLICIES: dict[str, Action] = {"raise": "raised", "replace": "replaced", "drop": "dropped"}
LEFT_OUT = ("replaced", "dropped")

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_FREE_ERRORS = 10


def suggestion(word: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), n=1) if isinstance(word, str) else []
    return f"; did you mean {close[0]!r}?" if close else ""


def read_choice(name: str, value: Any, known: Sequence[str]) -> str:
    if isinstance(value, str) and (word := value.strip().lower()) in known:
        return word
    raise ValueError(f"{name} is {brief(value)}, but must be one of {', '.join(map(repr, known))}")


def read_mode(mode: str | None) -> str:
    if mode is not None:
        return read_choice("mode", mode, MODES)
    return read_choice("SAFELOADER_MODE", os.environ.get("SAFELOADER_MODE", "").strip() or "strict", MODES)


def read_replay(replay: Any) -> bool | None:
    if replay is not None and not isinstance(replay, bool):
        raise ValueError(f"replay is {brief(replay)}, but must be True, False or None")
    if replay is not None or not (text := os.environ.get("SAFELOADER_REPLAY", "").strip()):
        return replay
    return _SWITCH[read_choice("SAFELOADER_REPLAY", text, list(_SWITCH))]


def read_log_path() -> str | None:
    path = os.environ.get("SAFELOADER_LOG")
    return os.path.abspath(os.path.expanduser(path)) if path else None


def read_debug() -> bool:
    return _SWITCH.get(os.environ.get("SAFELOADER_DEBUG", "").strip().lower(), False)


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything that a user can ask of the checks, parsed."""

    mode: str = "strict"
    on_error: str | None = None
    max_errors: int | float = 0.05
    ignore: frozenset[str] = frozenset()
    replay: bool | None = None
    log: str | None = None
    enforce: frozenset[str] = frozenset()
    validate: Callable[[Any], Any] | None = None
    retries: int = 0
    spec: Any = None  # the parsed schema
    source: Callable[[Any], Any] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if both := self.ignore & self.enforce:
            raise ValueError(f"the check {min(both)!r} is in both ignore and enforce")

    @property
    def schema(self) -> Any:
        """The parsed schema, unless its check is off."""
        return None if "schema" in self.ignore else self.spec

    def replays(self, raising: bool) -> bool:
        """May a bad sample be loaded again? By default, only for an error that is about to be raised."""
        return raising if self.replay is None else self.replay

    @property
    def rescue(self) -> Action:
        """What happens to a sample that would have crashed the stock loader."""
        return POLICIES[self.on_error or ("replace" if self.mode == "warn" else "raise")]

    def action(self, fault: Fault) -> Action:
        """The one place that decides what a fault leads to."""
        if fault.fatal:
            return "raised"
        # Only the main process can confirm a drift, and by then its batch has been made.
        enforced = fault.finding.check in self.enforce and fault.finding.check != "drift"
        is_a_warning = fault.finding.level == "warning" and not enforced
        if is_a_warning or (fault.deliverable and self.mode == "warn" and not self.on_error):
            return "delivered"
        # Nothing may be left out unless it is both known and reported.
        if fault.entry is None or fault.finding.check in self.ignore:
            return "raised"
        return self.rescue

    def enforced(self, finding: Finding) -> Finding:
        """A warning that `enforce=` names is an error. If it has not left a sample out, strict mode raises it."""
        if finding.check not in self.enforce:
            return finding
        raises = finding.action == "delivered" and self.mode == "strict"
        return amend(finding, level="error", action="raised" if raises else finding.action)

    def allowed_errors(self, seen: int) -> float:
        if isinstance(self.max_errors, int) or self.max_errors == math.inf:
            return self.max_errors
        return _FREE_ERRORS + self.max_errors * seen
