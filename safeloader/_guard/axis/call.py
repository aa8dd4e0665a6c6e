"""A tracked call from start to end: the hooks on its layers, and what happens to the misreads that it finds."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..._core.errors import BatchAxisError
from ..._core.findings import Finding
from ..._core.history import tensors_in
from .. import compat
from ..compat import is_being_compiled
from ..hooks import LAYER_KEY, Hooks, hooks_on, leaving_error
from ..modules import children_of, is_stock, modules_of
from ..reporter import Reporter
from .checks import FUSED_ATTENTION, Misread
from .evidence import Evidence
from .mode import OpInterceptor
from .reporter import add_notes
from .tracker import Tracker


@dataclasses.dataclass
class _RunningLayer:
    """A module whose call has begun within the tracked call, and has not yet ended."""

    reporter: Reporter
    module: nn.Module
    has_paused_the_mode: bool
    followed_input: torch.Tensor | None = None  # from `Tracker.before_layer`


class _LayerHooks(Hooks):
    """The hooks that a layer has for the length of one tracked call.

    Other threads, and the replicas that they run, see them too. Under `torch.compile` they switch the compiler off
    while they work, or it would compile the guard.
    """

    def __init__(self, module: nn.Module, call: TrackedCall, reporter: Reporter) -> None:
        self._call = call
        self._reporter = reporter
        # Calls in several threads may hook one layer at once, so only one of them can use the fixed key.
        is_main_thread = threading.current_thread() is threading.main_thread()
        super().__init__(module, LAYER_KEY if is_main_thread else None)

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> None:
        if is_being_compiled():
            return
        compiler = compat.set_compiler(None)
        try:
            if self._call.is_current():
                self._call.enter_layer(self._reporter, module, arguments, options or {}, under_compiler=bool(compiler))
        finally:
            compat.set_compiler(compiler)

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if is_being_compiled():
            return
        compiler = compat.set_compiler(None)
        try:
            if self._call.is_current():
                self._call.leave_layer(module, result, leaving_error())
        finally:
            compat.set_compiler(compiler)


compat.never_compile(_LayerHooks.before.__code__)
compat.never_compile(_LayerHooks.after.__code__)


class TrackedCall:
    """One outermost call of a guarded module, in which every layer is hooked and every op is intercepted.

    It lasts while `frame` is running, and calls `on_success` if it ends with no exception.
    """

    def __init__(
        self, reporter: Reporter, evidence: Evidence, frame: FrameType, on_success: Callable[[], None]
    ) -> None:
        self._reporter = reporter
        self._on_success = on_success
        self._thread = threading.get_ident()
        self._tracker = Tracker(evidence, reporter.axis.checks, self._report, reporter.boundary)
        self._interceptor = OpInterceptor(self._tracker.run_op, frame)
        self._hooks: dict[int, Hooks] = {}  # by the identity of their module
        self._layers: list[_RunningLayer] = []  # outermost first
        self._warnings: list[Finding] = []
        self._error: BatchAxisError | None = None  # the first that has been raised

    def start(self, entry: Hooks, module: nn.Module, arguments: Any, options: Any) -> None:
        """Begin to track the call, from the pre-hook of its outermost module."""
        self._tracker.note_inputs(tensors_in([*arguments, *options.values()]))
        self.add_module(entry, self._reporter, module, arguments, options)
        has_several_samples = self._tracker.batch.size > 1  # one sample cannot be mixed with another
        if has_several_samples and not _rounds_otherwise_under_a_mode(module):
            self._interceptor.start(module)

    def add_module(self, entry: Hooks, reporter: Reporter, module: nn.Module, arguments: Any, options: Any) -> None:
        """Take in a module whose call has begun and which has only its entry hooks, and hook all its parts."""
        with reporter.boundary.around("the guard's hooks on the layers"):
            self._hook_the_parts(reporter, module)
        if not entry.move_last(module):
            arguments = None
        self.enter_layer(reporter, module, arguments, options, under_compiler=False)

    def _hook_the_parts(self, reporter: Reporter, module: nn.Module) -> None:
        """Hook the parts of a module at any depth, except where a hook would change what is computed."""
        self._tracker.note_weights(module)
        if compat.is_compiled(module) or compat.is_scripted(module):
            return
        for child in children_of(module):
            if compat.is_fusable(child) and not child.training:
                for part in modules_of(child):
                    self._tracker.note_weights(part)
            elif not self.has_hooked(child):
                owner = _guard_of(child, default=reporter)
                self._hooks[compat.identity(child)] = _LayerHooks(child, self, owner)
                self._hook_the_parts(owner, child)

    def has_hooked(self, module: nn.Module) -> bool:
        return compat.identity(module) in self._hooks

    def is_current(self) -> bool:
        """Return True if the code that asks is running inside this call."""
        return threading.get_ident() == self._thread and self._interceptor.call_is_running()

    def enter_layer(
        self, reporter: Reporter, module: nn.Module, arguments: Any, options: Any, under_compiler: bool
    ) -> None:
        """Check the call of a layer. `arguments` is None if a later pre-hook may yet change them."""
        is_compiled = under_compiler or compat.is_compiled(module)
        must_run_unseen = is_compiled or _rounds_otherwise_under_a_mode(module)
        has_paused_the_mode = False
        if must_run_unseen and not under_compiler:
            has_paused_the_mode = self._interceptor.pause()
        layer = _RunningLayer(reporter, module, has_paused_the_mode)
        self._layers.append(layer)
        self._tracker.is_training = module.training
        if is_compiled:  # it must run exactly as it would unguarded, and the axis is lost in it
            reporter.axis.report_compiled_code()
        elif arguments is not None:
            layer.followed_input = self._tracker.before_layer(module, arguments, options)

    def leave_layer(self, module: nn.Module, result: Any, error: BaseException | None) -> None:
        """End the call of a layer, which has returned `result` or is raising `error`."""
        if not self._layers or self._layers[-1].module is not module:
            return  # a pre-hook ahead of ours has raised, so the layer was never entered
        layer = self._layers.pop()
        if self._layers:
            self._tracker.is_training = self._layers[-1].module.training
        if layer.has_paused_the_mode:
            self._interceptor.resume()
        if error is not None:
            return
        if self._error is not None:  # the model has caught it, or TorchScript would have
            raise self._error
        self._tracker.after_layer(module, layer.followed_input, result)

    def finish(self, module: nn.Module, result: Any, error: BaseException | None) -> None:
        """End the call, from the forward hook of its outermost module."""
        try:
            self.leave_layer(module, result, error)
            if error is None:
                self._check_the_whole_call(module, result)
            else:
                self._note_the_misreads_on(error)
        finally:
            self.close()
        if error is None:
            self._reporter.flush()
            self._on_success()

    def _check_the_whole_call(self, module: nn.Module, result: Any) -> None:
        """Check the output, and put on record if most of the model went unchecked."""
        misread = self._tracker.check_output(result)
        if misread is not None:
            self._reporter.axis.report(misread, module, self._tracker.batch.size)
        origin = self._tracker.lost_before_most_weights()
        if origin is not None:
            self._reporter.axis.report_lost_axis(origin)

    def _note_the_misreads_on(self, error: BaseException) -> None:
        """Add what this call has found to an exception that is not ours, since that is its likely cause."""
        if self._error is None:
            add_notes(error, self._warnings)
        elif error is not self._error:
            add_notes(error, [self._error.finding])

    def close(self) -> None:
        """Take off the mode and the hooks. It is all that is done for a call that was interrupted."""
        self._interceptor.close()
        for hooks in self._hooks.values():
            hooks.remove()
        self._reporter.axis.has_taken_batches |= self._tracker.saw_a_batched_convolution
        self._tracker.close()
        # Each of these refers back to this call, and would keep the model or the batch alive until a collection.
        self._hooks = {}
        self._layers = []
        self._error = None

    def _report(self, misread: Misread) -> None:
        """Report a misread of the innermost layer that is running."""
        layer = self._layers[-1]
        if misread.function == FUSED_ATTENTION and isinstance(layer.module, nn.MultiheadAttention):
            return  # it has been judged as a layer
        try:
            finding = layer.reporter.axis.report(misread, layer.module, self._tracker.batch.size)
        except BatchAxisError as error:
            if self._error is None:
                self._error = error
            if compat.is_scripted(layer.module):
                return  # TorchScript would turn it into another error, so `leave_layer` raises it
            raise
        if finding is not None and finding not in self._warnings:
            self._warnings.append(finding)


def _guard_of(module: nn.Module, default: Reporter) -> Reporter:
    """Return the guard whose entry hooks a module has. A part of a model may have a guard of its own."""
    for hooks in hooks_on(module):
        reporter: Reporter | None = getattr(hooks, "reporter", None)
        if reporter is not None:
            return reporter
    return default


def _rounds_otherwise_under_a_mode(module: nn.Module) -> bool:
    """Return True for an RNN under `inference_mode`, where a dispatch mode hides the ops inside it from autocast.

    It runs with the mode off, and is judged as a layer.
    """
    return isinstance(module, nn.RNNBase) and is_stock(module) and torch.is_inference_mode_enabled()
