"""The user's own rules: `validate` for a sample, and `validate_batch` for a collated batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core.checksum import checksum
from .._core.faults import Fault, new_fault
from .._core.frames import line_of
from .._core.options import Options, Rule
from .._core.text import clean, error_text, function_name
from .finite import Collated

_EMPTY_STRING = "the rule returned an empty string, and any string refuses: to pass, return None or True"


def validate_faults(sample: Any, options: Options) -> list[Fault]:
    """Return a fault if one of the user's rules refuses a sample, by returning False or a reason, or by raising."""
    fault = _first_refusal(options.validate, sample, "is refused by validate")
    if fault is None:
        return []
    fault.amend(checksum=checksum(sample))
    fault.recurs = lambda reloaded: bool(validate_faults(reloaded, options))
    return [fault]


def batch_rules(options: Options, collate: Any, most_samples: float) -> Callable[[Collated], list[Fault]] | None:
    """Return the check that holds every batch to the user's rules, or None if there are none."""
    if not options.validate_batch:
        return None
    return functools.partial(_batch_faults, options.validate_batch)


def _batch_faults(rules: Sequence[Rule], collated: Collated) -> list[Fault]:
    fault = _first_refusal(rules, collated.batch, "this batch is refused by validate_batch")
    if fault is None:
        return []
    return [fault]


def _first_refusal(rules: Sequence[Rule], value: Any, words: str) -> Fault | None:
    """Return the fault of the first rule that refuses. A later rule may count on what an earlier one has checked."""
    for rule in rules:
        fault = _refusal(rule, value, words)
        if fault is not None:
            return fault
    return None


def _refusal(rule: Rule, value: Any, words: str) -> Fault | None:
    """Call the user's rule, and return its refusal as a fault that begins with `words`, or None if it passes."""
    problem = f"{words}={function_name(rule)}"
    try:
        answer = rule(value)
        reason = _reason_in(answer)  # It raises for an answer that has no truth value, such as a whole tensor.
    except Exception as error:
        fault = new_fault(f"{problem}: {error_text(error)}")
        fault.amend(cause=type(error).__name__, at=line_of(error))
        fault.error = error
        return fault
    if reason is None:
        return None
    if reason:
        return new_fault(f"{problem}: {clean(reason, 300)}")
    if isinstance(answer, str):
        return new_fault(problem, _EMPTY_STRING)
    return new_fault(problem)


def _reason_in(answer: Any) -> str | None:
    """Return why a rule's answer refuses a value, which may be an empty text, or None if it passes it.

    An empty string refuses too, as it is what `text and len(text) < 512` gives for an empty text.
    """
    if answer is None:
        return None
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, Exception):
        return error_text(answer)
    reason = ""
    if _is_flag_and_reasons(answer):
        reason = "; ".join(part for part in answer if isinstance(part, str))
        answer = answer[0]
    return None if answer else reason


def _is_flag_and_reasons(answer: Any) -> bool:
    """Return True for an answer such as `(False, "no EOS")`, which as a tuple would always count as true."""
    return isinstance(answer, tuple) and len(answer) > 0 and isinstance(answer[0], (bool, np.bool_))
