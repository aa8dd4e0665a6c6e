"""What `safeloader.explain` does, and the hooks by which an uncaught exception is explained."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..._core.findings import Finding
from ..._core.text import printable
from ..reporter import Reporter, guards
from . import failure, record
from .record import Step

_PRINTS_NOTES = sys.version_info >= (3, 11)


def explain(error: BaseException, may_rerun: bool = True) -> Finding | None:
    """Return the finding behind an exception. Only the user's own call may run the model again."""
    known = vars(error).get("finding")
    if not isinstance(known, Finding):
        known = None
    step = record.latest
    reporter = failure.reporter_of(step)
    if reporter is None or not failure.is_a_fault(error):
        return known
    if known is not None and not (may_rerun and _may_gain_from_a_rerun(known, error)):
        return known
    finding = None
    with reporter.boundary.around("the search for the sample behind an exception"), record.paused():
        finding = _diagnose_and_attach(error, known, step, reporter, may_rerun)
    reporter.flush()
    return finding or known


def _may_gain_from_a_rerun(finding: Finding, error: BaseException) -> bool:
    """Return True if running the model on single samples could still add to the finding."""
    return finding.check == "step" and finding.blame is None and "_was_rerun" not in vars(error)


def _diagnose_and_attach(
    error: BaseException, known: Finding | None, step: Step | None, reporter: Reporter, may_rerun: bool
) -> Finding | None:
    """Return a new finding for the exception, or None if it is not the step's, or if the `known` one stays."""
    if known is None and not failure.belongs_to(step, error):
        return None
    if may_rerun:
        vars(error)["_was_rerun"] = True
    finding = failure.diagnose(error, step, may_rerun)
    if known is not None and finding.batch_indices != known.batch_indices:  # the loop has gone on since
        return None
    return failure.attach(error, finding, reporter)


def _print_if_of_a_step(finding: Finding | None) -> None:
    """Print the finding of a failing step. Any other is already in the message of its exception."""
    of_steps = {check.id for reporter in list(guards) for check in reporter.checks_of("step")}
    if finding is not None and finding.check in of_steps:
        print(printable(f"safeloader: {finding}", sys.stderr), file=sys.stderr)


class _ExceptHook:
    """Takes the place of `sys.excepthook`, and gives an exception its note before the earlier hook prints it."""

    def __init__(self, earlier: Callable[..., Any]) -> None:
        self.earlier = earlier

    def __call__(self, cls: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            finding = explain(error, may_rerun=False)
        finally:
            self.earlier(cls, error, traceback)
        if not _PRINTS_NOTES:
            _print_if_of_a_step(finding)


def _after_a_cell(result: Any) -> None:
    """Print the finding of a notebook cell's exception, unless that had its note already when it was shown."""
    error = getattr(result, "error_in_exec", None)
    if error is None:
        return
    shown = vars(error).get("finding") if _PRINTS_NOTES else None
    finding = explain(error, may_rerun=False)
    if finding != shown:
        _print_if_of_a_step(finding)


def _notebook_events() -> Any:
    """Return the event manager of the running IPython shell, or None if there is none."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_ipython is None:
        return None
    shell = get_ipython()
    if shell is None:
        return None
    return shell.events


def install() -> None:
    """Have each uncaught exception explained, in a script and in a notebook."""
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(sys.excepthook)
    events = _notebook_events()
    if events is not None and _after_a_cell not in events.callbacks["post_run_cell"]:
        events.register("post_run_cell", _after_a_cell)


def uninstall() -> None:
    """Undo `install`."""
    if isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = sys.excepthook.earlier
    events = _notebook_events()
    if events is not None and _after_a_cell in events.callbacks["post_run_cell"]:
        events.unregister("post_run_cell", _after_a_cell)
