"""Which calls of a module are tracked: the first two of each kind."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, nn

from ..._core import history
from .. import compat
from ..reporter import Reporter
from .evidence import Evidence, gather

# Each kind of call has 16 credits. A tracked call takes 8, and one with no batch to follow takes 1.
_CREDITS, _TRACKED = 16, 8
_MOST_KINDS = 32
_MOST_RENEWALS = 16  # a new loader renews the credits, and some programs make one at every step

_rank = torch.Tensor.dim
_Kind = tuple[Any, ...]


class Schedule:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._spent: dict[_Kind, int] = {}
        self._renewals: dict[_Kind, int] = {}
        self._kind: _Kind = ()

    def evidence(self, module: nn.Module, values: Any, tensors: list[torch.Tensor]) -> Evidence | None:
        """None for a call that is not to be tracked."""
        reporter, found = self._reporter, None
        kind = history.generation, module.training, is_grad_enabled(), not history.live, *map(_rank, tensors[:4])
        has_credit = self._spent.get(kind, 0) < _CREDITS
        if not (has_credit or reporter.blindness.is_watching):
            return None
        with reporter.boundary.around("the guard's search for the batch"):
            if has_credit and not compat.is_transformed() and (kind in self._spent or self._admit(kind)):
                self._spent[kind] = self._spent.get(kind, 0) + 1
                self._kind, found = (
                    kind,
                    gather(tensors, reporter.batch_size, reporter.has_taken_batches, compat.is_replica(module)),
                )
                reporter.blindness.searched(found, values, tensors)
            reporter.blindness.called(module, tensors)
        reporter.flush()
        return found

    def payment(self, found: Evidence) -> Callable[[], None]:
        """For the end of a tracked call. One that fails pays nothing, and so is checked again."""
        spent = self._spent[self._kind] = self._spent.get(self._kind, 1) - 1
        return functools.partial(self._spent.__setitem__, self._kind, spent + (_TRACKED if found.size > 1 else 1))

    def _admit(self, kind: _Kind) -> bool:
        generation, call = kind[0], kind[1:]
        if call not in self._renewals and len(self._renewals) >= _MOST_KINDS:
            return False
        self._renewals[call] = count = self._renewals.get(call, 0) + 1
        self._spent = {other: spent for other, spent in list(self._spent.items()) if other[0] == generation}
        self._spent[kind] = _CREDITS if count > _MOST_RENEWALS else 0
        return count <= _MOST_RENEWALS
