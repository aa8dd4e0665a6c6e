"""The standing hooks of one module. Those of the outermost guarded call start and end all that the guard does."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._core.errors import BatchAxisError
from .._core.history import tensors_in
from . import compat
from .axis import compiled, mode
from .axis.call import Call
from .axis.rules import CONVOLUTIONS, is_stock
from .axis.schedule import Schedule
from .compat import is_being_compiled
from .hooks import ENTRY_KEY, Hooks, leaving_error
from .pipeline.watch import PipelineWatch
from .reporter import Reporter, add_notes
from .step import failure, record
from .step.device import Precheck
from .step.limits import LIMITED
from .step.probes import Probes, pending, read_pending
from .step.record import Step
from .weights import has_weights
from .where import is_running

_NESTED_CALLS = 16
_STEPS = "the tracing of a failing step to its sample"
_numbers = itertools.count()


class _Thread(threading.local):
    """The outermost guarded call. Ctrl-C skips forward hooks, so it counts only while its frame is on the stack."""

    frame: FrameType | None = None
    call: Call | None = None
    step: Step | None = None

    def reset(self) -> None:
        call, self.frame, self.call, self.step = self.call, None, None, None
        if call is not None:
            call.close()
        mode.sweep()


_thread = _Thread()


class Entry(Hooks):
    def __init__(self, module: nn.Module, reporter: Reporter, stays: bool) -> None:
        self.module, self.reporter, self._schedule = weakref.ref(module), reporter, Schedule(reporter)
        stock = isinstance(module, CONVOLUTIONS) and is_stock(module)
        self.unbatched_rank = len(module.kernel_size) + 1 if stock else None  # type: ignore[arg-type]
        self.number = next(_numbers)
        self.token = torch.tensor(self.number, device="cpu")  # a tensor, for the same reason as `ENTRY_KEY`
        compiled.entries[self.number] = self
        self.precheck = (
            Precheck() if isinstance(module, LIMITED) and "out-of-range" not in reporter.options.ignore else None
        )
        self._probes = Probes(reporter, module)
        self._pipeline = PipelineWatch(reporter) if has_weights(module) else None
        # A part that is only ever called from inside the model is no entrance, and gives its hooks up.
        self._calls_left = -1 if stays or self.precheck else _NESTED_CALLS
        self._is_fusable = module is not reporter.root() and compat.may_be_fused(module, ever=True)
        super().__init__(module, ENTRY_KEY)  # last, since another thread may call the module at once

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> Any:
        if is_being_compiled():
            arguments = self._traced(arguments)
            return arguments if options is None else (arguments, options)
        if self._is_fusable and not module.training:
            self.remove()
            return None
        compiler = compat.set_compiler(None)
        try:
            precheck = self._precheck_for(arguments, options)
            is_last = precheck is not None and self.is_last(module)  # before a tracked call moves the hook
            if compiler:
                compiled.between_graphs(self, arguments)
            if (outer := _thread.frame) is None or not is_running(outer):
                if outer is not None or mode.buried:
                    _thread.reset()
                _thread.frame = sys._getframe(1)
                self._begin(module, arguments, options or {}, may_track=not compiler)
            elif (call := _thread.call) is None:
                self._calls_left -= 1
                if self._calls_left == 0 and not compiler:
                    self.remove()
            elif not call.follows(module):
                call.join(self, self.reporter, module, arguments, options or {})
            if precheck is not None and is_last:
                precheck.check(module, (*arguments, *(options or {}).values()), _thread.step)
            elif precheck is not None:  # a later pre-hook may yet change the indices, or gather the weight
                self.goes_last(module)
        finally:
            compat.set_compiler(compiler)
        return None

    def _precheck_for(self, arguments: Any, options: Any) -> Precheck | None:
        """Return the check that is due ahead of this call's kernel, if the call is on a GPU."""
        if self.precheck is None:
            return None
        given = arguments or tuple((options or {}).values())
        if given and compat.is_remote(given[0]):
            return self.precheck
        return None

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if is_being_compiled() or (outer := _thread.frame) is None:
            return
        compiler = compat.set_compiler(None)
        try:
            caller, error, call = sys._getframe(1), leaving_error() if result is None else None, _thread.call
            if outer is caller or (error is not None and not is_running(outer)):
                step, _thread.frame, _thread.call, _thread.step = _thread.step, None, None, None
                self._end(call, step, module, arguments, result, error)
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

    def _begin(self, module: nn.Module, arguments: Any, options: Any, may_track: bool) -> None:
        self._calls_left = -1
        if record.is_paused or compat.is_no_step():
            return
        reporter, values = self.reporter, (*arguments, *options.values()) if options else arguments
        tensors: list[torch.Tensor] = []
        if pending:
            read_pending()
        try:
            tensors = tensors_in(values)
            _thread.step = None if compat.is_transformed() else Step(reporter, module, tensors)
        except Exception as fault:
            reporter.boundary.caught(_STEPS, fault)
        if self._pipeline is not None and (step := _thread.step) is not None:
            try:
                self._pipeline.see(step, module, tensors)
            except Exception as fault:
                reporter.boundary.caught("the checks between splits, epochs and ranks", fault)
        if may_track and (found := self._schedule.evidence(module, values, tensors)) is not None:
            assert _thread.frame is not None
            _thread.call = call = Call(reporter, found, _thread.frame, self._schedule.payment(found))
            call.start(self, module, arguments, options)

    def _end(self, call: Call | None, step: Step | None, module: Any, arguments: Any, result: Any, error: Any) -> None:
        reporter = self.reporter
        if call is not None:
            call.finish(module, result, error)
        elif (
            isinstance(error, RuntimeError) and not isinstance(error, BatchAxisError) and compat.is_about_shapes(error)
        ):
            add_notes(error, reporter.findings)  # a misread that was only warned about crashes on a short batch
        if step is None:
            return
        try:
            if error is None:
                reporter.passed += 1
                self._probes.watch(step, arguments, result)
            elif failure.is_a_fault(error):
                failure.attach(error, failure.diagnose(error, step, may_rerun=False), reporter)
        except Exception as fault:
            reporter.boundary.caught(_STEPS, fault)
        if reporter.boundary.has_news:
            reporter.flush()

    def remove(self) -> None:
        compiled.entries.pop(self.number, None)
        super().remove()


compat.never_compile(Entry.before.__code__)
compat.never_compile(Entry.after.__code__)


def forget_an_interrupted_call() -> None:
    if _thread.frame is None or not is_running(_thread.frame):
        _thread.reset()
