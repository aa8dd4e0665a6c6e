"""The dispatch mode that shows a tracked call's ops to the tracker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from . import compat
from .where import frames, is_running

_PLAIN = (torch.Tensor, nn.Parameter)


def operands(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def _run_plainly(function: Any, arguments: Any, options: Any) -> Any:
    return function(*arguments, **options)


class Watcher:
    """Gives each op to `run` while `frame` is running. After Ctrl-C it lets them pass, until it is closed."""

    def __init__(self, run: Callable[[Any, Any, Any], Any], frame: FrameType) -> None:
        self._run = run
        self._frame: FrameType | None = frame
        self._mode = _mode_class(compat.compiler_is_loaded())(self._watch)

    def call_is_running(self) -> bool:
        return self._frame is not None and is_running(self._frame)

    def start(self) -> None:
        compat.push_mode(self._mode)

    def stop(self) -> bool:
        """False if it was not on."""
        return compat.pop_mode(self._mode)

    def close(self) -> None:
        self.stop()
        self._frame, self._run, self._mode.run = None, _run_plainly, _run_plainly

    def _watch(self, function: Any, arguments: Any, options: Any) -> Any:
        if not compat.is_op(function):
            return function(*arguments, **options)
        for frame in frames():
            if frame is self._frame:
                break
            compat.wrap_recomputation(frame, _Recomputation)
        else:
            return function(*arguments, **options)
        if compat.is_composite(function) and all(
            type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
            for tensor in operands(arguments)
        ):
            self.start()
            try:
                return compat.decompose(function, arguments, options)
            finally:
                self.stop()
        return self._run(function, arguments, options)


class _Recomputation:
    """Some ops save other tensors under any mode. So what was checkpointed under one is run again under one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        compat.push_mode(mode := _mode_class(compat.compiler_is_loaded())(_run_plainly))
        try:
            return self._function(*arguments)
        finally:
            compat.pop_mode(mode)


@functools.cache
def _mode_class(hide_from_compiler: bool) -> Any:
    """Hiding a mode from the compiler imports the compiler, which takes seconds, so that waits until it is in use."""

    class Mode(compat.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
            super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
            self.run = run

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return hide_from_compiler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.run(func, args, kwargs or {})

    return Mode
