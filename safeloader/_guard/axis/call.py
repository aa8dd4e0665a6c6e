"""A tracked call from start to end: the layers that it is inside, and what happens to what it finds."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.errors import BatchAxisError
from ..._core.findings import Finding
from ..._core.history import tensors_in
from .. import compat
from ..compat import is_being_compiled
from ..hooks import LAYER_KEY, Hooks, hooks_on, leaving_error
from ..reporter import Reporter, add_notes
from ..weights import children_of, modules_of
from . import compiled
from .evidence import Evidence
from .mode import Watcher
from .rules import FUSED_ATTENTION, Verdict, is_stock
from .tracker import Tracker


class _Layer(NamedTuple):
    reporter: Reporter
    module: nn.Module
    like: Any = None  # from `Tracker.before_layer`
    is_unwatched: bool = False


class _LayerHooks(Hooks):
    """They stay for one call. Other threads, and the replicas that they run, see them too."""

    def __init__(self, module: nn.Module, call: Call, reporter: Reporter) -> None:
        self._call, self._reporter = call, reporter
        super().__init__(module, LAYER_KEY if threading.current_thread() is threading.main_thread() else None)

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> None:
        if is_being_compiled():
            return
        compiler = compat.set_compiler(None)
        try:
            if self._call.is_current():
                self._call.enter(self._reporter, module, arguments, options or {}, bool(compiler))
        finally:
            compat.set_compiler(compiler)

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if is_being_compiled():
            return
        compiler = compat.set_compiler(None)
        try:
            if self._call.is_current():
                self._call.leave(module, result, leaving_error())
        finally:
            compat.set_compiler(compiler)


compat.never_compile(_LayerHooks.before.__code__)
compat.never_compile(_LayerHooks.after.__code__)


class Call:
    def __init__(self, reporter: Reporter, evidence: Evidence, frame: FrameType, pay: Callable[[], None]) -> None:
        self._reporter, self._pay, self._thread = reporter, pay, threading.get_ident()
        self._tracker = Tracker(evidence, self._report, reporter.boundary)
        self._watcher = Watcher(self._tracker.run_op, frame)
        self._hooks: dict[int, Hooks] = {}
        self._layers: list[_Layer] = []
        self._warned: list[Finding] = []
        self._error: BatchAxisError | None = None

    def start(self, entry: Hooks, module: nn.Module, arguments: Any, options: Any) -> None:
        self._tracker.note_inputs(tensors_in([*arguments, *options.values()]))
        self.join(entry, self._reporter, module, arguments, options)
        if self._tracker.scene.size > 1 and not _rounds_otherwise(module):  # one sample cannot be mixed with another
            self._watcher.begin(module)

    def join(self, entry: Hooks, reporter: Reporter, module: nn.Module, arguments: Any, options: Any) -> None:
        """For a module that has only its standing hooks, and whose call has begun."""
        with reporter.boundary.around("the guard's hooks on the layers"):
            self._cover(reporter, module)
        self.enter(reporter, module, arguments if entry.goes_last(module) else None, options, False)

    def _cover(self, reporter: Reporter, module: nn.Module) -> None:
        self._tracker.note_weights(module)
        if compat.is_compiled(module) or compat.is_scripted(module):
            return
        for child in children_of(module):
            if compat.may_be_fused(child):
                for part in modules_of(child):
                    self._tracker.note_weights(part)
            elif not self.follows(child):
                owner = next((each.reporter for each in hooks_on(child) if hasattr(each, "reporter")), reporter)
                self._hooks[compat.identity(child)] = _LayerHooks(child, self, owner)
                self._cover(owner, child)

    def follows(self, module: nn.Module) -> bool:
        return compat.identity(module) in self._hooks

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread and self._watcher.call_is_running()

    def enter(self, reporter: Reporter, module: nn.Module, arguments: Any, options: Any, compiling: bool) -> None:
        """`arguments` is None if a pre-hook may yet change them."""
        is_compiled = compiling or compat.is_compiled(module)
        is_unwatched = not compiling and (is_compiled or _rounds_otherwise(module)) and self._watcher.stop()
        layer = _Layer(reporter, module, None, is_unwatched)
        self._layers.append(layer)
        self._note_mode()
        if is_compiled:  # it must run exactly as it would unguarded, and the axis is lost in it
            compiled.say_not_checked(reporter)
        elif arguments is not None:
            self._layers[-1] = layer._replace(like=self._tracker.before_layer(module, arguments, options))

    def leave(self, module: nn.Module, result: Any, error: BaseException | None) -> None:
        if not self._layers or self._layers[-1].module is not module:
            return  # a pre-hook ahead of ours has raised
        layer = self._layers.pop()
        self._note_mode()
        if layer.is_unwatched:
            self._watcher.start()
        if error is None and self._error is not None:  # the model caught it, or TorchScript would have
            raise self._error
        if error is None:
            self._tracker.after_layer(module, layer.like, result)

    def _note_mode(self) -> None:
        """Tell the rules whether the layer that is now running is in training mode."""
        if self._layers:
            self._tracker.scene = self._tracker.scene._replace(training=self._layers[-1].module.training)

    def finish(self, module: nn.Module, result: Any, error: BaseException | None) -> None:
        reporter, tracker = self._reporter, self._tracker
        try:
            self.leave(module, result, error)
            if error is not None:
                if error is not self._error:
                    add_notes(error, [self._error.finding] if self._error else self._warned)
                return
            if verdict := tracker.at_exit(result):
                reporter.report(verdict, module, tracker.scene.size)
            if loss := tracker.lost_before_most_weights():
                reporter.lost(loss)
        finally:
            self.close()
        reporter.flush()
        self._pay()

    def close(self) -> None:
        self._watcher.close()
        for hooks in self._hooks.values():
            hooks.remove()
        self._reporter.has_taken_batches |= self._tracker.saw_a_batched_convolution
        self._tracker.close()
        self._hooks, self._layers, self._error = {}, [], None  # each of them refers to this call

    def _report(self, verdict: Verdict) -> None:
        reporter, module = self._layers[-1][:2]
        if verdict.function == FUSED_ATTENTION and isinstance(module, nn.MultiheadAttention):
            return  # it has been judged as a layer
        try:
            finding = reporter.report(verdict, module, self._tracker.scene.size)
        except BatchAxisError as error:
            self._error = self._error or error
            if compat.is_scripted(module):
                return
            raise
        if finding is not None and finding not in self._warned:
            self._warned.append(finding)


def _rounds_otherwise(module: nn.Module) -> bool:
    """Under `inference_mode`, a dispatch mode hides the ops inside an RNN from autocast. It is judged as a layer."""
    return isinstance(module, nn.RNNBase) and is_stock(module) and torch.is_inference_mode_enabled()
