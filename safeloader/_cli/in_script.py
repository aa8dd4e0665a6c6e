"""The part of `safeloader run` that runs in the script's own processes. `boot/sitecustomize.py` calls it."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing.util
import os
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from .._core.boundary import Boundary
from .._core.errors import warn
from .._guard.api import guard
from .._guard.modules import children_of, has_weights, modules_of
from .._loader.api import CheckedLoader, add_checks
from .._loader.collate import CheckedCollate
from .._loader.options import NAMES
from .hardest import TrackedModels
from .inputs import read_schema

# The environment variables through which the command reaches the script.
OPTIONS_VARIABLE = "_SAFELOADER_RUN_OPTIONS"  # The options of the loaders and guards, as JSON.
GUARD_VARIABLE = "_SAFELOADER_RUN_GUARD"  # `sitecustomize` reads it.
COUNTER_VARIABLE = "_SAFELOADER_RUN_COUNTER"  # The path of a file, to which each process appends these marks.
LOADER_MARK = b"."
MODEL_MARK = b"m"
TRACKING_MARK = b"t"  # A process tracks samples.
RANKING_MARK = b"r"  # It has printed the hardest ones, or why there are none.

_boundary = Boundary()


def cover(loader: Any) -> None:
    """Add the checks to a loader, and count it. This is called whenever a loader is given its `collate_fn`."""
    if "_covered" in vars(loader):
        return
    vars(loader)["_covered"] = True
    if not _is_a_counted_loader_rebuilt(loader):
        _count(LOADER_MARK)
    if not isinstance(loader, CheckedLoader):
        asked = _options_of_the_command()
        options = {"schema": read_schema(asked.get("schema")), "on_error": asked.get("on_error")}
        add_checks(loader, options, foreign=NAMES)  # The script knows nothing of our options.
    loader._safe_state.counted = True


def _is_a_counted_loader_rebuilt(loader: Any) -> bool:
    """Return True if a trainer has rebuilt this loader from one that is already counted."""
    collate = loader.collate_fn
    if not isinstance(collate, CheckedCollate) or collate.owner is None:
        return False
    return collate.owner.counted


def guard_models(modules: Sequence[nn.Module]) -> None:
    """Guard the models and losses among all of a script's modules.

    This is called when a loader begins an epoch. By then a model has been built and wrapped.
    """
    if get_worker_info() is not None:
        return
    track_samples = bool(_options_of_the_command().get("track_samples"))
    with _boundary.around("the search for the script's models"):
        for module in _unguarded_roots(modules):
            handle = guard(module, track_samples=track_samples)
            _count(MODEL_MARK)
            if track_samples and not _is_a_loss(module):
                _tracked_models(os.getpid()).add(module, handle)
    for finding in _boundary.take():
        warn(finding)


@functools.cache
def _tracked_models(process_id: int) -> TrackedModels:
    """Return this process's tracked models, whose hardest samples are printed when it ends.

    A forked process inherits the cache, so the id tells its models from those of its parent.
    """
    models = TrackedModels()

    def print_and_count() -> None:
        models.print_hardest()
        _count(RANKING_MARK)

    # Unlike a function given to `atexit`, this also runs at the end of a process that multiprocessing has forked.
    multiprocessing.util.Finalize(None, print_and_count, exitpriority=0)
    _count(TRACKING_MARK)
    return models


def _unguarded_roots(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the losses, and the modules with weights, that are no other's child and have no guard inside."""
    from .._guard.compat import is_a_compilers_graph
    from .._guard.reporter import guards

    children = {id(child) for module in modules for child in children_of(module)}
    guarded = {id(reporter.root()) for reporter in list(guards)}
    roots = []
    for module in modules:
        if id(module) in children or is_a_compilers_graph(module):
            continue
        if any(id(inner) in guarded for inner in modules_of(module)):
            continue
        if _is_a_loss(module) or has_weights(module):
            roots.append(module)
    return roots


def _is_a_loss(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Loss")


@functools.cache
def _options_of_the_command() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))


def _count(mark: bytes) -> None:
    """Append a mark to the command's counter. A script that has cleared its environment goes uncounted."""
    with contextlib.suppress(OSError, KeyError):
        descriptor = os.open(os.environ[COUNTER_VARIABLE], os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, mark)
        os.close(descriptor)
