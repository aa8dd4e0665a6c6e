"""`guard` and its handle."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import nn
from typing_extensions import Self

from .._checks.table import read_ignore
from .._core import history, log
from .._core.boundary import Boundary
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Options, read_log_path, read_mode
from .._core.text import brief


class Guard:
    """The handle that `guard` returns. As a context manager, it removes the guard on the way out."""

    def __init__(self, findings: list[Finding], remove: Callable[[], None] = lambda: None) -> None:
        self.findings, self._remove = findings, remove

    def remove(self) -> None:
        self._remove()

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
    module: nn.Module,
    *,
    batch_size: int | None = None,
    mode: str | None = None,
    ignore: str | Iterable[str] = (),
    enforce: str | Iterable[str] = (),
) -> Guard:
    """Report the layer of a model or loss that misreads the batch, and the sample behind a failing step.

    Args:
        batch_size: The batch size, for inputs that no `SafeDataLoader` has yielded.
        mode: `"strict"`, `"warn"` or `"off"`. By default `SAFELOADER_MODE`, else strict.
        ignore: The id of a check to switch off, or several.
        enforce: The id of a warning to treat as an error, or several.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"guard takes an nn.Module, such as a model or nn.MSELoss(), not {brief(module)}")
    if batch_size is not None and (
        isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or batch_size < 1
    ):
        raise ValueError(f"batch_size must be a positive int or None, not {brief(batch_size)}")
    options = Options(
        read_mode(mode), ignore=read_ignore(ignore), log=read_log_path(), enforce=read_ignore(enforce, "enforce")
    )
    if options.mode != "off":
        log.start(options.log)
    boundary, journal = Boundary(), Journal()
    with boundary.around("the guard"):
        return _install(module, batch_size, options)
    for finding in boundary.take() if options.mode != "off" else ():
        journal.warn_once(finding, options)
    return Guard(journal.findings)


def _install(module: nn.Module, batch_size: int | None, options: Options) -> Guard:
    # These use private names of torch, which a torch that only loads data need not have.
    from . import compat, placing
    from .axis import compiled
    from .reporter import Reporter, guards
    from .step.explain import install, uninstall

    original = compat.compiled_original(module)
    module = original if original is not None else module
    reporter = Reporter(module, batch_size, options)

    def remove(reporter: Reporter) -> None:
        placing.detach(reporter)
        guards.discard(reporter)
        if not guards:
            history.is_read = False
            history.traced.clear()
            uninstall()

    for earlier in [each for each in guards if each.root() is module]:
        remove(earlier)
    if options.mode != "off":
        compiled.define_op()
        placing.attach(module, reporter)
        guards.add(reporter)
        history.is_read = True
        install()
    return Guard(reporter.findings, lambda: remove(reporter))


def explain(error: BaseException) -> Finding | None:
    """The finding behind an exception of a guarded model's training step, or None for any other exception.

    It may run the model again on single samples, and then restores its buffers and the random state.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"explain takes an exception, as in `except Exception as error`, not {brief(error)}")
    if not history.is_read:
        finding = vars(error).get("finding")
        return finding if isinstance(finding, Finding) else None
    from .step import explain

    return explain.explain(error)
