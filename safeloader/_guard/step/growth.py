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
        self._grown_in = (_NEVER, _NEVER)  # the numbers of the last two calls in which something had grown
        self.jump: NumberedStep | None = None  # the step in which it grew at once, if it did

    def is_usual(self, step: NumberedStep, kind: str, total: float) -> bool:
        """Return True if the sum of some values is finite, and so small that their norm is not worth a look."""
        return step.number >= _FIRST_CALLS and abs(total) < _STILL_USUAL * self._usual.get(kind, 0)

    def see(self, step: NumberedStep, kind: str, size: float) -> None:
        """Note the size of a loss or a gradient."""
        usual = self._usual.get(kind)
        if not usual:
            if size < math.inf:
                self._usual[kind] = size
        elif step.number < _FIRST_CALLS and size < _GROWN * usual:
            self._usual[kind] = max(usual, size)
        elif size > _GROWN * usual and step.number != self._grown_in[1]:
            if not self.was_growing(step.number):
                self.jump = step if size > _SUDDEN * usual else None
            self._grown_in = (self._grown_in[1], step.number)

    def was_growing(self, number: int) -> bool:
        """Return True if something had grown in the call before the one with this number."""
        return number - 1 in self._grown_in
