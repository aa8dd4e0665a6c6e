"""What `safeloader.explain` does, and the hooks by which an uncaught exception is explained."""

from __future__ import annotations

import sys
from typing import Any

from ..._core.findings import Finding
from ..._core.text import printable
from ..reporter import guards
from . import failure, record


def explain(error: BaseException, may_rerun: bool = True) -> Finding | None:
    """Return the finding behind an exception. Only the user's own call may run the model again."""
    known = vars(error).get("finding")
    if not isinstance(known, Finding):
        known = None
    step = record.latest
    reporter = step.reporter if step is not None else next(iter(guards), None)
    if reporter is None or not failure.is_a_fault(error):
        return known
    if known is not None and not (may_rerun and _is_open(known, error)):
        return known
    with reporter.boundary.around("the search for the sample behind an exception"), record.paused():
        if known is not None or failure.belongs_to(step, error):
            if may_rerun:
                vars(error)["_was_rerun"] = True
            finding = failure.diagnose(error, step, may_rerun)
            if known is None or finding.batch_indices == known.batch_indices:  # the loop may have gone on since
                known = failure.attach(error, finding, reporter) or known
    reporter.flush()
    return known


def _is_open(finding: Finding, error: BaseException) -> bool:
    """Return True if running the model on single samples could still add to the finding."""
    return finding.check == "step" and finding.blame is None and "_was_rerun" not in vars(error)


def _say(finding: Finding) -> None:
    print(printable(f"safeloader: {finding}", sys.stderr), file=sys.stderr)


class _ExceptHook:
    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, cls: Any, error: BaseException, trace: Any) -> None:
        finding = None
        try:
            finding = explain(error, may_rerun=False)
        finally:
            self.earlier(cls, error, trace)
        if finding is not None and finding.check in failure.CHECKS and sys.version_info < (3, 11):
            _say(finding)  # it prints no notes


def _after_a_cell(result: Any) -> None:
    """The notebook has shown the exception by now, with the note that it had."""
    error = getattr(result, "error_in_exec", None)
    if error is None:
        return
    shown = vars(error).get("finding") if sys.version_info >= (3, 11) else None
    finding = explain(error, may_rerun=False)
    if finding is not None and finding.check in failure.CHECKS and finding != shown:
        _say(finding)


def _events() -> Any:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell and shell.events


def install() -> None:
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(sys.excepthook)
    if (events := _events()) and _after_a_cell not in events.callbacks["post_run_cell"]:
        events.register("post_run_cell", _after_a_cell)


def uninstall() -> None:
    if isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = sys.excepthook.earlier
    if (events := _events()) and _after_a_cell in events.callbacks["post_run_cell"]:
        events.unregister("post_run_cell", _after_a_cell)
