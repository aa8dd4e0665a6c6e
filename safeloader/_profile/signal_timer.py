"""A timer of our own that sends a signal.

Python offers only the process's one alarm, which a dataset may use to limit the time of a load.
"""

from __future__ import annotations

import ctypes
import sys

_SIGEV_SIGNAL = 0
_CLOCK_MONOTONIC = 1


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_byte * 64),
    )


class _Setting(ctypes.Structure):
    """Linux's `struct itimerspec`."""

    _fields_ = (("interval", ctypes.c_long * 2), ("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class SignalTimer:
    """A POSIX timer. Making one raises `OSError` unless this is Linux and it has one to spare."""

    def __init__(self, signal_number: int) -> None:
        if sys.platform != "linux":
            raise OSError("a timer needs Linux")
        self._library = ctypes.PyDLL("librt.so.1")  # Its calls keep the GIL.
        self._id = ctypes.c_void_p()
        event = _Event(signal=signal_number, notify=_SIGEV_SIGNAL)
        if self._library.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError("no timer could be made")

    def send_after(self, seconds: float) -> None:
        """Have the signal sent once, after less than a second."""
        setting = _Setting(nanoseconds=int(seconds * 1e9))
        self._library.timer_settime(self._id, 0, ctypes.byref(setting), None)

    def close(self) -> None:
        """Stop the timer for good."""
        self._library.timer_delete(self._id)
