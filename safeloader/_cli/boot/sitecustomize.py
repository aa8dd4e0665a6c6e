"""Python imports this as it starts, in a script under `safeloader run` and in every Python that the script starts.

It imports nothing heavy: a script may set variables such as CUDA_VISIBLE_DEVICES before its own `import torch`.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

# The script's `nn.Module`s by their id, noted as they are built, copied or loaded.
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_has_new_modules = False


def _note(module: Any) -> None:
    global _has_new_modules
    _modules[id(module)] = module
    _has_new_modules = True


def _noting(stock: Callable[..., None], is_compiling: Callable[[], bool]) -> Callable[..., None]:
    """Return a method that does what `stock` does, and notes its module."""

    # The compiler traces this where a `forward` builds a module, so it may refer only to functions.
    @functools.wraps(stock)
    def method(self: Any, /, *arguments: Any, **options: Any) -> None:
        stock(self, *arguments, **options)
        if not is_compiling():
            _note(self)

    return method


def _patch_modules(torch: Any) -> None:
    """Note each `nn.Module` as it is built, copied or unpickled."""
    for name in ("__init__", "__setstate__"):
        setattr(torch.nn.Module, name, _noting(getattr(torch.nn.Module, name), torch.compiler.is_compiling))


def _guard_new_models() -> None:
    """Guard the script's models, if it has made any module since the last call."""
    global _has_new_modules
    if not _has_new_modules:
        return
    from safeloader._cli.in_script import guard_models

    _has_new_modules = False
    modules = [reference() for reference in _modules.valuerefs()]  # a copy: another thread may be building modules
    guard_models([module for module in modules if module is not None])


def _patch_loaders(dataloader_module: Any) -> None:
    """Add the checks to each loader as it is built, and guard the models whenever a loader begins an epoch."""
    loader_class = dataloader_module.DataLoader
    iterator_class = dataloader_module._BaseDataLoaderIter
    stock_set_attribute = loader_class.__setattr__
    stock_start = iterator_class.__init__

    # Every loader sets `collate_fn`, even one such as StatefulDataLoader that never calls `DataLoader.__init__`.
    def set_attribute(self: Any, name: str, value: Any) -> None:
        stock_set_attribute(self, name, value)
        if name == "collate_fn":
            from safeloader._cli.in_script import cover

            cover(self)

    def start(self: Any, *arguments: Any, **options: Any) -> None:
        _guard_new_models()
        stock_start(self, *arguments, **options)

    loader_class.__setattr__ = set_attribute
    iterator_class.__init__ = start


_PATCHES: dict[str, Callable[[Any], None]] = {"torch.utils.data.dataloader": _patch_loaders}
if os.environ.get("_SAFELOADER_RUN_GUARD"):
    _PATCHES["torch"] = _patch_modules


class _PatchingFinder:
    """An import hook that patches a module of torch as soon as the script has imported it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _PATCHES or importlib.util.find_spec("safeloader") is None:
            return None
        # torch may come from another finder than that of `sys.path`, as in an editable install.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have imported, had this one not come first on the path."""
    here = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _PatchingFinder())
_run_the_hidden_sitecustomize()
