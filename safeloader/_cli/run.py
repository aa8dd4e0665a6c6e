"""`safeloader run`. The script runs in a Python of its own, which `boot/sitecustomize.py` prepares as it starts."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from .._core.boundary import Boundary
from .._core.errors import warn
from .._core.text import count
from .._guard.api import guard
from .._guard.weights import children_of, has_weights, modules_of
from .._loader.api import CheckedLoader, add_checks
from .._loader.collate import CheckedCollate
from .._loader.options import NAMES, read_options, start_log
from .scan import read_schema

_COUNTER = "_SAFELOADER_RUN_COUNTER"
_OPTIONS = "_SAFELOADER_RUN_OPTIONS"
_GUARD = "_SAFELOADER_RUN_GUARD"  # `sitecustomize` reads it
_LOADER, _MODEL = b".", b"m"
_FROM_A_TERMINAL = ("SIGINT", "SIGQUIT")
_FORWARDED = (*_FROM_A_TERMINAL, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_boundary = Boundary()


def cover(loader: Any) -> None:
    """In the script's processes, whenever a loader is given its `collate_fn`."""
    if "_covered" in vars(loader):
        return
    vars(loader)["_covered"] = True
    owner = loader.collate_fn.owner if isinstance(loader.collate_fn, CheckedCollate) else None
    # A loader that a trainer has rebuilt from one that is already covered is not counted again.
    if owner is None or not owner.counted:
        _count(_LOADER)
    if not isinstance(loader, CheckedLoader):
        given = {"schema": read_schema(_asked().get("schema")), "on_error": _asked().get("on_error")}
        add_checks(loader, given, foreign=NAMES)  # the script knows nothing of our options
    loader._safe_state.counted = True


def guard_models(modules: Sequence[nn.Module]) -> None:
    """Guard the models and losses among all of a script's modules.

    This is called when a loader begins an epoch. By then a model has been built and wrapped.
    """
    if get_worker_info() is not None:
        return
    with _boundary.around("the search for the script's models"):
        for module in _unguarded_roots(modules):
            guard(module)
            _count(_MODEL)
    for finding in _boundary.take():
        warn(finding)


def _unguarded_roots(modules: Sequence[nn.Module]) -> list[nn.Module]:
    from .._guard.reporter import guards

    inner = {id(child) for module in modules for child in children_of(module)}
    guarded = {id(reporter.root()) for reporter in list(guards)}
    roots = []
    for module in modules:
        if id(module) in inner or not guarded.isdisjoint(map(id, modules_of(module))):
            continue
        if type(module).__name__.endswith("Loss") or has_weights(module):
            roots.append(module)
    return roots


@functools.cache
def _asked() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(_OPTIONS, "{}")))


def _count(mark: bytes) -> None:
    with contextlib.suppress(OSError, KeyError):
        descriptor = os.open(os.environ[_COUNTER], os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, mark)
        os.close(descriptor)


def main(options: argparse.Namespace) -> int:
    mode = start_log(read_options({})).mode
    read_schema(options.schema)  # a bad one is refused before the script starts
    asked = json.dumps({name: getattr(options, name) for name in ("schema", "on_error")})
    if not options.module and not os.path.exists(options.script):
        raise FileNotFoundError(f"there is no script {options.script}")
    command = [sys.executable, *["-m"] * options.module, options.script, *options.arguments]
    boot = os.path.join(os.path.dirname(__file__), "boot")
    with tempfile.TemporaryDirectory(prefix="safeloader-") as folder:
        counter = os.path.join(folder, "loaders")
        open(counter, "w").close()
        path = os.pathsep.join(filter(None, (boot, os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, _COUNTER: counter, _OPTIONS: asked, "PYTHONPATH": path}
        environment[_GUARD] = "1" if options.guard else ""
        status = _wait_for(command, environment if mode != "off" else None)
        loaders, models = map(pathlib.Path(counter).read_bytes().count, (_LOADER, _MODEL))
    guarded = f" and guarded {count(models, 'module')}" if options.guard else ""
    why = ", as SAFELOADER_MODE is off" if mode == "off" else "" if loaders else ", so nothing was checked"
    print(f"safeloader: covered {count(loaders, 'loader')}{guarded}{why}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _wait_for(command: list[str], environment: dict[str, str] | None) -> int:
    """Run the script and pass signals on to it, so that its own handlers decide what they mean."""
    with subprocess.Popen(command, env=environment) as script:

        def forward(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the script itself, and it must not get a second one.
            has_it_already = signal.Signals(number).name in _FROM_A_TERMINAL and _has_terminal()
            if not has_it_already:
                script.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        earlier = {number: signal.signal(number, forward) for number in numbers}
        try:
            return script.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def _has_terminal() -> bool:
    return any(os.isatty(descriptor) for descriptor in (0, 1, 2))
