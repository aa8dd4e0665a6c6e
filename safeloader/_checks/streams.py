"""`duplicate-stream`: workers digest their first samples, and the main process compares."""

from __future__ import annotations

import itertools
import pickle
import zlib
from typing import Any

from .._core.fields import ARRAYS, family, leaves
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._schema.values import as_numpy

# Rightly sharded streams may share a header or begin with constants, so a short or dull match proves nothing.
COMPARED = 32
_LEAST_VARIETY = 2
_VARIETY_OF_A_PREFIX = 8


def digest(sample: Any) -> int | None:
    total = 0
    with may_fail():  # a value may not pickle
        for _, value in leaves(sample):
            if family(value) == "lazy":
                return None
            if isinstance(value, ARRAYS) and (array := as_numpy(value)) is not None:
                data = array.tobytes()
            else:
                data = value.tobytes() if family(value) == "image" else pickle.dumps(value)
            total = zlib.crc32(data, total)
        return total
    return None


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
