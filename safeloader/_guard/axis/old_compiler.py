"""What a dispatch mode needs before torch 2.9, where the compiler and the higher-order ops know nothing of it.

There, a function that is first called under a mode is never compiled, one that has been compiled is compiled again, and
`torch.cond` and `flex_attention` raise. So the guard's mode is taken off while a compiled function runs.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from types import FrameType
from typing import Any

import torch

from .. import compat

_IS_OLD = torch.__version__ < "2.9"
_mode_classes: set[type] = set()
_known_ops: set[tuple[type, str]] = set()


class _Thread(threading.local):
    """The mode that this thread has taken off for a compiled function."""

    frame: FrameType | None = None  # of the compiler's wrapper around the outermost compiled function
    mode: Any = None  # it is off until that wrapper returns


_thread = _Thread()


def make_way_for(mode_class: type) -> None:
    """Let compiled functions and higher-order ops run under the modes of this class."""
    if not _IS_OLD:
        return
    _mode_classes.add(mode_class)
    _watch_the_compiler()
    # An exported program calls these ops without the compiler.
    for name, op in list(torch._ops._higher_order_ops.items()):
        if (mode_class, name) not in _known_ops:
            _known_ops.add((mode_class, name))
            op.py_impl(mode_class)(functools.partial(_run_op, op))


def _run_op(op: Any, mode: Any, /, *arguments: Any, **options: Any) -> Any:
    """Run a higher-order op as it would run with no mode. torch has taken the mode off already."""
    return op(*arguments, **options)


@functools.cache
def _watch_the_compiler() -> None:
    """Wrap the function with which a compiled function switches the compiler on, and at its end off again."""
    eval_frame = importlib.import_module("torch._dynamo.eval_frame")
    name = "_maybe_set_eval_frame"
    if not hasattr(eval_frame, name):
        name = "set_eval_frame"
    stock = getattr(eval_frame, name)

    def set_eval_frame(callback: Any) -> Any:
        # The compiler must be off while our own functions run, or it would compile them.
        earlier = compat.set_compiler(None)
        if _thread.frame is sys._getframe(1):
            _put_the_mode_back()
        elif callback is not None and _thread.frame is None:
            _take_the_mode_off(sys._getframe(1))
        stock(callback)
        return earlier

    compat.never_compile(set_eval_frame.__code__)
    setattr(eval_frame, name, set_eval_frame)


def _take_the_mode_off(frame: FrameType) -> None:
    """Take the mode on top off if it is the guard's, until `frame` switches the compiler off again."""
    mode = torch.utils._python_dispatch._get_current_dispatch_mode()
    if type(mode) in _mode_classes and compat.pop_mode(mode):
        _thread.frame = frame
        _thread.mode = mode


def _put_the_mode_back() -> None:
    mode = _thread.mode
    _thread.frame = _thread.mode = None
    compat.push_mode(mode)
