"""One guard's verdicts become findings, and then errors or warnings."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _log
from .._errors import BatchAxisError, warn
from .._findings import Finding, amend
from .._options import read_log_path
from .rules import CONVOLUTIONS, SEQUENCE_LAYERS, Verdict
from .tracker import current_function, current_line

_SPEAK_FOR_THEMSELVES = (*CONVOLUTIONS, *SEQUENCE_LAYERS, nn.Linear)


def _spoken(name: str) -> str:
    return f"layer {name}" if name[0].isdigit() else name


def add_notes(error: Exception, findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.check != "not-checked":
            vars(error).setdefault("__notes__", []).append(f"safeloader: {finding.check}: {finding}")


class Reporter:
    def __init__(self, root: nn.Module, batch_size: int | None, mode: str, ignore: frozenset[str]) -> None:
        self.root = weakref.ref(root)
        self.batch_size, self.mode, self.ignore = batch_size, mode, ignore
        self.findings: list[Finding] = []
        self.has_taken_batches = False
        self.takes_single_images = False
        self.log = read_log_path()
        self._said: set[tuple[Any, ...]] = set()

    def report(self, verdict: Verdict, module: nn.Module, size: int) -> Finding | None:
        """Raises for an error in strict mode. Otherwise returns the finding, unless it is ignored."""
        if verdict.check in self.ignore:
            return None
        finding = self._finding(verdict, module, size)
        raises = finding.level == "error" and self.mode == "strict"
        self._issue(amend(finding, action="raised" if raises else "delivered"))
        return finding

    def not_checked(self, problem: str, advice: str) -> None:
        if "not-checked" not in self.ignore:
            self._issue(Finding("not-checked", problem, "warning", action="delivered", help=(advice,)))

    def _issue(self, finding: Finding) -> None:
        key = (finding.check, finding.layer, finding.level, finding.help if finding.layer is None else None)
        news = key not in self._said
        if news:
            self._said.add(key)
            self.findings.append(finding)
            if self.log and (failure := _log.append(self.log, [finding])):
                self.log = None
                self.not_checked(failure.problem, failure.help[0])
        if finding.action == "raised":
            raise BatchAxisError(finding)
        if news:
            warn(finding)

    def _finding(self, verdict: Verdict, module: nn.Module, size: int) -> Finding:
        root = self.root()
        names = {id(each): name for name, each in root.named_modules()} if root is not None else {}
        name, kind = names.get(id(module)), type(module).__name__
        subject = f"{_spoken(name)} ({kind})" if name else kind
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
                        f"{_spoken(last_name or kind)} has out_channels={size}, the batch size too; it likely needs 1",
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
