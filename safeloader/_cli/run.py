"""`safeloader run`. The script runs in a Python of its own, which `boot/sitecustomize.py` prepares as it starts."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from .._core.text import count
from .._loader.api import CheckedLoader, add_checks
from .._loader.collate import CheckedCollate
from .._loader.options import NAMES, read_options, start_log

_COUNTER = "_SAFELOADER_RUN_COUNTER"
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def cover(loader: Any) -> None:
    """In the script's processes, whenever a loader is given its `collate_fn`."""
    if "_covered" in vars(loader):
        return
    vars(loader)["_covered"] = True
    owner = loader.collate_fn.owner if isinstance(loader.collate_fn, CheckedCollate) else None
    # A loader that a trainer has rebuilt from one that is already covered is not counted again.
    if owner is None or not owner.counted:
        with contextlib.suppress(OSError, KeyError):
            descriptor = os.open(os.environ[_COUNTER], os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, b".")
            os.close(descriptor)
    if not isinstance(loader, CheckedLoader):
        add_checks(loader, {}, foreign=NAMES)  # the script knows nothing of our options
    loader._safe_state.counted = True


def main(options: argparse.Namespace) -> int:
    mode = start_log(read_options({})).mode
    if not options.module and not os.path.exists(options.script):
        raise FileNotFoundError(f"there is no script {options.script}")
    command = [sys.executable, *["-m"] * options.module, options.script, *options.arguments]
    boot = os.path.join(os.path.dirname(__file__), "boot")
    with tempfile.TemporaryDirectory(prefix="safeloader-") as folder:
        counter = os.path.join(folder, "loaders")
        open(counter, "w").close()
        path = os.pathsep.join(filter(None, (boot, os.environ.get("PYTHONPATH"))))
        status = _wait_for(command, {**os.environ, _COUNTER: counter, "PYTHONPATH": path} if mode != "off" else None)
        loaders = os.path.getsize(counter)
    why = ", as SAFELOADER_MODE is off" if mode == "off" else "" if loaders else ", so nothing was checked"
    print(f"safeloader: covered {count(loaders, 'loader')}{why}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _wait_for(command: list[str], environment: dict[str, str] | None) -> int:
    with subprocess.Popen(command, env=environment) as script:
        # A terminal sends Ctrl-C to the script itself, and it must not get a second one.
        signal.signal(signal.SIGINT, lambda number, frame: None if _has_terminal() else script.send_signal(number))
        for name in (name for name in _FORWARDED if hasattr(signal, name)):
            signal.signal(getattr(signal, name), lambda number, frame: script.send_signal(number))
        return script.wait()


def _has_terminal() -> bool:
    return any(os.isatty(descriptor) for descriptor in (0, 1, 2))
