"""Which calls of a module are tracked: the first two of each kind, since tracking is slow.

Calls are of one kind if they agree in training mode, in whether gradients are on and a loader is running, and in the
ranks of their first inputs. Each kind has a budget, which a tracked call uses half of. A call with no batch to follow
uses little, so that a warm-up does not use up the tracking. A new loader renews the budgets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import is_grad_enabled, nn

from ..._core import history
from .. import compat
from ..reporter import Reporter
from .evidence import Evidence, find_the_batch

_BUDGET = 16
_COST_OF_TRACKING = 8
_COST_OF_A_SEARCH = 1
_MOST_KINDS = 32
_MOST_RENEWALS = 16  # some programs make a new loader at every step

_rank = torch.Tensor.dim
_CallKind = tuple[int, ...]  # it begins with the number of loaders so far, so a new loader makes every kind new


class Schedule:
    """Decides which calls of one module are tracked, and finds the batch in those."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._unseen_batches = reporter.axis.unseen_batches
        self._spent: dict[_CallKind, int] = {}
        self._renewals: dict[_CallKind, int] = {}  # by the kind without its number of loaders
        self._latest_kind: _CallKind = ()

    def evidence(self, module: nn.Module, values: Sequence[Any], tensors: list[torch.Tensor]) -> Evidence | None:
        """Return where the batch is in a call that is to be tracked, and None for any other call."""
        # These lines run at every step, so the kind is a plain tuple and nothing else is called.
        kind = history.loaders_started, module.training, is_grad_enabled(), not history.live, *map(_rank, tensors[:4])
        has_budget = self._spent.get(kind, 0) < _BUDGET
        if not has_budget and not self._unseen_batches.is_counting:
            return None

        evidence = None
        with self._reporter.boundary.around("the guard's search for the batch"):
            if has_budget and not compat.is_transformed() and self._admit(kind):
                self._spent[kind] = self._spent.get(kind, 0) + _COST_OF_A_SEARCH
                self._latest_kind = kind
                axis = self._reporter.axis
                evidence = find_the_batch(tensors, axis.batch_size, axis.has_taken_batches, compat.is_replica(module))
                self._unseen_batches.note_search(evidence, values, tensors)
            self._unseen_batches.note_call(module, tensors)
        self._reporter.flush()
        return evidence

    def defer_the_cost(self, evidence: Evidence) -> Callable[[], None]:
        """Return the function that charges for the call that is about to be tracked, once it has passed.

        A call that fails costs nothing, not even its search, and so the next one is checked again.
        """
        kind = self._latest_kind
        spent = self._spent.get(kind, _COST_OF_A_SEARCH) - _COST_OF_A_SEARCH
        self._spent[kind] = spent
        cost = _COST_OF_TRACKING if evidence.batch.size > 1 else _COST_OF_A_SEARCH  # one sample shows little
        return functools.partial(self._spent.__setitem__, kind, spent + cost)

    def _admit(self, kind: _CallKind) -> bool:
        """Give a new kind of call its budget. Return False if there have been too many kinds or renewals."""
        if kind in self._spent:
            return True
        generation = kind[0]
        call = kind[1:]
        if call not in self._renewals and len(self._renewals) >= _MOST_KINDS:
            return False
        renewals = self._renewals.get(call, 0) + 1
        self._renewals[call] = renewals
        self._spent = {other: spent for other, spent in list(self._spent.items()) if other[0] == generation}
        if renewals > _MOST_RENEWALS:
            self._spent[kind] = _BUDGET
            return False
        self._spent[kind] = 0
        return True
