"""`duplicate-ranks` and `uneven-ranks`. Each rank leaves a note in the store, and reads the next one's if it is there.

There is no collective and no wait, since ranks do not all run the same loaders.
"""

from __future__ import annotations

import collections
import json
import os
import zlib
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from ..._core.datasets import length
from ..._core.findings import Finding
from ..._core.history import Batch, EpochFacts
from ..._core.log import is_distributed
from ..._core.randomness import random_state_kept
from .. import compat
from ..step.record import Step
from ..weights import has_buffers
from ..where import frames
from .members import content_of, parts_of

_MOST_EPOCHS = 64  # with a note: the store keeps each one
_MOST_LOOKS = 16
_WRAPPERS_MODULES = ("torch.nn.parallel", "torch.distributed")
_epochs: collections.Counter[Any] = collections.Counter()


def wrapper_of(step: Step) -> Any:
    """The data-parallel wrapper that the call is in. Ranks that split one model must read the same samples."""
    if not is_distributed() or dist.get_world_size() < 2:
        return None
    if compat.data_parallel_group(step.module()) is not None:
        return step.module()
    for frame in frames():
        # Only torch's own frames are read. A wrapper's subclass goes through one too.
        is_torchs = frame.f_globals.get("__name__", "").startswith(_WRAPPERS_MODULES)
        if is_torchs and frame.f_code.co_name == "forward":
            caller = frame.f_locals.get("self")
            if compat.data_parallel_group(caller) is not None:
                return caller
    return None


class Peers:
    """One training epoch of this rank, and of the next one in its group."""

    def __init__(self, wrapper: nn.Module, facts: EpochFacts, batch: Batch, step: Step) -> None:
        ranks = dist.get_process_group_ranks(compat.data_parallel_group(wrapper))
        self._own, self._store = dist.get_rank(), compat.default_store()
        self._peer = ranks[(ranks.index(self._own) + 1) % len(ranks)]
        _epochs[group := (id(self._store), *ranks)] += 1
        prefix = f"safeloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{zlib.crc32(repr(ranks).encode())}"
        self._key = f"{prefix}/{_epochs[group]}/{self._peer}"
        self._looks = _MOST_LOOKS if _epochs[group] <= _MOST_EPOCHS and self._peer != self._own else 0
        self._theirs: dict[str, Any] | None = None
        # The wrapper's own forward exchanges buffers, and would hang before a guard inside it is called.
        self._early = step.module() is not wrapper and has_buffers(wrapper)
        self._calls = 0
        is_a_stream = isinstance(facts.dataset(), IterableDataset)
        if self._looks:
            with random_state_kept():  # a batch sampler may shuffle in order to count
                batches = (
                    None
                    if compat.is_joining(wrapper)
                    else facts.length or (None if is_a_stream else length(facts.batches()))
                )
            self._ours: dict[str, Any] = {"batches": batches, "prints": _prints(facts, batch, step)}
            self._store.set(f"{prefix}/{_epochs[group]}/{self._own}", json.dumps(self._ours))

    def see(self, batch: Batch) -> list[Finding]:
        """It is called before each step, and so before the exchange that would hang."""
        assert batch.samples is not None
        found, self._calls = [], self._calls + 1
        if self._theirs is None and self._looks:
            self._looks -= 1
            if self._store.check([self._key]):
                self._theirs = json.loads(self._store.get(self._key))
                found += [self._duplicate()] if set(self._theirs["prints"]) & set(self._ours["prints"]) else []
        ours, theirs = (self._ours["batches"], self._theirs["batches"]) if self._theirs else (None, None)
        # A loop may stop at the least number of batches, so only a step beyond it counts.
        if ours and theirs and ours > theirs and min(self._calls, batch.samples.number + 1) + self._early > theirs:
            found.append(self._uneven(ours, theirs))
        return found

    def _duplicate(self) -> Finding:
        return Finding(
            "duplicate-ranks",
            f"ranks {self._own} and {self._peer} train on the same samples, so one of them adds nothing",
            help=("give the loader a DistributedSampler, or split the stream by rank",),
        )

    def _uneven(self, ours: int, theirs: int) -> Finding:
        return Finding(
            "uneven-ranks",
            f"rank {self._own} has {ours:,} training batches and rank {self._peer} has {theirs:,}, "
            "so if the loop takes them all, this rank will wait for an exchange of gradients that never comes",
            help=(
                "give all ranks the same number of batches, or run the epoch inside torch.distributed.algorithms.Join",
            ),
        )


def _prints(facts: EpochFacts, batch: Batch, step: Step) -> list[str]:
    """Fingerprints of the first batch: of its values, and of its samples, which augmentation does not change."""
    assert batch.samples is not None
    if step.sketches and not any(batch.size in each.shape[: 1 + (len(each.shape) > 2)] for each in step.sketches):
        return []  # the loop may take this rank's share of it
    kept = [field.sketch.values for field in batch.fields if field.sketch and field.sketch.values is not None]
    values = [each.cpu().double() for each in kept]
    is_telling = any(each.dim() > 1 and len(each.unique()) >= 8 for each in values) and len(kept) == len(batch.fields)
    prints = [[each.flatten().tolist() for each in values]] if is_telling else []
    parts = list(parts_of(facts.dataset(), batch.samples.keys))
    files: list[Any] = batch.samples.notes.files or []
    # Each machine may keep its own shard under the same names.
    if files and all(files):
        prints.append(
            [[os.path.abspath(each[0]), os.path.getsize(each[0])] for each in files if os.path.isfile(each[0])]
        )
    contents = [content_of(part.dataset) for part in parts]
    if contents and all(contents):
        prints.append([[content, part.rows().tolist()] for content, part in zip(contents, parts)])
    return [f"{zlib.crc32(text := repr(each).encode())}-{zlib.adler32(text)}" for each in prints if each]
