"""Running a failed call again on each sample alone. Only `explain` does this."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..._core.log import is_distributed
from ..._core.randomness import random_state_kept
from .limits import frames_of

_SECONDS = 20
_MOST_WEIGHTS = 100_000_000


def failing_rows(module: nn.Module, arguments: Any, options: Any, size: int, error: BaseException) -> list[int] | None:
    """The rows on which the call fails as it did. None if that cannot be told."""
    if is_distributed() or size < 2:  # the other ranks would not join a collective
        return None
    rows, passed, deadline = [], False, time.monotonic() + _SECONDS
    for row in range(size):
        if time.monotonic() > deadline:
            break
        try:
            with _state_kept(module), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # `forward` would skip hooks that the layer may need. Batch norm needs the sample twice.
                module(*_twice(arguments, row, size), **_twice(options, row, size))
            passed = True
        except Exception as again:
            if type(again) is type(error) and _raised_at(again) == _raised_at(error):
                rows.append(row)
    return rows if passed or len(rows) == size else None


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


@contextlib.contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    buffers: list[Any] = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    # A codebook or an embedding with `max_norm` changes its weights as it runs. A large model is too much to copy.
    is_small = sum(each.numel() for each in module.parameters()) <= _MOST_WEIGHTS
    tables = {id(each.weight) for each in module.modules() if getattr(each, "max_norm", None)}
    changing = [each for each in module.parameters() if is_small or id(each) in tables]
    weights = [(each, each.detach().clone()) for each in changing]
    devices = list({each.device for each in module.parameters() if each.device.type not in ("cpu", "meta")})
    try:
        with random_state_kept(), torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        for owner, name, buffer, _ in buffers:
            setattr(owner, name, buffer)
        for tensor, saved in (*(each[2:] for each in buffers), *weights):
            tensor.data = saved if tensor.shape != saved.shape else tensor.data.copy_(saved)
