"""The object through which each module of a guarded model is called.

It is not a hook, because a hook cannot clean up after Ctrl-C, turns off the fused path of transformer layers, and must
be hidden from TorchScript and pickle. It takes the slot that `Module.compile` uses, which torch leaves out of copies.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from typing import Any

import torch
from torch import nn

from .._core import history
from .._core.errors import BatchAxisError
from . import compat, compiled, evidence
from .call import Call
from .compat import is_being_compiled
from .reporter import Reporter, add_notes
from .rules import CONVOLUTIONS, is_stock

# Each kind of call has 16 credits. A tracked call takes 8, and one with no batch to follow takes 1.
_CREDITS, _TRACKED = 16, 8
_MOST_KINDS = 32
_MOST_RENEWALS = 16  # a new loader renews the credits, and some programs make one at every step
_UNTRACKED: Any = object()
_numbers = itertools.count()


class _Thread(threading.local):
    call: Call | None = None


_thread = _Thread()


class Entry:
    def __init__(self, module: nn.Module, reporter: Reporter) -> None:
        self.module, self.reporter = weakref.ref(module), reporter
        self.compiled = vars(module).get(compat.CALL_SLOT)
        if isinstance(self.compiled, Entry):
            self.compiled = self.compiled.compiled
        self.is_compiled = self.compiled is not None or compat.compiled_original(module) is not None
        stock = isinstance(module, CONVOLUTIONS) and is_stock(module)
        self.unbatched_rank = len(module.kernel_size) + 1 if stock else None  # type: ignore[arg-type]
        self.number = next(_numbers)
        # The compiler would specialise on an int, and so compile each of a model's identical blocks anew.
        self.token = torch.tensor(self.number, device="cpu")
        self._spent: dict[tuple[Any, ...], int] = {}
        self._renewals: dict[tuple[Any, ...], int] = {}
        compiled.entries[self.number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for the classes whose own `__getstate__` or `__deepcopy__` keeps this slot

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if is_being_compiled():
            return self._traced(arguments, options)
        # Not `self.module`: DataParallel's replicas are shallow copies that share this object.
        module = sys._getframe(1).f_locals["self"]
        function = self.compiled or module._call_impl
        call = _thread.call
        if call is _UNTRACKED:
            return function(*arguments, **options)
        compiler = compat.set_compiler(None)
        try:
            if compiler or self.is_compiled:
                compiled.say_not_checked(self.reporter)
            elif call is not None:
                return call.layer(self.reporter, module, lambda: function(*arguments, **options), arguments, options)
            else:
                kind = _kind_of(module, arguments, options)
                if self._spent.get(kind, 0) < _CREDITS and (found := self._evidence(module, kind, arguments, options)):
                    return self._track(module, found, kind, arguments, options)
            if call is not None and not compiler:
                with call.suspended():
                    return _untracked(function, arguments, options)
        finally:
            if compiler is not None:
                compat.set_compiler(compiler)
        _thread.call = _UNTRACKED
        try:
            return function(*arguments, **options)
        except RuntimeError as error:  # a misread that was only warned about often crashes on the short last batch
            if not isinstance(error, BatchAxisError) and compat.is_about_shapes(error):
                add_notes(error, self.reporter.findings)
            raise
        finally:
            _thread.call = call

    def _traced(self, arguments: Any, options: Any) -> Any:
        """The compiler runs this once, symbolically."""
        if not compat.is_exporting():
            token = self.token
            if torch.compiler.is_dynamo_compiling():
                compiled.while_tracing(token)
            else:  # a backend, which takes only fake tensors
                compiled.say_not_checked(self.reporter)
                token = torch.tensor(self.number, device="cpu")
            if self.unbatched_rank and arguments and arguments[0].dim() == self.unbatched_rank:
                checked = torch.ops.safeloader.unbatched(arguments[0], token, torch.is_grad_enabled())
                arguments = (checked, *arguments[1:])
        return self.module()._call_impl(*arguments, **options)  # type: ignore[union-attr]

    def _evidence(self, module: nn.Module, kind: Any, arguments: Any, options: Any) -> evidence.Evidence | None:
        with self.reporter.boundary.around("the guard's search for the batch"):
            # Checkpointing calls layers again in the backward pass, cut off from the batch that they came with.
            if module is not self.module() or compat.is_transformed() or compat.in_backward():
                return None
            if kind not in self._spent and not self._admit(kind):
                return None
            self._spent[kind] = self._spent.get(kind, 0) + 1
            tensors = history.tensors_in([*arguments, *options.values()])
            return evidence.gather(tensors, self.reporter.batch_size, self.reporter.has_taken_batches)
        self.reporter.flush()
        return None

    def _admit(self, kind: Any) -> bool:
        generation, call = kind[0], kind[1:]
        if call not in self._renewals and len(self._renewals) >= _MOST_KINDS:
            return False
        self._renewals[call] = count = self._renewals.get(call, 0) + 1
        self._spent = {other: spent for other, spent in list(self._spent.items()) if other[0] == generation}
        self._spent[kind] = _CREDITS if count > _MOST_RENEWALS else 0
        return count <= _MOST_RENEWALS

    def _track(self, module: nn.Module, found: evidence.Evidence, kind: Any, arguments: Any, options: Any) -> Any:
        attach(module, self.reporter, replace=False)  # layers may have been added since
        call = _thread.call = Call(module, found, self.reporter.boundary)
        self._spent[kind] = spent = self._spent.get(kind, 1) - 1  # a call that fails is checked again
        try:
            result = call.run(
                self.reporter, module, functools.partial(module._call_impl, *arguments, **options), arguments, options
            )
        finally:
            _thread.call = None
        self.reporter.flush()
        self._spent[kind] = spent + (_TRACKED if found.size > 1 else 1)
        return result


compat.never_compile(Entry.__call__.__code__)


def _untracked(function: Any, arguments: Any, options: Any) -> Any:
    call, _thread.call = _thread.call, _UNTRACKED
    try:
        return function(*arguments, **options)
    finally:
        _thread.call = call


def _kind_of(module: nn.Module, arguments: Any, options: Any) -> tuple[Any, ...]:
    values = (*arguments, *options.values()) if options else arguments
    ranks = [value.dim() for value in values if isinstance(value, torch.Tensor)]
    ranks = ranks or [tensor.dim() for tensor in history.tensors_in(values)[:4]]
    return history.generation, module.training, torch.is_grad_enabled(), bool(history.live), *ranks


def attach(root: nn.Module, reporter: Reporter, *, replace: bool) -> None:
    near = {id(root), *map(id, root.children())}
    for module in root.modules():
        if replace or not isinstance(vars(module).get(compat.CALL_SLOT), Entry):
            entry = vars(module)[compat.CALL_SLOT] = Entry(module, reporter)
            compat.show_to_compiler(module, entry.unbatched_rank is not None or (replace and id(module) in near))


def detach(reporter: Reporter) -> None:
    for entry in list(compiled.entries.values()):
        module = entry.module()
        if entry.reporter is reporter and module is not None:
            del compiled.entries[entry.number]
            if vars(module).get(compat.CALL_SLOT) is entry:
                del vars(module)[compat.CALL_SLOT]
                compat.show_to_compiler(module, False)
                if entry.compiled is not None:
                    vars(module)[compat.CALL_SLOT] = entry.compiled
