"""A snapshot of all that running a model may change, so that `explain` leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._core.randomness import random_state_kept
from .. import compat
from ..weights import modules_of, weights_of

_MOST_WEIGHTS = 100_000_000


def can_be_saved(module: nn.Module) -> bool:
    """Return False if a run would change what cannot be put back, such as a lazy layer that has not yet run."""
    tables = [table for part in modules_of(module) for table in compat.own_tensors(part)]
    tensors = [tensor for table in tables for tensor in _tensors_in(table)]
    return all(map(_can_be_copied, tensors))


def _can_be_copied(tensor: torch.Tensor) -> bool:
    if tensor.is_sparse:
        return True
    return compat.has_values(tensor)


class ModelState:
    """The buffers, weights, modes and attributes of a module and its parts, and the random state."""

    def __init__(self, module: nn.Module) -> None:
        parts = modules_of(module)
        self._tables = [(table, dict(table.items())) for part in parts for table in _tables_of(part)]
        self._tensors = [_SavedTensor(tensor) for tensor in _tensors_to_save(module)]
        attributes = [value for part in parts for value in vars(part).values()]
        self._generators = [(each, each.get_state()) for each in attributes if isinstance(each, torch.Generator)]
        devices = {tensor.device for tensor in weights_of(module)} | {each.device for each in self._tensors}
        self._devices = [device for device in devices if device.type != "cpu"]

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """Put everything back when the block ends. One thing that fails to go back stops none of the others."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(random_state_kept())
            for device in self._devices:
                undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
            for generator, state in self._generators:
                undo.callback(generator.set_state, state)
            for table, items in self._tables:
                undo.callback(_restore_table, table, items)
            for tensor in self._tensors:
                undo.callback(tensor.restore)
            yield


def _tables_of(module: nn.Module) -> list[Any]:
    """Return the module's attributes, among which is its mode, and its parameters, buffers and children."""
    return [vars(module), *compat.own_tensors(module), compat.own_children(module)]


def _restore_table(table: Any, items: dict[str, Any]) -> None:
    present = dict(table.items())
    if list(present) != list(items):  # the order is that of the `state_dict`
        table.clear()
        present = {}
    for name, value in items.items():
        if name not in present or present[name] is not value:
            table[name] = value


def _tensors_in(table: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in table.items() if tensor is not None]


def _tensors_to_save(module: nn.Module) -> list[torch.Tensor]:
    """Return the buffers and the weights: a codebook, or an embedding with `max_norm`, changes its own as it runs."""
    is_small = sum(weight.numel() for weight in weights_of(module)) <= _MOST_WEIGHTS
    tensors = []
    for part in modules_of(module):
        parameters, buffers = compat.own_tensors(part)
        tensors += _tensors_in(buffers)
        if is_small or vars(part).get("max_norm"):  # a large model is too much to copy
            tensors += _tensors_in(parameters)
    return list({id(tensor): tensor for tensor in tensors}.values())


class _SavedTensor:
    """One tensor's memory and values. Views of that memory see the old values again too."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.device = tensor, tensor.device
        with torch.inference_mode(tensor.is_inference()):
            self._memory = tensor.data
            self._values = self._memory.clone()

    def restore(self) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            if self._values.is_sparse:
                self._tensor.data = self._values.clone()
                return
            self._tensor.data = self._memory  # the run may have resized it, or given it other memory
            if not torch.equal(self._memory, self._values):  # memory that is unchanged may be read-only
                # An expanded tensor repeats one element along an axis, and takes a write only to that element.
                distinct = tuple(slice(None) if stride else slice(1) for stride in self._memory.stride())
                self._memory[distinct] = self._values[distinct]
