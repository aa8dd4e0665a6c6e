"""A drop-in PyTorch DataLoader that names the sample, file, transform or layer at fault.

The exceptions are defined in this file, because a traceback names a class by its module, and should say
`safeloader.SampleError`. To set `__module__` instead would hide their source from `inspect`. They come before the
imports, since the rest of the package raises them. It takes them from `_core/errors.py`, which has their logic.
"""

from __future__ import annotations

import typing as _typing


class SafeLoaderError(RuntimeError):
    """Something is wrong with the data or with how the model reads it. `.finding` says what.

    It is the base of `SampleError` and `BatchAxisError`.
    """

    def __init__(self, finding: Finding | str) -> None:
        self.args = (str(finding),)
        self.finding = _errors.as_finding(finding)

    @property
    def index(self) -> _typing.Any:
        """The key of the sample at fault, or None if it is not known."""
        return self.finding.index

    @property
    def file(self) -> str | None:
        """The file of the sample at fault, or None if it is not known."""
        return self.finding.file

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[_typing.Any, ...]:
        return type(self), (_errors.picklable_finding(self.finding),)


class SampleError(SafeLoaderError):
    """A sample, a batch or a worker failed. After a `load` fault it is also of the original exception's class."""

    _original: _errors.OriginalError | None = None

    def __reduce__(self) -> tuple[_typing.Any, ...]:
        return _errors.sample_error, (_errors.picklable_finding(self.finding), self._original)


class BatchAxisError(SafeLoaderError):
    """The model reads the batch axis as something else."""


class SchemaError(ValueError):
    """The schema itself is malformed."""


class SafeLoaderWarning(UserWarning):
    """Something is suspicious, or was wrong and did not stop the run. `.finding` says what."""

    def __init__(self, finding: Finding | str) -> None:
        super().__init__(str(finding))
        self.finding = _errors.as_finding(finding)

    def __reduce__(self) -> tuple[_typing.Any, ...]:
        return type(self), (_errors.picklable_finding(self.finding),)


# ruff: noqa: E402
from . import kinds
from ._core import errors as _errors
from ._core.findings import Finding
from ._core.version import VERSION
from ._guard.api import Guard, explain, guard
from ._loader.api import SafeDataLoader, safe_collate, wrap
from ._report.exclude import exclude
from ._report.report import Report
from ._scan.api import scan
from ._schema.api import Schema

if _typing.TYPE_CHECKING:
    from ._profile.api import profile
    from ._show.api import show
else:

    def __getattr__(name: str) -> _typing.Any:
        """Import `show` or `profile` when it is first asked for, so that training does not pay for it."""
        if name == "show":
            from ._show.api import show

            return show
        if name == "profile":
            from ._profile.api import profile

            return profile
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), "profile", "show"]


__version__ = VERSION

__all__ = [
    "BatchAxisError",
    "Finding",
    "Guard",
    "Report",
    "SafeDataLoader",
    "SafeLoaderError",
    "SafeLoaderWarning",
    "SampleError",
    "Schema",
    "SchemaError",
    "exclude",
    "explain",
    "guard",
    "kinds",
    "profile",
    "safe_collate",
    "scan",
    "show",
    "wrap",
]
