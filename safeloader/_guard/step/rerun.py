"""Running a failed call again on each sample alone. Only `explain` does this, and it leaves the model as it was."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.history import tensors_in
from ..._core.log import is_distributed
from ..._core.randomness import random_state_kept
from .. import compat
from ..modules import modules_of, weights_of
from .limits import frames_of

_SECONDS = 20  # for all the samples
_MOST_WEIGHTS = 100_000_000  # a larger model is too much to copy

Table = Any  # a dict of a module's attributes, or what a scripted module has in its place


class ModuleCall(NamedTuple):
    """A module, and what it was called with."""

    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def rows_that_fail_alone(call: ModuleCall, size: int, error: BaseException) -> list[int] | None:
    """Return the rows, out of `size`, on which the call fails as it did with `error`. None if that cannot be told."""
    if is_distributed():  # the other ranks would not join a collective
        return None
    if size < 2 or not _can_be_saved(call.module):
        return None
    state = _ModelState(call.module)
    deadline = time.monotonic() + _SECONDS
    rows = []
    has_passed = False
    for row in range(size):
        if time.monotonic() > deadline:
            break
        with state.put_back():
            again = _error_alone(call, row, size)
        if again is None:
            has_passed = True
        elif type(again) is type(error) and _raised_at(again) == _raised_at(error):
            rows.append(row)
    if has_passed or (len(rows) == size and _has_the_rows_first(call, size)):
        return rows
    return None


def _has_the_rows_first(call: ModuleCall, size: int) -> bool:
    """Return True if the call's first input can be cut into samples. If not, each run was one on the whole batch."""
    values = (*call.arguments, *call.keywords.values())
    if any(type(value) is list and len(value) == size for value in values):
        return True
    tensors = tensors_in(values)
    return bool(tensors) and tensors[0].shape[:1] == (size,)


def _error_alone(call: ModuleCall, row: int, size: int) -> Exception | None:
    """Run the module on one row, and return what it raises."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # `forward` would skip hooks that the layer may need.
            call.module(*_row_twice(call.arguments, row, size), **_row_twice(call.keywords, row, size))
    except Exception as error:
        return error
    return None


def _raised_at(error: BaseException) -> tuple[CodeType, int] | None:
    frames = frames_of(error)
    if not frames:
        return None
    frame, line = frames[0]
    return frame.f_code, line


def _row_twice(value: Any, row: int, size: int | None) -> Any:
    """Return a copy of some arguments with this one of their `size` rows alone. Batch norm needs it twice."""
    if isinstance(value, Tensor):
        if value.shape[:1] == (size,):
            return value.detach()[[row, row]]
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _row_twice(item, row, size) for key, item in value.items()}
    if type(value) is list and len(value) == size:
        return [_row_twice(value[row], row, None) for _ in range(2)]  # nothing inside one item has the batch's rows
    if type(value) in (list, tuple):
        return type(value)(_row_twice(item, row, size) for item in value)
    return value


# Leaving the model as it was


def _can_be_saved(module: nn.Module) -> bool:
    """Return False if a run would change what cannot be put back, such as a lazy layer that has not yet run."""
    tables = [table for part in modules_of(module) for table in compat.own_tensors(part)]
    tensors = [tensor for table in tables for tensor in _tensors_in(table)]
    return all(tensor.is_sparse or compat.has_values(tensor) for tensor in tensors)


class _ModelState:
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


def _tables_of(module: nn.Module) -> list[Table]:
    """Return the module's attributes, among which is its mode, and its parameters, buffers and children."""
    return [vars(module), *compat.own_tensors(module), compat.own_children(module)]


def _restore_table(table: Table, items: dict[str, Any]) -> None:
    """Give a table these items again. One that is unchanged is not written, since a scripted module may refuse."""
    present = dict(table.items())
    if list(present) != list(items):  # the order is that of the `state_dict`
        table.clear()
        present = {}
    for name, value in items.items():
        if name not in present or present[name] is not value:
            table[name] = value


def _tensors_in(table: Table) -> list[Tensor]:
    return [tensor for _, tensor in table.items() if tensor is not None]


def _tensors_to_save(module: nn.Module) -> list[Tensor]:
    """Return the buffers and the weights: a codebook, or an embedding with `max_norm`, changes its own as it runs."""
    is_small = sum(weight.numel() for weight in weights_of(module)) <= _MOST_WEIGHTS
    tensors = []
    for part in modules_of(module):
        parameters, buffers = compat.own_tensors(part)
        tensors += _tensors_in(buffers)
        if is_small or vars(part).get("max_norm"):
            tensors += _tensors_in(parameters)
    return list({id(tensor): tensor for tensor in tensors}.values())


class _SavedTensor:
    """One tensor's memory and values. Views of that memory see the old values again too."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.device = tensor.device
        with torch.inference_mode(tensor.is_inference()):
            self._memory = tensor.data
            self._values = self._memory.clone()

    def restore(self) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            if self._values.is_sparse:
                self._tensor.data = self._values.clone()
                return
            self._tensor.data = self._memory  # the run may have resized it, or given it other memory
            if torch.equal(self._memory, self._values):  # memory that is unchanged may be read-only
                return
            # An expanded tensor repeats one element along an axis, and takes a write only to that element.
            distinct = tuple(slice(None) if stride else slice(1) for stride in self._memory.stride())
            self._memory[distinct] = self._values[distinct]
