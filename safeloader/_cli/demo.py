"""`safeloader demo` runs six broken programs, without and with safeloader. Each message is raised there and then."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
import textwrap
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from .._guard.api import guard
from .._loader.api import SafeDataLoader
from .demo_cases import CASES, Case

_BATCH_SIZE = 32


def main(options: argparse.Namespace) -> int:
    """Show each case, in a temporary folder for the files that they write."""
    os.environ.pop("SAFELOADER_LOG", None)  # These findings do not belong in anyone's log.
    original_folder = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="safeloader-demo-") as folder:
        os.chdir(folder)
        try:
            for number, make_case in enumerate(CASES, 1):
                _show(number, make_case())
        finally:
            os.chdir(original_folder)
    print("\nTo find every bad sample before training: safeloader scan --help")
    return 0


def _show(number: int, case: Case) -> None:
    print(f"\n{number}. {case.title}\n\n   With DataLoader:")
    _print_indented(_epoch(DataLoader(case.dataset, _BATCH_SIZE), case.model))

    print(f"\n   With {_code_with_safeloader(case)}:")
    loader = SafeDataLoader(case.dataset, _BATCH_SIZE, schema=case.schema, mode="strict")
    with contextlib.ExitStack() as stack:
        if case.model is not None:
            stack.enter_context(guard(case.model, mode="strict"))
        _print_indented(_epoch(loader, case.model))


def _code_with_safeloader(case: Case) -> str:
    arguments = f"dataset, {_BATCH_SIZE}"
    if case.schema:
        arguments += f", schema={case.schema!r}"
    if case.model is None:
        return f"SafeDataLoader({arguments})"
    return f"SafeDataLoader({arguments}) and guard(model)"


def _print_indented(text: str) -> None:
    print(textwrap.indent(text, " " * 6), flush=True)


def _epoch(loader: Iterable[Any], model: nn.Module | None) -> str:
    """Run one epoch, and return its error as the end of a traceback would show it."""
    batches = 0
    try:
        for batch in loader:
            if model is not None:
                model(batch)
            batches += 1
    except Exception as error:
        name = f"{type(error).__module__}.{type(error).__name__}".removeprefix("builtins.")
        notes = getattr(error, "__notes__", [])
        if not notes and model is not None and batches:
            notes = [f"(after {batches} batches had gone through the model)"]
        return "\n".join([f"{name}: {error}", *notes])
    return "(no error)"
