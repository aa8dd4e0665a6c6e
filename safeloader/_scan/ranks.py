"""Sharing one scan between the ranks of `torch.distributed`."""

from __future__ import annotations

import contextlib
import datetime
import math
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from .._core.text import error_text

_T = TypeVar("_T")
_MEETING = datetime.timedelta(minutes=10)
PATIENCE = datetime.timedelta(days=7)  # one rank's share may take far longer than another's


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())

    def gather(self, value: _T) -> list[_T]:
        if self._group is None:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def share(self, total: int, unit: int) -> range:
        """This rank's positions, in whole batches of `unit`."""
        first, last = (math.ceil(total / unit) * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(min(first, total), min(last, total))


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Groups of our own, since the default one may be NCCL's, which needs a GPU and gives up after minutes."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield Ranks()
        return
    began = time.monotonic()
    try:
        meeting: Any = dist.new_group(backend="gloo", timeout=_MEETING)
        dist.barrier(meeting)
    except RuntimeError as error:
        waited = time.monotonic() - began > 0.9 * _MEETING.total_seconds()
        advice = "set GLOO_SOCKET_IFNAME to an interface that all the machines share"
        advice = "every rank must call scan, and some have not" if waited else f"{advice}, and call scan on every rank"
        raise RuntimeError(f"scan cannot set up its gloo group ({error_text(error)}): {advice}") from error
    dist.destroy_process_group(meeting)
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    try:
        yield Ranks(group)
    finally:
        dist.destroy_process_group(group)
