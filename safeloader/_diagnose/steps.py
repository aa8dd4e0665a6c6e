"""Putting the steps of one load into words: each read and each transform, with what came out of it."""

from __future__ import annotations

import itertools
import os
from typing import Any

from .._core.fields import field_name
from .._core.summary import summarize
from . import transforms
from .outlines import arrays_by_path
from .trace import Read, Trace, TransformCall

_LINES_AT_EACH_END = 3
_MOST_NAMES = 3  # in one line


def summary_text(value: Any) -> str:
    """Return the summaries of the arrays in a value as one line. A mapping's arrays go by their keys."""
    texts = []
    for path, array in arrays_by_path(value).items():
        text = str(summarize(array))
        if any(isinstance(key, str) for key in path):
            text = f"{field_name(path, root='')} {text}"
        texts.append(text)
    if not texts:
        return summarize(value).type_text
    return ", and ".join(texts)


def raised_in(call: TransformCall[Any]) -> str:
    """Return the origin of an exception that a transform has raised, with its input if that is known."""
    text = f"raised in {transforms.describe(call.entries)}"
    if call.before is None:
        return text
    return f"{text} on {call.before}"


def lines_of(trace: Trace[Any]) -> list[str]:
    """Return a few lines on what each step of a load has made. Steps in a row with the same output share one."""
    made = list(filter(None, map(_name_and_output, trace.steps)))
    lines = []
    for output, alike in itertools.groupby(made, key=lambda step: step[1]):
        names = [name for name, _ in alike]
        lines.append(f"after {_names_text(names)}: {output}")

    left_out = len(lines) - 2 * _LINES_AT_EACH_END
    if left_out > 1:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = [f"({left_out} more steps)"]
    return lines


def _name_and_output(step: Read[Any] | TransformCall[Any]) -> tuple[str, str] | None:
    """Return the words for a step and for its output, or None if it has not been seen to make anything."""
    if isinstance(step, Read):
        if step.output is None:
            return None
        return f"reading {os.path.basename(step.source.path)}", str(step.output)
    if not step.finished or step.after is None:
        return None
    return transforms.name_of(step.transform), str(step.after)


def _names_text(names: list[str]) -> str:
    if len(names) <= _MOST_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES} more"
