"""A finding while it is still being diagnosed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from .fields import FieldPath, FieldType, field_name
from .findings import Finding, amend, with_detail
from .frames import line_of
from .outside_causes import causes_of, machine_advice
from .text import error_text

Aspect = Literal["raised", "type", "shape", "dtype", "stride", "values", "other"]


@dataclasses.dataclass(slots=True)
class Fault:
    """A finding with the live evidence that diagnosis needs. It stays in the process that found it."""

    finding: Finding
    aspect: Aspect = "other"  # what is wrong with the field
    path: FieldPath = ()
    got: FieldType | None = None
    wanted_shape: tuple[int | str, ...] | None = None
    wanted_dtype: str | None = None
    wanted_ranges: tuple[tuple[float, float], ...] = ()
    violates: Callable[[Any], bool] | None = None  # for "values": does this array show the fault?
    error: BaseException | None = None
    entry: int | None = None  # the sample's place in its batch; None when no one sample is at fault
    deliverable: bool = True  # would the stock loader have delivered it?
    fatal: bool = False  # raises whatever the mode
    is_settled: bool = False  # its finding is complete, and its sample must not be loaded again
    recurs: Callable[[Any], bool] | None = None  # does this whole sample show the fault?
    listed: str | None = None  # the sample's file in its dataset's listing
    rivals: dict[int, FieldType] | None = None  # where it is not known which samples are odd: each entry's type
    nan_key: tuple[Any, ...] | None = None  # for NaN or infinity: its field, as the history of such values knows it
    nan_holder: Any = None  # and the value of that field, if it is the sample's own
    column_names: Sequence[str] = ()  # and the names that the schema has for its columns

    def amend(self, **changes: Any) -> None:
        """Change some fields of the finding."""
        self.finding = amend(self.finding, **changes)

    def add_detail(self, line: str) -> None:
        self.finding = with_detail(self.finding, line)

    def advise(self, *lines: str) -> None:
        """Add those of these help lines that the finding does not have yet."""
        self.amend(help=tuple(dict.fromkeys((*self.finding.help, *lines))))


def new_fault(problem: str, *advice: str, path: FieldPath | None = None) -> Fault:
    """Return a fault as a check gives it. Whoever runs the check adds its id and level, and which sample it is."""
    if path is None:
        return Fault(Finding("", problem, help=advice))
    return Fault(Finding("", problem, field=field_name(path), help=advice), path=path)


def load_fault(error: BaseException, entry: int | None = None, stream: bool = False) -> Fault:
    """Return the fault for an exception from the dataset. It is stated, and so grouped, by its root cause.

    It is fatal in a `stream`, which cannot go on after an exception, and where the machine is at fault.
    """
    root = causes_of(error)[-1]
    finding = Finding("load", f"failed to load: {error_text(root)}", cause=type(root).__name__, at=line_of(root, error))
    fault = Fault(finding, "raised", error=error, entry=entry, deliverable=False, fatal=stream)
    if error_text(root) != error_text(error):
        fault.add_detail(f"raised again as {error_text(error)}")
    advice = machine_advice(error)
    if advice is not None:
        fault.aspect = "other"
        fault.fatal = True
        fault.amend(help=(advice,), blame="nothing")
    return fault
