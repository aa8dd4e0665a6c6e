"""A script with no `if __name__ == "__main__":`, which a worker that is not forked runs again as it starts.

The script's source is read only after such a worker has died.
"""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from types import FrameType

from .._core.findings import Finding
from .._core.frames import line_text

_ADVICE = 'put the code that runs the loader under `if __name__ == "__main__":`, or pass num_workers=0'


def missing_main_guard(start_method: str) -> Finding | None:
    """Return the finding for workers that have died as they started, if they must have run the present line again."""
    if start_method not in ("spawn", "forkserver"):
        return None
    frame = _top_level_of_the_script()
    if frame is None or _may_be_guarded(frame):
        return None
    problem = (
        'the workers die as they start, since the script runs its loader outside `if __name__ == "__main__":`, '
        f"and under {start_method} each worker runs the script again"
    )
    at = line_text(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return Finding("worker-died", problem, action="raised", at=at, help=(_ADVICE,), blame="nothing")


def _top_level_of_the_script() -> FrameType | None:
    """Return the frame of the main module, if this thread is inside it and a new process would run that module."""
    script = vars(sys.modules["__main__"])
    module_name = getattr(script.get("__spec__"), "name", "")
    if module_name.rpartition(".")[2] == "__main__":  # multiprocessing never runs a package's `__main__.py` again.
        return None
    for frame, _ in traceback.walk_stack(None):
        is_top_level = frame.f_globals is script and frame.f_code.co_name == "<module>"
        if is_top_level and frame.f_code.co_filename == script.get("__file__"):  # A notebook has no file.
            return frame
    return None


def _may_be_guarded(frame: FrameType) -> bool:
    """Return False only if the source shows that the frame's line is under no test of `__name__`."""
    lines = linecache.getlines(frame.f_code.co_filename)
    try:
        tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError):  # The file has been edited since the script started.
        return True
    if not tree.body:
        return True
    for node in ast.walk(tree):
        if not isinstance(node, ast.If) or not node.lineno <= frame.f_lineno <= (node.end_lineno or node.lineno):
            continue
        if any(isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)):
            return True
    return False
