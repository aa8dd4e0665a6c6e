"""`safeloader run`. The script runs in a Python of its own, which `boot/sitecustomize.py` prepares as it starts."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from .._core.text import count
from .._guard.api import guard
from .._loader.api import CheckedLoader, add_checks
from .._loader.collate import CheckedCollate
from .._loader.options import NAMES, read_options, start_log
from .scan import read_schema

_COUNTER = "_SAFELOADER_RUN_COUNTER"
_OPTIONS = "_SAFELOADER_RUN_OPTIONS"
_LOADER, _MODEL = b".", b"m"
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_EVERY_EPOCH = 32
_epochs = itertools.count(1)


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


def guard_models() -> None:
    """In the script's processes, whenever a loader begins an epoch. By then a model has been built and wrapped."""
    # A search takes a tenth of a second, and some scripts begin an epoch at every step.
    number = next(_epochs)
    if _asked().get("guard") and get_worker_info() is None and (number <= _EVERY_EPOCH or number.bit_count() == 1):
        for module in _unguarded_roots():
            guard(module)
            _count(_MODEL)


def _unguarded_roots() -> list[nn.Module]:
    from .._guard.reporter import guards

    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module.children()}
    guarded = {id(reporter.root()) for reporter in list(guards)}
    roots = [each for each in modules if id(each) not in inner and guarded.isdisjoint(map(id, each.modules()))]
    return [each for each in roots if type(each).__name__.endswith("Loss") or next(each.parameters(), None) is not None]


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
    asked = json.dumps({name: getattr(options, name) for name in ("guard", "schema", "on_error")})
    if not options.module and not os.path.exists(options.script):
        raise FileNotFoundError(f"there is no script {options.script}")
    command = [sys.executable, *["-m"] * options.module, options.script, *options.arguments]
    boot = os.path.join(os.path.dirname(__file__), "boot")
    with tempfile.TemporaryDirectory(prefix="safeloader-") as folder:
        counter = os.path.join(folder, "loaders")
        open(counter, "w").close()
        path = os.pathsep.join(filter(None, (boot, os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, _COUNTER: counter, _OPTIONS: asked, "PYTHONPATH": path}
        status = _wait_for(command, environment if mode != "off" else None)
        loaders, models = map(pathlib.Path(counter).read_bytes().count, (_LOADER, _MODEL))
    guarded = f" and guarded {count(models, 'module')}" if options.guard else ""
    why = ", as SAFELOADER_MODE is off" if mode == "off" else "" if loaders else ", so nothing was checked"
    print(f"safeloader: covered {count(loaders, 'loader')}{guarded}{why}", file=sys.stderr)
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
