"""The standing hooks: on the root, on the modules where a program may enter the model, and on convolutions."""

from __future__ import annotations

import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._core.errors import BatchAxisError
from . import compat, compiled
from .call import Call
from .compat import is_being_compiled
from .hooks import Hooks, hooks_on, leaving_error
from .reporter import Reporter, add_notes
from .rules import CONVOLUTIONS, is_stock
from .schedule import Schedule
from .where import is_running

_NEAR = 2  # a Lightning module calls `self.net.encoder(x)`, and never its own `forward`
_KEY = -1  # the compiler specialises on a hook's number, and would compile each of a model's identical blocks anew
_numbers = itertools.count()


class _Thread(threading.local):
    """The outermost guarded call. Ctrl-C skips forward hooks, so it counts only while its frame is on the stack."""

    frame: FrameType | None = None
    call: Call | None = None

    def reset(self) -> None:
        call, self.frame, self.call = self.call, None, None
        if call is not None:
            call.close()


_thread = _Thread()


class Entry(Hooks):
    def __init__(self, module: nn.Module, reporter: Reporter) -> None:
        super().__init__(module, _KEY)
        self.module, self.reporter, self._schedule = weakref.ref(module), reporter, Schedule(reporter)
        stock = isinstance(module, CONVOLUTIONS) and is_stock(module)
        self.unbatched_rank = len(module.kernel_size) + 1 if stock else None  # type: ignore[arg-type]
        self.number = next(_numbers)
        self.token = torch.tensor(self.number, device="cpu")  # a tensor, for the same reason as `_KEY`
        compiled.entries[self.number] = self

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> Any:
        if is_being_compiled():
            arguments = self._traced(arguments)
            return arguments if options is None else (arguments, options)
        compiler = compat.set_compiler(None)
        try:
            if compiler:
                compiled.between_graphs(self, arguments)
            if _thread.frame is None or not is_running(_thread.frame):
                _thread.reset()
                _thread.frame = sys._getframe(1)
                if not compiler:
                    self._begin(module, arguments, options or {})
            elif (call := _thread.call) is not None and not call.follows(module):
                call.join(self, self.reporter, module, arguments, options or {})
        finally:
            compat.set_compiler(compiler)
        return None

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if is_being_compiled() or (outer := _thread.frame) is None:
            return
        compiler = compat.set_compiler(None)
        try:
            caller, error, call = sys._getframe(1), leaving_error(), _thread.call
            if outer is caller or (error is not None and not is_running(outer)):
                _thread.frame = _thread.call = None
                self._end(call, module, result, error)
            elif call is not None and not call.follows(module):
                call.leave(module, result, error)
        finally:
            error = None  # its traceback may come to hold this frame
            compat.set_compiler(compiler)

    def _traced(self, arguments: Any) -> Any:
        """The compiler runs this once, symbolically."""
        if compat.is_exporting():
            return arguments
        token, rank = self.token, self.unbatched_rank
        given = arguments[0].dim() if rank and arguments else None
        if torch.compiler.is_dynamo_compiling():
            compiled.while_tracing(token, given is not None and given > rank)
        else:  # a backend, which takes only fake tensors
            compiled.say_not_checked(self.reporter)
            token = torch.tensor(self.number, device="cpu")
        if given is not None and given == rank:
            return torch.ops.safeloader.unbatched(arguments[0], token, torch.is_grad_enabled()), *arguments[1:]
        return arguments

    def _begin(self, module: nn.Module, arguments: Any, options: Any) -> None:
        if (found := self._schedule.evidence(module, arguments, options)) is not None:
            assert _thread.frame is not None
            _thread.call = call = Call(self.reporter, found, _thread.frame, self._schedule.payment(found))
            call.start(self, module, arguments, options)

    def _end(self, call: Call | None, module: nn.Module, result: Any, error: BaseException | None) -> None:
        if call is not None:
            call.finish(module, result, error)
        elif (
            isinstance(error, RuntimeError) and not isinstance(error, BatchAxisError) and compat.is_about_shapes(error)
        ):
            add_notes(error, self.reporter.findings)  # a misread that was only warned about crashes on a short batch

    def remove(self) -> None:
        compiled.entries.pop(self.number, None)
        super().remove()


compat.never_compile(Entry.before.__code__)
compat.never_compile(Entry.after.__code__)


def _entrances(module: nn.Module, depth: int, seen: set[int]) -> Iterator[nn.Module]:
    """The submodules that get standing hooks. Each costs microseconds at every call, so most single layers get none."""
    for child in module.children():
        if id(child) in seen or compat.may_be_fused(child, ever=True) or compat.is_scripted(module):
            continue
        seen.add(id(child))
        callable_ = inspect.getattr_static(child, "forward") is not nn.Module.forward
        is_block, has_weights = next(child.children(), None) is not None, next(child.parameters(), None) is not None
        is_near = depth < _NEAR and not (depth and isinstance(module, nn.Sequential))
        wanted = depth == 0 if not has_weights else is_block or is_near or isinstance(child, CONVOLUTIONS)
        wanted &= has_weights or not isinstance(module, nn.Sequential)
        if wanted and callable_ and compat.compiled_original(child) is None:
            yield child
        yield from _entrances(child, depth + callable_, seen)


def attach(root: nn.Module, reporter: Reporter) -> None:
    """The latest guard of a module is the one that counts."""
    _forget_an_interrupted_call()
    for module in root.modules():
        for earlier in hooks_on(module):
            if isinstance(earlier, Entry):
                earlier.remove()
    for module in (root, *_entrances(root, 0, {id(root)})):
        Entry(module, reporter)


def detach(reporter: Reporter) -> None:
    _forget_an_interrupted_call()
    for entry in list(compiled.entries.values()):
        if entry.reporter is reporter:
            entry.remove()


def _forget_an_interrupted_call() -> None:
    if _thread.frame is not None and not is_running(_thread.frame):
        _thread.reset()
