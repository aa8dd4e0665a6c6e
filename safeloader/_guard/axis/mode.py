"""The dispatch mode that shows a tracked call's ops to the tracker."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .. import compat
from ..hooks import Hooks
from ..where import frames, is_running
from . import old_compiler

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
        self._outer: Any = None  # the checkpoint that the whole call is inside
        self._frame: FrameType | None = frame
        self._mode = _new_mode(self._watch)

    def call_is_running(self) -> bool:
        return self._frame is not None and is_running(self._frame)

    def begin(self, module: nn.Module) -> None:
        self._outer = compat.active_checkpoint(frames())
        if self._outer is not None:
            _Recomputation.of(self._outer).calls.append(weakref.ref(module))
        self.start()

    def start(self) -> None:
        compat.push_mode(self._mode)

    def stop(self) -> bool:
        """False if it was not on."""
        return compat.pop_mode(self._mode)

    def close(self) -> None:
        self.stop()
        if self._frame is not None:
            buried.extend([self._mode] * self._mode.depth)
        self._frame = self._outer = None
        self._run = self._mode.run = _run_plainly

    def _watch(self, function: Any, arguments: Any, options: Any) -> Any:
        if not compat.is_op(function) or not self.call_is_running() or any(map(is_lazy, operands(arguments))):
            return function(*arguments, **options)
        if (checkpoint := compat.active_checkpoint(frames())) is not None and checkpoint is not self._outer:
            _Recomputation.of(checkpoint).is_whole = True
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


buried: list[Any] = []  # the modes of interrupted calls that could not be taken off, as someone else's lay on top


def sweep() -> None:
    buried[:] = [mode for mode in reversed(buried) if not compat.pop_mode(mode)][::-1]


class _Recomputation:
    """Some ops save other tensors under any mode. So what was checkpointed under one is run again under one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.is_whole = False
        self.calls: list[weakref.ref[nn.Module]] = []  # or else the tracked calls inside it

    @classmethod
    def of(cls, checkpoint: Any) -> _Recomputation:
        if not isinstance(checkpoint.recompute_fn, cls):
            checkpoint.recompute_fn = cls(checkpoint.recompute_fn)
        return checkpoint.recompute_fn

    def __call__(self, *arguments: Any) -> Any:
        mode = _new_mode(_run_plainly)
        calls = collections.Counter(module for each in self.calls if (module := each()) is not None)
        hooks = [_UnderAMode(module, mode, number) for module, number in calls.items() if not self.is_whole]
        if self.is_whole:
            compat.push_mode(mode)
        try:
            return self._function(*arguments)
        finally:
            compat.pop_mode(mode)
            for each in hooks:
                each.remove()


class _UnderAMode(Hooks):
    def __init__(self, module: nn.Module, mode: Any, calls: int) -> None:
        self._mode, self._calls = mode, calls
        super().__init__(module)

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> None:
        self._calls -= 1
        if self._calls >= 0:
            compat.push_mode(self._mode)

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        compat.pop_mode(self._mode)


def _new_mode(run: Callable[[Any, Any, Any], Any]) -> Any:
    mode_class = _mode_class(compat.compiler_is_loaded())
    old_compiler.make_way_for(mode_class)
    return mode_class(run)


@functools.cache
def _mode_class(hide_from_compiler: bool) -> Any:
    """Hiding a mode from the compiler imports the compiler, which takes seconds, so that waits until it is in use."""

    class Mode(compat.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
            super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
            self.run, self.depth = run, 0

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return hide_from_compiler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.run(func, args, kwargs or {})

    compat.let_subclasses_through(Mode(_run_plainly))
    return Mode
