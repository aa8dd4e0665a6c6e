"""`safeloader demo`: every message that it prints is raised there and then."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
import textwrap
from typing import Any

from torch.utils.data import DataLoader

from .._guard.api import guard
from .._loader.api import SafeDataLoader
from .demo_cases import CASES, Case

_BATCH = 32


def _epoch(loader: Any, model: Any) -> str:
    done = 0
    try:
        for batch in loader:
            if model is not None:
                model(batch)
            done += 1
    except Exception as error:
        cls = type(error)
        name = f"{cls.__module__}.{cls.__name__}".removeprefix("builtins.")
        late = [f"(after {done} batches had gone through the model)"] if done and model else []
        notes = getattr(error, "__notes__", None)
        return "\n".join([f"{name}: {error}", *(notes or late)])
    return "(no error)"


def _show(number: int, case: Case) -> None:
    print(f"\n{number}. {case.title}\n\n   With DataLoader:")
    print(textwrap.indent(_epoch(DataLoader(case.dataset, _BATCH), case.model), " " * 6))
    schema = f", schema={case.schema!r}" if case.schema else ""
    print(f"\n   With SafeDataLoader(dataset, {_BATCH}{schema}){' and guard(model)' if case.model else ''}:")
    loader = SafeDataLoader(case.dataset, _BATCH, schema=case.schema, mode="strict")
    with guard(case.model, mode="strict") if case.model is not None else contextlib.nullcontext():
        print(textwrap.indent(_epoch(loader, case.model), " " * 6), flush=True)


def main(options: argparse.Namespace) -> int:
    os.environ.pop("SAFELOADER_LOG", None)  # these findings do not belong in anyone's log
    start = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="safeloader-demo-") as folder:
        os.chdir(folder)
        try:
            for number, make in enumerate(CASES, 1):
                _show(number, make())
        finally:
            os.chdir(start)
    print("\nTo find every bad sample before training: safeloader scan --help")
    return 0
