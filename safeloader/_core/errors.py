"""How a finding becomes a warning or an error, and how a user's exception crosses a process boundary as data.

The public classes are defined in `safeloader/__init__.py`, which says why. Only this module imports from there.
"""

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

from .. import BatchAxisError as BatchAxisError
from .. import SafeLoaderError as SafeLoaderError
from .. import SafeLoaderWarning as SafeLoaderWarning
from .. import SampleError as SampleError
from .. import SchemaError as SchemaError
from .findings import Finding, amend, one_line
from .frames import caller_level, is_ours
from .text import brief, clean, error_text
from .user_code import may_fail

# These are not in an exception's `__dict__`.
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2", "name", "path", "encoding", "reason", "msg")
_LARGEST_ATTRIBUTE = 10_000  # bytes, once pickled
_LONGEST_CHAIN = 4
_LONGEST_MESSAGE = 2000
_MOST_FRAMES = 40

_ClassNames = tuple[tuple[str, str], ...]  # the module and the qualified name of a class, and of each of its bases


def as_finding(given: Finding | str) -> Finding:
    """Return the finding for the argument of an exception or a warning.

    It is text where torch has rebuilt an exception that escaped from a worker, with nothing but its traceback.
    """
    if isinstance(given, Finding):
        return given
    check = re.search(r"^  check: +(\S+)$", given, re.MULTILINE)
    headline = re.search(r"^safeloader\.\w+: (.*)$", given, re.MULTILINE)
    finding = Finding("load", given)
    if check:
        finding = amend(finding, check=check[1])
    if headline:
        finding = amend(finding, problem=headline[1])
    return finding


def picklable_finding(finding: Finding) -> Finding:
    """Return the finding, with its index as text if that does not pickle."""
    with may_fail():  # A sampler may yield any object as an index.
        pickle.dumps(finding.index)
        return finding
    return amend(finding, index=brief(finding.index))


def warn(finding: Finding, *, briefly: bool = False) -> None:
    """Issue a finding as a warning that points at the user's code. Given `briefly`, its text is one line."""
    warning = SafeLoaderWarning(finding)
    if briefly:
        warning.args = (one_line(finding),)
    warnings.warn(warning, stacklevel=caller_level())


class OriginalTraceback(Exception):
    """The `__cause__` that stands for an exception from another process, so that its traceback is printed."""


@dataclasses.dataclass
class OriginalError:
    """A user's exception as plain data, which can be pickled even where the exception cannot."""

    classes: _ClassNames
    attributes: dict[str, bytes]  # each pickled on its own, so that one that fails to load spares the rest
    trace: str
    live: BaseException | None = None  # the exception itself, for as long as this stays in its process

    @classmethod
    def of(cls, error: BaseException, *, keep_class: bool) -> OriginalError:
        """Record an exception. With `keep_class`, the user's `except` clause for it will catch our error too."""
        if not keep_class:
            return cls((), {}, _traceback_text(error), error)
        return cls(_class_names(type(error)), _pickled_attributes(error), _traceback_text(error), error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "live": None}

    def bases(self) -> list[Any]:
        """Return the exception's class and its bases, with None for each that this process does not have."""
        if self.live is not None and self.classes:
            return list(type(self.live).__mro__)
        return [_find_class(module, name) for module, name in self.classes]


def sample_error(finding: Finding, original: OriginalError | None = None) -> SampleError:
    """Return the error for `finding`, with the class, attributes and traceback of the exception behind it."""
    error = _blank_error(original)
    if original is not None:
        for name, data in original.attributes.items():
            with may_fail():  # The user's value may not unpickle here, or the attribute may be read-only.
                setattr(error, name, pickle.loads(data))
        BaseException.__setattr__(error, "__cause__", _shown_as_cause(original))
    if isinstance(error, SyntaxError):  # Tracebacks print this in place of the message.
        error.msg = str(finding)
    error.args = (str(finding),)
    error.finding = finding
    error._original = original
    return error


def _shown_as_cause(original: OriginalError) -> BaseException:
    if original.live is not None and _prints_safely(original.live):
        return original.live
    return OriginalTraceback(original.trace)


def _prints_safely(error: BaseException) -> bool:
    """Return True if no message in the exception's chain would flood or drive a terminal."""
    for link in _printed_chain(error):
        text = None
        with may_fail():  # The user's `__str__` may raise.
            text = str(link)
        if text is None or len(text) > _LONGEST_MESSAGE or not text.replace("\n", "").isprintable():
            return False
    return True


