"""Whether a run's loss or gradients have grown out of all measure, which tells divergence from a bad sample."""

from __future__ import annotations

import math
from typing import Protocol

from ..._core.history import Batch
from ..._core.sketch import Sketch

_FIRST_CALLS = 3  # they set the usual size
# Multiples of the usual size:
_STILL_USUAL = 10
_GROWN = 1e3
_SUDDEN = 1e6
_NEVER = -9  # no call has this number, or the next


class NumberedStep(Protocol):
    """The part of a `Step` that is needed here. `record.py` imports this file through the reporter."""

    number: int
    yielded: int
    newest: Batch | None

    @property
    def all_sketches(self) -> list[Sketch]: ...


class Growth:
    """Follows the size of one guard's loss and gradients. Each `kind` of value has a usual size of its own."""

    def __init__(self) -> None:
        self._usual: dict[str, float] = {}
        # The numbers of the last two calls in which something had grown:
        self._last_grown = _NEVER
        self._grown_before = _NEVER
        self.jump: NumberedStep | None = None  # the step in which it grew at once, if it did

    def is_usual(self, step: NumberedStep, kind: str, total: float) -> bool:
        """Return True if the sum of some values is finite, and so small that their norm is not worth a look."""
        return step.number >= _FIRST_CALLS and abs(total) < _STILL_USUAL * self._usual.get(kind, 0)

    def note_size(self, step: NumberedStep, kind: str, size: float) -> None:
        """Note the size of a loss or a gradient. The first calls set the usual size, and later ones are held to it."""
        usual = self._usual.get(kind)
        if not usual:
            if size < math.inf:
                self._usual[kind] = size
        elif step.number < _FIRST_CALLS and size < _GROWN * usual:
            self._usual[kind] = max(usual, size)
        elif size > _GROWN * usual and step.number != self._last_grown:
            self._note_growth(step, is_sudden=size > _SUDDEN * usual)

    def _note_growth(self, step: NumberedStep, is_sudden: bool) -> None:
        """Note a call in which something has grown. Growth that begins with a sudden jump points to that batch."""
        if not self.was_growing(step.number):
            self.jump = step if is_sudden else None
        self._grown_before = self._last_grown
        self._last_grown = step.number

    def was_growing(self, number: int) -> bool:
        """Return True if something had grown in the call before the one with this number."""
        return number - 1 in (self._grown_before, self._last_grown)
