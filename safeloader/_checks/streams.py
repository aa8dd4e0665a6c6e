"""`duplicate-stream`: each worker takes checksums of its first samples, and the main process compares them."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from .._core.arrays import as_numpy
from .._core.faults import Fault, new_fault
from .._core.fields import ARRAYS, family, is_wide, walk
from .._core.user_code import may_fail
from .evidence import WorkerEvidence

COMPARED_SAMPLES = 32

# Rightly sharded streams may share a header or begin with constants, so a match needs this many distinct samples.
_DISTINCT_IN_A_WHOLE_STREAM = 2
_DISTINCT_IN_A_PREFIX = 8

_MOST_ITEMS = 4096  # Of a wide container.
_ADVICE = (
    "split the work in __iter__: info = torch.utils.data.get_worker_info(), "
    "then read only files[info.id::info.num_workers]"
)


def duplicate_streams(evidence: WorkerEvidence) -> list[Fault]:
    """Return a fault for the first two workers that yield the same samples in the same order."""
    for (first, ours), (second, theirs) in itertools.combinations(sorted(evidence.digests.items()), 2):
        if ours != theirs or not _is_proof(ours, evidence.has_ended):
            continue
        which = "all" if len(ours) < COMPARED_SAMPLES else "the first"
        problem = (
            f"workers {first} and {second} yield the same stream "
            f"({which} {len(ours)} samples are equal), so an epoch repeats its samples"
        )
        return [new_fault(problem, _ADVICE)]
    return []


def _is_proof(digests: list[int | None], has_ended: bool) -> bool:
    """Return True if two workers that both have these digests cannot have them by chance."""
    if None in digests:
        return False
    distinct = len(set(digests))
    if len(digests) >= COMPARED_SAMPLES:
        return distinct >= _DISTINCT_IN_A_PREFIX
    return has_ended and distinct >= _DISTINCT_IN_A_WHOLE_STREAM


def digest(sample: Any) -> int | None:
    """Return a checksum of a sample's values, or None if some cannot be read without cost or consequence."""
    total = 0
    with may_fail():  # A value of the user's may refuse to be read or pickled, and then the sample has no checksum.
        for _, value, inside in walk(sample, bounded=True):
            if family(value) == "lazy":
                return None
            if not inside:
                total = zlib.crc32(_bytes_of(value), total)
        return total
    return None


def _bytes_of(value: Any) -> bytes:
    """Return bytes that are equal for equal values, in any process."""
    if isinstance(value, ARRAYS):
        array = as_numpy(value)
        if array is not None:
            return array.tobytes()
    if family(value) == "image":
        return bytes(value.tobytes())
    if is_wide(value):
        items = value.items() if isinstance(value, Mapping) else value
        return pickle.dumps(list(itertools.islice(items, _MOST_ITEMS)))
    return pickle.dumps(value)
