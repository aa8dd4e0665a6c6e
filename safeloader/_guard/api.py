"""The public functions `guard` and `explain`, and the handle that `guard` returns.

The rest of the guard uses private names of torch, which a torch that only loads data need not have. So this module
imports it inside its functions, and `import safeloader` does not.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn
from typing_extensions import Self

from .._core import history, log
from .._core.boundary import Boundary, not_checked
from .._core.checks import Check, read_check_ids
from .._core.errors import warn
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Mode, Options, read_log_path, read_mode
from .._core.text import brief

_NOT_THE_MODEL = (
    "guard returns a handle, not the model: write `guard(model)`, not `model = guard(model)`, then call model(x)"
)


# Given `n` and a dataset or None, it returns the hardest samples, and the warning that goes with them if there is one.
_Ranker = Callable[[int, Any], tuple[list[Finding], Finding | None]]


def _no_ranker(reason: str, *advice: str) -> _Ranker:
    warning = not_checked(f"hardest() ranks no samples: {reason}", *advice)
    return lambda n, dataset: ([], warning)


_NOT_ASKED = _no_ranker("this guard does not track them", "train under guard(model, track_samples=True)")
_MODE_IS_OFF = _no_ranker('the mode is "off"', 'train with mode="warn" or "strict", and see to SAFELOADER_MODE')
_CANNOT_RUN = _no_ranker("the guard could not run")


class Guard:
    """The handle that `guard` returns. As a context manager, it removes the guard on the way out.

    Attributes:
        findings (list[Finding]): What this guard has reported.
    """

    def __init__(
        self, findings: list[Finding], remove: Callable[[], None] = lambda: None, rank: _Ranker = _CANNOT_RUN
    ) -> None:
        self.findings = findings
        self._remove = remove
        self._rank = rank

    def hardest(self, n: int = 20, *, dataset: Any = None) -> list[Finding]:
        """Return the `n` training samples that the model fits worst, worst first. It needs `track_samples=True`.

        They are worth a look, and need not be wrong. Where no ranking can be trusted, the list is empty and a warning
        says why. In a distributed run it holds this rank's samples. On a GPU, the call waits for the device.
        It also works after `remove`.

        Args:
            n: How many to return. Each is a `Finding` with a `score` and `seen`.
            dataset: For a model that has trained on several, the one to rank. By default that with the most training.
        """
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 0:
            raise ValueError(f"n is the number of samples to return, an int of 0 or more, not {brief(n)}")
        findings, warning = self._rank(int(n), dataset)
        if warning is not None:
            warn(warning)
        return findings

    def remove(self) -> None:
        """Take the guard's hooks off the module. Its findings and its hardest samples stay."""
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a model may keep its own handle, and its copies are not guarded

    if not TYPE_CHECKING:  # A type checker that saw these would allow every attribute, and a call.

        def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
            raise TypeError(_NOT_THE_MODEL)

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a guard handle has no {name!r}. {_NOT_THE_MODEL}")


def guard(
    module: nn.Module,
    *,
    batch_size: int | None = None,
    mode: Mode | None = None,
    ignore: str | Iterable[str] = (),
    enforce: str | Iterable[str] = (),
    track_samples: bool = False,
) -> Guard:
    """Report the layer of a model or loss that misreads the batch, and the sample behind a failing step.

    The module is guarded in place. The result is a handle, and not the model.

    Args:
        module: A model or a loss.
        batch_size: The batch size, for inputs that no `SafeDataLoader` has yielded.
        mode: `"strict"`, `"warn"` or `"off"`. By default `SAFELOADER_MODE`, else strict.
        ignore: The id of one of the guard's checks to switch off, or several. An id of the loader's raises
            `ValueError`.
        enforce: The id of one of the guard's warnings to treat as an error, or several.
        track_samples: Score each training sample for `Guard.hardest`, and warn of a spike of the loss.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"guard takes an nn.Module, such as a model or nn.MSELoss(), not {brief(module)}")
    if batch_size is not None and not _is_positive_int(batch_size):
        raise ValueError(f"batch_size must be a positive int or None, not {brief(batch_size)}")
    if not isinstance(track_samples, bool):
        raise ValueError(f"track_samples must be True or False, not {brief(track_samples)}")

    boundary = Boundary()
    checks = _import_the_checks(boundary)
    options = Options(
        read_mode(mode),
        ignore=_read_ids("ignore", ignore, checks),
        enforce=_read_ids("enforce", enforce, checks),
        log=read_log_path(),
    )
    if options.mode != "off":
        log.start(options.log)
    if checks is not None:
        with boundary.around("the guard"):
            return _install(module, batch_size, options, checks, track_samples)

    # The guard cannot run here. The program goes on without it, and is told so.
    journal = Journal()
    if options.mode != "off":
        for finding in boundary.take():
            journal.warn_once(finding, options)
    return Guard(journal.findings)


def _is_positive_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def _import_the_checks(boundary: Boundary) -> Sequence[Check] | None:
    """Return the guard's table of checks, or None if this torch lacks something that the guard needs."""
    with boundary.around("the guard"):
        from .table import TABLE

        return TABLE
    return None


def _read_ids(option: str, given: str | Iterable[str] | None, checks: Sequence[Check] | None) -> frozenset[str]:
    """Return the ids in `ignore=` or `enforce=`. With no table to test them against, they are taken as they are."""
    if checks is not None:
        return read_check_ids(option, given, checks)
    if given is None:
        return frozenset()
    if isinstance(given, str):
        return frozenset({given})
    return frozenset(given)


def _install(
    module: nn.Module, batch_size: int | None, options: Options, checks: Sequence[Check], track_samples: bool
) -> Guard:
    """Hook the module, in place of any earlier guard of it. With the mode "off", only remove that one."""
    from . import compat, entry_points
    from .axis import compiled
    from .reporter import Reporter, guards
    from .samples.tracker import SampleTracker
    from .step.explain import install, uninstall

    def remove(reporter: Reporter) -> None:
        entry_points.detach(reporter)
        guards.discard(reporter)
        history.tracks_samples = any(each.tracker is not None for each in guards)
        if not guards:
            history.has_a_guard = False
            history.traced.clear()
            uninstall()
        if reporter.tracker is not None:
            reporter.tracker.stop()

    original = compat.compiled_original(module)
    if original is not None:
        module = original
    reporter = Reporter(module, batch_size, options, checks)
    for earlier in list(guards):
        if earlier.root() is module:
            remove(earlier)
    if options.mode == "off":
        return Guard(reporter.findings, rank=_MODE_IS_OFF)

    rank = _NOT_ASKED
    if track_samples:
        tracker = SampleTracker(reporter)
        reporter.tracker = tracker
        rank = tracker.hardest
        history.tracks_samples = True
    compiled.define_op()
    entry_points.attach(module, reporter)
    guards.add(reporter)
    history.has_a_guard = True
    install()
    return Guard(reporter.findings, lambda: remove(reporter), rank)


def explain(error: BaseException) -> Finding | None:
    """Return the finding behind an exception of a guarded model's training step, or None for any other exception.

    It may run the model again on single samples, and then restores its buffers and the random state.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"explain takes an exception, as in `except Exception as error`, not {brief(error)}")
    if history.has_a_guard:
        from .step import explain

        return explain.explain(error)

    # There is no guard now, but one that has been removed may have left its finding on the exception.
    finding = vars(error).get("finding")
    if isinstance(finding, Finding):
        return finding
    return None
