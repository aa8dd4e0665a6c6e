"""The hooks that stay on a guarded module. Those of the outermost call start and end all that the guard does.

They run at every training step, where each call of a Python function shows in the benchmarks. So the path of a call
that is not tracked is written out in `before`, `_begin`, `after` and `_end`, and only what is rare has functions of
its own.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._core import history
from .._core.errors import BatchAxisError
from .._core.history import tensors_in
from . import compat
from .axis import compiled, mode
from .axis.call import TrackedCall
from .axis.layers import CONVOLUTIONS, unbatched_rank
from .axis.reporter import add_notes
from .axis.schedule import Schedule
from .compat import is_being_compiled
from .hooks import ENTRY_KEY, Hooks, leaving_error
from .modules import has_weights, is_stock
from .pipeline.watch import PipelineWatch
from .reporter import Reporter, guards
from .samples.tracker import WHAT as TRACKING
from .shifted_labels import CHECK as LABELS_SHIFTED
from .shifted_labels import LabelWatch
from .stack import is_running
from .step import failure, record
from .step.device import Precheck
from .step.limits import LIMITED
from .step.probes import Probes, pending, read_pending
from .step.record import Step

_MOST_INNER_CALLS = 16  # a part that is called so often, and only from inside the model, gives its hooks up
_NO_LIMIT = -1  # a count that goes down from here never reaches 0
_STEP_TRACING = "the tracing of a failing step to its sample"
_LABELS_CHECK = f"the {LABELS_SHIFTED} check"
_numbers = itertools.count()


class _OutermostCall(threading.local):
    """The outermost guarded call of one thread.

    Ctrl-C skips forward hooks, so the call counts as running only while its frame is on the stack.
    """

    frame: FrameType | None = None
    tracked: TrackedCall | None = None
    step: Step | None = None

    def forget(self) -> None:
        """Clean up after a call that was interrupted."""
        tracked = self.tracked
        self.frame = self.tracked = self.step = None
        if tracked is not None:
            tracked.close()
        mode.pop_stranded_modes()


_outermost = _OutermostCall()


def forget_an_interrupted_call() -> None:
    """Take off the hooks and the mode that an interrupted call has left in this thread."""
    if _outermost.frame is None or not is_running(_outermost.frame):
        _outermost.forget()


class EntryHooks(Hooks):
    """The hooks of a module at which a program may enter the model.

    Under `torch.compile` they switch the compiler off while they work, or it would compile the guard.
    """

    def __init__(self, module: nn.Module, reporter: Reporter, is_permanent: bool) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.reporter = reporter
        self._schedule = Schedule(reporter)
        self._probes = Probes(reporter, module)
        self._has_weights = has_weights(module)
        self._pipeline = PipelineWatch(reporter) if self._has_weights else None

        self._labels: LabelWatch | None = None
        if LABELS_SHIFTED not in reporter.options.ignore:
            with reporter.boundary.around(_LABELS_CHECK):
                self._labels = LabelWatch.of(module)

        self.precheck: Precheck | None = None
        if isinstance(module, LIMITED) and "out-of-range" not in reporter.options.ignore:
            self.precheck = Precheck()

        self.unbatched_rank = None
        if isinstance(module, CONVOLUTIONS) and is_stock(module):
            self.unbatched_rank = unbatched_rank(module)
        self.number = next(_numbers)
        self.token = torch.tensor(self.number, device="cpu")  # a tensor, for the same reason as `ENTRY_KEY`
        compiled.entries[self.number] = self

        self._inner_calls_left = _MOST_INNER_CALLS
        if is_permanent or self.precheck is not None:
            self._inner_calls_left = _NO_LIMIT
        self._is_fusable = module is not reporter.root() and compat.is_fusable(module)
        super().__init__(module, ENTRY_KEY)  # last, since another thread may call the module at once

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> Any:
        """Begin an outermost call, or take note of one inside it. Only in a compiled graph do the arguments change."""
        if is_being_compiled():
            arguments = self._before_in_a_graph(arguments)
            if options is None:
                return arguments
            return arguments, options
        if self._is_fusable and not module.training:
            self.remove()  # a hook would switch the fused kernel off
            return None
        if options is None:
            options = {}

        compiler = compat.set_compiler(None)
        try:
            precheck = None
            was_last = False
            if self.precheck is not None and _is_on_a_gpu(arguments, options):
                precheck = self.precheck
                was_last = self.is_last(module)  # a tracked call is about to move the hook
            if compiler:
                compiled.between_graphs(self, arguments)
            if self._labels is not None:
                self._look_at_the_labels(self._labels, arguments, options)

            outer_frame = _outermost.frame
            if outer_frame is None or not is_running(outer_frame):
                if outer_frame is not None or mode.stranded_modes:
                    _outermost.forget()
                _outermost.frame = sys._getframe(1)
                self._begin(module, arguments, options, may_track=not compiler)
            else:
                self._begin_inner_call(module, arguments, options, may_remove=not compiler)

            if precheck is not None:
                if was_last:
                    precheck.check(module, (*arguments, *options.values()), _outermost.step)
                else:  # a later pre-hook may yet change the indices, or gather the weight
                    self.move_last(module)
        finally:
            compat.set_compiler(compiler)
        return None

    def _look_at_the_labels(self, watch: LabelWatch, arguments: Any, options: Any) -> None:
        """Show a call of a causal model to its watch, and drop that once it is done or has failed."""
        if record.is_paused:
            return
        self._labels = None
        with self.reporter.boundary.around(_LABELS_CHECK):
            finding = watch.see(arguments, options)
            if finding is not None:
                self.reporter.journal.warn_once(finding, self.reporter.options, key=finding.check)
            if not watch.is_done:
                self._labels = watch

    def _begin(self, module: nn.Module, arguments: Any, options: Any, may_track: bool) -> None:
        """Record an outermost call as a step, show it to the pipeline's checks, and track it if it is due."""
        self._inner_calls_left = _NO_LIMIT
        if record.is_paused or compat.is_no_step():
            return
        if pending:
            read_pending()

        reporter = self.reporter
        values = arguments
        if options:
            values = (*arguments, *options.values())
        tensors: list[torch.Tensor] = []
        step = None
        try:
            tensors = tensors_in(values)
            if not compat.is_transformed():
                step = _outermost.step = Step(reporter, module, tensors)
        except Exception as fault:
            reporter.boundary.caught(_STEP_TRACING, fault)

        if self._pipeline is not None and step is not None:
            try:
                self._pipeline.see(step, module, tensors)
            except Exception as fault:
                reporter.boundary.caught("the checks between splits, epochs and ranks", fault)

        if reporter.tracker is not None and self._has_weights and step is not None:
            with reporter.boundary.around(TRACKING):
                step.training_call = reporter.tracker.before(module, tensors)

        if not may_track:
            return
        evidence = self._schedule.evidence(module, values, tensors)
        if evidence is not None:
            assert _outermost.frame is not None
            tracked = TrackedCall(reporter, evidence, _outermost.frame, self._schedule.defer_the_cost(evidence))
            _outermost.tracked = tracked
            tracked.start(self, module, arguments, options)

    def _begin_inner_call(self, module: nn.Module, arguments: Any, options: Any, may_remove: bool) -> None:
        """Take note of a call from inside another guarded call."""
        tracked = _outermost.tracked
        if tracked is None:
            self._inner_calls_left -= 1
            if self._inner_calls_left == 0 and may_remove:
                self.remove()
        elif not tracked.has_hooked(module):  # it is no registered part of the module that is being tracked
            tracked.add_module(self, self.reporter, module, arguments, options)

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        """End the call that `before` has begun. It also runs when the module raises, and `result` is then None."""
        if is_being_compiled():
            return
        outer_frame = _outermost.frame
        if outer_frame is None:
            return
        error = None
        compiler = compat.set_compiler(None)
        try:
            if result is None:
                error = leaving_error()
            tracked = _outermost.tracked
            # After an exception, torch calls this hook from another frame than it called `before` from.
            if outer_frame is sys._getframe(1) or (error is not None and not is_running(outer_frame)):
                step = _outermost.step
                _outermost.frame = _outermost.tracked = _outermost.step = None
                self._end(tracked, step, module, arguments, result, error)
            elif tracked is not None and not tracked.has_hooked(module):
                tracked.leave_layer(module, result, error)
        finally:
            error = None  # its traceback may come to hold this frame
            compat.set_compiler(compiler)

    def _end(
        self,
        tracked: TrackedCall | None,
        step: Step | None,
        module: nn.Module,
        arguments: Any,
        result: Any,
        error: BaseException | None,
    ) -> None:
        """End an outermost call: watch its result for the backward pass, or explain its exception."""
        reporter = self.reporter
        if tracked is not None:
            tracked.finish(module, result, error)
        elif error is not None and _is_a_shape_error(error):
            add_notes(error, reporter.axis.misreads())  # one that was only warned about crashes on a short batch
        if step is None:
            return
        try:
            if error is None:
                reporter.passed += 1
                self._probes.watch(step, arguments, result)
            elif failure.is_a_fault(error):
                failure.attach(error, failure.diagnose(error, step, may_rerun=False), reporter)
        except Exception as fault:
            reporter.boundary.caught(_STEP_TRACING, fault)
        if history.tracks_samples and error is None:
            with reporter.boundary.around(TRACKING):
                self._track_samples(step, arguments, result)
        if reporter.boundary.has_news:
            reporter.flush()

    def _track_samples(self, step: Step, arguments: Any, result: Any) -> None:
        """Show a call's result to the tracker of its guard. A loss may have a guard of its own, so all see that."""
        if not self._has_weights:
            for reporter in list(guards):
                if reporter.tracker is not None:
                    reporter.tracker.after_a_loss(tensors_in(arguments), result)
        elif self.reporter.tracker is not None and step.training_call is not None:
            self.reporter.tracker.after(step.training_call, result)

    def _before_in_a_graph(self, arguments: Any) -> Any:
        """Return the arguments, with a convolution's input passed through our op if it lacks an axis.

        The compiler runs this once, symbolically.
        """
        if compat.is_exporting():
            return arguments
        is_batched = False
        is_unbatched = False
        if self.unbatched_rank is not None and arguments:
            # torch 2.4 makes the rank symbolic once it has seen two. Only a branch then gives a constant.
            if arguments[0].dim() > self.unbatched_rank:
                is_batched = True
            elif arguments[0].dim() == self.unbatched_rank:
                is_unbatched = True

        if torch.compiler.is_dynamo_compiling():
            token = self.token
            compiled.while_tracing(token, is_batched)
        else:  # a backend is running the module, and takes only fake tensors
            self.reporter.axis.report_compiled_code()
            token = torch.tensor(self.number, device="cpu")

        if not is_unbatched:
            return arguments
        return torch.ops.safeloader.unbatched(arguments[0], token, torch.is_grad_enabled()), *arguments[1:]

    def remove(self) -> None:
        compiled.entries.pop(self.number, None)
        super().remove()


compat.never_compile(EntryHooks.before.__code__)
compat.never_compile(EntryHooks.after.__code__)


def _is_on_a_gpu(arguments: Any, options: Any) -> bool:
    """Return True if a call's first argument is on a device where a bad index would fail inside a kernel."""
    if arguments:
        return compat.is_remote(arguments[0])
    if options:
        return compat.is_remote(next(iter(options.values())))
    return False


def _is_a_shape_error(error: BaseException) -> bool:
    """Return True for an error of torch's about sizes or shapes. It has no class of its own."""
    if not isinstance(error, RuntimeError) or isinstance(error, BatchAxisError):
        return False
    return any(word in str(error) for word in ("size", "shape"))
