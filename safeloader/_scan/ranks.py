"""Shares one scan between the ranks of `torch.distributed`."""

from __future__ import annotations

import contextlib
import datetime
import math
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from .._core.text import error_text

LONGEST_WAIT = datetime.timedelta(days=7)  # One rank's share may take far longer than another's.
_LONGEST_WAIT_TO_BEGIN = datetime.timedelta(minutes=10)

_T = TypeVar("_T")


class Ranks:
    """The processes that share a scan. With no process `group`, there is only this one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = 0
        self.size = 1
        if group is not None:
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()

    def gather(self, value: _T) -> list[_T]:
        """Return the value of each rank. It waits until all of them have called it."""
        if self._group is None:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def share(self, total: int, batch_size: int) -> range:
        """Return this rank's part of `total` positions, in whole batches."""
        batches = math.ceil(total / batch_size)
        start = batches * self.rank // self.size * batch_size
        stop = batches * (self.rank + 1) // self.size * batch_size
        return range(min(start, total), min(stop, total))


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Join the other ranks, if there are any, for the length of a scan.

    The group is our own, since the default one may be NCCL's, which needs a GPU and gives up after minutes.
    """
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not is_distributed:
        yield Ranks()
        return
    _wait_for_all_ranks()
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
    try:
        yield Ranks(group)
    finally:
        dist.destroy_process_group(group)


def _wait_for_all_ranks() -> None:
    """Meet in a group with a short timeout, so that a rank that never calls `scan` does not hold the rest for days."""
    began = time.monotonic()
    try:
        group: Any = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT_TO_BEGIN)
        dist.barrier(group)
    except RuntimeError as error:
        has_timed_out = time.monotonic() - began > 0.9 * _LONGEST_WAIT_TO_BEGIN.total_seconds()
        if has_timed_out:
            advice = "every rank must call scan, and some have not"
        else:
            advice = "set GLOO_SOCKET_IFNAME to an interface that all the machines share, and call scan on every rank"
        raise RuntimeError(f"scan cannot set up its gloo group ({error_text(error)}): {advice}") from error
    dist.destroy_process_group(group)
