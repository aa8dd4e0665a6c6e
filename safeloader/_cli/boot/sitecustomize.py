"""Python imports this as it starts, in a script under `safeloader run` and in every Python that the script starts.

It imports nothing heavy: a script may set variables such as CUDA_VISIBLE_DEVICES before its own `import torch`.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_MODULE = "torch.utils.data.dataloader"


def _patch(loader_class: Any, iterator_class: Any) -> None:
    stock, stock_start = loader_class.__setattr__, iterator_class.__init__

    # Every loader sets `collate_fn`, even one such as StatefulDataLoader that never calls `DataLoader.__init__`.
    def set_attribute(self: Any, name: str, value: Any) -> None:
        stock(self, name, value)
        if name == "collate_fn":
            from safeloader._cli.run import cover

            cover(self)

    def start(self: Any, *arguments: Any, **options: Any) -> None:
        from safeloader._cli.run import guard_models

        guard_models()
        stock_start(self, *arguments, **options)

    loader_class.__setattr__, iterator_class.__init__ = set_attribute, start


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _MODULE or importlib.util.find_spec("safeloader") is None:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            _patch(module.DataLoader, module._BaseDataLoaderIter)

        spec.loader.exec_module = execute_and_patch
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_the_one_that_this_hides()
