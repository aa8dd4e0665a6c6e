"""A pair of forward hooks that copies, pickles and TorchScript leave out."""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import compat

# Our hooks have fixed keys in torch's tables. The compiler specialises on a hook's key, and would otherwise compile
# each of a model's identical blocks anew.
ENTRY_KEY = -1
LAYER_KEY = -2

_COPYING_PACKAGES = ("torch.jit", "torch.ao")  # they compile a module's hooks, or move them to its replacement


class Hooks:
    """The base of our hooks. `before` runs after the module's pre-hooks, and `after` ahead of its forward hooks."""

    def __init__(self, module: nn.Module, key: int | None = None) -> None:
        # These are not called as the module's own methods, since those of a scripted module refuse.
        self._pre_hook = nn.Module.register_forward_pre_hook(module, self.before, with_kwargs=True)
        self._hook = nn.Module.register_forward_hook(module, self.after, prepend=True, always_call=True)
        for handle in (self._pre_hook, self._hook):
            compat.renumber(handle, handle.id if key is None else key)
        self._filters = [_CopyFilter.of(table) for table in compat.hook_tables(module)]
        for copy_filter in self._filters:
            copy_filter.hidden.update((self._pre_hook.id, self._hook.id))

    def before(self, module: nn.Module, arguments: Any, options: Any = None) -> Any:
        """The forward pre-hook. torch leaves `options` out if another thread is just adding or removing the hook."""
        raise NotImplementedError

    def after(self, module: nn.Module, arguments: Any, result: Any) -> None:
        """The forward hook. It also runs when the module raises."""
        raise NotImplementedError

    def is_last(self, module: nn.Module) -> bool:
        """Return True if no pre-hook of the program's runs after this one."""
        for key, hook in reversed(list(compat.pre_hooks(module).items())):
            if key == self._pre_hook.id:
                break
            if _owner_of(hook) is None:
                return False
        return True

    def move_last(self, module: nn.Module) -> bool:
        """Make this the last pre-hook, from the next call on. Return True if it is the last in this call too."""
        table = compat.pre_hooks(module)
        key = self._pre_hook.id
        if next(reversed(table), key) == key:
            return True
        compat.refill(table, sorted(table.items(), key=lambda item: item[0] == key))
        return False

    def remove(self) -> None:
        self._pre_hook.remove()
        self._hook.remove()
        for copy_filter in self._filters:
            copy_filter.forget({self._pre_hook.id, self._hook.id})


def hooks_on(module: nn.Module) -> list[Hooks]:
    """Return those of our hooks that a module has."""
    owners = [_owner_of(hook) for _, hook in list(compat.pre_hooks(module).items())]
    return [owner for owner in owners if owner is not None]


def _owner_of(hook: Any) -> Hooks | None:
    """Return the `Hooks` whose method a hook is, or None if it is the program's."""
    owner = getattr(hook, "__self__", None)
    if isinstance(owner, Hooks):
        return owner
    return None


def leaving_error() -> BaseException | None:
    """Return the exception that is leaving the module, but not one that the module's caller is handling.

    It must be called by `after` itself, since it looks for the frame of torch's that has called that.
    """
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None:
        return None
    if error.__traceback__.tb_frame is not sys._getframe(2):
        return None
    return error


class _CopyFilter:
    """Hides our hooks in one of a module's tables of hooks from whatever copies the table.

    It lies on the table and not on the module, because many classes copy or pickle themselves in their own way. It
    takes the place of the table's `__reduce_ex__` for `copy` and `pickle`, and of its `values` for torch's converters.
    """

    def __init__(self, table: Any) -> None:
        self.hidden: set[int] = set()
        self._table = weakref.ref(table)
        vars(table).update(values=self, __reduce_ex__=self._reduce)

    @classmethod
    def of(cls, table: Any) -> _CopyFilter:
        """Return the filter of a table, and give it one if it has none."""
        copy_filter: _CopyFilter | None = vars(table).get("values")
        if copy_filter is None:
            return cls(table)
        return copy_filter

    def __call__(self) -> Any:
        """Return the table's `values()`. torch runs the hooks from those too, so it matters who asks."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(_COPYING_PACKAGES):
            return dict(self._shown()).values()
        return collections.OrderedDict.values(self._table())  # type: ignore[arg-type]

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, self._shown()

    def _shown(self) -> Iterator[tuple[int, Any]]:
        """Return the keys and hooks that are not ours."""
        table = self._table()
        if table is None:
            return iter([])
        return iter([(key, hook) for key, hook in table.items() if key not in self.hidden])

    def forget(self, keys: set[int]) -> None:
        """Stop hiding these keys. With none left, the table is as it was before."""
        self.hidden -= keys
        table = self._table()
        if table is not None and not self.hidden:
            vars(table).pop("values", None)
            vars(table).pop("__reduce_ex__", None)
