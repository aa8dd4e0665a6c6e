"""When a guard that has never found the batch says so. A few calls without one are only a warm-up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._core import history
from .._core.boundary import not_checked
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Options
from . import compat
from .evidence import Evidence
from .rules import typed

_STEPS, _CALLS, _MOST_CALLS = 4, 8, 256


class Blindness:
    def __init__(self, journal: Journal, options: Options) -> None:
        self.is_watching = True
        self._journal, self._options = journal, options
        self._calls = self._steps = 0
        self._progress: Any = None
        self._has_no_axis = self._is_guessed = False

    def searched(self, found: Evidence | None, values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        self.is_watching &= found is None or found.guessed
        self._is_guessed = found is not None
        is_graph = any(hasattr(type(value), "num_nodes") for value in values) or any(map(_is_edge_list, tensors))
        self._has_no_axis = is_graph or (found is None and bool(tensors))

    def called(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        if not self.is_watching:
            return
        weight = next(
            (each for each in module.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)), None
        )
        progress = history.yielded, weight is not None and compat.version(weight)
        trains = (
            any(tensor.grad_fn for tensor in tensors) if weight is None else weight.is_leaf and weight.grad is not None
        )
        self._calls, self._steps = self._calls + 1, self._steps + (trains or progress != self._progress)
        self._progress = progress
        self.is_watching = self._calls < _MOST_CALLS
        # A model that generates is called many times for each batch, on inputs of its own making.
        is_fed = torch.is_grad_enabled() or self._steps == self._calls
        if self._steps >= _STEPS and is_fed and not self._has_no_axis:
            self.is_watching = False
            self._journal.warn_once(self._finding(module, tensors), self._options)
        elif self._calls == _CALLS and "not-checked" not in self._options.ignore:
            self._journal.record([self._finding(module, tensors)], self._options)

    def _finding(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> Finding:
        name, given = type(module).__name__, ", ".join(map(typed, tensors[:4])) or "no dense tensors"
        if self._has_no_axis:
            return not_checked(f"the guard knows of no batch axis in the inputs of {name} ({given}), and follows none")
        checked = "only its convolutions" if self._is_guessed else "none of its layers"
        return not_checked(
            f"the guard has not found the batch in the inputs of {name} ({given}), so it checks {checked}",
            "if they do not come from a SafeDataLoader, or the loop has remade them, pass batch_size= to guard; "
            "it sees tensors, alone or in lists, dicts and dataclasses, and nothing under vmap or a dispatch mode",
        )


def _is_edge_list(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == 2 and tensor.dtype is torch.int64
