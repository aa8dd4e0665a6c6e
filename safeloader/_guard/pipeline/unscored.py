"""The check for an evaluation whose loader drops its last batch.

To drop it is right for a loader that anything is trained on. A model in eval mode may read such a loader too, as a
frozen teacher or encoder does, and what is trained beside it need not be guarded.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.utils.data import BatchSampler

from ..._core.datasets import length
from ..._core.history import Batch, EpochFacts
from ..._core.text import count
from .epochs import PipelineFault, signature_of

_LEAST_SHARE = 0.01
_MOST_REMEMBERED = 1024


class Batching(NamedTuple):
    """How a loader with `drop_last` cuts its samples into batches."""

    samples: int
    batch_size: int

    @property
    def dropped(self) -> int:
        return self.samples % self.batch_size

    @property
    def last_batch(self) -> int:
        """The number of the last batch that is yielded."""
        return self.samples // self.batch_size - 1


def dropped_samples(batching: Batching) -> PipelineFault:
    """Return the fault of an evaluation that leaves out its last samples."""
    share = batching.dropped / batching.samples
    return PipelineFault(
        f"drop_last=True leaves {batching.dropped:,} of the {count(batching.samples, 'evaluation sample')} unscored",
        "pass drop_last=False to this loader",
        details=(
            f"that is {share:.1%} of them: the last batch is dropped, as it has fewer than {batching.batch_size}",
        ),
    )


class _Progress(NamedTuple):
    """Counters that move when something is trained."""

    graph_nodes: int  # how many operations autograd has recorded in this thread
    weight_version: int


class UnscoredSamples:
    """Follows the passes that one model makes in eval mode, and tells those that are scores and drop samples."""

    def __init__(self) -> None:
        self._trained_on: set[Hashable] = set()  # the data of each loader that anything was seen to train on
        self._has_trained = False  # this model itself
        self._facts: EpochFacts | None = None
        self._batching: Batching | None = None  # of that epoch, while it is in question
        self._serial = -1
        self._progress: _Progress | None = None  # at the batch before

    def note_training(self, facts: EpochFacts) -> None:
        """Note that the model trains on this epoch."""
        self._has_trained = True
        self._remember(facts)

    def see(self, batch: Batch, weight_version: int) -> Batching | None:
        """Note a call in eval mode. Return the loader's batching if this call ends a score that drops samples."""
        facts = batch.known_samples.of_epoch
        if facts is not self._facts:
            self._facts = facts
            self._batching = self._batching_in_question(batch)
            self._progress = None
        batching = self._batching
        if batching is None or batch.serial == self._serial:
            return None
        self._serial = batch.serial

        before = self._progress
        self._progress = _Progress(torch._C._autograd._get_sequence_nr(), weight_version)
        if before is not None and _has_trained_between(before, self._progress):
            self._remember(facts)
            self._batching = None
            return None
        if batch.known_samples.number < batching.last_batch:
            return None
        self._batching = None
        return batching

    def _batching_in_question(self, batch: Batch) -> Batching | None:
        """Return the batching of the batch's epoch, if it drops many samples and may well be an evaluation."""
        facts = batch.known_samples.of_epoch
        batching = _batching_of(facts)
        if batching is None or batching.dropped <= _LEAST_SHARE * batching.samples:
            return None
        if _data_of(facts) in self._trained_on:
            return None

        # A shuffled loader is likely the one for training, unless the model has trained on another. And a call with
        # gradients hides from us whether another model is trained, so it needs both signs of an evaluation.
        if torch.is_grad_enabled():
            is_an_evaluation = self._has_trained and not batch.shuffled
        else:
            is_an_evaluation = self._has_trained or not batch.shuffled
        if not is_an_evaluation:
            return None
        return batching

    def _remember(self, facts: EpochFacts) -> None:
        if len(self._trained_on) > _MOST_REMEMBERED:
            self._trained_on.clear()
        self._trained_on.add(_data_of(facts))


def _data_of(facts: EpochFacts) -> Hashable:
    """Return a value that is equal for loaders of the same samples. Two lists differ only by their sizes."""
    return signature_of(facts).data, facts.size


def _has_trained_between(before: _Progress, now: _Progress) -> bool:
    """Return True if the model has changed, or if autograd has recorded something that cannot be the model's call."""
    if now.weight_version != before.weight_version:
        return True
    return not torch.is_grad_enabled() and now.graph_nodes != before.graph_nodes


def _batching_of(facts: EpochFacts) -> Batching | None:
    """Return the batching of a loader that goes once through its samples and drops the last batch, or else None."""
    batches = facts.batches()
    if not isinstance(batches, BatchSampler) or type(batches).__iter__ is not BatchSampler.__iter__:
        return None
    if not batches.drop_last or getattr(batches.sampler, "replacement", False):
        return None
    samples = length(batches.sampler)
    if not samples:
        return None
    return Batching(samples, batches.batch_size)
