"""The state of one guard, which its hooks share: its model, its options, its checks and its findings."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from .._core.boundary import Boundary
from .._core.checks import Check
from .._core.errors import SafeLoaderError
from .._core.findings import Finding, amend
from .._core.journal import Journal
from .._core.options import Options
from .axis.reporter import AxisReporter
from .modules import has_weights
from .step.growth import Growth


class Tracker(Protocol):
    """What the hooks ask of the `SampleTracker` of `samples/tracker.py`, which itself needs a `Reporter`."""

    def before(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any: ...
    def after(self, call: Any, result: Any) -> None: ...
    def after_a_loss(self, tensors: Sequence[Tensor], result: Any) -> None: ...
    def stop(self) -> None: ...


class Reporter:
    """Keeps the findings of one call of `guard`. It does not keep the model alive."""

    def __init__(self, root: nn.Module, batch_size: int | None, options: Options, checks: Sequence[Check]) -> None:
        self.root = weakref.ref(root)
        self.has_weights = has_weights(root)
        self.options = options
        self.journal = Journal()
        self.boundary = Boundary()
        self._checks = checks
        self.axis = AxisReporter(root, batch_size, self.checks_of("axis"), self.journal, options)
        self.passed = 0  # how many outermost calls have returned
        self.growth = Growth()
        self.tracker: Tracker | None = None  # under `track_samples=True`
        self.watches_values = "non-finite-step" not in options.ignore  # those of the loss and the gradients

    @property
    def findings(self) -> list[Finding]:
        return self.journal.findings

    def checks_of(self, *scopes: str) -> tuple[Check, ...]:
        """Return the rows of these scopes, in the order of the table. Those that the user ignores are among them."""
        return tuple(check for check in self._checks if check.scope in scopes)

    def non_finite(self, finding: Finding, partners: Iterable[Reporter]) -> None:
        """Warn of a loss or a gradient that is not finite, and stop watching for more.

        One warning serves for a model and its loss, whose guards are `partners`. One that enforces the check goes on
        watching, and raising.
        """
        for partner in partners:
            if finding.check not in partner.options.enforce:
                partner.watches_values = False
        finding = amend(finding, action="delivered")
        enforced = self.options.enforced(finding)
        if enforced.action == "raised":
            (recorded,) = self.journal.record([enforced], self.options)
            raise SafeLoaderError(recorded)
        self.watches_values = False
        self.journal.warn_once(finding, self.options)

    def flush(self) -> None:
        """Warn of the parts of the guard that have failed since the last time."""
        for finding in self.boundary.take():
            self.journal.warn_once(finding, self.options)


guards: weakref.WeakSet[Reporter] = weakref.WeakSet()  # those that are on
