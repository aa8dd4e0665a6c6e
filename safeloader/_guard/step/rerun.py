"""Running a failed call again on each sample alone. Only `explain` does this."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._core.log import is_distributed
from .limits import frames_of
from .model_state import ModelState, can_be_saved

_SECONDS = 20


def failing_rows(module: nn.Module, arguments: Any, options: Any, size: int, error: BaseException) -> list[int] | None:
    """Return the rows on which the call fails as it did, or None if that cannot be told."""
    if is_distributed() or size < 2:  # the other ranks would not join a collective
        return None
    if not can_be_saved(module):
        return None
    state = ModelState(module)
    rows, has_passed, deadline = [], False, time.monotonic() + _SECONDS
    for row in range(size):
        if time.monotonic() > deadline:
            break
        with state.put_back():
            again = _error_alone(module, arguments, options, row, size)
        if again is None:
            has_passed = True
        elif type(again) is type(error) and _raised_at(again) == _raised_at(error):
            rows.append(row)
    return rows if has_passed or len(rows) == size else None


def _error_alone(module: nn.Module, arguments: Any, options: Any, row: int, size: int) -> Exception | None:
    """Run the module on one row, and return what it raises."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # `forward` would skip hooks that the layer may need. Batch norm needs the sample twice.
            module(*_twice(arguments, row, size), **_twice(options, row, size))
    except Exception as error:
        return error
    return None


def _raised_at(error: BaseException) -> Any:
    return [(frame.f_code, line) for frame, line in frames_of(error)[:1]]


def _twice(value: Any, row: int, size: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()[[row, row]] if value.shape[:1] == (size,) else value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _twice(item, row, size) for key, item in value.items()}
    if type(value) is list and len(value) == size:
        return [_twice(value[row], row, -1) for _ in range(2)]
    return type(value)(_twice(item, row, size) for item in value) if type(value) in (list, tuple) else value
