"""`safeloader run` starts a script in a Python of its own, which `boot/sitecustomize.py` prepares as it starts."""

from __future__ import annotations

import argparse
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile

from .._core.text import count
from .._loader.options import read_options, start_log
from .in_script import (
    COUNTER_VARIABLE,
    GUARD_VARIABLE,
    LOADER_MARK,
    MODEL_MARK,
    OPTIONS_VARIABLE,
    RANKING_MARK,
    TRACKING_MARK,
)
from .inputs import read_schema

_FROM_A_TERMINAL = ("SIGINT", "SIGQUIT")
_FORWARDED = (*_FROM_A_TERMINAL, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def main(options: argparse.Namespace) -> int:
    """Run the script, say how many loaders were covered, and return the script's exit status."""
    is_off = start_log(read_options({})).mode == "off"
    read_schema(options.schema)  # A bad one is refused before the script starts.
    if options.track_samples:
        options.guard = True
    command = _command(options)
    with tempfile.TemporaryDirectory(prefix="safeloader-") as folder:
        counter = pathlib.Path(folder, "loaders")
        counter.touch()
        environment = None
        if not is_off:
            environment = _environment(options, counter)
        status = _run_and_forward_signals(command, environment)
        marks = counter.read_bytes()

    print(_summary(marks, options.guard, is_off), file=sys.stderr)
    if options.track_samples and not is_off and RANKING_MARK not in marks:
        print(f"safeloader: no samples are ranked, as {_why_nothing_is_ranked(marks)}", file=sys.stderr)
    if status < 0:  # It was killed by a signal, which a shell reports as 128 plus its number.
        return 128 - status
    if status >= 1 << 31:  # Windows gives the code of a crash or of Ctrl-C unsigned, and `sys.exit` takes it signed.
        return status - (1 << 32)
    return status


def _command(options: argparse.Namespace) -> list[str]:
    if options.module:
        return [sys.executable, "-m", options.script, *options.arguments]
    if not os.path.exists(options.script):
        raise FileNotFoundError(f"there is no script {options.script}")
    return [sys.executable, options.script, *options.arguments]


def _environment(options: argparse.Namespace, counter: pathlib.Path) -> dict[str, str]:
    """Return the environment in which every Python imports our `sitecustomize`, and finds the command's options."""
    folders = [os.path.join(os.path.dirname(__file__), "boot")]
    if os.environ.get("PYTHONPATH"):
        folders.append(os.environ["PYTHONPATH"])
    asked = {"schema": options.schema, "on_error": options.on_error, "track_samples": options.track_samples}
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(folders),
        OPTIONS_VARIABLE: json.dumps(asked),
        GUARD_VARIABLE: "1" if options.guard else "",
        COUNTER_VARIABLE: str(counter),
    }


def _summary(marks: bytes, guards: bool, is_off: bool) -> str:
    loaders = marks.count(LOADER_MARK)
    summary = f"safeloader: covered {count(loaders, 'loader')}"
    if guards:
        summary += f" and guarded {count(marks.count(MODEL_MARK), 'module')}"
    if is_off:
        summary += ", as SAFELOADER_MODE is off"
    elif not loaders:
        summary += ", so nothing was checked"
    return summary


def _why_nothing_is_ranked(marks: bytes) -> str:
    if TRACKING_MARK in marks:
        return "the script ended without running its exit handlers, as it does when a signal kills it"
    return (
        "no unguarded model existed when a loader began an epoch. "
        "If the script calls guard itself, pass track_samples=True there, and print handle.hardest(10)"
    )


def _run_and_forward_signals(command: list[str], environment: dict[str, str] | None) -> int:
    """Run the script and pass signals on to it, so that its own handlers decide what they mean."""
    with subprocess.Popen(command, env=environment) as script:

        def forward(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the script itself, and it must not get a second one.
            has_it_already = signal.Signals(number).name in _FROM_A_TERMINAL and _has_terminal()
            if not has_it_already:
                script.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        earlier_handlers = {number: signal.signal(number, forward) for number in numbers}
        try:
            return script.wait()
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)


def _has_terminal() -> bool:
    # On Windows Ctrl-C comes only from a console, even if no stream leads to it.
    return os.name == "nt" or any(os.isatty(descriptor) for descriptor in (0, 1, 2))
