"""One guard's verdicts become findings, and then errors or warnings."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from .._core.boundary import Boundary, not_checked
from .._core.checks import Check
from .._core.errors import BatchAxisError, SafeLoaderError
from .._core.findings import Finding, amend
from .._core.journal import Journal
from .._core.options import Options
from . import compat
from .axis.blindness import Blindness, enforces_the_axis, record_quietly
from .axis.labels import Origin
from .axis.rules import CONVOLUTIONS, SEQUENCE_LAYERS, Verdict, has_convolutions
from .step.growth import Growth
from .weights import has_weights, layer_in_words
from .where import current_function, current_line

_SPEAK_FOR_THEMSELVES = (*CONVOLUTIONS, *SEQUENCE_LAYERS, nn.Linear)


spoken = layer_in_words


def add_notes(error: BaseException, findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.layer is not None and finding.check not in ("out-of-range", "step", "non-finite-step"):
            vars(error).setdefault("__notes__", []).append(f"safeloader: {finding.check}: {finding}")


class Reporter:
    def __init__(self, root: nn.Module, batch_size: int | None, options: Options, checks: Sequence[Check]) -> None:
        self.root = weakref.ref(root)
        self._checks = checks
        self.batch_size = batch_size
        self.journal, self.options = Journal(), options
        self.has_taken_batches = False
        self.takes_single_images = False
        self.boundary = Boundary()
        self.blindness, self.growth = Blindness(self.journal, options, batch_size), Growth()
        self.has_weights = has_weights(root)
        self.has_convolutions = has_convolutions(root)
        self.passed = 0  # how many outermost calls have returned
        self.watches_values = "non-finite-step" not in options.ignore

    @property
    def findings(self) -> list[Finding]:
        return self.journal.findings

    def checks_of(self, *scopes: str) -> tuple[Check, ...]:
        """Return the rows of these scopes, in the order of the table. Those that the user ignores are among them."""
        return tuple(check for check in self._checks if check.scope in scopes)

    def check_of(self, function: Callable[..., Any]) -> Check:
        """Return the row that holds this function."""
        return next(check for check in self._checks if check.function is function)

    def report(self, verdict: Verdict, module: nn.Module, size: int) -> Finding | None:
        """Raises for an error in strict mode. Otherwise returns the finding, unless it is ignored."""
        if verdict.check in self.options.ignore:
            return None
        self.blindness.is_watching = False
        finding = self.options.enforced(self._finding(verdict, module, size))
        raises = finding.level == "error" and self.options.mode == "strict"
        self._issue(amend(finding, action="raised" if raises else "delivered"))
        return finding

    def not_checked(self, problem: str, advice: str) -> None:
        self.journal.warn_once(not_checked(problem, advice), self.options)

    def lost(self, origin: Origin) -> None:
        """Put on record that the axis was lost. Right models do that, so it warns only under `enforce=`."""
        # After a misread, or a compiled part, the loss is no news.
        if any(each.check.startswith(("batch-as", "not-checked")) for each in self.findings):
            return
        finding = not_checked(
            f"the guard lost the batch axis in {origin.text}, so most of the model's weights are not checked",
            "to check the layers after it, guard that part of the model by itself and call it once on a batch",
        )
        finding = amend(finding, at=origin.line)
        if enforces_the_axis(self.options):
            self.journal.warn_once(finding, self.options, "lost")
        else:
            record_quietly(finding, self.journal, self.options, "lost")

    def non_finite(self, finding: Finding, partners: Iterable[Reporter]) -> None:
        """One warning serves for a model and its loss. A guard that enforces the check goes on raising."""
        for other in partners:
            other.watches_values &= finding.check in other.options.enforce
        finding = amend(finding, action="delivered")
        if (enforced := self.options.enforced(finding)).action == "raised":
            raise SafeLoaderError(self.journal.record([enforced], self.options)[0])
        self.watches_values = False
        self.journal.warn_once(finding, self.options)

    def flush(self) -> None:
        """Say which of the guard's own steps have failed."""
        for finding in self.boundary.take():
            self.journal.warn_once(finding, self.options)

    def _issue(self, finding: Finding) -> None:
        key = (finding.check, finding.layer, finding.level)
        if finding.action != "raised":
            self.journal.warn_once(finding, self.options, key)
        else:
            raise BatchAxisError(
                self.journal.record([finding], self.options)[0] if self.journal.is_news(key) else finding
            )

    def _finding(self, verdict: Verdict, module: nn.Module, size: int) -> Finding:
        root = self.root()
        names = {compat.identity(each): name for name, each in root.named_modules()} if root is not None else {}
        name, kind = names.get(compat.identity(module)), type(module).__name__
        subject = f"{spoken(name)} ({kind})" if name else kind
        function = current_function() or verdict.function
        if function and not isinstance(module, _SPEAK_FOR_THEMSELVES):
            subject = f"{function} in {subject}"
        origin, advice = verdict.origin, list(verdict.help)
        if root is not None and verdict.check == "batch-as-channels" and size > 1:
            with contextlib.suppress(IndexError):
                last_name, last = [(n, each) for n, each in root.named_modules() if isinstance(each, CONVOLUTIONS)][-1]
                if last.out_channels == size and getattr(module, "in_channels", None) == size:
                    advice.insert(
                        1,
                        f"{spoken(last_name or kind)} has out_channels={size}, the batch size too; it likely needs 1",
                    )
        advice.append(f'if this is meant, pass ignore="{verdict.check}" to guard')
        return Finding(
            verdict.check,
            f"{subject} {verdict.problem}",
            verdict.level,
            layer=name or kind,
            got=verdict.got,
            at=current_line(),
            origin=origin and f"{origin.text}{f' at {origin.line}' if origin.line else ''}",
            help=tuple(advice),
        )


guards: weakref.WeakSet[Reporter] = weakref.WeakSet()  # those that are on
