"""Finding the file behind a stream's exception, from the frames of its traceback.

A generator's variables may be about another sample, or be left over from before its loop. So a file that they name
counts only if its data is what the failing code has in hand, or it is one of the stream's list of files.
"""

from __future__ import annotations

import collections
import io
import itertools
import os
import queue
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from .._core.evidence import Evidence, Source
from .._core.fields import ARRAYS
from . import contents, files, sources
from .contents import Array

_SCALARS = (str, int, float, os.PathLike)
_SHORTEST_LINE = 4  # a shorter text may be in any file


def find_evidence(error: BaseException) -> Evidence:
    """Return what the frames of a stream's exception show about the failing sample's file."""
    held, certain = _failing_file(error)
    if certain is not None:
        return Evidence("frames", certain, held)

    decoded = files.being_decoded(error, held)
    if decoded is not None:
        return Evidence("decoding", decoded, held)
    return Evidence(read=held)


def _failing_file(error: BaseException) -> tuple[list[Source], Source | None]:
    """Return the files that the failing frames hold, and the one that the sample is from, if that is certain."""
    held: list[Source] = []
    generator_variables: list[Any] = []
    passed: list[Source] = []  # to the innermost call that was given any, below the first generator
    for frame in sources.frames_of(error):
        shards = _shards_in(frame)
        if shards:
            return shards, sources.only(shards)
        if sources.lists_files(frame):
            continue

        variables = frame.f_locals
        if sources.is_generator(frame):
            if _has_a_buffer(variables):
                break
            generator_variables += variables.values()
        elif not generator_variables and not passed:
            passed = sources.sources_in(sources.arguments(frame))
        held += sources.sources_in(variables.values())
    held = sources.narrowest(held)

    if len(passed) == 1:
        return held, sources.only(sources.within(held, passed[0].path))

    arguments = sources.failing_arguments(error)
    in_hand = [source for source in held if _is_in_hand(source, arguments)]
    if len(in_hand) == 1:
        return held, in_hand[0]

    current = [source for source in held if _is_current(source, generator_variables)]
    return held, sources.only(current)


def _shards_in(frame: FrameType) -> list[Source]:
    """Return the shards that a frame is at, where Hugging Face's `datasets` or webdataset makes that known."""
    code = frame.f_code
    is_a_builder = code.co_name in ("_generate_tables", "_generate_examples") and "packaged_modules" in code.co_filename
    if is_a_builder and isinstance(frame.f_locals.get("file"), str):
        # A builder of `datasets` names a compressed file as `gzip://inner::outer`.
        outer = str(frame.f_locals["file"]).rpartition("::")[2]
        return [Source(outer)]

    if not sources.is_generator(frame) or sources.lists_files(frame):
        return []
    keyed = map(sources.keyed_source, frame.f_locals.values())
    return list(dict.fromkeys(filter(None, keyed)))


def _binary_arrays_of(source: Source) -> list[Array]:
    if contents.is_text(source.path):
        return []
    return contents.arrays_of(source.path)


def _is_in_hand(source: Source, values: Sequence[Any]) -> bool:
    """Return True if one of the values is the file's array, or some of its bytes or text."""
    stored = _binary_arrays_of(source)
    if stored and contents.share_data(stored, contents.arrays_in(values)):
        return True

    for value in values:
        if isinstance(value, io.BytesIO) and not value.closed:
            value = value.getvalue()
        if isinstance(value, (str, bytes)) and len(value) >= _SHORTEST_LINE:
            if contents.contains(source.path, value):
                return True
    return False


def _is_current(source: Source, variables: Sequence[Any]) -> bool:
    """Return True if the generator's variables show that this is the file whose sample it is making."""
    if source.member is not None:
        return True
    if _binary_arrays_of(source):
        return _is_in_hand(source, variables) and not _has_two_samples(variables)
    return _is_listed(source, variables) or _is_in_hand(source, variables)


def _has_two_samples(variables: Sequence[Any]) -> bool:
    """Return True if two arrays are of one sort, as in a generator that yields the sample that it read before."""
    arrays = {id(value): value for value in variables if isinstance(value, ARRAYS) and value.ndim}
    sorts = {(type(array), array.dtype, array.shape) for array in arrays.values()}
    return len(sorts) < len(arrays)


def _is_listed(source: Source, variables: Sequence[Any]) -> bool:
    """Return True for one of a list of files that the generator or its dataset holds."""
    attributes = [vars(value).values() for value in variables if isinstance(value, IterableDataset)]
    for value in itertools.chain(variables, *attributes):
        if not isinstance(value, (list, tuple)):
            continue
        paths = (os.fspath(item) for item in value if isinstance(item, (str, os.PathLike)))
        if source.path in paths:
            return True
    return False


def _has_a_buffer(variables: Mapping[str, Any]) -> bool:
    """Return True if a generator may have a shuffle buffer, in which case its files say nothing of a sample."""
    if any(_is_buffer(value, is_local=True) for value in variables.values()):
        return True
    attributes = getattr(variables.get("self"), "__dict__", {})
    return any(_is_buffer(value, is_local=False) for value in attributes.values())


def _is_buffer(value: Any, is_local: bool) -> bool:
    """Return True for a container that may hold samples. An attribute is more likely to hold mere settings."""
    if isinstance(value, queue.Queue):
        return True
    if isinstance(value, dict):
        return is_local and _is_a_dict_of_samples(value)
    if not isinstance(value, (list, collections.deque)):
        return False
    if not value:
        return True  # it may have been emptied just now

    first = value[0]
    is_a_file = isinstance(first, (os.PathLike, tarfile.TarInfo, zipfile.ZipInfo)) or sources.existing(first)
    if is_a_file or callable(first) or isinstance(first, IterableDataset):
        return False
    return is_local or not isinstance(first, _SCALARS)


def _is_a_dict_of_samples(mapping: dict[Any, Any]) -> bool:
    """Return True for samples by number or by path, and False for the fields of one sample or for settings."""
    if not mapping:
        return False
    key, first = next(iter(mapping.items()))
    is_a_field_name = isinstance(key, str) and not sources.existing(key)
    return not is_a_field_name and not isinstance(first, _SCALARS)
