"""Saying that a guard has never found the batch. A few calls without one are only a warm-up.

Many modules are fed no batch by design, such as a generator or a loss on masked rows. They get a line in the findings
and the log. A warning is given only if a check that the user has asked for cannot run.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from ..._core import history
from ..._core.boundary import not_checked
from ..._core.findings import Finding
from ..._core.journal import Journal
from ..._core.options import Options
from .. import compat
from ..modules import weights_of
from .checks import describe
from .evidence import Evidence
from .layers import has_convolutions

_WARM_UP_STEPS = 4  # after so many steps of a loop, the batch should have been found
_WARM_UP_CALLS = 8  # after so many calls of any sort, it goes on record that it has not
_MOST_CALLS = 256
_MOST_INPUTS_SHOWN = 4


def record_quietly(finding: Finding, journal: Journal, options: Options, key: str) -> None:
    """Keep and log a finding once, with no warning."""
    if finding.check not in options.ignore and journal.add_if_absent(key):
        journal.record([finding], options)


class UnseenBatchCounter:
    """Counts the calls of one guard until it finds a batch, and says so if there are too many."""

    def __init__(self, journal: Journal, options: Options, batch_size: int | None, is_enforced: bool) -> None:
        self.is_counting = True
        self._journal = journal
        self._options = options
        self._batch_size = batch_size
        self._is_enforced = is_enforced  # `enforce=` names a check that needs the batch axis
        self._calls = 0
        self._steps = 0  # those of the calls that were a step of a training or evaluation loop
        self._progress: Hashable = None  # it changes when a loader yields or an optimizer steps
        self._yielded_before = history.yielded
        self._has_no_axis = False  # the latest inputs are known to be no batch of rows
        self._is_guessed = False

    def note_search(self, evidence: Evidence | None, values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        """Take note of what a search has found among a call's argument `values`, which hold these `tensors`."""
        if evidence is not None and not evidence.batch.is_guessed:
            self.is_counting = False
        self._is_guessed = evidence is not None
        are_known_to_be_no_batch = evidence is None and bool(tensors)
        self._has_no_axis = are_known_to_be_no_batch or _is_a_graph(values, tensors)

    def note_call(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        """Count a call, and warn or make a record if it is one too many."""
        if not self.is_counting:
            return
        self._calls += 1
        if self._is_another_step(module, tensors):
            self._steps += 1
        if self._calls >= _MOST_CALLS:
            self.is_counting = False

        # A model that generates is called many times for each batch, on inputs of its own making.
        is_fed_by_the_loop = torch.is_grad_enabled() or self._steps == self._calls
        is_overdue = is_fed_by_the_loop and self._steps >= _WARM_UP_STEPS
        if is_overdue and self._deserves_a_warning(tensors):
            self.is_counting = False
            self._journal.warn_once(self._finding(module, tensors), self._options)
        elif self._calls == _WARM_UP_CALLS or (is_overdue and not self._has_no_axis):
            if is_overdue:
                self.is_counting = False
            record_quietly(self._finding(module, tensors), self._journal, self._options, "no batch")

    def _is_another_step(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> bool:
        """Return True if the module is being trained, or a loader has yielded since its last call."""
        trained = (each for each in weights_of(module) if each.requires_grad and not nn.parameter.is_lazy(each))
        weight = next(trained, None)
        if weight is None:
            version = None
            trains = any(tensor.grad_fn is not None for tensor in tensors)
        else:
            version = compat.version(weight)
            trains = weight.is_leaf and weight.grad is not None
        earlier = self._progress
        self._progress = history.yielded, version
        return trains or self._progress != earlier

    def _deserves_a_warning(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return True if the user plainly expects a batch to be found."""
        if self._batch_size is not None or self._is_enforced:
            return True
        if not tensors or self._has_no_axis:
            return False
        return not self._has_a_loader()  # without one of ours, no batch can be found, whatever the module is fed

    def _has_a_loader(self) -> bool:
        return history.yielded != self._yielded_before or bool(history.live)

    def _finding(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> Finding:
        """Return the `not-checked` finding, with the advice that fits what the module is given."""
        given = "no dense tensors"
        if tensors:
            given = ", ".join(describe(tensor) for tensor in tensors[:_MOST_INPUTS_SHOWN])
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


def _is_a_graph(values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    """Return True if the inputs hold a graph object or a list of edges. Their rows are nodes and not samples."""
    if any(hasattr(type(value), "num_nodes") for value in values):
        return True
    return any(tensor.dim() == 2 and tensor.shape[0] == 2 and tensor.dtype is torch.int64 for tensor in tensors)
