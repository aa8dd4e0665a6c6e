"""Whether all samples have NaN in the same place of a field. Here "NaN" stands for infinity too."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.faults import Fault, new_fault
from .._core.fields import FieldPath
from .._schema.values import filled, with_place_of
from .bad_rows import Array

IF_MEANT = 'if this is meant (a missing label, an additive mask), pass ignore="non-finite"'

_IN_ALL_SAMPLES = (
    "look at how the data is prepared: a column or channel that is empty gives this, "
    "and so does a constant one that is divided by its deviation"
)


class SharedNan:
    """The places of one field at which every sample that was added has NaN.

    A sample's *pattern* is the mask of its NaN, with each axis along which that does not change cut to length 1. So
    sequences of any length have one pattern if the same column is NaN in all of them.
    """

    def __init__(self) -> None:
        self.samples = 0
        self._shared: Array = np.ones((), bool)
        self._shape: tuple[int, ...] = ()  # of the field, in a sample that has no other NaN if there is one
        self._kinds: set[str] = set()
        self._column_names: Sequence[str] = ()
        self._samples_by_pattern: dict[bytes, list[int]] = collections.defaultdict(list)

    def add(self, number: int, value: Any, column_names: Sequence[str] = ()) -> None:
        """Count the field of one sample, which the caller knows by `number`."""
        self._column_names = column_names
        self.samples += 1
        if not self._shared.any():
            return
        numbers = filled(value)
        if np.isnan(numbers).any():
            self._kinds.add("NaN")
        if np.isinf(numbers).any():
            self._kinds.add("infinity")
        pattern = _pattern_of(np.asarray(~np.isfinite(numbers)))
        self._samples_by_pattern[_digest(pattern)].append(number)
        self._narrow(pattern, numbers.shape)

    def merge(self, other: SharedNan) -> None:
        """Add the samples that another worker or rank has counted."""
        self.samples += other.samples
        self._kinds |= other._kinds
        self._column_names = other._column_names
        for digest, numbers in other._samples_by_pattern.items():
            self._samples_by_pattern[digest] += numbers
        self._narrow(other._shared, other._shape)

    def _narrow(self, pattern: Array, shape: tuple[int, ...]) -> None:
        """Keep only the places that are also in `pattern`, which is that of a field of this `shape`."""
        try:
            self._shared = _pattern_of(np.asarray(self._shared & pattern))
        except ValueError:  # The shapes differ on an axis that matters, so no place is the same.
            self._shared = np.zeros((), bool)
        if np.array_equal(self._shared, pattern):
            self._shape = shape
        if not self._shared.any():
            self._samples_by_pattern.clear()

    def samples_with_no_other(self) -> set[int]:
        """Return the samples that have NaN at the shared places and nowhere else."""
        if not self._shared.any():
            return set()
        return set(self._samples_by_pattern.get(_digest(self._shared), ()))

    def fault(self, beginning: str, path: FieldPath) -> Fault:
        """Return the fault of all these samples. `beginning` is its subject and verb, such as "every sample has"."""
        got = with_place_of(
            " or ".join(sorted(self._kinds)), np.broadcast_to(self._shared, self._shape), self._column_names
        )
        fault = new_fault(f"{beginning} {got}", _IN_ALL_SAMPLES, IF_MEANT, path=path)
        fault.amend(check="non-finite", level="warning", expected="finite values", got=got, blame="nothing")
        return fault


def _pattern_of(mask: Array) -> Array:
    for axis in range(mask.ndim):
        anywhere = np.asarray(mask.any(axis, keepdims=True))
        if (anywhere == mask).all():
            mask = anywhere
    return mask


def _digest(pattern: Array) -> bytes:
    return hashlib.blake2b(repr(pattern.shape).encode() + pattern.tobytes(), digest_size=16).digest()
