"""What the Python stack says about the op or call that is running."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from .._core.frames import is_ours, users_line

SourceLine = tuple[str, int, str]  # a file, a line number and a function
CallSite = tuple[tuple[CodeType, int], ...]  # the instruction that each frame is at

_PLUMBING = ("torch._ops", "torch._dynamo", "torch._compile", "torch.overrides")


def frames() -> Iterator[FrameType]:
    """Yield the frames of the stack, from the caller's outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_running(wanted: FrameType) -> bool:
    """Return True if the frame is on this thread's stack. It runs in the hooks, and so does without `frames`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def is_plumbing(frame: FrameType) -> bool:
    """Return True for a frame that only passes a call on: one of ours, or of torch's dispatcher or compiler."""
    code = frame.f_code
    module = frame.f_globals.get("__name__", "")
    return is_ours(code.co_filename) or module.startswith(_PLUMBING) or code.co_name == "__torch_function__"


def _callers() -> Iterator[FrameType]:
    """Yield the frames of the program and its libraries, innermost first."""
    return (frame for frame in frames() if not is_plumbing(frame))


def _outside_torch(lines: Iterable[tuple[FrameType, int]]) -> tuple[SourceLine, ...]:
    """Return those of the lines that are not torch's. Each is given as a frame and a line number."""
    outside = []
    for frame, number in lines:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch":
            outside.append((frame.f_code.co_filename, number, frame.f_code.co_name))
    return tuple(outside)


def line_among(lines: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return the innermost of these lines that is the user's, or else that is not torch's, as a message shows it."""
    return users_line(_outside_torch(lines))


def current_callers() -> tuple[SourceLine, ...]:
    """Return the lines outside torch that are running, innermost first."""
    return _outside_torch((frame, frame.f_lineno) for frame in _callers())


def current_line() -> str | None:
    """Return the user's line that is running, as a message shows it."""
    return users_line(current_callers())


def current_function() -> str | None:
    """Return the function of `torch.nn.functional` that the program has called, if it is written in Python."""
    name = None
    for frame in _callers():
        module = frame.f_globals.get("__name__")
        if module == "torch.nn.functional":
            name = frame.f_code.co_name
        elif module != "torch.functional":
            break
    return name


def in_loss_function() -> bool:
    """Return True while one of torch's loss functions is running."""
    name = current_function()
    return name is not None and name.endswith(("_loss", "entropy", "kl_div"))


def call_site() -> CallSite:
    """Return the Python call that is running. The ops of one composite call share it."""
    return tuple((frame.f_code, frame.f_lasti) for frame in _callers())
