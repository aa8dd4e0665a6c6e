"""What the Python stack says about the op or call that is running."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from .._core.frames import is_ours, users_line

_PLUMBING = ("torch._ops", "torch._dynamo", "torch._compile", "torch.overrides")


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_running(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def is_plumbing(frame: FrameType) -> bool:
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    return is_ours(code.co_filename) or module.startswith(_PLUMBING) or code.co_name == "__torch_function__"


def _callers() -> Iterator[FrameType]:
    return (frame for frame in frames() if not is_plumbing(frame))


def _outside_torch(steps: Iterable[tuple[FrameType, int]]) -> tuple[tuple[str, int, str], ...]:
    """Return the file, line number and function of each step that is not torch's."""
    lines = []
    for frame, number in steps:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch":
            lines.append((frame.f_code.co_filename, number, frame.f_code.co_name))
    return tuple(lines)


def line_among(steps: Iterable[tuple[FrameType, int]]) -> str | None:
    """The innermost of these lines that is the user's, or else that is not torch's."""
    return users_line(_outside_torch(steps))


def current_callers() -> tuple[tuple[str, int, str], ...]:
    return _outside_torch((frame, frame.f_lineno) for frame in _callers())


def current_line() -> str | None:
    return users_line(current_callers())


def current_function() -> str | None:
    """The function of `torch.nn.functional` that is running, if it is written in Python."""
    name = None
    for frame in _callers():
        module = frame.f_globals.get("__name__")
        if module not in ("torch.nn.functional", "torch.functional"):
            break
        name = frame.f_code.co_name if module == "torch.nn.functional" else name
    return name


def in_loss_function() -> bool:
    return (current_function() or "").endswith(("_loss", "entropy", "kl_div"))


def site() -> Any:
    """Equal for the ops that run within one call from Python."""
    return tuple((frame.f_code, frame.f_lasti) for frame in _callers())
