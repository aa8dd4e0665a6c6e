"""Which variables of a generator say something about the sample that it is yielding."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import os
import queue
import tarfile
import zipfile
from collections.abc import Mapping
from types import CodeType
from typing import Any

from torch.utils.data import IterableDataset

from . import sources
from .sources import Source

_SCALARS = (str, int, float, os.PathLike)


@functools.lru_cache(maxsize=64)
def _current_names(code: CodeType) -> frozenset[str] | None:
    """The arguments, and what is assigned in a loop that yields. None if a value is held over for the next turn."""
    steps = list(dis.get_instructions(code))
    yields = [step.offset for step in steps if step.opname == "YIELD_VALUE"]
    jumps = [(step.argval, step.offset) for step in steps if step.opcode in (*dis.hasjrel, *dis.hasjabs)]
    starts = {step.offset for step in steps if step.opname == "FOR_ITER"}
    loops = [(first, last) for first, last in jumps if any(first <= offset <= last for offset in yields)]
    loops = [loop for loop in loops if loop[0] in starts] or loops  # exception handlers jump backwards too
    arguments = inspect.getargs(code)
    names = {*arguments.args, *filter(None, (arguments.varargs, arguments.varkw))}
    for before, step in itertools.pairwise(steps):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and any(a <= step.offset <= b for a, b in loops):
            if before.opname.startswith("LOAD_FAST") and step.offset > yields[0]:
                return None
            names.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return frozenset(names)


def _is_buffer(value: Any, local: bool) -> bool:
    if isinstance(value, dict):
        key, first = next(iter(value.items()), ("", ""))
        return local and not isinstance(first, _SCALARS) and (not isinstance(key, str) or bool(sources.existing(key)))
    if not isinstance(value, (list, collections.deque)):
        return isinstance(value, queue.Queue)
    first = value[0] if value else None
    names = isinstance(first, (os.PathLike, tarfile.TarInfo, zipfile.ZipInfo)) or sources.existing(first)
    is_stage = callable(first) or isinstance(first, IterableDataset)
    return not names and not is_stage and (local or not isinstance(first, _SCALARS))


def buffers(values: Mapping[str, Any]) -> bool:
    """True if the variables include what may be a shuffle buffer: their files then say nothing of a sample."""
    held = getattr(values.get("self"), "__dict__", {}).values()
    return any(_is_buffer(value, True) for value in values.values()) or any(_is_buffer(value, False) for value in held)


def keyed_sources(values: Mapping[str, Any]) -> list[Source]:
    return list(dict.fromkeys(source for value in values.values() if (source := sources.keyed_source(value))))


def current_sources(code: CodeType, values: Mapping[str, Any]) -> list[Source]:
    """A path or a closed file that is left over from before the loop, such as a vocabulary's, is no evidence."""
    if keyed := keyed_sources(values):
        # Beside a sample that carries its key, a list of strings is a list of field names and no shuffle buffer.
        names = {name for name, value in values.items() if type(value) is list and value and type(value[0]) is str}
        return [] if buffers({name: values[name] for name in values.keys() - names}) else keyed
    current = _current_names(code)
    if current is None or buffers(values):
        return []
    is_open = [
        not (isinstance(v, (str, bytes, os.PathLike)) or getattr(v, "closed", 0) is True) for v in values.values()
    ]
    return sources.sources_in(value for (name, value), live in zip(values.items(), is_open) if live or name in current)
