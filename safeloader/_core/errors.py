"""The exceptions and the warning, and how a user's exception crosses a process boundary as data."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import pickle
import re
import sys
import traceback
import warnings
from typing import Any

from .findings import Finding, amend, one_line
from .foreign import may_fail
from .frames import caller_level, is_ours
from .text import brief, clean, error_text


def _as_finding(finding: Finding | str) -> Finding:
    if isinstance(finding, Finding):
        return finding
    # torch rebuilds an exception that escapes from a worker with nothing but its text.
    check = re.search(r"^  check: +(\S+)$", finding, re.MULTILINE)
    headline = re.search(r"^safeloader\.\w+: (.*)$", finding, re.MULTILINE)
    return Finding(check[1] if check else "load", headline[1] if headline else finding)


def _portable(finding: Finding) -> Finding:
    """A sampler may yield any object as an index."""
    with may_fail():
        pickle.dumps(finding.index)
        return finding
    return amend(finding, index=brief(finding.index))


class SafeLoaderError(RuntimeError):
    """Something is wrong with the data or with how the model reads it. `.finding` says what."""

    def __init__(self, finding: Finding | str) -> None:
        self.args = (str(finding),)
        self.finding = _as_finding(finding)

    @property
    def index(self) -> Any:
        return self.finding.index

    @property
    def file(self) -> str | None:
        return self.finding.file

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (_portable(self.finding),)


class SampleError(SafeLoaderError):
    """A sample, a batch or a worker failed. After a `load` fault it is also of the original exception's class."""

    _cause: Cause | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return sample_error, (_portable(self.finding), self._cause)


class BatchAxisError(SafeLoaderError):
    """The model reads the batch axis as something else."""


class SchemaError(ValueError):
    """The schema itself is malformed."""


class SafeLoaderWarning(UserWarning):
    """Something is suspicious, or was wrong and did not stop the run. `.finding` says what."""

    def __init__(self, finding: Finding | str) -> None:
        super().__init__(str(finding))
        self.finding = _as_finding(finding)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (_portable(self.finding),)


class OriginalTraceback(Exception):
    """Stands for an exception from another process as a `__cause__`, so that its traceback is printed."""


for _public in (SafeLoaderError, SampleError, BatchAxisError, SchemaError, SafeLoaderWarning, Finding):
    _public.__module__ = "safeloader"


def warn(finding: Finding, *, briefly: bool = False) -> None:
    warning = SafeLoaderWarning(finding)
    if briefly:
        warning.args = (one_line(finding),)
    warnings.warn(warning, stacklevel=caller_level())


@dataclasses.dataclass
class Cause:
    """A user's exception as plain data. `live` is the exception itself, for as long as it stays in its process."""

    classes: tuple[tuple[str, str], ...]
    attributes: dict[str, bytes]
    trace: str
    live: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException, *, keep_class: bool) -> Cause:
        if not keep_class:
            return cls((), {}, _trace(error), error)
        return cls(_class_names(type(error)), _attributes(error), _trace(error), error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "live": None}

    def bases(self) -> list[Any]:
        if self.live is not None and self.classes:
            return list(type(self.live).__mro__)
        return [_find_class(*name) for name in self.classes]


def _find_class(module: str, name: str) -> Any:
    with may_fail():
        if module not in sys.modules:
            __import__(module)
        return functools.reduce(getattr, name.split("."), sys.modules[module])
    return None


_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2", "name", "path", "encoding", "reason", "msg")


def _attributes(error: BaseException) -> dict[str, bytes]:
    kept = {}
    for name in (*_BUILT_IN_ATTRIBUTES, *vars(error)):
        with may_fail():
            value = getattr(error, name)
            if value is not None and not name.startswith("_") and len(data := pickle.dumps(value)) <= 10_000:
                kept[name] = data
    return kept


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and len(chain) < 4:
        chain.insert(0, error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _trace(error: BaseException) -> str:
    parts = []
    for link in _chain(error):
        frames = [frame for frame in traceback.extract_tb(link.__traceback__, -40) if not is_ours(frame.filename)]
        lines = ["Traceback (most recent call last):", *"".join(traceback.format_list(frames)).splitlines()]
        parts.append("\n".join([*map(clean, lines), error_text(link)]))
    return "\n" + "\n\nwhich led to\n\n".join(parts)


def _prints_safely(error: BaseException) -> bool:
    with may_fail():
        return all(len(text := str(link)) <= 2000 and text.replace("\n", "").isprintable() for link in _chain(error))
    return False


def _class_names(cls: type) -> tuple[tuple[str, str], ...]:
    if cls.__bases__[:1] == (SampleError,) and len(cls.__bases__) == 2:  # from a nested loader
        cls = cls.__bases__[1]
    return tuple((base.__module__, base.__qualname__) for base in cls.__mro__)


@functools.cache
def _picklable(metaclass: type) -> Any:
    """A metaclass whose classes pickle as their recipe. torch's `ExceptionWrapper` pickles an error's class."""
    made = type("CombinedError", (metaclass,), {})
    copyreg.pickle(made, lambda cls: (_class_named, (_class_names(cls),)))
    return made


def _class_named(names: tuple[tuple[str, str], ...]) -> type[SampleError]:
    return type(_blank_error(Cause(names, {}, "")))


@functools.lru_cache(maxsize=256)
def _combined(base: type[Exception]) -> type[SampleError]:
    if issubclass(base, SampleError):
        return base
    body: dict[str, Any] = {"__module__": "safeloader"}
    if hasattr(base, "__getattr__"):  # as HTTPError's, which needs its constructor to have run
        body["__getattr__"] = lambda self, name: object.__getattribute__(self, name)
    if issubclass(base, OSError):
        body["__new__"] = lambda cls, *arguments: OSError.__new__(cls)
    metaclass: Any = type(base)
    return _picklable(metaclass)("SampleError", (SampleError, base), body)  # type: ignore[no-any-return]


def _blank_error(cause: Cause | None) -> SampleError:
    for base in cause.bases() if cause else ():
        # As a StopIteration, the error would end the user's loop in silence.
        if isinstance(base, type) and issubclass(base, Exception) and not issubclass(base, StopIteration):
            with may_fail():
                combined = _combined(base)  # type: ignore[arg-type]
                # The original's constructor may need arguments that we do not have, so it is never run.
                error = combined.__new__(combined)
                error.args = ()
                return error
    return SampleError.__new__(SampleError)


def sample_error(finding: Finding, cause: Cause | None = None) -> SampleError:
    """The error for `finding`, with the class, attributes and traceback of the exception behind it."""
    error = _blank_error(cause)
    if cause is not None:
        for name, data in cause.attributes.items():
            with may_fail():
                setattr(error, name, pickle.loads(data))
        shown = cause.live is not None and _prints_safely(cause.live)
        BaseException.__setattr__(error, "__cause__", cause.live if shown else OriginalTraceback(cause.trace))
    if isinstance(error, SyntaxError):  # tracebacks print this in place of the message
        error.msg = str(finding)
    error.args, error.finding, error._cause = (str(finding),), finding, cause
    return error
