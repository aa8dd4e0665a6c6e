"""Faults of the dataset that take a few more loads to prove. They run in a child, so nothing that they do lasts."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

from .._checks.streams import digest
from .._core.datasets import holdings, innermost, length
from .._core.fields import ARRAYS, FieldPath, field_name
from .._core.findings import Finding
from .._core.randomness import random_state_kept
from .._diagnose import child, patterns
from .._diagnose.isolation import protect_files
from .._schema.values import as_numpy

_LARGEST_STORED_SAMPLE = 256 << 20


def _stores(dataset: Any) -> list[tuple[str, Any]]:
    """What the dataset holds that may have a row or an item for each sample."""
    size = length(dataset) or 0
    stores = []
    for name, _, value in holdings(dataset):
        rows = isinstance(value, ARRAYS) and value.ndim > 1
        items = type(value) is list and bool(value) and isinstance(value[0], (*ARRAYS, tuple, list, dict))
        if (rows or items) and len(value) >= size > 1:
            stores.append((name, value))
    return stores


def _checksum(stored: Any) -> int | None:
    if not isinstance(stored, ARRAYS):
        return digest(stored)
    array = as_numpy(stored) if stored.nbytes <= _LARGEST_STORED_SAMPLE else None
    return None if array is None else zlib.crc32(array.tobytes())


def may_change_in_place(dataset: Any, key: Any) -> bool:
    inner, place = innermost(dataset, key)
    return type(place) is int and bool(_stores(inner))


def in_place(dataset: Any, key: Any) -> Finding | None:
    """Does loading a sample change what is stored for it, and so what the next visit returns?"""
    inner, place = innermost(dataset, key)

    def changed_store() -> str | None:
        protect_files(inner)
        stores = _stores(inner)
        before, visits = [_checksum(store[place]) for _, store in stores], []
        changing = range(len(stores))
        for _ in range(2):  # a cache changes only once
            with random_state_kept():
                visits.append(digest(child.load_again(dataset, key)))
            after = [_checksum(store[place]) for _, store in stores]
            changing, before = [n for n in changing if before[n] != after[n]], after  # type: ignore[assignment]
            if not changing:
                return None
        name, store = stores[changing[0]]
        child.load_again(inner, (place + len(inner) // 2) % len(inner))
        scratch = len(store) != len(inner) and _checksum(store[place]) != before[changing[0]]
        return name if visits[0] != visits[1] and not scratch else None

    name = child.run_in_child(changed_store)
    if name is None:
        return None
    problem = f"loading a sample changes the stored data ({name}) in place, so each visit returns other values"
    advice = "copy before you transform (x = x.clone() or x.copy()), or write x = x - mean for x -= mean"
    return Finding("in-place", problem, "warning", help=(advice,))


def windows_off_the_end(dataset: Any, paths: Sequence[FieldPath]) -> Finding | None:
    """Where short windows are the majority, no sample stands out as odd."""
    size = length(dataset) or 0
    for path in paths[:4]:
        tail = child.run_in_child(lambda path=path: patterns.bad_tail(dataset, size - 1, path))  # type: ignore[misc]
        if tail is not None and tail.width is not None and tail.claimed - tail.right in (tail.width - 1, tail.width):
            problem = f"{field_name(path)} gets shorter with each index from {tail.right} on"
            return Finding("mismatch", problem, field=field_name(path), help=(tail.advice(dataset),))
    return None
