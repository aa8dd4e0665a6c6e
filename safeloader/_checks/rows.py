"""Which sample each row of a custom collate's batch came from. A collate may sort its samples."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._core.code import usage_of
from .._core.fields import ARRAYS, FieldPath, leaves, walk

_REORDERING = re.compile("sort|shuffle|perm(?!ute)|flip|revers|roll|choice|mix|bucket|^pack_", re.IGNORECASE)


def entries_of_rows(
    collate: Any, samples: Mapping[int, Any], given: Sequence[int | None], batch: Any
) -> Sequence[int | None] | None:
    """The entry behind each row, or None if that cannot be known. `given` is the order that the collate was given."""
    if len(given) == 1:
        return given
    return _by_a_label(samples, batch, len(given)) or (None if _may_reorder(collate) else given)


def _by_a_label(samples: Mapping[int, Any], batch: Any, size: int) -> list[int | None] | None:
    """A number or a string that differs in every sample, and that the collate passes on, shows the order."""
    labels: dict[FieldPath, dict[Any, int]] = collections.defaultdict(dict)
    for entry, sample in samples.items():
        for path, value in leaves(sample):
            if isinstance(value, (int, float, str)) or (isinstance(value, (*ARRAYS, np.generic)) and not value.ndim):
                labels[path][value if isinstance(value, (int, float, str)) else value.item()] = entry
    for _, value, _ in walk(batch):
        is_column = value.ndim == 1 if isinstance(value, ARRAYS) else isinstance(value, (list, tuple))
        column = (value.tolist() if isinstance(value, ARRAYS) else list(value)) if is_column else []
        if len(column) == size and all(isinstance(item, (int, float, str)) for item in column):
            for entries in labels.values():
                # A column that counts 0, 1, 2 may be the collate's own.
                if len(entries) == size and entries.keys() == set(column) and column != list(range(size)):
                    return [entries[item] for item in column]
    return None


def _may_reorder(collate: Any) -> bool:
    usage = usage_of(collate)
    return usage.strided_slice or any(map(_REORDERING.search, usage.names))
