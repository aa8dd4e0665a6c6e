"""What the Python stack says about the op or call that is running."""

from __future__ import annotations

import sys
from collections.abc import Iterator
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


def _callers() -> Iterator[FrameType]:
    for frame in frames():
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if not (is_ours(code.co_filename) or module.startswith(_PLUMBING) or code.co_name == "__torch_function__"):
            yield frame


def current_line() -> str | None:
    outside = (frame for frame in _callers() if not frame.f_globals.get("__name__", "").startswith("torch."))
    return users_line((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in outside)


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
