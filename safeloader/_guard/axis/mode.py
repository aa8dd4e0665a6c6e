"""The dispatch mode that shows a tracked call's ops to the tracker, and what checkpointing needs because of it."""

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
from ..stack import frames, is_running
from . import old_compiler
from .op import tensors_among

RunOp = Callable[[Any, Any, Any], Any]  # it is given an op, its arguments and its options, and returns its result

# The modes of interrupted calls that could not be taken off, because someone else's lay on top.
stranded_modes: list[Any] = []


def pop_stranded_modes() -> None:
    """Take off those of the stranded modes that have come to the top of torch's stack."""
    still_stranded = [mode for mode in reversed(stranded_modes) if not compat.pop_mode(mode)]
    stranded_modes[:] = reversed(still_stranded)


class OpInterceptor:
    """Gives each op to `run` while `frame` is running. After Ctrl-C it lets them pass, until it is closed."""

    def __init__(self, run: RunOp, frame: FrameType) -> None:
        self._run = run
        self._frame: FrameType | None = frame
        self._outer_checkpoint: Any = None  # the one that the whole call is inside
        self._mode = _new_mode(self._intercept)

    def call_is_running(self) -> bool:
        return self._frame is not None and is_running(self._frame)

    def start(self, module: nn.Module) -> None:
        """Put the mode on for a call of `module`."""
        self._outer_checkpoint = compat.active_checkpoint(frames())
        if self._outer_checkpoint is not None:
            _Recomputation.of(self._outer_checkpoint).tracked_modules.append(weakref.ref(module))
        self.resume()

    def pause(self) -> bool:
        """Take the mode off. Return False if it was not on, or not on top."""
        return compat.pop_mode(self._mode)

    def resume(self) -> None:
        compat.push_mode(self._mode)

    def close(self) -> None:
        """Take the mode off for good. If it cannot be, it does nothing from now on, and is taken off later."""
        self.pause()
        if self._frame is not None:
            stranded_modes.extend([self._mode] * self._mode.depth)
        self._frame = None
        self._outer_checkpoint = None
        self._run = _run_plainly
        self._mode.run = _run_plainly

    def _intercept(self, function: Any, arguments: Any, options: Any) -> Any:
        """Run one op. torch has taken the mode off while this runs."""
        if not compat.is_op(function) or not self.call_is_running():
            return function(*arguments, **options)
        operands = tensors_among(arguments)
        if any(is_lazy(operand) for operand in operands):
            return function(*arguments, **options)

        checkpoint = compat.active_checkpoint(frames())
        if checkpoint is not None and checkpoint is not self._outer_checkpoint:
            _Recomputation.of(checkpoint).ran_under_a_mode = True

        if not compat.is_composite(function) or not all(_is_ordinary(operand) for operand in operands):
            return self._run(function, arguments, options)
        # The rules know only the ops that a composite one is made of, so the mode goes back on to see those.
        self.resume()
        try:
            return compat.decompose(function, arguments, options)
        finally:
            self.pause()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Return True for a dense tensor of no subclass. Any other may have its own kernel for a composite op."""
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _run_plainly(function: Any, arguments: Any, options: Any) -> Any:
    return function(*arguments, **options)


class _Recomputation:
    """Stands in for the function with which a checkpoint runs its forward pass again.

    Some ops save other tensors under any dispatch mode, and a checkpoint raises if its two runs differ in that. So what
    ran under the guard's mode is run again under one that does nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.ran_under_a_mode = False  # the whole checkpoint was inside a tracked call
        self.tracked_modules: list[weakref.ref[nn.Module]] = []  # or else: one for each tracked call inside it

    @classmethod
    def of(cls, checkpoint: Any) -> _Recomputation:
        """Return the stand-in of a checkpoint, and put one in place if it has none."""
        if not isinstance(checkpoint.recompute_fn, cls):
            checkpoint.recompute_fn = cls(checkpoint.recompute_fn)
        return checkpoint.recompute_fn

    def __call__(self, *arguments: Any) -> Any:
        mode = _new_mode(_run_plainly)
        hooks = []
        if self.ran_under_a_mode:
            compat.push_mode(mode)
        else:
            calls = collections.Counter(reference() for reference in self.tracked_modules)
            hooks = [_ModeHooks(module, mode, number) for module, number in calls.items() if module is not None]
        try:
            return self._function(*arguments)
        finally:
            compat.pop_mode(mode)
            for each in hooks:
                each.remove()


class _ModeHooks(Hooks):
    """Runs the first few calls of a module under a mode: as many as were tracked."""

    def __init__(self, module: nn.Module, mode: Any, calls: int) -> None:
        self._mode = mode
        self._calls_left = calls
        super().__init__(module)

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> None:
        if self._calls_left > 0:
            self._calls_left -= 1
            compat.push_mode(self._mode)

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        compat.pop_mode(self._mode)


def _new_mode(run: RunOp) -> Any:
    """Return a dispatch mode that gives each op to `run`."""
    mode_class = _mode_class(compat.compiler_is_loaded())
    old_compiler.make_way_for(mode_class)
    return mode_class(run)


@functools.cache
def _mode_class(hide_from_compiler: bool) -> Any:
    """Return the class of the guard's modes.

    There are two, because hiding a mode from the compiler imports the compiler, which takes seconds. So that waits
    until the program has imported it.
    """

    class Mode(compat.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, run: RunOp) -> None:
            super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
            self.run = run
            self.depth = 0  # how many times it is on torch's stack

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
