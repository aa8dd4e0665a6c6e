"""Which modules of a model get entry hooks, which stay on between its calls.

They are the root, the parts at which a program may enter the model, and the layers that are checked wherever they are.
A hook costs microseconds at every call, so most single layers get none.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import compat
from .axis import compiled
from .axis.layers import CONVOLUTIONS, SEQUENCE_LAYERS
from .entry import EntryHooks, forget_an_interrupted_call
from .hooks import hooks_on
from .modules import children_of, has_weights, modules_of
from .reporter import Reporter
from .step import record
from .step.limits import LIMITED

_LOSS = nn.MSELoss.__base__
_ALWAYS_HOOKED: Any = (*CONVOLUTIONS, *LIMITED, *SEQUENCE_LAYERS, _LOSS)
_NEAR_THE_ROOT = 2  # a Lightning module calls `self.net.encoder(x)`, and never its own `forward`


def attach(root: nn.Module, reporter: Reporter) -> None:
    """Hook a model for a guard. The hooks of any earlier guard of its parts go, since the latest one counts."""
    forget_an_interrupted_call()
    for module in modules_of(root):
        for earlier in hooks_on(module):
            if isinstance(earlier, EntryHooks):
                earlier.remove()

    # A program may first call an encoder or a decoder by itself late in the run, so those keep their hooks.
    blocks = [child for child in children_of(root) if children_of(child) and not isinstance(child, nn.Sequential)]
    permanent = {id(module) for module in (root, *blocks)}
    for module in (root, *_entry_points(root, 0, {id(root)})):
        EntryHooks(module, reporter, is_permanent=id(module) in permanent)


def detach(reporter: Reporter) -> None:
    """Take off all the hooks of a guard."""
    record.forget(reporter)
    forget_an_interrupted_call()
    for entry in list(compiled.entries.values()):
        if entry.reporter is reporter:
            entry.remove()


def _entry_points(module: nn.Module, depth: int, seen: set[int]) -> Iterator[nn.Module]:
    """Yield the parts of a module that get hooks. `depth` does not count containers such as a `ModuleList`."""
    if compat.is_scripted(module) or compat.is_fusable(module):
        return
    for child in children_of(module):
        if id(child) in seen:
            continue
        seen.add(id(child))
        if inspect.getattr_static(child, "forward") is nn.Module.forward:  # a container
            yield from _entry_points(child, depth, seen)
            continue
        if compat.compiled_original(child) is None and _may_be_entered(child, module, depth):
            yield child
        yield from _entry_points(child, depth + 1, seen)


def _may_be_entered(module: nn.Module, parent: nn.Module, depth: int) -> bool:
    """Return True if a program may well call this part by itself. It hardly does so with a step of a `Sequential`."""
    if isinstance(module, _ALWAYS_HOOKED):
        return True
    is_named = not isinstance(parent, nn.Sequential)
    if not has_weights(module):  # such as a loss that the model holds
        return depth == 0 and is_named
    if depth == 0 or children_of(module):
        return True
    return depth < _NEAR_THE_ROOT and is_named
