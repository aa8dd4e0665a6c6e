"""Tells of a guard that has never found the batch. A few calls without one are only a warm-up.

Many modules are fed no batch by design, such as a generator or a loss on masked rows. They get a line in the findings
and the log. A warning is given only if a check that the user has asked for cannot run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._core import history
from ..._core.boundary import not_checked
from ..._core.findings import Finding
from ..._core.journal import Journal
from ..._core.options import Options
from .. import compat
from ..weights import weights_of
from .evidence import Evidence
from .rules import AXIS_CHECKS, has_convolutions, typed

_STEPS, _CALLS, _MOST_CALLS = 4, 8, 256


def enforces_the_axis(options: Options) -> bool:
    """Return True if `enforce=` asks for a check that needs the batch axis, or for all checks to run."""
    return any(check in options.enforce for check in (*AXIS_CHECKS, "not-checked"))


def record_quietly(finding: Finding, journal: Journal, options: Options, key: str) -> None:
    """Keep and log a finding once, with no warning."""
    if finding.check not in options.ignore and journal.is_news(key):
        journal.record([finding], options)


class Blindness:
    """Counts the calls of one guard until it finds a batch."""

    def __init__(self, journal: Journal, options: Options, batch_size: int | None) -> None:
        self.is_watching = True
        self._journal, self._options, self._batch_size = journal, options, batch_size
        self._calls = self._steps = 0
        self._progress: Any = None
        self._yielded_before = history.yielded
        self._has_no_axis = self._is_guessed = False

    def searched(self, found: Evidence | None, values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        if found is not None and not found.guessed:
            self.is_watching = False
        self._is_guessed = found is not None
        is_graph = any(hasattr(type(value), "num_nodes") for value in values) or any(map(_is_edge_list, tensors))
        self._has_no_axis = is_graph or (found is None and bool(tensors))

    def called(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        if not self.is_watching:
            return
        self._calls += 1
        self._steps += self._is_another_step(module, tensors)
        # A model that generates is called many times for each batch, on inputs of its own making.
        is_fed = torch.is_grad_enabled() or self._steps == self._calls
        is_blind = self._steps >= _STEPS and is_fed
        self.is_watching = self._calls < _MOST_CALLS
        if is_blind and self._deserves_a_warning(tensors):
            self.is_watching = False
            self._journal.warn_once(self._finding(module, tensors), self._options)
        elif self._calls == _CALLS or (is_blind and not self._has_no_axis):
            self.is_watching &= not is_blind
            record_quietly(self._finding(module, tensors), self._journal, self._options, "no batch")

    def _is_another_step(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> bool:
        """Return True if the module is being trained, or a loader has yielded since its last call."""
        learning = (each for each in weights_of(module) if each.requires_grad and not nn.parameter.is_lazy(each))
        weight = next(learning, None)
        if weight is None:
            version = None
            trains = any(tensor.grad_fn is not None for tensor in tensors)
        else:
            version = compat.version(weight)
            trains = weight.is_leaf and weight.grad is not None
        earlier, self._progress = self._progress, (history.yielded, version)
        return trains or self._progress != earlier

    def _deserves_a_warning(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self._batch_size is not None or enforces_the_axis(self._options):
            return True
        # Without a loader of ours the guard can find no batch at all, whatever the module is fed.
        return bool(tensors) and not self._has_no_axis and not self._has_a_loader()

    def _has_a_loader(self) -> bool:
        return history.yielded != self._yielded_before or bool(history.live)

    def _finding(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> Finding:
        given = ", ".join(map(typed, tensors[:4])) or "no dense tensors"
        inputs = f"the inputs of {type(module).__name__} ({given})"
        if self._batch_size is not None:
            return not_checked(
                f"the guard has not found a batch of {self._batch_size} in {inputs}, and follows none",
                "batch_size= must be the size of the first axis of what this module is given",
            )
        if self._has_no_axis or not tensors:
            return not_checked(
                f"the guard knows of no batch axis in {inputs}, and follows none",
                "it sees tensors, alone or in lists, dicts and dataclasses, and nothing under vmap or a dispatch mode",
            )
        outcome = "and follows none"
        if self._is_guessed and has_convolutions(module):
            outcome = "so it checks only its convolutions"
        advice = "load the data with a SafeDataLoader, or pass batch_size= to guard"
        if self._has_a_loader():
            advice = "nothing need be wrong; if the first axis of these inputs is a batch, pass batch_size= to guard"
        return not_checked(f"the guard has not found the batch in {inputs}, {outcome}", advice)


def _is_edge_list(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == 2 and tensor.dtype is torch.int64
