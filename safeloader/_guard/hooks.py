"""A pair of forward hooks that copies, pickles and TorchScript leave out."""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import compat

# The compiler specialises on a hook's number, and would compile each of a model's identical blocks anew.
ENTRY_KEY, LAYER_KEY = -1, -2
_COPIERS = ("torch.jit", "torch.ao")  # they compile a module's hooks, or move them to the module that replaces it


class Hooks:
    """`before` runs after the module's present pre-hooks, and `after` ahead of its forward hooks."""

    def __init__(self, module: nn.Module, key: int | None = None) -> None:
        # Not the module's own methods: those of a scripted module refuse.
        self._handles = (
            nn.Module.register_forward_pre_hook(module, self.before, with_kwargs=True),
            nn.Module.register_forward_hook(module, self.after, prepend=True, always_call=True),
        )
        for handle in self._handles:
            compat.renumber(handle, handle.id if key is None else key)
        self._filters = [vars(table).get("values") or _CopyFilter(table) for table in compat.hook_tables(module)]
        for each in self._filters:
            each.hidden.update(handle.id for handle in self._handles)

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> Any:
        raise NotImplementedError

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        raise NotImplementedError

    def is_last(self, module: nn.Module) -> bool:
        """Return True if no pre-hook of the program's runs after this one."""
        for key, hook in reversed(list(compat.hook_tables(module)[0].items())):
            if key == self._handles[0].id:
                break
            if not isinstance(getattr(hook, "__self__", None), Hooks):
                return False
        return True

    def goes_last(self, module: nn.Module) -> bool:
        """False if a pre-hook that was added later is still to run in this call. From the next call on, none is."""
        table, key = compat.hook_tables(module)[0], self._handles[0].id
        last = next(reversed(table), key)
        if last != key:
            compat.refill(table, sorted(table.items(), key=lambda item: item[0] == key))
        return bool(last == key)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for each in self._filters:
            each.forget({handle.id for handle in self._handles})


def hooks_on(module: nn.Module) -> list[Hooks]:
    owners = [getattr(hook, "__self__", None) for _, hook in list(compat.hook_tables(module)[0].items())]
    return [owner for owner in owners if isinstance(owner, Hooks)]


def leaving_error() -> BaseException | None:
    """For `after`: the exception that is leaving the module, but not one that the module's caller is handling."""
    error = sys.exc_info()[1]
    trace = error and error.__traceback__
    return error if trace and trace.tb_frame is sys._getframe(2) else None


class _CopyFilter:
    """It lies on the table of hooks, not on the module: many classes copy or pickle themselves in their own way."""

    def __init__(self, table: Any) -> None:
        self.hidden: set[int] = set()
        self._table = weakref.ref(table)
        vars(table).update(values=self, __reduce_ex__=self._reduce)

    def _shown(self) -> Iterator[tuple[int, Any]]:
        return iter([item for item in (self._table() or {}).items() if item[0] not in self.hidden])

    def __call__(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_COPIERS):
            return dict(self._shown()).values()
        return collections.OrderedDict.values(self._table())  # type: ignore[arg-type]

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, self._shown()

    def forget(self, keys: set[int]) -> None:
        self.hidden -= keys
        if not self.hidden and (table := self._table()) is not None:
            for name in ("values", "__reduce_ex__"):
                vars(table).pop(name, None)
