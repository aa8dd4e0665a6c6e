"""Faults of the dataset that take a few more loads to prove. They run in a child, so nothing that they do lasts."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

from .._checks.events import changed_in_place
from .._checks.streams import digest
from .._core.arrays import as_numpy
from .._core.datasets import holdings, length
from .._core.fields import ARRAYS, FieldPath, field_name
from .._core.findings import Finding
from .._core.randomness import random_state_kept
from .._core.unwrap import innermost
from .._diagnose import child, patterns
from .._diagnose.isolation import protect_files

_LARGEST_STORED_SAMPLE = 256 << 20  # In bytes.
_MOST_FIELDS = 4  # Each costs a child process.


def may_change_in_place(dataset: Any, key: Any) -> bool:
    """Return True if the dataset holds data that loading this key could change. It loads nothing."""
    inner, place = innermost(dataset, key)
    return type(place) is int and bool(_stores_of(inner))


def in_place(dataset: Any, key: Any) -> Finding | None:
    """Return a finding if loading this sample changes what is stored for it, and so what the next visit returns."""
    store_name = child.run_in_child(functools.partial(_changed_store, dataset, key))
    if store_name is None:
        return None
    return changed_in_place(store_name)


def _changed_store(dataset: Any, key: Any) -> str | None:
    """Load a sample twice, and return the name of the store that changes at both loads, if the sample does too."""
    inner, place = innermost(dataset, key)
    protect_files(inner)
    stores = _stores_of(inner)
    checksums = [_checksum(store[place]) for _, store in stores]
    changing = list(range(len(stores)))
    visits = []
    for _ in range(2):  # A cache changes only once.
        with random_state_kept():
            visits.append(digest(child.load_again(dataset, key)))
        before = checksums
        checksums = [_checksum(store[place]) for _, store in stores]
        changing = [number for number in changing if checksums[number] != before[number]]
        if not changing:
            return None
    name, store = stores[changing[0]]
    # A buffer that every load writes to holds no samples. It changes here too when a distant sample is loaded.
    child.load_again(inner, (place + len(inner) // 2) % len(inner))
    is_a_buffer = len(store) != len(inner) and _checksum(store[place]) != checksums[changing[0]]
    if is_a_buffer or visits[0] == visits[1]:
        return None
    return name


def _stores_of(dataset: Any) -> list[tuple[str, Any]]:
    """Return the arrays and lists of a dataset that may have a row or an item for each sample, with their names."""
    size = length(dataset)
    if size is None or size < 2:
        return []
    return [(name, value) for name, _, value in holdings(dataset) if _has_mutable_items(value) and len(value) >= size]


def _has_mutable_items(value: Any) -> bool:
    """Return True if indexing the value gives a view or a container, through which a load can change it."""
    if isinstance(value, ARRAYS):
        return value.ndim > 1
    if type(value) is list and value:
        return isinstance(value[0], (*ARRAYS, tuple, list, dict))
    return False


def _checksum(stored: Any) -> int | None:
    """Return a checksum of what is stored for one sample, or None if that is too large or cannot be read."""
    if not isinstance(stored, ARRAYS):
        return digest(stored)
    if stored.nbytes > _LARGEST_STORED_SAMPLE:
        return None
    array = as_numpy(stored)
    if array is None:
        return None
    return zlib.crc32(array.tobytes())


def windows_off_the_end(dataset: Any, paths: Sequence[FieldPath]) -> Finding | None:
    """Return a finding if one of these varying fields is a window that runs off the end of the data.

    Where the short windows are the majority, no sample stands out as odd, so only this can show the cause.
    """
    last_index = (length(dataset) or 0) - 1
    for path in paths[:_MOST_FIELDS]:
        tail = child.run_in_child(functools.partial(patterns.bad_tail, dataset, last_index, path))
        if tail is None or tail.width is None:
            continue
        short_windows = tail.claimed - tail.right
        if short_windows in (tail.width - 1, tail.width):
            problem = f"{field_name(path)} gets shorter with each index from {tail.right} on"
            return Finding("mismatch", problem, field=field_name(path), help=(tail.advice(dataset),))
    return None
