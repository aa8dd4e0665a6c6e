"""What `duplicates.py` needs of a sample beside its fingerprints: its labels, and a print of half of its values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import FieldPath, field_name
from .._core.text import brief
from .digests import digest

_LONGEST_SHOWN_TEXT = 60  # characters
_MOST_SHOWN_VALUES = 8
_MOST_LABELS = 16  # The fields of a sample with more are compared as one.
_FEWEST_DISTINCT = 5  # values or words
_MOST_COUNTED = 1024


class Leaf(NamedTuple):
    """One field of a sample, as a text, bytes or a NumPy array, or else as None."""

    path: FieldPath
    value: Any
    is_content: bool  # It cannot be a label, an index or a name.

    @property
    def size(self) -> int:
        if isinstance(self.value, np.ndarray):
            return self.value.size
        return len(self.value or "")


class Label(NamedTuple):
    """A field of a sample other than its largest."""

    field: str
    fingerprint: int
    shown: str | None = None  # Its value, if that is short.
    may_be_a_name: bool = False  # It is one whole number or one word, as an index or a file's name is.


def labels_of(leaves: Sequence[Leaf]) -> tuple[Label, ...]:
    """Return all fields but the largest, which is the one that augmentation changes."""
    largest = max(leaves, key=lambda leaf: (leaf.is_content, leaf.size), default=None)
    others = [leaf for leaf in leaves if leaf is not largest]
    if len(others) > _MOST_LABELS:
        return (Label("their other fields", digest(_bytes_of(leaf.value) for leaf in others)),)
    return tuple(map(_label_of, others))


def _label_of(leaf: Leaf) -> Label:
    value = leaf.value
    shown = None
    may_be_a_name = False
    if isinstance(value, str):
        may_be_a_name = len(value.split()) == 1
        if len(value) <= _LONGEST_SHOWN_TEXT:
            shown = repr(value)
    elif isinstance(value, np.ndarray) and value.size <= _MOST_SHOWN_VALUES:
        may_be_a_name = value.size == 1 and value.dtype.kind in "iu"
        shown = brief(value.tolist())
    return _shared_label(leaf.path, digest([_bytes_of(value)]), shown, may_be_a_name)


@functools.lru_cache(maxsize=4096)
def _shared_label(path: FieldPath, fingerprint: int, shown: str | None, may_be_a_name: bool) -> Label:
    """Return one object for all the samples of a class, which saves memory."""
    return Label(field_name(path), fingerprint, shown, may_be_a_name)


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    return bytes(value or b"")


def print_of_half(leaves: Sequence[Leaf]) -> int:
    """Return the fingerprint of every second value or word of a sample, or 0 if it has few distinct ones.

    Where whole rows are equal by chance, their halves are equal far more often.
    """
    content = [leaf for leaf in leaves if leaf.is_content]
    items: list[Any] = []
    for leaf in content or leaves:
        if isinstance(leaf.value, np.ndarray):
            step = (leaf.size // _MOST_COUNTED) | 1
            items += leaf.value.reshape(-1)[::step].tolist()
        elif leaf.value is not None:
            items += _bytes_of(leaf.value).split()
    if len(set(items)) < _FEWEST_DISTINCT:
        return 0
    return digest([repr(items[::2]).encode()])
