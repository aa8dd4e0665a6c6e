"""`guard` and its handle."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn
from typing_extensions import Self

from .. import _log
from .._findings import Finding
from .._messages import brief
from .._options import read_ignore, read_mode
from . import compat, compiled, entry
from .reporter import Reporter


class Guard:
    """The handle that `guard` returns. As a context manager, it removes the guard on the way out."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    @property
    def findings(self) -> list[Finding]:
        return self._reporter.findings

    def remove(self) -> None:
        entry.detach(self._reporter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(_NOT_THE_MODEL)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a guard handle has no {name!r}. {_NOT_THE_MODEL}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a model may keep its own handle, and its copies are not guarded


_NOT_THE_MODEL = (
    "guard returns a handle, not the model: write `guard(model)`, not `model = guard(model)`, then call model(x)"
)


def guard(
    module: nn.Module, *, batch_size: int | None = None, mode: str | None = None, ignore: str | Iterable[str] = ()
) -> Guard:
    """Report the layer of a model or loss that reads the batch axis as something else. The module is guarded in place.

    Args:
        batch_size: The batch size, for inputs that no `SafeDataLoader` has yielded.
        mode: `"strict"`, `"warn"` or `"off"`. By default `SAFELOADER_MODE`, else strict.
        ignore: The id of a check to switch off, or several.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"guard takes an nn.Module, such as a model or nn.MSELoss(), not {brief(module)}")
    if batch_size is not None and (
        isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or batch_size < 1
    ):
        raise ValueError(f"batch_size must be a positive int or None, not {brief(batch_size)}")
    original = compat.compiled_original(module)
    module = original if original is not None else module
    reporter = Reporter(module, batch_size, read_mode(mode), read_ignore(ignore))
    if reporter.mode != "off":
        _log.start(reporter.log)
    earlier = getattr(vars(module).get(compat.CALL_SLOT), "reporter", None)
    if earlier is not None and earlier.root() is module:
        entry.detach(earlier)
    if reporter.mode != "off":
        compiled.define_op()
        compat.hide_from_torchscript()
        entry.attach(module, reporter, replace=True)
    return Guard(reporter)
