"""Which variables of a generator that has raised say something about the sample that failed."""

from __future__ import annotations

import collections
import os
import queue
import tarfile
import zipfile
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from . import sources
from .sources import Source

_SCALARS = (str, int, float, os.PathLike)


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


def current_sources(values: Mapping[str, Any]) -> list[Source]:
    """The files that the variables name or hold."""
    return sources.sources_in(values.values())
