"""Turns the words of the command line into what they name: a schema, a file to write, or the user's dataset."""

from __future__ import annotations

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

from .._core.errors import SchemaError
from .._core.options import suggestion
from .._core.text import brief
from .._schema.api import Schema
from .._schema.parse import MAX_LENGTH


class UsersCodeFailed(Exception):
    """Importing or calling the user's code has raised. The command shows the traceback of the cause."""


class _NamesAsStrings(ast.NodeTransformer):
    """Puts bare names in quotes, so that a schema with `str` or `bytes` in it is still a literal."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(node.id)


def read_schema(text: str | None) -> Schema | None:
    """Return the schema of `--schema`: one field as it is, or several as the Python literal that a report prints."""
    if text is None:
        return None
    is_a_literal = "'" in text or '"' in text
    if not is_a_literal or len(text) > MAX_LENGTH:  # `Schema` refuses one that is too long.
        return Schema(text)
    try:
        tree = ast.parse(text.strip().removeprefix("schema="), mode="eval")
        spec = ast.literal_eval(_NamesAsStrings().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise SchemaError(f"""--schema is {brief(text)}: write several fields as '("3xHxW", "int[]")'""") from None
    return Schema(spec)


def check_writable(path: str, what: str) -> None:
    """Raise `OSError` if `what`, such as "the report", could not be written to `path`."""
    refusal = f"{what} cannot be written to {path}"
    if os.path.isdir(path):
        raise OSError(f"{refusal}: it is a folder")
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise OSError(f"{refusal}: its folder does not exist or is read-only")


def find_data(target: str) -> Any:
    """Return the folder, dataset or loader that a TARGET names. A function is called to get it."""
    if os.path.isdir(target):
        return target
    location, _, name = target.rpartition(":")
    attributes = name.split(".")
    if not location or not all(attribute.isidentifier() for attribute in attributes):
        problem = "names no dataset" if target.endswith(".py") else "is no folder"
        raise ValueError(f"{target} {problem}: give a folder, file.py:name or module:name")

    sys.path.insert(0, os.getcwd())
    if location.endswith(".py"):
        module = _import_file(location)
    else:
        module = _import_module(location)
    try:
        found: Any = functools.reduce(getattr, attributes, module)
    except AttributeError:
        raise ValueError(f"{location} has no {name!r}{suggestion(name, dir(module))}") from None

    is_data = hasattr(type(found), "__getitem__") or hasattr(type(found), "__iter__")
    if is_data or not callable(found):
        return found
    with _running_users_code(f"calling {name}()"):
        return found()


def _import_module(name: str) -> ModuleType:
    package, _, _ = name.partition(".")
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"there is no module {name}")
    with _running_users_code(f"importing {name}"):
        return importlib.import_module(name)


def _import_file(path: str) -> ModuleType:
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {path}")
    doing = f"importing {path}"
    if os.path.exists(os.path.join(os.path.dirname(path), "__init__.py")):
        doing += " (with relative imports, name it as package.module:name)"

    folder, name = os.path.split(os.path.abspath(path).removesuffix(".py"))
    sys.path.insert(0, folder)  # Python does so for a script. A spawned worker finds the module there too.
    if name in sys.modules:
        name = f"_scanned_{name}"
    with _running_users_code(doing):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _running_users_code(doing: str) -> Iterator[None]:
    """Turn any failure into `UsersCodeFailed`. Our arguments are hidden meanwhile, as that code may parse its own."""
    arguments = sys.argv
    sys.argv = arguments[:1]
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsersCodeFailed(f"{doing} failed") from error
    finally:
        sys.argv = arguments
