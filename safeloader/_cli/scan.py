"""`safeloader scan`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist

from .._checks.table import read_ignore
from .._core.errors import Cause, SchemaError
from .._core.options import suggestion
from .._core.text import brief, clean
from .._report import html, stored
from .._report.report import Report
from .._scan import ranks
from .._scan.api import run_scan
from .._scan.tally import INTERRUPTED, MACHINE_FAULT
from .._scan.target import read_target
from .._schema.api import Schema
from .._schema.parse import MAX_LENGTH


class UsersCodeFailed(Exception):
    """Its cause is shown with a traceback."""


def show_failure(error: Exception) -> None:
    shown = error.__cause__ if isinstance(error, UsersCodeFailed) and error.__cause__ else error
    print(Cause.of(shown, keep_class=False).trace.strip(), file=sys.stderr)
    print(f"safeloader: {clean(str(error)) if shown is not error else 'the command failed'}", file=sys.stderr)


class _NamesAsStrings(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(node.id)


def read_schema(text: str | None) -> Schema | None:
    """One field as it is, or several as the Python literal that a report prints."""
    if text is None or len(text) > MAX_LENGTH or not {"'", '"'} & set(text):
        return None if text is None else Schema(text)
    try:
        spec = ast.literal_eval(_NamesAsStrings().visit(ast.parse(text.strip().removeprefix("schema="), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise SchemaError(f"""--schema is {brief(text)}: write several fields as '("3xHxW", "int[]")'""") from None
    return Schema(spec)


def _import_file(path: str) -> ModuleType:
    folder, name = os.path.split(os.path.abspath(path)[: -len(".py")])
    sys.path.insert(0, folder)  # as for a script; a spawned worker finds the module there too
    spec = importlib.util.spec_from_file_location(name if name not in sys.modules else f"_scanned_{name}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    arguments, sys.argv = sys.argv, sys.argv[:1]  # it may parse the command line
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsersCodeFailed(f"{doing} failed") from error
    finally:
        sys.argv = arguments


def find(target: str) -> Any:
    if os.path.isdir(target):
        return target
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        why = "names no dataset" if target.endswith(".py") else "is no folder"
        raise ValueError(f"{target} {why}: give a folder, file.py:name or module:name")
    sys.path.insert(0, os.getcwd())
    is_file = place.endswith(".py")
    if not (os.path.isfile(place) if is_file else importlib.util.find_spec(place.split(".")[0])):
        raise ValueError(f"there is no {'file' if is_file else 'module'} {place}")
    in_package = is_file and os.path.exists(os.path.join(os.path.dirname(place), "__init__.py"))
    with _users_code(f"importing {place}" + " (with relative imports, name it as package.module:name)" * in_package):
        module = _import_file(place) if is_file else importlib.import_module(place)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{place} has no {name!r}{suggestion(name, dir(module))}") from None
    is_data = hasattr(type(found), "__getitem__") or hasattr(type(found), "__iter__")
    with _users_code(f"calling {name}()"):
        return found() if callable(found) and not is_data else found


def _check_writable(path: str) -> None:
    """Now, and not after hours of scanning."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        why = "it is a folder" if os.path.isdir(path) else "its folder does not exist or is read-only"
        raise OSError(f"the report cannot be written to {path}: {why}")


@contextlib.contextmanager
def _found_by_all_ranks(target: str) -> Iterator[Any]:
    """Under torchrun the user's code may make its own process group, or may need one, as DistributedSampler does."""
    launched = os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ
    try:
        found = find(target)
    except UsersCodeFailed as error:
        if not launched or dist.is_initialized() or "init_process_group" not in str(error.__cause__):
            raise
        dist.init_process_group("gloo", timeout=ranks.PATIENCE)
        found = find(target)
    if launched and not dist.is_initialized():
        dist.init_process_group("gloo", timeout=ranks.PATIENCE)
    try:
        yield found
    finally:
        if launched:
            dist.destroy_process_group()


def _deliver(report: Report, options: argparse.Namespace) -> None:
    try:
        if options.json:
            stored.write_atomically(options.json, stored.to_json(report))
            report.path = options.json
        if options.html:
            stored.write_atomically(options.html, html.page(report))
    finally:
        print(report, flush=True)
    for path in filter(None, (options.json, options.html)):
        print(f"Wrote {clean(path)}", flush=True)


def main(options: argparse.Namespace) -> int:
    schema, ignore = read_schema(options.schema), read_ignore(options.ignore)
    for path in filter(None, (options.json, options.html)) if os.environ.get("RANK", "0") == "0" else ():
        _check_writable(path)
    with _found_by_all_ranks(options.target) as found, ranks.joined() as peers:
        target = read_target(found, {"schema": schema, "retries": options.retries}, ignore, peers)
        against = None if options.against is None else find(options.against)
        report = run_scan(target, peers, options.workers, options.limit, options.timeout, None, against)
        try:
            if peers.rank == 0:
                _deliver(report, options)
        finally:
            peers.gather(None)  # torchrun ends every rank as soon as one exits with a status
    if (report.stopped or "").startswith(MACHINE_FAULT) or (report.stopped == INTERRUPTED and not report.findings):
        return 2
    return 1 if report.findings else 0 if report.scanned else 2
