"""Which modules get standing hooks: the root, those where a program may enter the model, and convolutions."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import compat
from .axis import compiled
from .axis.rules import CONVOLUTIONS, SEQUENCE_LAYERS
from .entry import Entry, forget_an_interrupted_call
from .hooks import hooks_on
from .reporter import Reporter
from .step import record
from .step.limits import LIMITED
from .weights import children_of, has_weights, modules_of

_LOSS = nn.MSELoss.__base__
_ANYWHERE: Any = (*CONVOLUTIONS, *LIMITED, *SEQUENCE_LAYERS, _LOSS)
_NEAR = 2  # a Lightning module calls `self.net.encoder(x)`, and never its own `forward`


def _entrances(module: nn.Module, depth: int, seen: set[int]) -> Iterator[nn.Module]:
    """A hook costs microseconds at every call, so most single layers get none."""
    if compat.is_scripted(module) or compat.may_be_fused(module, ever=True):
        return
    for child in children_of(module):
        if id(child) not in seen:
            seen.add(id(child))
            has_forward = inspect.getattr_static(child, "forward") is not nn.Module.forward
            if has_forward and compat.compiled_original(child) is None and _may_be_entered(child, module, depth):
                yield child
            yield from _entrances(child, depth + has_forward, seen)


def _may_be_entered(module: nn.Module, parent: nn.Module, depth: int) -> bool:
    if isinstance(module, _ANYWHERE):
        return True
    if not has_weights(module):
        return depth == 0 and not isinstance(parent, nn.Sequential)
    is_near = depth == 0 or (depth < _NEAR and not isinstance(parent, nn.Sequential))
    return is_near or bool(children_of(module))


def attach(root: nn.Module, reporter: Reporter) -> None:
    """The latest guard of a module is the one that counts."""
    forget_an_interrupted_call()
    for module in modules_of(root):
        for earlier in hooks_on(module):
            if isinstance(earlier, Entry):
                earlier.remove()
    blocks = [child for child in children_of(root) if children_of(child)]
    staying = {id(root), *(id(block) for block in blocks if not isinstance(block, nn.Sequential))}
    for module in (root, *_entrances(root, 0, {id(root)})):
        Entry(module, reporter, stays=id(module) in staying)


def detach(reporter: Reporter) -> None:
    record.forget(reporter)
    forget_an_interrupted_call()
    for entry in list(compiled.entries.values()):
        if entry.reporter is reporter:
            entry.remove()