def _printed_chain(error: BaseException) -> list[BaseException]:
    """Return the last few exceptions that Python would print for this one, in that order."""
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        earlier = chain[0].__cause__
        if earlier is None and not chain[0].__suppress_context__:
            earlier = chain[0].__context__
        if earlier is None:
            break
        chain.insert(0, earlier)
    return chain


def _traceback_text(error: BaseException) -> str:
    """Return the tracebacks of an exception and its causes, without our own frames, and safe to print."""
    parts = []
    for link in _printed_chain(error):
        frames = traceback.extract_tb(link.__traceback__, -_MOST_FRAMES)
        theirs = [frame for frame in frames if not is_ours(frame.filename)]
        lines = "".join(traceback.format_list(theirs)).splitlines()
        parts.append("\n".join(["Traceback (most recent call last):", *map(clean, lines), error_text(link)]))
    return "\n" + "\n\nwhich led to\n\n".join(parts)


def _pickled_attributes(error: BaseException) -> dict[str, bytes]:
    """Return the exception's public attributes that are set, and that pickle to a small size."""
    kept = {}
    for name in (*_BUILT_IN_ATTRIBUTES, *vars(error)):
        with may_fail():  # The user's exception may hold anything, or have a property that raises.
            value = getattr(error, name, None)
            if value is None or name.startswith("_"):
                continue
            data = pickle.dumps(value)
            if len(data) <= _LARGEST_ATTRIBUTE:
                kept[name] = data
    return kept


def _class_names(cls: type) -> _ClassNames:
    """Return the names of a class and its bases. One of ours, as from a nested loader, stands for the user's."""
    is_combined = len(cls.__bases__) == 2 and cls.__bases__[0] is SampleError
    if is_combined:
        cls = cls.__bases__[1]
    return tuple((base.__module__, base.__qualname__) for base in cls.__mro__)


def _find_class(module: str, name: str) -> Any:
    with may_fail():  # The user's module may not import here, or the class may be local to a function.
        if module not in sys.modules:
            __import__(module)
        return functools.reduce(getattr, name.split("."), sys.modules[module])
    return None


def _blank_error(original: OriginalError | None) -> SampleError:
    """Return an empty `SampleError` that is also of the nearest of the original's classes that allows it."""
    if original is None:
        return SampleError.__new__(SampleError)
    for base in filter(_may_be_a_base, original.bases()):
        with may_fail():  # The user's class may refuse to be subclassed.
            combined = _combined_class(base)
            # Its constructor may need arguments that we do not have, so it is never run.
            error = combined.__new__(combined)
            error.args = ()
            return error
    return SampleError.__new__(SampleError)


def _may_be_a_base(cls: Any) -> bool:
    # As a StopIteration, the error would end the user's loop in silence.
    return isinstance(cls, type) and issubclass(cls, Exception) and not issubclass(cls, StopIteration)


@functools.lru_cache(maxsize=256)
def _combined_class(base: type[Exception]) -> type[SampleError]:
    """Return a class that is both a `SampleError` and a `base`, and that a traceback prints as the former."""
    if issubclass(base, SampleError):
        return base
    body: dict[str, Any] = {"__module__": SampleError.__module__}
    if hasattr(base, "__getattr__"):  # That of `HTTPError`, for one, needs its constructor to have run.
        body["__getattr__"] = lambda self, name: object.__getattribute__(self, name)
    if issubclass(base, OSError):
        body["__new__"] = lambda cls, *arguments: OSError.__new__(cls)
    metaclass: Any = type(base)
    return _picklable_metaclass(metaclass)("SampleError", (SampleError, base), body)  # type: ignore[no-any-return]


@functools.cache
def _picklable_metaclass(metaclass: type) -> Any:
    """Return a metaclass whose classes pickle by their bases' names. torch pickles the class of a worker's error."""
    made = type("CombinedError", (metaclass,), {})
    copyreg.pickle(made, lambda cls: (_class_named, (_class_names(cls),)))
    return made


def _class_named(names: _ClassNames) -> type[SampleError]:
    """Make a combined class again when it is unpickled."""
    return type(_blank_error(OriginalError(names, {}, "")))
