"""What a worker's exit code says about who ended it."""

from __future__ import annotations

import signal
import sys

_CRASH_NAMES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS", "SIGTRAP", "SIGSYS")
_CRASH_SIGNALS = {getattr(signal, name) for name in _CRASH_NAMES if hasattr(signal, name)}

_WINDOWS_ABORTS = (3, 0x40000015)  # abort(), and STATUS_FATAL_APP_EXIT
_WINDOWS_KILLS = (0xC000013A, 0xFFFFFFFF)  # Ctrl-C or a closed console, and PowerShell's Stop-Process
_FIRST_WINDOWS_EXCEPTION = 0x80000000

KILLED = -9  # by SIGKILL, for which Windows has no name
BUS_ERROR = -getattr(signal, "SIGBUS", 7)


def was_killed(exit_code: int, left_a_stack: bool, platform: str = sys.platform) -> bool:
    """True if the worker was ended from outside, and neither crashed nor exited. `sys.exit` leaves a stack."""
    if -signal.NSIG < exit_code < 0:
        return -exit_code not in _CRASH_SIGNALS
    if left_a_stack:
        return False
    if platform != "win32":
        return exit_code == 0  # torch's worker answers a SIGTERM from its parent in this way
    # Whoever calls TerminateProcess chooses the code, so only the codes of crashes are known.
    code = exit_code & 0xFFFFFFFF
    if code in _WINDOWS_KILLS:
        return True
    return code < _FIRST_WINDOWS_EXCEPTION and code not in _WINDOWS_ABORTS
