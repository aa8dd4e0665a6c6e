"""`scan(key=)`: reads the patient, speaker or document of each sample, as a text that can be compared."""

from __future__ import annotations

import dataclasses
import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.fields import ARRAYS
from .._core.findings import Finding
from .._core.text import count, error_text
from .._report.contents import ERROR_OF_KEY

_ADVICE = "key= is given one sample of either split, and returns a number, a text, a tensor or a tuple of these"


@dataclasses.dataclass
class GroupKeys:
    """The keys of some samples of one split."""

    by_position: dict[int, str] = dataclasses.field(default_factory=dict)
    missing: int = 0  # The samples whose key is None, NaN or empty.
    failed: int = 0
    first_error: str | None = None

    def read(self, key: Callable[[Any], Any], sample: Any, position: int) -> None:
        """Add the key of one sample."""
        try:
            text = _as_text(key(sample))
        except Exception as error:  # It is the user's function, and the report says so.
            self.merge(GroupKeys(failed=1, first_error=error_text(error)))
            return
        if text is None:
            self.missing += 1
        else:
            self.by_position[position] = sys.intern(text)

    def merge(self, other: GroupKeys) -> None:
        """Add the keys of other samples."""
        self.by_position |= other.by_position
        self.missing += other.missing
        self.failed += other.failed
        if self.first_error is None:
            self.first_error = other.first_error

    def failure(self, split: str) -> Finding | None:
        """Return a finding if the function has raised for any sample of this `split`, or has given none a key."""
        if self.failed:
            problem = f"key= failed for {count(self.failed, 'sample')} of the {split} split, whose keys went unchecked"
            details = (f"{ERROR_OF_KEY}{self.first_error}",)
            return Finding("not-checked", problem, "warning", details=details, help=(_ADVICE,))
        if self.missing and not self.by_position:
            problem = f"key= returned no key for any sample of the {split} split, so no keys were compared"
            return Finding("not-checked", problem, "warning", help=(_ADVICE,))
        return None


def _as_text(key: Any) -> str | None:
    """Return a text that is the same for 7, 7.0, "7" and `tensor([7])`, or None if there is no key."""
    if isinstance(key, (*ARRAYS, np.generic)):
        key = key.tolist()
    if isinstance(key, (tuple, list)):
        return _parts_as_text([_as_text(part) for part in key])
    if isinstance(key, (bytes, os.PathLike)):
        key = os.fsdecode(key)
    if key is None or _is_missing_in_pandas(key):
        return None
    if isinstance(key, numbers.Real):
        return _number_as_text(key)
    # The text of any other of these is an address, or depends on the order of its items.
    has_no_text = str(key) == object.__repr__(key)
    if has_no_text or callable(key) or isinstance(key, (set, frozenset, dict)):
        raise TypeError(f"a {type(key).__name__} cannot serve as a key")
    return str(key) or None


def _parts_as_text(parts: list[str | None]) -> str | None:
    if not parts or None in parts:
        return None
    if len(parts) == 1:
        return parts[0]
    return repr(tuple(parts))


def _number_as_text(number: Any) -> str | None:
    if number != number:
        return None
    if number % 1 == 0:
        return str(int(number))
    return str(number)


def _is_missing_in_pandas(key: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (key is pandas.NA or key is pandas.NaT)
