"""Options and environment variables, read once into a frozen value."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from .faults import Fault
from .findings import Action, Finding, amend
from .text import brief

Rule = Callable[[Any], Any]  # one of the user's own, for a sample or a batch

# An editor offers the words, and `str` lets a value from a command line or a configuration file pass.
Mode = Literal["strict", "warn", "off"] | str
OnError = Literal["raise", "replace", "drop"] | str

MODES = ("strict", "warn", "off")
POLICIES: dict[str, Action] = {"raise": "raised", "replace": "replaced", "drop": "dropped"}
LEFT_OUT = ("replaced", "dropped")

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_FREE_ERRORS = 10  # Without these, a share would end the epoch at a bad sample among its first.


def suggestion(word: Any, known: Iterable[str]) -> str:
    """Return the end of a message, such as "; did you mean 'warn'?". It is empty if nothing known is close."""
    if not isinstance(word, str):
        return ""
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    if not close:
        return ""
    return f"; did you mean {close[0]!r}?"


def read_choice(name: str, value: Any, known: Sequence[str]) -> str:
    """Return the word of `known` that the option `name` was given, whatever its case, or raise `ValueError`."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in known:
            return word
    raise ValueError(f"{name} is {brief(value)}, but must be one of {', '.join(map(repr, known))}")


def read_mode(mode: str | None) -> str:
    """Return the mode that the argument gives, or else `SAFELOADER_MODE`, or else "strict"."""
    if mode is not None:
        return read_choice("mode", mode, MODES)
    text = os.environ.get("SAFELOADER_MODE", "").strip()
    if not text:
        return "strict"
    return read_choice("SAFELOADER_MODE", text, MODES)


def read_replay(replay: Any) -> bool | None:
    """Return the setting that the argument gives, or else `SAFELOADER_REPLAY`, or else None."""
    if isinstance(replay, bool):
        return replay
    if replay is not None:
        raise ValueError(f"replay is {brief(replay)}, but must be True, False or None")
    text = os.environ.get("SAFELOADER_REPLAY", "").strip()
    if not text:
        return None
    return _SWITCH[read_choice("SAFELOADER_REPLAY", text, list(_SWITCH))]


def read_log_path() -> str | None:
    """Return `SAFELOADER_LOG` as an absolute path, since the program may change its directory later."""
    path = os.environ.get("SAFELOADER_LOG")
    if not path:
        return None
    return os.path.abspath(os.path.expanduser(path))


def read_debug() -> bool:
    """Return True if `SAFELOADER_DEBUG` asks for our own faults to be raised."""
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
    validate: tuple[Rule, ...] = ()
    validate_batch: tuple[Rule, ...] = ()
    retries: int = 0
    spec: Any = None  # the parsed schema
    source: Callable[[Any], Any] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        both = self.ignore & self.enforce
        if both:
            raise ValueError(f"the check {min(both)!r} is in both ignore and enforce")

    @property
    def schema(self) -> Any:
        """The parsed schema, unless its check is off."""
        if "schema" in self.ignore:
            return None
        return self.spec

    def replays(self, raising: bool) -> bool:
        """Return True if a bad sample may be loaded again. By default it may only if its error is being raised."""
        if self.replay is None:
            return raising
        return self.replay

    @property
    def action_for_a_bad_sample(self) -> Action:
        """What happens to a sample that would have crashed the stock loader."""
        if self.on_error:
            return POLICIES[self.on_error]
        if self.mode == "warn":
            return "replaced"
        return "raised"

    def action(self, fault: Fault) -> Action:
        """Return what a fault leads to. This is the one place that decides it."""
        if fault.fatal:
            return "raised"
        check = fault.finding.check
        # Only the main process can confirm a drift, and by then its batch has been made.
        is_enforced = check in self.enforce and check != "drift"
        if fault.finding.level == "warning" and not is_enforced:
            return "delivered"
        may_be_left_out = self.on_error is not None and fault.entry is not None
        if fault.deliverable and self.mode == "warn" and self.on_error != "raise" and not may_be_left_out:
            return "delivered"
        # Nothing may be left out unless it is both known and reported.
        if fault.entry is None or check in self.ignore:
            return "raised"
        return self.action_for_a_bad_sample

    def enforced(self, finding: Finding) -> Finding:
        """Return the finding as an error if `enforce=` names it. Strict mode raises it, unless it left a sample out."""
        if finding.check not in self.enforce:
            return finding
        if finding.action == "delivered" and self.mode == "strict":
            return amend(finding, level="error", action="raised")
        return amend(finding, level="error")

    def allowed_errors(self, seen: int) -> float:
        """Return how many samples may have been left out when an epoch has `seen` so many."""
        if isinstance(self.max_errors, int) or self.max_errors == math.inf:
            return self.max_errors
        return _FREE_ERRORS + self.max_errors * seen
