"""What the next rank trains on. Each rank leaves a note in the store, and reads the next one's if it is there.

There is no collective and no wait, since ranks do not all run the same loaders.
"""

from __future__ import annotations

import collections
import json
import os
import zlib
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from ..._core.datasets import length
from ..._core.history import Batch, EpochFacts
from ..._core.log import is_distributed
from ..._core.randomness import random_state_kept
from ..._core.unwrap import group_by_innermost
from .. import compat
from ..modules import has_buffers
from ..stack import frames
from ..step.record import Step
from .members import fingerprint_of, stored_rows

_MOST_EPOCHS = 64  # with a note: the store keeps each one
_MOST_LOOKS = 16
_FEWEST_DISTINCT = 8  # values in a field that tells one batch from another
_WRAPPERS_MODULES = ("torch.nn.parallel", "torch.distributed")

_epochs: collections.Counter[tuple[int, ...]] = collections.Counter()  # how many each group of ranks has begun


class RankNote(NamedTuple):
    """What one rank says about one of its training epochs."""

    batches: int | None  # None if their number is not known, or need not be equal
    prints: list[str]  # fingerprints of the first batch


def data_parallel_wrapper(step: Step) -> nn.Module | None:
    """Return the data-parallel wrapper that the call is in. Without one, ranks may split a model and share samples."""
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
    """The notes of one training epoch: this rank's, and that of the next rank in its group."""

    def __init__(self, wrapper: nn.Module, batch: Batch, step: Step) -> None:
        """Leave this rank's note on the epoch that begins with `batch`."""
        ranks = dist.get_process_group_ranks(compat.data_parallel_group(wrapper))
        self.rank = dist.get_rank()
        self.next_rank = ranks[(ranks.index(self.rank) + 1) % len(ranks)]
        self.ours = RankNote(None, [])
        self.theirs: RankNote | None = None
        # The wrapper's own forward exchanges buffers, and would hang before a guard inside it is called.
        self.exchanges_before_the_call = step.module() is not wrapper and has_buffers(wrapper)

        self._store = compat.default_store()
        group = (id(self._store), *ranks)
        _epochs[group] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        prefix = f"safeloader/{restarts}/{zlib.crc32(repr(ranks).encode())}/{_epochs[group]}"
        self._their_key = f"{prefix}/{self.next_rank}"
        self._looks_left = 0
        if _epochs[group] > _MOST_EPOCHS or self.next_rank == self.rank:
            return
        self._looks_left = _MOST_LOOKS
        self.ours = RankNote(_number_of_batches(wrapper, batch.known_samples.of_epoch), _fingerprints(batch, step))
        self._store.set(f"{prefix}/{self.rank}", json.dumps(self.ours._asdict()))

    @property
    def is_looking(self) -> bool:
        """True while the next rank's note may yet be read."""
        return self._looks_left > 0

    def look(self) -> None:
        """Read the next rank's note, if it is there by now."""
        if not self._looks_left:
            return
        self._looks_left -= 1
        if self._store.check([self._their_key]):
            self.theirs = RankNote(**json.loads(self._store.get(self._their_key)))
            self._looks_left = 0


def _number_of_batches(wrapper: nn.Module, facts: EpochFacts) -> int | None:
    """Return how many batches the epoch has, or None if that is not known or `Join` allows any number."""
    if compat.is_joining(wrapper):
        return None
    if facts.length:
        return facts.length
    if isinstance(facts.dataset(), IterableDataset):
        return None
    with random_state_kept():  # a batch sampler may shuffle in order to count
        return length(facts.batches())


def _fingerprints(batch: Batch, step: Step) -> list[str]:
    """Return fingerprints of a batch: of its values, and of its files and rows, which augmentation does not change."""
    if step.sketches and not any(_has_the_whole_batch(sketch.shape, batch) for sketch in step.sketches):
        return []  # the loop may take this rank's share of it
    prints = []
    for contents in (_values_of(batch), _files_of(batch), _rows_of(batch)):
        if contents:
            text = repr(contents).encode()
            prints.append(f"{zlib.crc32(text)}-{zlib.adler32(text)}")
    return prints


def _has_the_whole_batch(shape: tuple[int, ...], batch: Batch) -> bool:
    if len(shape) > 2:  # time may come first
        return batch.size in shape[:2]
    return batch.size in shape[:1]


def _values_of(batch: Batch) -> list[list[float]]:
    """Return the sketched values of all fields, unless another batch may well have the same."""
    fields = []
    for field in batch.fields:
        values = field.sketched_values
        if values is None:
            return []
        fields.append(values.cpu().double())
    if not any(values.dim() > 1 and len(values.unique()) >= _FEWEST_DISTINCT for values in fields):
        return []
    return [values.flatten().tolist() for values in fields]


def _files_of(batch: Batch) -> list[list[Any]]:
    """Return each sample's first file with its size, since each machine may keep its own shard under the same names."""
    opened = batch.known_samples.notes.files
    if not opened or not all(opened):
        return []
    paths = [files[0] for files in opened]
    return [[os.path.abspath(path), os.path.getsize(path)] for path in paths if os.path.isfile(path)]


def _rows_of(batch: Batch) -> list[list[Any]]:
    """Return the samples' rows with the fingerprint of their dataset, if each of their datasets has one."""
    samples = batch.known_samples
    rows = []
    for group in group_by_innermost(samples.of_epoch.dataset(), samples.keys):
        fingerprint = fingerprint_of(group.dataset)
        if fingerprint is None:
            return []
        rows.append([fingerprint, stored_rows(group).tolist()])
    return rows
