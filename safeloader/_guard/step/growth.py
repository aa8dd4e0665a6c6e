"""Whether a run's loss or gradients have grown out of all measure, which tells divergence from a bad sample."""

from __future__ import annotations

import math
from typing import Any

_FIRST_FEW = 3
_USUAL, _GROWN, _SUDDEN = 10, 1e3, 1e6


class Growth:
    def __init__(self) -> None:
        self._usual: dict[str, float] = {}
        self._grown_in: tuple[int, int] = (-9, -9)  # the numbers of the last two calls in which something had grown
        self.jump: Any = None  # the step in which it grew at once, if it did

    def is_usual(self, step: Any, kind: str, total: float) -> bool:
        """True if the sum of some values is finite, and so small that their norm is not worth a look."""
        return bool(step.number >= _FIRST_FEW and abs(total) < _USUAL * self._usual.get(kind, 0))

    def see(self, step: Any, kind: str, size: float) -> None:
        usual = self._usual.get(kind)
        if (not usual and size < math.inf) or (usual and step.number < _FIRST_FEW and size < _GROWN * usual):
            self._usual[kind] = max(usual or 0, size)
        elif usual and size > _GROWN * usual and step.number != self._grown_in[1]:
            if not self.was_growing(step.number):
                self.jump = step if size > _SUDDEN * usual else None
            self._grown_in = self._grown_in[1], step.number

    def was_growing(self, number: int) -> bool:
        """In the call before this one."""
        return number - 1 in self._grown_in
