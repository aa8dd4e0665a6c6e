"""`duplicate-stream`: workers digest their first samples, and the main process compares."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from .._core.fields import ARRAYS, bounded_walk, family, is_wide
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._schema.values import as_numpy

# Rightly sharded streams may share a header or begin with constants, so a short or dull match proves nothing.
COMPARED = 32
_LEAST_VARIETY = 2
_MOST_ITEMS = 4096  # of a wide container
_VARIETY_OF_A_PREFIX = 8


def digest(sample: Any) -> int | None:
    """Return a checksum of a sample's values, or None if some cannot be read without cost or consequence."""
    total = 0
    with may_fail():  # A value may not pickle.
        for _, value, inside in bounded_walk(sample):
            if family(value) == "lazy":
                return None
            if not inside:
                total = zlib.crc32(_bytes_of(value), total)
        return total
    return None


def _bytes_of(value: Any) -> bytes:
    array = as_numpy(value) if isinstance(value, ARRAYS) else None
    if array is not None:
        return array.tobytes()
    if family(value) == "image":
        return bytes(value.tobytes())
    if is_wide(value):
        items = value.items() if isinstance(value, Mapping) else value
        return pickle.dumps(list(itertools.islice(items, _MOST_ITEMS)))
    return pickle.dumps(value)


def duplicates(digests: dict[int, list[int | None]], ended: bool) -> Finding | None:
    """`digests` holds each worker's first samples. When the epoch has `ended`, the short ones are whole streams."""
    for (first, ours), (second, theirs) in itertools.combinations(sorted(digests.items()), 2):
        whole = len(ours) < COMPARED
        needed = _LEAST_VARIETY if whole else _VARIETY_OF_A_PREFIX
        if ours == theirs and None not in ours and len(set(ours)) >= needed and (ended or not whole):
            problem = (
                f"workers {first} and {second} yield the same stream "
                f"({'all' if whole else 'the first'} {len(ours)} samples are equal), so an epoch repeats its samples"
            )
            advice = (
                "split the work in __iter__: info = torch.utils.data.get_worker_info(), "
                "then read only files[info.id::info.num_workers]"
            )
            return Finding("duplicate-stream", problem, "warning", help=(advice,))
    return None
