"""A tracked call from start to end: the layers that it is inside, and what happens to what it finds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._core.boundary import Boundary
from .._core.errors import BatchAxisError
from .._core.findings import Finding
from . import compat
from .evidence import Evidence
from .reporter import Reporter, add_notes
from .rules import FUSED_ATTENTION, Verdict
from .tracker import Tracker


class Call:
    def __init__(self, module: nn.Module, evidence: Evidence, boundary: Boundary) -> None:
        self.tracker = Tracker(module, evidence, self._report, boundary)
        self._layers: list[tuple[Reporter, nn.Module]] = []
        self._warned: list[Finding] = []
        self._error: BatchAxisError | None = None
        self._on = False

    def run(self, reporter: Reporter, module: nn.Module, call: Callable[[], Any], arguments: Any, options: Any) -> Any:
        try:
            self._on = self.tracker.scene.size > 1  # one sample cannot be mixed with another
            with self.tracker.mode if self._on else contextlib.nullcontext():
                result = self.layer(reporter, module, call, arguments, options)
            if self._error is not None:  # the model caught it
                raise self._error
            if verdict := self.tracker.at_exit(result):
                reporter.report(verdict, module, self.tracker.scene.size)
            return result
        except Exception as error:
            if self._error is not None and error is not self._error:  # TorchScript has wrapped it
                raise self._error from None
            add_notes(error, self._warned if self._error is None else ())
            raise
        finally:
            reporter.has_taken_batches |= self.tracker.saw_a_batched_convolution
            self._error = None
            vars(self.tracker).clear()  # it and its mode refer to each other

    def layer(
        self, reporter: Reporter, module: nn.Module, call: Callable[[], Any], arguments: Any, options: Any
    ) -> Any:
        self._layers.append((reporter, module))
        try:
            like = self.tracker.before_layer(module, arguments, options)
            result = call()
            self.tracker.after_layer(module, like, result)
            return result
        finally:
            self._layers.pop()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a part of the model that must run exactly as it would unguarded. The axis is lost in it."""
        mode = self.tracker.mode
        if not self._on or not compat.is_on_top(mode):
            yield
            return
        mode.__exit__(None, None, None)
        try:
            yield
        finally:
            mode.__enter__()

    def _report(self, verdict: Verdict) -> None:
        reporter, module = self._layers[-1]
        if verdict.function == FUSED_ATTENTION and isinstance(module, nn.MultiheadAttention):
            return  # it has been judged as a layer
        try:
            finding = reporter.report(verdict, module, self.tracker.scene.size)
        except BatchAxisError as error:
            self._error = self._error or error
            raise
        if finding is not None and finding not in self._warned:
            self._warned.append(finding)
