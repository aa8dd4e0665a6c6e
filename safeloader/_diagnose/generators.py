"""The file behind a stream's exception, from the frames of its traceback.

A generator's variables may be about another sample, or be left over from before its loop. So a file that they name
counts only if its data is what the failing code has in hand, or it is one of the stream's list of files.
"""

from __future__ import annotations

import collections
import inspect
import io
import itertools
import os
import queue
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from .._core.fields import ARRAYS
from . import contents, sources
from .sources import Source
from .tables import shard_in

_SCALARS = (str, int, float, os.PathLike)
_SHORTEST_LINE = 4  # a shorter text may be in any file


def failing_file(error: BaseException) -> tuple[list[Source], Source | None]:
    """The files that the failing frames hold, and the one that the failing sample is from, if that is certain."""
    found: list[Source] = []
    variables: list[Any] = []
    passed: list[Source] = []
    for frame in sources.frames_of(error):
        values = frame.f_locals
        if shard := shard_in(frame.f_code, values):
            return [shard], shard
        if sources.is_listing(frame):
            continue
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            if keyed := _keyed_sources(values):
                return keyed, _only(keyed)
            if _has_a_buffer(values):
                break
            variables += values.values()
        elif not variables and not passed:
            passed = sources.sources_in(sources.arguments(frame))
        found += sources.sources_in(values.values())
    found = sources.narrowest(found)
    if given := _only(passed):
        return found, _only([source for source in found if sources.same_file(source.path, given.path)])
    arguments = sources.failing_arguments(error)
    if chosen := _only([source for source in found if _is_in_hand(source, arguments)]):
        return found, chosen
    return found, _only([source for source in found if _is_current(source, variables)])


def _only(found: Sequence[Source]) -> Source | None:
    return found[0] if len(found) == 1 else None


def _keyed_sources(values: Mapping[str, Any]) -> list[Source]:
    keyed = map(sources.keyed_source, values.values())
    return list(dict.fromkeys(filter(None, keyed)))


def _is_in_hand(source: Source, values: Sequence[Any]) -> bool:
    """True if one of the values is the file's array, or some of its bytes or text."""
    if not contents.is_text(source.path) and (held := contents.arrays_of(source.path)):
        arrays = contents.arrays_in(values)
        if any(contents.is_same_data(array, other) for array in held for other in arrays):
            return True
    for value in values:
        if isinstance(value, io.BytesIO) and not value.closed:
            value = value.getvalue()
        if isinstance(value, (str, bytes)) and len(value) >= _SHORTEST_LINE and contents.contains(source.path, value):
            return True
    return False


def _is_current(source: Source, variables: Sequence[Any]) -> bool:
    """True if the generator's variables show that this is the file whose sample it is making."""
    if source.member is not None:
        return True
    if not contents.is_text(source.path) and contents.arrays_of(source.path):
        return _is_in_hand(source, variables) and not _has_two_samples(variables)
    return _is_listed(source, variables) or _is_in_hand(source, variables)


def _has_two_samples(variables: Sequence[Any]) -> bool:
    """True if two arrays are of one sort, as in a generator that yields the sample that it read before."""
    arrays = {id(value): value for value in variables if isinstance(value, ARRAYS) and value.ndim}
    sorts = [(type(array), array.dtype, array.shape) for array in arrays.values()]
    return len(set(sorts)) < len(sorts)


def _is_listed(source: Source, variables: Sequence[Any]) -> bool:
    """True for one of a list of files that the generator or its dataset holds."""
    attributes = [vars(value).values() for value in variables if isinstance(value, IterableDataset)]
    for value in itertools.chain(variables, *attributes):
        if not isinstance(value, (list, tuple)):
            continue
        if any(isinstance(item, (str, os.PathLike)) and os.fspath(item) == source.path for item in value):
            return True
    return False


def _has_a_buffer(values: Mapping[str, Any]) -> bool:
    """True if the variables include what may be a shuffle buffer: their files then say nothing of a sample."""
    if any(_is_buffer(value, is_local=True) for value in values.values()):
        return True
    attributes = getattr(values.get("self"), "__dict__", {})
    return any(_is_buffer(value, is_local=False) for value in attributes.values())


def _is_buffer(value: Any, is_local: bool) -> bool:
    if isinstance(value, dict):
        key, first = next(iter(value.items()), ("", ""))
        is_a_record = isinstance(key, str) and not sources.existing(key)
        return is_local and not isinstance(first, _SCALARS) and not is_a_record
    if not isinstance(value, (list, collections.deque)):
        return isinstance(value, queue.Queue)
    first = value[0] if value else None
    if isinstance(first, (os.PathLike, tarfile.TarInfo, zipfile.ZipInfo)) or sources.existing(first):
        return False
    if callable(first) or isinstance(first, IterableDataset):
        return False
    return is_local or not isinstance(first, _SCALARS)
